//! Requests that make a run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Exit, LaunchFailure, Leftovers, Restart, Session, Size, Span, Stop, Text, is_default};

/// How to launch a run: the body of `POST /v1/runs`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Launch {
    /// The program and its arguments. The program is looked up in the run's own `PATH`.
    pub command: Vec<Text>,
    /// The agent's name. One is generated when it is not given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The caller's own tags, for finding the run again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: BTreeMap<String, String>,
    /// An absolute directory. The default is `HOME`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<Text>,
    /// Variables laid over `PATH`, `HOME` and `USER`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, Text>,
    /// More variables as `NAME=VALUE`, for names that are not UTF-8.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env_entries: Vec<Text>,
    /// Variables to remove.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unset_env: Vec<Text>,
    /// Start from an empty environment.
    #[serde(default, skip_serializing_if = "is_default")]
    pub clear_env: bool,
    /// The file mode mask. The default is 0o022, which is 18.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub umask: Option<u32>,
    /// The descriptor limit. The default is the calling process's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub open_files: Option<Rlimit>,
    /// Keep stdin open for `input`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub interactive: bool,
    /// Give the run a terminal that vigil holds.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tty: bool,
    /// The terminal's first size. The default is 80 by 24.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tty_size: Option<TtySize>,
    /// The lines of scrollback that the terminal keeps. The default is 10,000.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scrollback: Option<u32>,
    /// The time between TERM and KILL. The default is 10s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grace: Option<Span>,
    /// Stop the run after this long.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Span>,
    /// Stop the run after this long without output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_timeout: Option<Span>,
    /// Stop the run after this long in which no item opened or closed. Time in a tool call or an approval does not count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub activity_timeout: Option<Span>,
    /// Hibernate the run once it has been idle and silent for this long.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hibernate_after: Option<Span>,
    /// Rewrite the command so that its agent continues this conversation. Later runs of the agent begin a new one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resume: Option<Session>,
    /// Stop the run after this long without a heartbeat.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heartbeat: Option<Span>,
    /// What happens to descendants when the main process ends.
    #[serde(default, skip_serializing_if = "is_default")]
    pub leftovers: Leftovers,
    /// The run to launch below. The default is the run that the caller is in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
    /// Launch a top-level run from inside another.
    #[serde(default, skip_serializing_if = "is_default")]
    pub no_parent: bool,
    /// Let this subagent outlive its parent's own end.
    #[serde(default, skip_serializing_if = "is_default")]
    pub background: bool,
    /// Stop the run when this process dies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<u32>,
    /// Mirror Agent Client Protocol messages as items. The relaying client does the mirroring,
    /// so this needs `foreground`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub acp: bool,
    /// The memory limit of the run and its subagents.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Size>,
    /// Their CPU limit, in cores.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<f64>,
    /// Their limit on processes and threads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pids: Option<u32>,
    /// The most output that is kept of each stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log_max: Option<Size>,
    /// At the log cap, hold the writer until a reader has taken the bytes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lossless: bool,
    /// Deny the run any signal to a process outside itself.
    #[serde(default, skip_serializing_if = "is_default")]
    pub isolate_signals: bool,
    /// Delete the run, its log and its stored environment once it has ended and its waiters have their answer.
    /// Its idempotency key goes with it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub remove: bool,
    /// When to replace the run after it ends.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restart: Restart,
    /// The first delay before a restart. The default is 1s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backoff: Option<Span>,
    /// The longest delay before a restart. The default is 32 times the first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_backoff: Option<Span>,
    /// The most restarts in a row without a healthy stretch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_restarts: Option<u32>,
    /// How long a run must last to count as a healthy stretch. The default is 60s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub healthy_after: Option<Span>,
    /// Wait as a task for a slot of this queue, which is made if it is new.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    /// Wait as a task until each of these agents, runs or tasks has `exited`, restarts included.
    #[serde(default, skip_serializing_if = "is_default")]
    pub after: Vec<String>,
    /// Wait as a task, and start before those with a lower priority. The default is 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
    /// What the descriptors sent with this request are, in order. The caller relays the run's
    /// streams itself, and owns the run until its main process ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub foreground: Option<Vec<Descriptor>>,
    /// The caller will fork the command itself, and report on it to `/process`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub in_place: bool,
    /// The caller is `vigil wrap`, and reports to `/wrap`. Its death kills the run, and no environment is stored.
    #[serde(default, skip_serializing_if = "is_default")]
    pub wrap: bool,
    /// With `wrap`: once the caller's host has gone, wait this long for another `vigil wrap` to take the run back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep: Option<Span>,
}

