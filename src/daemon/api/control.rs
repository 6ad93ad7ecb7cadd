//! The routes that stop, signal and pause a run.

use std::collections::BTreeSet;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use utoipa_axum::routes;

use super::extract::{Body, Ref};
use super::{Routes, Shared, to_its_end};
use crate::api::{self, Code, Kill, Result, Run, Span, Stop};
use crate::daemon::runtime::Runtime;
use crate::daemon::shared::{Daemon, Pace};
use crate::daemon::turn;
use crate::lifecycle::{RunId, Then};
use crate::linux::cgroup::group;

/// How long a process in uninterruptible sleep may keep its cgroup from freezing.
const FREEZING: Duration = Duration::from_secs(30);

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(stop))
        .routes(routes!(kill))
        .routes(routes!(pause))
        .routes(routes!(resume))
        .routes(routes!(heartbeat))
}

/// Waits for a run that is being stopped, and for all below it.
pub async fn stopped(daemon: &Daemon, id: RunId, stop: &Stop) -> Result<Run> {
    let empty = async {
        let run = daemon.until(id, |runtime| {
            let record = runtime.record(id)?;
            if record.is_live() || record.draining {
                return Ok(None);
            }
            if let Some(error) = runtime.commits.error().filter(|_| !runtime.is_recorded(id)) {
                return Err(error
                    .code
                    .error(format!("{} has ended, but that is not recorded yet: {error}", record.name)));
            }
            runtime.view(id).map(Some)
        });
        let run = run.await?;
        // The client may look at the cgroups as soon as it is answered.
        let mut pace = Pace::new();
        for id in daemon.peek(|runtime| runtime.runs.tree.subtree(id)) {
            daemon.change(|runtime| runtime.release(id));
            pace.step().await;
        }
        Ok(run)
    };
    let Some(wait) = stop.wait else {
        return empty.await;
    };
    tokio::time::timeout(wait.0, empty).await.unwrap_or_else(|_| {
        let pids: Vec<_> = daemon.peek(|runtime| survivors(runtime, id)).iter().map(u32::to_string).collect();
        Err(Code::StillStopping
            .error(format!("run {id} is still stopping after {wait}; these pids survive: {}", pids.join(", "))))
    })
}

/// The processes that keep a run, or one below it, from ending.
fn survivors(runtime: &Runtime, id: RunId) -> BTreeSet<u32> {
    let main = runtime.runs.tree.get(id).filter(|run| !run.life.main_has_ended()).and_then(|run| run.main);
    let members = runtime.runs.group(id).and_then(|group| group::pids_below(group.dir()).ok());
    members.into_iter().flatten().chain(main.map(|main| main.pid)).collect()
}

/// Stops a run for good, and waits until it is empty.
pub async fn stop_run(daemon: &Daemon, id: RunId, stop: &Stop) -> Result<Run> {
    let was_live = daemon.change(|runtime| {
        let was_live = runtime.record(id)?.is_live();
        runtime.stop(id, stop, Then::Stay).map(|()| was_live)
    })?;
    if was_live { stopped(daemon, id, stop).await } else { daemon.peek(|runtime| runtime.view(id)) }
}

/// Stop a run and all below it: TERM, the grace, then KILL.
///
/// The answer comes when its cgroup is empty. On a run that has ended it only cancels a pending restart.
/// With `turn`, it comes when that turn's processes are gone.
#[utoipa::path(post, path = "/v1/runs/{ref}/stop", tag = "runs", params(Ref), request_body = Option<Stop>,
    responses((status = 200, description = "The ended run", body = Run)))]
async fn stop(State(daemon): Shared, target: Ref, Body(stop): Body<Stop>) -> Result<Json<Run>> {
    let id = daemon.query(|runtime| target.find(runtime)).await?;
    if !stop.turn {
        return stop_run(&daemon, id, &stop).await.map(Json);
    } else if stop.main_first || stop.if_idle {
        return Err(Code::Invalid.error("turn leaves the agent alone, so main_first and if_idle do not apply"));
    }
    stop.reason.iter().try_for_each(|reason| crate::rules::validate::title("the reason", reason))?;
    let wait = stop.wait;
    let ended = to_its_end(async move { turn::stop(&daemon, id, &stop, &target.caller).await });
    let Some(wait) = wait else {
        return ended.await.map(Json);
    };
    let late = |_| Code::StillStopping.error(format!("the turn of run {id} still has processes after {wait}"));
    tokio::time::timeout(wait.0, ended).await.map_err(late)?.map(Json)
}

/// Send a signal to the main process or, without one, stop the run with no grace.
#[utoipa::path(post, path = "/v1/runs/{ref}/kill", tag = "runs", params(Ref), request_body = Option<Kill>,
    responses((status = 200, description = "The run", body = Run)))]
async fn kill(State(daemon): Shared, target: Ref, Body(kill): Body<Kill>) -> Result<Json<Run>> {
    let id = daemon.query(|runtime| target.find(runtime)).await?;
    match kill.signal {
        Some(signal) => daemon.change(|runtime| runtime.signal(id, signal).and_then(|()| runtime.view(id))),
        None => stop_run(&daemon, id, &Stop { grace: Some(Span(Duration::ZERO)), ..Stop::default() }).await,
    }
    .map(Json)
}

/// Freeze a run and all below it.
#[utoipa::path(post, path = "/v1/runs/{ref}/pause", tag = "runs", params(Ref), responses((status = 200, description = "The paused run", body = Run)))]
async fn pause(State(daemon): Shared, target: Ref) -> Result<Json<Run>> {
    let id =
        daemon.command(|runtime| target.find(runtime).and_then(|id| runtime.freeze(id, true).map(|()| id))).await?;
    let frozen = daemon.until(id, |runtime| {
        let thawed = matches!(runtime.record(id)?.life.state(), api::State::Running | api::State::Lingering);
        (!thawed || runtime.runs.resources(id).is_none_or(|run| !run.freezing)).then(|| runtime.view(id)).transpose()
    });
    let Ok(run) = tokio::time::timeout(FREEZING, frozen).await else {
        daemon.change(|runtime| runtime.freeze(id, false))?;
        return Err(Code::AgentBusy
            .error(format!("run {id} did not freeze, and goes on: a process of it is stuck in the kernel")));
    };
    match run? {
        run if run.state == api::State::Paused => Ok(Json(run)),
        Run { name, state, .. } => {
            Err(Code::NotRunning.error(format!("{name} was resumed or ended before it froze, and is {state}")))
        }
    }
}

/// Thaw a paused run, and continue a suspended one.
#[utoipa::path(post, path = "/v1/runs/{ref}/resume", tag = "runs", params(Ref), responses((status = 200, description = "The run", body = Run)))]
async fn resume(State(daemon): Shared, target: Ref) -> Result<Json<Run>> {
    let id = daemon.command(|runtime| target.find(runtime).and_then(|id| runtime.resume(id).map(|()| id))).await?;
    daemon.peek(|runtime| runtime.view(id)).map(Json)
}

/// Report that a run is well.
///
/// It counts for the nearest run, from this one upwards, that has a heartbeat deadline.
#[utoipa::path(post, path = "/v1/runs/{ref}/heartbeat", tag = "runs", params(Ref), responses((status = 200, description = "The run", body = Run)))]
async fn heartbeat(State(daemon): Shared, target: Ref) -> Result<Json<Run>> {
    let id = daemon.command(|runtime| target.find(runtime).and_then(|id| runtime.heartbeat(id).map(|()| id))).await?;
    daemon.peek(|runtime| runtime.view(id)).map(Json)
}
