//! Both streams as lines of JSON, with their times and gaps.

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};

use super::source::{Source, Waits};
use crate::api::{Code, LogRecord, LogsQuery, Result, Stream};
use crate::daemon::api::Shared;
use crate::daemon::api::extract::{Query, Ref};
use crate::daemon::budget::Lease;
use crate::daemon::shared::off_thread;
use crate::logs::Merged;

/// A page ends with the record that takes it past this.
const PAGE_BYTES: usize = 32 << 10;

/// Read a run's stdout and stderr together, one `LogRecord` on each line.
///
/// This takes nothing from a lossless run.
#[utoipa::path(get, path = "/v1/runs/{ref}/logs", tag = "streams", params(Ref, LogsQuery),
    responses((status = 200, description = "The records", content_type = "application/x-ndjson", body = LogRecord)))]
pub async fn read_logs(
    State(daemon): Shared,
    Extension(waits): Extension<Waits>,
    target: Ref,
    Query(query): Query<LogsQuery>,
) -> Result<impl IntoResponse> {
    let source = Source::open(daemon, &target).await?;
    let (_lease, lengths) = (source.lease_readers(2, query.follow)?, source.sync().await?);
    source.check_offset(Stream::Stdout, query.stdout_offset.unwrap_or(0), lengths)?;
    source.check_offset(Stream::Stderr, query.stderr_offset.unwrap_or(0), lengths)?;
    let merged = begin(&source, &query, lengths).await?;
    let awaits_reader = source.lossless && source.driver()?.writer == 0;
    let [stdout_offset, stderr_offset] = merged.offsets;
    let start = line(&LogRecord::Start { run: source.id, stdout_offset, stderr_offset, awaits_reader });

    let reading = Reading { source, waits, query, merged, lengths, _lease };
    let pages = stream::try_unfold(Some(reading), |reading| async {
        let Some(mut reading) = reading else { return Ok(None) };
        match reading.next_page().await {
            Ok(Some(page)) => Ok(Some((page, Some(reading)))),
            Ok(None) => Ok(Some((line(&LogRecord::End)?, None))),
            // The next daemon can go on from here.
            Err(error) if error.code == Code::DaemonUnreachable => Err(error),
            Err(error) => Ok(Some((line(&LogRecord::Failed { error })?, None))),
        }
    });
    Ok(([("content-type", "application/x-ndjson")], Body::from_stream(stream::iter([start]).chain(pages))))
}

/// The search for a long tail must not keep other requests waiting.
async fn begin(source: &Source, query: &LogsQuery, lengths: [u64; 2]) -> Result<Merged> {
    let (dir, asked) = (source.dir.clone(), query.clone());
    let search = move || Merged::begin(&dir, &asked, lengths);
    let found = match query.tail.is_some_and(|lines| lines > 0) || query.since.is_some() {
        true => off_thread(search).await?,
        false => search(),
    };
    found.map_err(|error| source.unusable(&error))
}

fn line(record: &LogRecord) -> Result<Vec<u8>> {
    let mut line = serde_json::to_vec(record).map_err(|error| Code::Internal.error(error.to_string()))?;
    line.push(b'\n');
    Ok(line)
}

struct Reading {
    source: Source,
    waits: Waits,
    query: LogsQuery,
    merged: Merged,
    /// Of both streams, as last known.
    lengths: [u64; 2],
    _lease: Lease,
}

impl Reading {
    async fn next_page(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            tokio::task::yield_now().await;
            let page = self.page()?;
            if !page.is_empty() {
                return Ok(Some(page));
            }
            if self.merged.is_at(self.lengths) && !(self.query.follow && self.grow().await?) {
                return Ok(None);
            }
        }
    }

    fn page(&mut self) -> Result<Vec<u8>> {
        let mut page = Vec::new();
        while page.len() < PAGE_BYTES {
            match self.merged.next(self.lengths).map_err(|error| self.source.unusable(&error))? {
                // `since` can lie ahead.
                Some(LogRecord::Output { time, .. }) if Some(time) < self.query.since => break,
                Some(record) => page.extend(line(&record)?),
                None => break,
            }
        }
        Ok(page)
    }

    /// Waits for more output. False means that there will be none.
    async fn grow(&mut self) -> Result<bool> {
        let growth = |stream| self.source.growth(&self.waits, stream, self.lengths[stream as usize]);
        let grown = tokio::select! {
            grown = growth(Stream::Stdout) => grown?,
            grown = growth(Stream::Stderr) => grown?,
        };
        let lengths = [0, 1].map(|which| grown[which].max(self.lengths[which]));
        Ok(std::mem::replace(&mut self.lengths, lengths) != lengths)
    }
}
