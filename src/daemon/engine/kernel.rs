//! Turning what pidfds and cgroup files say into observations.

use std::io;
use std::path::Path;

use super::Engine;
use super::effects::report;
use super::entry::{Custody, Role};
use crate::crash::crash_point;
use crate::lifecycle::{Cause, Exit, Moment, Observation, Order, Rest, RunId, Status};
use crate::linux::cgroup::controllers;
use crate::linux::cgroup::group::{Events, Group};
use crate::linux::clock;
use crate::linux::pidfd::Pidfd;
use crate::linux::process::{self, Identity};
use crate::store::Origin;

/// How often to yield to an exiting process that has yet to leave its cgroup. That takes it
/// microseconds, while `cgroup.events` may hold the news back for 10 ms or more.
const YIELDS: u32 = 8;

/// What is in the cgroup besides the ended process `main` and the subagents.
fn read_rest(group: &Group, main: Option<u32>) -> io::Result<Rest> {
    for _ in 0..YIELDS {
        if !Events::read(group.dir())?.populated {
            return Ok(Rest::Nothing);
        }
        if group.own_pids()?.iter().any(|pid| Some(*pid) != main) {
            return Ok(Rest::Something);
        }
        let own = group.own_dirs()?.iter().map(|dir| Events::read(dir)).collect::<io::Result<Vec<_>>>()?;
        if own.iter().all(|events| !events.populated) {
            return Ok(Rest::Nothing);
        }
        std::thread::yield_now();
    }
    Ok(Rest::Settling)
}

impl Engine {
    pub(super) fn watch_process(&mut self, id: RunId, role: Role, pidfd: Pidfd) {
        let Some(entry) = self.runs.get_mut(&id) else {
            return;
        };
        report(id, "watch a pidfd", self.sensors.watch_process(&pidfd, id, role));
        if let Some(old) = entry.pidfds[role as usize].replace(pidfd) {
            self.sensors.forget_process(old);
        }
    }

    /// Watches a process that is known only by its identity. One that cannot be read is not taken for dead.
    pub(super) fn find_process(&mut self, id: RunId, role: Role, identity: Identity) {
        match identity.open() {
            Ok(Some(pidfd)) => self.watch_process(id, role, pidfd),
            Ok(None) => self.process_ended(id, role),
            Err(error) => report(id, "open a process", Err(error)),
        }
    }

    fn watch_file(&mut self, id: RunId, file: &Path) -> io::Result<()> {
        let watch = self.sensors.watch_file(file, id)?;
        if let Some(entry) = self.entry_mut(id).filter(|entry| !entry.watches.contains(&watch)) {
            entry.watches.push(watch);
        }
        Ok(())
    }

    pub(super) fn watch_cgroup(&mut self, id: RunId, group: &Group) -> io::Result<()> {
        self.watch_file(id, &Events::file(group.dir()))?;
        if self.controllers.memory {
            self.watch_file(id, &group.main().join("memory.events"))?;
        }
        Ok(())
    }

    pub(super) fn process_ended(&mut self, id: RunId, role: Role) {
        if role == Role::Main {
            return self.main_ended(id, None, clock::now());
        }
        // A main process that went first ended by itself.
        self.check_main(id);
        let Some(entry) = self.runs.get_mut(&id) else {
            return;
        };
        if let Some(pidfd) = entry.pidfds[role as usize].take() {
            self.sensors.forget_process(pidfd);
        }
        let life = &entry.record.life;
        match (role, entry.record.origin) {
            (Role::Client, Origin::InPlace) if life.is_unborn() => self.resume_launch(id),
            (Role::Client, Origin::InPlace) if life.awaits_status() => self.main_ended(id, None, clock::now()),
            (Role::Client, Origin::InPlace) => {}
            (Role::Client, _) if life.main_has_ended() => {}
            _ => self.observe(id, Observation::Stop(Order::new(Cause::OwnerDied))),
        }
    }

