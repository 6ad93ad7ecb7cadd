//! A run as clients see it, and the requests that act on one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    Activities, Activity, Cause, Health, Item, Restart, RunId, Session, Signal, Size, Span, State, Text, Time,
    is_default,
};

/// One process tree in one cgroup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Run {
    /// Its id.
    pub id: RunId,
    /// Its agent's name.
    pub name: String,
    /// Its place in the agent's history, from 1.
    pub attempt: u32,
    /// The run that it is a subagent of.
    #[schema(required)]
    pub parent: Option<RunId>,
    /// Whether it outlives its parent's own end.
    pub background: bool,
    /// The task that it was launched for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<super::TaskId>,
    /// That task's queue.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    /// Where it is in its life.
    pub state: State,
    /// Whether a signal has stopped its main process. Null in the events of a live run, for which it is not read.
    #[serde(default)]
    #[schema(required)]
    pub suspended: Option<bool>,
    /// What its agent is doing. Null if it has never reported a session, a turn or an approval, or has ended.
    #[serde(default)]
    #[schema(required)]
    pub activity: Option<Activity>,
    /// When that activity began.
    #[serde(default)]
    #[schema(required)]
    pub activity_since: Option<Time>,
    /// Whether it was stopped to free its memory, and can be resumed in its conversation.
    #[serde(default)]
    #[schema(required)]
    pub hibernated: bool,
    /// The conversation that its agent last reported.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session: Option<Session>,
    /// Why it ended.
    #[schema(required)]
    pub cause: Option<Cause>,
    /// The main process's own code.
    #[schema(required)]
    pub exit_code: Option<u8>,
    /// The signal that killed the main process.
    #[schema(required)]
    pub signal: Option<Signal>,
    /// Why the launch failed.
    #[schema(required)]
    pub error: Option<String>,
    /// The step of the launch that failed, such as `exec` or `cwd`.
    #[schema(required)]
    pub error_step: Option<String>,
    /// That step's error number.
    #[schema(required)]
    pub errno: Option<i32>,
    /// The reason given with the stop.
    #[schema(required)]
    pub stop_reason: Option<String>,
    /// The main process.
    #[schema(required)]
    pub pid: Option<u32>,
    /// The directory that holds it and its subagents; null for a tracked process.
    #[schema(required)]
    pub cgroup: Option<Text>,
    /// The program and its arguments.
    pub command: Vec<Text>,
    /// The directory that it started in.
    #[schema(required)]
    pub cwd: Option<Text>,
    /// The caller's own tags.
    pub labels: BTreeMap<String, String>,
    /// When it was recorded.
    pub started_at: Time,
    /// When its last process ended.
    #[schema(required)]
    pub ended_at: Option<Time>,
    /// Its agent's restart policy.
    pub restart: Restart,
    /// When its replacement is due.
    #[schema(required)]
    pub next_restart_at: Option<Time>,
    /// Why that replacement has not been launched, though it is due.
    #[serde(default)]
    #[schema(required)]
    pub restart_waits: Option<String>,
    /// Why no run replaces it, though its policy or a `restart` called for one. Null after a stop.
    #[serde(default)]
    #[schema(required)]
    pub restart_gave_up: Option<String>,
    /// Its own processes that were still there when its main process ended: the first 32, by pid.
    #[serde(default)]
    #[schema(required)]
    pub left_behind: Vec<LeftBehind>,
    /// Whether its agent is hidden from `ps`.
    pub archived: bool,
    /// Whether vigil only watches it, and did not launch it.
    pub tracked: bool,
    /// Whether it has a terminal that vigil holds.
    pub tty: bool,
    /// What its heartbeats say; null without a heartbeat deadline.
    #[schema(required)]
    pub health: Option<Health>,
    /// What it and its subagents may use together.
    pub limits: Limits,
    /// How many of its own processes the kernel killed for memory.
    pub oom_kills: u64,
    /// What its own processes used.
    pub usage: Usage,
    /// What it and its subagents used together.
    pub tree_usage: Usage,
    /// The bytes written to its input so far: the next `offset`.
    pub input_bytes: u64,
    /// The bytes of output that are no longer in its log. Null in events and lists.
    #[schema(required)]
    pub dropped_bytes: Option<u64>,
    /// Set while the database cannot be written and this run has a change that waits for it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unrecorded: bool,
    /// How it differs from a command that its caller had started itself, where vigil could not prevent that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub warnings: Vec<String>,
    /// The machine that it is on. Only `--host nomad://` gives this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// Its open items, when one run is asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub items: Option<Vec<Item>>,
    /// The processes in its cgroup, when one run is asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub processes: Option<Vec<Process>>,
}

