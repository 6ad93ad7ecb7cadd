//! The daemon's own status, and the requests that act on it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Text, Time, is_default};

/// The answer to `GET /v1/daemon`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Status {
    /// The daemon's process.
    pub daemon_pid: u32,
    /// The keeper's process; null while it is being replaced.
    #[schema(required)]
    pub keeper_pid: Option<u32>,
    /// The daemon's version.
    pub version: String,
    /// The keeper's.
    #[schema(required)]
    pub keeper_version: Option<String>,
    /// The cgroup directory that vigil owns.
    pub cgroup_root: Text,
    /// The directory that holds the database and logs.
    pub home: Text,
    /// `power` or `process`.
    pub durability: String,
    /// When this daemon started.
    pub started_at: Time,
    /// Names this daemon start.
    pub epoch: String,
    /// The newest event.
    pub seq: u64,
    /// How many runs are live.
    pub live_runs: u64,
    /// Why the database cannot be written, while that is so.
    #[schema(required)]
    pub storage_error: Option<String>,
    /// Why the keeper cannot be used, while it is hung or cannot be started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keeper_error: Option<String>,
}

/// The answer to `GET /v1/daemon/inheritance`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Inheritance {
    /// The `warnings` that a run of this caller's would have.
    pub warnings: Vec<String>,
    /// Whether a keeper that the caller started would do better, and the present one may make way for it.
    pub replaceable: bool,
}

/// The body of `POST /v1/daemon/stop`, which may be empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Shutdown {
    /// End every launched run and the keeper too, and remove the cgroups.
    #[serde(default, skip_serializing_if = "is_default")]
    pub all: bool,
    /// With `all`: the host is going down, so agents with a restart policy return at the next start.
    #[serde(default, skip_serializing_if = "is_default")]
    pub host: bool,
}

/// The body of `POST /v1/daemon/upgrade`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Upgrade {
    /// The absolute path of the binary that both processes move to.
    pub binary: Text,
}
