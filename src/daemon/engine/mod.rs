//! The open runs, and the loop that keeps them equal to the kernel's truth: observe, commit, act.

mod adopt;
mod control;
mod descriptors;
mod effects;
mod entry;
mod in_place;
mod items;
mod kernel;
mod launch;
mod ledger;
mod link;
mod observe;
mod prune;
mod recover;
mod relaunch;
mod sensors;
mod spawn;
mod tidy;
mod track;
mod view;

use std::collections::{BTreeSet, HashMap};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::Notify;

pub use entry::Entry;
pub use launch::{Admission, Application};

use super::feed::Feed;
use super::metrics::Metrics;
use crate::api::{Error, Result};
use crate::config::Config;
use crate::home::Home;
use crate::lifecycle::{Effect, Observation, RunId, Time};
use crate::linux::cgroup::controllers::Controllers;
use crate::linux::clock;
use crate::protocol::keeper::Request;
use crate::store::Store;
use ledger::Journal;
use link::Link;
use sensors::{Sensors, Timer, Wake};

/// All of the daemon's state. It lives on one thread, and none of its methods waits for a process.
pub struct Engine {
    pub home: Home,
    pub config: Config,
    pub store: Store,
    pub feed: Feed,
    pub metrics: Metrics,
    /// Set by `daemon stop --all`: nothing more is launched.
    pub closing: bool,
    started_at: Time,
    boot: String,
    root: PathBuf,
    controllers: Controllers,
    /// Why the configured total cannot be enforced. Launches are refused, and what lives is still looked after.
    total_error: Option<Error>,
    /// The runs that are live, or that still hold something. History stays in the database.
    runs: HashMap<RunId, Box<Entry>>,
    sensors: Sensors,
    link: Link,
    journal: Journal,
    /// What is to be done once the journal is committed.
    effects: Vec<(RunId, Effect)>,
    /// Runs whose main process is dead while their state does not show it yet.
    settling: BTreeSet<RunId>,
    /// Ended runs whose replacement is due and not yet launched.
    due: BTreeSet<RunId>,
    chores: tidy::Chores,
}

impl Engine {
    /// Takes in all that the kernel, the keeper and the clock have to say, and says whether more may be left.
    pub fn catch_up(&mut self) -> bool {
        // A round can add a pidfd that is ready already. The bound keeps a storm from starving requests.
        (0..16).all(|_| self.take_in())
    }

    /// Commits all that is ready now as one transaction, and says whether there was anything.
    pub fn take_in(&mut self) -> bool {
        let wakes = self.sensors.ready();
        if wakes.is_empty() {
            return false;
        }
        let (woken, ends) = (Instant::now(), self.metrics.ends());
        wakes.into_iter().for_each(|wake| self.wake(wake));
        if self.settle_quietly() {
            self.metrics.exit_handling.observe(woken.elapsed(), self.metrics.ends() - ends);
        }
        true
    }

    fn wake(&mut self, wake: Wake) {
        match wake {
            Wake::Ended(id, role) => self.process_ended(id, role),
            Wake::Cgroup(id) => self.read_cgroup(id),
            Wake::Overflow => self.ids().into_iter().for_each(|id| self.read_cgroup(id)),
            Wake::Keeper => self.hear_keeper(),
            Wake::Timer(Timer::Run(id)) => {
                // An exit that beat the deadline is the run's own.
                self.check_main(id);
                self.observe(id, Observation::Tick);
            }
            Wake::Timer(Timer::Item(id)) => self.journal.expire(id),
            Wake::Timer(Timer::Commit) => self.journal.retry = true,
            Wake::Timer(Timer::Keeper) => self.revive_keeper(),
            Wake::Timer(Timer::Retention) => self.chores.retention = true,
        }
    }

    /// Commits what has been observed and carries out its effects, until neither leads to more.
    /// When the commit fails the effects are carried out all the same, so that a stop works on a full disk.
    pub fn settle(&mut self) -> Result<()> {
        self.journal.retry = true;
        self.settle_quietly();
        self.journal.error.clone().map_or(Ok(()), Err)
    }

    /// As [`Self::settle`], but after a failure it leaves the next try to the timer. Says whether all is committed.
    fn settle_quietly(&mut self) -> bool {
        loop {
            self.commit();
            let effects = std::mem::take(&mut self.effects);
            let acted = !effects.is_empty();
            effects.into_iter().for_each(|(id, effect)| self.carry_out(id, effect));
            if !(acted | self.replace_due() | self.journal.wants_commit()) {
                break;
            }
        }
        self.mind_link();
        self.sensors.arm();
        self.journal.error.is_none()
    }

    /// The daemon's last act: it commits what it can, and tells the keeper not to revive it, or to exit too.
    pub fn depart(&mut self) {
        let _ = self.settle();
        let emptied = self.closing && !self.runs.values().any(|entry| entry.is_live() && entry.record.cgroup.is_some());
        self.tell_last(if emptied { &Request::Exit } else { &Request::Goodbye });
    }

    /// The runs that have ended and still hold something.
    pub fn ended_runs(&self) -> Vec<RunId> {
        self.runs.values().filter(|entry| !entry.is_live()).map(|entry| entry.record.id).collect()
    }

    fn ids(&self) -> Vec<RunId> {
        self.runs.keys().copied().collect()
    }

    pub fn entry(&self, id: RunId) -> Option<&Entry> {
        self.runs.get(&id).map(Box::as_ref)
    }

    pub fn entry_mut(&mut self, id: RunId) -> Option<&mut Entry> {
        self.runs.get_mut(&id).map(Box::as_mut)
    }

    /// What wakes those who wait on a run. None once nothing about it can change.
    pub fn changes_of(&self, id: RunId) -> Option<Arc<Notify>> {
        self.entry(id).map(|entry| entry.changed.clone())
    }

    pub fn settling(&self) -> &BTreeSet<RunId> {
        &self.settling
    }

    fn set_timer(&mut self, timer: Timer, after: std::time::Duration) {
        self.sensors.set(timer, Some(clock::mono() + after));
    }
}

impl AsFd for Engine {
    /// Readable when [`Self::catch_up`] has work.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.sensors.as_fd()
    }
}
