//! The table of events, and of the epochs that wrote them.

use rusqlite::params;

use super::{Store, json};
use crate::api::{Event, Result};
use crate::lifecycle::Time;

/// An event as JSON on one line, ready to send.
#[derive(Debug)]
pub struct StoredEvent {
    pub seq: u64,
    pub epoch: String,
    pub time: Time,
    pub json: String,
}

impl StoredEvent {
    pub fn of(event: &Event) -> Result<Self> {
        Ok(Self { seq: event.seq, epoch: event.epoch.clone(), time: event.time, json: json(event)? })
    }
}

impl Store {
    pub fn insert_event(&self, StoredEvent { seq, epoch, time, json }: &StoredEvent) -> Result<()> {
        self.execute("INSERT INTO events VALUES (?, ?, ?, ?)", params![seq, epoch, time.as_micros(), json]).map(drop)
    }

    /// The last event that was pruned and the last that was written, or 0.
    pub fn event_range(&self) -> Result<(u64, u64)> {
        let sql = "SELECT coalesce((SELECT min(seq) - 1 FROM events), 0), coalesce((SELECT max(seq) FROM events), 0)";
        Ok(self.one(sql, [], |row| Ok((row.get(0)?, row.get(1)?)))?.unwrap_or_default())
    }

    /// The events after `seq` and up to `last`, until they add up to `bytes`.
    pub fn events_after(&self, seq: u64, last: u64, bytes: usize) -> Result<Vec<StoredEvent>> {
        let sql = "SELECT seq, epoch, time, event FROM events WHERE seq > ? AND seq <= ? ORDER BY seq";
        let mut statement = self.connection.prepare_cached(sql)?;
        let mut rows = statement.query([seq, last])?;
        let (mut events, mut total) = (Vec::new(), 0);
        while let Some(row) = rows.next()?.filter(|_| total < bytes) {
            let time = Time::from_micros(row.get(2)?);
            let event = StoredEvent { seq: row.get(0)?, epoch: row.get(1)?, time, json: row.get(3)? };
            total += event.json.len();
            events.push(event);
        }
        Ok(events)
    }

    pub fn insert_epoch(&self, epoch: &str, first_seq: u64) -> Result<()> {
        self.execute("INSERT OR REPLACE INTO epochs VALUES (?, ?)", params![first_seq, epoch]).map(drop)
    }

    pub fn last_epoch(&self) -> Result<Option<String>> {
        self.one("SELECT epoch FROM epochs ORDER BY first_seq DESC LIMIT 1", [], |row| row.get(0))
    }

    /// The last event that a client can have seen during an earlier `epoch`, in a history that ends at `head`.
    /// None if the epoch is not in this history.
    pub fn end_of_epoch(&self, epoch: &str, head: u64) -> Result<Option<u64>> {
        let sql = "SELECT coalesce((SELECT min(first_seq) - 1 FROM epochs WHERE first_seq > this.first_seq), ?2)
                   FROM epochs AS this WHERE epoch = ?1";
        self.one(sql, params![epoch, head], |row| row.get(0))
    }

    /// The first event that was recorded after `cutoff`.
    pub fn first_event_after(&self, cutoff: Time) -> Result<Option<(u64, Time)>> {
        let sql = "SELECT seq, time FROM events WHERE time > ? ORDER BY seq LIMIT 1";
        self.one(sql, [cutoff.as_micros()], |row| Ok((row.get(0)?, Time::from_micros(row.get(1)?))))
    }

    /// The event after which those from `time` on follow. It is found by halving, since time has no index.
    pub fn last_event_before(&self, time: Time) -> Result<u64> {
        let (mut low, mut high) = self.event_range()?;
        while low < high {
            let middle = high - (high - low) / 2;
            let sql = "SELECT time < ? FROM events WHERE seq >= ? ORDER BY seq LIMIT 1";
            match self.one(sql, params![time.as_micros(), middle], |row| row.get(0))? {
                Some(true) => low = middle,
                Some(false) | None => high = middle - 1,
            }
        }
        Ok(low)
    }

    pub fn oldest_event(&self) -> Result<Option<(u64, Time)>> {
        self.first_event_after(Time::from_micros(i64::MIN))
    }

    /// Deletes the oldest event, and the epochs that no valid cursor can name any more.
    pub fn delete_event(&self, seq: u64) -> Result<()> {
        self.execute("DELETE FROM events WHERE seq = ?", [seq])?;
        let sql = "DELETE FROM epochs WHERE first_seq < (SELECT max(first_seq) FROM epochs WHERE first_seq <= ?)";
        self.execute(sql, [seq]).map(drop)
    }
}
