//! Reaping the descendants that fall to the keeper as their subreaper.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use rustix::io::Errno;
use rustix::process::{Pid, WaitId, WaitIdOptions, WaitOptions, waitid, waitpid};

use super::poller::{Interest, Poller, Wake, Watched};
use crate::backoff::{insist, may_pass};
use crate::linux::cgroup::root::NUDGE;
use crate::linux::{process, signals};

/// Long enough for a run's exit to be told and committed first, and for one sweep to serve many.
const DELAY: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub struct Orphans {
    poller: Poller,
    signals: Watched<SignalFd>,
    /// The kernel's list of children, where it is built with one.
    children: Option<File>,
}

impl Orphans {
    /// Makes this process the subreaper. No signal but SIGKILL can end it from now on, since that
    /// would cost exit statuses and help nobody.
    pub fn adopt(poller: &Poller) -> io::Result<Self> {
        let signals = poller.watch(insist(|| signals::block_and_watch(&[Signal::SIGCHLD, NUDGE]))?, Wake::Signals);
        insist(|| rustix::process::set_child_subreaper(Some(rustix::process::getpid())))?;
        Ok(Self { poller: poller.clone(), signals, children: insist(|| File::open("/proc/thread-self/children")).ok() })
    }

    /// A child has ended. Further ones do not wake the keeper before the sweep.
    pub fn schedule(&mut self) {
        self.signals.want(Interest::empty());
        self.poller.wake_in(DELAY, Wake::Orphans);
    }

    /// Reaps every zombie but the `guarded` ones, whose statuses are not committed yet.
    /// Says whether the signal was a [`NUDGE`], which comes through the same descriptor.
    pub fn sweep(&mut self, guarded: impl Iterator<Item = u32>) -> bool {
        // If this read fails, the signal is still there and brings another sweep.
        let signal = self.signals.read_signal().ok().flatten();
        self.signals.want(Interest::IN);
        if let Err(error) = self.reap_all_but(guarded) {
            self.poller.retry(Wake::Orphans, error);
        }
        signal.is_some_and(|signal| signal.ssi_signo == NUDGE as u32)
    }

    /// A wait for any child would keep returning a guarded zombie, so each child is asked for by pid.
    fn reap_all_but(&mut self, guarded: impl Iterator<Item = u32>) -> io::Result<()> {
        match waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT) {
            Ok(None) | Err(Errno::CHILD) => return Ok(()),
            any => any?,
        };
        let guarded: BTreeSet<_> = guarded.collect();
        let orphans = self.list()?.into_iter().filter(|pid| !guarded.contains(pid));
        for pid in orphans.filter_map(|pid| Pid::from_raw(pid as i32)) {
            match waitpid(Some(pid), WaitOptions::NOHANG) {
                Ok(_) | Err(Errno::CHILD) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    fn list(&mut self) -> io::Result<Vec<u32>> {
        let Some(file) = &mut self.children else {
            return children_in_proc();
        };
        let mut text = String::new();
        file.rewind()?;
        file.read_to_string(&mut text)?;
        Ok(text.split_whitespace().filter_map(|pid| pid.parse().ok()).collect())
    }
}

fn children_in_proc() -> io::Result<Vec<u32>> {
    let mut children = Vec::new();
    for entry in fs::read_dir("/proc")? {
        let Some(pid) = entry?.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
        match process::stat(pid) {
            Ok(Some(stat)) if stat.ppid as u32 == std::process::id() => children.push(pid),
            Err(error) if may_pass(&error) => return Err(error),
            _ => {}
        }
    }
    Ok(children)
}
