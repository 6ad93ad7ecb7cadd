//! The calls that wait for a terminal's program to take input.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::readiness::{LOOK, Look, STARTING, Startup, Submission};
use crate::keeper::peers::{Call, Peers};
use crate::keeper::poller::{Poller, Wake};
use crate::lifecycle::{Mono, RunId};
use crate::linux::{clock, pty};
use crate::protocol::keeper::Reply;

/// How long a call waits for the screen to show whether the program takes pastes.
const SCREEN_PATIENCE: Duration = Duration::from_secs(1);

/// An `AwaitReader` call. An upgrade passes this on as it is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Awaited {
    pub call: Call,
    pub began: Mono,
    pub within: Option<Duration>,
}

/// What the screen knows.
#[derive(Clone, Copy, Debug)]
pub struct Shown {
    pub is_current: bool,
    pub takes_pastes: bool,
}

/// The program that reads a terminal.
pub struct Reader {
    poller: Poller,
    run: RunId,
    /// When it was launched, until it is known to have started up.
    starting: Option<Mono>,
    pub last_output: Mono,
    pub awaited: Vec<Awaited>,
    startup: Startup,
    submission: Option<Submission>,
    /// When the calls, and the Enter that waits, are next looked at.
    next_looks: [Mono; 2],
}

impl Reader {
    pub fn new(poller: &Poller, run: RunId, is_new: bool) -> Self {
        let now = clock::mono();
        Self {
            poller: poller.clone(),
            run,
            starting: is_new.then_some(now),
            last_output: now,
            awaited: Vec::new(),
            startup: Startup::default(),
            submission: None,
            next_looks: Default::default(),
        }
    }

    fn look(&self, master: BorrowedFd<'_>, shown: Shown) -> Look {
        let (reading, takes_pastes) = (pty::reading(master), shown.takes_pastes);
        Look { at: clock::mono(), reading, takes_pastes, last_output: self.last_output }
    }

    /// Answers each call whose wait is over.
    pub fn answer(&mut self, master: BorrowedFd<'_>, shown: Shown, peers: &mut Peers) {
        if self.awaited.is_empty() {
            return (self.startup, self.next_looks[0]) = Default::default();
        }
        let now = clock::mono();
        self.starting.take_if(|launched| now.since(*launched) >= STARTING);
        let is_due = self.next_looks[0] <= now;
        let needs_look = self.starting.is_some() || self.awaited.iter().any(|awaited| awaited.within.is_some());
        let ready = is_due && needs_look && self.startup.is_ready(&self.look(master, shown));
        let age = |launched| self.awaited[0].began.since(launched);
        self.starting = self.starting.filter(|launched| !ready && !self.startup.is_in_vain(age(*launched)));
        self.awaited.retain(|awaited| {
            let waited = now.since(awaited.began);
            let known = shown.is_current || waited >= SCREEN_PATIENCE;
            let ready = match awaited.within {
                None if known && self.starting.is_none() => true,
                Some(_) if known && ready => true,
                Some(within) if is_due && waited >= within => false,
                _ => return true,
            };
            peers.reply(awaited.call, Reply::Reader { ready });
            false
        });
        if self.awaited.is_empty() {
            (self.startup, self.next_looks[0]) = Default::default();
        } else if is_due {
            let is_long = self.awaited.iter().all(|awaited| now.since(awaited.began) > STARTING);
            self.next_looks[0] = self.poller.wake_in(if is_long { LOOK * 10 } else { LOOK }, Wake::Input(self.run));
        }
    }

    /// Whether the Enter after a paste may be written. Until it may, the run is woken to ask again.
    pub fn may_enter(&mut self, master: BorrowedFd<'_>, shown: Shown) -> bool {
        let now = clock::mono();
        if self.submission.is_some() && now < self.next_looks[1] {
            return false;
        }
        let look = self.look(master, shown);
        let may = self.submission.get_or_insert(Submission::new(now)).may_enter(&look);
        if may {
            self.submission = None;
        } else {
            self.next_looks[1] = self.poller.wake_in(LOOK, Wake::Input(self.run));
        }
        may
    }
}
