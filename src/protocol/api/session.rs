//! An agent's conversation, and the requests that put it to sleep and bring it back.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Span, Text, is_default};

/// The conversation that a run's agent is in: also the body of `POST /v1/runs/{ref}/session`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Session {
    /// The program. vigil can resume `claude`, `codex` and `gemini`.
    pub agent: String,
    /// The agent's id for the conversation, which its items have as their `session`.
    pub id: String,
    /// The directory that it began in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub directory: Option<Text>,
    /// The file in which the agent writes it down. vigil follows that during a turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transcript: Option<Text>,
    /// The agent's process, as it numbers itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    /// Whether it has had no prompt yet, so that there is nothing to resume.
    #[serde(default, skip_serializing_if = "is_default")]
    pub empty: bool,
    /// Whether the agent still had work in the background when its last turn ended.
    #[serde(default, skip_serializing_if = "is_default")]
    pub background: bool,
    /// Whether its transcript is missing or damaged, so that the conversation would end with the agent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unsaved: bool,
}

impl Session {
    /// A conversation of which nothing else is known.
    pub fn new(agent: impl Into<String>, id: impl Into<String>) -> Self {
        let (directory, transcript, pid, empty, background, unsaved) = Default::default();
        Self { agent: agent.into(), id: id.into(), directory, transcript, pid, empty, background, unsaved }
    }
}

/// The body of `POST /v1/runs/{ref}/hibernate`, which may be empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Hibernate {
    /// The time between TERM and KILL. The default is the run's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grace: Option<Span>,
}

/// The body of `POST /v1/runs/{ref}/start`, which may be empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Start {
    /// Variables to set, for this run and later ones.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, Text>,
    /// Variables to remove, unless `env` sets them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unset_env: Vec<Text>,
    /// Continue the conversation of the run that `{ref}` means.
    #[serde(default, skip_serializing_if = "is_default")]
    pub resume: bool,
}
