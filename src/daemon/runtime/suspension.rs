//! Runs whose main process a signal has stopped. That is no state: the kernel is asked each time.
//!
//! A foreground client stops along with its command, so that its shell gives a prompt. It can notice nothing after
//! that, so the daemon wakes it when the command goes on or ends.

use std::io;

use super::Runtime;
use crate::api::{Result, Signal};
use crate::daemon::auth::{Caller, Peer};
use crate::daemon::refusal;
use crate::lifecycle::{RunId, State};
use crate::linux::pidfd::Pidfd;
use crate::linux::{process, suspension};
use crate::rules::owners::Role;

const CONT: Signal = Signal(libc::SIGCONT);

impl Runtime {
    pub(super) fn living_main(&self, id: RunId) -> Option<(u32, &Pidfd)> {
        let main = self.runs.tree.live(id).filter(|record| !record.life.main_has_ended())?.main?;
        Some((main.pid, self.watch.pidfd(id, Role::Main)?))
    }

    pub fn is_suspended(&self, id: RunId) -> io::Result<bool> {
        self.living_main(id).map_or(Ok(false), |(pid, main)| suspension::is_stopped(main, pid))
    }

    /// `caller` is about to be told that the run is suspended. If it is the run's client, it will stop too.
    pub fn note_suspended_client(&mut self, id: RunId, caller: &Caller) {
        let client = self.runs.tree.live(id).and_then(|record| record.client);
        if client.is_some_and(|client| matches!(caller.peer, Peer::Process(pid, _) if pid == client.pid)) {
            self.runs.tree.edit(id, |record| record.client_suspends = true);
            self.commits.save(id);
            self.wake_client(id);
        }
    }

    /// The main process may have been stopped or continued.
    pub(super) fn follow_suspension(&mut self, id: RunId) {
        self.wake_client(id);
        self.runs.notify(id);
    }

    /// Wakes a client that may have stopped along with its command, unless the command still stands still.
    pub(super) fn wake_client(&mut self, id: RunId) {
        let Some(record) = self.runs.tree.get(id).filter(|record| record.client_suspends) else {
            return;
        };
        let is_paused = record.life.state() == State::Paused
            && self.living_main(id).is_some_and(|(_, main)| main.has_ended().is_ok_and(|ended| !ended));
        // A client that is woken for nothing asks again, so a failed read wakes it too.
        if !is_paused && !self.is_suspended(id).unwrap_or(false) {
            self.send_wake(id);
        }
    }

    fn send_wake(&mut self, id: RunId) {
        let follows = self.runs.tree.get(id).is_some_and(|record| record.client_suspends);
        let client = self.watch.pidfd(id, Role::Client).filter(|_| follows);
        let woken = client.map_or(Ok(()), |client| suspension::wake(client));
        self.or_retry(id, "wake its client", woken);
    }

    /// Continues a suspended main process and the rest of its process group, as `fg` would.
    pub fn continue_suspended(&mut self, id: RunId) -> Result<()> {
        let continued = self.is_suspended(id).and_then(|suspended| {
            let Some((pid, main)) = self.living_main(id).filter(|_| suspended) else {
                return Ok(());
            };
            let job = process::stat_of(main, pid)?.map(|stat| stat.pgrp);
            if let Some(group) = self.runs.group(id) {
                for pid in group.own_pids()?.into_iter().filter(|other| *other != pid) {
                    if let Some(other) = Pidfd::open(pid)?
                        && process::stat_of(&other, pid).is_ok_and(|stat| stat.map(|stat| stat.pgrp) == job)
                        && group.holds(pid)?
                    {
                        // It may have become another user's.
                        let _ = other.signal(CONT);
                    }
                }
            }
            main.signal(CONT)
        });
        // Even if the command has stopped again by now, it may have written something first.
        self.send_wake(id);
        continued.map_err(|error| refusal("continue its main process", &error))
    }
}
