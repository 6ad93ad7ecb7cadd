//! Both streams as lines of JSON, with their times and gaps.

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};

use super::plain::Converting;
use super::source::{Source, Waits};
use crate::api::{Code, LogRecord, LogsQuery, Result, Stream};
use crate::daemon::api::Shared;
use crate::daemon::api::extract::{Query, Ref};
use crate::daemon::budget::Lease;
use crate::daemon::shared::off_thread;
use crate::logs::Merged;
use crate::screen::{self, Place};

/// A page ends with the record that takes it past this.
pub const PAGE_BYTES: usize = 32 << 10;
/// About what a record takes besides its data.
const RECORD_BYTES: usize = 100;

/// Read a run's stdout and stderr together, one `LogRecord` on each line.
///
/// This takes nothing from a lossless run.
#[utoipa::path(get, path = "/v1/runs/{ref}/logs", tag = "streams", params(Ref, LogsQuery),
    responses((status = 200, description = "The records", content_type = "application/x-ndjson", body = LogRecord)))]
pub async fn read_logs(
    State(daemon): Shared,
    Extension(waits): Extension<Waits>,
    target: Ref,
    Query(mut query): Query<LogsQuery>,
) -> Result<impl IntoResponse> {
    if query.plain && query.stdout_offset.or(query.stderr_offset).is_some() {
        return Err(Code::Invalid.error("plain text cannot be resumed at an offset; ask for it again"));
    }
    if query.follow {
        crate::daemon::api::tasks::until_started(&daemon, &target).await?;
    }
    let source = Source::open(daemon, &target).await?;
    let (_lease, lengths) = (source.lease_readers(2, query.follow)?, source.sync().await?);
    source.check_offset(Stream::Stdout, query.stdout_offset.unwrap_or(0), lengths)?;
    source.check_offset(Stream::Stderr, query.stderr_offset.unwrap_or(0), lengths)?;
    let drawn_tail = query.tail.take_if(|_| query.plain && source.terminal.is_some());
    let merged = begin(&source, &query, lengths).await?;
    let awaits_reader = source.lossless && source.driver()?.writer == 0;
    let [stdout_offset, stderr_offset] = merged.offsets;
    let start = line(&LogRecord::Start { run: source.id, stdout_offset, stderr_offset, awaits_reader });

    let plain = query.plain.then(|| Box::new(Converting::new(source.terminal.is_some(), drawn_tail, merged.offsets)));
    let reading = Reading { source, waits, query, merged, lengths, sizes_told: 0, _lease };
    let pages = stream::try_unfold(Some((reading, plain)), |state| async {
        let Some((mut reading, plain)) = state else { return Ok(None) };
        let page = match plain {
            Some(plain) => plain.next_page(&mut reading).await.map(|(plain, page)| (Some(plain), page)),
            None => reading.next_page().await.map(|page| (None, page)),
        };
        match page {
            Ok((_, page)) if page.is_empty() => Ok(Some((line(&LogRecord::End)?, None))),
            Ok((plain, page)) => {
                Ok(Some((page.iter().map(line).collect::<Result<Vec<_>>>()?.concat(), Some((reading, plain)))))
            }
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

pub struct Reading {
    source: Source,
    waits: Waits,
    query: LogsQuery,
    merged: Merged,
    /// Of both streams, as last known.
    lengths: [u64; 2],
    /// How many of the terminal's sizes have been passed.
    sizes_told: usize,
    _lease: Lease,
}

impl Reading {
    pub fn is_caught_up(&self) -> bool {
        self.merged.is_at(self.lengths)
    }

    /// The next records, or none after the last. Cancelling it loses nothing.
    pub async fn next_page(&mut self) -> Result<Vec<LogRecord>> {
        loop {
            tokio::task::yield_now().await;
            let page = self.page().map_err(|error| self.source.unusable(&error))?;
            if !page.is_empty() || self.is_caught_up() && !(self.query.follow && self.grow().await?) {
                return Ok(page);
            }
        }
    }

    fn page(&mut self) -> std::io::Result<Vec<LogRecord>> {
        let (mut page, mut bytes, mut ends) = (Vec::new(), 0, self.lengths);
        if let Some(recorded) = self.source.terminal.filter(|_| self.query.sizes || self.query.plain) {
            let sizes = screen::sizes(&self.source.dir, recorded)?;
            let passed = sizes.iter().take_while(|place| place.offset <= self.merged.offsets[0]).count();
            // Of the sizes before the first output, only the last counts.
            let first = if self.sizes_told == 0 { passed.saturating_sub(1) } else { self.sizes_told };
            let told = sizes.iter().take(passed).skip(first);
            page.extend(told.map(|&Place { offset, size }| LogRecord::Resized { offset, size }));
            self.sizes_told = passed;
            ends[0] = sizes.get(passed).map_or(ends[0], |next| next.offset.min(ends[0]));
        }
        while bytes < PAGE_BYTES {
            match self.merged.next(ends)? {
                // `since` can lie ahead.
                Some(LogRecord::Output { time, .. }) if Some(time) < self.query.since => break,
                Some(record) => {
                    bytes += RECORD_BYTES
                        + if let LogRecord::Output { data, .. } = &record { data.as_bytes().len() } else { 0 };
                    page.push(record);
                }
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
