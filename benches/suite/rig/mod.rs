//! The means of measuring: places to run things, jobs to kill, and fair ways to take turns.

mod feed;
mod pool;
mod sandbox;
mod site;

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use procfs::{CurrentSI, KernelStats};
use rustix::process::{Resource, getrlimit, setrlimit};

pub use feed::Feed;
pub use pool::{Pool, race};
pub use sandbox::Sandbox;
pub use site::{SLEEP, Site};

use crate::results::Sizes;
use crate::supervisors::Kind;

pub type Samples = Vec<Duration>;

/// What every row works with.
pub struct Rig {
    pub brief: bool,
    pub sizes: Sizes,
    /// The peers that take part.
    pub peers: Vec<&'static Kind>,
    sandbox: Sandbox,
    sites: Cell<usize>,
}

impl Rig {
    pub fn new(sandbox: Sandbox, brief: bool, sizes: Sizes, peers: Vec<&'static Kind>) -> Result<Self> {
        let mut files = getrlimit(Resource::Nofile);
        files.current = files.maximum;
        setrlimit(Resource::Nofile, files)?;
        Ok(Self { brief, sizes, peers, sandbox, sites: Cell::new(0) })
    }

    pub fn dir(&self) -> &Path {
        &self.sandbox.dir
    }

    /// A fresh directory and cgroup.
    pub fn site(&self, name: &str) -> Result<Site> {
        let name = format!("{}-{}", self.sites.replace(self.sites.get() + 1), name.replace(' ', "-"));
        Site::create(self.sandbox.dir.join(&name), self.sandbox.cgroup.join(&name))
    }
}

/// How many samples are thrown away before `samples` are kept.
fn warm_up(samples: usize) -> usize {
    samples.div_ceil(20)
}

/// Takes `rounds` samples of each contender after a warm-up. Every round has a new order.
pub fn interleave<T>(
    contenders: &mut [T],
    rounds: usize,
    mut sample: impl FnMut(&mut T) -> Result<Duration>,
) -> Result<Vec<Samples>> {
    let mut samples = vec![Samples::new(); contenders.len()];
    for round in 0..warm_up(rounds) + rounds {
        for turn in shuffled(contenders.len()) {
            let time = sample(&mut contenders[turn])?;
            samples[turn].extend((round >= warm_up(rounds)).then_some(time));
        }
    }
    Ok(samples)
}

fn shuffled(count: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..count).collect();
    fastrand::shuffle(&mut order);
    order
}

/// Waits a little for the machine to be idle, so that no sample pays for the aftermath of the one before.
pub fn settle() {
    for _ in 0..10 {
        thread::sleep(Duration::from_millis(1));
        if KernelStats::current().is_ok_and(|now| now.procs_running <= Some(1) && now.procs_blocked <= Some(0)) {
            return;
        }
    }
}

/// Where `name` is on `PATH`.
pub fn program(name: &str) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).map(|dir| dir.join(name)).find(|file| file.is_file());
    found.with_context(|| format!("{name} is not on PATH"))
}

/// Runs a command that must succeed, and returns what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let done = command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {command:?}"))?;
    let (printed, complaint) = (String::from_utf8_lossy(&done.stdout), String::from_utf8_lossy(&done.stderr));
    ensure!(done.status.success(), "{command:?} ended with {}: {printed}{complaint}", done.status);
    Ok(printed.trim().to_owned())
}
