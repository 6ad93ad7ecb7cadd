//! Committing runs' new states to the journal, so that clients hear of them sooner than a transaction would let them.

use std::io::ErrorKind;

use super::{Change, Commits, Committed};
use crate::api::Event;
use crate::crash::crash_point;
use crate::linux::clock;
use crate::rules::items::EVENT_BYTES;
use crate::rules::tree::Tree;
use crate::store::{Closing, Entry};

impl Commits {
    /// Commits what is pending. None means that it needs a transaction.
    pub fn commit_to_journal(&mut self, tree: &Tree) -> Option<Committed> {
        let is_well = self.error.is_none() && !self.is_refusing && !self.store.is_in_doubt() && self.backlog.is_empty();
        let entry = (is_well && !self.changes.is_empty() && self.may_fit()).then(|| self.entry(tree))??;
        let head = self.feed.head() + entry.events.len() as u64;
        match self.journal.append(entry) {
            Ok(entry) => self.feed.publish(&entry.events, head, head),
            Err(error) if error.kind() == ErrorKind::FileTooLarge => return None,
            Err(error) => {
                tracing::warn!(%error, "cannot write the journal, so the database is written at once");
                return None;
            }
        }
        crash_point!("daemon.journal.done");
        self.ended.clear();
        let (runs, changes) = (std::mem::take(&mut self.dirty), std::mem::take(&mut self.changes));
        Some(Committed { runs, changes, tasks: Vec::new() })
    }

    /// An estimate, by which a storm of exits or a large cascade is not encoded twice.
    fn may_fit(&self) -> bool {
        let bytes = |change: &Change| match change {
            Change::Close(_, items) => items.iter().map(|item| EVENT_BYTES + item.bytes).sum(),
            _ => EVENT_BYTES,
        };
        self.changes.iter().map(bytes).sum::<usize>() + self.dirty.len() * EVENT_BYTES <= self.journal.room()
    }

    fn entry(&self, tree: &Tree) -> Option<Entry> {
        let (epoch, time) = (self.feed.epoch(), clock::wall());
        let mut entry = Entry::new(self.dirty.iter().filter_map(|id| Some(tree.node(*id)?.record.clone())).collect());
        for change in &self.changes {
            let seq = self.feed.head() + entry.events.len() as u64 + 1;
            match change {
                Change::Announce(name, record) => {
                    let event = Event::bare(seq, epoch, time, format!("run.{name}"));
                    entry.add(Event { run: Some(record.view()), ..event }).ok()?;
                }
                Change::Close(run, items) => {
                    let closing = Closing::new(seq, epoch, time, tree.get(*run), items);
                    (0..items.len()).try_for_each(|at| entry.add(self.store.event_of_closed(&closing, at)?)).ok()?;
                }
                Change::DaemonStarted | Change::Insert(_) | Change::Concluded(_) => return None,
            }
        }
        Some(entry).filter(|entry| !entry.events.is_empty())
    }
}
