//! Reaching a daemon on this machine: starting a missing one, or waiting for it to return.
//!
//! A daemon that stops on purpose removes its socket, and one that dies leaves it. That is how a follower
//! knows whether starting another would undo somebody's `daemon stop`.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use tokio::net::UnixStream;

use crate::api::{Code, Error, Result};
use crate::backoff::Backoff;
use crate::home::{self, Home};
use crate::linux::socket;
use crate::{sandbox, start};

/// How long an ordinary request waits for a daemon that was there before.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub(crate) enum Local {
    Home(Home, Starter),
    Socket(PathBuf),
}

/// How a missing daemon is started.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Starter {
    /// From this process's own binary, which is vigil.
    Itself,
    /// With `vigil daemon start`, since this process is some other program.
    Command,
}

/// What a caller does about a missing daemon, from the least patient to the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Approach {
    /// It never had one: start it, or fail at once.
    #[default]
    First,
    /// It had one: start it, or wait a while.
    Again,
    /// It follows something: replace a daemon that died, and wait for one that was stopped.
    Resume,
}

fn connect(path: &Path) -> io::Result<UnixStream> {
    let stream = socket::connect(path)?;
    stream.set_nonblocking(true)?;
    UnixStream::from_std(stream)
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset)
}

impl Local {
    pub(super) fn socket(&self) -> PathBuf {
        match self {
            Self::Home(home, _) => home.socket(),
            Self::Socket(path) => path.clone(),
        }
    }

    pub(super) async fn reach(&self, mut approach: Approach, autostart: bool) -> Result<UnixStream> {
        let (path, since, mut backoff) = (self.socket(), Instant::now(), Backoff::default());
        let (mut next_start, mut failed_start) = (since, None);
        loop {
            let error = match connect(&path) {
                Ok(stream) => return Ok(stream),
                Err(error) if is_absent(&error) => error,
                Err(error) => return Err(self.unreachable(&error)),
            };
            let stopped = approach == Approach::Resume && error.kind() == ErrorKind::NotFound;
            if stopped && self.is_shut_down() {
                return Err(Code::DaemonUnreachable.error("vigil was shut down; `vigil daemon start` starts it"));
            }
            if let Self::Home(home, starter) = self
                && autostart
                && !stopped
                && Instant::now() >= next_start
            {
                failed_start = starter.start(home).await.err();
                // A start costs far more than a connection, so the time between two doubles without bound.
                next_start = Instant::now() + since.elapsed();
                if failed_start.is_none() {
                    approach = approach.max(Approach::Again);
                    continue;
                }
            }
            if approach == Approach::First || (approach == Approach::Again && since.elapsed() > PATIENCE) {
                return Err(failed_start.unwrap_or_else(|| self.unreachable(&error)));
            }
            backoff.pause().await;
        }
    }

    /// Whether the keeper is gone as well, as after `daemon stop --all`, so that nothing is left to follow.
    fn is_shut_down(&self) -> bool {
        matches!(self, Self::Home(home, _) if socket::connect(&home.keeper_socket()).is_err_and(|error| is_absent(&error)))
    }

    fn unreachable(&self, error: &io::Error) -> Error {
        if let Some(refusal) = sandbox::refusal(&self.socket(), error) {
            return refusal;
        }
        let start = format!("; start one with `{} daemon start`", home::command("vigil").as_deref().unwrap_or("vigil"));
        let (code, advice) = match self {
            _ if error.kind() == ErrorKind::PermissionDenied => (Code::Forbidden, "; it belongs to another user"),
            _ if !is_absent(error) => (Code::DaemonUnreachable, ""),
            Self::Home(..) => (Code::DaemonUnreachable, start.as_str()),
            Self::Socket(_) => (Code::DaemonUnreachable, "; start its service, or check VIGIL_SOCKET"),
        };
        code.error(format!("no daemon answers on {}: {error}{advice}", self.socket().display()))
    }
}

impl Starter {
    pub(super) async fn start(self, home: &Home) -> Result<()> {
        match self {
            Self::Itself => {
                let home = home.clone();
                start::on_demand();
                in_thread(move || start::daemon(&home)).await
            }
            Self::Command => start_by_command(home).await,
        }
    }
}

/// The thread is joined, and not left in a pool, because `vigil exec` clones this process afterwards.
pub(super) async fn in_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (done, ended) = tokio::sync::oneshot::channel::<()>();
    let failed = |why: &dyn std::fmt::Display| Code::DaemonUnreachable.error(format!("cannot start a daemon: {why}"));
    let starting = std::thread::Builder::new().spawn(move || {
        let _done = done;
        work()
    });
    let starting = starting.map_err(|error| failed(&error))?;
    ended.await.ok();
    starting.join().map_err(|_| failed(&"its thread panicked"))?
}

async fn start_by_command(home: &Home) -> Result<()> {
    let mut command = tokio::process::Command::new("vigil");
    command.args(["daemon", "start"]).env("VIGIL_HOME", home.dir()).env(start::ON_DEMAND, "1").stdin(Stdio::null());
    let why = match command.env_remove("VIGIL_HOST").env_remove("VIGIL_SOCKET").output().await {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(error) => error.to_string(),
    };
    Err(Code::DaemonUnreachable.error(format!("`vigil daemon start` failed: {why}")))
}
