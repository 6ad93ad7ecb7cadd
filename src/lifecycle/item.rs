//! The life of an item: work inside a run that has no process of its own.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr};
use utoipa::ToSchema;

use super::State;

/// What an item stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, Display, EnumString, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ItemKind {
    /// One prompt and the work that answers it.
    Turn,
    /// A shell command.
    Command,
    /// A tool call.
    Tool,
    /// A subagent that runs inside its parent's process.
    Subagent,
    /// A question that waits for an answer.
    Approval,
}

/// Where an item is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, Display, EnumString, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ItemState {
    /// Not begun, or not answered.
    Pending,
    /// Under way.
    Running,
    /// It finished well.
    Completed,
    /// It finished badly.
    Failed,
    /// It was closed before it began.
    Cancelled,
    /// It was closed while under way.
    Interrupted,
    /// The approval was granted.
    Allowed,
    /// The approval was refused.
    Denied,
    /// The approval can no longer be answered.
    Expired,
}

impl ItemState {
    /// Whether the item can still change.
    pub fn is_open(self) -> bool {
        matches!(self, Self::Pending | Self::Running)
    }

    /// Whether an item of `kind` can close in this state.
    pub fn closes(self, kind: ItemKind) -> bool {
        match self {
            Self::Pending | Self::Running => false,
            Self::Completed | Self::Failed | Self::Cancelled | Self::Interrupted => kind != ItemKind::Approval,
            Self::Allowed | Self::Denied | Self::Expired => kind == ItemKind::Approval,
        }
    }

    /// What an item becomes when the run or item that holds it closes.
    pub fn abandoned(self, kind: ItemKind) -> Self {
        match (self, kind) {
            (Self::Pending, ItemKind::Approval) => Self::Expired,
            (Self::Pending, _) => Self::Cancelled,
            (Self::Running, _) => Self::Interrupted,
            (closed, _) => closed,
        }
    }

    /// What an item bound to a child run becomes when that run is in `state`.
    pub fn mirroring(state: State) -> Self {
        match state {
            State::Starting | State::Running | State::Paused | State::Lingering | State::Stopping => Self::Running,
            State::Exited => Self::Completed,
            State::Crashed | State::Error => Self::Failed,
            State::Stopped | State::Lost => Self::Interrupted,
        }
    }
}
