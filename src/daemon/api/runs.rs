//! The routes that wait for a run, and those that hide or delete runs.

use axum::Json;
use axum::extract::State;
use tokio::time::Instant;
use utoipa_axum::routes;

use super::extract::{Body, Limited, Query, Ref};
use super::{Routes, Shared};
use crate::api::{Activities, Deletion, Error, Leftovers, Prune, Pruned, Result, Run, Until, Wait, WaitLimit};
use crate::daemon::shared::Daemon;
use crate::daemon::{prune, removal};
use crate::lifecycle::RunId;
use crate::rules::Record;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(remove)).routes(routes!(wait)).routes(routes!(archive)).routes(routes!(prune))
}

/// Wait for a run to end, or to have an activity.
#[utoipa::path(get, path = "/v1/runs/{ref}/wait", tag = "runs", params(Ref, Wait, WaitLimit), responses((status = 200, description = "The run", body = Run)))]
async fn wait(State(daemon): Shared, target: Ref, Limited(wait, limit): Limited<Wait>) -> Result<Json<Run>> {
    let Wait { until, activity } = wait;
    let began = Instant::now();
    super::within(limit.clone(), target.text(), super::tasks::until_started(&daemon, &target)).await?;
    let (id, is_open) =
        daemon.query(|runtime| target.find(runtime).and_then(|id| Ok((id, runtime.record(id)?.is_open())))).await?;
    if until == Until::Final {
        return super::within_from(began, limit, id, last_run(&daemon, id, target, activity)).await.map(Json);
    }
    is_open.then(|| target.caller.check_may_wait()).transpose()?;
    let run = daemon.until(id, |runtime| {
        let record = runtime.record(id)?;
        let is_doing = |wanted: &Activities| wanted.include(record.doing().map(|doing| doing.activity));
        let has_come = has_come_to(&record, until) || activity.as_ref().is_some_and(is_doing);
        // The main process is looked at twice, so the view alone says whether it is still suspended.
        let may_be_due = has_come || until == Until::Suspended && runtime.is_suspended(id).unwrap_or(false);
        let run = (may_be_due && runtime.is_recorded(id)).then(|| runtime.view(id)).transpose()?;
        Ok(run.filter(|run| has_come || run.suspended == Some(true)))
    });
    let run = super::within_from(began, limit, id, run).await?;
    if until == Until::Suspended && run.suspended == Some(true) {
        daemon.change(|runtime| runtime.note_suspended_client(id, &target.caller));
    }
    Ok(Json(run))
}

/// Follows the agent of `id` until its latest run has ended for good, or has one of the `activity`.
async fn last_run(daemon: &Daemon, id: RunId, target: Ref, activity: Option<Activities>) -> Result<Run> {
    let (name, caller) =
        (daemon.peek(|runtime| runtime.record(id).map(|run| run.name.clone()))?, target.caller.clone());
    // It would keep a run that deletes itself for as long as its successors last.
    drop(target);
    loop {
        let (id, _hold) = daemon.peek(|runtime| {
            let id = runtime.resolve(&name, &caller)?;
            runtime.record(id)?.is_open().then(|| caller.check_may_wait()).transpose()?;
            Ok::<_, Error>((id, runtime.runs.removals.hold(id)))
        })?;
        let last = daemon.until(id, |runtime| {
            let record = runtime.record(id)?;
            let is_doing = |wanted: &Activities| wanted.include(record.doing().map(|doing| doing.activity));
            if !runtime.is_recorded(id)
                || !(has_come_to(&record, Until::Final) || activity.as_ref().is_some_and(is_doing))
            {
                return Ok(None);
            }
            (runtime.latest_run(&name)? == Some(id)).then(|| runtime.view(id)).transpose().map(Some)
        });
        if let Some(run) = last.await? {
            return Ok(run);
        }
    }
}

fn has_come_to(Record { life, draining, .. }: &Record, until: Until) -> bool {
    let main_is_known = life.main_has_ended() && !life.awaits_status() && !life.is_settling();
    match until {
        Until::Main => !life.state().is_live() || main_is_known,
        Until::Suspended => !life.state().is_live() || main_is_known && life.policy.leftovers == Leftovers::Keep,
        Until::End => !life.state().is_live(),
        Until::Final => !life.state().is_live() && life.replacement().is_none(),
        Until::Tree => !life.state().is_live() && !draining,
    }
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
#[utoipa::path(delete, path = "/v1/runs/{ref}", tag = "runs", params(Ref, Deletion), responses((status = 200, description = "What was deleted", body = Pruned)))]
async fn remove(State(daemon): Shared, target: Ref, Query(Deletion { only }): Query<Deletion>) -> Result<Json<Pruned>> {
    if let Some(task) = daemon.query(|runtime| runtime.find_task(target.text())).await?.filter(|_| !only) {
        return super::to_its_end(async move { prune::remove_task(&daemon, task).await }).await.map(Json);
    }
    let id = daemon.query(|runtime| target.find(runtime)).await?;
    drop(target);
    let deleted = async move {
        if only { removal::remove_only(&daemon, id).await } else { prune::remove(&daemon, id, false).await }
    };
    super::to_its_end(deleted).await.map(Json)
}

/// Delete ended runs and the events of their time.
#[utoipa::path(post, path = "/v1/prune", tag = "runs", request_body = Option<Prune>, responses((status = 200, description = "What was deleted", body = Pruned)))]
async fn prune(State(daemon): Shared, Body(limits): Body<Prune>) -> Result<Json<Pruned>> {
    super::to_its_end(async move { prune::prune(&daemon, &limits).await }).await.map(Json)
}
