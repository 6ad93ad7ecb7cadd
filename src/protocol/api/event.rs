//! Events and the cursors that follow them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Item, Queue, Run, Task, Time};

/// One committed change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Event {
    /// Its number. There is no gap.
    pub seq: u64,
    /// Names the daemon start that recorded it.
    pub epoch: String,
    /// When it was recorded.
    pub time: Time,
    /// `run.<state>`, `run.activity`, `run.adopted`, `run.oom`, `run.drained`, `run.healthy`,
    /// `run.relabelled`, `run.restart_waiting`, `run.restart_cancelled`, `item.<state>`,
    /// `task.queued`, `task.started`, `task.exited`, `task.failed`, `task.cancelled`, `queue.changed`, `queue.removed`,
    /// `agent.archived`, `agent.removed` or `daemon.started`.
    pub kind: String,
    /// The run after the change, or the run that holds the item, with only the first 1 KiB of its arguments.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<Run>,
    /// The item after the change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub item: Option<Item>,
    /// The task after the change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<Task>,
    /// The queue after the change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queue: Option<Queue>,
}

impl Event {
    /// One that is about nothing yet.
    pub(crate) fn bare(seq: u64, epoch: &str, time: Time, kind: String) -> Self {
        Self { seq, epoch: epoch.to_owned(), time, kind, run: None, item: None, task: None, queue: None }
    }

    /// Where to resume after this event.
    pub fn cursor(&self) -> Cursor {
        Cursor { epoch: Some(self.epoch.clone()), seq: self.seq }
    }
}

/// A place in the history of events: `SEQ`, or `EPOCH:SEQ`, which also detects a restored database.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Cursor {
    /// The epoch in which `seq` was seen.
    pub epoch: Option<String>,
    /// The last event that was seen.
    pub seq: u64,
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.epoch {
            Some(epoch) => write!(f, "{epoch}:{}", self.seq),
            None => write!(f, "{}", self.seq),
        }
    }
}

impl FromStr for Cursor {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (epoch, seq) = text.split_once(':').map_or((None, text), |(epoch, seq)| (Some(epoch.to_owned()), seq));
        let seq = seq.parse().map_err(|_| format!("{text:?} is not a cursor; write SEQ or EPOCH:SEQ"))?;
        Ok(Self { epoch, seq })
    }
}

crate::lifecycle::written_as_text!(Cursor);

/// The query of `GET /v1/events`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct EventQuery {
    /// Give the events after this. It may also be `now`, a time, or a duration ago. The default is every event that is kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[param(value_type = Option<String>, example = "7")]
    pub since: Option<Cursor>,
    /// With `false`, end the answer at the newest event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub follow: Option<bool>,
}

/// Which events to give: more of the query of `GET /v1/events`. Each field may be repeated.
#[derive(Clone, Debug, Default, PartialEq, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct EventFilter {
    /// Only those of one of these runs and their items: an id, `@self`, or a name, which means all of that agent's
    /// runs, future ones too.
    #[param(required = false)]
    pub run: Vec<String>,
    /// Only those of runs that had each of these, as `KEY=VALUE` or `KEY`.
    #[param(required = false)]
    pub label: Vec<String>,
    /// Only those of one of these kinds, such as `run.crashed`, or `run` for all that begin so.
    #[param(required = false)]
    pub kind: Vec<String>,
}
