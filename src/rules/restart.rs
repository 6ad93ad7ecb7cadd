//! An agent's next run: what it is launched with, and when a due restart has to wait.

use super::tree::Tree;
use super::{Declared, Record, admission};
use crate::api::{Code, Error, Launch, Result};
use crate::config::Capacity;
use crate::lifecycle::{Cause, State};

/// The part of a launch that is stored for a later `start`.
pub fn for_later(declared: &Declared, name: &str) -> Declared {
    let launch = Launch {
        name: Some(name.to_owned()),
        parent: None,
        no_parent: false,
        owner: None,
        acp: false,
        resume: None,
        foreground: None,
        ..declared.launch.clone()
    };
    Declared { launch, source: declared.source.clone(), attributes: declared.attributes.clone() }
}

/// The launch that follows the run `last`. It has the same parent and owner while they live.
pub fn next_launch(tree: &Tree, last: &Record, stored: Option<Declared>, owner_lives: bool) -> Result<Declared> {
    let Some(mut declared) = stored else {
        let why =
            "it was tracked, run by `vigil exec` or `vigil wrap`, or adopted from its cgroup; use `vigil run --name`";
        return Err(Code::Unsupported.error(format!("vigil does not know how to launch {}: {why}", last.name)));
    };
    let (launch, parent) = (&mut declared.launch, last.parent.filter(|parent| tree.live(*parent).is_some()));
    launch.parent = parent.map(|parent| parent.to_string());
    launch.no_parent = parent.is_none();
    launch.background &= parent.is_some();
    launch.owner = last.owner.filter(|_| owner_lives).map(|owner| owner.pid);
    // It may have had its isolation from a parent that is gone now.
    launch.isolate_signals |= last.isolated;
    Ok(declared)
}

/// Why the replacement of `last` has to wait for another run to end or to resume, if it has to.
pub fn obstacle(tree: &Tree, last: &Record, capacity: &Capacity) -> Option<String> {
    if last.draining {
        return Some("a background subagent of this run still lives".into());
    }
    match tree.lineage(last.id).filter(|above| above.life.state() == State::Paused).last() {
        Some(above) => Some(format!("{}, which is above it, is paused", above.name)),
        None => admission::check_caps(tree, &last.labels, capacity).err().map(|full| full.message),
    }
}

/// Why no run follows `last`, though one was called for. None if someone stopped it, which needs no explaining.
pub fn gave_up(last: &Record) -> Option<String> {
    let capped = last.life.restarts_used_up().map(|most| match most {
        1 => "it reached its limit of 1 restart in a row".to_owned(),
        _ => format!("it reached its limit of {most} restarts in a row"),
    });
    let cancelled = last.life.restart_cancelled_by().and_then(|cause| match cause {
        Cause::OwnerDied => Some("its owner died"),
        Cause::ParentEnded => Some("its parent ended"),
        _ => None,
    });
    last.restart_refused.clone().or(capped).or(cancelled.map(str::to_owned))
}

/// Whether a replacement that was refused like this could never be launched.
pub fn is_hopeless(refusal: &Error) -> bool {
    matches!(refusal.code, Code::NotRunning | Code::NotFound | Code::Unsupported | Code::Invalid)
}
