//! An open run: its record, and the handles that the daemon holds on it.

use std::collections::BTreeSet;
use std::sync::Arc;

use inotify::WatchDescriptor;
use tokio::sync::Notify;

use crate::api::{Item, ItemKind};
use crate::lifecycle::RunId;
use crate::linux::cgroup::group::Group;
use crate::linux::pidfd::Pidfd;
use crate::protocol::keeper::Descriptors;
use crate::store::Record;

pub struct Entry {
    pub record: Record,
    /// Duplicates of the keeper's ends of its streams, from which a new keeper is seeded.
    pub descriptors: Descriptors,
    /// Whether the last request about its freezer was to freeze.
    pub freezing: bool,
    pub(super) pidfds: [Option<Pidfd>; 3],
    pub(super) watches: Vec<WatchDescriptor>,
    pub(super) custody: Custody,
    pub(super) termed: Termed,
    /// Whether its cgroup is still to be removed.
    pub(super) has_cgroup: bool,
    /// Its open subagents.
    pub(super) children: BTreeSet<RunId>,
    pub(super) below: Below,
    pub(super) items: Tally,
    pub(super) changed: Arc<Notify>,
}

/// Which of a run's processes a pidfd is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Main,
    Owner,
    Client,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Main, Self::Owner, Self::Client];
}

/// Whether the keeper holds the run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Custody {
    None,
    /// It does, and is yet to report the main process's end.
    Watching,
    /// It does, and has nothing more to report.
    Reported,
    /// It has been told to let go.
    Released,
}

/// Who has had TERM. Many agents take a second one as an order to quit at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Termed {
    Nobody,
    Main,
    All,
}

/// The live runs below one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Below {
    /// At any depth.
    pub live: i32,
    /// Its own subagents that it must outlast.
    pub foreground: i32,
    /// Background ones, at any depth.
    pub background: i32,
    /// Whether it ever had one, so that its own usage can differ from its tree's.
    pub ever: bool,
}

/// A run's open items.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub open: i32,
    /// Those that halt its idle clock.
    pub waiting: i32,
}

impl Tally {
    /// One item, counted as it opens (1) or closes (-1).
    pub fn of(item: &Item, sign: i32) -> Self {
        Self { open: sign, waiting: if item.background || item.kind == ItemKind::Approval { sign } else { 0 } }
    }

    pub fn add(&mut self, other: Self) {
        self.open += other.open;
        self.waiting += other.waiting;
    }
}

impl Entry {
    pub(super) fn new(record: Record) -> Self {
        Self {
            has_cgroup: record.cgroup.is_some(),
            record,
            descriptors: Descriptors::new(),
            freezing: false,
            pidfds: [None, None, None],
            watches: Vec::new(),
            custody: Custody::None,
            termed: Termed::Nobody,
            children: BTreeSet::new(),
            below: Below::default(),
            items: Tally::default(),
            changed: Arc::default(),
        }
    }

    pub fn is_live(&self) -> bool {
        self.record.life.state().is_live()
    }

    /// Whether the keeper may still add to its log.
    pub fn is_held(&self) -> bool {
        self.custody != Custody::None
    }

    pub(super) fn pidfd(&self, role: Role) -> Option<&Pidfd> {
        self.pidfds[role as usize].as_ref()
    }

    pub(super) fn group(&self) -> Option<Group> {
        self.record.cgroup.as_ref().filter(|_| self.has_cgroup).map(|dir| Group::at(&dir.0))
    }
}
