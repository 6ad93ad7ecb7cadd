//! Committing: a state, its cascade and its events are one transaction, and nobody hears of them before it.
//! An end is committed to the [`Journal`] where it fits, and all else to the database.

mod backlog;
mod feed;
mod journal;
mod tasks;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use self::backlog::Backlog;
use self::feed::Feed;
use crate::api::{Code, Data, Error, Event, Item, ItemState, Result, Run};
use crate::crash::crash_point;
use crate::lifecycle::{RunId, Time};
use crate::linux::clock;
use crate::rules::Record;
use crate::rules::items::Closed;
use crate::rules::tasks::{Outcome, Update};
use crate::rules::tree::Tree;
use crate::store::{Closing, Journal, Store, StoredEvent};

/// The bytes of closed items that one transaction writes. Cascades past that go to the backlog.
const INLINE_BYTES: usize = 256 << 10;

/// Something that has happened, and so cannot be refused.
pub enum Change {
    DaemonStarted,
    /// A run that was found with no record.
    Insert(RunId),
    /// The event `run.<name>`.
    Announce(&'static str, Arc<Record>),
    Close(RunId, Vec<Closed>),
    /// The final result of an agent that is a task, or that tasks wait for.
    Concluded(Outcome),
}

/// The database, and the changes that wait for it. They outlast a failed commit, so records catch up when it works again.
pub struct Commits {
    pub store: Store,
    pub journal: Journal,
    pub feed: Feed,
    changes: Vec<Change>,
    /// The runs whose record has changed, and those of them that have ended.
    dirty: BTreeSet<RunId>,
    ended: BTreeSet<RunId>,
    /// Why the last commit failed.
    error: Option<Error>,
    /// Whether the pause after that is over.
    may_retry: bool,
    /// Whether the database refused the last transaction, which may have held only a request's own changes.
    is_refusing: bool,
    /// The runs that have changed, or been refused again, while commits fail.
    refused: BTreeSet<RunId>,
    backlog: Backlog,
}

/// What a transaction has committed.
pub struct Committed {
    pub runs: BTreeSet<RunId>,
    pub changes: Vec<Change>,
    pub tasks: Vec<Update>,
}

impl Commits {
    pub fn new(store: Store, journal: Journal) -> Result<Self> {
        let (mut head, mut backlog) = (store.event_range()?.1, Backlog::default());
        for closing in store.closings()? {
            head = head.max(closing.last_seq());
            backlog.push(closing);
        }
        let mut feed = Feed::new(head, backlog.written_to().unwrap_or(head));
        for entry in journal.entries() {
            head += entry.events.len() as u64;
            feed.publish(&entry.events, head, head);
        }
        let (changes, (dirty, ended, refused)) = (vec![Change::DaemonStarted], Default::default());
        Ok(Self {
            store,
            journal,
            feed,
            changes,
            dirty,
            ended,
            error: None,
            may_retry: false,
            is_refusing: false,
            refused,
            backlog,
        })
    }

    pub fn save(&mut self, id: RunId) {
        self.dirty.insert(id);
        self.refused.extend(self.error.is_some().then_some(id));
    }

    pub fn add(&mut self, change: Change) {
        match &change {
            // Adopting a run changes nothing in its record.
            Change::DaemonStarted | Change::Announce("adopted", _) | Change::Concluded(_) => {}
            Change::Insert(id) | Change::Close(id, _) => self.save(*id),
            Change::Announce(_, record) => self.save(record.id),
        }
        self.changes.push(change);
    }

    pub fn add_end(&mut self, record: Arc<Record>) {
        self.ended.insert(record.id);
        self.add(Change::Announce(record.life.state().into(), record));
    }

    /// The runs that have a change which is not committed.
    pub fn unrecorded(&self) -> &BTreeSet<RunId> {
        &self.dirty
    }

    pub fn holds_an_end(&self) -> bool {
        !self.ended.is_empty()
    }

    pub fn holds_end_of(&self, id: RunId) -> bool {
        self.ended.contains(&id)
    }

    pub fn is_pending(&self) -> bool {
        !self.changes.is_empty() || !self.dirty.is_empty() || self.store.is_in_doubt() || self.error.is_some()
    }

    /// Whether something is pending, and no failure says to wait.
    pub fn is_due(&self) -> bool {
        self.is_pending() && (self.error.is_none() || self.may_retry)
    }

    pub fn try_again(&mut self) {
        self.may_retry = true;
    }

    pub fn take_refused(&mut self) -> BTreeSet<RunId> {
        std::mem::take(&mut self.refused)
    }

    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    /// Notes why what is pending could not be committed.
    pub fn fail(&mut self, error: Error) {
        if self.error.is_none() {
            tracing::error!(%error, "changes are held in memory until they can be committed");
        }
        self.store.set_patient(false);
        (self.error, self.may_retry, self.refused) = (Some(error), false, self.dirty.clone());
    }

    /// Whether the journal has something that the database lacks.
    pub fn is_behind(&self) -> bool {
        !self.journal.entries().is_empty()
    }

    /// Whether it is, and no failure says to wait.
    pub fn can_catch_up(&self) -> bool {
        self.is_behind() && self.error.is_none()
    }

