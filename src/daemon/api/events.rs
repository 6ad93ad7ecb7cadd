//! The stream of events.

use axum::body::Body;
use axum::extract::State;
use axum::response::IntoResponse;
use futures_util::TryStreamExt;
use http::HeaderMap;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use utoipa_axum::routes;

use super::selection::{Asked, Selection};
use super::{Routes, Shared};
use crate::api::{Code, Cursor, EventFilter, EventQuery, Result, SELF_REF};
use crate::daemon::auth::Caller;
use crate::daemon::commit::Commits;
use crate::daemon::runtime::Runtime;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(events))
}

/// Follow events.
///
/// Each is sent as `id: EPOCH:SEQ` and one `data:` line that holds an `Event`. The stream ends when the
/// daemon does, or when a slow follower's place is pruned; asking again from the last id tells which. With a filter, an `id:` with no
/// data marks the place after each 1,000 events that were passed over.
#[utoipa::path(get, path = "/v1/events", tag = "events",
    params(EventQuery, EventFilter, ("Last-Event-ID" = Option<String>, Header, nullable = false, description = "A cursor that takes the place of `since`.")),
    responses((status = 200, description = "Server-sent events", content_type = "text/event-stream")))]
async fn events(
    State(daemon): Shared,
    caller: Caller,
    headers: HeaderMap,
    Asked(query, mut filter, time): Asked,
) -> Result<impl IntoResponse> {
    let resumed = headers
        .get("last-event-id")
        .filter(|id| !id.is_empty())
        .map(|id| String::from_utf8_lossy(id.as_bytes()).parse::<Cursor>());
    let cursor =
        resumed.transpose().map_err(|why| Code::Invalid.error(format!("Last-Event-ID: {why}")))?.or(query.since);
    let follows = query.follow != Some(false);
    follows.then(|| caller.check_may_wait()).transpose()?;
    for run in filter.run.iter_mut().filter(|run| *run == SELF_REF) {
        *run = daemon.peek(|runtime| runtime.resolve(SELF_REF, &caller))?.to_string();
    }
    let (seq, end, head) = daemon
        .query(|Runtime { commits: Commits { feed, store, .. }, .. }| {
            let cursor = cursor.map(Ok).or_else(|| Some(feed.cursor_at(store, time?))).transpose()?;
            Ok((feed.start(store, cursor.as_ref())?, if follows { u64::MAX } else { feed.head() }, feed.subscribe()))
        })
        .await?;
    // A page is only read when the last has been sent, so a follower that stalls holds no more than that.
    let pages = futures_util::stream::unfold((daemon, head, seq), move |(daemon, mut head, seq)| async move {
        if seq >= end {
            return None;
        }
        if *head.borrow() > seq + 1 {
            // It is catching up, which may take many pages.
            tokio::task::yield_now().await;
        }
        daemon.unless_leaving(async { head.wait_for(|head| *head > seq).await.is_ok() }).await.ok()?;
        // A failure breaks the body off, so that it is not taken for a whole one.
        let (page, seq) = match daemon.peek(|runtime| runtime.commits.feed.after(&runtime.commits.store, seq)) {
            Ok((page, seq)) => (Ok(page), seq),
            Err(error) => (Err(error), end),
        };
        Some((page, (daemon, head, seq)))
    });
    let mut selection = Selection::new(filter);
    let pages = pages.map_ok(move |page| selection.of(page));
    Ok(([(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")], Body::from_stream(pages)))
}
