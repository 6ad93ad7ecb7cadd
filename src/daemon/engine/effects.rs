//! Carrying out what the state machine asks for.

use std::collections::HashSet;
use std::io::{self, ErrorKind};

use super::Engine;
use super::entry::{Entry, Role, Termed};
use crate::crash::crash_point;
use crate::lifecycle::{Effect, RunId, Signal};
use crate::linux::cgroup::group::Group;
use crate::linux::cgroup::{controllers, label};
use crate::linux::pidfd::Pidfd;
use crate::store::Origin;

/// A stopped process runs no handler until it is continued.
const TERM: &[Signal] = &[Signal::TERM, Signal::CONT];

/// Logs a failure that leaves the run's record true: it just stays in the state that it is in.
pub fn report(run: RunId, what: &str, result: io::Result<()>) {
    if let Some(error) = result.err().filter(|error| error.kind() != ErrorKind::NotFound) {
        tracing::warn!(%run, %error, "cannot {what}");
    }
}

fn send(run: RunId, pidfd: &Pidfd, signals: &[Signal]) {
    report(run, "send a signal", signals.iter().try_for_each(|signal| pidfd.signal(*signal)));
}

/// Signals the run's own processes that are not in `done`, and says whether there were any.
fn signal_members(run: RunId, group: &Group, signals: &[Signal], done: &mut HashSet<u32>) -> io::Result<bool> {
    let before = done.len();
    for pid in group.own_pids()?.into_iter().filter(|pid| done.insert(*pid)) {
        // The pid may have been reused since it was listed, so the process is asked for once it is pinned.
        if let Some(pidfd) = Pidfd::open(pid)?
            && group.holds(pid)?
        {
            send(run, &pidfd, signals);
        }
    }
    Ok(done.len() > before)
}

impl Entry {
    /// The main process, which is reached through its pidfd because it may have left the cgroup.
    fn living_main(&self) -> Option<(u32, &Pidfd)> {
        self.record.main.map(|main| main.pid).zip(self.pidfd(Role::Main)).filter(|_| !self.record.life.main_has_ended())
    }

    /// The processes in `done` are passed over.
    fn term(&mut self, whom: Termed, mut done: HashSet<u32>) {
        let (id, had) = (self.record.id, self.termed);
        if had >= whom {
            return;
        }
        self.termed = whom;
        let group = self.group();
        // While they are frozen no process can fork past the list, and no handler starts a helper that would be on it.
        let members = group.as_ref().filter(|_| whom == Termed::All);
        members.inspect(|group| report(id, "freeze", controllers::freeze(&group.main(), true)));
        if let Some((_, main)) = self.living_main().filter(|(pid, _)| done.insert(*pid) && had == Termed::Nobody) {
            send(id, main, TERM);
        }
        if let Some(group) = members {
            let mut round = || signal_members(id, group, TERM, &mut done);
            report(id, "send TERM", round().and_then(|any| if any { round().map(drop) } else { Ok(()) }));
            crash_point!("daemon.stop.frozen");
            report(id, "thaw", controllers::freeze(&group.main(), false));
        }
        if let Some(group) = group {
            report(id, "thaw", controllers::freeze(group.dir(), false));
            report(id, "label its cgroup", label::write(group.dir(), label::TERMED, &[whom as u8]));
        }
        crash_point!("daemon.stop.termed");
    }

    /// Learns who had TERM from an earlier daemon.
    pub(super) fn recall_term(&mut self) {
        let marked = self.group().and_then(|group| label::read(group.dir(), label::TERMED).ok()?);
        let whom = [Termed::Main, Termed::All].into_iter().find(|whom| marked == Some(vec![*whom as u8]));
        self.termed = whom.unwrap_or(Termed::Nobody);
    }

    fn kill(&self) {
        let id = self.record.id;
        self.living_main().inspect(|(_, main)| send(id, main, &[Signal::KILL]));
        if let Some(group) = self.group() {
            // The subagents' cgroups are left out: a background one may be meant to live on.
            report(id, "kill", group.own_dirs().and_then(|dirs| dirs.iter().try_for_each(|dir| Group::kill(dir))));
            if group.has_strays().unwrap_or(true) {
                report(id, "kill", signal_members(id, &group, &[Signal::KILL], &mut HashSet::new()).map(drop));
            }
        }
        crash_point!("daemon.stop.killed");
    }
}

impl Engine {
    /// Deals with the `vigil run` and `vigil exec` processes in a run, which would pass its TERM on to their
    /// subagents, and gives their pids. One whose subagent is being stopped ends with that.
    fn spare_clients(&self, id: RunId) -> HashSet<u32> {
        let mut spared = HashSet::new();
        for child in self.children(id).into_iter().filter_map(|child| self.entry(child)) {
            let Some((client, pidfd)) = child.record.client.zip(child.pidfd(Role::Client)) else {
                continue;
            };
            if child.record.life.kill_at().is_some() {
                spared.insert(client.pid);
            } else if child.record.origin == Origin::InPlace
                && self.entry(id).and_then(Entry::group).is_some_and(|group| group.holds(client.pid).unwrap_or(false))
            {
                // Its command is a background one, and falls to the keeper.
                send(id, pidfd, &[Signal::KILL]);
                spared.insert(client.pid);
            }
        }
        spared
    }

    pub(super) fn carry_out(&mut self, id: RunId, effect: Effect) {
        let spared = if effect == Effect::TermAll { self.spare_clients(id) } else { HashSet::new() };
        let Some(entry) = self.runs.get_mut(&id) else {
            return;
        };
        match effect {
            Effect::Replace => drop(self.due.insert(id)),
            _ if !entry.is_live() => {}
            Effect::TermMain | Effect::TermAll => {
                crash_point!("daemon.stop.committed");
                entry.term(if effect == Effect::TermMain { Termed::Main } else { Termed::All }, spared);
            }
            Effect::Kill => entry.kill(),
            Effect::AskOutput => self.ask_for_output(id),
            Effect::Announce(_) | Effect::Save | Effect::StopSubagents { .. } => unreachable!("observe records these"),
        }
    }
}
