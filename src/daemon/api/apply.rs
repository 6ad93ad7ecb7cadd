//! The route that brings agents in line with a manifest. The comparison is made here, because a
//! stored environment never leaves the daemon.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use axum::Json;
use axum::extract::State;
use futures_util::future::join_all;
use serde_json::Value;
use tokio::sync::Semaphore;
use utoipa_axum::routes;

use super::control::stop_run;
use super::extract::Body;
use super::launch::{admit, launched};
use super::{Routes, Shared};
use crate::api::{
    self, Applied, Apply, ApplyAction, ApplyStep, Cause, Code, ENTRY_LABEL, Error, Launch, MANIFEST_AGENTS,
    MANIFEST_LABEL, Result, Run, Stop,
};
use crate::daemon::caller::Caller;
use crate::daemon::engine::{Application, Engine};
use crate::daemon::shared::Daemon;
use crate::daemon::validate;
use crate::linux::process;
use crate::protocol::keeper::Descriptors;
use crate::store::Declared;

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
async fn apply(State(daemon): Shared, caller: Caller, Body(mut apply): Body<Apply>) -> Result<Json<Applied>> {
    prepare(&mut apply, caller)?;
    let turn = turn_of(&apply.manifest).lock_owned().await;
    let plan = daemon.with(|engine| engine.authorize(caller, None).and_then(|()| plan(engine, &apply))).await?;
    if apply.dry_run {
        return Ok(Json(Applied { dry_run: true, agents: plan }));
    }
    let work = tokio::spawn(async move {
        let _turn = turn;
        carry_out(&daemon, apply, plan).await
    });
    let agents = work.await.map_err(|error| Code::Internal.error(format!("the apply was cut short: {error}")))?;
    Ok(Json(Applied { dry_run: false, agents }))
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

/// Refuses what a manifest cannot declare, and completes each launch.
fn prepare(apply: &mut Apply, caller: Caller) -> Result<()> {
    validate::title("the manifest's name", &apply.manifest)?;
    if apply.manifest.is_empty() {
        return Err(Code::Invalid.error("the manifest's name is empty"));
    }
    if apply.agents.len() > MANIFEST_AGENTS {
        return Err(Code::TooLarge.error(format!("a manifest can declare {MANIFEST_AGENTS} agents")));
    }
    let (mut names, open_files) = (BTreeSet::new(), process::open_files(caller.pid).map(Into::into));
    for launch in &mut apply.agents {
        if !launch.name.clone().is_some_and(|name| names.insert(name)) {
            return Err(Code::Invalid.error("each agent of a manifest needs a name of its own"));
        }
        if launch.parent.is_some() || launch.owner.is_some() || launch.foreground.is_some() || launch.in_place {
            let why = "is detached and top-level, so parent, owner, foreground and in_place do not apply";
            return Err(Code::Invalid.error(format!("{}: an agent of a manifest {why}", name_of(launch))));
        }
        launch.labels.insert(MANIFEST_LABEL.to_owned(), apply.manifest.clone());
        launch.open_files = launch.open_files.or(open_files);
    }
    Ok(())
}

fn name_of(launch: &Launch) -> &str {
    launch.name.as_deref().unwrap_or_default()
}

fn latest(engine: &Engine, name: &str) -> Result<Option<Run>> {
    engine.store.latest_run(name)?.map(|id| engine.view(id)).transpose()
}

fn step(name: &str, action: ApplyAction, run: Option<&Run>) -> ApplyStep {
    let (run, state) = run.map(|run| (run.id, run.state)).unzip();
    ApplyStep { name: name.to_owned(), action, changed: Vec::new(), run, state, error: None }
}

/// One step for each declared agent, in order, and then for the manifest's others.
fn plan(engine: &Engine, apply: &Apply) -> Result<Vec<ApplyStep>> {
    let declared = apply.agents.iter().map(|launch| plan_declared(engine, &apply.manifest, launch));
    let mut steps = declared.collect::<Result<Vec<_>>>()?;
    let names: BTreeSet<_> = apply.agents.iter().map(name_of).collect();
    let entries: BTreeSet<_> = apply.agents.iter().filter_map(|launch| launch.labels.get(ENTRY_LABEL)).collect();
    for name in engine.store.agents_from(&apply.manifest)?.iter().filter(|name| !names.contains(name.as_str())) {
        if let Some(run) = latest(engine, name)?.filter(|run| !run.archived) {
            let surplus = run.labels.get(ENTRY_LABEL).is_some_and(|entry| entries.contains(entry));
            let action = if apply.prune || surplus { ApplyAction::Remove } else { ApplyAction::Undeclared };
            steps.push(step(name, action, Some(&run)));
        }
    }
    Ok(steps)
}

fn plan_declared(engine: &Engine, manifest: &str, launch: &Launch) -> Result<ApplyStep> {
    let name = name_of(launch);
    engine.check_launch(launch).map_err(|error| error.code.error(format!("{name}: {error}")))?;
    let Some(run) = latest(engine, name)? else {
        return Ok(step(name, ApplyAction::Create, None));
    };
    let stored = match engine.store.declared(name)? {
        Some(stored) if stored.source.as_deref() == Some(manifest) => stored.launch,
        other if run.state.is_live() || run.next_restart_at.is_some() => {
            let source = other.and_then(|other| other.source);
            let origin = source.map_or("no manifest".into(), |source| format!("the manifest {source}"));
            let why = format!("the agent {name} is in use, and comes from {origin}; stop it, or use another name");
            return Err(Code::AgentBusy.error(why));
        }
        _ => return Ok(step(name, ApplyAction::Create, None)),
    };
    let changed = differences(&stored, launch);
    let taken_down = matches!(run.cause, Some(Cause::Requested | Cause::Shutdown)) || run.state == api::State::Lost;
    let action = if !changed.is_empty() {
        ApplyAction::Replace
    } else if run.archived || taken_down && run.next_restart_at.is_none() {
        ApplyAction::Start
    } else {
        ApplyAction::Unchanged
    };
    Ok(ApplyStep { changed, ..step(name, action, Some(&run)) })
}

/// The names of the settings that differ. What comes from whoever applies, and not from the manifest, does not count.
fn differences(old: &Launch, new: &Launch) -> Vec<String> {
    let settings = |launch: &Launch| {
        let declared = Launch { env_entries: Vec::new(), open_files: None, no_parent: false, ..launch.clone() };
        let mut settings = BTreeMap::new();
        if let Ok(Value::Object(fields)) = serde_json::to_value(declared) {
            for (field, value) in fields {
                match value {
                    Value::Object(map) if ["env", "labels"].contains(&&*field) => {
                        settings.extend(map.into_iter().map(|(key, value)| (format!("{field}.{key}"), value)));
                    }
                    value => settings.extend([(field, value)]),
                }
            }
        }
        settings
    };
    let (old, new) = (settings(old), settings(new));
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    keys.into_iter().filter(|key| old.get(*key) != new.get(*key)).cloned().collect()
}

/// Removals come first, to make room under any cap.
async fn carry_out(daemon: &Daemon, apply: Apply, mut steps: Vec<ApplyStep>) -> Vec<ApplyStep> {
    let (declared, others) = steps.split_at_mut(apply.agents.len());
    let removals = others.iter_mut().filter(|step| step.action == ApplyAction::Remove);
    let removals: Vec<_> = removals.map(|step| remove(daemon, step)).collect();
    join_all(removals).await;

    let slots = Semaphore::new(LAUNCHES);
    let mut launches = Vec::new();
    for (step, launch) in declared.iter_mut().zip(apply.agents) {
        if step.action != ApplyAction::Unchanged {
            launches.push(relaunch(daemon, step, Declared { launch, source: Some(apply.manifest.clone()) }, &slots));
        }
    }
    join_all(launches).await;
    steps
}

fn conclude(daemon: &Daemon, done: &mut ApplyStep, result: Result<()>) {
    let run = daemon.now(|engine| latest(engine, &done.name)).ok().flatten();
    (done.run, done.state) = run.map(|run| (run.id, run.state)).unzip();
    done.error = result.err().map(|error| match error.code {
        Code::LaunchFailed => error,
        _ => Error { message: format!("{}: {error}", done.name), ..error },
    });
}

/// Stops whichever run the agent has by now, since its policy may have replaced the one in the plan.
async fn stop_agent(daemon: &Daemon, name: &str, reason: &str) -> Result<Option<Run>> {
    let Some(id) = daemon.with(|engine| engine.store.latest_run(name)).await? else {
        return Ok(None);
    };
    stop_run(daemon, id, &Stop { reason: Some(reason.to_owned()), ..Stop::default() }).await.map(Some)
}

async fn remove(daemon: &Daemon, step: &mut ApplyStep) {
    let result = match stop_agent(daemon, &step.name, "it left its manifest").await {
        Ok(Some(run)) => daemon.with(|engine| engine.archive(run.id)).await,
        other => other.map(drop),
    };
    conclude(daemon, step, result);
}

async fn relaunch(daemon: &Daemon, step: &mut ApplyStep, declared: Declared, slots: &Semaphore) {
    let result = async {
        if step.action == ApplyAction::Replace {
            stop_agent(daemon, &step.name, "its manifest changed").await?;
        }
        let _slot = slots.acquire().await;
        // The caller has been authorized, may be gone by now, and is not to become the parent.
        let application =
            Application { declared, caller: Caller::default(), key: None, descriptors: Descriptors::new() };
        launched(daemon, admit(daemon, application).await?).await.map(drop)
    };
    let result = result.await;
    conclude(daemon, step, result);
}
