//! Running one command in one request.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use http::{HeaderMap, StatusCode};
use serde_json::json;

use super::input;
use super::source::Source;
use super::tail::Tail;
use crate::api::{Code, Command, Finished, Launch, Result, Run, RunId, Stop, Stream, Text, header};
use crate::daemon::api::Shared;
use crate::daemon::api::extract::{self, Idempotency};
use crate::daemon::api::inheritance::WouldRenew;
use crate::daemon::api::launch::{admit_or_replay, launched, replay_header};
use crate::daemon::auth::{Caller, Peer};
use crate::daemon::removal::{self, Hold};
use crate::daemon::runtime::{LaunchRequest, Runtime};
use crate::daemon::shared::Daemon;
use crate::lifecycle::Then;
use crate::protocol::keeper::Descriptors;
use crate::rules::Declared;
use crate::rules::inheritance::{Examined, open_files};

/// Launch a command, wait for it, and give its status and the end of its output.
///
/// The answer comes once no process of it is left, and the run is deleted with it. A caller that hangs up or dies stops
/// the command. If the daemon dies, repeat the request with its `Idempotency-Key` and `Vigil-Repeat` to go on waiting.
#[utoipa::path(post, path = "/v1/commands", tag = "runs", request_body = Command,
    params(Idempotency, ("Vigil-Repeat" = Option<String>, Header, nullable = false,
        description = "The request was sent before. If its command may have ended and been deleted, answer `not_found`. With the value `answered`, it is known to have run.")),
    responses((status = 200, description = "The ended run, with its output", body = Finished)))]
pub async fn run_command(
    State(daemon): Shared,
    caller: Caller,
    Idempotency { key }: Idempotency,
    would_renew: WouldRenew,
    headers: HeaderMap,
    extract::Body(command): extract::Body<Command>,
) -> Result<Response> {
    caller.check_may_wait()?;
    // Taken before the launch, so that no command runs whose output could not be read.
    let readers = Source::lease(&daemon, 2, true)?;
    let (most, (launch, input)) = (command.output_bytes(), command.split());
    let Examined { attributes, sandbox } = would_renew.examine(&daemon, &caller).await?;
    // Its owner's death ends it even if no daemon was there to see the hang-up.
    let owner = launch.owner.or(if let Peer::Process(pid, _) = caller.peer { Some(pid) } else { None });
    let launch = Launch { owner, open_files: launch.open_files.or(open_files(&attributes)), ..launch };
    // No header has a line end, so a key of another route never finds a run for this one to stop or delete.
    let key = key.map(|key| format!("command\n{key}"));
    let repeated = key.as_deref().zip(headers.get(header::REPEAT).map(|how| how == "answered"));
    let first =
        daemon.peek(|runtime| repeated.map(|(key, answered)| hold_first(runtime, key, answered)).transpose())?;
    let declared = Declared { launch, source: None, attributes };
    let request = LaunchRequest { declared, caller: Some(caller), sandbox, key, descriptors: Descriptors::new() };
    let (id, replay) = admit_or_replay(&daemon, request).await?;
    let source = daemon.peek(|runtime| Source::of(&daemon, runtime, id))?;
    drop(first);

    let mut waiter = Waiter { daemon: daemon.clone(), id, stops: true };
    let ended = attend(&source, input).await;
    waiter.stops = ended.as_ref().is_err_and(|error| error.code != Code::DaemonUnreachable);
    let run = match ended {
        Err(error) if error.code == Code::LaunchFailed => {
            // `error.run` is about to be deleted, and holds the step that failed and its errno.
            let run = daemon.peek(|runtime| runtime.view(id))?;
            drop(source);
            forget(&daemon, id).await;
            let body = Json(json!({"error": error, "run": run}));
            return Ok((StatusCode::UNPROCESSABLE_ENTITY, replay_header(replay), body).into_response());
        }
        ended => ended?,
    };

    let [stdout, stderr] = source.sync().await?;
    let stdout = Tail::find(&source, Stream::Stdout, stdout, most).await?;
    let stderr = Tail::find(&source, Stream::Stderr, stderr, most).await?;
    let mut head = serde_json::to_vec(&run).map_err(|error| Code::Internal.error(error.to_string()))?;
    head.pop();
    let end = async move {
        drop((source, readers));
        forget(&daemon, id).await;
        Ok(Vec::new())
    };
    // The JSON is whole before the run is deleted, so the daemon's death meanwhile costs only the body's last chunk.
    let end = stream::iter([Ok(b"}".to_vec())]).chain(stream::once(end));
    let body = stream::iter([Ok(head)]).chain(stdout.fields()).chain(stderr.fields()).chain(end);
    Ok((replay_header(replay), [("content-type", "application/json")], Body::from_stream(body)).into_response())
}

/// Keeps the run that a repeated request made. With none, the request is only safe if none can have been deleted.
fn hold_first(runtime: &Runtime, key: &str, answered: bool) -> Result<Option<Hold>> {
    match runtime.commits.store.run_with_key(key)? {
        None if answered || !runtime.runs.removals.keeps_all() => Err(Code::NotFound
            .error("the command may have run while its caller was away, and its result is gone; it was not run again")),
        found => Ok(found.map(|id| runtime.runs.removals.hold(id))),
    }
}

/// Gives the command its input, and waits until it and all below it have ended.
async fn attend(source: &Source, input: Option<Text>) -> Result<Run> {
    launched(&source.daemon, source.id).await?;
    let fed = async {
        let Some(input) = &input else { return Ok(()) };
        // A command need not read all of its input.
        input::write_all(source, input.as_bytes())
            .await
            .or_else(|error| if error.code == Code::NotRunning { Ok(()) } else { Err(error) })
    };
    tokio::select! {
        Err(error) = fed => Err(error),
        ended = source.daemon.until_run(source.id, |record| !record.is_live() && !record.draining) => ended,
    }
}

/// The run would be deleted soon anyway, and still is if this fails. But the caller may look as soon as it is answered.
async fn forget(daemon: &Arc<Daemon>, id: RunId) {
    daemon.change(|runtime| runtime.runs.removals.stop_keeping(id));
    let daemon = daemon.clone();
    let _ = tokio::spawn(async move { removal::remove_only(&daemon, id).await }).await;
}

/// Stops the command when its request is dropped, which is how a hang-up shows.
struct Waiter {
    daemon: Arc<Daemon>,
    id: RunId,
    stops: bool,
}

impl Drop for Waiter {
    fn drop(&mut self) {
        // A daemon that leaves drops its requests too, and their callers come back to the next one.
        if self.stops && futures_util::FutureExt::now_or_never(self.daemon.left()).is_none() {
            let stop = Stop { reason: Some("nobody waits for the command any more".into()), ..Stop::default() };
            // A stop that cannot be recorded is carried out all the same.
            let _ = self.daemon.change(|runtime| runtime.stop(self.id, &stop, Then::Stay));
        }
    }
}
