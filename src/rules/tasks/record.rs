//! Tasks and queues as they are stored. Later versions must read these, so a field is only ever added, with a default.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::{EnumIter, EnumString, IntoStaticStr};

use crate::api::limits::{QUEUED, QUEUED_AT_MOST};
use crate::api::{
    Cause, Code, Error, QueueChanges, Result, Task, TaskFilter, TaskId, TaskState, Text, UNLIMITED_QUEUE,
};
use crate::lifecycle::{Exit, RunId, State, Time};
use crate::rules::record::brief;
use crate::rules::{Declared, Record};

/// A task's state, with what became of it once it had started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, EnumIter, EnumString, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Standing {
    Queued,
    Running,
    Exited,
    Failed,
    Cancelled,
}

/// The task that a run belongs to. It is in the run's record, and so on its cgroup too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub id: TaskId,
    pub queue: String,
}

/// A dependency that has not exited.
#[derive(Clone, Debug, PartialEq)]
pub struct Wait {
    pub name: String,
    /// Once it never will: the first failure in the chain, such as `build crashed (code 3)`.
    pub failure: Option<String>,
}

impl Wait {
    /// Why a task with this dependency is cancelled.
    pub fn reason(&self) -> String {
        let (name, failure) = (&self.name, self.failure.as_deref().unwrap_or_default());
        match failure.split(' ').next() == Some(name) {
            true => format!("its dependency {failure}"),
            false => format!("its dependency {name} was cancelled, since {failure}"),
        }
    }
}

/// An agent's final result: how a run ended that no restart follows.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    pub name: String,
    pub run: Option<RunId>,
    pub state: State,
    /// Such as `crashed (code 3)`. None if it exited.
    pub failure: Option<String>,
    /// Whether its environment is to be deleted with it.
    pub remove: bool,
}

impl Outcome {
    /// None while the run lives, or a restart is to follow it.
    pub fn of(record: &Record) -> Option<Self> {
        let (life, state) = (&record.life, record.life.state());
        if state.is_live() || life.replacement().is_some() {
            return None;
        }
        let failure = (state != State::Exited).then(|| match (life.failure(), life.cause(), life.exit()) {
            _ if life.hibernates() => "was hibernated".to_owned(),
            (Some(failure), ..) => format!("could not be launched ({})", failure.message),
            (_, Some(Cause::ExitCode), Some(Exit::Code(code))) => format!("{state} (code {code})"),
            (_, Some(Cause::Signal), Some(Exit::Signal(signal))) => format!("{state} ({signal})"),
            (_, Some(cause), _) if state == State::Crashed => format!("{state} ({cause})"),
            (_, Some(cause), _) => format!("was {state} ({cause})"),
            (_, None, _) => format!("was {state}"),
        });
        Some(Self { name: record.name.clone(), run: Some(record.id), state, failure, remove: record.remove })
    }

    /// For an agent of which there is no record any more.
    pub fn lost(name: &str, run: Option<RunId>) -> Self {
        let failure = Some("was lost (it has no record)".into());
        Self { name: name.to_owned(), run, state: State::Lost, failure, remove: false }
    }

    /// What those that come after it are told.
    pub fn blame(&self) -> Option<String> {
        self.failure.as_ref().map(|failure| format!("{} {failure}", self.name))
    }
}

/// All that is known of a task. It holds no environment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskRecord {
    /// Its place in the order of arrival. It is the key of its row.
    #[serde(skip)]
    pub number: u64,
    pub id: TaskId,
    pub name: String,
    pub queue: String,
    pub priority: i32,
    pub after: Vec<String>,
    pub command: Vec<Text>,
    pub cwd: Option<Text>,
    pub labels: BTreeMap<String, String>,
    /// The manifest that declares it.
    pub source: Option<String>,
    /// Of the request that added it, if that had an idempotency key.
    pub digest: Option<u32>,
    pub standing: Standing,
    pub run: Option<RunId>,
    pub result: Option<State>,
    pub reason: Option<String>,
    /// What those that come after it are told, once it has failed or been cancelled.
    pub blame: Option<String>,
    /// Someone cancelled it, so a retry of its whole queue leaves it alone.
    pub withdrawn: bool,
    pub queued_at: Time,
    pub started_at: Option<Time>,
    pub ended_at: Option<Time>,
    pub warnings: Vec<String>,
}

