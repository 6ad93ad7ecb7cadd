//! The stream of events, which resumes by itself.

use bytes::BytesMut;
use serde::de::DeserializeOwned;

use super::exchange::decode;
use super::{Client, Request, Response, Retry, next_chunk};
use crate::api::{Cursor, Event, EventQuery, Result};
use crate::backoff::Backoff;

/// Events in order, with no gap or repeat, whatever happens to the daemon or the connection.
#[derive(Debug)]
pub struct Events {
    client: Client,
    cursor: Option<Cursor>,
    /// The cursor of the event that is arriving.
    announced: Option<Cursor>,
    follow: bool,
    answer: Option<Response>,
    /// What has arrived and is not yet a whole line, or not yet given out.
    unread: BytesMut,
    backoff: Backoff,
}

impl Client {
    /// The events after `since`, or all that are kept, up to the newest.
    pub fn events(&self, since: Option<Cursor>) -> Events {
        let (unread, backoff) = Default::default();
        Events { client: self.clone(), cursor: since, announced: None, follow: false, answer: None, unread, backoff }
    }

    /// As [`Self::events`], and then each new one as it is recorded.
    pub fn follow(&self, since: Option<Cursor>) -> Events {
        Events { follow: true, ..self.events(since) }
    }
}

impl Events {
    /// The next event, or None after the newest one, unless this follows. Cancelling it loses no event.
    pub async fn next(&mut self) -> Result<Option<Event>> {
        let mut event: Option<Event> = self.next_as().await?;
        if let Some((run, node)) = event.as_mut().and_then(|event| event.run.as_mut()).zip(self.client.node()) {
            run.node = Some(node.name.clone());
        }
        Ok(event)
    }

    /// As [`Self::next`], into a type of your own that has only those fields of [`Event`] that you need.
    pub async fn next_as<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            if let Some(event) = self.take_event()? {
                self.backoff.reset();
                return Ok(Some(event));
            }
            let Some(answer) = &mut self.answer else {
                self.answer = Some(self.open().await?);
                self.client = self.client.waiting_for_room(true);
                continue;
            };
            match next_chunk(answer.body_mut()).await {
                Ok(Some(bytes)) => self.unread.extend_from_slice(&bytes),
                Ok(None) if !self.follow => return Ok(None),
                Ok(None) | Err(_) => {
                    self.answer = None;
                    self.unread.clear();
                    self.backoff.pause().await;
                }
            }
        }
    }

    /// Where another stream would take up after the last event given.
    pub fn cursor(&self) -> Option<&Cursor> {
        self.cursor.as_ref()
    }

    async fn open(&self) -> Result<Response> {
        let query = EventQuery { since: self.cursor.clone(), follow: (!self.follow).then_some(false) };
        let retry = if self.follow { Retry::Follow } else { Retry::Safe };
        self.client.send(&Request::get("/v1/events").query(&query)?.retry(retry)).await
    }

    /// Each event is an `id:` line with its cursor, and one `data:` line.
    fn take_event<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let Some(answer) = &self.answer else { return Ok(None) };
        while let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
            let line = self.unread.split_to(end + 1);
            if let Some(id) = line.strip_prefix(b"id:") {
                self.announced = String::from_utf8_lossy(id).trim().parse().ok();
            } else if let Some(json) = line.strip_prefix(b"data:") {
                let event = decode(answer.headers(), json)?;
                self.cursor = self.announced.take().or(self.cursor.take());
                return Ok(Some(event));
            }
        }
        Ok(None)
    }
}
