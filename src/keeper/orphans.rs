//! Reaping the descendants that fall to the keeper as their subreaper.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use rustix::process::{Pid, WaitId, WaitIdOptions, WaitOptions, waitid, waitpid};

use super::poller::{Interest, Poller, Token, Watched};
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
        let signals = poller.watch(signals::block_and_watch(&[Signal::SIGCHLD])?, Token::Signals);
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        Ok(Self { poller: poller.clone(), signals, children: File::open("/proc/thread-self/children").ok() })
    }

    /// A child has ended. Further ones do not wake the keeper before the sweep.
    pub fn schedule(&mut self) {
        self.signals.want(Interest::empty());
        self.poller.wake_in(DELAY, Token::Orphans);
    }

    /// Reaps every zombie but the `guarded` ones. Those hide the others from a wait for any child,
    /// so each is asked for by pid.
    pub fn sweep(&mut self, guarded: impl Iterator<Item = u32>) {
        let _ = self.signals.read_signal();
        self.signals.want(Interest::IN);
        let any = waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT);
        if !matches!(any, Ok(Some(_))) {
            return;
        }
        let guarded: BTreeSet<_> = guarded.collect();
        match self.list() {
            Ok(children) => {
                let orphans = children.into_iter().filter(|pid| !guarded.contains(pid));
                for pid in orphans.filter_map(|pid| Pid::from_raw(pid as i32)) {
                    let _ = waitpid(Some(pid), WaitOptions::NOHANG);
                }
            }
            Err(error) => tracing::warn!(%error, "cannot list the keeper's children"),
        }
    }

    fn list(&mut self) -> io::Result<Vec<u32>> {
        let Some(file) = &mut self.children else {
            let pids = fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
            let parent = |pid: &u32| Some(process::stat(*pid).ok()??.ppid as u32);
            return Ok(pids.filter(|pid| parent(pid) == Some(std::process::id())).collect());
        };
        let mut text = String::new();
        file.rewind()?;
        file.read_to_string(&mut text)?;
        Ok(text.split_whitespace().filter_map(|pid| pid.parse().ok()).collect())
    }
}
