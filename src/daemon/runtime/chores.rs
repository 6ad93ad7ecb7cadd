//! Work that can wait until clients have been told: letting ended runs go, checkpoints, the daemon's log.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::time::{Duration, Instant};

use super::{Runtime, SLICE};
use crate::api::{Code, Result};
use crate::backoff::Backoff;
use crate::crash::crash_point;
use crate::daemon::act::unless_gone;
use crate::daemon::budget::Lease;
use crate::daemon::commit::Change;
use crate::daemon::exit_files::ExitFiles;
use crate::daemon::watch::Timer;
use crate::daemon::{failed, stdio};
use crate::disk::Disk;
use crate::lifecycle::RunId;
use crate::linux::cgroup::controllers;
use crate::linux::cgroup::group::{self, Events, Group};
use crate::logs;
use crate::protocol::keeper::Progress;
use crate::rules::owners::Role;

/// The write-ahead log is moved into the database at the first quiet moment after it has this many bytes, and at
/// twice that at once. A longer one would make the move a long pause.
const CHECKPOINT_BYTES: u64 = 2 << 20;
/// Deleting or closing much fills it with scattered pages, which take longer to move, so it is then moved at this size.
const BULK_CHECKPOINT_BYTES: u64 = 512 << 10;
/// On a disk that is nearly full it is moved sooner, so the free space is looked at each time it has grown by this.
const DISK_LOOK_BYTES: u64 = 256 << 10;
/// The most that deleted rows wait to be erased from the write-ahead log, when no request waits for that.
const ERASE_DELAY: Duration = Duration::from_secs(1);

/// A chore that is about no one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Upkeep {
    /// Write the next items of a large cascade.
    Backlog,
    /// Remove the cgroups and FIFOs that belong to no open run, and what was logged for a run after its deletion.
    Leftovers,
    /// Remove the notes of stops that have been recorded since.
    StopNotes,
    /// Make the journal, or erase from it what the database has.
    Journal,
    /// Empty the write-ahead log and the journal, which still hold what was deleted.
    Erase,
}

pub struct Chores {
    /// Runs whose cgroups have not been watched or read since an upgrade.
    pub unread_cgroups: BTreeSet<RunId>,
    /// Ended runs that may have something to release.
    ended: BTreeSet<RunId>,
    /// What is committed and not in the daemon's log yet.
    unlogged: Vec<Change>,
    upkeep: BTreeSet<Upkeep>,
    /// What waits for the timer, mostly because it failed.
    postponed: BTreeSet<Upkeep>,
    retry: Backoff,
    /// How much of the write-ahead log had been written at the last look at the disk.
    looked_at: u64,
    /// Runs that were deleted while the keeper could still write to their logs, with their streams' descriptors.
    deleted: HashMap<RunId, Option<Lease>>,
}

impl Default for Chores {
    fn default() -> Self {
        let (unread_cgroups, ended, unlogged, upkeep, postponed, deleted) = Default::default();
        let retry = Backoff::between(Duration::from_millis(20), Duration::from_secs(2));
        Self { unread_cgroups, ended, unlogged, upkeep, postponed, retry, looked_at: 0, deleted }
    }
}

impl Chores {
    pub fn add(&mut self, upkeep: Upkeep) {
        self.upkeep.insert(upkeep);
    }

    pub fn resume(&mut self) {
        self.upkeep.append(&mut self.postponed);
    }

    pub fn log_later(&mut self, changes: Vec<Change>) {
        self.unlogged.extend(changes.into_iter().filter(|change| matches!(change, Change::Announce(..))));
    }
}

impl Runtime {
    pub fn has_chores(&self) -> bool {
        let Chores { ended, unlogged, upkeep, looked_at, .. } = &self.chores;
        let log_has_grown = self.commits.store.bytes_to_checkpoint().abs_diff(*looked_at) >= DISK_LOOK_BYTES;
        !ended.is_empty() || !unlogged.is_empty() || !upkeep.is_empty() || log_has_grown || self.commits.can_catch_up()
    }

    pub(super) fn has_urgent_chores(&self) -> bool {
        !self.chores.unread_cgroups.is_empty()
            || self.can_write_backlog()
            || self.commits.store.bytes_to_checkpoint() >= 2 * CHECKPOINT_BYTES
    }

    fn can_write_backlog(&self) -> bool {
        !self.commits.backlog().is_empty() && !self.chores.postponed.contains(&Upkeep::Backlog)
    }

    /// Does a short piece of the chores.
    pub(super) fn do_a_chore(&mut self) {
        let until = Instant::now() + SLICE;
        if !self.chores.unread_cgroups.is_empty() {
            // Very few at a time: the clients that waited through the upgrade need several turns each.
            let ids: Vec<_> = std::iter::from_fn(|| self.chores.unread_cgroups.pop_first()).take(8).collect();
            self.review(&ids);
        } else if self.checkpoint_if_due() {
        } else if self.commits.can_catch_up() {
            let _ = self.commit();
        } else if self.can_write_backlog() {
            self.keep_up(Upkeep::Backlog);
        } else if !self.chores.unlogged.is_empty() {
            self.log_some();
        } else if !self.chores.ended.is_empty() {
            // A few at a time: an exit that comes meanwhile waits for them.
            for _ in (0..8).take_while(|_| Instant::now() < until) {
                self.chores.ended.pop_first().inspect(|id| self.release(*id));
            }
        } else if let Some(upkeep) = self.chores.upkeep.pop_first() {
            self.keep_up(upkeep);
        }
    }

