//! Moving the keeper to another binary. `execve` keeps its pid, its children and its descriptors.
//!
//! The new binary first reads a copy of the state in a process of its own. The keeper then waits
//! for a moment at which no message is half sent, and executes it. Runs are served all the while.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::time::Duration;

use super::helper::{Helper, HelperExit, Task};
use super::orphans::Orphans;
use super::peers::{Call, Peers};
use super::poller::{Poller, Wake};
use super::revival::Revival;
use super::run::Run;
use super::saved::{FORMAT, Keep, Saved};
use super::{Keeper, Options};
use crate::backoff::insist;
use crate::crash::crash_point;
use crate::lifecycle::{Exit, Mono, Signal};
use crate::linux::unforked::Pool;
use crate::linux::{clock, reexec};
use crate::logs;
use crate::protocol::keeper::Reply;

/// How long the check and the wait for a quiet moment may take together.
const PATIENCE: Duration = Duration::from_secs(30);
/// What a check that passed prints. Any program can exit with 0.
const PASSED: &str = "the keeper's state is readable";

/// An upgrade that is under way.
#[derive(Debug)]
pub struct Upgrade {
    call: Call,
    binary: OwnedFd,
    /// None once it has passed.
    check: Option<Helper>,
    deadline: Mono,
}

impl Upgrade {
    pub fn check_pid(&self) -> Option<u32> {
        self.check.as_ref().map(|check| check.pid)
    }
}

/// The new binary's side of the check: reads the state from stdin, and gives what to print.
pub fn check_state() -> io::Result<&'static str> {
    Saved::read(io::stdin().lock()).map(|_| PASSED)
}

impl Keeper {
    pub(super) fn begin_upgrade(&mut self, call: Call, binary: Option<OwnedFd>) {
        // A daemon that asks again has replaced the one that asked before.
        self.abandon_upgrade("a later upgrade took its place".into());
        let begun = binary.ok_or_else(|| io::Error::other("no binary came with the request")).and_then(|binary| {
            let state = self.save(call, &mut Keep::default()).to_file()?;
            let (args, env) = (&["vigil", "keeper", "--check-state"], &reexec::environment(std::env::vars_os()));
            let task = Task { binary: binary.as_fd(), args, env, cgroup: None, stdin: state.as_fd() };
            let check = Some(Helper::start(&self.poller, Wake::Upgrade, &task)?);
            Ok(Upgrade { call, binary, check, deadline: self.poller.wake_in(PATIENCE, Wake::Upgrade) })
        });
        crash_point!("keeper.upgrade.checking");
        match begun {
            Ok(upgrade) => self.upgrade = Some(upgrade),
            Err(error) => self.peers.reply(call, Reply::Refused { reason: format!("cannot check it: {error}") }),
        }
    }

    /// Takes the next step, if it can be taken.
    pub(super) fn continue_upgrade(&mut self) {
        let Some(upgrade) = &mut self.upgrade else {
            return;
        };
        match upgrade.check.as_mut().and_then(Helper::reap) {
            Some(HelperExit { exit: Some(Exit::Code(0)), message }) if message == PASSED => upgrade.check = None,
            Some(HelperExit { message, .. }) => {
                return self.abandon_upgrade(format!("it cannot take the keeper over: {message}"));
            }
            None => {}
        }
        let (checked, late) = (upgrade.check.is_none(), upgrade.deadline <= clock::mono());
        if let Some(upgrade) = self.upgrade.as_ref().filter(|_| checked && self.peers.are_between_frames()) {
            let Err(error) = self.execute(upgrade);
            self.abandon_upgrade(format!("the keeper cannot execute it: {error}"));
        } else if late {
            let reason = if checked { "a client of the keeper stalled in mid-message" } else { "its check hangs" };
            self.abandon_upgrade(reason.into());
        }
    }

    fn abandon_upgrade(&mut self, reason: String) {
        let Some(upgrade) = self.upgrade.take() else {
            return;
        };
        if let Some(check) = upgrade.check {
            let _ = insist(|| check.pidfd.signal(Signal(libc::SIGKILL)));
        }
        self.poller.cancel(upgrade.deadline, Wake::Upgrade);
        self.peers.reply(upgrade.call, Reply::Refused { reason });
    }

    fn save<'a>(&'a self, call: Call, keep: &mut Keep<'a>) -> Saved {
        Saved {
            format: FORMAT,
            lock: keep.add(self.lock.as_fd()),
            call,
            peers: self.peers.save(keep),
            revival: self.revival.save(keep),
            runs: self.runs.values().map(|run| run.save(keep)).collect(),
        }
    }

    fn execute(&self, upgrade: &Upgrade) -> io::Result<Infallible> {
        let mut keep = Keep::default();
        let state = self.save(upgrade.call, &mut keep).to_file()?;
        let number = keep.add(state.as_fd()).to_string();
        let mut args = ["vigil", "keeper", "--resume", &number, "--cgroup-root"].map(OsString::from).to_vec();
        args.push(self.options.cgroup_root.clone().into());
        args.extend(self.options.supervised.then(|| "--supervised".into()));
        crash_point!("keeper.upgrade.saved");
        reexec::replace(upgrade.binary.as_fd(), &args, &reexec::environment(std::env::vars_os()), &keep.0)
    }

    /// The new binary's side of the upgrade. Giving up here would orphan every agent, so each call in it is
    /// repeated for as long as its failure may pass.
    pub(super) fn resume(options: Options, state: RawFd) -> io::Result<Self> {
        crash_point!("keeper.upgrade.executed");
        let saved = Saved::read(File::from(reexec::inherit(state)?))?;
        let poller = Poller::new()?;
        let mut peers = Peers::restore(&poller, saved.peers)?;
        let (mut runs, mut pool, log_room) = (BTreeMap::new(), Pool::new(), logs::Room::default());
        for run in saved.runs {
            runs.insert(run.id, pool.boxed(Run::restore(&poller, &options.home, &log_room, run, &mut peers)?));
        }
        let mut keeper = Self {
            lock: reexec::inherit(saved.lock)?,
            orphans: Orphans::adopt(&poller)?,
            revival: Revival::restore(&poller, &options, &peers, saved.revival)?,
            options,
            poller,
            peers,
            runs,
            pool,
            log_room,
            parting: BTreeMap::new(),
            schedule: Default::default(),
            upgrade: None,
            done: false,
        };
        // The previous binary may have owed a sweep.
        keeper.orphans.schedule();
        crash_point!("keeper.upgrade.restored");
        keeper.peers.reply(saved.call, Reply::Upgraded(keeper.welcome()));
        Ok(keeper)
    }
}
