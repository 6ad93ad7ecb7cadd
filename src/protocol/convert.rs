//! Conversions between the API's types and the plain ones of `linux`.

use super::api::{Limits, Process, Rlimit, Text, TtySize, Usage};
use crate::linux::cgroup::controllers::{Caps, Counters};
use crate::linux::process::{Description, OpenFiles};
use crate::linux::terminal::WindowSize;

impl From<Limits> for Caps {
    fn from(Limits { memory, cpus, pids }: Limits) -> Self {
        Self { memory: memory.map(|size| size.0), cpus, pids }
    }
}

impl From<Counters> for Usage {
    fn from(Counters { cpu_usec, memory_bytes, memory_peak_bytes, pids_peak, pids_denied }: Counters) -> Self {
        Self { cpu_usec, memory_bytes, memory_peak_bytes, pids_peak, pids_denied }
    }
}

impl From<Description> for Process {
    fn from(Description { pid, parent_pid, command }: Description) -> Self {
        Self { pid, parent_pid, command: command.into_iter().map(Text).collect() }
    }
}

impl From<OpenFiles> for Rlimit {
    fn from(OpenFiles { soft, hard }: OpenFiles) -> Self {
        Self { soft, hard }
    }
}

impl From<WindowSize> for TtySize {
    fn from(WindowSize { rows, cols }: WindowSize) -> Self {
        Self { rows, cols }
    }
}

impl From<TtySize> for WindowSize {
    fn from(TtySize { rows, cols }: TtySize) -> Self {
        Self { rows, cols }
    }
}
