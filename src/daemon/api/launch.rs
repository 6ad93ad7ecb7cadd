//! The routes that make a run.

use std::time::Duration;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use http::StatusCode;
use utoipa_axum::routes;

use super::extract::{Body, Idempotency, Ref};
use super::inheritance::WouldRenew;
use super::{Routes, Shared};
use crate::api::{
    Code, Descriptor, EnvChanges, Error, Launch, ProcessReport, Relaunch, Result, Run, Start, Task, Track, header,
};
use crate::daemon::auth::Caller;
use crate::daemon::runtime::{Admitted, LaunchRequest};
use crate::daemon::server::Passed;
use crate::daemon::shared::Daemon;
use crate::lifecycle::{RunId, Then};
use crate::linux::clock;
use crate::protocol::keeper::Descriptors;
use crate::rules::inheritance::{Examined, open_files};
use crate::rules::replay::Replay;
use crate::rules::{self, Declared, Origin, environment};

/// How long after their KILL the leftovers of a dead run may hold its name.
const UNKILLABLE: Duration = Duration::from_secs(10);
/// How long a launch waits for the descriptors of runs that have ended.
const RELEASE: Duration = Duration::from_secs(2);

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(launch))
        .routes(routes!(start))
        .routes(routes!(restart))
        .routes(routes!(report_process))
        .routes(routes!(track))
}

/// Records a run, once what is left of a dead one with its name has been ended.
pub async fn admit(daemon: &Daemon, request: LaunchRequest) -> Result<RunId> {
    admit_or_replay(daemon, request).await.map(|(id, _)| id)
}

/// As [`admit`], and says so if an earlier request with the same key made the run.
pub async fn admit_or_replay(daemon: &Daemon, mut request: LaunchRequest) -> Result<(RunId, Option<Replay>)> {
    let _passed = daemon.peek(|runtime| runtime.descriptors.count(request.descriptors.len()));
    let mut release_by = None;
    loop {
        let admitted = daemon.command(|runtime| runtime.launch(&mut request)).await;
        if admitted.is_err() {
            daemon.until_no_doubt().await?;
        }
        let holder = match admitted? {
            Admitted::Recorded(id) => return Ok((id, None)),
            Admitted::Replayed(id, replay) => return Ok((id, Some(replay))),
            Admitted::AfterRun(holder) => holder,
            Admitted::AfterKeeper => {
                daemon.until_keeper().await?;
                continue;
            }
            Admitted::AfterRelease(ended, refusal) => {
                let deadline = *release_by.get_or_insert_with(|| tokio::time::Instant::now() + RELEASE);
                let released = daemon.until(ended, |runtime| Ok((!runtime.is_held(ended)).then_some(())));
                tokio::time::timeout_at(deadline, released).await.map_err(|_| refusal)??;
                continue;
            }
        };
        let kill_at = daemon.peek(|runtime| runtime.runs.tree.get(holder)?.life.kill_at());
        let patience = kill_at.unwrap_or_default().since(clock::mono()) + UNKILLABLE;
        let decided = daemon
            .until_run(holder, |record| !record.is_live() || record.life.kill_at() != kill_at || kill_at.is_none());
        let stuck = |_| {
            Code::AgentBusy.error(format!("run {holder} has the name, and processes of it have outlived their KILL"))
        };
        tokio::time::timeout(patience, decided).await.map_err(stuck)??;
    }
}

/// Waits for the run's `exec`.
pub async fn launched(daemon: &Daemon, id: RunId) -> Result<Run> {
    let run = daemon.until(id, |runtime| {
        let record = runtime.record(id)?;
        (!record.life.is_unborn() || record.origin == Origin::InPlace).then(|| runtime.view(id)).transpose()
    });
    match run.await? {
        Run { error: Some(why), name, .. } => {
            Err(Error { run: Some(id), ..Code::LaunchFailed.error(format!("cannot launch {name}: {why}")) })
        }
        run => Ok(run),
    }
}

pub fn replay_header(replay: Option<Replay>) -> Option<[(&'static str, &'static str); 1]> {
    replay.map(|replay| [(header::REPLAY, replay.into())])
}

/// What became of a launch that was recorded.
struct Created {
    run: Result<Run>,
    replay: Option<Replay>,
}