/// Changes to an agent's stored environment. They hold for its later runs too.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct EnvChanges {
    /// Variables to set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, Text>,
    /// Variables to remove, unless `env` sets them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unset_env: Vec<Text>,
}

/// The body of `POST /v1/runs/{ref}/restart`, which may be empty: the fields of a stop and of a start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Relaunch {
    /// The time between TERM and KILL. The default is the run's own; `0s` kills at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grace: Option<Span>,
    /// Stored with the run that is stopped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Give TERM to the main process alone, and to the rest once it has ended.
    #[serde(default, skip_serializing_if = "is_default")]
    pub main_first: bool,
    /// Refuse with `agent_busy` while an item is open.
    #[serde(default, skip_serializing_if = "is_default")]
    pub if_idle: bool,
    /// Answer `still_stopping` if processes outlive this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait: Option<Span>,
    /// Variables to set, for the next run and later ones.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, Text>,
    /// Variables to remove, unless `env` sets them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unset_env: Vec<Text>,
}

impl Relaunch {
    /// The request for this stop, and then a start with these changes.
    pub fn new(Stop { grace, reason, main_first, if_idle, wait, turn: _ }: Stop, changes: EnvChanges) -> Self {
        Self { grace, reason, main_first, if_idle, wait, env: changes.env, unset_env: changes.unset_env }
    }

    pub(crate) fn split(self) -> (Stop, EnvChanges) {
        let Self { grace, reason, main_first, if_idle, wait, env, unset_env } = self;
        (Stop { grace, reason, main_first, if_idle, wait, turn: false }, EnvChanges { env, unset_env })
    }
}

/// A resource limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Rlimit {
    /// The limit in force.
    pub soft: u64,
    /// The most that it can be raised to.
    pub hard: u64,
}

/// A terminal's size in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TtySize {
    /// Its height.
    pub rows: u16,
    /// Its width.
    pub cols: u16,
}

impl Default for TtySize {
    fn default() -> Self {
        Self { rows: 24, cols: 80 }
    }
}

/// The purpose of a descriptor that is passed over a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Descriptor {
    /// Becomes the command's descriptor 0.
    Stdin,
    /// Becomes the command's descriptor 1.
    Stdout,
    /// Becomes the command's descriptor 2.
    Stderr,
    /// Becomes the command's controlling terminal.
    Controlling,
    /// Where the command's stdout can be read: a pipe, a FIFO or a terminal's master.
    StdoutSource,
    /// Where its stderr can be read, unless that is `stdout_source` too.
    StderrSource,
    /// A pipe into which a foreground client copies the stdout that it relays. The keeper logs it,
    /// and leaves `stdout_source` to the client until this pipe ends.
    StdoutCopy,
    /// The same for stderr.
    StderrCopy,
    /// The writing end of the command's stdin.
    Input,
    /// The main process.
    Pidfd,
}

/// What the caller of an `in_place` launch reports about the command that it forked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "step", rename_all = "snake_case", deny_unknown_fields)]
pub enum ProcessReport {
    /// The child waits, outside the run's cgroup, to be moved into it. Its pidfd comes with the request.
    Forked,
    /// Its `exec` succeeded. Its pidfd comes with the request.
    Executed,
    /// It could not be executed.
    Failed {
        /// Why.
        failure: LaunchFailure,
    },
    /// It ended, and is not reaped until this is answered.
    Exited {
        /// Its result.
        exit: Exit,
    },
}

/// What `vigil wrap` reports: the body of `POST /v1/runs/{ref}/wrap`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "step", rename_all = "snake_case", deny_unknown_fields)]
pub enum WrapReport {
    /// The caller takes a kept run back. An earlier `vigil wrap` that still has it is killed.
    Took,
    /// It is about to pass on a signal that asks the command to end. An end within the run's grace is then `stopped`.
    Cancelled,
    /// Its host has died or let go. A kept run waits for the next one, and any other is stopped.
    Left,
}

/// Records a process that vigil did not launch: the body of `POST /v1/tracked`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Track {
    /// The process, as the daemon's pid namespace numbers it.
    pub pid: u32,
    /// The agent's name. One is generated when it is not given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The caller's own tags.
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: BTreeMap<String, String>,
}
