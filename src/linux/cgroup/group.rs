//! One run's cgroup: making it, reading it, ending what is in it and removing it.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{AtFlags, CWD, unlinkat};
use rustix::io::retry_on_intr;

use super::mount;
use super::walk::{open_in, or_gone, walk};
use crate::lifecycle::RunId;

/// The directory below the root that holds every run.
pub const AGENTS: &str = "agents";
const MAIN: &str = "main";
const PROCS: &str = "cgroup.procs";

/// The runs that a cgroup path passes through, innermost first.
pub fn runs_in(path: &Path) -> impl Iterator<Item = RunId> {
    path.iter().rev().filter_map(|part| part.to_str()?.parse().ok())
}

fn is_run(dir: &Path) -> bool {
    dir.file_name().is_some_and(|name| runs_in(Path::new(name)).next().is_some())
}

/// The cgroups directly below `dir`.
pub fn children(dir: &Path) -> io::Result<Vec<PathBuf>> {
    Ok(entries_below(dir)?.iter().map(fs::DirEntry::path).collect())
}

/// The same as entries of `dir`, through which each can be looked at without a walk down its whole path.
pub fn entries_below(dir: &Path) -> io::Result<Vec<fs::DirEntry>> {
    or_gone(fs::read_dir(dir).and_then(|entries| {
        let mut dirs = Vec::new();
        for entry in entries {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                dirs.push(entry);
            }
        }
        Ok(dirs)
    }))
}

/// What `cgroup.events` says of a cgroup and all below it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Events {
    pub populated: bool,
    pub frozen: bool,
}

impl Events {
    pub fn file(dir: &Path) -> PathBuf {
        dir.join("cgroup.events")
    }

    pub fn read(dir: &Path) -> io::Result<Self> {
        or_gone(fs::File::open(Self::file(dir)).and_then(|file| Self::read_from(&file)))
    }

    pub fn read_from(file: &fs::File) -> io::Result<Self> {
        let mut text = [0; 256];
        let length = file.read_at(&mut text, 0)?;
        let has = |line: &[u8]| text[..length].split(|byte| *byte == b'\n').any(|found| found == line);
        Ok(Self { populated: has(b"populated 1"), frozen: has(b"frozen 1") })
    }

    /// Sleeps until `dir` is empty or `patience` is over, and gives what holds then.
    pub fn await_empty(dir: &Path, patience: Duration) -> io::Result<Self> {
        let deadline = Instant::now() + patience;
        let left = || Timespec::try_from(deadline.saturating_duration_since(Instant::now())).unwrap_or_default();
        or_gone(fs::File::open(Self::file(dir)).and_then(|file| {
            loop {
                // Any change after this read wakes the sleep below.
                let events = Self::read_from(&file)?;
                if !events.populated || Instant::now() >= deadline {
                    return Ok(events);
                }
                retry_on_intr(|| poll(&mut [PollFd::new(&file, PollFlags::PRI)], Some(&left())))?;
            }
        }))
    }
}

/// Adds the processes of one `cgroup.procs` file to `pids`.
fn list(dir: impl AsFd, file: &Path, pids: &mut Vec<u32>) -> io::Result<()> {
    match or_gone(open_in(dir, file).map(fs::File::from).and_then(io::read_to_string)) {
        // A process outside this pid namespace is listed as 0.
        Ok(text) => pids.extend(text.lines().filter_map(|line| line.parse::<u32>().ok()).filter(|pid| *pid > 0)),
        // A threaded cgroup has its processes listed by an ancestor.
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {}
        Err(error) => return Err(error),
    }
    Ok(())
}

/// The processes in `dir` and in every cgroup below it.
pub fn pids_below(dir: &Path) -> io::Result<Vec<u32>> {
    let mut pids = Vec::new();
    walk(dir, |dir| list(dir, PROCS.as_ref(), &mut pids), |_, _| Ok(()))?;
    Ok(pids)
}

/// Removes `dir` and the cgroups below it. It fails while any holds a process.
pub fn remove_tree(dir: &Path) -> io::Result<()> {
    match or_gone(fs::remove_dir(dir)) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            walk(dir, |_| Ok(()), |parent, name| Ok(unlinkat(parent, name, AtFlags::REMOVEDIR)?))?;
            or_gone(fs::remove_dir(dir))
        }
        result => result,
    }
}

/// `<run>/`. The run's own processes are in `main/`, or in any other cgroup in it that is not a subagent's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group(PathBuf);

impl Group {
    pub fn at(dir: impl Into<PathBuf>) -> Self {
        Self(dir.into())
    }

    pub fn dir(&self) -> &Path {
        &self.0
    }

    pub fn main(&self) -> PathBuf {
        self.0.join(MAIN)
    }

    /// Also finishes what an earlier call began.
    pub fn create(&self) -> io::Result<()> {
        [self.0.clone(), self.main()].iter().try_for_each(|dir| match fs::create_dir(dir) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            made => made,
        })
    }

    /// The cgroups, directly below the run's, that hold its own processes.
    pub fn own_dirs(&self) -> io::Result<Vec<PathBuf>> {
        Ok(children(&self.0)?.into_iter().filter(|dir| !is_run(dir)).collect())
    }

    /// The run's own processes, without its subagents'.
    pub fn own_pids(&self) -> io::Result<Vec<u32>> {
        let mut pids = self.strays()?;
        for dir in self.own_dirs()? {
            pids.extend(pids_below(&dir)?);
        }
        Ok(pids)
    }

    /// Whether `pid` is one of the run's own processes. Hold its pidfd first, so that the answer is about that process.
    pub fn holds(&self, pid: u32) -> io::Result<bool> {
        // For a path longer than PATH_MAX the kernel fails the read, or cuts the path short.
        match mount::membership(pid).ok().filter(|path| path.as_os_str().len() < libc::PATH_MAX as usize - 1) {
            Some(path) => {
                let mut from_run = path.iter().skip_while(|part| Some(*part) != self.0.file_name());
                Ok(from_run.next().is_some() && from_run.next().is_none_or(|below| !is_run(below.as_ref())))
            }
            None => Ok(self.own_pids()?.contains(&pid)),
        }
    }

    /// Whether a process has moved into `<run>/` itself, where `cgroup.kill` would take the subagents with it.
    pub fn has_strays(&self) -> io::Result<bool> {
        Ok(!self.strays()?.is_empty())
    }

    fn strays(&self) -> io::Result<Vec<u32>> {
        let mut pids = Vec::new();
        list(CWD, &self.0.join(PROCS), &mut pids).map(|()| pids)
    }

    /// Kills everything in `dir`, which must never get another process: some kernels kill a newcomer too.
    pub fn kill(dir: &Path) -> io::Result<()> {
        or_gone(fs::write(dir.join("cgroup.kill"), "1"))
    }

    /// Moves a process into `main/`. The caller holds it still, so that its pid stays its own.
    pub fn admit(&self, pid: u32) -> io::Result<()> {
        fs::write(self.main().join(PROCS), pid.to_string())
    }

    pub fn remove(&self) -> io::Result<()> {
        remove_tree(&self.main())?;
        remove_tree(&self.0)
    }
}