impl IntoResponse for Created {
    fn into_response(self) -> Response {
        (replay_header(self.replay), self.run.map(|run| (StatusCode::CREATED, Json(run)))).into_response()
    }
}

async fn created(daemon: &Daemon, request: LaunchRequest) -> Result<Created> {
    let (id, replay) = admit_or_replay(daemon, request).await?;
    let mut run = launched(daemon, id).await;
    if let (Ok(run), Some(Replay::Different)) = (&mut run, replay) {
        let why =
            "Nothing was launched: this is the run of an earlier, different request with the same Idempotency-Key.";
        run.warnings.push(why.into());
    }
    Ok(Created { run, replay })
}

fn unpack(launch: &Launch, passed: &Passed) -> Result<Descriptors> {
    let (roles, fds) = (launch.foreground.as_deref().unwrap_or_default(), passed.take()?);
    let sent = fds.len();
    let descriptors: Descriptors = roles.iter().copied().zip(fds).collect();
    if [sent, descriptors.len()] != [roles.len(); 2] || descriptors.contains_key(&Descriptor::Pidfd) {
        return Err(Code::Invalid.error(format!(
            "foreground must name each of the {sent} descriptors that came with the request once, and no pidfd"
        )));
    }
    Ok(descriptors)
}

/// Launch a run.
///
/// The answer comes once the command's `exec` has succeeded. A launch that fails is recorded as `error`.
/// One with `queue`, `after` or `priority` adds a task instead, as `POST /v1/tasks` does.
#[utoipa::path(post, path = "/v1/runs", tag = "runs", params(Idempotency), request_body = Launch,
    responses((status = 201, description = "The run", body = Run), (status = 202, description = "The task", body = Task)))]
async fn launch(
    State(daemon): Shared,
    caller: Caller,
    Idempotency { key }: Idempotency,
    Extension(passed): Extension<Passed>,
    would_renew: WouldRenew,
    Body(launch): Body<Launch>,
) -> Result<Response> {
    if launch.is_task() {
        return super::tasks::add(&daemon, &caller, key, would_renew, launch, StatusCode::ACCEPTED).await;
    }
    let descriptors = unpack(&launch, &passed)?;
    // `vigil exec` forks the command itself, and so passes everything on.
    let Examined { attributes, sandbox } =
        if launch.in_place { Examined::default() } else { would_renew.examine(&daemon, &caller).await? };
    let launch = Launch { open_files: launch.open_files.or(open_files(&attributes)), ..launch };
    let declared = Declared { launch, source: None, attributes };
    let request = LaunchRequest { declared, caller: Some(caller), sandbox, key, descriptors };
    Ok(created(&daemon, request).await?.into_response())
}

async fn start_again(
    daemon: &Daemon,
    id: RunId,
    caller: Caller,
    key: Option<String>,
    changes: &EnvChanges,
    resume: bool,
    would_renew: WouldRenew,
) -> Result<Created> {
    let sandbox = would_renew.examine(daemon, &caller).await?.sandbox;
    let mut declared = daemon.peek(|runtime| runtime.next_launch(id))?;
    environment::change(&mut declared.launch, changes);
    if resume {
        daemon.peek(|runtime| rules::hibernation::resume(&mut declared.launch, &*runtime.record(id)?))?;
    }
    created(daemon, LaunchRequest { declared, caller: Some(caller), sandbox, key, descriptors: Descriptors::new() })
        .await
}

/// Launch a new, detached run of an agent that has ended.
#[utoipa::path(post, path = "/v1/runs/{ref}/start", tag = "runs", params(Ref, Idempotency), request_body = Option<Start>,
    responses((status = 201, description = "The new run", body = Run)))]
async fn start(
    State(daemon): Shared,
    target: Ref,
    Idempotency { key }: Idempotency,
    would_renew: WouldRenew,
    Body(Start { env, unset_env, resume }): Body<Start>,
) -> Result<Created> {
    let id = daemon.query(|runtime| target.find(runtime)).await?;
    start_again(&daemon, id, target.caller, key, &EnvChanges { env, unset_env }, resume, would_renew).await
}