    fn log_some(&mut self) {
        let mut launched = false;
        let count = self.chores.unlogged.len().min(64);
        for change in self.chores.unlogged.drain(..count).collect::<Vec<_>>() {
            if let Change::Announce(name, run) = change {
                launched |= name == "running";
                if matches!(name, "running" | "adopted") {
                    self.open_exit_files(run.id);
                }
                let (pid, cause) = (run.main.map(|main| main.pid), run.life.cause().map(<&str>::from));
                tracing::info!(run = %run.id, name = run.name, pid, cause, "run.{name}");
            }
        }
        if launched {
            controllers::flush_cpu_times(&self.cgroups.agents);
        }
    }

    fn open_exit_files(&mut self, id: RunId) {
        let opened = || {
            let (main, group) = self.runs.tree.live(id)?.main.zip(self.runs.group(id))?;
            ExitFiles::open(&self.descriptors, main.pid, self.watch.pidfd(id, Role::Main)?, &group).ok()?
        };
        if let Some((files, resources)) = opened().zip(self.runs.resources_mut(id)) {
            resources.exit_files = Some(files);
        }
    }

    /// Says whether it took one.
    fn checkpoint_if_due(&mut self) -> bool {
        let bytes = self.commits.store.bytes_to_checkpoint();
        if bytes.abs_diff(self.chores.looked_at) < DISK_LOOK_BYTES && bytes < CHECKPOINT_BYTES {
            return false;
        }
        // A checkpoint needs as much room again as the log has.
        let due = bytes >= CHECKPOINT_BYTES || Disk::of(self.home.dir()).is_ok_and(|disk| disk.free < 2 * bytes);
        if due && let Err(error) = self.commits.store.checkpoint(false) {
            tracing::warn!(%error, "cannot take a checkpoint");
        }
        self.chores.looked_at = self.commits.store.bytes_to_checkpoint();
        due
    }

    /// Takes a checkpoint in place of a step of bulk work if one is due, and says whether it did.
    pub fn checkpoint_between_steps(&self) -> bool {
        self.commits.store.bytes_to_checkpoint() >= BULK_CHECKPOINT_BYTES
            && self.commits.store.checkpoint(false).is_ok()
    }

    /// Does `upkeep` now, or after a pause if that fails.
    pub fn keep_up(&mut self, upkeep: Upkeep) {
        let result = match upkeep {
            Upkeep::Backlog => self.write_backlog().map_err(io::Error::other),
            Upkeep::Leftovers => self.cgroups_found().and_then(|found| self.remove_leftovers(&found)),
            // The commit that ends the failure asks for these again.
            Upkeep::StopNotes | Upkeep::Journal if self.commits.error().is_some() => Ok(()),
            Upkeep::StopNotes => self.cgroups.remove_stop_notes(),
            // vigil works without a journal, and the next transaction asks for this again.
            Upkeep::Journal => self.commits.journal.tidy().or(Ok(())),
            Upkeep::Erase => {
                self.commits.store.checkpoint(true).map_err(io::Error::other).and(self.commits.journal.erase())
            }
        };
        match result {
            Ok(()) => {
                self.chores.postponed.remove(&upkeep);
                if self.chores.postponed.is_empty() {
                    self.chores.retry.reset();
                    self.watch.set(Timer::Chores, None);
                }
            }
            Err(error) => {
                tracing::warn!(?upkeep, %error, "a chore failed, and will be tried again");
                self.chores.postponed.insert(upkeep);
                self.watch.set_once(Timer::Chores, || self.chores.retry.failed());
            }
        }
    }

    /// Writes the next items of a large cascade, unless that would leave the disk no room to delete anything.
    pub fn write_backlog(&mut self) -> Result<()> {
        if self.checkpoint_between_steps() {
            return Ok(());
        }
        let (store, step) = (&self.commits.store, self.commits.backlog().bytes().0 as u64);
        let has_room = || -> Result<bool> {
            // The step goes to the write-ahead log, and from there into the database's free pages or onto its end.
            let growth = (step + store.bytes_to_checkpoint()).saturating_sub(store.free_bytes()?);
            Ok(Disk::of(self.home.dir()).map_err(failed("measure the home's disk"))?.free
                >= step + growth + DISK_LOOK_BYTES)
        };
        if !(has_room()? || store.checkpoint(true).is_ok() && has_room()?) {
            return Err(Code::StorageFull
                .error("the disk is too full to write out the items that have closed; free some space"));
        }
        self.commits.write_backlog()
    }

    /// One erasure then serves all that is deleted meanwhile.
    pub fn erase_soon(&mut self) {
        self.chores.postponed.insert(Upkeep::Erase);
        self.watch.set_once(Timer::Chores, || ERASE_DELAY);
    }

