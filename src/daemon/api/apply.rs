//! The route that brings agents in line with a manifest. The comparison is made here, because a
//! stored environment never leaves the daemon.

mod tasks;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use axum::Json;
use axum::extract::State;
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::sync::Semaphore;
use tokio::task::yield_now;
use utoipa_axum::routes;

use super::control::stop_run;
use super::extract::Body;
use super::inheritance::WouldRenew;
use super::launch::{admit, launched};
use super::{Routes, Shared};
use crate::api::{Applied, Apply, ApplyAction, ApplyStep, Code, ENTRY_LABEL, Error, Result, Run, Stop};
use crate::daemon::auth::Caller;
use crate::daemon::runtime::{LaunchRequest, Runtime};
use crate::daemon::shared::{Daemon, Pace};
use crate::protocol::keeper::Descriptors;
use crate::rules::Declared;
use crate::rules::inheritance::{Examined, open_files};
use crate::rules::labels::Labels;
use crate::rules::manifest::{self, name_of};
use crate::rules::tasks::{Standing, in_order};
use crate::store::Store;

/// Launches under way at once, so that a large manifest does not keep the daemon from other clients.
const LAUNCHES: usize = 8;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(apply))
}

/// Bring a manifest's agents in line with it.
///
/// Every agent is checked before any is touched. Once begun, the work outlives the request.
#[utoipa::path(post, path = "/v1/apply", tag = "runs", request_body = Apply,
    responses((status = 200, description = "What was done to each agent", body = Applied)))]
async fn apply(
    State(daemon): Shared,
    caller: Caller,
    would_renew: WouldRenew,
    Body(mut apply): Body<Apply>,
) -> Result<Json<Applied>> {
    let examined = would_renew.examine(&daemon, &caller).await?;
    manifest::prepare(&mut apply, open_files(&examined.attributes))?;
    let turn = turn_of(&apply.manifest).lock_owned().await;
    let mut plan = plan(&daemon, &apply).await?;
    if apply.dry_run {
        tasks::show(&daemon, &mut plan).await?;
        return Ok(Json(Applied { dry_run: true, agents: plan }));
    }
    let work = super::to_its_end(async move {
        let _turn = turn;
        tasks::prepare(&daemon, &apply, &plan).await?;
        let mut done = carry_out(&daemon, apply, &examined, plan).await?;
        tasks::show(&daemon, &mut done).await.map(|()| done)
    });
    Ok(Json(Applied { dry_run: false, agents: work.await? }))
}

/// Applies of one manifest take turns, so that each plans from what the one before has left.
fn turn_of(manifest: &str) -> Arc<tokio::sync::Mutex<()>> {
    static TURNS: Mutex<BTreeMap<String, Weak<tokio::sync::Mutex<()>>>> = Mutex::new(BTreeMap::new());
    let mut turns = TURNS.lock().unwrap_or_else(PoisonError::into_inner);
    turns.retain(|_, turn| turn.strong_count() > 0);
    let turn = turns.get(manifest).and_then(Weak::upgrade).unwrap_or_default();
    turns.insert(manifest.to_owned(), Arc::downgrade(&turn));
    turn
}

fn latest(runtime: &Runtime, name: &str) -> Result<Option<Run>> {
    runtime.commits.store.latest_run(name)?.map(|id| runtime.view(id)).transpose()
}

/// One step for each declared agent, in order, and then for the manifest's others.
async fn plan(daemon: &Daemon, apply: &Apply) -> Result<Vec<ApplyStep>> {
    let own = |store: &Store| Ok([store.agents_from(&apply.manifest)?, store.tasks_from(&apply.manifest)?].concat());
    let stored = BTreeSet::from_iter(daemon.query(|runtime| own(&runtime.commits.store)).await?);
    let names: BTreeSet<_> = apply.agents.iter().map(name_of).collect();
    let (mut steps, mut pace) = (Vec::new(), Pace::new());
    for launch in &apply.agents {
        let name = name_of(launch);
        steps.push(daemon.peek(|runtime| {
            let mut elsewhere = launch.after.iter().filter(|other| !names.contains(other.as_str()));
            let checked =
                runtime.check_launch(launch).and_then(|()| elsewhere.try_for_each(|it| runtime.check_dependency(it)));
            checked.map_err(|error| error.code.error(format!("{name}: {error}")))?;
            if let Some(task) = runtime.find_named_task(name)?.filter(|task| task.run.is_none()) {
                return manifest::plan_task(&apply.manifest, launch, &task, runtime.commits.store.task_launch(&task)?);
            }
            manifest::plan(&apply.manifest, launch, latest(runtime, name)?, runtime.commits.store.declared(name)?)
        })?);
        pace.step().await;
    }
    let entries: BTreeSet<_> = apply.agents.iter().filter_map(|launch| launch.labels.get(ENTRY_LABEL)).collect();
    for name in stored.iter().filter(|name| !names.contains(name.as_str())) {
        let run = daemon.peek(|runtime| latest(runtime, name))?.filter(|run| !run.archived);
        let task =
            daemon.peek(|runtime| runtime.find_named_task(name))?.filter(|task| task.standing == Standing::Queued);
        if let Some(labels) = task.as_ref().map(|task| &task.labels).or(run.as_ref().map(|run| &run.labels)) {
            let surplus = labels.get(ENTRY_LABEL).is_some_and(|entry| entries.contains(entry));
            let action = if apply.prune || surplus { ApplyAction::Remove } else { ApplyAction::Undeclared };
            steps.push(manifest::step(name, action, run.as_ref()));
        }
        pace.step().await;
    }
    Ok(steps)
}