    /// Commits the journal's entries and what is pending, together with what `write` adds. If it fails, nothing has changed.
    pub fn transact<T>(
        &mut self,
        tree: &Tree,
        write: impl FnOnce(&mut Transaction<'_>) -> Result<T>,
    ) -> Result<(T, Committed)> {
        let (store, epoch, seq, now) = (&self.store, self.feed.epoch(), self.feed.head(), clock::wall());
        let (events, deferred, runs, tasks, inline_bytes) = Default::default();
        let mut transaction = Transaction { store, tree, epoch, now, seq, events, deferred, runs, tasks, inline_bytes };
        let committed = store.transact(|| {
            self.journal.write_to(store)?;
            self.changes.iter().try_for_each(|change| transaction.write(change))?;
            self.dirty.iter().filter_map(|id| tree.get(*id)).try_for_each(|record| store.update_run(record))?;
            let value = write(&mut transaction)?;
            crash_point!("daemon.commit.begun");
            Ok(value)
        });
        self.is_refusing = committed.as_ref().is_err_and(|error| error.code == Code::StorageFull);
        let value = committed?;
        crash_point!("daemon.commit.done");
        let Transaction { seq, events, deferred, mut runs, tasks, .. } = transaction;
        deferred.into_iter().for_each(|closing| self.backlog.push(closing));
        self.feed.publish(&events, seq, self.backlog.written_to().unwrap_or(seq));
        self.feed.trim();
        runs.extend(self.journal.take_stored().iter().flat_map(|entry| &entry.records).map(|record| record.id));
        if self.error.take().is_some() {
            tracing::info!("the database can be written again");
            self.store.set_patient(true);
        }
        (self.ended, self.refused) = Default::default();
        runs.append(&mut self.dirty);
        Ok((value, Committed { runs, changes: std::mem::take(&mut self.changes), tasks }))
    }

    pub fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    /// Writes a few of the backlog's items, and lets followers have their events.
    pub fn write_backlog(&mut self) -> Result<()> {
        self.backlog.write_some(&self.store)?;
        let head = self.feed.head();
        self.feed.publish(&[], head, self.backlog.written_to().unwrap_or(head));
        Ok(())
    }

    /// An item that was read from the store, as it is committed.
    pub fn current(&self, item: Item) -> Item {
        self.journal.item(&item.id).cloned().unwrap_or_else(|| self.backlog.correct(item))
    }

    pub fn item(&self, id: &str) -> Result<Item> {
        self.store.item(id)?.map(|item| self.current(item)).ok_or_else(|| no_item(id))
    }

    pub fn run_of_item(&self, id: &str) -> Result<RunId> {
        self.store.locate_item(id)?.map(|(_, run)| run).ok_or_else(|| no_item(id))
    }
}

fn no_item(id: &str) -> Error {
    Code::NotFound.error(format!("there is no item {id:?}"))
}

/// One transaction, and the events in it.
pub struct Transaction<'a> {
    pub store: &'a Store,
    now: Time,
    tree: &'a Tree,
    epoch: &'a str,
    seq: u64,
    events: Vec<StoredEvent>,
    deferred: Vec<Closing>,
    /// The runs whose items it changes.
    runs: BTreeSet<RunId>,
    tasks: Vec<Update>,
    inline_bytes: usize,
}

impl Transaction<'_> {
    pub fn event(&mut self, kind: String, run: Option<Run>, item: Option<Item>) -> Result<()> {
        let event = self.next_event(kind);
        self.record(&Event { run, item, ..event })
    }

    fn next_event(&mut self, kind: String) -> Event {
        self.seq += 1;
        Event::bare(self.seq, self.epoch, self.now, kind)
    }

    fn record(&mut self, event: &Event) -> Result<()> {
        let stored = StoredEvent::of(event)?;
        self.store.insert_event(&stored)?;
        self.events.push(stored);
        Ok(())
    }

    /// Announces an item's state.
    pub fn item_event(&mut self, item: &Item) -> Result<()> {
        self.runs.insert(item.run);
        self.event(format!("item.{}", item.state), self.tree.get(item.run).map(Record::brief_view), Some(item.clone()))
    }

    /// Gives one item a new state and result.
    pub fn change_item(&mut self, item: &mut Item, (state, result): (ItemState, Option<Data>)) -> Result<()> {
        (item.state, item.result) = (state, result);
        item.ended_at = (!state.is_open()).then(|| self.now.max(item.started_at));
        self.store.update_item(item)?;
        self.item_event(item)
    }

    /// Closes items of `run` in this order, each with an event.
    pub fn close(&mut self, run: RunId, items: &[Closed]) -> Result<()> {
        if items.is_empty() {
            return Ok(());
        }
        let closing = Closing::new(self.seq + 1, self.epoch, self.now, self.tree.get(run), items);
        self.seq = closing.last_seq();
        self.runs.insert(run);
        self.inline_bytes += backlog::whole_cost(&closing);
        if self.inline_bytes > INLINE_BYTES {
            self.store.insert_closing(&closing)?;
            self.deferred.push(closing);
            return Ok(());
        }
        (0..items.len())
            .try_for_each(|index| self.store.write_closed(&closing, index).map(|event| self.events.push(event)))
    }

    fn write(&mut self, change: &Change) -> Result<()> {
        match change {
            Change::DaemonStarted => {
                self.store.insert_epoch(self.epoch, self.seq + 1)?;
                self.event("daemon.started".into(), None, None)
            }
            Change::Insert(id) => self.tree.get(*id).map_or(Ok(()), |record| {
                self.store.insert_run(record, None)?;
                self.start_task(record).map(drop)
            }),
            Change::Announce(name, record) => self.event(format!("run.{name}"), Some(record.view()), None),
            Change::Close(run, items) => self.close(*run, items),
            Change::Concluded(outcome) => self.conclude(outcome),
        }
    }
}
