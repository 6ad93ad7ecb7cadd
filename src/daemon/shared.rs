//! The runtime as the daemon's tasks share it, and the task that drives it.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::io::Interest;
use tokio::sync::{Notify, oneshot, watch};
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use super::LockAndSocket;
use super::link::SharedFd;
use super::runtime::{Runtime, SLICE};
use crate::api::{Code, Error, Result, Run};
use crate::backoff::Backoff;
use crate::lifecycle::RunId;
use crate::linux::reactor;
use crate::protocol::keeper::{Reply, Request};
use crate::rules::Record;

/// Chores wait until the kernel has had no news for this long, so that they take no core from a client that was just woken.
const LULL: Duration = Duration::from_millis(1);
/// The longest that they wait for such a lull.
const CHORES_WAIT: Duration = Duration::from_millis(250);
/// How long a refusal waits for a failed commit to be undone.
const DOUBT_PATIENCE: Duration = Duration::from_secs(10);

/// All tasks are on one thread, so the lock is never contended, and an exit reaches its commit with no hop.
pub struct Daemon {
    runtime: Mutex<Runtime>,
    pub lock_and_socket: LockAndSocket,
    work: Notify,
    chores: Notify,
    leaving: watch::Sender<bool>,
}

fn leaving() -> Error {
    Code::DaemonUnreachable.error("the daemon is stopping")
}

/// Runs something that may block on a thread of its own. A pool's threads would wake an idle daemon as they expire.
pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let (sender, result) = oneshot::channel();
    std::thread::Builder::new()
        .spawn(move || sender.send(work()).is_ok())
        .map_err(|error| Code::AtCapacity.error(format!("the daemon cannot start a thread: {error}")))?;
    result.await.map_err(|_| Code::Internal.error("a thread of the daemon ended early"))
}

/// Cuts long work into slices, between which exits and other requests have their turn.
pub struct Pace(Instant);

impl Pace {
    pub fn new() -> Self {
        Self(Instant::now())
    }

    pub async fn step(&mut self) {
        if self.0.elapsed() >= SLICE {
            yield_now().await;
            *self = Self::new();
        }
    }
}

impl Daemon {
    pub fn new(runtime: Runtime, lock_and_socket: LockAndSocket) -> Self {
        let (work, chores, leaving) = Default::default();
        Self { runtime: Mutex::new(runtime), lock_and_socket, work, chores, leaving }
    }

    fn lock(&self) -> MutexGuard<'_, Runtime> {
        // A panic aborts, so nobody is left to see the poison.
        self.runtime.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads the runtime as it is.
    pub fn peek<T>(&self, read: impl FnOnce(&Runtime) -> T) -> T {
        read(&self.lock())
    }

    /// Changes the runtime as it is, and sees to it that the change is committed and acted on.
    pub fn change<T>(&self, change: impl FnOnce(&mut Runtime) -> T) -> T {
        let mut runtime = self.lock();
        let value = change(&mut runtime);
        runtime.settle();
        self.hand_on_work(&runtime);
        value
    }

    fn hand_on_work(&self, runtime: &Runtime) {
        if runtime.has_work() {
            self.work.notify_one();
        } else if runtime.has_chores() {
            self.chores.notify_one();
        }
    }

    /// As [`Self::peek`], once the runtime reflects every exit that a pidfd has shown. Each request starts here
    /// or at [`Self::command`].
    pub async fn query<T>(&self, read: impl FnOnce(&Runtime) -> Result<T>) -> Result<T> {
        self.take_in_exits().await?;
        self.store_up_to(u64::MAX);
        self.peek(read)
    }

    /// The same for [`Self::change`].
    pub async fn command<T>(&self, change: impl FnOnce(&mut Runtime) -> Result<T>) -> Result<T> {
        self.take_in_exits().await?;
        let (seq, value) = (self.peek(|runtime| runtime.commits.feed.head()), self.change(change));
        // Most commands have made a transaction by now, which then served for both.
        self.store_up_to(seq);
        value
    }

    /// Gives the database what the journal has, if it lacks an event up to `seq`.
    /// If that fails, answers are right all the same: the journal is laid over what is read.
    fn store_up_to(&self, seq: u64) {
        if self.peek(|runtime| runtime.commits.can_catch_up() && runtime.commits.journal.first_seq() <= Some(seq)) {
            let _ = self.change(Runtime::commit);
        }
    }

    pub async fn take_in_exits(&self) -> Result<()> {
        let take_in = || {
            let mut runtime = self.lock();
            // A round can add a pidfd that is ready already. The bound keeps a storm from starving requests.
            if (0..16).take_while(|_| runtime.take_in()).count() > 0 {
                self.hand_on_work(&runtime);
            }
            runtime.runs.tree.settling().clone()
        };
        for id in take_in() {
            self.until(id, |runtime| Ok((!runtime.runs.tree.settling().contains(&id)).then_some(()))).await?;
            take_in();
        }
        Ok(())
    }

