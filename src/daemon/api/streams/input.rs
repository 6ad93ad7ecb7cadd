//! Writing to a run, and deciding who may.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use futures_util::FutureExt;
use http_body_util::BodyExt;

use super::source::Source;
use crate::api::{Claim, Code, Descriptor, Error, InputQuery, Result, SEND_BYTES, SendText, Span, Written};
use crate::daemon::api::Shared;
use crate::daemon::api::extract::{self, Query, Ref};
use crate::logs;
use crate::protocol::keeper::{Reply, Request};

/// Write raw bytes to a run's stdin or terminal.
///
/// The body is passed on as it comes and as fast as the run reads. The answer comes when all of it is written.
#[utoipa::path(post, path = "/v1/runs/{ref}/input", tag = "streams", params(Ref, InputQuery),
    request_body(content = Option<String>, content_type = "application/octet-stream"),
    responses((status = 200, description = "It is written", body = Written)))]
pub async fn write_input(
    State(daemon): Shared,
    target: Ref,
    Query(query): Query<InputQuery>,
    mut body: Body,
) -> Result<Json<Written>> {
    target.caller.check_may_wait()?;
    let source = Source::open(daemon, &target).await?;
    let mut writer = Writer { source, number: query.writer, offset: query.offset };
    if query.wait_ready.is_some() {
        writer.await_reader(query.wait_ready).await?;
    }
    let (mut written, mut last) = (None, None);
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| Code::Invalid.error(format!("cannot read the request's body: {error}")))?;
        if let Ok(bytes) = frame.into_data() {
            written = Some(writer.write(&bytes).await?);
            last = bytes.last().copied().or(last);
        }
    }
    let written = match written {
        Some(written) => written,
        None => writer.write(&[]).await?,
    };
    if query.close {
        // In the middle of a line, a terminal's end-of-file key only submits that line.
        if writer.source.terminal.is_some() && last.is_some_and(|last| !b"\r\n".contains(&last)) {
            writer.close().await?;
        }
        writer.close().await?;
    }
    Ok(Json(written))
}

/// Submit lines to a run, as a person would.
///
/// On a terminal it first waits for a program that is still starting, and presses Enter once the paste is taken in.
#[utoipa::path(post, path = "/v1/runs/{ref}/send", tag = "streams", params(Ref), request_body = SendText,
    responses((status = 200, description = "It is written", body = Written)))]
pub async fn send(
    State(daemon): Shared,
    target: Ref,
    extract::Body(SendText { text, writer, wait_ready }): extract::Body<SendText>,
) -> Result<Json<Written>> {
    let length = text.as_bytes().len();
    if length > SEND_BYTES {
        return Err(Code::TooLarge.error(format!("the text has {length} bytes, and the limit is {SEND_BYTES}")));
    }
    target.caller.check_may_wait()?;
    let source = Source::open(daemon, &target).await?;
    let (run, writer) = (source.id, Writer { source, number: writer, offset: None });
    writer.await_reader(wait_ready).await?;
    writer.outcome(writer.ask(|call| Request::Send { call, run }, text.as_bytes()).await?).map(Json)
}

/// Become the only writer of a run's input, and learn where its streams stand.
///
/// What an earlier writer had already handed over is still written, and `input_bytes` counts it.
#[utoipa::path(post, path = "/v1/runs/{ref}/claim", tag = "streams", params(Ref),
    responses((status = 200, description = "The claim", body = Claim)))]
pub async fn claim(State(daemon): Shared, target: Ref) -> Result<Json<Claim>> {
    let source = Source::open(daemon, &target).await?;
    let (run, mut driver) = (source.id, source.driver()?);
    driver.writer += 1;
    driver.claimant = target.caller.identity();
    logs::create_dir(&source.dir).and_then(|()| driver.store(&source.dir)).map_err(|error| source.unusable(&error))?;
    let progress = match source.ask(|call| Request::Claim { call, run }).await? {
        Reply::Progress(progress) => progress,
        Reply::Refused { reason } => return Err(Code::Unsupported.error(reason)),
        _ => source.recorded()?,
    };
    Ok(Json(Claim {
        writer: driver.writer,
        input_bytes: progress.input_bytes,
        stdout_taken: progress.stdout_taken.max(driver.taken[0]),
        stderr_taken: progress.stderr_taken.max(driver.taken[1]),
    }))
}

/// Gives a run the whole of its input. Doing that again writes only what is missing.
pub async fn write_all(source: &Source, input: &[u8]) -> Result<()> {
    let mut writer = Writer { source: source.clone(), number: None, offset: Some(0) };
    for piece in input.chunks(64 << 10) {
        writer.write(piece).await?;
    }
    writer.close().await
}

