//! A run as it is stored. Later versions must read this, so a field is only ever added, with a default.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::activity::Doing;
use super::owners::Keep;
use super::tasks::Membership;
use crate::api::{Code, Error, Launch, LeftBehind, Limits, Result, Run, Session, Text, Usage, labels};
use crate::lifecycle::{Attributes, Exit, Identity, Life, RunId, State};
use crate::protocol::keeper::Streams;

const BRIEF_COMMAND_BYTES: usize = 1024;

/// Who started a run's process, and who relays its streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// The keeper, which also holds its streams.
    Detached,
    /// The keeper, for a client that relays its streams.
    Foreground,
    /// `vigil exec`, whose own streams it has.
    InPlace,
    /// Something other than vigil. It has no cgroup.
    Tracked,
}

/// What an agent's next run is made from.
#[derive(Clone, Debug, PartialEq)]
pub struct Declared {
    pub launch: Launch,
    /// The manifest that declares the agent.
    pub source: Option<String>,
    /// Those of whoever first launched it.
    pub attributes: Attributes,
}

/// All that is known of a run. It holds no environment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// Its place among all runs, in the order of their launches. It is the key of its row.
    #[serde(skip)]
    pub number: u64,
    pub id: RunId,
    pub name: String,
    pub attempt: u32,
    pub parent: Option<RunId>,
    pub background: bool,
    pub origin: Origin,
    pub command: Vec<Text>,
    pub cwd: Option<Text>,
    pub labels: BTreeMap<String, String>,
    pub cgroup: Option<Text>,
    pub isolated: bool,
    pub limits: Limits,
    /// The boot in which its pids and monotonic times mean something.
    pub boot: String,
    pub main: Option<Identity>,
    /// The process whose death stops it.
    pub owner: Option<Identity>,
    /// The client that relays its streams, or that is its parent.
    pub client: Option<Identity>,
    /// The client stops along with the main process, and has to be woken.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub client_suspends: bool,
    /// Its client is a `vigil wrap`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub wrapped: bool,
    /// It outlives that client's host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keep: Option<Keep>,
    pub life: Life,
    /// What it last reported. [`Self::doing`] says whether that still holds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reported: Option<Doing>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session: Option<Box<Session>>,
    pub stop_reason: Option<String>,
    pub usage: Usage,
    pub tree_usage: Usage,
    pub streams: Streams,
    /// It has ended, and a background subagent below it has not.
    pub draining: bool,
    /// It is to be deleted once it has ended.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub remove: bool,
    /// Of the launch, if that had an idempotency key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_behind: Vec<LeftBehind>,
    /// What held its replacement back at the last try.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart_obstacle: Option<String>,
    /// Why its replacement can never be launched.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart_refused: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<Membership>,
}

impl Record {
    /// A first, top-level attempt of which nothing else is known yet.
    pub fn new(id: RunId, name: String, origin: Origin, life: Life, boot: String) -> Self {
        Self {
            number: 0,
            id,
            name,
            attempt: 1,
            parent: None,
            background: false,
            origin,
            command: Vec::new(),
            cwd: None,
            labels: BTreeMap::new(),
            cgroup: None,
            isolated: false,
            limits: Limits::default(),
            boot,
            main: None,
            owner: None,
            client: None,
            client_suspends: false,
            wrapped: false,
            keep: None,
            life,
            reported: None,
            session: None,
            stop_reason: None,
            usage: Usage::default(),
            tree_usage: Usage::default(),
            streams: Streams::default(),
            draining: false,
            remove: false,
            digest: None,
            warnings: Vec::new(),
            left_behind: Vec::new(),
            restart_obstacle: None,
            restart_refused: None,
            task: None,
        }
    }

    pub fn is_live(&self) -> bool {
        self.life.state().is_live()
    }

    /// Whether its agent can still do anything. That of a lingering run may be among the processes that live on.
    pub fn can_act(&self) -> bool {
        self.is_live() && !(self.life.main_has_ended() && self.life.state() == State::Stopping)
    }

