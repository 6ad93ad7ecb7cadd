//! The route that turns a time into a place among the events.

use axum::Json;
use axum::extract::State;
use utoipa_axum::routes;

use super::extract::Query;
use super::{Routes, Shared};
use crate::api::{Cursor, CursorAt, CursorQuery, Result, When};
use crate::daemon::commit::Commits;
use crate::daemon::runtime::Runtime;
use crate::linux::clock;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(cursor))
}

/// Find the cursor of a time.
///
/// Follow events from it. Unlike the time itself, it means the same after a broken connection.
#[utoipa::path(get, path = "/v1/events/cursor", tag = "events", params(CursorQuery),
    responses((status = 200, description = "The cursor", body = CursorAt)))]
async fn cursor(State(daemon): Shared, Query(CursorQuery { since }): Query<CursorQuery>) -> Result<Json<CursorAt>> {
    let past = since.filter(|since| !matches!(since, When::Ago(span) if span.0.is_zero()));
    daemon
        .query(|Runtime { commits: Commits { feed, store, .. }, .. }| {
            let seq = past.map_or(Ok(feed.head()), |past| store.last_event_before(past.time(clock::wall())))?;
            Ok(Json(CursorAt { cursor: Cursor { epoch: Some(feed.epoch().to_owned()), seq } }))
        })
        .await
}
