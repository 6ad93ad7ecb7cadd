//! The routes that stop, signal and pause a run.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use utoipa_axum::routes;

use super::extract::{Body, Ref};
use super::{Routes, Shared};
use crate::api::{self, Code, Kill, Result, Run, Span, Stop};
use crate::daemon::shared::Daemon;
use crate::lifecycle::{RunId, Then};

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
    let empty = daemon.until(id, |engine| {
        let record = engine.record(id)?;
        if record.life.state().is_live() || record.draining {
            return Ok(None);
        }
        if let Some(error) = engine.storage_error().filter(|_| !engine.is_recorded(id)) {
            return Err(error.code.error(format!("{} has ended, but that is not recorded yet: {error}", record.name)));
        }
        let run = engine.view(id)?;
        engine.release_tree(id);
        Ok(Some(run))
    });
    let Some(wait) = stop.wait else {
        return empty.await;
    };
    tokio::time::timeout(wait.0, empty).await.unwrap_or_else(|_| {
        let pids: Vec<_> = daemon.now(|engine| engine.survivors(id)).iter().map(u32::to_string).collect();
        Err(Code::StillStopping
            .error(format!("run {id} is still stopping after {wait}; these pids survive: {}", pids.join(", "))))
    })
}

/// Stops a run for good, and waits until it is empty.
pub async fn stop_run(daemon: &Daemon, id: RunId, stop: &Stop) -> Result<Run> {
    let was_live = daemon.now(|engine| {
        let was_live = engine.record(id)?.life.state().is_live();
        engine.stop(id, stop, Then::Stay).map(|()| was_live)
    })?;
    if was_live { stopped(daemon, id, stop).await } else { daemon.now(|engine| engine.view(id)) }
}

/// Stop a run and all below it: TERM, the grace, then KILL.
///
/// The answer comes when its cgroup is empty. On a run that has ended it only cancels a pending restart.
#[utoipa::path(post, path = "/v1/runs/{ref}/stop", tag = "runs", params(Ref), request_body = Option<Stop>,
    responses((status = 200, description = "The ended run", body = Run)))]
async fn stop(State(daemon): Shared, target: Ref, Body(stop): Body<Stop>) -> Result<Json<Run>> {
    let id = daemon.with(|engine| target.target(engine)).await?;
    stop_run(&daemon, id, &stop).await.map(Json)
}

/// Send a signal to the main process or, without one, stop the run with no grace.
#[utoipa::path(post, path = "/v1/runs/{ref}/kill", tag = "runs", params(Ref), request_body = Option<Kill>,
    responses((status = 200, description = "The run", body = Run)))]
async fn kill(State(daemon): Shared, target: Ref, Body(kill): Body<Kill>) -> Result<Json<Run>> {
    let id = daemon.with(|engine| target.target(engine)).await?;
    match kill.signal {
        Some(signal) => daemon.now(|engine| engine.signal(id, signal).and_then(|()| engine.view(id))),
        None => stop_run(&daemon, id, &Stop { grace: Some(Span(Duration::ZERO)), ..Stop::default() }).await,
    }
    .map(Json)
}

/// Freeze a run and all below it.
#[utoipa::path(post, path = "/v1/runs/{ref}/pause", tag = "runs", params(Ref), responses((status = 200, description = "The paused run", body = Run)))]
async fn pause(State(daemon): Shared, target: Ref) -> Result<Json<Run>> {
    let id = daemon.with(|engine| target.target(engine).and_then(|id| engine.freeze(id, true).map(|()| id))).await?;
    let frozen = daemon.until(id, |engine| {
        let thawed = matches!(engine.record(id)?.life.state(), api::State::Running | api::State::Lingering);
        (!thawed || engine.entry(id).is_none_or(|entry| !entry.freezing)).then(|| engine.view(id)).transpose()
    });
    let Ok(run) = tokio::time::timeout(FREEZING, frozen).await else {
        daemon.now(|engine| engine.freeze(id, false))?;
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

/// Thaw a paused run.
#[utoipa::path(post, path = "/v1/runs/{ref}/resume", tag = "runs", params(Ref), responses((status = 200, description = "The run", body = Run)))]
async fn resume(State(daemon): Shared, target: Ref) -> Result<Json<Run>> {
    let id = daemon.with(|engine| target.target(engine).and_then(|id| engine.freeze(id, false).map(|()| id))).await?;
    daemon.now(|engine| engine.view(id)).map(Json)
}

/// Report that a run is well.
///
/// It counts for the nearest run, from this one upwards, that has a heartbeat deadline.
#[utoipa::path(post, path = "/v1/runs/{ref}/heartbeat", tag = "runs", params(Ref), responses((status = 200, description = "The run", body = Run)))]
async fn heartbeat(State(daemon): Shared, target: Ref) -> Result<Json<Run>> {
    let id = daemon.with(|engine| target.target(engine).and_then(|id| engine.heartbeat(id).map(|()| id))).await?;
    daemon.now(|engine| engine.view(id)).map(Json)
}
