//! The daemon: it owns the database, decides every state and answers the API. It may die at any time.

mod act;
mod api;
mod auth;
mod budget;
mod cgroups;
mod commit;
mod exit_files;
mod follow;
mod link;
mod metrics;
mod notify;
mod own_files;
mod prune;
mod queues;
mod removal;
mod runs;
mod runtime;
mod server;
mod shared;
mod stdio;
mod turn;
pub mod upgrade;
mod watch;

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::signal::unix::{SignalKind, signal};

use crate::api::{Code, Error, Result};
use crate::config::Config;
use crate::home::{DAEMON_TAKEN, Home};
use crate::linux::{attributes, process, reexec, socket, systemd};
use runtime::Runtime;
use server::Users;
use shared::Daemon;

/// What makes a process the home's daemon. An upgrade keeps both open, so no client is ever refused.
pub struct LockAndSocket {
    lock: Mutex<OwnedFd>,
    listener: Mutex<UnixListener>,
}

impl LockAndSocket {
    fn lock(&self) -> MutexGuard<'_, OwnedFd> {
        self.lock.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn listener(&self) -> MutexGuard<'_, UnixListener> {
        self.listener.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A failure of the daemon's own work, which no request waits for.
fn failed(what: &str) -> impl Fn(io::Error) -> Error {
    move |error| Code::Internal.error(format!("cannot {what}: {error}"))
}

/// The answer to a request that a system call failed. A shortage gets a code that tells the client to try again.
fn refusal(what: &str, error: &io::Error) -> Error {
    let code = match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) => Code::AtCapacity,
        Some(libc::ENOSPC | libc::EDQUOT) => Code::StorageFull,
        _ => Code::Internal,
    };
    code.error(format!("cannot {what}: {error}"))
}

/// Runs the home's daemon until it is asked to stop.
pub fn run(home: Home) -> Result<()> {
    reexec::restore_name();
    home.create()?;
    let (lock, listener) = match upgrade::inherited() {
        Some((lock, listener)) => (lock, Some(listener)),
        None => {
            let taken = || Code::AgentBusy.error(format!("{DAEMON_TAKEN} for {}", home.dir().display()));
            (home.try_lock("daemon")?.ok_or_else(taken)?.into(), None)
        }
    };
    crate::diagnostics::init(&home);
    process::raise_open_files().map_err(failed("raise the descriptor limit"))?;
    attributes::ask_for_short_turns();
    let config = Config::load(&home)?;
    let users = Users::new(&config.access)?;
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed("start the runtime"))?;
    runtime.block_on(serve(home, config, users, lock, listener))
}

async fn serve(home: Home, config: Config, users: Users, lock: OwnedFd, listener: Option<UnixListener>) -> Result<()> {
    // A signal that comes during recovery waits for the end of it.
    let handle = |kind| signal(kind).map_err(failed("handle signals"));
    let (mut term, mut interrupt, mut hangup) =
        (handle(SignalKind::terminate())?, handle(SignalKind::interrupt())?, handle(SignalKind::hangup())?);
    // A file size limit then fails a commit, as a full disk does, and does not kill the daemon.
    let _too_large = handle(SignalKind::from_raw(libc::SIGXFSZ))?;
    let runtime = Runtime::recover(home.clone(), config, listener.is_some())?;
    let listener =
        listener.map_or_else(|| socket::listen(&home.socket()), Ok).map_err(failed("listen on vigil.sock"))?;
    let daemon = Arc::new(Daemon::new(runtime, LockAndSocket { lock: lock.into(), listener: listener.into() }));
    removal::attend(&daemon);
    follow::attend(&daemon);
    let server = server::start(&daemon, users).map_err(failed("serve the API"))?;
    let mut driver = tokio::spawn(daemon.clone().drive());
    tokio::spawn(feed_watchdog());
    tokio::spawn(own_files::look_after(daemon.clone(), server.clone()));
    tokio::spawn(prune::enforce_retention(daemon.clone()));
    let notifier = notify::Notifier::start(&daemon);
    daemon.change(|runtime| runtime.link.begin_serving());
    systemd::ready();
    tracing::info!(version = crate::VERSION, "the daemon is ready");
    process::give_back_memory();
    loop {
        tokio::select! {
            _ = term.recv() => break,
            _ = interrupt.recv() => break,
            () = daemon.left() => break,
            _ = hangup.recv() => upgrade::on_hangup(&daemon).await,
            // Serving on without it would show dead runs as live. The keeper starts another daemon.
            ended = &mut driver => return Err(Code::Internal.error(format!("the daemon stopped watching its runs: {ended:?}"))),
        }
    }
    systemd::stopping();
    daemon.leave();
    server.finish().await;
    notifier.finish(&daemon).await;
    daemon.change(Runtime::depart);
    tracing::info!("the daemon has stopped");
    Ok(())
}

/// Only a unit with `WatchdogSec=` pays for this timer.
async fn feed_watchdog() {
    if let Some(period) = systemd::watchdog() {
        loop {
            systemd::pet_watchdog();
            tokio::time::sleep(period).await;
        }
    }
}
