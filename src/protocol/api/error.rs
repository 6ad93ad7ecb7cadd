//! Failures, each with a stable code.

use serde::{Deserialize, Serialize};
use strum::Display;
use utoipa::ToSchema;

/// The stable part of a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Code {
    /// No such agent, run, item, process or route.
    NotFound,
    /// The name, or the session's turn, is held by something that is really alive.
    AgentBusy,
    /// The run still has processes.
    AgentLive,
    /// The run's state does not allow this.
    NotRunning,
    /// The launch was recorded, and failed.
    LaunchFailed,
    /// The item is closed already.
    ItemClosed,
    /// The approval can no longer be answered.
    ApprovalExpired,
    /// This host, run or version cannot do that.
    Unsupported,
    /// The request is malformed.
    Invalid,
    /// The request is past a stated limit.
    TooLarge,
    /// The database cannot be written.
    StorageFull,
    /// A cap on live runs, connections, descriptors or request bodies is reached.
    AtCapacity,
    /// Processes outlived the time given to the stop.
    StillStopping,
    /// No daemon answered. This says nothing about any run.
    DaemonUnreachable,
    /// The cursor was pruned, or is not in this history.
    CursorExpired,
    /// Another writer has claimed the run's input.
    Superseded,
    /// The caller may not do this.
    Forbidden,
    /// The keeper does not answer, and this request needs it.
    KeeperUnreachable,
    /// The keeper should be replaced first. Only a request with the header `Vigil-Renew` gets this.
    KeeperUnfit,
    /// The program on the terminal did not take input in the time given.
    NotReady,
    /// What a wait was for did not happen within its `timeout`. Nothing was changed.
    TimedOut,
    /// The name or id is that of a task which waits, and so has no run.
    Queued,
    /// The name or id is that of a task which was cancelled, and so has no run.
    Cancelled,
    /// A fault in vigil, or a code from a later version.
    #[serde(other)]
    Internal,
}

/// A failure: a code for programs and a message for people.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// What kind of failure it is.
    pub code: Code,
    /// What failed, on what, and what to do next.
    pub message: String,
    /// With `launch_failed`, the run that recorded it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<super::RunId>,
}

/// The body of every failed request.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ErrorBody {
    /// The failure.
    pub error: Error,
}

/// The result of a request.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Code {
    /// A failure with this code.
    pub fn error(self, message: impl Into<String>) -> Error {
        Error { code: self, message: message.into(), run: None }
    }

    /// The HTTP status that carries this code.
    pub fn status(self) -> u16 {
        match self {
            Self::Invalid => 400,
            Self::Forbidden => 403,
            Self::NotFound => 404,
            Self::AgentBusy
            | Self::AgentLive
            | Self::NotRunning
            | Self::NotReady
            | Self::TimedOut
            | Self::Queued
            | Self::Cancelled
            | Self::ItemClosed
            | Self::ApprovalExpired
            | Self::StillStopping
            | Self::KeeperUnfit
            | Self::Superseded => 409,
            Self::CursorExpired => 410,
            Self::TooLarge => 413,
            Self::LaunchFailed | Self::Unsupported => 422,
            Self::AtCapacity => 429,
            Self::Internal => 500,
            Self::DaemonUnreachable | Self::KeeperUnreachable => 503,
            Self::StorageFull => 507,
        }
    }
}
