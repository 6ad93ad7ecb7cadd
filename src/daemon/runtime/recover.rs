//! Bringing the record back to the kernel's truth: at a start, with each new keeper, and after a failure.
//! All that is found becomes ordinary observations.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;

use super::{Runtime, Tasks, Upkeep};
use crate::api::{Descriptor, ItemFilter, Result};
use crate::config::Config;
use crate::crash::crash_point;
use crate::daemon::act::unless_gone;
use crate::daemon::budget::Descriptors;
use crate::daemon::cgroups::{Cgroups, StopNote};
use crate::daemon::commit::{Change, Commits};
use crate::daemon::link::{Custody, Heard, Holding, Link};
use crate::daemon::metrics::Metrics;
use crate::daemon::notify::bookmark;
use crate::daemon::runs::Runs;
use crate::daemon::watch::Watch;
use crate::daemon::{failed, stdio};
use crate::home::Home;
use crate::lifecycle::{Observation, RunId, State};
use crate::linux::cgroup::group::Events;
use crate::linux::{clock, process};
use crate::protocol::keeper::{Phase, Request};
use crate::rules::owners::Role;
use crate::rules::{Origin, Record, admission};
use crate::start::home_root::Owner;
use crate::store::{self, Journal, Store};

type Holdings = HashMap<RunId, Holding>;

/// Sleeps until the keeper has greeted, and gives the cgroup root and what it holds.
/// A hung keeper tells neither. Deadlines must go on without it, so the root then comes from the home.
fn await_keeper(home: &Home, link: &mut Link, watch: &mut Watch) -> Result<(PathBuf, Option<Holdings>)> {
    loop {
        match (link.next(watch), link.welcome(), link.check()) {
            (Some(Heard::Welcome(holdings)), Some(keeper), _) => {
                return Ok((keeper.cgroup_root.0.clone().into(), Some(holdings)));
            }
            (Some(Heard::Trouble), _, Err(error)) => {
                return Owner::of(home.dir())
                    .current()
                    .filter(|_| !link.is_away())
                    .map(|root| (root, None))
                    .ok_or(error);
            }
            (Some(_), ..) => {}
            (None, ..) => {
                link.flush(watch);
                watch.arm();
                watch.ready(true);
            }
        }
    }
}

impl Runtime {
    /// Returns once every record is equal to the kernel's truth. After an upgrade the records were true a moment ago,
    /// so the cgroup of a running main process is read a little later, while requests are answered.
    pub fn recover(home: Home, config: Config, upgraded: bool) -> Result<Self> {
        // A database that is refused leaves the keeper and its agents untouched.
        let store = Store::open(&home.database(), config.durability)?;
        let journal = Journal::read(&home.database(), &store, config.durability)?;
        let read = || Ok((store.open_runs()?, store.last_run_number()?, Commits::new(store, journal)?));
        let (mut records, last_number, commits) = read().map_err(store::in_file(&home.database()))?;
        for record in &mut records {
            commits
                .journal
                .record(record.id)
                .inspect(|&newer| *record = Record { number: record.number, ..newer.clone() });
        }
        let tasks = Tasks::read(&commits.store, &config.capacity).map_err(store::in_file(&home.database()))?;
        let mut watch = Watch::new().map_err(failed("watch for events (see `vigil doctor` for the inotify limits)"))?;
        let descriptors = Descriptors::default();
        let mut link = Link::new(home.clone(), descriptors.clone());
        let (root, holdings) = await_keeper(&home, &mut link, &mut watch)?;
        crash_point!("daemon.recovery.greeted");
        let mut runtime = Self {
            cgroups: Cgroups::new(root, &config.total).map_err(failed("enable the cgroup controllers"))?,
            runs: Runs::after(last_number),
            metrics: Metrics::new(),
            bookmarks: bookmark::place_all(&home, &config, &commits)?,
            closing: false,
            actions: Default::default(),
            chores: Default::default(),
            started_at: clock::wall(),
            boot: process::boot_id().map_err(failed("read the boot id"))?,
            home,
            config,
            tasks,
            commits,
            link,
            descriptors,
            watch,
        };
        runtime.reconcile(records, holdings, upgraded)?;
        Ok(runtime)
    }