/// Resources used. A figure that the host cannot give, or that was not sampled, is null.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    /// CPU time.
    #[schema(required)]
    pub cpu_usec: Option<u64>,
    /// Memory now, while the run is live.
    #[schema(required)]
    pub memory_bytes: Option<u64>,
    /// The most memory at once.
    #[schema(required)]
    pub memory_peak_bytes: Option<u64>,
    /// The most processes and threads at once.
    #[schema(required)]
    pub pids_peak: Option<u64>,
    /// Forks that the process limit refused.
    #[schema(required)]
    pub pids_denied: Option<u64>,
}

/// Limits on a cgroup. Null is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Limits {
    /// Bytes of memory.
    #[schema(required)]
    pub memory: Option<Size>,
    /// Cores.
    #[schema(required)]
    pub cpus: Option<f64>,
    /// Processes and threads.
    #[schema(required)]
    pub pids: Option<u32>,
}

/// One process in a run's cgroup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Process {
    /// Its id.
    pub pid: u32,
    /// Its parent's.
    pub parent_pid: u32,
    /// Its arguments.
    pub command: Vec<Text>,
}

/// A process that outlived its run's main process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LeftBehind {
    /// The id that it had.
    pub pid: u32,
    /// The first 512 bytes of its arguments.
    pub command: Vec<Text>,
}

/// Which runs to list: the query of `GET /v1/runs`.
#[derive(Clone, Debug, Default, PartialEq, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct RunFilter {
    /// Only live runs.
    #[param(required = false)]
    pub live: bool,
    /// Archived agents and ended subagents too.
    #[param(required = false)]
    pub all: bool,
    /// Only runs with this `KEY=VALUE`, or with this `KEY`. It may be repeated.
    #[param(required = false)]
    pub label: Vec<String>,
}

/// A part of a list: the `limit` and `after` of `GET /v1/runs` and `GET /v1/items`. With neither, the list is whole.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Page {
    /// The most entries to give. An answer with fewer is the last.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[param(value_type = Option<u32>, minimum = 1, maximum = 4294967295_u64)]
    pub limit: Option<std::num::NonZeroU32>,
    /// The id of the last entry of the page before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<String>,
}

/// What a wait is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Until {
    /// The main process has ended, whatever its descendants do.
    Main,
    /// The run is terminal.
    #[default]
    End,
    /// The run is terminal, and so are its background subagents.
    Tree,
    /// Its agent's latest run is terminal, and no restart is to follow. The answer is that run.
    Final,
    /// A signal has stopped the main process, or the run is terminal. With `leftovers` kept, the main process's end
    /// is enough.
    Suspended,
}

/// The query of `GET /v1/runs/{ref}/wait`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Wait {
    /// What to wait for.
    #[serde(default, skip_serializing_if = "is_default")]
    #[param(inline, required = false)]
    pub until: Until,
    /// Answer as soon as the run has one of these activities, too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[param(value_type = Option<String>, pattern = "^(waiting|working|idle)(,(waiting|working|idle))*$", example = "waiting,idle")]
    pub activity: Option<Activities>,
}

/// How long a wait for a run or an item may last: more of its query.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct WaitLimit {
    /// Answer `timed_out` after this long. That ends only the wait.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[param(value_type = Option<String>, example = "30s")]
    pub timeout: Option<Span>,
}

/// The query of `DELETE /v1/runs/{ref}`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Deletion {
    /// Keep the agent's other runs, even if this is its latest.
    #[serde(default, skip_serializing_if = "is_default")]
    #[param(required = false)]
    pub only: bool,
}

/// The body of `POST /v1/runs/{ref}/stop`, which may be empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Stop {
    /// The time between TERM and KILL. The default is the run's own; `0s` kills at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grace: Option<Span>,
    /// Stored with the run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Give TERM to the main process alone, and to the rest once it has ended.
    #[serde(default, skip_serializing_if = "is_default")]
    pub main_first: bool,
    /// Refuse with `agent_busy` while an item is open.
    #[serde(default, skip_serializing_if = "is_default")]
    pub if_idle: bool,
    /// End only the processes and subagents that the open turn started, and close it as `interrupted`. The run goes on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub turn: bool,
    /// Answer `still_stopping` if processes outlive this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait: Option<Span>,
}

/// The body of `POST /v1/runs/{ref}/kill`, which may be empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Kill {
    /// Sent to the main process. Without it, the run is stopped with no grace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<Signal>,
}

/// The body of `POST /v1/prune`, which may be empty. Live runs are never pruned.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Prune {
    /// Keep runs and events younger than this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub older_than: Option<Span>,
    /// Keep this many of the newest ended runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep: Option<u32>,
    /// Count, and delete nothing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dry_run: bool,
}

/// What a prune or a removal deleted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Pruned {
    /// Runs, with their items and logs.
    pub runs: u64,
    /// Agents that had no run left.
    pub agents: u64,
    /// Events.
    pub events: u64,
    /// Tasks that had finished or were cancelled.
    #[serde(default, skip_serializing_if = "super::is_default")]
    pub tasks: u64,
}