/// Stop an agent's run and launch its next, as one intent that outlives the request.
#[utoipa::path(post, path = "/v1/runs/{ref}/restart", tag = "runs", params(Ref), request_body = Option<Relaunch>,
    responses((status = 200, description = "The new run", body = Run)))]
async fn restart(
    State(daemon): Shared,
    target: Ref,
    would_renew: WouldRenew,
    Body(relaunch): Body<Relaunch>,
) -> Result<Json<Run>> {
    let (stop, changes) = relaunch.split();
    let (id, name, was_live) = daemon
        .command(|runtime| {
            let name = runtime.record(target.find(runtime)?)?.name.clone();
            let id = runtime.resolve(&name, &target.caller)?;
            // A healthy run is not stopped for a launch that would be refused.
            let mut next = runtime.next_launch(id)?;
            environment::change(&mut next.launch, &changes);
            runtime.check_launch(&next.launch)?;
            runtime.link.is_usable().and_then(|_| runtime.check_disk(0))?;
            let was_live = runtime.record(id)?.is_live();
            was_live.then(|| runtime.stop(id, &stop, Then::Again)).transpose()?;
            if was_live && changes != EnvChanges::default() {
                let next = rules::restart::for_later(&next, &name);
                runtime.transact(|transaction| transaction.store.declare(&name, Some(&next))).map_err(|error| {
                    error.code.error(format!("{name} is restarting with its old environment: {error}"))
                })?;
            }
            Ok((id, name, was_live))
        })
        .await?;
    if !was_live {
        return start_again(&daemon, id, target.caller.clone(), None, &changes, false, would_renew)
            .await?
            .run
            .map(Json);
    }
    super::control::stopped(&daemon, id, &stop).await?;
    let replaced = daemon.until(id, |runtime| match runtime.record(id)?.is_open() || !runtime.is_recorded(id) {
        true => runtime
            .runs
            .resources(id)
            .and_then(|run| run.refusal.clone())
            .map_or(runtime.link.check(), Err)
            .map(|()| None),
        false => Ok(Some(())),
    });
    replaced.await.map_err(|error| error.code.error(format!("{name} was stopped, and its next run waits: {error}")))?;
    match daemon.peek(|runtime| runtime.resolve(&name, &target.caller))? {
        same if same == id => {
            Err(Code::NotRunning.error(format!("{name} was stopped, and its restart was then cancelled")))
        }
        new => {
            let mut run = launched(&daemon, new).await?;
            // A replacement is launched for no caller, so it has not been compared with this one's sandbox.
            let compared = daemon.change(|runtime| {
                let examined = runtime.examine(&target.caller).ok().filter(|found| found.sandbox != Default::default());
                runtime.inheritance(&examined?).ok()
            });
            run.warnings = compared.map_or(run.warnings, |compared| compared.warnings);
            Ok(Json(run))
        }
    }
}

/// Report on the process of an `in_place` run.
///
/// Only the process that launched the run may. A pidfd is sent as `SCM_RIGHTS` with the request.
#[utoipa::path(post, path = "/v1/runs/{ref}/process", tag = "runs", params(Ref), request_body = ProcessReport,
    responses((status = 200, description = "The run", body = Run)))]
async fn report_process(
    State(daemon): Shared,
    target: Ref,
    Extension(passed): Extension<Passed>,
    Body(report): Body<ProcessReport>,
) -> Result<Json<Run>> {
    let pidfd = passed.take()?.pop();
    // The answer tells of the very change that the journal may hold, so it does not wait for the database.
    daemon.take_in_exits().await?;
    daemon.change(|runtime| {
        let id = target.find(runtime)?;
        runtime.report_process(id, &target.caller, report, pidfd)?;
        runtime.view(id).map(Json)
    })
}

/// Record a process that vigil did not launch as a run.
#[utoipa::path(post, path = "/v1/tracked", tag = "runs", request_body = Track,
    responses((status = 201, description = "The new run", body = Run), (status = 200, description = "The run that tracks it already", body = Run)))]
async fn track(State(daemon): Shared, Body(track): Body<Track>) -> Result<(StatusCode, Json<Run>)> {
    daemon
        .command(|runtime| {
            let (id, new) = runtime.track(&track)?;
            Ok((if new { StatusCode::CREATED } else { StatusCode::OK }, Json(runtime.view(id)?)))
        })
        .await
}
