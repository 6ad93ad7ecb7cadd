//! The memory, pids, cpu and freezer controllers.
//!
//! They are set through cgroups-rs, built directly on our directory. They are read here, because
//! that crate's statistics turn an error into 0.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use cgroups_rs::fs::MaxValue;
use cgroups_rs::fs::cpu::CpuController;
use cgroups_rs::fs::freezer::FreezerController;
use cgroups_rs::fs::memory::MemController;
use cgroups_rs::fs::pid::PidController;
use rustix::fs::CWD;

use super::group::{AGENTS, Group};
use super::label;
use super::walk::{open_in, or_gone, walk};

/// The kernel's default period, and the longest and the shortest time that it takes, in microseconds.
const CPU_PERIOD: u64 = 100_000;
const CPU_PERIOD_MAX: u64 = 1_000_000;
const CPU_QUOTA_MIN: u64 = 1_000;
/// More than any host has, and less than the kernel's largest quota.
pub const CPUS_MAX: f64 = 1e6;
/// `PID_MAX_LIMIT`: the kernel refuses a higher cap, which could never be reached.
const PIDS_MAX: u32 = 1 << 22;

/// The most that a cgroup may use. None is no limit.
#[derive(Clone, Copy, Debug)]
pub struct Caps {
    /// In bytes.
    pub memory: Option<u64>,
    pub cpus: Option<f64>,
    pub pids: Option<u32>,
}

/// What a cgroup has used. None is a figure that the kernel did not give.
#[derive(Clone, Copy, Debug)]
pub struct Counters {
    pub cpu_usec: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub memory_peak_bytes: Option<u64>,
    pub pids_peak: Option<u64>,
    pub pids_denied: Option<u64>,
}

/// The controllers that vigil can use below one root.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Controllers {
    pub memory: bool,
    pub cpu: bool,
    pub pids: bool,
}

impl Controllers {
    /// The controllers that `dir` could give to the cgroups below it.
    pub fn offered(dir: &Path) -> io::Result<Self> {
        Self::listed_in(&dir.join("cgroup.controllers"))
    }

    /// The same for a `dir` that may not exist yet. A new cgroup passes nothing down.
    pub fn expected(dir: &Path) -> io::Result<Self> {
        Self::offered(dir).or_else(|_| Self::listed_in(&dir.with_file_name("cgroup.subtree_control")))
    }

    fn listed_in(file: &Path) -> io::Result<Self> {
        let listed = fs::read_to_string(file)?;
        let has = |name| listed.split_whitespace().any(|found| found == name);
        Ok(Self { memory: has("memory"), cpu: has("cpu"), pids: has("pids") })
    }

    /// Enables what the host offers in `root` and in its `agents/`, and says what that was.
    pub fn enable(root: &Path) -> io::Result<Self> {
        let agents = root.join(AGENTS);
        fs::create_dir_all(&agents)?;
        // A root with processes of its own refuses. Supervision needs no controller, so go on without.
        if let Err(error) = Self::offered(root)?.pass_down(root) {
            tracing::warn!(root = %root.display(), %error, "cannot enable controllers, so limits are unsupported");
        }
        let enabled = Self::offered(&agents)?;
        enabled.pass_down(&agents)?;
        Ok(enabled)
    }

