//! A test's own handle on a process.

use std::fs;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::{patience, readable, until};

/// A pidfd. Dropping it does nothing to the process.
#[derive(Debug)]
pub struct Process {
    pub pid: u32,
    fd: OwnedFd,
}

impl Process {
    /// None means that no process has this pid.
    pub fn try_open(pid: u32) -> Option<Self> {
        let fd = pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()?;
        Some(Self { pid, fd })
    }

    #[track_caller]
    pub fn open(pid: u32) -> Self {
        Self::try_open(pid).unwrap_or_else(|| panic!("process {pid} is gone"))
    }

    /// A zombie is not alive.
    pub fn is_alive(&self) -> bool {
        !readable(&self.fd, Duration::ZERO)
    }

    /// Does nothing to a process that has ended.
    pub fn signal(&self, signal: Signal) {
        let _ = pidfd_send_signal(&self.fd, signal);
    }

    /// Sends KILL, and waits for the end.
    #[track_caller]
    pub fn kill(&self) {
        self.signal(Signal::KILL);
        self.wait();
    }

    /// Sends STOP, and waits until it has taken effect.
    #[track_caller]
    pub fn suspend(&self) {
        self.signal(Signal::STOP);
        until("the process to stop", || self.status("State").is_none_or(|state| state.starts_with(['T', 'Z'])));
    }

    #[track_caller]
    pub fn wait(&self) {
        assert!(self.ends(), "process {} did not end", self.pid);
    }

    pub(super) fn ends(&self) -> bool {
        readable(&self.fd, patience())
    }

    /// Whether its parent has collected its status.
    pub fn is_reaped(&self) -> bool {
        !self.is_alive() && pidfd_send_signal(&self.fd, Signal::CONT).is_err()
    }

    /// A field of `/proc/PID/status`.
    pub fn status(&self, key: &str) -> Option<String> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).ok()?;
        status.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim().to_owned()))
    }

    /// What each open descriptor refers to, in order of number.
    pub fn descriptors(&self) -> Vec<(u32, String)> {
        let described = |entry: fs::DirEntry| {
            Some((entry.file_name().to_str()?.parse().ok()?, fs::read_link(entry.path()).ok()?.display().to_string()))
        };
        let mut found: Vec<_> =
            fs::read_dir(format!("/proc/{}/fd", self.pid)).unwrap().flatten().filter_map(described).collect();
        found.sort();
        found
    }

    /// How many descriptors it has, without the files of live runs that the daemon opens when it finds a quiet moment.
    pub fn steady_descriptors(&self) -> usize {
        let is_for_an_exit =
            |path: &str| ["/stat", "/cgroup.events", "/cpu.stat"].iter().any(|end| path.ends_with(end));
        self.descriptors().iter().filter(|(_, path)| !is_for_an_exit(path)).count()
    }
}

/// Whether a pidfd gives the status of a process that has been reaped, as from Linux 6.15.
pub fn kernel_keeps_statuses() -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    release.split(|c: char| !c.is_ascii_digit()).take(2).map(|part| part.parse::<u32>().unwrap()).ge([6, 15])
}
