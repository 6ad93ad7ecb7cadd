//! Actions that wait their turn, and the signals that end a run. Each may fail half-way, and be repeated.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::io::{self, ErrorKind};

use super::runs::Runs;
use super::watch::Watch;
use crate::crash::crash_point;
use crate::lifecycle::{Action, RunId, Signal};
use crate::linux::cgroup::group::Group;
use crate::linux::cgroup::{controllers, label};
use crate::linux::pidfd::Pidfd;
use crate::rules::Origin;
use crate::rules::owners::Role;

/// A stopped process runs no handler until it is continued.
const TERM: &[Signal] = &[Signal::TERM, Signal::CONT];

/// Who has had TERM. Many agents take a second one as an order to quit at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Termed {
    Nobody,
    Main,
    All,
}

#[derive(Default)]
pub struct Actions {
    queue: VecDeque<(RunId, Action)>,
    /// Ended runs whose replacement waits for another run to end or to resume.
    blocked: BTreeSet<RunId>,
    /// For each run that is being stopped: how far TERM is complete, and the processes that it has reached.
    terms: HashMap<RunId, (Termed, HashSet<u32>)>,
}

impl Actions {
    pub fn push(&mut self, id: RunId, action: Action) {
        self.queue.push_back((id, action));
    }

    pub fn pop(&mut self) -> Option<(RunId, Action)> {
        self.queue.pop_front()
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether a restart may be next in line for the room that a run's end has made.
    pub fn has_blocked(&self) -> bool {
        !self.blocked.is_empty()
    }

    pub fn block_replacement(&mut self, id: RunId) {
        self.blocked.insert(id);
    }

    pub fn unblock_replacements(&mut self) {
        self.queue.extend(std::mem::take(&mut self.blocked).into_iter().map(|id| (id, Action::Replace)));
    }

    pub fn forget(&mut self, id: RunId) {
        self.terms.remove(&id);
    }

    /// Gives TERM to those of `whom` that have not had it, and thaws the run so that they can handle it.
    pub fn term(&mut self, id: RunId, whom: Termed, runs: &Runs, watch: &Watch) -> io::Result<()> {
        let group = runs.group(id);
        let (complete, reached) = match self.terms.entry(id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert((termed_before(group.as_ref())?, HashSet::new())),
        };
        if *complete >= whom {
            return Ok(());
        }
        let members = group.as_ref().filter(|_| whom == Termed::All);
        // While they are frozen no process can fork past the list, and no handler starts a helper that would be on it.
        let mut result = members.map_or(Ok(()), |group| {
            reached.extend(spare_clients(id, group, runs, watch)?);
            freeze(&group.main(), true)
        });
        match living_main(id, runs, watch) {
            Some((pid, _)) if *complete == Termed::Main || reached.contains(&pid) => _ = reached.insert(pid),
            Some((pid, Some(main))) => result = result.and(send(main, TERM).map(|()| _ = reached.insert(pid))),
            Some((_, None)) if members.is_none() => return Err(unopened()),
            Some((_, None)) | None => {}
        }
        if let Some(group) = members {
            // A process that was forking as it froze has a child that the first list may lack.
            let mut round = || signal_members(group, TERM, reached);
            result = result.and_then(|()| if round()? { round().map(drop) } else { Ok(()) });
            crash_point!("daemon.stop.frozen");
            result = result.and(freeze(&group.main(), false));
        }
        if let Some(group) = &group {
            result.and(freeze(group.dir(), false))?;
            unless_gone(label::write(group.dir(), label::TERMED, &[whom as u8]))?;
        }
        *complete = whom;
        crash_point!("daemon.stop.termed");
        Ok(())
    }
}

/// Kills the run's own processes. Its subagents are left out, since a background one may be meant to live on.
pub fn kill(id: RunId, runs: &Runs, watch: &Watch) -> io::Result<()> {
    if let Some(main) = watch.pidfd(id, Role::Main) {
        send(main, &[Signal::KILL])?;
    }
    if let Some(group) = runs.group(id) {
        group.own_dirs()?.iter().try_for_each(|dir| Group::kill(dir))?;
        if group.has_strays()? {
            signal_members(&group, &[Signal::KILL], &mut HashSet::new())?;
        }
    }
    crash_point!("daemon.stop.killed");
    if matches!(living_main(id, runs, watch), Some((_, None))) { Err(unopened()) } else { Ok(()) }
}

/// A cgroup that is gone needs nothing done to it.
pub fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

pub fn freeze(dir: &std::path::Path, frozen: bool) -> io::Result<()> {
    unless_gone(controllers::freeze(dir, frozen))
}

/// Who had TERM from an earlier daemon.
fn termed_before(group: Option<&Group>) -> io::Result<Termed> {
    let marked = group.map(|group| label::read(group.dir(), label::TERMED)).transpose()?.flatten();
    let whom = [Termed::Main, Termed::All].into_iter().find(|whom| marked == Some(vec![*whom as u8]));
    Ok(whom.unwrap_or(Termed::Nobody))
}

/// The main process is reached through its pidfd, because it may have left the cgroup.
fn living_main<'a>(id: RunId, runs: &Runs, watch: &'a Watch) -> Option<(u32, Option<&'a Pidfd>)> {
    let main = runs.tree.get(id).filter(|record| !record.life.main_has_ended())?.main?;
    Some((main.pid, watch.pidfd(id, Role::Main).map(|pidfd| &**pidfd)))
}

fn unopened() -> io::Error {
    io::Error::other("its main process could not be opened yet")
}

/// A process that has become another user's takes no signal however often it is sent. `cgroup.kill` still ends it.
fn send(pidfd: &Pidfd, signals: &[Signal]) -> io::Result<()> {
    match signals.iter().try_for_each(|signal| pidfd.signal(*signal)) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
        result => result,
    }
}

/// Signals the run's own processes that are not in `reached`, and says whether there were any.
fn signal_members(group: &Group, signals: &[Signal], reached: &mut HashSet<u32>) -> io::Result<bool> {
    let before = reached.len();
    for pid in group.own_pids()? {
        // The pid may have been reused since it was listed, so it is looked for again once its pidfd is open.
        if !reached.contains(&pid)
            && let Some(pidfd) = Pidfd::open(pid)?
            && group.holds(pid)?
        {
            send(&pidfd, signals)?;
        }
        reached.insert(pid);
    }
    Ok(reached.len() > before)
}

/// The pids of the `vigil run` and `vigil exec` processes in a run that must not get its TERM, since they would pass
/// it on to their subagents.
fn spare_clients(id: RunId, group: &Group, runs: &Runs, watch: &Watch) -> io::Result<Vec<u32>> {
    let mut spared = Vec::new();
    for child in runs.tree.children(id).into_iter().filter_map(|child| runs.tree.get(child)) {
        let Some((client, pidfd)) = child.client.zip(watch.pidfd(child.id, Role::Client)) else {
            continue;
        };
        if child.life.kill_at().is_some() {
            // Its subagent is being stopped already, and it ends with that.
            spared.push(client.pid);
        } else if child.origin == Origin::InPlace && group.holds(client.pid)? {
            // Its command is a background one, which falls to the keeper and lives on.
            send(pidfd, &[Signal::KILL])?;
            spared.push(client.pid);
        }
    }
    Ok(spared)
}
