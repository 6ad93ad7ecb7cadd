//! The routes that read runs, and those that hide or delete them.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use utoipa_axum::routes;

use super::extract::{Body, Query, Ref};
use super::{Routes, Shared};
use crate::api::{Prune, Pruned, Result, Run, RunFilter, Until, Wait};
use crate::daemon::caller::Caller;
use crate::daemon::shared::Daemon;
use crate::lifecycle::RunId;
use crate::protocol::keeper::Request;

/// How long a removal waits for logs to be closed. Only a suspended foreground client takes that long.
const CLOSING: Duration = Duration::from_secs(2);
/// How long reading a run waits for the keeper's counts.
const COUNTING: Duration = Duration::from_secs(1);

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_runs))
        .routes(routes!(inspect, remove))
        .routes(routes!(history))
        .routes(routes!(wait))
        .routes(routes!(archive))
        .routes(routes!(prune))
}

/// List runs, oldest first.
///
/// These are the live runs, and the latest run of each unarchived top-level agent.
#[utoipa::path(get, path = "/v1/runs", tag = "runs", params(RunFilter), responses((status = 200, description = "The runs", body = Vec<Run>)))]
async fn list_runs(State(daemon): Shared, filter: RunFilter) -> Result<Json<Vec<Run>>> {
    daemon.with(|engine| engine.list(&filter)).await.map(Json)
}

/// Read one run, with its open items and its processes.
#[utoipa::path(get, path = "/v1/runs/{ref}", tag = "runs", params(Ref), responses((status = 200, description = "The run", body = Run)))]
async fn inspect(State(daemon): Shared, target: Ref) -> Result<Json<Run>> {
    let (id, has_streams) = daemon
        .with(|engine| {
            let id = target.find(engine)?;
            Ok((id, engine.entry(id).is_some_and(|entry| !entry.descriptors.is_empty())))
        })
        .await?;
    // The keeper has the newest counts of input and output. Without it the rest of the answer is still true.
    if has_streams {
        let _ = tokio::time::timeout(COUNTING, daemon.ask(id, |call| Request::Sync { call, run: id }, &[], &[])).await;
    }
    daemon.with(|engine| engine.inspect(id)).await.map(Json)
}

/// List an agent's runs, oldest first.
#[utoipa::path(get, path = "/v1/runs/{ref}/history", tag = "runs", params(Ref), responses((status = 200, description = "Its runs", body = Vec<Run>)))]
async fn history(State(daemon): Shared, target: Ref) -> Result<Json<Vec<Run>>> {
    daemon.with(|engine| engine.history(target.find(engine)?)).await.map(Json)
}

/// Wait for a run to end.
#[utoipa::path(get, path = "/v1/runs/{ref}/wait", tag = "runs", params(Ref, Wait), responses((status = 200, description = "The run", body = Run)))]
async fn wait(State(daemon): Shared, target: Ref, Query(Wait { until }): Query<Wait>) -> Result<Json<Run>> {
    let id = daemon.with(|engine| target.find(engine)).await?;
    let run = daemon.until_run(id, |record| match (until, &record.life) {
        (Until::Main, life) if life.state().is_live() => {
            life.main_has_ended() && !life.awaits_status() && !life.is_settling()
        }
        (Until::Main | Until::End, life) => !life.state().is_live(),
        (Until::Tree, life) => !life.state().is_live() && !record.draining,
    });
    run.await.map(Json)
}

/// Hide an agent that has ended from lists.
#[utoipa::path(post, path = "/v1/runs/{ref}/archive", tag = "runs", params(Ref), responses((status = 200, description = "The run", body = Run)))]
async fn archive(State(daemon): Shared, target: Ref) -> Result<Json<Run>> {
    daemon
        .with(|engine| {
            let id = target.target(engine)?;
            engine.archive(id)?;
            engine.view(id).map(Json)
        })
        .await
}

/// Waits until the keeper has closed the logs of those of `runs` that have ended.
async fn logs_closed(daemon: &Daemon, runs: Vec<RunId>) {
    let closed = async {
        for id in runs {
            let _ = daemon
                .until(id, |engine| Ok(engine.entry(id).is_none_or(|entry| !entry.is_held()).then_some(())))
                .await;
        }
    };
    let _ = tokio::time::timeout(CLOSING, closed).await;
}

/// Deletes the agent of `id`, or only `id` if that is an earlier run.
pub async fn remove_run(daemon: &Daemon, id: RunId) -> Result<Pruned> {
    logs_closed(daemon, daemon.now(|engine| engine.doomed_with(id))?).await;
    daemon.with(|engine| engine.remove(id)).await
}

/// Delete an agent that has ended, with its runs, subagents, items, logs and stored environment.
///
/// The id of an earlier run deletes only that run and what was below it. Events stay.
#[utoipa::path(delete, path = "/v1/runs/{ref}", tag = "runs", params(Ref), responses((status = 200, description = "What was deleted", body = Pruned)))]
async fn remove(State(daemon): Shared, target: Ref) -> Result<Json<Pruned>> {
    let id = daemon.with(|engine| target.target(engine)).await?;
    remove_run(&daemon, id).await.map(Json)
}

/// Delete ended runs and the events of their time.
#[utoipa::path(post, path = "/v1/prune", tag = "runs", request_body = Option<Prune>, responses((status = 200, description = "What was deleted", body = Pruned)))]
async fn prune(State(daemon): Shared, caller: Caller, Body(prune): Body<Prune>) -> Result<Json<Pruned>> {
    let horizon = daemon.with(|engine| engine.authorize(caller, None).and_then(|()| engine.horizon(&prune))).await?;
    if prune.dry_run {
        return daemon.now(|engine| engine.count_behind(horizon)).map(Json);
    }
    logs_closed(&daemon, daemon.now(|engine| engine.ended_runs())).await;
    let mut total = Pruned::default();
    while let Some(some) = daemon.with(|engine| engine.prune_some(horizon)).await? {
        total = Pruned {
            runs: total.runs + some.runs,
            agents: total.agents + some.agents,
            events: total.events + some.events,
        };
        tokio::task::yield_now().await;
    }
    daemon.now(|engine| engine.erase());
    Ok(Json(total))
}
