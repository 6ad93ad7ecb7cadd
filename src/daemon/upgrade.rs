//! Moving the daemon and the keeper to a new binary.
//!
//! The new binary shows that it can do the daemon's work, the keeper checks it and moves, and then
//! the daemon executes it. A stop at any step leaves two processes that work together. To the new
//! daemon this is a recovery like any other, except that its socket never closed.

use std::convert::Infallible;
use std::env;
use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::sync::Mutex;

use super::LockAndSocket;
use super::link::SharedFd;
use super::runtime::Runtime;
use super::server::Users;
use super::shared::Daemon;
use crate::api::{Code, Error, Result};
use crate::config::Config;
use crate::crash::crash_point;
use crate::home::Home;
use crate::lifecycle::RunId;
use crate::linux::{reexec, signals, systemd};
use crate::protocol::keeper::{Reply, Request};
use crate::store::Store;

/// `PID LOCK LISTENER`. It is no `VIGIL_*` variable, since those are passed on to other processes.
const INHERITED: &str = "_VIGIL_SEAT";
/// What a check that passed prints. Any program can exit with 0.
const PASSED: &str = "the database and the configuration are readable";
/// The check reads the whole database.
const PATIENCE: Duration = Duration::from_secs(120);
/// Output flows for this long between the keeper's move and the daemon's, so that their pauses do not add up.
const BREATH: Duration = Duration::from_millis(10);
/// How many keepers may die of being asked.
const ATTEMPTS: usize = 3;

static UNDER_WAY: Mutex<()> = Mutex::const_new(());

/// Where this binary was installed. The kernel's name for it follows a rename, so it is read at the start.
static INSTALLED: LazyLock<PathBuf> = LazyLock::new(|| {
    let path = env::current_exe().unwrap_or_default();
    path.as_os_str().as_bytes().strip_suffix(b" (deleted)").map_or(path.clone(), |path| OsStr::from_bytes(path).into())
});

/// The lock and the socket that the daemon which executed this one left open.
pub fn inherited() -> Option<(OwnedFd, UnixListener)> {
    LazyLock::force(&INSTALLED);
    let numbers: Vec<i32> =
        env::var(INHERITED).ok()?.split(' ').map(|number| number.parse().ok()).collect::<Option<_>>()?;
    let [pid, lock, listener] = numbers[..] else {
        return None;
    };
    (pid as u32 == std::process::id()).then_some(())?;
    crash_point!("daemon.upgrade.executed");
    Some((reexec::inherit(lock).ok()?, reexec::inherit(listener).ok()?.into()))
}

/// The new binary's side of the check. It changes nothing, and gives the words to print.
pub fn check(home: &Home) -> Result<&'static str> {
    Users::new(&Config::load(home)?.access)?;
    Store::verify(&home.database())?;
    Ok(PASSED)
}

/// Returns only if the daemon stays as it is.
pub async fn to(daemon: &Daemon, path: &Path) -> Result<Infallible> {
    let refuse = |code: Code, why: String| {
        code.error(format!("cannot upgrade to {}: {why}; the running daemon stays", path.display()))
    };
    if !path.is_absolute() {
        return Err(refuse(Code::Invalid, "the path must be absolute".into()));
    }
    let _alone = UNDER_WAY.try_lock().map_err(|_| refuse(Code::AgentBusy, "another upgrade is under way".into()))?;
    // From here on it is one file, whatever is renamed over the path.
    let binary = Arc::new(reexec::open_binary(path).map_err(|error| refuse(Code::Invalid, error.to_string()))?);
    let steps = async {
        try_out(binary.as_fd(), &daemon.peek(|runtime| runtime.home.clone())).await?;
        crash_point!("daemon.upgrade.checked");
        commit(daemon).await?;
        move_keeper(daemon, binary.clone()).await?;
        crash_point!("daemon.upgrade.keeper-moved");
        tokio::time::sleep(BREATH).await;
        commit(daemon).await?;
        tracing::info!(binary = %path.display(), "upgrading");
        execute(&daemon.lock_and_socket, binary.as_fd())
    };
    steps.await.map_err(|error: Error| refuse(error.code, error.message))
}

