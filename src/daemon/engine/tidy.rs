//! Work that can wait until clients have been told: reaping, removing cgroups, checkpoints, the daemon's log.

use std::collections::BTreeSet;

use super::effects::report;
use super::entry::{Custody, Role};
use super::sensors::Timer;
use super::{Engine, descriptors};
use crate::api::Run;
use crate::crash::crash_point;
use crate::lifecycle::RunId;
use crate::linux::cgroup::controllers;
use crate::linux::cgroup::group::{self, AGENTS};
use crate::protocol::keeper::{Progress, Request};
use crate::store::Origin;

/// How many runs are released before exits and requests get their turn again.
const BATCH: usize = 8;
/// About a thousand pages of write-ahead log.
const ROWS_PER_CHECKPOINT: u64 = 600;

#[derive(Default)]
pub struct Chores {
    /// Ended runs that may have something to release.
    pub ended: BTreeSet<RunId>,
    /// Committed events that are not in the daemon's log yet.
    pub news: Vec<(String, Box<Run>)>,
    /// Whether history may have passed its limits.
    pub retention: bool,
    /// Whether the timer of the age limit is set.
    pub aging: bool,
    /// Whether an earlier daemon may have left FIFOs behind.
    pub fifos: bool,
    /// The rows that had been written at the last checkpoint, and at the last look at the retention.
    checkpointed: u64,
    pub retained: u64,
}

impl Engine {
    pub fn has_chores(&self) -> bool {
        let chores = &self.chores;
        !chores.ended.is_empty()
            || !chores.news.is_empty()
            || chores.retention
            || chores.fifos
            || self.wants_checkpoint()
            || self.wants_retention()
    }

    fn wants_checkpoint(&self) -> bool {
        self.store.rows_written() - self.chores.checkpointed >= ROWS_PER_CHECKPOINT
    }

    /// Does a short piece of the chores.
    pub fn tidy(&mut self) {
        if self.chores.news.iter().any(|(kind, _)| kind == "run.running") {
            controllers::flush_cpu_times(&self.root.join(AGENTS));
        }
        for (kind, run) in std::mem::take(&mut self.chores.news) {
            tracing::info!(run = %run.id, name = run.name, pid = run.pid, cause = run.cause.map(<&str>::from), "{kind}");
        }
        if self.wants_checkpoint() {
            self.chores.checkpointed = self.store.rows_written();
            if let Err(error) = self.store.checkpoint(false) {
                tracing::warn!(%error, "cannot take a checkpoint");
            }
        } else if !self.chores.ended.is_empty() {
            for _ in 0..BATCH {
                self.chores.ended.pop_first().inspect(|id| self.release(*id));
            }
        } else if std::mem::take(&mut self.chores.fifos) {
            let left = descriptors::runs_with_fifos(&self.home).into_iter().filter(|id| !self.runs.contains_key(id));
            left.for_each(|id| descriptors::remove_fifos(&self.home, id));
        } else if self.chores.retention || self.wants_retention() {
            self.enforce_retention();
        }
        self.settle_quietly();
    }

    /// Releases a run's tree now, for a client that will look as soon as it is answered.
    pub fn release_tree(&mut self, id: RunId) {
        self.children(id).into_iter().for_each(|child| self.release_tree(child));
        self.release(id);
        self.mind_link();
    }

    /// Lets go of whatever an ended run no longer needs. Until its end is committed, its zombie is the only record of it.
    fn release(&mut self, id: RunId) {
        let Some(entry) = self.runs.get_mut(&id).filter(|entry| !entry.is_live() && !self.journal.holds(id)) else {
            return;
        };
        crash_point!("daemon.exit.committed");
        if matches!(entry.custody, Custody::Watching | Custody::Reported) {
            entry.custody = Custody::Released;
            self.link.send(&Request::Release { run: id }, &[], &[]);
            crash_point!("daemon.exit.released");
        }
        entry.watches.drain(..).for_each(|watch| self.sensors.forget_file(watch));
        // The owner's death still cancels a pending restart.
        let unneeded =
            Role::ALL.into_iter().filter(|role| *role != Role::Owner || entry.record.life.replacement().is_none());
        unneeded
            .filter_map(|role| entry.pidfds[role as usize].take())
            .for_each(|pidfd| self.sensors.forget_process(pidfd));
        if let Some(group) = entry.group().filter(|_| !entry.record.draining) {
            let removed = match entry.record.parent {
                Some(_) => self.controllers.remove_subagent(&group),
                None => group.remove(),
            };
            report(id, "remove its cgroup", removed);
            entry.has_cgroup = false;
            if entry.record.origin == Origin::Detached {
                descriptors::remove_fifos(&self.home, id);
            }
        }
        if !entry.record.is_open() && !entry.is_held() && entry.children.is_empty() {
            self.forget(id);
        }
    }

    pub(super) fn forget(&mut self, id: RunId) {
        let Some(entry) = self.runs.remove(&id) else {
            return;
        };
        entry.changed.notify_waiters();
        self.sensors.set(Timer::Run(id), None);
        if let Some(parent) = entry.record.parent.and_then(|parent| self.runs.get_mut(&parent)) {
            parent.children.remove(&id);
            if !parent.is_live() {
                self.chores.ended.insert(parent.record.id);
            }
        }
    }

    /// The keeper has let go of the run, and its log is complete.
    pub(super) fn closed(&mut self, id: RunId, progress: Progress) {
        let Some(entry) = self.runs.get_mut(&id) else {
            return;
        };
        entry.custody = Custody::None;
        entry.descriptors.clear();
        let streams = &mut entry.record.streams;
        streams.progress = progress;
        // The log's files tell the rest, so most runs need no further commit.
        let dropped = |progress| crate::logs::dropped_bytes(&self.home.logs(id), progress);
        let wrote = progress.stdout_bytes + progress.stderr_bytes > 0;
        if streams.lossless || progress.input_bytes > 0 || wrote && dropped(&progress) != dropped(&Progress::default())
        {
            self.journal.touch(id);
        }
        entry.changed.notify_waiters();
        self.chores.ended.insert(id);
    }

    /// After `daemon stop --all`.
    pub fn remove_agents_cgroup(&mut self) {
        while self.has_chores() {
            self.tidy();
        }
        if let Err(error) = group::remove_tree(&self.root.join(AGENTS)) {
            tracing::warn!(%error, "cannot remove the agents' cgroup");
        }
    }
}
