//! Whether a run may start, and the record that it starts with.

use std::collections::BTreeMap;
use std::path::Path;

use super::owners::Keep;
use super::tree::Tree;
use super::{Origin, Record};
use crate::adapters::agents;
use crate::api::limits::DEPTH;
use crate::api::{Code, Launch, Limits, Result};
use crate::config::{Capacity, Defaults};
use crate::lifecycle::{Backoff, Policy, RunId, State};
use crate::protocol::keeper::Streams;

/// What is kept of each stream when neither the launch nor `config.toml` says.
pub const LOG_MAX: u64 = 64 << 20;

/// Refuses a name that `holder`, the agent's latest run, is really using. True means that only the leftovers of a
/// dead main process hold it, so that it will soon be free.
pub fn must_wait_for(holder: &Record) -> Result<bool> {
    let Record { id, name, life, .. } = holder;
    if !holder.is_live() || life.main_has_ended() && (life.kill_at().is_some() || life.is_settling()) {
        return Ok(holder.is_live());
    }
    Err(Code::AgentBusy
        .error(format!("the agent {name} is {} as run {id}; stop it, or use another name", life.state())))
}

/// Says why `parent` can take no subagent now.
pub fn check_parent(tree: &Tree, parent: &Record) -> Result<()> {
    let (name, state) = (&parent.name, parent.life.state());
    if !matches!(state, State::Starting | State::Running | State::Lingering) {
        return Err(Code::NotRunning.error(format!("the parent, {name}, is {state} and takes no subagent")));
    }
    if tree.lineage(parent.id).count() > DEPTH {
        let why = format!("the tree would be deeper than the limit of {DEPTH} levels of subagents");
        return Err(Code::TooLarge.error(why));
    }
    Ok(())
}

/// Refuses one more live run with `labels` if that would pass a cap of `[capacity]`.
pub fn check_caps(tree: &Tree, labels: &BTreeMap<String, String>, caps: &Capacity) -> Result<()> {
    let full = |what: String, cap: u32| {
        Err(Code::AtCapacity.error(format!("{what} are at the cap of {cap} that config.toml sets")))
    };
    if let Some(cap) = caps.runs.filter(|cap| tree.live_records().count() >= *cap as usize) {
        return full("the live runs".into(), cap);
    }
    for (key, value) in labels {
        let sharing = || tree.live_records().filter(|record| record.labels.get(key) == Some(value)).count();
        let cap = caps.labels.get(&format!("{key}={value}")).or(caps.labels.get(key));
        if let Some(cap) = cap.filter(|cap| sharing() >= **cap as usize) {
            return full(format!("the live runs labelled {key}={value}"), *cap);
        }
    }
    Ok(())
}

/// The most descriptors that the daemon or the keeper holds for a run.
pub fn descriptors(record: &Record, open_stdin: bool) -> usize {
    let streams = match record.origin {
        Origin::Detached => 2 + usize::from(open_stdin),
        // A source and a copy of each output, and an input.
        Origin::Foreground => 5,
        Origin::InPlace | Origin::Tracked => 0,
    };
    let pidfds = 1 + usize::from(record.owner.is_some()) + usize::from(record.client.is_some() || record.wrapped);
    streams + pidfds
}

/// The most that [`descriptors`] gives.
pub const MOST_DESCRIPTORS: usize = 8;

/// A subagent shares its parent's limits, so the defaults are for top-level runs.
pub fn limits(launch: &Launch, defaults: Option<&Defaults>) -> Limits {
    Limits {
        memory: launch.memory.or(defaults.and_then(|defaults| defaults.memory)),
        cpus: launch.cpus.or(defaults.and_then(|defaults| defaults.cpus)),
        pids: launch.pids.or(defaults.and_then(|defaults| defaults.pids)),
    }
}

/// `streak` is how many restarts in a row led to this run, and `jitter` is a random draw.
pub fn policy(launch: &Launch, defaults: &Defaults, streak: u32, jitter: u8) -> Policy {
    let &Launch { leftovers, timeout, idle_timeout, heartbeat, restart, max_restarts, healthy_after, .. } = launch;
    let backoff =
        Backoff { first: launch.backoff, longest: launch.max_backoff, max_restarts, healthy_after, streak, jitter };
    let grace = launch.grace.or(defaults.grace).unwrap_or(Policy::default().grace);
    let &Launch { activity_timeout, hibernate_after, .. } = launch;
    Policy { grace, leftovers, timeout, idle_timeout, activity_timeout, hibernate_after, heartbeat, restart, backoff }
}

/// The name of a run that was given none: its program's, and a part of its id.
pub fn name_for(program: &Path, id: RunId) -> String {
    let file = program.file_name().unwrap_or_default().to_string_lossy();
    let allowed = file.chars().filter(|c| c.is_ascii_alphanumeric() || "._-".contains(*c));
    let stem: String = allowed.skip_while(|c| !c.is_ascii_alphanumeric()).take(24).collect();
    format!("{}-{:06x}", if stem.is_empty() { "run" } else { &stem }, id.0 >> 40)
}

/// Fills `blank` in with what `launch` says. `agents` is the cgroup of the top-level runs.
pub fn record(blank: Record, launch: &Launch, parent: Option<&Record>, defaults: &Defaults, agents: &Path) -> Record {
    let above = parent.and_then(|parent| parent.cgroup.as_ref()).map_or(agents, AsRef::as_ref);
    let resumed = launch.resume.as_ref().and_then(|session| agents::resumed(&launch.command, session).ok());
    let (command, directory) = resumed.map(|resumed| (resumed.command, resumed.directory)).unzip();
    Record {
        origin: match (launch.in_place, &launch.foreground) {
            (true, _) => Origin::InPlace,
            (false, Some(_)) => Origin::Foreground,
            (false, None) => Origin::Detached,
        },
        parent: parent.map(|parent| parent.id),
        background: launch.background,
        remove: launch.remove,
        wrapped: launch.wrap,
        keep: launch.keep.map(Keep::new),
        command: command.unwrap_or_else(|| launch.command.clone()),
        cwd: directory.flatten().or_else(|| launch.cwd.clone()),
        session: launch.resume.clone().map(Box::new),
        warnings: [&blank.warnings[..], &agents::warnings(launch)].concat(),
        labels: launch.labels.clone(),
        cgroup: Some(above.join(blank.id.to_string()).into()),
        isolated: launch.isolate_signals || parent.is_some_and(|parent| parent.isolated),
        limits: limits(launch, parent.is_none().then_some(defaults)),
        streams: Streams {
            log_max: launch.log_max.or(defaults.log_max).map_or(LOG_MAX, |size| size.0),
            lossless: launch.lossless,
            terminal: launch.tty.then(|| launch.tty_size.unwrap_or_default()),
            scrollback: launch.scrollback.or(defaults.scrollback).filter(|_| launch.tty),
            progress: Default::default(),
        },
        ..blank
    }
}
