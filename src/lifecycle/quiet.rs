//! The two deadlines that go by what an agent reports: the activity time-out, and hibernation.

use serde::{Deserialize, Serialize};

use super::watchdog::Watchdog;
use super::{Mono, Policy};

/// What a run's open items say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    /// A tool call, a command, a subagent or an approval is open. It may be long before there is more to report.
    Awaited,
    /// A turn is open, or the agent could not be resumed.
    Other,
    /// It could be hibernated.
    Resting,
}

/// Only a run that asked for one of the deadlines has this.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quiet {
    pub work: Work,
    stall: Option<Watchdog>,
    nap: Option<Watchdog>,
}

impl Quiet {
    pub fn new(policy: &Policy, now: Mono) -> Option<Box<Self>> {
        let [stall, nap] =
            [policy.activity_timeout, policy.hibernate_after].map(|limit| Some(Watchdog::new(limit?, now)));
        (stall.is_some() || nap.is_some()).then(|| Box::new(Self { work: Work::Other, stall, nap }))
    }

    pub fn progress(&mut self, now: Mono) {
        self.stall.iter_mut().chain(&mut self.nap).for_each(|dog| dog.feed(now));
    }

    /// Output puts hibernation off, since it is also the echo of somebody typing. A spinner is no progress.
    pub fn output(&mut self, at: Mono) {
        self.nap.iter_mut().for_each(|dog| dog.feed(at));
    }

    pub fn halt(&mut self, frozen: bool, now: Mono) {
        self.stall.iter_mut().for_each(|dog| dog.set_halted(frozen || self.work == Work::Awaited, now));
        self.nap.iter_mut().for_each(|dog| dog.set_halted(frozen || self.work != Work::Resting, now));
    }

    /// When the activity time-out ends.
    pub fn stalls_at(&self) -> Option<Mono> {
        self.stall.as_ref()?.deadline()
    }

    /// When it is hibernated, unless it has written since.
    pub fn naps_at(&self) -> Option<Mono> {
        self.nap.as_ref()?.deadline()
    }
}
