//! The engine as the daemon's tasks share it, and the task that drives it.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::io::Interest;
use tokio::sync::{Notify, watch};
use tokio::task::yield_now;
use tokio::time::sleep;

use super::Seat;
use super::engine::Engine;
use crate::api::{Code, Error, Result, Run};
use crate::lifecycle::RunId;
use crate::linux::reactor;
use crate::protocol::keeper::{Reply, Request};

/// Chores wait until the kernel has had no news for this long, so that they take no core from a client that was just woken.
const LULL: Duration = Duration::from_millis(1);
/// The longest that they wait for such a lull.
const CHORES_WAIT: Duration = Duration::from_millis(250);

/// All tasks are on one thread, so the lock is never contended, and an exit reaches its commit with no hop.
pub struct Daemon {
    engine: Mutex<Engine>,
    pub seat: Seat,
    chores: Notify,
    leaving: watch::Sender<bool>,
}

fn leaving() -> Error {
    Code::DaemonUnreachable.error("the daemon is stopping")
}

impl Daemon {
    pub fn new(engine: Engine, seat: Seat) -> Self {
        Self { engine: Mutex::new(engine), seat, chores: Notify::new(), leaving: watch::Sender::new(false) }
    }

    fn lock(&self) -> MutexGuard<'_, Engine> {
        // A panic aborts, so nobody is left to see the poison.
        self.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Uses the engine as it is.
    pub fn now<T>(&self, act: impl FnOnce(&mut Engine) -> T) -> T {
        let mut engine = self.lock();
        let value = act(&mut engine);
        if engine.has_chores() {
            self.chores.notify_one();
        }
        value
    }

    /// Uses the engine once it reflects every exit that a pidfd has shown. Each request starts here.
    pub async fn with<T>(&self, act: impl FnOnce(&mut Engine) -> Result<T>) -> Result<T> {
        let settling = self.now(|engine| {
            engine.catch_up();
            engine.settling().clone()
        });
        for id in settling {
            self.until(id, |engine| Ok((!engine.settling().contains(&id)).then_some(()))).await?;
        }
        self.now(act)
    }

    /// Waits until `check` gives something. It is asked now, and after each change of the run or its items.
    pub async fn until<T>(&self, id: RunId, mut check: impl FnMut(&mut Engine) -> Result<Option<T>>) -> Result<T> {
        loop {
            let changed =
                match self.now(|engine| check(engine).map(|found| found.ok_or_else(|| engine.changes_of(id))))? {
                    Ok(value) => return Ok(value),
                    Err(Some(changes)) => changes.notified_owned(),
                    Err(None) => return Err(Code::NotFound.error(format!("run {id} is no longer open"))),
                };
            tokio::select! {
                biased;
                () = changed => {}
                () = self.left() => return Err(leaving()),
            }
        }
    }

    /// Waits until a run's committed record passes `test`, and gives the run.
    pub async fn until_run(&self, id: RunId, test: impl Fn(&crate::store::Record) -> bool) -> Result<Run> {
        self.until(id, |engine| {
            (engine.is_recorded(id) && test(&*engine.record(id)?)).then(|| engine.view(id)).transpose()
        })
        .await
    }

    /// Makes a call to the keeper about `run`. If the keeper dies before it answers, that is `daemon_unreachable`.
    pub async fn ask(
        &self,
        run: RunId,
        make: impl FnOnce(u64) -> Request,
        bytes: &[u8],
        fds: &[BorrowedFd<'_>],
    ) -> Result<Reply> {
        let answer = self.now(|engine| engine.call(run, make, bytes, fds))?;
        tokio::select! {
            biased;
            reply = answer => reply.map_err(|_| Code::DaemonUnreachable.error("the keeper died before it answered; try again")),
            () = self.left() => Err(leaving()),
        }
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

    /// Sleeps until the kernel has news, for ever.
    pub async fn drive(self: Arc<Self>) -> io::Result<()> {
        let news = reactor::register(&*self.lock(), Interest::READABLE)?;
        // When the chores begin even if there has been no lull.
        let mut due = None;
        loop {
            let busy = self.lock().take_in();
            if busy {
                // Whoever waits for the events that were just committed gets them first.
                yield_now().await;
            }
            due = self.lock().has_chores().then(|| due.unwrap_or_else(|| Instant::now() + CHORES_WAIT));
            if due.is_some_and(|due| due <= Instant::now()) {
                self.lock().tidy();
                yield_now().await;
            } else if !busy {
                tokio::select! {
                    ready = news.readable() => ready?.clear_ready(),
                    () = self.chores.notified(), if due.is_none() => {}
                    () = sleep(LULL), if due.is_some() => due = Some(Instant::now()),
                }
            }
        }
    }
}