    /// Waits until `check` gives something. It is asked now, and after each change of the run or its items.
    pub async fn until<T>(&self, id: RunId, mut check: impl FnMut(&Runtime) -> Result<Option<T>>) -> Result<T> {
        loop {
            match self.peek(|runtime| check(runtime).map(|found| found.ok_or_else(|| runtime.runs.changes_of(id))))? {
                Ok(value) => return Ok(value),
                Err(Some(changes)) => self.unless_leaving(changes.notified()).await?,
                Err(None) => return Err(Code::NotFound.error(format!("run {id} is no longer open"))),
            }
        }
    }

    /// Waits until a run's committed record passes `test`, and gives the run.
    pub async fn until_run(&self, id: RunId, test: impl Fn(&Record) -> bool) -> Result<Run> {
        self.until(id, |runtime| {
            (runtime.is_recorded(id) && test(&*runtime.record(id)?)).then(|| runtime.view(id)).transpose()
        })
        .await
    }

    /// Waits until `check` gives something. It is asked now, and after each commit that has an event.
    pub async fn until_event<T>(&self, check: impl Fn(&Runtime) -> Result<Option<T>>) -> Result<T> {
        let mut events = self.peek(|runtime| runtime.commits.feed.subscribe());
        loop {
            match self.peek(&check)? {
                Some(value) => return Ok(value),
                None => self.unless_leaving(events.changed()).await?.map_err(|_| leaving())?,
            }
        }
    }

    /// Waits until a keeper has greeted, or none can.
    pub async fn until_keeper(&self) -> Result<()> {
        let changed = self.peek(|runtime| runtime.link.changed.clone());
        self.unless_leaving(changed.notified()).await?;
        self.peek(|runtime| runtime.link.check())
    }

    /// Waits for as long as the keeper is hung or cannot be started.
    pub async fn until_keeper_works(&self) -> Result<()> {
        let changed = self.peek(|runtime| runtime.link.changed.clone());
        while self.peek(|runtime| runtime.link.check().is_err()) {
            self.unless_leaving(changed.notified()).await?;
        }
        Ok(())
    }

    /// Holds a refusal back while the commit that failed could still take effect after a crash.
    pub async fn until_no_doubt(&self) -> Result<()> {
        let undone = async {
            let mut backoff = Backoff::default();
            while self.peek(|runtime| runtime.commits.store.is_in_doubt()) {
                backoff.pause().await;
            }
        };
        timeout(DOUBT_PATIENCE, undone).await.map_err(|_| {
            Code::Internal.error("a commit failed and cannot be undone yet, so this request may still take effect")
        })
    }

    /// Makes a call to the keeper about `run`. If the keeper dies before it answers, that is `daemon_unreachable`.
    pub async fn ask(
        &self,
        run: RunId,
        make: impl FnOnce(u64) -> Request,
        bytes: &[u8],
        fds: Vec<SharedFd>,
    ) -> Result<Reply> {
        let reply = self.change(|runtime| runtime.link.call(run, make, bytes.to_vec(), fds))?;
        let died = |_| Code::DaemonUnreachable.error("the keeper died before it answered; try again");
        self.unless_leaving(reply).await?.map_err(died)?
    }

    /// Sends the keeper a request that has no answer.
    pub fn tell(&self, request: Request, fds: Vec<SharedFd>) {
        self.change(|runtime| runtime.link.send(request, Vec::new(), fds));
    }

    /// Ends every wait, and then the daemon.
    pub fn leave(&self) {
        // Clients tell a daemon that was stopped from one that died by the socket being gone.
        let _ = std::fs::remove_file(self.lock().home.socket());
        self.leaving.send_replace(true);
    }

    /// Completes once the daemon is on its way out.
    pub async fn left(&self) {
        let _ = self.leaving.subscribe().wait_for(|leaving| *leaving).await;
    }

    pub async fn unless_leaving<T>(&self, wait: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            value = wait => Ok(value),
            () = self.left() => Err(leaving()),
        }
    }

    /// Sleeps until the kernel has news, for ever.
    pub async fn drive(self: Arc<Self>) -> io::Result<()> {
        let news = reactor::register(&self.lock().watch, Interest::READABLE)?;
        // When the chores begin even if there has been no lull.
        let mut due = None;
        loop {
            let busy = self.lock().take_in();
            if busy {
                // Whoever waits for the events that were just committed gets them first.
                yield_now().await;
            }
            let (has_work, has_chores) = self.peek(|runtime| (runtime.has_work(), runtime.has_chores()));
            due = has_chores.then(|| due.unwrap_or_else(|| Instant::now() + CHORES_WAIT));
            if has_work || due.is_some_and(|due| due <= Instant::now()) {
                self.lock().work();
                yield_now().await;
            } else if !busy {
                tokio::select! {
                    ready = news.readable() => ready?.clear_ready(),
                    () = self.work.notified() => {}
                    () = self.chores.notified(), if due.is_none() => {}
                    () = sleep(LULL), if due.is_some() => due = Some(Instant::now()),
                }
            }
        }
    }
}
