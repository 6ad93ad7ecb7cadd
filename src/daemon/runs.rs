//! The table of open runs: their tree, and what the daemon keeps beside each. History stays in the database.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::budget::Lease;
use super::exit_files::ExitFiles;
use super::follow::Followers;
use super::removal::Removals;
use crate::api::Error;
use crate::backoff::Backoff;
use crate::lifecycle::{Mono, RunId};
use crate::linux::cgroup::group::Group;
use crate::rules::tree::Tree;
use crate::rules::turn::Mark;
use crate::rules::{Origin, Record};

/// The pauses before something that failed for a run is tried again.
const RETRY: Backoff = Backoff::between(Duration::from_millis(10), Duration::from_secs(5));
/// A failure that comes this long after the last starts those pauses anew.
const CALM: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Runs {
    pub tree: Tree,
    pub removals: Removals,
    pub followers: Followers,
    resources: HashMap<RunId, Resources>,
    last_number: u64,
}

/// What a run has that is not in its record.
pub struct Resources {
    /// Whether its cgroup, and its FIFOs, are still to be removed.
    pub has_cgroup: bool,
    pub has_fifos: bool,
    /// Whether the last request about its freezer was to freeze.
    pub freezing: bool,
    /// Its share of the descriptors.
    pub lease: Option<Lease>,
    pub exit_files: Option<ExitFiles>,
    /// Why its replacement could not be launched at the last try.
    pub refusal: Option<Error>,
    /// Its latest turn, and exactly where that began among the births of processes.
    pub turn: Option<(String, Mark)>,
    retry: Backoff,
    failed_at: Mono,
    changed: Arc<Notify>,
}

impl Resources {
    /// Counts a failure, and gives the pause before the next try.
    pub fn failed(&mut self, now: Mono) -> Duration {
        if now.since(std::mem::replace(&mut self.failed_at, now)) >= CALM {
            self.retry.reset();
        }
        self.retry.failed()
    }
}

impl Runs {
    pub fn after(last_number: u64) -> Self {
        Self { last_number, ..Self::default() }
    }

    pub fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub fn enter(&mut self, record: Record, lease: Lease) {
        let (has_cgroup, has_fifos) = (record.cgroup.is_some(), record.origin == Origin::Detached);
        let (lease, changed) = (Some(lease), Arc::default());
        self.resources.insert(
            record.id,
            Resources {
                has_cgroup,
                has_fifos,
                freezing: false,
                lease,
                exit_files: None,
                refusal: None,
                turn: None,
                retry: RETRY,
                failed_at: Mono(0),
                changed,
            },
        );
        if record.remove {
            self.removals.add(record.id);
        }
        self.tree.enter(record);
    }

    /// Drops an ended run, and gives its parent.
    pub fn forget(&mut self, id: RunId) -> Option<RunId> {
        self.notify(id);
        self.resources.remove(&id);
        self.tree.forget(id)
    }

    pub fn resources(&self, id: RunId) -> Option<&Resources> {
        self.resources.get(&id)
    }

    pub fn resources_mut(&mut self, id: RunId) -> Option<&mut Resources> {
        self.resources.get_mut(&id)
    }

    pub fn exit_files(&self, id: RunId) -> Option<&ExitFiles> {
        self.resources(id)?.exit_files.as_ref()
    }

    /// The runs that have ended, and have no background subagent that still lives.
    pub fn ended(&self) -> impl Iterator<Item = RunId> {
        let is_over = |id: &RunId| self.tree.get(*id).is_some_and(|record| !record.is_live() && !record.draining);
        self.resources.keys().copied().filter(is_over)
    }

    pub fn close_exit_files(&mut self) {
        self.resources.values_mut().for_each(|resources| resources.exit_files = None);
    }

    /// The run's cgroup, until that is removed.
    pub fn group(&self, id: RunId) -> Option<Group> {
        let dir = self.tree.get(id)?.cgroup.as_ref().filter(|_| self.resources[&id].has_cgroup)?;
        Some(Group::at(&dir.0))
    }

    /// What wakes those who wait on a run. None once nothing about it can change.
    pub fn changes_of(&self, id: RunId) -> Option<Arc<Notify>> {
        self.resources(id).map(|resources| resources.changed.clone())
    }

    pub fn notify(&self, id: RunId) {
        self.resources(id).inspect(|resources| resources.changed.notify_waiters());
    }

    pub fn notify_all(&self) {
        self.resources.values().for_each(|resources| resources.changed.notify_waiters());
    }
}
