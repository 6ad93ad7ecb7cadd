//! Recovery: turning what the database, the keeper and the cgroup tree hold into ordinary observations.

use std::path::PathBuf;

use super::effects::report;
use super::entry::{Custody, Role, Tally};
use super::ledger::Journal;
use super::link::{Holdings, Link};
use super::sensors::{Sensors, Timer};
use super::{Engine, descriptors};
use crate::api::{Code, Descriptor, Result};
use crate::config::Config;
use crate::crash::crash_point;
use crate::daemon::failed;
use crate::daemon::feed::Feed;
use crate::daemon::metrics::Metrics;
use crate::home::Home;
use crate::lifecycle::{Observation, RunId, State};
use crate::linux::cgroup::controllers::Controllers;
use crate::linux::cgroup::group::{AGENTS, Events};
use crate::linux::{clock, process};
use crate::protocol::keeper::{Descriptors, Held, Phase, Request};
use crate::store::{self, Origin, Store};

impl Engine {
    /// Returns once every record is equal to the kernel's truth.
    pub fn recover(home: Home, config: Config) -> Result<Self> {
        // A database that is refused leaves the keeper and its agents untouched.
        let store = Store::open(&home.database(), config.durability)?;
        let read = store.open_runs().and_then(|records| Ok((records, store.event_range()?.1)));
        let (records, head) = read.map_err(store::in_file(&home.database()))?;
        let (link, holdings) = Link::open(&home)?;
        crash_point!("daemon.recovery.greeted");
        let root = PathBuf::from(&link.welcome().cgroup_root.0);
        let agents = root.join(AGENTS);
        let controllers = Controllers::enable(&root).map_err(failed("enable the cgroup controllers"))?;
        let total = crate::resources::relimit(controllers, &agents, &config.total).map_err(|error| error.to_string());
        let total_error = total
            .err()
            .map(|why| Code::Unsupported.error(format!("the [total] of config.toml cannot be enforced: {why}")));
        let mut engine = Self {
            home,
            config,
            store,
            feed: Feed::new(head),
            metrics: Metrics::default(),
            closing: false,
            started_at: clock::wall(),
            boot: process::boot_id().map_err(failed("read the boot id"))?,
            root,
            controllers,
            total_error,
            runs: Default::default(),
            sensors: Sensors::new().map_err(failed("watch for events (see `vigil doctor` for the inotify limits)"))?,
            link,
            journal: Journal::starting(),
            effects: Vec::new(),
            settling: Default::default(),
            due: Default::default(),
            chores: Default::default(),
        };
        let ids: Vec<_> = records.iter().map(|record| record.id).collect();
        records.into_iter().for_each(|record| engine.enter(record));
        engine.reconcile(ids, holdings)?;
        Ok(engine)
    }

    fn reconcile(&mut self, mut ids: Vec<RunId>, holdings: Holdings) -> Result<()> {
        for (item, at) in self.store.item_deadlines()? {
            self.sensors.set(Timer::Item(item), Some(at));
        }
        for id in &ids {
            let items = self.store.open_items(*id)?;
            if let Some(entry) = self.entry_mut(*id) {
                items.iter().for_each(|item| entry.items.add(Tally::of(item, 1)));
            }
        }
        // Subagents first, so that a parent does not end as if it had left them behind.
        ids.iter().rev().for_each(|id| self.check_boot(*id));
        ids.extend(self.adopt_unrecorded(&holdings)?);
        for id in &ids {
            self.recount(*id);
            self.watch_again(*id);
        }
        self.join_keeper(holdings)?;
        for id in &ids {
            self.read_cgroup(*id);
            self.find_dependants(*id);
        }
        for entry in ids.iter().filter_map(|id| self.runs.get(id)).filter(|entry| entry.is_live()) {
            self.journal.announce(&entry.record, "adopted", false);
            self.metrics.adoptions += 1;
        }
        crash_point!("daemon.recovery.observed");
        self.chores.retention = true;
        self.chores.fifos = true;
        self.settle_quietly();
        crash_point!("daemon.recovery.committed");
        Ok(())
    }

    fn check_boot(&mut self, id: RunId) {
        let Some(entry) = self.runs.get_mut(&id).filter(|entry| entry.record.boot != self.boot) else {
            return;
        };
        entry.record.boot.clone_from(&self.boot);
        // No cgroup outlives a boot, so one that is populated proves the stored id wrong.
        if !entry.group().is_some_and(|group| Events::read(group.dir()).is_ok_and(|events| events.populated)) {
            entry.record.client = None;
            if entry.record.owner.take().is_some() {
                self.retire(id);
            }
            self.observe(id, Observation::Rebooted);
        }
        self.journal.touch(id);
    }

