//! Turning what pidfds, cgroup files and the keeper say into observations, and the tree's answers into changes.

use std::io;
use std::os::fd::OwnedFd;

use super::Runtime;
use crate::api::Usage;
use crate::crash::crash_point;
use crate::daemon::act::{self, unless_gone};
use crate::daemon::cgroups;
use crate::daemon::commit::Change;
use crate::daemon::exit_files::ExitFiles;
use crate::daemon::link::{Custody, Heard};
use crate::daemon::watch::Timer;
use crate::lifecycle::{Cause, Exit, Identity, Moment, Observation, Order, Rest, RunId, Status};
use crate::linux::cgroup::group::{Events, Group};
use crate::linux::{clock, process};
use crate::protocol::keeper::Phase;
use crate::rules::Origin;
use crate::rules::owners::{self, Consequence, Role};
use crate::rules::tree::Step;

impl Runtime {
    /// Hands each of the tree's steps to the part that it is for.
    pub(super) fn follow_steps(&mut self) {
        let mut orders = Vec::new();
        for step in self.runs.tree.take_steps() {
            match step {
                Step::Announce(name, record) => {
                    let id = record.id;
                    self.commits.add(Change::Announce(name, record));
                    match name {
                        "restart_cancelled" => self.conclude(id),
                        "drained" => self.free_slot(id),
                        _ => {}
                    }
                }
                Step::Ended(id) => self.record_end(id),
                Step::Save(id) => self.commits.save(id),
                Step::Close(id, items) => self.commits.add(Change::Close(id, items)),
                Step::Deadline(id, at) => self.watch.set(Timer::Run(id), at),
                Step::Act(id, action) => self.actions.push(id, action),
                Step::Order(id, order) => orders.push((id, order)),
            }
        }
        orders.into_iter().for_each(|(id, order)| self.observe(id, Observation::Stop(order)));
    }

    /// The figures are read now, since they go with the cgroup.
    fn record_end(&mut self, id: RunId) {
        if let Some((own, tree)) = self.usage(id) {
            let last = |usage| Usage { memory_bytes: None, ..usage };
            self.runs.tree.edit(id, |record| (record.usage, record.tree_usage) = (last(own), last(tree)));
        }
        if let Some(record) = self.runs.tree.node(id).map(|node| node.record.clone()) {
            self.metrics.count_end(&record.life);
            record.keep.inspect(|_| self.watch.set(Timer::Keep(id), None));
            self.commits.add_end(record);
        }
        self.conclude(id);
        self.thaw_for_subagents(id);
    }

    /// An ended run cannot be resumed, so its background subagents would stay frozen for ever.
    pub(super) fn thaw_for_subagents(&mut self, id: RunId) {
        if let Some(group) = self.runs.tree.get(id).filter(|record| record.draining).and_then(|_| self.runs.group(id)) {
            self.or_retry(id, "thaw it", act::freeze(group.dir(), false));
        }
    }

    pub(super) fn hear(&mut self, heard: Heard) {
        match heard {
            Heard::Welcome(holdings) => self.join_keeper(holdings),
            Heard::Started { run, pid, pidfd } => {
                crash_point!("daemon.launch.started");
                self.executed(run, pid, pidfd);
            }
            Heard::Phase(run, phase) => self.follow_phase(run, phase),
            Heard::Suspension(run) => self.follow_suspension(run),
            Heard::Closed(run, progress) => self.log_closed(run, progress),
            Heard::Progress(run, progress) => self.runs.tree.edit(run, |record| record.streams.progress = progress),
            Heard::Output(run, last) => {
                let known = self.runs.tree.get(run).and_then(|record| record.streams.progress.last_output);
                self.observe(run, Observation::Output(last.or(known)));
            }
            Heard::Trouble => {
                let unborn = self.runs.tree.live_records().filter(|record| record.life.is_unborn());
                self.review(&unborn.map(|record| record.id).collect::<Vec<_>>());
                self.runs.notify_all();
            }
        }
    }