impl TaskRecord {
    pub fn new(id: TaskId, name: String, Declared { launch, source, .. }: &Declared, now: Time) -> Self {
        Self {
            number: 0,
            id,
            name,
            queue: launch.queue.as_deref().unwrap_or(UNLIMITED_QUEUE).to_owned(),
            priority: launch.priority.unwrap_or(0),
            after: Vec::new(),
            command: launch.command.clone(),
            cwd: launch.cwd.clone(),
            labels: launch.labels.clone(),
            source: source.clone(),
            digest: None,
            standing: Standing::Queued,
            run: None,
            result: None,
            reason: None,
            blame: None,
            withdrawn: false,
            queued_at: now,
            started_at: None,
            ended_at: None,
            warnings: Vec::new(),
        }
    }

    fn in_standing(&self, standing: Standing) -> Self {
        Self { standing, result: None, reason: None, blame: None, withdrawn: false, ended_at: None, ..self.clone() }
    }

    pub fn requeued(&self, now: Time) -> Self {
        Self { run: None, queued_at: now, started_at: None, ..self.in_standing(Standing::Queued) }
    }

    /// The same with `run` as its latest.
    pub fn started(&self, run: RunId, now: Time) -> Self {
        Self { run: Some(run), started_at: self.started_at.or(Some(now)), ..self.in_standing(Standing::Running) }
    }

    pub fn ended(&self, outcome: &Outcome, now: Time) -> Self {
        let standing = if outcome.failure.is_some() { Standing::Failed } else { Standing::Exited };
        let reason = outcome.failure.as_ref().map(|failure| format!("it {failure}"));
        let (result, blame) = (Some(outcome.state), outcome.blame());
        Self { result, reason, blame, ended_at: Some(now), ..self.in_standing(standing) }
    }

    /// `blame` is the failure that led to it, if it is not the first in its chain.
    pub fn cancelled(&self, reason: String, blame: Option<String>, now: Time) -> Self {
        let blame = blame.or_else(|| Some(format!("{} was cancelled", self.name)));
        Self { reason: Some(reason), blame, ended_at: Some(now), ..self.in_standing(Standing::Cancelled) }
    }

    pub fn is_finished(&self) -> bool {
        !matches!(self.standing, Standing::Queued | Standing::Running)
    }

    pub fn state(&self) -> TaskState {
        match self.standing {
            Standing::Queued => TaskState::Queued,
            Standing::Running | Standing::Exited | Standing::Failed => TaskState::Started,
            Standing::Cancelled => TaskState::Cancelled,
        }
    }

    pub fn passes(&self, TaskFilter { queue, state, label }: &TaskFilter) -> bool {
        queue.as_ref().is_none_or(|queue| *queue == self.queue)
            && state.is_none_or(|state| state == self.state())
            && crate::api::labels::include(&self.labels, label)
    }

    /// The refusal of another launch under its name.
    pub fn name_is_taken(&self) -> Error {
        let Self { name, id, queue, .. } = self;
        let why = format!("the name {name} belongs to task {id}, which is {} in the queue {queue}", self.state());
        Code::AgentBusy.error(format!("{why}; stop it, or use another name"))
    }

    /// What clients are told.
    pub fn view(&self) -> Task {
        self.view_with(self.command.clone())
    }

    /// The view for events, with the command cut short.
    pub fn brief_view(&self) -> Task {
        self.view_with(brief(&self.command))
    }

    fn view_with(&self, command: Vec<Text>) -> Task {
        Task {
            id: self.id,
            name: self.name.clone(),
            queue: self.queue.clone(),
            state: self.state(),
            run: self.run,
            reason: self.reason.clone(),
            result: self.result,
            priority: self.priority,
            after: self.after.clone(),
            command,
            cwd: self.cwd.clone(),
            labels: self.labels.clone(),
            queued_at: self.queued_at,
            started_at: self.started_at,
            ended_at: self.ended_at,
            warnings: self.warnings.clone(),
        }
    }
}

/// What is set for a queue.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// None is no limit.
    pub parallel: Option<u32>,
    pub paused: bool,
    pub max_queued: u32,
}

impl Settings {
    /// Those of a new queue.
    pub fn first(queue: &str) -> Self {
        Self { parallel: (queue != UNLIMITED_QUEUE).then_some(1), paused: false, max_queued: QUEUED }
    }

    pub fn with(self, &QueueChanges { parallel, paused, max_queued }: &QueueChanges) -> Result<Self> {
        if parallel == Some(0) {
            return Err(Code::Invalid.error("parallel must be at least 1; to start nothing, pause the queue"));
        }
        if max_queued.is_some_and(|most| !(1..=QUEUED_AT_MOST).contains(&most)) {
            return Err(Code::Invalid.error(format!("max_queued must be between 1 and {QUEUED_AT_MOST}")));
        }
        Ok(Self {
            parallel: parallel.or(self.parallel),
            paused: paused.unwrap_or(self.paused),
            max_queued: max_queued.unwrap_or(self.max_queued),
        })
    }
}
