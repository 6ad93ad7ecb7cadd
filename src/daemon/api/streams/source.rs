//! One run's streams, whether the keeper still holds them or only the log is left.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

use crate::api::{Code, Error, Result, RunId, Stream};
use crate::daemon::engine::{Engine, Entry};
use crate::daemon::shared::Daemon;
use crate::logs::{Driver, Reader};
use crate::protocol::keeper::{Progress, Reply, Request};

/// How long a read waits for an ended run's log to be closed. Only a foreground client that is
/// still relaying takes that long.
const CLOSING: Duration = Duration::from_secs(2);
/// How many keepers in a row may die under one question.
const TRIES: u32 = 4;

#[derive(Clone)]
pub struct Source {
    pub daemon: Arc<Daemon>,
    pub id: RunId,
    pub name: String,
    pub dir: PathBuf,
    pub lossless: bool,
    pub tty: bool,
}

/// A place in a run's output.
type Place = (RunId, Stream, u64);
type Answer = Shared<BoxFuture<'static, Result<Reply>>>;

/// The keeper cannot be told that a follower has left, so all that wait at one place share one call.
#[derive(Clone, Default)]
pub struct Waits(Arc<Mutex<BTreeMap<Place, Answer>>>);

impl Waits {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<Place, Answer>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn past(&self, source: &Source, stream: Stream, offset: u64) -> Answer {
        let (run, source, waits) = (source.id, source.clone(), self.clone());
        let call = async move {
            let reply = source.ask(|call| Request::Await { call, run, stream, offset }).await;
            waits.lock().remove(&(run, stream, offset));
            reply
        };
        let begin = || {
            let answer = call.boxed().shared();
            tokio::spawn(answer.clone());
            answer
        };
        self.lock().entry((run, stream, offset)).or_insert_with(begin).clone()
    }
}

fn lengths(progress: &Progress) -> [u64; 2] {
    [progress.stdout_bytes, progress.stderr_bytes]
}

impl Source {
    /// Finds the run with `Ref::find` or `Ref::target`.
    pub async fn open(daemon: Arc<Daemon>, find: impl FnOnce(&Engine) -> Result<RunId>) -> Result<Self> {
        let describe = |engine: &mut Engine| {
            let id = find(engine)?;
            let record = engine.record(id)?;
            let (lossless, tty) = (record.streams.lossless, record.streams.terminal.is_some());
            Ok(Self { daemon: daemon.clone(), id, name: record.name.clone(), dir: engine.home.logs(id), lossless, tty })
        };
        daemon.with(describe).await
    }

    pub fn is_live(&self) -> bool {
        self.daemon.now(|engine| engine.entry(self.id).is_some_and(Entry::is_live))
    }

    pub fn is_held(&self) -> bool {
        self.daemon.now(|engine| engine.entry(self.id).is_some_and(Entry::is_held))
    }

    /// Waits until `test` holds for the run, or nothing about it can change.
    async fn until(&self, test: impl Fn(&Entry) -> bool) -> Result<()> {
        self.daemon.until(self.id, |engine| Ok(engine.entry(self.id).is_none_or(&test).then_some(()))).await
    }

    /// What the keeper last said.
    pub fn recorded(&self) -> Result<Progress> {
        self.daemon.now(|engine| Ok(engine.record(self.id)?.streams.progress))
    }

    /// Asks a question that the next keeper can answer as well, if this one dies.
    pub async fn ask(&self, make: impl Fn(u64) -> Request) -> Result<Reply> {
        let mut reply = Ok(Reply::NotHeld);
        for _ in 0..TRIES {
            if !self.is_held() {
                return Ok(Reply::NotHeld);
            }
            reply = self.daemon.ask(self.id, &make, &[], &[]).await;
            if reply.is_ok() {
                break;
            }
        }
        reply
    }

    /// The lengths of both streams, once all that the run has written so far is in the log.
    pub async fn sync(&self) -> Result<[u64; 2]> {
        if self.is_held() && !self.is_live() {
            // Only its release logs what a lossless run has left past its cap.
            self.daemon.now(|engine| engine.release_tree(self.id));
            tokio::time::timeout(CLOSING, self.until(|entry| !entry.is_held())).await.unwrap_or(Ok(()))?;
        }
        match self.ask(|call| Request::Sync { call, run: self.id }).await? {
            Reply::Progress(progress) => Ok(lengths(&progress)),
            _ => self.logged(),
        }
    }

    /// The lengths of both streams, without asking the keeper.
    pub fn logged(&self) -> Result<[u64; 2]> {
        let recorded = lengths(&self.recorded()?);
        let length = |stream| self.reader(stream).end().map(|end| end.max(recorded[stream as usize]));
        let length = |stream| length(stream).map_err(|error| self.unusable(&error));
        Ok([length(Stream::Stdout)?, length(Stream::Stderr)?])
    }

    /// Waits until a stream is longer than `offset`, or is complete, and gives the lengths of both.
    pub async fn growth(&self, waits: &Waits, stream: Stream, offset: u64) -> Result<[u64; 2]> {
        loop {
            self.until(|entry| entry.is_held() || !entry.is_live()).await?;
            if !self.is_held() {
                return self.logged();
            }
            match waits.past(self, stream, offset).await? {
                Reply::Progress(progress) if lengths(&progress)[stream as usize] > offset => {
                    return Ok(lengths(&progress));
                }
                Reply::Progress(_) => {}
                _ => self.until(|entry| !entry.is_held()).await?,
            }
        }
    }

    pub fn reader(&self, stream: Stream) -> Reader {
        Reader::new(self.dir.clone(), stream)
    }

    pub fn driver(&self) -> Result<Driver> {
        Driver::load(&self.dir).map_err(|error| self.unusable(&error))
    }

    /// Notes that a reader has every byte before `offset`.
    pub fn take(&self, stream: Stream, offset: u64) -> Result<()> {
        let mut driver = self.driver()?;
        if offset > driver.taken[stream as usize] {
            driver.taken[stream as usize] = offset;
            // On a full disk the keeper's own count must do: taking is what makes room.
            let _ = driver.store(&self.dir);
        }
        self.daemon.now(|engine| engine.tell(&Request::Taken { run: self.id, stream, offset }, &[]));
        Ok(())
    }

    /// Refuses an offset that the stream has not reached.
    pub fn check_offset(&self, stream: Stream, offset: u64, lengths: [u64; 2]) -> Result<()> {
        match lengths[stream as usize] {
            length if offset > length => Err(Code::Invalid
                .error(format!("offset {offset} is past the end: the {stream} of {} has {length} bytes", self.name))),
            _ => Ok(()),
        }
    }

    pub fn unusable(&self, error: &io::Error) -> Error {
        let code = match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Code::StorageFull,
            _ => Code::Internal,
        };
        code.error(format!("cannot use the log {}: {error}", self.dir.display()))
    }

    pub fn ended(&self) -> Error {
        Code::NotRunning.error(format!("{} has ended; `vigil start` launches it again", self.name))
    }
}