    pub(super) fn remove_leftovers(&mut self, found: &[(RunId, Group)]) -> io::Result<()> {
        while let Some(&id) = self.chores.deleted.keys().find(|id| !self.is_held(**id)) {
            unless_gone(std::fs::remove_dir_all(self.home.logs(id)))?;
            self.chores.deleted.remove(&id);
        }
        let is_left = |id: &RunId| self.runs.tree.get(*id).is_none();
        for (_, group) in found.iter().rev().filter(|(id, _)| is_left(id)) {
            if !Events::read(group.dir())?.populated {
                group.remove()?;
            }
        }
        stdio::runs_with_fifos(&self.home)?
            .into_iter()
            .filter(is_left)
            .try_for_each(|id| stdio::remove_fifos(&self.home, id))
    }

    pub(super) fn release_soon(&mut self, id: RunId) {
        if self.runs.tree.get(id).is_some_and(|record| !record.is_live()) {
            self.chores.ended.insert(id);
        }
    }

    /// Does at once what [`Self::release_soon`] put off.
    pub(super) fn release_now(&mut self) {
        std::mem::take(&mut self.chores.ended).into_iter().for_each(|id| self.release(id));
    }

    /// Lets go of whatever an ended run no longer needs. Until its end is committed, its zombie is the only record of it.
    pub fn release(&mut self, id: RunId) {
        let ended = self.runs.tree.node(id).filter(|node| !node.record.is_live());
        let Some(node) = ended.filter(|_| !self.commits.unrecorded().contains(&id)) else {
            return;
        };
        let (record, has_children) = (node.record.clone(), !node.children.is_empty());
        crash_point!("daemon.exit.committed");
        if self.link.release(id) {
            self.link.flush(&mut self.watch);
            crash_point!("daemon.exit.released");
        }
        self.actions.forget(id);
        self.watch.forget_files(id);
        // The owner's death still cancels a pending restart.
        let owner = record.life.replacement().is_none().then_some(Role::Owner);
        [Role::Main, Role::Client].into_iter().chain(owner).for_each(|role| self.watch.forget_process(id, role));
        let (group, is_held) = (self.runs.group(id).filter(|_| !record.draining), self.is_held(id));
        let Some(resources) = self.runs.resources_mut(id) else {
            return;
        };
        resources.exit_files = None;
        let mut removed = Ok(());
        if let Some(group) = group {
            removed = self.cgroups.remove(&group, record.parent.is_some()).map(|()| resources.has_cgroup = false);
        }
        if !is_held {
            resources.lease = self.watch.pidfd(id, Role::Owner).map(|_| self.descriptors.count(1));
        }
        if resources.has_fifos && self.link.holdings.is_settled(id) {
            removed = removed.and(stdio::remove_fifos(&self.home, id).map(|()| resources.has_fifos = false));
        }
        if self.or_retry(id, "remove its cgroup or its FIFOs", removed).is_some()
            && !record.is_open()
            && !is_held
            && !has_children
            // Until the database has its end, only the tree can answer for it.
            && self.commits.journal.record(id).is_none()
        {
            self.forget(id);
        }
    }

    fn forget(&mut self, id: RunId) {
        [Timer::Run(id), Timer::Retry(id)].into_iter().for_each(|timer| self.watch.set(timer, None));
        self.runs.forget(id).inspect(|parent| self.release_soon(*parent));
    }

    /// Drops a run whose record was deleted, whatever it still holds.
    pub fn forget_deleted(&mut self, id: RunId) {
        self.release(id);
        if self.runs.resources(id).is_some_and(|resources| resources.has_cgroup || resources.has_fifos) {
            self.chores.add(Upkeep::Leftovers);
        }
        if self.is_held(id) {
            self.chores.deleted.insert(id, self.runs.resources_mut(id).and_then(|resources| resources.lease.take()));
        }
        self.forget(id);
    }

    /// The keeper has let go of the run, and its log is complete.
    pub(super) fn log_closed(&mut self, id: RunId, progress: Progress) {
        self.link.holdings.forget(id);
        let dir = self.home.logs(id);
        if self.chores.deleted.contains_key(&id) {
            self.chores.add(Upkeep::Leftovers);
        }
        let Some(record) = self.runs.tree.get(id) else {
            return;
        };
        // The log's files tell the rest, so most runs need no further commit.
        let wrote = progress.stdout_bytes + progress.stderr_bytes > 0;
        let lost_its_end = || logs::dropped_bytes(&dir, &progress) != logs::dropped_bytes(&dir, &Progress::default());
        if record.streams.lossless || progress.input_bytes > 0 || wrote && lost_its_end() {
            self.commits.save(id);
        }
        self.runs.tree.edit(id, |record| record.streams.progress = progress);
        self.runs.notify(id);
        self.release_soon(id);
    }

    /// After `daemon stop --all`.
    pub fn remove_agents_cgroup(&mut self) {
        while self.has_chores() || self.has_work() {
            self.work();
        }
        if let Err(error) = group::remove_tree(&self.cgroups.agents) {
            tracing::warn!(%error, "cannot remove the agents' cgroup");
        }
    }
}
