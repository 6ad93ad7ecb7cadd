//! One stream as raw bytes.

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::response::IntoResponse;
use http::StatusCode;

use super::source::{Source, Waits};
use crate::api::{CloseOutput, Code, Descriptor, OutputQuery, Receipt, Result, Stream, header};
use crate::daemon::api::Shared;
use crate::daemon::api::extract::{self, Query, Ref};
use crate::daemon::auth;
use crate::daemon::budget::Lease;
use crate::daemon::runtime::Runtime;
use crate::logs::{Chunk, Reader};
use crate::protocol::keeper::Request;
use crate::rules::cursor::Claimed;
use crate::rules::{Origin, access};

/// Read a run's output as raw bytes.
///
/// The body stops at any gap that the log cap made; ask again from there to learn its size. With `follow` it is then cut
/// off, as when the daemon stops, and lacks its last chunk. Without, it ends short of `Vigil-Length`.
#[utoipa::path(get, path = "/v1/runs/{ref}/output", tag = "streams", params(Ref, OutputQuery),
    responses((status = 200, description = "The bytes", content_type = "application/octet-stream", body = String,
        headers(("Vigil-Offset" = u64, description = "The offset of the first byte."),
            ("Vigil-Length" = u64, description = "The stream's length when the answer began.")))))]
pub async fn read_output(
    State(daemon): Shared,
    Extension(waits): Extension<Waits>,
    target: Ref,
    Query(query): Query<OutputQuery>,
) -> Result<impl IntoResponse> {
    if query.follow {
        crate::daemon::api::tasks::until_started(&daemon, &target).await?;
    }
    let source = Source::open(daemon, &target).await?;
    query.writer.map(|number| source.check_writer(number)).transpose()?;
    let claimed = (source.lossless && !query.peek).then(|| source.claimed()).transpose()?;
    let takes = |claimed: &Claimed| {
        query.writer.is_some() || claimed.read_takes(target.caller.identity(), query.offset.is_some())
    };
    let takes_for = claimed.filter(takes).map(|claimed| claimed.writer);
    if takes_for.is_some() {
        // Reading then lets the log drop what was read.
        let change = |runtime: &Runtime| {
            auth::allow(runtime, &target.caller.scope(runtime)?, Some(source.id), |run| access::Request::Change(run))
        };
        source.daemon.peek(change)?;
    }
    let _lease = source.lease_readers(1, query.follow)?;
    let (stream, wanted, lengths) = (query.stream, query.offset.unwrap_or(0), source.sync().await?);
    source.check_offset(stream, wanted, lengths)?;
    let (mut reader, length) = (source.reader(stream), lengths[stream as usize]);
    // This also opens the first byte's segment, so a rotation cannot make the header untrue.
    let first = reader.read(wanted).map_err(|error| source.unusable(&error))?;
    let offset = first.map_or(length, |chunk| chunk.offset);
    let headers = [
        ("content-type", "application/octet-stream".to_owned()),
        (header::OFFSET, offset.to_string()),
        (header::LENGTH, length.to_string()),
    ];
    let reading = Reading { source, waits, query, takes_for, reader, offset, length, _lease };
    // A chunk is only read when the last has been sent, so a follower that stalls holds no more than that.
    let chunks = futures_util::stream::try_unfold(reading, |mut reading| async {
        reading.next().await.map(|bytes| bytes.map(|bytes| (bytes, reading)))
    });
    Ok((headers, Body::from_stream(chunks)))
}

struct Reading {
    source: Source,
    waits: Waits,
    query: OutputQuery,
    /// The claim under which it takes what it has sent.
    takes_for: Option<u64>,
    reader: Reader,
    offset: u64,
    /// The stream's length, as last known.
    length: u64,
    _lease: Lease,
}

impl Reading {
    async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        let stream = self.query.stream;
        if let Some(number) = self.takes_for {
            match self.source.check_writer(number) {
                // A reader that named no claim goes on as an onlooker.
                Err(error) if error.code == Code::Superseded && self.query.writer.is_none() => self.takes_for = None,
                checked => checked.and_then(|()| self.source.take(stream, self.offset))?,
            }
        }
        if self.offset >= self.length && self.query.follow {
            self.length = self.source.growth(&self.waits, stream, self.offset).await?[stream as usize];
        }
        if self.offset >= self.length {
            return Ok(None);
        }
        self.query.writer.map(|number| self.source.check_writer(number)).transpose()?;
        tokio::task::yield_now().await;
        let chunk = self.reader.read(self.offset).map_err(|error| self.source.unusable(&error))?;
        let Some(Chunk { bytes, .. }) = chunk.filter(|chunk| chunk.offset == self.offset) else {
            // Only the true end of what is followed may look like an end.
            let gap = || Code::NotFound.error(format!("the log no longer has byte {} of the {stream}", self.offset));
            return if self.query.follow { Err(gap()) } else { Ok(None) };
        };
        self.offset += bytes.len() as u64;
        Ok(Some(bytes))
    }
}

/// Stop reading a foreground run's output, so that its writer gets SIGPIPE.
#[utoipa::path(delete, path = "/v1/runs/{ref}/output", tag = "streams", params(Ref, CloseOutput),
    responses((status = 204, description = "It is closed")))]
pub async fn close_output(
    State(daemon): Shared,
    target: Ref,
    Query(CloseOutput { stream }): Query<CloseOutput>,
) -> Result<StatusCode> {
    let ours = match stream {
        Stream::Stdout => Descriptor::StdoutSource,
        Stream::Stderr => Descriptor::StderrSource,
    };
    let source = Source::open(daemon, &target).await?;
    let run = source.id;
    source.daemon.change(|runtime| {
        if runtime.record(run)?.origin == Origin::Detached {
            return Err(Code::Unsupported.error(format!("{} is detached, so its output is always read", source.name)));
        }
        runtime.link.holdings.close(run, ours);
        runtime.link.send(Request::CloseOutput { run, stream }, Vec::new(), Vec::new());
        Ok(())
    })?;
    // The keeper takes requests in order, so its answer means that it has closed its end.
    source.ask(|call| Request::Sync { call, run }).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Say how much output has been dealt with, so that a lossless run's log can drop it.
#[utoipa::path(post, path = "/v1/runs/{ref}/output/taken", tag = "streams", params(Ref), request_body = Receipt,
    responses((status = 204, description = "It is noted")))]
pub async fn mark_taken(
    State(daemon): Shared,
    target: Ref,
    extract::Body(Receipt { stream, offset, writer }): extract::Body<Receipt>,
) -> Result<StatusCode> {
    let source = Source::open(daemon, &target).await?;
    source.check_offset(stream, offset, source.logged()?)?;
    writer.map(|number| source.check_writer(number)).transpose()?;
    if writer.is_some() || source.claimed()?.receipt_counts(target.caller.identity()) {
        source.take(stream, offset)?;
    }
    Ok(StatusCode::NO_CONTENT)
}
