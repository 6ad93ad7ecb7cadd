//! What applying a manifest does to each agent.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::tasks::{self, Settings, Standing, TaskRecord};
use super::{Declared, validate};
use crate::api::{
    Apply, ApplyAction, ApplyStep, Cause, Code, Launch, MANIFEST_AGENTS, MANIFEST_LABEL, Result, Rlimit, Run, State,
};

pub fn name_of(launch: &Launch) -> &str {
    launch.name.as_deref().unwrap_or_default()
}

/// Refuses what a manifest cannot declare, and completes each launch. `open_files` is the caller's limit.
pub fn prepare(apply: &mut Apply, open_files: Option<Rlimit>) -> Result<()> {
    validate::title("the manifest's name", &apply.manifest)?;
    if apply.manifest.is_empty() {
        return Err(Code::Invalid.error("the manifest's name is empty"));
    }
    if apply.agents.len() > MANIFEST_AGENTS {
        return Err(Code::TooLarge.error(format!("a manifest can declare {MANIFEST_AGENTS} agents")));
    }
    let mut names = BTreeSet::new();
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
    for (name, changes) in &apply.queues {
        validate::queue(name)?;
        Settings::first(name).with(changes).map_err(|error| error.code.error(format!("the queue {name}: {error}")))?;
    }
    tasks::in_order(&apply.agents).map(drop)
}

pub fn step(name: &str, action: ApplyAction, run: Option<&Run>) -> ApplyStep {
    let (run, state) = run.map(|run| (run.id, run.state)).unzip();
    ApplyStep {
        name: name.to_owned(),
        action,
        changed: Vec::new(),
        run,
        state,
        task: None,
        error: None,
        warnings: Vec::new(),
    }
}

/// The step for an agent that `manifest` declares, given its latest run and the launch that is stored for it.
pub fn plan(manifest: &str, launch: &Launch, latest: Option<Run>, stored: Option<Declared>) -> Result<ApplyStep> {
    let name = name_of(launch);
    let (run, stored) = match (latest, stored) {
        (Some(run), Some(stored)) if stored.source.as_deref() == Some(manifest) => (run, stored.launch),
        (Some(run), other) if run.state.is_live() || run.next_restart_at.is_some() => {
            let source = other.and_then(|other| other.source);
            let origin = source.map_or("no manifest".into(), |source| format!("the manifest {source}"));
            let why = format!("the agent {name} is in use, and comes from {origin}; stop it, or use another name");
            return Err(Code::AgentBusy.error(why));
        }
        _ => return Ok(step(name, ApplyAction::Create, None)),
    };
    let changed = differences(&stored, launch);
    let taken_down = matches!(run.cause, Some(Cause::Requested | Cause::Shutdown)) || run.state == State::Lost;
    let action = if changed.iter().any(|setting| !setting.starts_with("labels.")) {
        ApplyAction::Replace
    } else if run.archived || taken_down && !run.hibernated && run.next_restart_at.is_none() {
        ApplyAction::Start
    } else if !changed.is_empty() {
        ApplyAction::Relabel
    } else {
        ApplyAction::Unchanged
    };
    Ok(ApplyStep { changed, ..step(name, action, Some(&run)) })
}

/// The same for one that is a task with no run. One that was cancelled for its dependency returns when that does.
pub fn plan_task(manifest: &str, launch: &Launch, task: &TaskRecord, stored: Option<Declared>) -> Result<ApplyStep> {
    let changed = match stored.filter(|stored| stored.source.as_deref() == Some(manifest)) {
        Some(stored) => differences(&stored.launch, launch),
        None if task.standing == Standing::Queued => return Err(task.name_is_taken()),
        None => return Ok(step(&task.name, ApplyAction::Create, None)),
    };
    let action = match (changed.is_empty(), task.withdrawn) {
        (false, _) => ApplyAction::Replace,
        (true, true) => ApplyAction::Start,
        (true, false) => ApplyAction::Unchanged,
    };
    Ok(ApplyStep { changed, ..step(&task.name, action, None) })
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
