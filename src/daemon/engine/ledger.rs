//! Committing: a state, its cascade and its events are one transaction, and nobody hears of them before it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use super::Engine;
use super::entry::{Entry, Tally};
use super::sensors::Timer;
use crate::api::{Error, Event, Item, ItemState, Result, Run};
use crate::crash::crash_point;
use crate::lifecycle::{RunId, Time};
use crate::linux::clock;
use crate::store::{Record, Store, StoredEvent};

pub const RETRY: Duration = Duration::from_millis(250);

/// What has happened and is not committed yet. It outlasts a failed commit, so records catch up when room returns.
#[derive(Default)]
pub struct Journal {
    changes: Vec<Change>,
    dirty: BTreeSet<RunId>,
    /// Why the last commit failed.
    pub error: Option<Error>,
    /// Whether to try again in spite of that.
    pub retry: bool,
}

enum Change {
    DaemonStarted,
    /// A run that was found with no record.
    Insert(RunId),
    Run {
        kind: String,
        run: Box<Run>,
        ended: bool,
    },
    Expire(String),
}

impl Journal {
    pub fn starting() -> Self {
        Self { changes: vec![Change::DaemonStarted], ..Self::default() }
    }

    pub fn touch(&mut self, id: RunId) {
        self.dirty.insert(id);
    }

    pub fn insert(&mut self, id: RunId) {
        self.touch(id);
        self.changes.push(Change::Insert(id));
    }

    pub fn announce(&mut self, record: &Record, what: &str, ended: bool) {
        self.touch(record.id);
        self.changes.push(Change::Run { kind: format!("run.{what}"), run: Box::new(record.view()), ended });
    }

    pub fn expire(&mut self, item: String) {
        self.changes.push(Change::Expire(item));
    }

    pub fn holds(&self, id: RunId) -> bool {
        self.dirty.contains(&id)
    }

    pub fn holds_end_of(&self, id: RunId) -> bool {
        self.holds(id)
            && self.changes.iter().any(|change| matches!(change, Change::Run { run, ended: true, .. } if run.id == id))
    }

    pub fn wants_commit(&self) -> bool {
        (!self.changes.is_empty() || !self.dirty.is_empty()) && (self.error.is_none() || self.retry)
    }
}

/// One transaction, and the events in it.
pub struct Ledger<'a> {
    pub store: &'a Store,
    pub now: Time,
    runs: &'a HashMap<RunId, Box<Entry>>,
    epoch: &'a str,
    seq: u64,
    events: Vec<StoredEvent>,
    tallies: BTreeMap<RunId, Tally>,
    closed_timers: Vec<Timer>,
}

