//! The records of `GET /logs?plain=true`. A terminal can be slow to draw, so that is done on another thread.

use std::collections::VecDeque;

use super::logs::{PAGE_BYTES, Reading};
use crate::api::{LogRecord, Result, Stream};
use crate::daemon::shared::off_thread;
use crate::screen::plain::{Plain, SETTLE, Treatment};

/// A log's records on their way to being text.
pub struct Converting {
    plain: Plain,
    waiting: VecDeque<LogRecord>,
    /// When the screen's lines are next looked at, if some are held back.
    settle_at: Option<tokio::time::Instant>,
    caught_up: bool,
    ended: bool,
}

impl Converting {
    /// `offsets` are where the streams begin.
    pub fn new(tty: bool, tail: Option<u64>, offsets: [u64; 2]) -> Self {
        let mut plain = Plain::new([if tty { Treatment::Drawn } else { Treatment::Text }, Treatment::Text], tail);
        for stream in [Stream::Stdout, Stream::Stderr].into_iter().filter(|stream| offsets[*stream as usize] > 0) {
            plain.note_gap(stream);
        }
        Self { plain, waiting: VecDeque::new(), settle_at: None, caught_up: false, ended: false }
    }

    /// Converts what waits, up to a page.
    fn page(&mut self) -> Vec<LogRecord> {
        let (mut page, mut bytes) = (Vec::new(), 0);
        while bytes < PAGE_BYTES {
            if let Some(record) = self.plain.next() {
                bytes += if let LogRecord::Output { data, .. } = &record { data.as_bytes().len() } else { 1 };
                page.push(record);
            } else if let Some(record) = self.waiting.pop_front() {
                self.plain.push(record);
            } else {
                break;
            }
        }
        page
    }

    /// The next records, or none after the last.
    pub async fn next_page(mut self: Box<Self>, reading: &mut Reading) -> Result<(Box<Self>, Vec<LogRecord>)> {
        loop {
            let page;
            (page, self) = off_thread(move || (self.page(), self)).await?;
            if !page.is_empty() || self.ended {
                return Ok((self, page));
            }
            if !self.caught_up && reading.is_caught_up() {
                self.caught_up = true;
                self.plain.flush(false);
            } else if self.settle_at.take_if(|due| *due <= tokio::time::Instant::now()).is_some() {
                self.settle_at = (!self.plain.settle()).then(|| tokio::time::Instant::now() + SETTLE);
            } else {
                self.read(reading).await?;
            }
        }
    }

    async fn read(&mut self, reading: &mut Reading) -> Result<()> {
        let records = match self.settle_at {
            Some(due) => tokio::time::timeout_at(due, reading.next_page()).await.ok(),
            None => Some(reading.next_page().await),
        };
        match records.transpose()? {
            Some(records) if records.is_empty() => {
                self.ended = true;
                self.plain.flush(true);
            }
            Some(records) => {
                self.waiting.extend(records);
                self.settle_at = self.settle_at.or(self.caught_up.then(|| tokio::time::Instant::now() + SETTLE));
            }
            None => {}
        }
        Ok(())
    }
}