/// Commits all that is known, does `last`, and with nothing in between executes the daemon's own binary.
pub async fn start_over(daemon: &Daemon, last: impl FnOnce(&Runtime) -> Result<()>) -> Result<Infallible> {
    let _alone = UNDER_WAY.lock().await;
    let binary = reexec::own_binary().map_err(super::failed("open the daemon's binary"))?;
    commit(daemon).await?;
    daemon.peek(last)?;
    execute(&daemon.lock_and_socket, binary.as_fd())
}

/// Upgrades to whatever is installed now, which also reads the configuration again.
pub async fn on_hangup(daemon: &Daemon) {
    let Err(error) = to(daemon, &INSTALLED).await;
    tracing::error!("{error}");
}

async fn try_out(binary: BorrowedFd<'_>, home: &Home) -> Result<()> {
    let mut command = tokio::process::Command::new(format!("/proc/self/fd/{}", binary.as_raw_fd()));
    command.arg0("vigil").args(["keeper", "--check-daemon"]).env("VIGIL_HOME", home.dir());
    let output = tokio::time::timeout(PATIENCE, command.stdin(Stdio::null()).kill_on_drop(true).output())
        .await
        .map_err(|_| Code::Invalid.error("its check hangs"))?
        .map_err(|error| Code::Invalid.error(format!("it does not start: {error}")))?;
    if output.status.success() && output.stdout.trim_ascii() == PASSED.as_bytes() {
        return Ok(());
    }
    let said = String::from_utf8_lossy(&output.stderr);
    Err(Code::Invalid.error(match said.trim().strip_prefix("vigil: ") {
        Some(reason) => reason.to_owned(),
        None => {
            let first = said.lines().next().map(|line| format!(": {line}")).unwrap_or_default();
            format!("it is not vigil, or does not run here ({}{first})", output.status)
        }
    }))
}

/// What is only in memory would not reach the next daemon, and an older one would not finish a large cascade.
async fn commit(daemon: &Daemon) -> Result<()> {
    let step = |runtime: &mut Runtime| match runtime.closing {
        true => Err(Code::NotRunning.error("vigil is shutting down")),
        false if runtime.commits.backlog().is_empty() => {
            runtime.commit().map(|()| runtime.commits.backlog().is_empty())
        }
        false => runtime.write_backlog().map(|()| false),
    };
    while !daemon.change(step)? {
        tokio::task::yield_now().await;
    }
    Ok(())
}

async fn move_keeper(daemon: &Daemon, binary: SharedFd) -> Result<()> {
    let mut why = String::new();
    for _ in 0..ATTEMPTS {
        // The call is about no run, so any id does.
        match daemon.ask(RunId(0), |call| Request::Upgrade { call }, &[], vec![binary.clone()]).await {
            Ok(Reply::Upgraded(_)) => return Ok(()),
            Ok(Reply::Refused { reason }) => return Err(Code::Invalid.error(reason)),
            Ok(other) => why = format!("the keeper answered {other:?}"),
            Err(error) if error.code == Code::KeeperUnreachable => return Err(error),
            Err(error) => why = error.message,
        }
    }
    // Not `daemon_unreachable`, which a client takes for the daemon's own departure.
    Err(Code::Internal.error(why))
}

fn execute(own: &LockAndSocket, binary: BorrowedFd<'_>) -> Result<Infallible> {
    let (lock, listener) = (own.lock(), own.listener());
    let kept = [lock.as_fd(), listener.as_fd()];
    let numbers = format!("{} {} {}", std::process::id(), kept[0].as_raw_fd(), kept[1].as_raw_fd());
    let variables = env::vars_os().filter(|(name, _)| name != INHERITED).chain([(INHERITED.into(), numbers.into())]);
    let (args, variables): (Vec<_>, _) = (env::args_os().collect(), reexec::environment(variables));
    systemd::reloading();
    // A second reload must not kill the new program before that has a handler.
    let Err(error) = signals::ignoring_hangup(|| reexec::replace(binary, &args, &variables, &kept));
    systemd::ready();
    Err(Code::Internal.error(format!("the keeper has moved, but the daemon cannot execute it: {error}")))
}
