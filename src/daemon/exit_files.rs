//! The files that are read when a run ends, opened beforehand. Opening them would be a sixth of the time that a client waits.

use std::fs::File;
use std::io;

use super::budget::{Descriptors, Lease};
use crate::lifecycle::Exit;
use crate::linux::cgroup::controllers;
use crate::linux::cgroup::group::{Events, Group};
use crate::linux::pidfd::Pidfd;
use crate::linux::process;

/// Nothing depends on these: whatever they cannot tell is read in the ordinary way.
pub struct ExitFiles {
    stat: File,
    events: File,
    cpu: File,
    _lease: Lease,
}

impl ExitFiles {
    /// None unless descriptors are plentiful.
    pub fn open(budget: &Descriptors, pid: u32, main: &Pidfd, group: &Group) -> io::Result<Option<Self>> {
        let Some(_lease) = budget.lease_spare(3) else {
            return Ok(None);
        };
        let (stat, events) = (File::open(format!("/proc/{pid}/stat"))?, File::open(Events::file(group.dir()))?);
        let cpu = File::open(group.dir().join("cpu.stat"))?;
        Ok(main.owns_pid().then_some(Self { stat, events, cpu, _lease }))
    }

    /// The result of the main process, which has ended.
    pub fn exit(&self) -> Option<Exit> {
        process::exit_in(&self.stat)
    }

    pub fn events(&self) -> Option<Events> {
        Events::read_from(&self.events).ok()
    }

    pub fn cpu_time(&self) -> Option<u64> {
        controllers::cpu_time_in(&self.cpu).ok()
    }
}
