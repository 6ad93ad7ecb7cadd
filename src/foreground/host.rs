//! The program that started a `vigil wrap`, and what the daemon is told of it.

use std::future::pending;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::Duration;

use futures_util::future::select_all;
use rustix::process::getppid;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::api::{Exit, Result, Run, RunId, Signal, WrapReport};
use crate::client::{Client, Request, Retry, run_path};
use crate::linux::pidfd::Pidfd;
use crate::linux::{process, reactor};

/// How long a signal is held back for the daemon to record it as a cancel.
const CANCEL_PATIENCE: Duration = Duration::from_secs(1);

/// This process's parent. If that only handed its own pipes down, as `sh -c` and `npx` do, then its parent too.
pub struct Host(Vec<(u32, AsyncFd<OwnedFd>)>);

/// The pipes or sockets that are a process's stdin and stdout.
fn channels(process: &str) -> Option<[(u64, u64); 2]> {
    let channel = |fd| {
        let file = std::fs::metadata(format!("/proc/{process}/fd/{fd}")).ok()?;
        (file.file_type().is_fifo() || file.file_type().is_socket()).then(|| (file.dev(), file.ino()))
    };
    Some([channel(0)?, channel(1)?])
}

impl Host {
    /// A parent outside this pid namespace cannot be watched, and never counts as dead.
    pub fn find() -> std::io::Result<Self> {
        let (own, mut chain) = (channels("self"), Vec::new());
        let mut next = getppid().map(|pid| pid.as_raw_pid() as u32);
        while let Some(pid) = next.filter(|pid| *pid > 0) {
            let Some(pidfd) = Pidfd::open(pid)? else { break };
            let hands_down = own.is_some() && channels(&pid.to_string()) == own;
            next = hands_down.then(|| process::stat_of(&pidfd, pid).ok()?).flatten().map(|stat| stat.ppid as u32);
            chain.push((pid, reactor::register(pidfd, Interest::READABLE)?));
        }
        Ok(Self(chain))
    }

    pub fn has_pid(&self, pid: u32) -> bool {
        self.0.iter().any(|(own, _)| *own == pid)
    }

    /// A process closes its files before its pidfd shows its end, but after it is marked as exiting.
    pub fn is_dying(&self) -> bool {
        // `hidepid` shows nothing of another user's process.
        let is_visible = |pid| process::stat(pid).is_ok_and(|stat| stat.is_some());
        self.0
            .iter()
            .any(|(pid, pidfd)| process::is_dying(*pid) && is_visible(*pid) || super::relay::is_readable(pidfd))
    }

    /// Whether it is known to have exited with 0.
    pub fn has_succeeded(&self) -> bool {
        self.0.iter().filter(|(_, pidfd)| super::relay::is_readable(pidfd)).any(|(pid, pidfd)| {
            let exit = pidfd.get_ref().try_clone().and_then(|pidfd| process::exit_of(&pidfd.into(), *pid));
            matches!(exit, Ok(Some(Exit::Code(0))))
        })
    }

    pub async fn died(&self) {
        if self.0.is_empty() {
            return pending().await;
        }
        let _ = select_all(self.0.iter().map(|(_, pidfd)| Box::pin(pidfd.readable()))).await;
    }
}

pub async fn report(client: &Client, run: RunId, report: WrapReport) -> Result<Run> {
    client.call(Request::post(run_path(&run.to_string(), "/wrap")).json(&report)?.retry(Retry::Safe)).await
}

pub fn is_cancel(signal: Signal) -> bool {
    matches!(signal.0, libc::SIGTERM | libc::SIGINT | libc::SIGHUP)
}

/// Call this before a signal is passed on. One that asks the command to end makes that end a stop, and not a crash.
pub async fn note_signal(client: &Client, run: RunId, signal: Signal) {
    if is_cancel(signal) {
        let _ = tokio::time::timeout(CANCEL_PATIENCE, report(client, run, WrapReport::Cancelled)).await;
    }
}
