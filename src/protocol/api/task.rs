//! Tasks, which are launches that wait, and the queues that they wait in.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};
use utoipa::{IntoParams, ToSchema};

use super::{Launch, RunId, State, Text, Time, is_default};

/// The queue of the tasks that name none. It alone has no limit on its slots until it is given one.
pub const UNLIMITED_QUEUE: &str = "unlimited";

/// A task's id: `t_` and 16 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(into = "String", try_from = "String")]
#[schema(value_type = String, example = "t_7be52d6483f9a1c0")]
pub struct TaskId(pub u64);

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "t_{:016x}", self.0)
    }
}

impl FromStr for TaskId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let id = text.strip_prefix("t_").and_then(|hex| u64::from_str_radix(hex, 16).ok()).map(Self);
        id.filter(|id| id.to_string() == text).ok_or_else(|| format!("{text:?} is not a task id"))
    }
}

crate::lifecycle::written_as_text!(TaskId);

impl Launch {
    /// Whether it asks to wait as a task.
    pub fn is_task(&self) -> bool {
        self.queue.is_some() || !self.after.is_empty() || self.priority.is_some()
    }
}

/// Where a task is. What follows its start is its run's to tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, Display, EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum TaskState {
    /// It waits.
    Queued,
    /// It has a run, which may have ended.
    Started,
    /// It will not start, unless it is retried.
    Cancelled,
}

/// A launch that waits, or that did. Its environment is never shown.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Task {
    /// Its id.
    pub id: TaskId,
    /// The name of its agent, which is taken from the moment that it is queued.
    pub name: String,
    /// Its queue.
    pub queue: String,
    /// Where it is.
    pub state: TaskState,
    /// Its latest run, once it has started.
    #[schema(required)]
    pub run: Option<RunId>,
    /// Why it waits, was cancelled or failed. Null in the event `task.queued`.
    #[schema(required)]
    pub reason: Option<String>,
    /// How its last run ended, once no restart follows.
    #[schema(required)]
    pub result: Option<State>,
    /// Higher ones start first.
    pub priority: i32,
    /// The agents that must have `exited` before it starts.
    pub after: Vec<String>,
    /// The program and its arguments. An event has only the first 1 KiB of them.
    pub command: Vec<Text>,
    /// Its directory.
    #[schema(required)]
    pub cwd: Option<Text>,
    /// The labels that its run gets.
    pub labels: BTreeMap<String, String>,
    /// When it was added, or last retried.
    pub queued_at: Time,
    /// When its first run since then was recorded.
    #[schema(required)]
    pub started_at: Option<Time>,
    /// When it got its result, or was cancelled.
    #[schema(required)]
    pub ended_at: Option<Time>,
    /// How its run will differ from a command that its caller started itself.
    #[serde(default, skip_serializing_if = "is_default")]
    pub warnings: Vec<String>,
}

/// A queue's settings, and the count of its tasks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Queue {
    /// Its name.
    pub name: String,
    /// Its slots: how many of its tasks run at one time. Null is no limit.
    #[schema(required)]
    pub parallel: Option<u32>,
    /// Whether it starts nothing.
    pub paused: bool,
    /// The most tasks that may wait in it.
    pub max_queued: u32,
    /// The slots in use. A task keeps its slot between restarts, and until its cgroup is empty.
    pub busy: u64,
    /// Tasks that wait.
    pub queued: u64,
    /// Tasks that have started and have no result yet.
    pub running: u64,
    /// Tasks whose result is `exited`.
    pub exited: u64,
    /// Tasks with any other result.
    pub failed: u64,
    /// Tasks that are cancelled.
    pub cancelled: u64,
}

impl Queue {
    /// Whether nothing of it is queued or live.
    pub fn is_idle(&self) -> bool {
        self.queued + self.running + self.busy == 0
    }
}

/// The body of `POST /v1/queues/{name}`. What is left out stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct QueueChanges {
    /// Its slots. A new queue has 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parallel: Option<u32>,
    /// Whether it starts nothing. What has started goes on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paused: Option<bool>,
    /// The most tasks that may wait in it. A new queue takes 200,000.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_queued: Option<u32>,
}

/// The query of `GET /v1/tasks`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct TaskFilter {
    /// Only those of this queue.
    pub queue: Option<String>,
    /// Only those in this state.
    #[param(inline)]
    pub state: Option<TaskState>,
    /// Only those with this label, as `KEY=VALUE` or `KEY`. It may be repeated, and all must match.
    pub label: Vec<String>,
}

/// The body of a request that cancels tasks, which may be empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Cancel {
    /// Stored with the task.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

/// The body of `POST /v1/queues/{name}/retry`, which may be empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Requeue {
    /// Also bring back the tasks that were cancelled on request.
    #[serde(default, skip_serializing_if = "is_default")]
    pub all: bool,
}

/// What a request did to many tasks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Affected {
    /// How many it changed.
    pub tasks: u64,
    /// How many a retry had to leave as they were.
    pub left: u64,
    /// Why, for the first 10 of those.
    pub reasons: Vec<String>,
}

/// The query of `GET /v1/tasks/{ref}/wait`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct TaskWait {
    /// Answer as soon as it has started.
    #[serde(default, skip_serializing_if = "is_default")]
    pub started: bool,
}
