//! The last checks of a world, once every agent has ended.

use std::fs;
use std::path::Path;

use crate::common::*;
use crate::world::{Fate, Role, World};

/// Each agent has a record, no record is live, and nothing of any is left in the kernel.
pub fn audit(world: &World) {
    let runs = check_records(world);
    let (agents, home) = (world.vigil.root.join("agents"), &world.vigil.home);
    assert_eq!(cgroup::pids(&agents), [0; 0], "unrecorded processes");
    await_none(world, "cgroups", || cgroup::children(&agents).iter().map(|dir| dir.display().to_string()).collect());
    await_none(world, "FIFOs", || names_in(&home.join("fifos")));
    let mut ids = runs.each("id");
    ids.sort_unstable();
    await_none(world, "logs", || {
        names_in(&home.join("logs")).into_iter().filter(|id| ids.binary_search(&id.as_str()).is_err()).collect()
    });
    await_none(world, "processes and streams", || held_by_vigil(world).unwrap_or(vec!["vigil is not there".into()]));
}

/// Gives the runs.
pub fn check_records(world: &World) -> Value {
    let runs = world.get("/v1/runs?all=true");
    let fates = world.fates.lock().unwrap();
    let is_refusal = |run: &&Value| fates.get(run.text("name")) == Some(&Fate::Refused) && run["state"] == "error";
    let mut recorded: Vec<_> = runs.list().iter().filter(|run| !is_refusal(run)).map(|run| run.text("name")).collect();
    recorded.sort_unstable();
    for (name, fate) in fates.iter() {
        let journal = fs::read_to_string(world.vigil.path(name).join("journal")).unwrap_or_default();
        assert!(*fate != Fate::Refused || journal.is_empty(), "{name} was refused, and ran: {journal}");
        assert!(journal.matches("started").count() <= 1, "{name} was launched twice: {journal}");
    }
    let launched: Vec<_> = fates.iter().filter(|(_, fate)| **fate == Fate::Recorded).map(|(name, _)| name).collect();
    assert_eq!(recorded, launched, "the records are not those of the agents that were launched");
    assert_eq!(world.get("/v1/runs?live=true&all=true"), json!([]), "stale live records");
    assert_eq!(world.get("/v1/items?open=true"), json!([]), "items are open below ended runs");
    runs
}

#[track_caller]
fn await_none(world: &World, what: &str, left: impl Fn() -> Vec<String>) {
    if world.try_eventually(|| left().is_empty().then_some(())).is_none() {
        panic!("{what} were leaked: {:?}", left());
    }
}

fn names_in(dir: &Path) -> Vec<String> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.file_name().display().to_string()).collect()
}

/// The streams of runs that vigil's processes have open, and their children and helpers, zombies included.
fn held_by_vigil(world: &World) -> Option<Vec<String>> {
    let both = [world.find(Role::Daemon)?, world.find(Role::Keeper)?];
    let (mut held, mut pids) = (Vec::new(), cgroup::pids(&world.vigil.root));
    for (process, role) in both.iter().zip([Role::Daemon, Role::Keeper]) {
        let fds = fs::read_dir(format!("/proc/{}/fd", process.pid)).ok()?.flatten();
        let targets = fds.filter_map(|fd| Some(fs::read_link(fd.path()).ok()?.display().to_string()));
        let (pipes, others): (Vec<_>, Vec<_>) = targets.partition(|target| target.starts_with("pipe:"));
        let streams = others.into_iter().filter(|target| target.contains("/fifos/") || target.ends_with("/ptmx"));
        // One pipe is the error pipe of the other process, if this one started it.
        held.extend(streams.chain(pipes.into_iter().skip(1)).map(|target| format!("{target} in the {role}")));
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", process.pid)).unwrap_or_default();
        pids.extend(children.split_whitespace().map(|pid| pid.parse::<u32>().unwrap()));
    }
    pids.retain(|pid| both.iter().all(|process| process.pid != *pid));
    Some(held.into_iter().chain(pids.iter().map(|pid| format!("process {pid}"))).collect())
}
