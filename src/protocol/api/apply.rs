//! Bringing a set of agents in line with a manifest.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::Display;
use utoipa::ToSchema;

use super::{Error, Launch, QueueChanges, RunId, State, Task, is_default};

/// The label that says which manifest an agent belongs to.
pub const MANIFEST_LABEL: &str = "vigil.manifest";
/// The label that says which of a manifest's entries an agent is, or is a replica of.
pub const ENTRY_LABEL: &str = "vigil.entry";
/// The most agents in one manifest, replicas included.
pub const MANIFEST_AGENTS: usize = 2000;

/// The agents that a manifest declares: the body of `POST /v1/apply`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Apply {
    /// The manifest's name. Its agents get it as the label `vigil.manifest`.
    pub manifest: String,
    /// One launch for each agent, each with a `name`. A change in `env_entries` alone replaces nothing.
    pub agents: Vec<Launch>,
    /// Settings for queues, by name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub queues: BTreeMap<String, QueueChanges>,
    /// Remove the manifest's other agents. Without this, only those are removed whose label
    /// `vigil.entry` is also a declared agent's: its surplus replicas.
    #[serde(default, skip_serializing_if = "is_default")]
    pub prune: bool,
    /// Answer with the plan, and change nothing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dry_run: bool,
}

/// What an apply did, or would do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Applied {
    /// Whether this is only the plan.
    pub dry_run: bool,
    /// The declared agents in order, then the manifest's others.
    pub agents: Vec<ApplyStep>,
}

/// What an apply does to one agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ApplyStep {
    /// The agent.
    pub name: String,
    /// What is done to it.
    pub action: ApplyAction,
    /// The settings that differ, such as `command` or `env.MODEL`. Their values are never shown.
    pub changed: Vec<String>,
    /// Its latest run.
    #[schema(required)]
    pub run: Option<RunId>,
    /// That run's state.
    #[schema(required)]
    pub state: Option<State>,
    /// Its task, if it has one: it names a queue or dependencies, or it had to wait for room.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<Task>,
    /// Why the step failed. The other steps are carried out all the same.
    #[schema(required)]
    pub error: Option<Error>,
    /// Those of the run that the step launched.
    #[serde(default, skip_serializing_if = "is_default")]
    pub warnings: Vec<String>,
}

/// The kinds of step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ApplyAction {
    /// It is new, and is launched.
    Create,
    /// Its settings changed: it is stopped, and launched with the new ones.
    Replace,
    /// Only its labels changed. It gets the new ones, and is otherwise left alone.
    Relabel,
    /// It was stopped, lost or archived, and is launched again.
    Start,
    /// It is as declared, and is left alone, also if it has ended by itself.
    Unchanged,
    /// It is no longer declared: it is stopped and archived.
    Remove,
    /// It is no longer declared, and is left alone for want of `prune`.
    Undeclared,
}
