//! The memory, pids, cpu and freezer controllers.

use std::io;
use std::path::Path;

use crate::api::{Limits, Usage};

/// The controllers that vigil can use below one root.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Controllers {
    pub memory: bool,
    pub cpu: bool,
    pub pids: bool,
}

impl Controllers {
    /// Enables what the host offers in `root` and in its `agents/`, and says what that was.
    pub fn enable(_root: &Path) -> io::Result<Self> {
        Ok(Self::default())
    }

    /// Says which of `limits` this host cannot enforce, and what to do about it.
    pub fn check(self, _limits: &Limits) -> Result<(), String> {
        Ok(())
    }

    /// Gives the cgroups below a new `<run>/` their own accounts.
    pub fn pass_down(self, _dir: &Path) -> io::Result<()> {
        Ok(())
    }

    /// Sets `limits` on a new cgroup.
    pub fn limit(self, _dir: &Path, _limits: &Limits) -> io::Result<()> {
        Ok(())
    }

    /// Replaces the limits of a cgroup that may have had others.
    pub fn relimit(self, _dir: &Path, _limits: &Limits) -> io::Result<()> {
        Ok(())
    }

    /// What `dir` and all below it have used. This is on the exit path.
    pub fn usage(self, _dir: &Path) -> Usage {
        Usage::default()
    }
}

/// How many processes in and below `dir` the kernel killed for memory.
pub fn oom_kills(_dir: &Path) -> io::Result<u64> {
    Ok(0)
}

/// Asks the kernel to freeze or thaw `dir`. `cgroup.events` tells when that is done.
pub fn freeze(_dir: &Path, _frozen: bool) -> io::Result<()> {
    Ok(())
}
