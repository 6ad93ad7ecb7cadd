//! What goes into the state machine, and what comes out.

use serde::{Deserialize, Serialize};

use super::{Cause, Exit, LaunchFailure, Moment, Mono, Work};

/// Something that the kernel, the keeper, a client or the clock says about one run.
#[derive(Clone, Debug, PartialEq)]
pub enum Observation {
    /// The command's `exec` succeeded.
    Executed,
    /// A step of the launch failed.
    LaunchFailed(LaunchFailure),
    /// The main process ended at `at`, and the cgroup was read after that.
    MainEnded {
        status: Status,
        at: Moment,
        rest: Rest,
    },
    /// The cgroup was read.
    Cgroup {
        rest: Rest,
        frozen: bool,
    },
    /// Whether it has live subagents, background ones aside.
    Subagents(bool),
    /// Whether it awaits an approval or has live background work.
    Waiting(bool),
    /// What its open items say, for the deadlines that go by those.
    Work(Work),
    /// An item of it opened or closed.
    Progress,
    /// The stop that follows is to keep its conversation.
    Hibernate,
    /// `memory.events` was read, and the main process was or was not on its way out.
    Oom {
        kills: u64,
        main_dying: bool,
    },
    /// The answer to [`Action::AskOutput`]: when it last wrote.
    Output(Option<Mono>),
    Heartbeat,
    Stop(Order),
    /// Its host is sending the main process a signal that asks it to end, which it is free to outlive.
    Cancel,
    /// The time of [`Life::deadline`](super::Life::deadline) may have come.
    Tick,
    /// Actions may not have been carried out: one failed, or the daemon or the keeper died.
    Retry,
    /// The record is from an earlier boot.
    Rebooted,
}

/// What is known of an ended main process's result.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Known(Exit),
    /// Its parent is still to report it.
    Awaited,
    /// Nobody can tell any more.
    Unavailable,
}

/// What a run's cgroup holds besides the main process and the subagents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rest {
    Nothing,
    /// Not known yet. The read failed, or the cgroup is populated and lists no process, as it is for a moment
    /// after the pidfd wakes.
    Settling,
    /// Processes.
    Something,
}

/// An order to end a run and all below it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    pub cause: Cause,
    /// When TERM gives way to KILL. The default is after the run's own grace.
    pub kill_at: Option<Mono>,
    pub main_first: bool,
    pub then: Then,
}

impl Order {
    /// A stop for good, with the run's own grace.
    pub fn new(cause: Cause) -> Self {
        Self { cause, kill_at: None, main_first: false, then: Then::Stay }
    }
}

/// What follows a run's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Then {
    /// What its restart policy says.
    Policy,
    /// Nothing.
    Stay,
    /// A new run, at once.
    Again,
    /// A new run as soon as vigil is back, if it has a restart policy.
    Return,
}

/// Something that the daemon must do. All that is to be recorded is committed before the rest is carried out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    /// Record the run with an event.
    Announce(News),
    /// Record the run, with no event.
    Save,
    /// Pass this order to its subagents: to all, or only to those that are not in the background.
    StopSubagents {
        order: Order,
        background_too: bool,
    },
    Act(Action),
}

/// Something that is done to a run's processes, or for them. Each can be repeated without harm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Thaw it, and give TERM and CONT to the main process.
    TermMain,
    /// Thaw it, and give TERM and CONT to each of its own processes that has not had them.
    TermAll,
    /// Kill all its own processes.
    Kill,
    /// Find out when it last wrote.
    AskOutput,
    /// Launch its replacement, once its cgroup is empty.
    Replace,
}

/// What an event tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum News {
    /// It entered the state that it is in now.
    State,
    Oom,
    Healthy,
    RestartCancelled,
}