    /// Each controller's name, and whether it is here.
    pub fn each(self) -> [(&'static str, bool); 3] {
        [("memory", self.memory), ("cpu", self.cpu), ("pids", self.pids)]
    }

    /// Gives the cgroups below a new `<run>/` their own accounts.
    pub fn pass_down(self, dir: &Path) -> io::Result<()> {
        let words: String = self.each().iter().filter(|(_, has)| *has).flat_map(|(name, _)| ["+", name, " "]).collect();
        if words.is_empty() { Ok(()) } else { fs::write(dir.join("cgroup.subtree_control"), words) }
    }

    /// Writes `limits` to each of these controllers, and lifts the ones that are not given.
    pub fn write(self, dir: &Path, limits: Caps) -> io::Result<()> {
        if self.memory {
            limit_memory(dir, limits.memory)?;
        }
        if self.cpu {
            let (quota, period) = limits.cpus.and_then(cpu_max).unwrap_or((-1, CPU_PERIOD));
            on(dir, CpuController::new).set_cfs_quota_and_period(Some(quota), Some(period)).map_err(cause)?;
        }
        if self.pids {
            let most = limits.pids.map_or(MaxValue::Max, |pids| MaxValue::Value(pids.min(PIDS_MAX).into()));
            on(dir, PidController::new).set_pid_max(most).map_err(cause)?;
        }
        Ok(())
    }

    /// What `dir` and all below it have used. `cpu_time` is that figure, if it has been read already.
    pub fn usage(self, dir: &Path, cpu_time: Option<u64>) -> Counters {
        let figure = |has: bool, file, key| has.then(|| number(dir, file, key).ok()).flatten();
        Counters {
            cpu_usec: cpu_time.or_else(|| figure(true, "cpu.stat", "usage_usec ")),
            memory_bytes: figure(self.memory, "memory.current", ""),
            memory_peak_bytes: figure(self.memory, "memory.peak", ""),
            pids_peak: figure(self.pids, "pids.peak", ""),
            pids_denied: self.pids.then(|| forks_denied(dir).ok()).flatten(),
        }
    }

    /// Removes a subagent's cgroup, and leaves its parent's figures as they were.
    pub fn remove_subagent(self, group: &Group) -> io::Result<()> {
        let forgotten = (self.pids && !counts_upwards(group.dir())).then(|| forks_denied(group.dir()).ok()).flatten();
        group.remove()?;
        match (forgotten, group.dir().parent()) {
            (Some(denied @ 1..), Some(parent)) => {
                let earlier = label::denied(open_in(CWD, parent)?)?;
                label::write(parent, label::DENIED, &(earlier + denied).to_ne_bytes())
            }
            _ => Ok(()),
        }
    }
}

fn on<T>(dir: &Path, controller: fn(PathBuf, PathBuf, bool) -> T) -> T {
    controller(dir.to_owned(), dir.to_owned(), true)
}

/// Keeps the kind of the kernel's error, by which callers tell a cgroup that is gone.
fn cause(error: cgroups_rs::fs::error::Error) -> io::Error {
    match std::error::Error::source(&error).and_then(|source| source.downcast_ref::<io::Error>()) {
        Some(source) => io::Error::new(source.kind(), format!("{}: {source}", error.kind())),
        None => io::Error::other(error.to_string()),
    }
}

/// `memory.max` counts only what is resident, so a limited cgroup gets no swap. Where that cannot be set, the error
/// is `Unsupported`.
fn limit_memory(dir: &Path, bytes: Option<u64>) -> io::Result<()> {
    let controller = on(dir, MemController::new);
    let (resident, swapped) = bytes.map_or((-1, -1), |bytes| (bytes.try_into().unwrap_or(i64::MAX), 0));
    if dir.join("memory.swap.max").exists() {
        controller.set_memswap_limit(swapped).map_err(cause)?;
    } else if bytes.is_some() && fs::read_to_string("/proc/swaps").is_ok_and(|swaps| swaps.lines().count() > 1) {
        let reason = "this kernel does not account for swap, so the limit would not hold";
        return Err(io::Error::new(ErrorKind::Unsupported, reason));
    }
    controller.set_limit(resident).map_err(cause)
}

/// The quota and period that give `cpus`, where the kernel has them.
pub fn cpu_max(cpus: f64) -> Option<(i64, u64)> {
    let with = |period| ((cpus * period as f64).round() as i64, period);
    [CPU_PERIOD, CPU_PERIOD_MAX]
        .map(with)
        .into_iter()
        .find(|(quota, _)| *quota >= CPU_QUOTA_MIN as i64 && cpus <= CPUS_MAX)
}

/// The number after `key` on the first line of `file` that starts with it.
fn number(dir: &Path, file: &str, key: &str) -> io::Result<u64> {
    number_in(CWD, &dir.join(file), key)
}

fn number_in(dir: impl AsFd, file: &Path, key: &str) -> io::Result<u64> {
    read_number(&open_in(dir, file)?.into(), file, key)
}

fn read_number(open: &fs::File, file: &Path, key: &str) -> io::Result<u64> {
    let mut text = [0; 1024];
    let length = open.read_at(&mut text, 0)?;
    let found =
        str::from_utf8(&text[..length]).ok().and_then(|text| text.lines().find_map(|line| line.strip_prefix(key)));
    found
        .and_then(|digits| digits.parse().ok())
        .ok_or_else(|| io::Error::new(ErrorKind::InvalidData, format!("no {key}figure in {}", file.display())))
}

/// Kernels with `pids.events.local` count a refusal in the cgroup whose limit it was, and above.
/// Older ones count it only in the cgroup that forked.
fn counts_upwards(dir: &Path) -> bool {
    dir.join("pids.events.local").exists()
}

fn forks_denied(dir: &Path) -> io::Result<u64> {
    let here = number(dir, "pids.events", "max ")?;
    if counts_upwards(dir) {
        return Ok(here);
    }
    let mut total = 0_u64;
    let count = |dir: BorrowedFd<'_>| {
        // A cgroup without the controller has no such file. Its forks are counted above it.
        let own = or_gone(number_in(dir, "pids.events".as_ref(), "max "))?;
        total = total.saturating_add(own).saturating_add(label::denied(dir)?);
        Ok(())
    };
    walk(dir, count, |_, _| Ok(())).map(|()| total)
}

/// The microseconds of CPU time that `dir` and all below it have used.
pub fn cpu_time(dir: &Path) -> io::Result<u64> {
    number(dir, "cpu.stat", "usage_usec ")
}

/// The same from an open `cpu.stat`.
pub fn cpu_time_in(open: &fs::File) -> io::Result<u64> {
    read_number(open, "cpu.stat".as_ref(), "usage_usec ")
}

/// To give one cgroup's CPU time, the kernel walks a list of its siblings that have run since they were last read.
/// Reading their parent empties that list, so that idle runs add nothing to another's exit.
pub fn flush_cpu_times(parent: &Path) {
    let _ = cpu_time(parent);
}

/// How many processes in and below `dir` the kernel killed for memory. Without the controller, none.
pub fn oom_kills(dir: &Path) -> io::Result<u64> {
    match number(dir, "memory.events", "oom_kill ") {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(0),
        result => result,
    }
}

/// Asks the kernel to freeze or thaw `dir`. `cgroup.events` tells when that is done.
pub fn freeze(dir: &Path, frozen: bool) -> io::Result<()> {
    let controller = on(dir, FreezerController::new);
    if frozen { controller.freeze() } else { controller.thaw() }.map_err(cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_cpu_share_gets_a_longer_period() {
        assert_eq!(cpu_max(1.5), Some((150_000, 100_000)));
        assert_eq!(cpu_max(0.002), Some((2_000, 1_000_000)));
        for cpus in [0.0001, 0.0, -1.0, f64::NAN, f64::INFINITY] {
            assert_eq!(cpu_max(cpus), None, "{cpus}");
        }
    }
}
