//! The large cascades that are committed and not yet written out. [`Closing`] says why there are any.

use std::collections::{HashMap, VecDeque};

use crate::api::{Item, Result};
use crate::rules::items::EVENT_BYTES;
use crate::store::{Closing, Store};

/// The bytes of rows and events that one step writes, which takes a few milliseconds.
const STEP_BYTES: usize = 256 << 10;

/// About how many bytes are written for the item at `index`, if its event has `run_bytes` about the run.
fn cost(closing: &Closing, index: usize, run_bytes: usize) -> usize {
    1024 + run_bytes + 2 * closing.items[index].bytes
}

/// The size of what each event of `closing` says about the run.
fn run_bytes(closing: &Closing) -> usize {
    serde_json::to_vec(&closing.run).map_or(0, |json| json.len())
}

pub fn whole_cost(closing: &Closing) -> usize {
    let run_bytes = run_bytes(closing);
    (0..closing.items.len()).map(|index| cost(closing, index, run_bytes)).sum()
}

#[derive(Default)]
pub struct Backlog {
    closings: VecDeque<Closing>,
    /// By an item's id: the number of its event.
    seqs: HashMap<String, u64>,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.closings.is_empty()
    }

    pub fn push(&mut self, closing: Closing) {
        let unwritten = closing.items.iter().zip(closing.first_seq..).skip(closing.done);
        self.seqs.extend(unwritten.map(|(item, seq)| (item.id.clone(), seq)));
        self.closings.push_back(closing);
    }

    /// The event up to which all are written, if some are not.
    pub fn written_to(&self) -> Option<u64> {
        self.closings.front().map(|closing| closing.first_seq + closing.done as u64 - 1)
    }

    /// About how many bytes the next step writes, and how many the database will grow by in all.
    pub fn bytes(&self) -> (usize, usize) {
        let unwritten = || self.closings.iter().flat_map(|closing| &closing.items[closing.done..]);
        let next = unwritten().next().map_or(0, |item| STEP_BYTES.max(2 * item.bytes));
        (next, unwritten().map(|item| EVENT_BYTES + item.bytes).sum())
    }

    /// The first event of the oldest cascade.
    pub fn first_seq(&self) -> Option<u64> {
        self.closings.front().map(|closing| closing.first_seq)
    }

    /// A stored item as it really is: its row may not say yet that it has closed.
    pub fn correct(&self, item: Item) -> Item {
        let Some(&seq) = self.seqs.get(&item.id) else {
            return item;
        };
        let closing = &self.closings[self.closings.partition_point(|closing| closing.last_seq() < seq)];
        closing.apply((seq - closing.first_seq) as usize, item)
    }

    /// Writes the next few items in one transaction.
    pub fn write_some(&mut self, store: &Store) -> Result<()> {
        let is_last = self.closings.len() == 1;
        let Some(closing) = self.closings.front_mut() else {
            return Ok(());
        };
        let (run_bytes, mut bytes, mut end) = (run_bytes(closing), 0, closing.done);
        store.transact(|| {
            while end < closing.items.len() && bytes < STEP_BYTES {
                store.write_closed(closing, end)?;
                (bytes, end) = (bytes + cost(closing, end, run_bytes), end + 1);
            }
            if end == closing.items.len() { store.delete_closing(closing, is_last) } else { Ok(()) }
        })?;
        closing.items[closing.done..end].iter().for_each(|item| _ = self.seqs.remove(&item.id));
        closing.done = end;
        if end == closing.items.len() {
            self.closings.pop_front();
            self.seqs.shrink_to_fit();
        }
        Ok(())
    }
}
