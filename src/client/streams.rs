//! Requests about a run's output, input and terminal.

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use super::exchange::decode;
use super::{Client, Request, Response, Retry, next_chunk, run_path};
use crate::api::{
    ATTACH_PROTOCOL, AttachQuery, Capture, CaptureQuery, Claim, Code, InputQuery, LogRecord, LogsQuery, Receipt,
    Result, RunId, SendText, Stream, Taken, TtySize, Written,
};
use crate::backoff::Backoff;

/// Both outputs of a run, with no gap or repeat, whatever happens to the daemon or the connection.
#[derive(Debug)]
pub struct Logs {
    client: Client,
    /// The run's id, once the first answer has given it.
    reference: String,
    /// Its offsets follow what has been given out.
    query: LogsQuery,
    answer: Option<Response>,
    unread: BytesMut,
    /// How much of `unread` is known to hold no line's end.
    searched: usize,
    ended: bool,
    backoff: Backoff,
}

impl Client {
    /// A run's stdout and stderr, in the order in which they were read.
    pub fn logs(&self, reference: &str, query: LogsQuery) -> Logs {
        let (client, reference, (unread, backoff)) = (self.clone(), reference.to_owned(), Default::default());
        Logs { client, reference, query, answer: None, unread, searched: 0, ended: false, backoff }
    }

    /// Lets a lossless run's log drop the bytes before an offset.
    pub async fn taken(&self, reference: &str, taken: &Taken) -> Result<()> {
        self.fetch(&Request::post(run_path(reference, "/output/taken")).json(taken)?.retry(Retry::Wait)).await.map(drop)
    }

    /// As [`Self::taken`], for the holder of a claim. After a later claim it fails as `superseded`.
    pub async fn taken_by(&self, reference: &str, receipt: &Receipt) -> Result<()> {
        let request = Request::post(run_path(reference, "/output/taken")).json(receipt)?;
        self.fetch(&request.retry(Retry::Wait)).await.map(drop)
    }

    /// Writes to a run's stdin or terminal. Only a write with an `offset` is sent again when the connection breaks.
    pub async fn input(&self, reference: &str, query: &InputQuery, bytes: impl Into<Bytes>) -> Result<Written> {
        let retry = if query.offset.is_some() { Retry::Safe } else { Retry::Never };
        self.call(Request::post(run_path(reference, "/input")).query(query)?.bytes(bytes).retry(retry)).await
    }

    /// Becomes the only writer of a run's input, and learns where its streams stand.
    pub async fn claim(&self, reference: &str) -> Result<Claim> {
        self.call(Request::post(run_path(reference, "/claim")).retry(Retry::Safe)).await
    }

    /// Submits lines to a run, as a person would.
    pub async fn send_text(&self, reference: &str, text: &SendText) -> Result<Written> {
        self.call(Request::post(run_path(reference, "/send")).json(text)?).await
    }

    /// What a run's terminal shows, or showed last.
    pub async fn capture(&self, reference: &str, query: &CaptureQuery) -> Result<Capture> {
        self.call(Request::get(run_path(reference, "/capture")).query(query)?).await
    }

    /// Gives a run's terminal another size, as an attach at that size does.
    pub async fn resize(&self, reference: &str, TtySize { rows, cols }: TtySize) -> Result<()> {
        let query = AttachQuery { rows: Some(rows), cols: Some(cols), read_only: false, history: Some(0) };
        let mut terminal = self.attach(self.inspect(reference).await?.id, query).await?;
        // The redraw comes once the size has changed.
        let ended = |_| Code::NotRunning.error("the terminal closed before it took the size");
        terminal.read_u8().await.map(drop).map_err(ended)
    }

    pub(crate) async fn attach(&self, run: RunId, query: AttachQuery) -> Result<impl AsyncRead + AsyncWrite + use<>> {
        let request = Request::post(run_path(&run.to_string(), "/attach")).query(&query)?;
        self.upgrade(request.retry(Retry::Follow), ATTACH_PROTOCOL).await
    }
}

impl Logs {
    /// The next record, or None after the last. `Start` comes again after each broken connection.
    /// Cancelling it loses no record.
    pub async fn next(&mut self) -> Result<Option<LogRecord>> {
        while !self.ended {
            if let Some(record) = self.take_record()? {
                self.pass(&record);
                return Ok((!self.ended).then_some(record));
            }
            let Some(answer) = &mut self.answer else {
                let retry = if self.query.follow { Retry::Follow } else { Retry::Safe };
                let request = Request::get(run_path(&self.reference, "/logs")).query(&self.query)?;
                self.answer = Some(self.client.send(&request.retry(retry)).await?);
                self.client = self.client.waiting_for_room(true);
                continue;
            };
            if let Ok(Some(bytes)) = next_chunk(answer.body_mut()).await {
                self.unread.extend_from_slice(&bytes);
            } else {
                (self.answer, self.unread, self.searched) = Default::default();
                self.backoff.pause().await;
            }
        }
        Ok(None)
    }

    /// The offset after the last record of a stream.
    pub fn offset(&self, stream: Stream) -> Option<u64> {
        match stream {
            Stream::Stdout => self.query.stdout_offset,
            Stream::Stderr => self.query.stderr_offset,
        }
    }

    fn take_record(&mut self) -> Result<Option<LogRecord>> {
        let end = self.unread[self.searched..].iter().position(|&byte| byte == b'\n');
        let (Some(answer), Some(end)) = (&self.answer, end) else {
            self.searched = self.unread.len();
            return Ok(None);
        };
        let line = self.unread.split_to(std::mem::take(&mut self.searched) + end + 1);
        match decode(answer.headers(), &line)? {
            LogRecord::Failed { error } => Err(error),
            record => Ok(Some(record)),
        }
    }

    fn pass(&mut self, record: &LogRecord) {
        let (stream, offset) = match *record {
            LogRecord::Start { run, stdout_offset, stderr_offset, .. } => {
                self.reference = run.to_string();
                self.query.stderr_offset = Some(stderr_offset);
                (Stream::Stdout, stdout_offset)
            }
            LogRecord::Output { stream, offset, ref data, .. } => {
                self.backoff.reset();
                (stream, offset + data.as_bytes().len() as u64)
            }
            LogRecord::Dropped { stream, offset, bytes } => (stream, offset + bytes),
            LogRecord::Resized { .. } => return,
            LogRecord::End | LogRecord::Failed { .. } => return self.ended = true,
        };
        match stream {
            Stream::Stdout => self.query.stdout_offset = Some(offset),
            Stream::Stderr => self.query.stderr_offset = Some(offset),
        }
    }
}