    /// The command was executed. The process is not reaped yet, so its pid is still its own.
    pub(super) fn executed(&mut self, id: RunId, pid: u32, pidfd: Option<OwnedFd>) {
        if self.runs.tree.live(id).is_none() {
            return;
        }
        let main = Identity::alive_at(pid, clock::since_boot());
        self.runs.tree.edit(id, |record| record.main = record.main.or(Some(main)));
        if let Some(pidfd) = pidfd {
            let watched = self.watch.process(id, Role::Main, pidfd.into());
            self.or_retry(id, "watch its process", watched);
        }
        self.observe(id, Observation::Executed);
    }

    pub(super) fn follow_phase(&mut self, id: RunId, phase: Phase) {
        if !matches!(phase, Phase::Launching | Phase::Started)
            && self.link.holdings.custody(id) == Some(Custody::Watching)
        {
            self.link.holdings.set(id, Custody::Reported);
        }
        match phase {
            Phase::Launching | Phase::Started => {}
            Phase::Failed { failure } => self.observe(id, Observation::LaunchFailed(failure)),
            Phase::Exited { exit, at } => self.main_ended(id, exit, at),
        }
    }

    /// Watches a process that is known only by its identity, unless it is watched already.
    /// Says whether it is gone. One that cannot be read is not taken for dead.
    pub(super) fn find_process(&mut self, id: RunId, role: Role, identity: Option<Identity>) -> bool {
        if self.watch.pidfd(id, role).is_some() {
            return false;
        }
        let gone = identity.map_or(Ok(None), Identity::open).and_then(|pidfd| match pidfd {
            Some(pidfd) => self.watch.process(id, role, pidfd).map(|()| false),
            None => Ok(true),
        });
        self.or_retry(id, "open a process", gone) == Some(true)
    }

    pub(super) fn find_main(&mut self, id: RunId) {
        let born = self.runs.tree.live(id).filter(|record| !record.life.is_unborn());
        if born.map(|record| record.main).is_some_and(|main| self.find_process(id, Role::Main, main)) {
            self.main_ended(id, None, clock::now());
        }
    }

    /// Takes in the end of one of a run's processes, if its pidfd shows one.
    pub(super) fn check_process(&mut self, id: RunId, role: Role) {
        let ended = self.watch.pidfd(id, role).map_or(Ok(false), |pidfd| pidfd.has_ended());
        if self.or_retry(id, "look at a process", ended) == Some(true) {
            self.process_ended(id, role);
        }
    }

    pub(super) fn check_main(&mut self, id: RunId) {
        match self.runs.tree.live(id).map(|record| &record.life) {
            Some(life) if life.awaits_status() => self.main_ended(id, None, clock::now()),
            Some(life) if !life.main_has_ended() => self.check_process(id, Role::Main),
            _ => {}
        }
    }

    pub(super) fn process_ended(&mut self, id: RunId, role: Role) {
        if role != Role::Main {
            // A main process that went first ended by itself.
            self.check_main(id);
            self.watch.forget_process(id, role);
        }
        match self.runs.tree.get(id).map(|record| owners::after_death(role, record)) {
            None | Some(Consequence::Nothing) => {}
            Some(Consequence::Stop) => self.observe(id, Observation::Stop(Order::new(Cause::OwnerDied))),
            Some(Consequence::Kill) => self.kill_unowned(id),
            Some(Consequence::LoseRelay) => self.lose_relay(id),
            Some(Consequence::SettleLaunch) => self.settle_launch(id),
            Some(Consequence::ReadStatus) => self.main_ended(id, None, clock::now()),
        }
    }

