//! A local run's main process, reached through the kernel, so that no daemon is needed.

use std::path::PathBuf;

use procfs::FromRead;
use tokio::io::Interest;

use crate::api::{Exit, Run, Signal};
use crate::linux::cgroup::{group, mount};
use crate::linux::pidfd::Pidfd;
use crate::linux::{process, reactor, suspension};

pub struct MainProcess {
    pub pid: u32,
    pidfd: Pidfd,
    cgroup: PathBuf,
}

impl MainProcess {
    /// None if it is gone, or if the daemon's pids mean nothing in this namespace.
    pub fn open(run: &Run) -> Option<Self> {
        let pid = run.pid?;
        let pidfd = Pidfd::open(pid).ok()??;
        let inside = group::runs_in(&mount::membership(pid).ok()?).next() == Some(run.id);
        let leads = process::stat_of(&pidfd, pid).ok()??.session == pid as i32;
        (inside && leads).then_some(Self { pid, pidfd, cgroup: run.cgroup.clone()?.0.into() })
    }

    /// False if this process may not signal it.
    pub fn signal(&self, signal: Signal) -> bool {
        self.pidfd.signal(signal).is_ok()
    }

    /// Signals its process group, as a terminal would. A pidfd can do that itself only from Linux 6.9.
    pub fn signal_group(&self, signal: Signal) -> bool {
        let others = group::pids_below(&self.cgroup).unwrap_or_default().into_iter().filter(|pid| *pid != self.pid);
        // The leader comes first: a shell must have the signal by the time that it sees its child die of it.
        let reached = self.signal(signal);
        for (pid, pidfd) in others.filter_map(|pid| Some((pid, Pidfd::open(pid).ok()??))) {
            if process::stat_of(&pidfd, pid).is_ok_and(|stat| stat.is_some_and(|stat| stat.pgrp == self.pid as i32)) {
                let _ = pidfd.signal(signal);
            }
        }
        reached
    }

    pub fn ignores(&self, signal: i32) -> bool {
        let status = procfs::process::Status::from_file(format!("/proc/{}/status", self.pid));
        status.is_ok_and(|status| status.sigign >> (signal - 1) & 1 == 1)
    }

    pub fn is_stopped(&self) -> bool {
        suspension::is_stopped(&self.pidfd, self.pid).unwrap_or(false)
    }

    pub fn has_ended(&self) -> bool {
        self.pidfd.has_ended().unwrap_or(false)
    }

    pub async fn ended(&self) {
        if let Ok(watched) = reactor::register(&self.pidfd, Interest::READABLE) {
            let _ = watched.readable().await;
        }
    }

    /// Its result, where the kernel still has it. The keeper leaves it unreaped until a daemon has recorded it.
    pub fn exit(&self) -> Option<Exit> {
        self.has_ended().then(|| process::exit_of(&self.pidfd, self.pid).ok()?)?
    }
}