    pub fn doing(&self) -> Option<Doing> {
        self.reported.filter(|_| self.can_act())
    }

    pub fn has_labels(&self, wanted: &[String]) -> bool {
        labels::include(&self.labels, wanted)
    }

    /// The refusal of something that its state does not allow.
    pub fn not_running(&self, consequence: &str) -> Error {
        Code::NotRunning.error(format!("{} is {}, so {consequence}", self.name, self.life.state()))
    }

    /// Refuses while any process of the run, or of a run below it, lives.
    pub fn check_ended(&self) -> Result<()> {
        let why = match self {
            Self { name, life, .. } if self.is_live() => format!("{name} is {}", life.state()),
            Self { name, draining: true, .. } => format!("a background subagent of {name} still lives"),
            _ => return Ok(()),
        };
        Err(Code::AgentLive.error(format!("{why}; stop it first")))
    }

    /// Whether a daemon that starts has something to do about it.
    pub fn is_open(&self) -> bool {
        self.is_live() || self.draining || self.life.replacement().is_some()
    }

    /// What clients are told.
    pub fn view(&self) -> Run {
        Run { left_behind: self.left_behind.clone(), ..self.view_with(self.command.clone()) }
    }

    /// The view for an item's events. The command is cut short, since it may hold a whole prompt and there may be
    /// thousands of these events. What it left behind is left out.
    pub fn brief_view(&self) -> Run {
        self.view_with(brief(&self.command))
    }

    fn view_with(&self, command: Vec<Text>) -> Run {
        let (life, failure) = (&self.life, self.life.failure());
        let (exit_code, signal) = match life.exit() {
            Some(Exit::Code(code)) => (Some(code), None),
            Some(Exit::Signal(signal)) => (None, Some(signal)),
            None => (None, None),
        };
        Run {
            id: self.id,
            name: self.name.clone(),
            attempt: self.attempt,
            parent: self.parent,
            background: self.background,
            task: self.task.as_ref().map(|task| task.id),
            queue: self.task.as_ref().map(|task| task.queue.clone()),
            state: life.state(),
            suspended: (!self.is_live()).then_some(false),
            activity: self.doing().map(|doing| doing.activity),
            activity_since: self.doing().map(|doing| doing.since),
            hibernated: life.hibernates() && !self.is_live(),
            session: self.session.as_deref().cloned(),
            cause: life.cause(),
            exit_code,
            signal,
            error: failure.map(|failure| failure.message.clone()),
            error_step: failure.map(|failure| failure.step.clone()),
            errno: failure.and_then(|failure| failure.errno),
            stop_reason: self.stop_reason.clone(),
            pid: self.main.map(|main| main.pid),
            cgroup: self.cgroup.clone(),
            command,
            cwd: self.cwd.clone(),
            labels: self.labels.clone(),
            started_at: life.started.wall,
            ended_at: life.ended_at(),
            restart: life.policy.restart,
            next_restart_at: life.replacement().map(|replacement| replacement.at.wall),
            restart_waits: life.replacement().and_then(|_| self.restart_obstacle.clone()),
            restart_gave_up: super::restart::gave_up(self),
            left_behind: Vec::new(),
            archived: false,
            tracked: self.origin == Origin::Tracked,
            tty: self.streams.terminal.is_some(),
            health: life.health(),
            limits: self.limits,
            oom_kills: life.oom_kills(),
            usage: self.usage,
            tree_usage: self.tree_usage,
            input_bytes: self.streams.progress.input_bytes,
            dropped_bytes: None,
            unrecorded: false,
            warnings: self.warnings.clone(),
            node: None,
            items: None,
            processes: None,
        }
    }
}

/// The first arguments of a command.
pub(super) fn brief(command: &[Text]) -> Vec<Text> {
    let mut room = BRIEF_COMMAND_BYTES;
    let fits = |argument: &&Text| room.checked_sub(argument.as_bytes().len() + 1).map(|left| room = left).is_some();
    command.iter().take_while(fits).cloned().collect()
}