    /// The main process ended at `at`. `reported` is its result, if its parent has told it.
    pub(super) fn main_ended(&mut self, id: RunId, reported: Option<Exit>, at: Moment) {
        let unknown = |record: &&crate::rules::Record| !record.life.main_has_ended() || record.life.awaits_status();
        self.wake_client(id);
        let Some(record) = self.runs.tree.live(id).filter(unknown) else {
            return;
        };
        let reported = reported.or_else(|| self.runs.exit_files(id)?.exit());
        let exit = match (reported, self.watch.pidfd(id, Role::Main).zip(record.main)) {
            (None, Some((pidfd, main))) => process::exit_of(pidfd, main.pid),
            _ => Ok(reported),
        };
        let is_news = !record.life.main_has_ended();
        let will_be_told = matches!(self.link.holdings.custody(id), Some(Custody::Watching | Custody::Unsettled))
            || record.origin == Origin::InPlace && self.watch.pidfd(id, Role::Client).is_some();

        let status = match self.or_retry(id, "read its status", exit) {
            Some(Some(exit)) => Status::Known(exit),
            Some(None) if !will_be_told => Status::Unavailable,
            Some(None) | None => Status::Awaited,
        };
        // Without the count of memory kills the cause would be a guess, so the run stays live until that is read too.
        let rest = self.read_oom(id, true).and_then(|()| self.read_rest(id));
        let rest = self.or_retry(id, "read its cgroup", rest).unwrap_or(Rest::Settling);
        if is_news && rest == Rest::Something {
            self.note_left_behind(id);
        }
        self.observe(id, Observation::MainEnded { status, at, rest });
        crash_point!("daemon.exit.observed");
    }

    fn read_rest(&mut self, id: RunId) -> io::Result<Rest> {
        if self.runs.exit_files(id).and_then(ExitFiles::events).is_some_and(|events| !events.populated) {
            return Ok(Rest::Nothing);
        }
        let (Some(group), main) = (self.runs.group(id), self.runs.tree.get(id).and_then(|record| record.main)) else {
            return Ok(Rest::Nothing);
        };
        if cgroups::rest(&group, main)? == Rest::Nothing {
            return Ok(Rest::Nothing);
        }
        // While a subagent populates the run's cgroup, only the cgroups inside it tell when its own processes are gone.
        let watched = group.own_dirs()?.iter().try_for_each(|dir| unless_gone(self.watch.file(id, &Events::file(dir))));
        self.or_retry(id, "watch its cgroup", watched);
        cgroups::rest(&group, main)
    }

    fn read_oom(&mut self, id: RunId, main_ended: bool) -> io::Result<()> {
        let Some((record, group)) = self.runs.tree.get(id).zip(self.runs.group(id)) else {
            return Ok(());
        };
        let kills = self.cgroups.oom_kills(&group, main_ended)?;
        if kills > record.life.oom_kills() {
            // The kernel counts a kill before its victim is dead, so the victim has to be recognised on its way out.
            let main_dying = main_ended || record.main.is_none_or(|main| process::is_dying(main.pid));
            self.observe(id, Observation::Oom { kills, main_dying });
        }
        Ok(())
    }

    pub(super) fn watch_cgroup(&mut self, id: RunId, group: &Group) -> io::Result<()> {
        self.cgroups.files_to_watch(group).try_for_each(|file| self.watch.file(id, &file))
    }

    pub(super) fn read_cgroup(&mut self, id: RunId) {
        let Some((life, group)) = self.runs.tree.live(id).map(|record| &record.life).zip(self.runs.group(id)) else {
            return;
        };
        let (ended, was_frozen, was_settling) = (life.main_has_ended(), life.is_frozen(), life.is_settling());
        let events = self.runs.exit_files(id).and_then(ExitFiles::events).map_or_else(|| Events::read(group.dir()), Ok);
        let read = events.and_then(|events| {
            self.read_oom(id, false)?;
            // A subagent that wakes to die makes the tree read as thawed, while the run's own processes stay frozen.
            let frozen = events.frozen || was_frozen && Events::read(&group.main())?.frozen;
            let rest = match (ended, events.populated) {
                (true, true) => self.read_rest(id)?,
                (true, false) => Rest::Nothing,
                (false, _) => Rest::Something,
            };
            Ok((rest, frozen))
        });
        if let Some((rest, frozen)) = self.or_retry(id, "read its cgroup", read) {
            if was_settling && rest == Rest::Something {
                self.note_left_behind(id);
            }
            self.observe(id, Observation::Cgroup { rest, frozen });
            if frozen != was_frozen {
                self.read_cgroups_below(id);
            }
        }
    }

    /// A subtree freezes and thaws as one, so it is recorded as one.
    fn read_cgroups_below(&mut self, id: RunId) {
        for child in self.runs.tree.children(id) {
            match self.runs.tree.live(child) {
                Some(_) => self.read_cgroup(child),
                None => self.read_cgroups_below(child),
            }
        }
    }
}
