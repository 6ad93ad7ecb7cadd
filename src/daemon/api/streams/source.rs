//! One run's streams, whether the keeper still holds them or only the log is left.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

use crate::api::{Code, Error, Result, RunId, Stream, TtySize};
use crate::daemon::api::extract::Ref;
use crate::daemon::budget::{Lease, Term};
use crate::daemon::refusal;
use crate::daemon::removal::Hold;
use crate::daemon::runtime::Runtime;
use crate::daemon::shared::Daemon;
use crate::logs::{Driver, Reader};
use crate::protocol::keeper::{Progress, Reply, Request};
use crate::rules::cursor::Claimed;
use crate::screen::SCROLLBACK;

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
    /// The size that its terminal was launched with.
    pub terminal: Option<TtySize>,
    pub scrollback: u32,
    _hold: Hold,
}

/// A position in a run's output.
type Position = (RunId, Stream, u64);
type Answer = Shared<BoxFuture<'static, Result<Reply>>>;

/// The keeper cannot be told that a follower has left, so all that wait at one place share one call.
#[derive(Clone, Default)]
pub struct Waits(Arc<Mutex<BTreeMap<Position, Answer>>>);

impl Waits {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<Position, Answer>> {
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
    pub async fn open(daemon: Arc<Daemon>, target: &Ref) -> Result<Self> {
        daemon.query(|runtime| Self::of(&daemon, runtime, target.find(runtime)?)).await
    }

    pub fn of(daemon: &Arc<Daemon>, runtime: &Runtime, id: RunId) -> Result<Self> {
        let record = runtime.record(id)?;
        Ok(Self {
            daemon: daemon.clone(),
            id,
            name: record.name.clone(),
            dir: runtime.home.logs(id),
            lossless: record.streams.lossless,
            terminal: record.streams.terminal,
            scrollback: record.streams.scrollback.unwrap_or(SCROLLBACK),
            _hold: runtime.runs.removals.hold(id),
        })
    }

    /// The descriptors that reading `streams` of a log keeps open: a segment and its times for each.
    pub fn lease(daemon: &Daemon, streams: usize, follow: bool) -> Result<Lease> {
        let term = if follow { Term::Long } else { Term::Short };
        daemon.peek(|runtime| runtime.descriptors.lease(2 * streams, term))
    }

    pub fn lease_readers(&self, streams: usize, follow: bool) -> Result<Lease> {
        Self::lease(&self.daemon, streams, follow)
    }

    pub fn is_live(&self) -> bool {
        self.daemon.peek(|runtime| runtime.runs.tree.live(self.id).is_some())
    }

    pub fn is_held(&self) -> bool {
        self.daemon.peek(|runtime| runtime.is_held(self.id))
    }

    /// Waits until `test` holds, or nothing about the run can change.
    async fn until(&self, test: impl Fn(&Runtime) -> bool) -> Result<()> {
        let over = |runtime: &Runtime| runtime.runs.tree.get(self.id).is_none();
        self.daemon.until(self.id, |runtime| Ok((over(runtime) || test(runtime)).then_some(()))).await
    }

    /// Waits until a keeper has the run's streams, if it is to have them, or until there is trouble with it.
    pub async fn until_settled(&self) -> Result<()> {
        self.until(|runtime| runtime.link.holdings.is_settled(self.id) || runtime.link.check().is_err()).await
    }

    /// What the keeper last said.
    pub fn recorded(&self) -> Result<Progress> {
        self.daemon.peek(|runtime| Ok(runtime.record(self.id)?.streams.progress))
    }

    /// Asks a question that the next keeper can answer as well, if this one dies.
    pub async fn ask(&self, make: impl Fn(u64) -> Request) -> Result<Reply> {
        let mut reply = Ok(Reply::NotHeld);
        for _ in 0..TRIES {
            self.until_settled().await?;
            if !self.is_held() {
                return Ok(Reply::NotHeld);
            }
            reply = self.daemon.ask(self.id, &make, &[], Vec::new()).await;
            if !reply.as_ref().is_err_and(|error| error.code == Code::DaemonUnreachable) {
                break;
            }
        }
        reply
    }

    /// The lengths of both streams, once all that the run has written so far is in the log.
    pub async fn sync(&self) -> Result<[u64; 2]> {
        if self.is_held() && !self.is_live() {
            // What a lossless run has left in its pipes past its cap is only logged when the run is released.
            self.daemon.change(|runtime| runtime.release(self.id));
            tokio::time::timeout(CLOSING, self.until(|runtime| !runtime.is_held(self.id))).await.unwrap_or(Ok(()))?;
        }
        match self.ask(|call| Request::Sync { call, run: self.id }).await {
            Ok(Reply::Progress(progress)) => Ok(lengths(&progress)),
            // A live run's log is never more than what has come so far. An ended run's must be whole.
            Err(error) if error.code != Code::KeeperUnreachable || !self.is_live() => Err(error),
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
            self.until(|runtime| runtime.is_held(self.id) || runtime.runs.tree.live(self.id).is_none()).await?;
            if !self.is_held() {
                return self.logged();
            }
            match waits.past(self, stream, offset).await {
                Ok(Reply::Progress(progress)) if lengths(&progress)[stream as usize] > offset => {
                    return Ok(lengths(&progress));
                }
                Ok(Reply::Progress(_)) => {}
                // A follower waits anyway, so it outlasts a keeper that is hung.
                Err(error) if error.code == Code::KeeperUnreachable => self.daemon.until_keeper_works().await?,
                Err(error) => return Err(error),
                Ok(_) => self.until(|runtime| !runtime.is_held(self.id)).await?,
            }
        }
    }

    pub fn reader(&self, stream: Stream) -> Reader {
        Reader::new(self.dir.clone(), stream)
    }

    pub fn driver(&self) -> Result<Driver> {
        Driver::load(&self.dir).map_err(|error| self.unusable(&error))
    }

    /// Refuses any number but that of the last claim.
    pub fn check_writer(&self, number: u64) -> Result<()> {
        let (name, current) = (&self.name, self.driver()?.writer);
        match number {
            number if number == current => Ok(()),
            number if number > current => Err(Code::Invalid.error(format!("no claim of {name} gave writer {number}"))),
            _ => Err(Code::Superseded.error(format!("another writer has claimed the input of {name}"))),
        }
    }

    pub fn claimed(&self) -> Result<Claimed> {
        self.driver().map(|Driver { writer, claimant, .. }| Claimed { writer, claimant })
    }

    /// Notes that a reader has every byte before `offset`.
    pub fn take(&self, stream: Stream, offset: u64) -> Result<()> {
        let mut driver = self.driver()?;
        if offset > driver.taken[stream as usize] {
            driver.taken[stream as usize] = offset;
            // On a full disk the keeper's own count must do: taking is what makes room.
            let _ = driver.store(&self.dir);
        }
        self.daemon.tell(Request::Taken { run: self.id, stream, offset }, Vec::new());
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
        refusal(&format!("use the log {}", self.dir.display()), error)
    }

    pub fn ended(&self) -> Error {
        let resumable = self.daemon.peek(|runtime| runtime.record(self.id).is_ok_and(|run| run.session.is_some()));
        let advice = if resumable {
            "`vigil start --resume` continues its conversation"
        } else {
            "`vigil start` launches it again"
        };
        Code::NotRunning.error(format!("{} has ended; {advice}", self.name))
    }
}
