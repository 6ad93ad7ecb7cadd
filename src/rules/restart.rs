//! An agent's next run: what it is launched with, and when a due restart has to wait.

use super::tree::Tree;
use super::{Declared, Record, admission};
use crate::api::{Code, Error, Launch, Result};
use crate::config::Capacity;
use crate::lifecycle::State;

/// The part of a launch that is stored for a later `start`.
pub fn for_later(declared: &Declared, name: &str) -> Declared {
    let launch = Launch {
        name: Some(name.to_owned()),
        parent: None,
        no_parent: false,
        owner: None,
        acp: false,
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

/// Whether the replacement of `last` has to wait for another run to end or to resume.
pub fn must_wait(tree: &Tree, last: &Record, capacity: &Capacity) -> bool {
    last.draining
        || tree.lineage(last.id).any(|above| above.life.state() == State::Paused)
        || admission::check_caps(tree, &last.labels, capacity).is_err()
}

/// Whether a replacement that was refused like this could never be launched.
pub fn is_hopeless(refusal: &Error) -> bool {
    matches!(refusal.code, Code::NotRunning | Code::NotFound | Code::Unsupported | Code::Invalid)
}
