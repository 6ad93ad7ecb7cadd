//! Committed events on their way to followers.

use std::collections::VecDeque;

use bytes::Bytes;
use tokio::sync::watch;

use crate::api::{Code, Cursor, Error, Result, When};
use crate::linux::clock;
use crate::store::{Store, StoredEvent};

/// How much of the newest events is kept in memory. A follower that is further behind reads the database.
const RECENT_BYTES: usize = 128 << 10;
/// How much one follower gets in one turn.
const PAGE_BYTES: usize = 256 << 10;

pub struct Feed {
    epoch: String,
    head: u64,
    /// The event up to which all can be read. It is behind the head while a large cascade is being written out.
    readable: watch::Sender<u64>,
    /// The newest events as they are sent. The last is the head.
    recent: VecDeque<Bytes>,
    recent_bytes: usize,
    /// For each `[[notify]]` rule, the last event that it is done with. Later ones are not pruned.
    pub notified: watch::Sender<Vec<u64>>,
}

fn frame(event: &StoredEvent) -> String {
    ["id: ", &event.epoch, ":", &event.seq.to_string(), "\ndata: ", &event.json, "\n\n"].concat()
}

fn expired(cursor: impl std::fmt::Display, why: &str) -> Error {
    let advice = "list the runs again, and follow on from Vigil-Seq, or from the last event in `vigil daemon status`";
    Code::CursorExpired.error(format!("the cursor {cursor} {why}; {advice}"))
}

impl Feed {
    pub fn new(head: u64, readable: u64) -> Self {
        let epoch = format!("{:016x}", crate::random::bits());
        let (readable, notified) = (watch::Sender::new(readable), watch::Sender::default());
        Self { epoch, head, readable, recent: VecDeque::new(), recent_bytes: 0, notified }
    }

    pub fn epoch(&self) -> &str {
        &self.epoch
    }

    /// The newest committed event.
    pub fn head(&self) -> u64 {
        self.head
    }

    /// The oldest event that a `[[notify]]` rule has yet to deal with.
    pub fn first_unnotified(&self) -> u64 {
        self.notified.borrow().iter().min().map_or(u64::MAX, |seq| seq + 1)
    }

    /// Follows the number of the newest event that can be read.
    pub fn subscribe(&self) -> watch::Receiver<u64> {
        self.readable.subscribe()
    }

    /// `events` were just committed, and end at `head`.
    pub fn publish(&mut self, mut events: &[StoredEvent], head: u64, readable: u64) {
        if readable < head {
            (events, self.recent_bytes) = (&[], 0);
            self.recent.clear();
        }
        for event in events {
            let frame = frame(event);
            self.recent_bytes += frame.len();
            self.recent.push_back(frame.into());
        }
        self.head = head;
        self.readable.send_if_modified(|known| std::mem::replace(known, readable) != readable);
    }

    /// Lets old events go. The database must have all of them.
    pub fn trim(&mut self) {
        while self.recent_bytes > RECENT_BYTES {
            self.recent_bytes -= self.recent.pop_front().map_or(0, |frame| frame.len());
        }
    }

    /// The cursor that the events from `since` on follow.
    pub fn cursor_at(&self, store: &Store, since: When) -> Result<Cursor> {
        let seq = if since == When::NOW { self.head } else { store.last_event_before(since.time(clock::wall()))? };
        Ok(Cursor { epoch: Some(self.epoch.clone()), seq })
    }

    /// The event after which a follower starts: its cursor's, if that is in this history.
    pub fn start(&self, store: &Store, cursor: Option<&Cursor>) -> Result<u64> {
        let floor = store.event_range()?.0;
        let Some(cursor) = cursor else {
            return Ok(floor);
        };
        let end = match cursor.epoch.as_deref().filter(|epoch| *epoch != self.epoch) {
            Some(epoch) => store.end_of_epoch(epoch, self.head)?,
            None => Some(self.head()),
        };
        if cursor.seq < floor {
            return Err(expired(cursor, "has been pruned"));
        }
        end.filter(|end| cursor.seq <= *end)
            .map(|_| cursor.seq)
            .ok_or_else(|| expired(cursor, "is not in this history"))
    }

    /// Some of the events after `seq`, as server-sent events, and the last one's number.
    pub fn after(&self, store: &Store, seq: u64) -> Result<(Bytes, u64)> {
        let behind = (self.head() - seq) as usize;
        if let Some(first) = self.recent.len().checked_sub(behind) {
            let frames = if behind == 1 {
                self.recent[first].clone()
            } else {
                self.recent.range(first..).map(|frame| &frame[..]).collect::<Vec<_>>().concat().into()
            };
            return Ok((frames, self.head()));
        }
        let events = store.events_after(seq, *self.readable.borrow(), PAGE_BYTES)?;
        if events.first().is_none_or(|first| first.seq != seq + 1) {
            return Err(expired(seq, "has been pruned"));
        }
        Ok((events.iter().map(frame).collect::<String>().into(), seq + events.len() as u64))
    }
}