    fn reconcile(&mut self, records: Vec<Record>, holdings: Option<Holdings>, upgraded: bool) -> Result<()> {
        let mut ids: Vec<_> = records.iter().map(|record| record.id).collect();
        records.into_iter().for_each(|record| self.enter_found(record));
        for (number, expires) in self.commits.store.open_items()? {
            let item = self.commits.store.item_passing(number, &ItemFilter::default())?;
            if let Some(item) = item.map(|item| self.commits.current(item)).filter(|item| item.state.is_open()) {
                self.runs.tree.change_items(item.run, clock::now(), |items| items.add(&item, expires));
            }
        }
        // Subagents first, so that a parent does not end as if it had left them behind.
        ids.iter().rev().try_for_each(|id| self.check_boot(*id)).map_err(failed("read the runs' cgroups"))?;
        let found = self.cgroups_found().map_err(failed("read the runs' cgroups"))?;
        ids.extend(self.adopt_unrecorded(&found, |id| holdings.as_ref().is_some_and(|held| held.contains_key(&id)))?);
        ids.iter().for_each(|id| self.runs.tree.recount(*id, clock::now()));
        self.follow_steps();

        let mut notes = self.cgroups.stop_notes().map_err(failed("read the stops that were not recorded"))?;
        // The journal's last entry may be one whose write was reported as failed, and so be older than a note.
        let head = self.commits.feed.head();
        let unsure = self.commits.journal.entries().last().map_or(0, |entry| entry.events.len() as u64);
        notes.retain(|(_, note)| [head, head - unsure].contains(&note.seq));
        let (after_exit, before_exit) = notes.into_iter().partition(|(_, note)| note.after_exit);
        self.repeat_stops(before_exit);
        ids.iter().for_each(|id| self.find_client(*id));
        holdings.into_iter().for_each(|holdings| self.join_keeper(holdings));
        if upgraded {
            let running = self.runs.tree.live_records().filter(|record| record.life.state() == State::Running);
            self.chores.unread_cgroups =
                running.map(|record| record.id).filter(|id| self.living_main(*id).is_some()).collect();
        }
        self.review(&self.runs.tree.deepest_first());
        self.repeat_stops(after_exit);
        // An earlier version kept items, but no activity.
        ids.iter().for_each(|id| self.runs.tree.review_activity(*id, clock::now()));
        self.follow_steps();

        for node in ids.iter().filter_map(|id| self.runs.tree.node(*id)).filter(|node| node.record.is_live()) {
            self.commits.add(Change::Announce("adopted", node.record.clone()));
            self.metrics.adoptions.inc();
        }
        self.reconcile_tasks()?;
        crash_point!("daemon.recovery.observed");
        self.settle();
        while !self.actions.is_empty() {
            self.settle();
        }
        crash_point!("daemon.recovery.committed");
        self.tasks.halted = false;
        if self.remove_leftovers(&found).is_err() {
            self.keep_up(Upkeep::Leftovers);
        }
        self.keep_up(Upkeep::Journal);
        [Upkeep::StopNotes, Upkeep::Erase].into_iter().for_each(|upkeep| self.chores.add(upkeep));
        Ok(())
    }

    /// Takes in a run that an earlier daemon launched.
    pub(super) fn enter_found(&mut self, record: Record) {
        let lease = self.descriptors.count(admission::descriptors(&record, false));
        if record.is_live() && record.origin != Origin::Tracked {
            self.link.holdings.set(record.id, Custody::Unsettled);
        }
        if let Some(task) = record.task.as_ref().filter(|_| record.is_open()) {
            self.tasks.schedule.take_slot(record.id, &task.queue);
        }
        self.runs.enter(record, lease);
    }

    /// Only the keeper knows whether a run has an open stdin.
    fn count_descriptors(&mut self, id: RunId) {
        let open_stdin = self.link.holdings.streams(id).any(|(end, _)| end == Descriptor::Input);
        let lease =
            self.runs.tree.get(id).map(|record| self.descriptors.count(admission::descriptors(record, open_stdin)));
        self.runs.resources_mut(id).into_iter().zip(lease).for_each(|(resources, lease)| resources.lease = Some(lease));
    }

    fn check_boot(&mut self, id: RunId) -> io::Result<()> {
        let Some(had_owner) =
            self.runs.tree.get(id).filter(|record| record.boot != self.boot).map(|record| record.owner)
        else {
            return Ok(());
        };
        self.runs.tree.edit(id, |record| record.boot.clone_from(&self.boot));
        self.commits.save(id);
        // No cgroup outlives a boot, so one that is populated proves the stored id wrong.
        if self.runs.group(id).map(|group| Events::read(group.dir())).transpose()?.is_none_or(|read| !read.populated) {
            self.runs.tree.edit(id, |record| (record.client, record.owner) = (None, None));
            had_owner.inspect(|_| self.retire(id));
            self.link.holdings.forget(id);
            self.observe(id, Observation::Rebooted);
        }
        Ok(())
    }

    /// Gives the orders again that the last daemon carried out and could not record.
    fn repeat_stops(&mut self, notes: Vec<(RunId, StopNote)>) {
        for (id, StopNote { order, reason, .. }) in notes {
            self.runs.tree.edit(id, |record| record.stop_reason = record.stop_reason.take().or(reason));
            self.observe(id, Observation::Stop(order));
        }
    }

    /// `vigil exec` may still have a status to tell, which must be known before the main process is looked at.
    fn find_client(&mut self, id: RunId) {
        if let Some(client) = self.runs.tree.live(id).and_then(|record| record.client) {
            self.find_process(id, Role::Client, Some(client));
        }
    }