    fn watch_again(&mut self, id: RunId) {
        let Some(entry) = self.entry_mut(id).filter(|entry| entry.is_live()) else {
            return;
        };
        if entry.record.life.state() == State::Stopping {
            entry.recall_term();
        }
        // `vigil exec` may still have a status to tell, which must be known before the main process is looked at.
        let client = entry.record.client.and_then(|client| client.open().ok()?);
        if let Some(group) = entry.group() {
            report(id, "watch its cgroup", self.watch_cgroup(id, &group));
        }
        if let Some(client) = client {
            self.watch_process(id, Role::Client, client);
        }
    }

    /// Looks for the processes whose death would stop the run, once it is known whether it ended first.
    fn find_dependants(&mut self, id: RunId) {
        let Some(entry) = self.entry(id).filter(|entry| entry.record.is_open()) else {
            return;
        };
        let client = entry.record.client.filter(|_| entry.is_live() && entry.pidfd(Role::Client).is_none());
        for (role, identity) in [(Role::Owner, entry.record.owner), (Role::Client, client)] {
            identity.inspect(|identity| self.find_process(id, role, *identity));
        }
    }

    /// Brings the daemon and a keeper that it has just greeted into agreement, whichever of them is new.
    pub(super) fn join_keeper(&mut self, mut holdings: Holdings) -> Result<()> {
        self.link
            .socket()
            .map(|socket| self.sensors.watch_keeper(socket))
            .transpose()
            .map_err(failed("watch the keeper"))?;
        let mut ids = self.ids();
        // Subagents first: one that ended by itself before its parent did was not stopped.
        ids.sort_by_cached_key(|id| std::cmp::Reverse(self.ancestors(*id).count()));
        for id in &ids {
            match holdings.remove(id) {
                Some((held, descriptors)) => self.take_back(*id, held, descriptors),
                None => self.seed(*id),
            }
            self.check_main(*id);
        }
        // What is left has ended, and its end is committed.
        for run in holdings.into_keys() {
            self.link.send(&Request::Release { run }, &[], &[]);
        }
        for id in ids {
            self.observe(id, Observation::Recovered);
            if self.entry(id).is_some_and(|entry| !entry.is_live()) {
                self.chores.ended.insert(id);
            }
        }
        Ok(())
    }

    /// The keeper holds the run: take duplicates of its descriptors, and hear what it would have told.
    fn take_back(&mut self, id: RunId, held: Held, mut descriptors: Descriptors) {
        let pidfd = descriptors.remove(&Descriptor::Pidfd);
        let Some(entry) = self.entry_mut(id) else {
            return;
        };
        entry.custody = Custody::Watching;
        entry.record.streams.progress = held.streams.progress;
        match held.phase {
            // The keeper still holds the command's own ends, and those must close with the command.
            Phase::Launching | Phase::Failed { .. } => entry.descriptors = descriptors::ours(descriptors),
            Phase::Started | Phase::Exited { .. } => {
                entry.descriptors = descriptors;
                match (held.pid, pidfd) {
                    (Some(pid), Some(pidfd)) => self.executed(id, pid, Some(pidfd)),
                    _ => {
                        entry.custody = Custody::Reported;
                        self.find_main(id);
                    }
                }
            }
        }
        self.follow_phase(id, held.phase);
    }

    /// The keeper does not hold the run: give it what the daemon has, or can open again.
    fn seed(&mut self, id: RunId) {
        let Some(entry) = self.runs.get_mut(&id) else {
            return;
        };
        let was_held = std::mem::replace(&mut entry.custody, Custody::None) != Custody::None;
        let (live, origin) = (entry.is_live(), entry.record.origin);
        if entry.record.life.is_unborn() {
            // `vigil exec` launches by itself, and is still to report.
            if origin != Origin::InPlace || entry.pidfd(Role::Client).is_none() {
                self.resume_launch(id);
            } else {
                self.finish_cgroup(id);
            }
            return;
        }
        if live {
            self.find_main(id);
        }
        if origin != Origin::Tracked && (live || was_held) {
            self.reopen_and_hand_over(id);
        }
    }

    pub(super) fn find_main(&mut self, id: RunId) {
        let Some(entry) = self.entry(id).filter(|entry| entry.pidfd(Role::Main).is_none()) else {
            return;
        };
        match entry.record.main {
            Some(main) => self.find_process(id, Role::Main, main),
            None => self.process_ended(id, Role::Main),
        }
    }

    pub(super) fn reopen_and_hand_over(&mut self, id: RunId) {
        let Some(entry) = self.runs.get_mut(&id) else {
            return;
        };
        if entry.descriptors.is_empty() && entry.record.origin == Origin::Detached {
            entry.descriptors = descriptors::reopen(&self.home, id);
        }
        // When it last wrote was lost with the old keeper, and an idle time-out must not rest on a guess.
        entry.record.streams.progress.last_output = Some(clock::mono());
        self.hand_over(id);
    }
}