impl Ledger<'_> {
    pub fn event(&mut self, kind: String, run: Option<Run>, item: Option<Item>) -> Result<()> {
        self.seq += 1;
        let event = Event { seq: self.seq, epoch: self.epoch.to_owned(), time: self.now, kind, run, item };
        self.events.push(self.store.insert_event(&event)?);
        Ok(())
    }

    /// Announces an item's state. `sign` is 1 if it opened, -1 if it closed, and otherwise 0.
    pub fn item_event(&mut self, item: &Item, sign: i32) -> Result<()> {
        self.tallies.entry(item.run).or_default().add(Tally::of(item, sign));
        let run = self.runs.get(&item.run).map(|entry| entry.record.brief_view());
        self.event(format!("item.{}", item.state), run, Some(item.clone()))
    }

    /// Closes an item, and first what is open in it, background items aside.
    pub fn close_item(&mut self, item: Item, state: ItemState) -> Result<Item> {
        for inner in self.store.open_items_in(&item.id)?.into_iter().filter(|inner| !inner.background) {
            self.abandon(inner)?;
        }
        self.close_alone(item, state)
    }

    pub fn abandon(&mut self, item: Item) -> Result<Item> {
        let state = item.state.abandoned(item.kind);
        self.close_item(item, state)
    }

    fn close_alone(&mut self, mut item: Item, state: ItemState) -> Result<Item> {
        (item.state, item.ended_at) = (state, Some(self.now.max(item.started_at)));
        self.store.update_item(&item)?;
        self.item_event(&item, -1)?;
        self.closed_timers.extend(item.expires_at.map(|_| Timer::Item(item.id.clone())));
        Ok(item)
    }

    /// Closes the items that end with a run: its own, and those that are bound to it.
    fn close_items_of(&mut self, run: &Run) -> Result<()> {
        let has_items = |id| self.runs.get(&id).is_some_and(|entry| entry.items.open > 0);
        let (own, bound) = (has_items(run.id), run.parent.is_some_and(has_items));
        if own {
            // An item is newer than the one that holds it, so this closes the inner ones first.
            for item in self.store.open_items(run.id)?.into_iter().rev() {
                let state = item.state.abandoned(item.kind);
                self.close_alone(item, state)?;
            }
        }
        if bound {
            for item in self.store.open_items_bound_to(run.id)?.into_iter().rev() {
                self.close_with(item, run)?;
            }
        }
        Ok(())
    }

    /// Closes an item with the result of the ended run that it is bound to.
    pub fn close_with(&mut self, mut item: Item, run: &Run) -> Result<Item> {
        let result = serde_json::json!({"state": run.state, "cause": run.cause, "exit_code": run.exit_code, "signal": run.signal});
        item.result = result.to_string().parse().ok();
        self.close_item(item, ItemState::mirroring(run.state))
    }

    fn write(&mut self, journal: &Journal) -> Result<()> {
        for change in &journal.changes {
            match change {
                Change::DaemonStarted => {
                    self.store.insert_epoch(self.epoch, self.seq + 1)?;
                    self.event("daemon.started".into(), None, None)?;
                }
                Change::Insert(id) => self.store.insert_run(&self.runs[id].record, None)?,
                Change::Run { kind, run, ended } => {
                    if *ended {
                        self.close_items_of(run)?;
                    }
                    self.event(kind.clone(), Some(Run::clone(run)), None)?;
                }
                Change::Expire(id) => {
                    if let Some(item) = self.store.item(id)?.filter(|item| item.state.is_open()) {
                        self.abandon(item)?;
                    }
                }
            }
        }
        journal
            .dirty
            .iter()
            .filter_map(|id| self.runs.get(id))
            .try_for_each(|entry| self.store.update_run(&entry.record))
    }
}

impl Engine {
    /// Commits the journal together with what `write` adds, then tells those who wait. If it fails, nothing has changed.
    pub(super) fn transact<T>(&mut self, write: impl FnOnce(&mut Ledger<'_>) -> Result<T>) -> Result<T> {
        let began = Instant::now();
        let mut ledger = Ledger {
            store: &self.store,
            now: clock::wall(),
            runs: &self.runs,
            epoch: self.feed.epoch(),
            seq: self.feed.head(),
            events: Vec::new(),
            tallies: BTreeMap::new(),
            closed_timers: Vec::new(),
        };
        let value = self.store.transact(|| {
            ledger.write(&self.journal)?;
            let value = write(&mut ledger)?;
            crash_point!("daemon.commit.begun");
            Ok(value)
        })?;
        crash_point!("daemon.commit.done");
        self.metrics.commits.observe(began.elapsed(), 1);
        let Ledger { events, tallies, closed_timers, .. } = ledger;
        let journal = std::mem::take(&mut self.journal);
        if journal.error.is_some() {
            tracing::info!("the database can be written again");
            self.sensors.set(Timer::Commit, None);
            let _ = self.store.set_patient(true);
        }
        self.feed.publish(events);
        closed_timers.into_iter().for_each(|timer| self.sensors.set(timer, None));
        self.chores.news.extend(journal.changes.into_iter().filter_map(|change| match change {
            Change::Run { kind, run, .. } => Some((kind, run)),
            _ => None,
        }));
        for id in journal.dirty {
            self.committed(id);
        }
        for (id, tally) in tallies {
            if let Some(entry) = self.entry_mut(id) {
                entry.items.add(tally);
                entry.changed.notify_waiters();
            }
            self.recount(id);
        }
        Ok(value)
    }

    fn committed(&mut self, id: RunId) {
        if let Some(entry) = self.runs.get(&id) {
            entry.changed.notify_waiters();
            if !entry.is_live() {
                self.chores.ended.insert(id);
            }
        }
    }

    pub(super) fn commit(&mut self) {
        if !self.journal.wants_commit() {
            return;
        }
        if let Err(error) = self.transact(|_| Ok(())) {
            if self.journal.error.is_none() {
                tracing::error!(%error, "changes are held in memory until they can be committed");
                let _ = self.store.set_patient(false);
            }
            (self.journal.error, self.journal.retry) = (Some(error), false);
            self.set_timer(Timer::Commit, RETRY);
            self.journal.dirty.iter().filter_map(|id| self.entry(*id)).for_each(|entry| entry.changed.notify_waiters());
        }
    }
}
