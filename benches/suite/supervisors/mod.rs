//! What is measured: vigil, the kernel's floor, and the peers. All run the same job in numbered slots.

pub mod bare;
mod pm2;
pub mod pueue;
mod supervise;
mod supervisord;
pub mod systemd;
mod tmux;
pub mod vigil;

use anyhow::{Result, ensure};
use rustix::process::geteuid;

use crate::common::Process;
use crate::rig::{self, Site};

/// A running supervisor, and one client of it.
pub trait Supervisor {
    /// Runs the site's job once in each of `slots`, which hold no live job.
    fn start(&mut self, site: &Site, slots: &[usize]) -> Result<()>;

    /// The process that the job in `slot` reported as `pid`, which is a number of the job's own pid namespace.
    fn reported(&self, _site: &Site, _slot: usize, pid: u32) -> Result<Process> {
        Ok(Process::open(pid))
    }

    /// Gets ready for [`Self::told`], before the clock starts.
    fn listen(&mut self, _slot: usize) -> Result<()> {
        Ok(())
    }

    /// Returns as soon as the client knows that `job`, in `slot`, has ended.
    fn told(&mut self, slot: usize, job: &Process) -> Result<()>;

    /// What the supervisor says of `slot` when it is asked.
    fn status(&mut self, site: &Site, slot: usize) -> Result<Status>;

    /// The process that a user starts and talks to.
    fn server(&self) -> Result<Process>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Live,
    /// Ended or unheard of, with the exit code if it has one.
    NotLive(Option<i64>),
}

/// Starts a supervisor with room for a number of slots, or starts it again on the state that it left.
type Boot = fn(&Site, usize) -> Result<Box<dyn Supervisor>>;

/// A supervisor that can be started.
pub struct Kind {
    pub name: &'static str,
    /// How its client learns of an exit.
    pub way: &'static str,
    /// What must be on `PATH`.
    program: &'static str,
    /// A shell command that prints its version as the last word.
    version: &'static str,
    needs_root: bool,
    /// It is sampled in one round of this many.
    pub every: usize,
    pub boot: Boot,
}

impl Kind {
    const fn new(name: &'static str, way: &'static str, boot: Boot) -> Self {
        Self { name, way, program: name, version: "", needs_root: false, every: 1, boot }
    }

    const fn installed_as(self, program: &'static str, version: &'static str) -> Self {
        Self { program, version, ..self }
    }

    /// Fails, and says what to do, if it cannot run here.
    pub fn check(&self) -> Result<()> {
        let program = self.program;
        ensure!(rig::program(program).is_ok(), "{program} is not on PATH; docs/performance.md says how to install it");
        ensure!(!self.needs_root || geteuid().is_root(), "only root can make the namespaces that it runs in");
        Ok(())
    }

    pub fn version(&self, site: &Site) -> String {
        let printed = rig::output(site.confined("sh").args(["-c", self.version])).unwrap_or_default();
        printed.split_whitespace().last().unwrap_or("unknown").to_owned()
    }
}

pub static PIDFD: Kind = Kind::new("bare pidfd", "`poll` on a pidfd", bare::pidfd);
pub static SYNCED: Kind = Kind::new("bare pidfd + sync", "the same, then a 4 KiB write and `fdatasync`", bare::synced);
pub static INOTIFY: Kind = Kind::new("bare inotify", "inotify on `cgroup.events`", bare::inotify);
pub static PROCESS: Kind = Kind::new("vigil process", "`GET /v1/events`", vigil::process);
pub static POWER: Kind = Kind::new("vigil power", "the same, after a synced commit", vigil::power);

/// runit and s6 have no option that prints a version, so Debian's package database is asked.
pub static PEERS: [Kind; 7] = [
    Kind {
        needs_root: true,
        ..Kind::new("systemd", "its own bus, `systemd/private`", systemd::boot)
            .installed_as("systemd-run", "systemd-run --version | head -n 1 | tr -d '()'")
    },
    Kind::new("runit", "inotify on `supervise/`", supervise::runit).installed_as("runsvdir", "dpkg-query -W runit"),
    Kind::new("s6", "inotify on `supervise/`", supervise::s6).installed_as("s6-svscan", "dpkg-query -W s6"),
    Kind::new("supervisord", "inotify on its log", supervisord::boot)
        .installed_as("supervisord", "supervisord --version"),
    Kind::new("pm2", "its event bus, `pub.sock`", pm2::boot).installed_as("pm2", "pm2 --version"),
    Kind::new("tmux", "a control-mode client", tmux::boot).installed_as("tmux", "tmux -V"),
    Kind {
        every: 10,
        ..Kind::new("pueue", "its `callback`, into a FIFO", pueue::boot).installed_as("pueued", "pueued --version")
    },
];
