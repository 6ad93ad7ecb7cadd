//! Items that have closed, and whose rows and events are still to be written.
//!
//! Rewriting thousands of items, or megabytes of their data, would hold up every other run. So a large cascade
//! commits one row here, which fixes each item's state and the number of its event, and the rest is written in
//! small steps afterwards. The table exists only while it has a row.

use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::{Store, StoredEvent, json};
use crate::api::{Event, Item, Result, Run, Time};
use crate::rules::Record;
use crate::rules::items::Closed;

/// Items of one run that close together, in the order of their events.
#[derive(Debug, Serialize, Deserialize)]
pub struct Closing {
    pub first_seq: u64,
    pub epoch: String,
    pub time: Time,
    pub run: Option<Run>,
    pub items: Vec<Closed>,
    /// How many of them are written.
    #[serde(skip)]
    pub done: usize,
}

impl Closing {
    pub fn new(first_seq: u64, epoch: &str, time: Time, run: Option<&Record>, items: &[Closed]) -> Self {
        let (epoch, run) = (epoch.to_owned(), run.map(Record::brief_view));
        Self { first_seq, epoch, time, run, items: items.to_vec(), done: 0 }
    }

    pub fn last_seq(&self) -> u64 {
        self.first_seq + self.items.len() as u64 - 1
    }

    /// `item`, which is the one at `index`, as it is once closed.
    pub fn apply(&self, index: usize, item: Item) -> Item {
        let Closed { state, result, .. } = self.items[index].clone();
        Item { state, result, ended_at: Some(self.time.max(item.started_at)), ..item }
    }
}

impl Store {
    /// The event that closes the item at `index`.
    pub fn event_of_closed(&self, closing: &Closing, index: usize) -> Result<Event> {
        let Closed { id, state, .. } = &closing.items[index];
        let item = self.item(id)?.map(|item| closing.apply(index, item));
        let event =
            Event::bare(closing.first_seq + index as u64, &closing.epoch, closing.time, format!("item.{state}"));
        Ok(Event { run: closing.run.clone(), item, ..event })
    }

    /// Rewrites the item at `index`, and adds its event.
    pub fn write_closed(&self, closing: &Closing, index: usize) -> Result<StoredEvent> {
        let event = self.event_of_closed(closing, index)?;
        event.item.iter().try_for_each(|item| self.update_item(item))?;
        let stored = StoredEvent::of(&event)?;
        self.insert_event(&stored).map(|()| stored)
    }

    pub fn insert_closing(&self, closing: &Closing) -> Result<()> {
        self.execute("CREATE TABLE IF NOT EXISTS closings (first_seq INTEGER PRIMARY KEY, closing TEXT NOT NULL)", [])?;
        self.execute("INSERT INTO closings VALUES (?, ?)", params![closing.first_seq, json(closing)?]).map(drop)
    }

    pub fn delete_closing(&self, closing: &Closing, is_last: bool) -> Result<()> {
        match is_last {
            true => self.execute("DROP TABLE closings", []),
            false => self.execute("DELETE FROM closings WHERE first_seq = ?", [closing.first_seq]),
        }
        .map(drop)
    }

    /// What an earlier daemon left unwritten, oldest first.
    pub fn closings(&self) -> Result<Vec<Closing>> {
        if !self.connection.table_exists(None, "closings")? {
            return Ok(Vec::new());
        }
        let mut closings: Vec<Closing> = self.documents("SELECT closing FROM closings ORDER BY first_seq", [])?;
        for closing in &mut closings {
            let sql = "SELECT count(*) FROM events WHERE seq BETWEEN ? AND ?";
            closing.done = self.one(sql, [closing.first_seq, closing.last_seq()], |row| row.get(0))?.unwrap_or(0);
        }
        Ok(closings)
    }
}
