//! The routes that wait for a run, and those that hide or delete runs.

use axum::Json;
use axum::extract::State;
use utoipa_axum::routes;

use super::extract::{Body, Query, Ref};
use super::{Routes, Shared};
use crate::api::{Prune, Pruned, Result, Run, Until, Wait};
use crate::daemon::prune;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(remove)).routes(routes!(wait)).routes(routes!(archive)).routes(routes!(prune))
}

/// Wait for a run to end.
#[utoipa::path(get, path = "/v1/runs/{ref}/wait", tag = "runs", params(Ref, Wait), responses((status = 200, description = "The run", body = Run)))]
async fn wait(State(daemon): Shared, target: Ref, Query(Wait { until }): Query<Wait>) -> Result<Json<Run>> {
    let (id, is_open) =
        daemon.query(|runtime| target.find(runtime).and_then(|id| Ok((id, runtime.record(id)?.is_open())))).await?;
    is_open.then(|| target.caller.check_may_wait()).transpose()?;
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
        .command(|runtime| {
            let id = target.find(runtime)?;
            runtime.archive(id)?;
            runtime.view(id).map(Json)
        })
        .await
}

/// Delete an agent that has ended, with its runs, subagents, items, logs and stored environment.
///
/// The id of an earlier run deletes only that run and what was below it. Events stay.
#[utoipa::path(delete, path = "/v1/runs/{ref}", tag = "runs", params(Ref), responses((status = 200, description = "What was deleted", body = Pruned)))]
async fn remove(State(daemon): Shared, target: Ref) -> Result<Json<Pruned>> {
    let id = daemon.query(|runtime| target.find(runtime)).await?;
    super::to_its_end(async move { prune::remove(&daemon, id).await }).await.map(Json)
}

/// Delete ended runs and the events of their time.
#[utoipa::path(post, path = "/v1/prune", tag = "runs", request_body = Option<Prune>, responses((status = 200, description = "What was deleted", body = Pruned)))]
async fn prune(State(daemon): Shared, Body(limits): Body<Prune>) -> Result<Json<Pruned>> {
    super::to_its_end(async move { prune::prune(&daemon, &limits).await }).await.map(Json)
}