    /// Takes in an exit that the pidfd shows and that has not been handled yet.
    pub(super) fn check_main(&mut self, id: RunId) {
        let alive = self.entry(id).filter(|entry| !entry.record.life.main_has_ended());
        if alive.and_then(|entry| entry.pidfd(Role::Main)).is_some_and(|main| main.has_ended().unwrap_or(false)) {
            self.main_ended(id, None, clock::now());
        }
    }

    /// The main process ended at `at`. `reported` is its result, if its parent has told it.
    pub(super) fn main_ended(&mut self, id: RunId, reported: Option<Exit>, at: Moment) {
        let Some(entry) = self.entry(id).filter(|entry| entry.is_live()) else {
            return;
        };
        let record = &entry.record;
        if record.life.main_has_ended() && !record.life.awaits_status() {
            return;
        }
        let found = || process::exit_of(entry.pidfd(Role::Main)?, record.main?.pid);
        let client_will_tell = record.origin == Origin::InPlace && entry.pidfd(Role::Client).is_some();
        let status = match reported.or_else(found) {
            Some(exit) => Status::Known(exit),
            None if entry.custody == Custody::Watching || client_will_tell => Status::Awaited,
            None => Status::Unavailable,
        };
        self.read_oom(id, true);
        let rest = self.read_rest(id);
        self.observe(id, Observation::MainEnded { status, at, rest });
        crash_point!("daemon.exit.observed");
    }

    fn read_rest(&mut self, id: RunId) -> Rest {
        let entry = &self.runs[&id];
        let Some(group) = entry.group() else {
            return Rest::Nothing;
        };
        let main = entry.record.main.map(|main| main.pid);
        let read = || {
            read_rest(&group, main).unwrap_or_else(|error| {
                report(id, "read its cgroup", Err(error));
                Rest::Something
            })
        };
        if read() == Rest::Nothing {
            return Rest::Nothing;
        }
        // While a subagent populates the run's cgroup, only the cgroups inside it tell when its own processes are gone.
        for dir in group.own_dirs().unwrap_or_default() {
            report(id, "watch a cgroup", self.watch_file(id, &Events::file(&dir)));
        }
        read()
    }

    fn read_oom(&mut self, id: RunId, main_ended: bool) {
        let Some((entry, group)) =
            self.entry(id).filter(|_| self.controllers.memory).and_then(|entry| Some((entry, entry.group()?)))
        else {
            return;
        };
        if let Some(kills) =
            controllers::oom_kills(&group.main()).ok().filter(|kills| *kills > entry.record.life.oom_kills())
        {
            // The kernel counts a kill before its victim is dead, so the victim has to be recognised on its way out.
            let main_dying = main_ended || entry.record.main.is_none_or(|main| process::is_dying(main.pid));
            self.observe(id, Observation::Oom { kills, main_dying });
        }
    }

    pub(super) fn read_cgroup(&mut self, id: RunId) {
        let Some((entry, group)) =
            self.entry(id).filter(|entry| entry.is_live()).and_then(|entry| Some((entry, entry.group()?)))
        else {
            return;
        };
        let (ended, was_frozen) = (entry.record.life.main_has_ended(), entry.record.life.is_frozen());
        let unwatched = entry.record.main.filter(|_| !ended && entry.pidfd(Role::Main).is_none());
        let frozen = Events::read(group.dir()).map_or(was_frozen, |events| events.frozen);
        self.read_oom(id, false);
        let rest = if ended { self.read_rest(id) } else { Rest::Something };
        self.observe(id, Observation::Cgroup { rest, frozen });
        if let Some(main) = unwatched {
            self.find_process(id, Role::Main, main);
        }
        if frozen != was_frozen {
            self.read_cgroups_below(id);
        }
    }

    /// A subtree freezes and thaws as one, so it is recorded as one.
    fn read_cgroups_below(&mut self, id: RunId) {
        for child in self.children(id) {
            if self.entry(child).is_some_and(|entry| entry.is_live()) {
                self.read_cgroup(child);
            } else {
                self.read_cgroups_below(child);
            }
        }
    }
}