struct Writer {
    source: Source,
    /// From its claim.
    number: Option<u64>,
    /// Of its next byte.
    offset: Option<u64>,
}

impl Writer {
    /// Waits until a terminal's program takes input: for up to `limit`, or with none only while it is starting.
    async fn await_reader(&self, limit: Option<Span>) -> Result<()> {
        let Source { id: run, ref name, terminal: Some(_), .. } = self.source else {
            // A pipe keeps what is written until it is read.
            return Ok(());
        };
        self.check_claim()?;
        let within = limit.map(|limit| limit.0);
        match (self.source.ask(|call| Request::AwaitReader { call, run, within }).await?, limit) {
            (Reply::Reader { ready: false }, Some(limit)) => Err(Code::NotReady.error(format!(
                "{name} did not take input within {limit}, and nothing was written; see `vigil capture {name}`"
            ))),
            (Reply::Refused { reason }, Some(_)) => Err(Code::Unsupported.error(reason)),
            _ => Ok(()),
        }
    }

    async fn write(&mut self, bytes: &[u8]) -> Result<Written> {
        let (run, offset) = (self.source.id, self.offset);
        let end = offset.map(|offset| offset.saturating_add(bytes.len() as u64));
        let reply = self.ask(|call| Request::Input { call, run, offset, close: false }, bytes).await?;
        let written = match (reply, end) {
            // A repeat succeeds even if the first write is what ended the run.
            (Reply::NotHeld, Some(end)) => match self.source.recorded()?.input_bytes {
                input_bytes if end <= input_bytes => Written { input_bytes },
                _ => return Err(self.closed()),
            },
            (reply, _) => self.outcome(reply)?,
        };
        self.offset = end;
        Ok(written)
    }

    async fn close(&self) -> Result<()> {
        let run = self.source.id;
        self.check_claim()?;
        // The run sees the end only when no duplicate of the pipe's writing end is left.
        self.source.daemon.change(|runtime| runtime.link.holdings.close(run, Descriptor::Input));
        self.ask(|call| Request::Input { call, run, offset: None, close: true }, &[]).await.map(drop)
    }

    fn check_claim(&self) -> Result<()> {
        self.source.check_writer(self.number.unwrap_or(0))
    }

    /// A keeper that only lost its connection is asked again, if an offset lets it skip what it has written. Its count
    /// dies with it, so after its death neither the daemon nor a client may simply repeat the write.
    async fn ask(&self, make: impl Fn(u64) -> Request, bytes: &[u8]) -> Result<Reply> {
        let Source { daemon, id, name, .. } = &self.source;
        let in_doubt = |why| Code::Internal.error(format!("{why}; part of the input may have reached {name}"));
        let unanswered = |error: Error| match error.code {
            Code::KeeperUnreachable => error.code.error(format!("{error}; the input may still reach {name}")),
            _ => error,
        };
        let mut first_asked = None;
        loop {
            self.source.until_settled().await?;
            // Nothing is awaited between this check and the keeper's queue, so no claim can come between them.
            self.check_claim()?;
            if !self.source.is_held() {
                return Ok(Reply::NotHeld);
            }
            daemon.change(|runtime| runtime.link.is_usable()).map_err(unanswered)?;
            let Some(keeper) = daemon.peek(|runtime| runtime.link.welcome().map(|keeper| keeper.pid)) else {
                daemon.until_keeper().await.map_err(unanswered)?;
                continue;
            };
            if *first_asked.get_or_insert(keeper) != keeper {
                return Err(in_doubt("the keeper died"));
            }
            match daemon.ask(*id, &make, bytes, Vec::new()).await {
                Err(error) if error.code == Code::DaemonUnreachable && daemon.left().now_or_never().is_none() => {
                    if self.offset.is_none() && !bytes.is_empty() {
                        return Err(in_doubt("the keeper died or lost its connection"));
                    }
                }
                reply => return reply.map_err(unanswered),
            }
        }
    }

    fn outcome(&self, reply: Reply) -> Result<Written> {
        match reply {
            Reply::Progress(progress) => Ok(Written { input_bytes: progress.input_bytes }),
            Reply::Refused { reason } => {
                let gap = self.offset > Some(self.source.recorded()?.input_bytes);
                let code = if gap { Code::Invalid } else { Code::AtCapacity };
                Err(code.error(format!("cannot write to {}: {reason}", self.source.name)))
            }
            _ => Err(self.closed()),
        }
    }

    fn closed(&self) -> Error {
        if !self.source.is_live() {
            return self.source.ended();
        }
        let name = &self.source.name;
        Code::NotRunning.error(format!("the input of {name} is closed; a detached run has one only with -i or -t"))
    }
}