    /// Looks at everything about these runs again, and repeats whatever should have been done for them.
    /// A subagent must come before its parent: one that ended by itself before its parent did was not stopped.
    pub(super) fn review(&mut self, ids: &[RunId]) {
        for &id in ids {
            let due = self.runs.tree.live(id).filter(|_| !self.chores.unread_cgroups.contains(&id));
            let group = due.and_then(|_| self.runs.group(id));
            let watched = group.map_or(Ok(()), |group| unless_gone(self.watch_cgroup(id, &group)));
            let watched = watched.and(self.watch.register(id));
            self.or_retry(id, "watch it", watched);
            self.settle_custody(id);
            self.find_main(id);
            self.check_main(id);
        }
        for &id in ids {
            if !self.chores.unread_cgroups.contains(&id) {
                self.read_cgroup(id);
            }
            self.thaw_for_subagents(id);
            // Only now, when it is known whether the run ended before they did.
            let open = self.runs.tree.get(id).filter(|record| record.is_open());
            let (owner, client) = open.map(|record| (record.owner, record.client.filter(|_| record.is_live()))).unzip();
            for (role, process) in [(Role::Owner, owner.flatten()), (Role::Client, client.flatten())] {
                match process.is_some() && self.find_process(id, role, process) {
                    true => self.process_ended(id, role),
                    false => self.check_process(id, role),
                }
            }
            self.wake_client(id);
            self.review_keep(id);
            self.observe(id, Observation::Retry);
            self.release_soon(id);
        }
    }

    /// Brings the daemon and a keeper that has just greeted it into agreement, whichever of them is new.
    pub(super) fn join_keeper(&mut self, mut holdings: Holdings) {
        if self.link.is_replacement() {
            self.metrics.keeper_revivals.inc();
            crash_point!("daemon.revival.greeted");
        }
        let ids = self.runs.tree.deepest_first();
        self.link.holdings.retain(|id| holdings.contains_key(&id) || self.runs.tree.get(id).is_some());
        for &id in &ids {
            match holdings.remove(&id) {
                Some(holding) => self.take_back(id, holding),
                None if self.link.holdings.custody(id).is_some() => self.link.holdings.set(id, Custody::Unsettled),
                None => {}
            }
            self.settle_custody(id);
            self.check_main(id);
        }
        // What is left has ended, and its end is committed.
        for id in holdings.into_keys() {
            self.link.holdings.set(id, Custody::Reported);
            self.link.release(id);
        }
        self.link.resume();
        for id in ids {
            self.observe(id, Observation::Retry);
            self.release_soon(id);
        }
        self.runs.notify_all();
    }

    /// The keeper holds the run, so hear what it would have told.
    fn take_back(&mut self, id: RunId, Holding { held, watches_main, pidfd }: Holding) {
        self.link.holdings.set(id, Custody::Watching);
        self.count_descriptors(id);
        self.runs.tree.edit(id, |record| record.streams.progress = held.streams.progress);
        match (&held.phase, held.pid.filter(|_| watches_main)) {
            (Phase::Launching | Phase::Failed { .. }, _) => {}
            (Phase::Started | Phase::Exited { .. }, Some(pid)) => self.executed(id, pid, pidfd),
            (Phase::Started | Phase::Exited { .. }, None) => {
                self.link.holdings.set(id, Custody::Reported);
                self.find_main(id);
            }
        }
        self.follow_phase(id, held.phase);
    }

    /// Sees to it that the keeper has a run that it should have, or that its launch is decided without the keeper.
    pub(super) fn settle_custody(&mut self, id: RunId) {
        let Some(record) = self.runs.tree.get(id) else {
            return;
        };
        let lacks_it = self.link.welcome().is_some() && self.link.holdings.custody(id) == Some(Custody::Unsettled);
        match (record.life.is_unborn(), record.origin) {
            // `vigil exec` launches by itself. If it has died, the review of its client settles that.
            (true, Origin::InPlace) if self.link.holdings.custody(id).is_some() => self.finish_cgroup(id),
            (true, Origin::InPlace) => {}
            (true, _) if lacks_it || self.link.check().is_err() => self.settle_launch(id),
            (false, _) if lacks_it => {
                self.find_main(id);
                let handed = self.hand_over(id);
                self.or_retry(id, "hand it to the keeper", handed);
            }
            (true | false, _) => {}
        }
    }

    /// Gives a keeper the process and the streams of a run that it did not launch.
    fn hand_over(&mut self, id: RunId) -> io::Result<()> {
        // When it last wrote was lost with the old keeper, and an idle time-out must not rest on a guess.
        self.runs.tree.edit(id, |record| record.streams.progress.last_output = Some(clock::mono()));
        let Some(record) = self.runs.tree.get(id) else {
            return Ok(());
        };
        if record.origin == Origin::Detached && self.link.holdings.streams(id).next().is_none() {
            self.link.holdings.share(id, stdio::reopen(&self.home, id, self.runs.group(id).as_ref())?);
        }
        let main = self.watch.pidfd(id, Role::Main).map(|main| (Descriptor::Pidfd, main.clone() as _));
        self.link.holdings.set(id, if main.is_some() { Custody::Watching } else { Custody::Reported });
        let (descriptors, fds) = self.link.holdings.streams(id).chain(main).unzip();
        let (pid, streams) = (record.main.map(|main| main.pid), record.streams.clone());
        self.link.send(Request::Hold { run: id, pid, streams, descriptors }, Vec::new(), fds);
        self.runs.notify(id);
        Ok(())
    }
}