/// Removals come first, to make room under any cap.
async fn carry_out(
    daemon: &Daemon,
    apply: Apply,
    caller: &Examined,
    mut steps: Vec<ApplyStep>,
) -> Result<Vec<ApplyStep>> {
    let order = in_order(&apply.agents)?;
    let (declared, others) = steps.split_at_mut(apply.agents.len());
    let removals = others.iter_mut().filter(|step| step.action == ApplyAction::Remove);
    let removals: Vec<_> = removals.map(|step| remove(daemon, step)).collect();
    join_all(removals).await;

    let slots = Semaphore::new(LAUNCHES);
    let mut launches = Vec::new();
    for (index, (step, launch)) in declared.iter_mut().zip(apply.agents).enumerate() {
        if step.action == ApplyAction::Relabel {
            relabel(daemon, step, launch.labels).await;
        } else if step.action != ApplyAction::Unchanged {
            let declared =
                Declared { launch, source: Some(apply.manifest.clone()), attributes: caller.attributes.clone() };
            let (sandbox, descriptors) = (caller.sandbox.clone(), Descriptors::new());
            let request = LaunchRequest { declared, caller: None, sandbox, key: None, descriptors };
            launches.push(relaunch(daemon, step, request, &slots).map(move |waiting| Some((index, waiting?))));
        }
    }
    let mut waiting: BTreeMap<_, _> = join_all(launches).await.into_iter().flatten().collect();
    let waiting = order.into_iter().filter_map(|index| waiting.remove_entry(&index));
    tasks::add(daemon, declared, waiting, &caller.sandbox).await?;
    Ok(steps)
}

fn conclude(daemon: &Daemon, done: &mut ApplyStep, result: Result<()>) {
    let run = daemon.peek(|runtime| latest(runtime, &done.name)).ok().flatten();
    (done.run, done.state) = run.map(|run| (run.id, run.state)).unzip();
    done.error = result.err().map(|error| match error.code {
        Code::LaunchFailed => error,
        _ => Error { message: format!("{}: {error}", done.name), ..error },
    });
}

/// Stops whichever run the agent has by now, since its policy may have replaced the one in the plan.
async fn stop_agent(daemon: &Daemon, name: &str, reason: &str) -> Result<Option<Run>> {
    // Each stop is a commit, and thousands of them begin together. They take turns, with a pause for others in each.
    static TURN: Semaphore = Semaphore::const_new(1);
    drop((TURN.acquire().await, yield_now().await));
    let Some(id) = daemon.query(|runtime| runtime.latest_run(name)).await? else {
        return Ok(None);
    };
    stop_run(daemon, id, &Stop { reason: Some(reason.to_owned()), ..Stop::default() }).await.map(Some)
}

async fn remove(daemon: &Daemon, step: &mut ApplyStep) {
    let result = match stop_agent(daemon, &step.name, "it left its manifest").await {
        Ok(Some(run)) => daemon.command(|runtime| runtime.archive(run.id)).await,
        other => other.map(drop),
    };
    conclude(daemon, step, result);
}

async fn relabel(daemon: &Daemon, step: &mut ApplyStep, labels: Labels) {
    let relabel =
        |runtime: &mut Runtime| runtime.latest_run(&step.name)?.map_or(Ok(()), |id| runtime.relabel(id, labels));
    let result = daemon.command(relabel).await;
    conclude(daemon, step, result);
    // Each is a commit, and there may be thousands.
    yield_now().await;
}

/// Gives the launch back if it is to wait as a task: because it says so, or for room.
async fn relaunch(
    daemon: &Daemon,
    step: &mut ApplyStep,
    request: LaunchRequest,
    slots: &Semaphore,
) -> Option<Declared> {
    let result = async {
        if step.action == ApplyAction::Replace {
            stop_agent(daemon, &step.name, "its manifest changed").await?;
        }
        if request.declared.launch.is_task() {
            return Ok(Some(request.declared));
        }
        let (_slot, declared) = (slots.acquire().await, request.declared.clone());
        match admit(daemon, request).await {
            Err(error) if error.code == Code::AtCapacity => return Ok(Some(declared)),
            id => step.warnings = launched(daemon, id?).await?.warnings,
        }
        Ok(None)
    };
    let result: Result<_> = result.await;
    conclude(daemon, step, result.as_ref().map(drop).map_err(Error::clone));
    result.ok().flatten()
}
