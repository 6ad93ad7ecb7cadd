//! The words that vigil uses about a run.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, EnumString, IntoStaticStr};
use utoipa::ToSchema;

use super::Signal;

/// Where a run is in its life.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    ToSchema,
    Display,
    EnumIter,
    IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    /// Recorded, not yet executed.
    Starting,
    /// The main process is alive.
    Running,
    /// The cgroup is frozen.
    Paused,
    /// The main process ended, and its descendants are allowed to live on.
    Lingering,
    /// The run, or what is left of it, is being ended.
    Stopping,
    /// The main process returned 0.
    Exited,
    /// The main process returned non-zero or died of a signal, outside a stop.
    Crashed,
    /// vigil ended it.
    Stopped,
    /// It never launched.
    Error,
    /// It is certainly gone, and the kernel no longer holds its status.
    Lost,
}

impl State {
    /// Whether the run can still change. A terminal state never does.
    pub fn is_live(self) -> bool {
        match self {
            Self::Starting | Self::Running | Self::Paused | Self::Lingering | Self::Stopping => true,
            Self::Exited | Self::Crashed | Self::Stopped | Self::Error | Self::Lost => false,
        }
    }
}

/// Why a run ended.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    ToSchema,
    Display,
    EnumIter,
    IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    /// The main process returned.
    ExitCode,
    /// A signal killed the main process.
    Signal,
    /// The kernel killed the main process for memory.
    Oom,
    /// A client asked for the stop.
    Requested,
    /// It ran past its time-out.
    Timeout,
    /// It wrote nothing for its idle time-out.
    IdleTimeout,
    /// It missed its heartbeat deadline.
    Unhealthy,
    /// Its parent run ended or was stopped.
    ParentEnded,
    /// The process that owned it died.
    OwnerDied,
    /// vigil or the host was shut down.
    Shutdown,
    /// A step of the launch failed.
    Launch,
    /// The host booted again.
    Reboot,
    /// Something else reaped the main process.
    StatusUnavailable,
}

/// A main process's own result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    /// It returned this code.
    Code(u8),
    /// This signal killed it.
    Signal(Signal),
}

impl Exit {
    /// Decodes a status in the form that `wait(2)` gives it.
    pub fn from_wait_status(status: i32) -> Self {
        match libc::WTERMSIG(status) {
            0 => Self::Code(libc::WEXITSTATUS(status) as u8),
            signal => Self::Signal(Signal(signal)),
        }
    }
}

/// Why a launch failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct LaunchFailure {
    /// The step that failed: `exec`, `cwd`, `cgroup`, `clone`, `stdio`, `limits`, `isolate` or `interrupted`.
    pub step: String,
    /// The system's error number, where a system call failed.
    pub errno: Option<i32>,
    /// The step, its subject and the system's text, for people.
    pub message: String,
}

/// What happens to descendants when the main process ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, Display, EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Leftovers {
    /// They get TERM, the grace, then KILL.
    #[default]
    Stop,
    /// They live on, and the run is `lingering`.
    Keep,
}

/// When an ended run is replaced by a new one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, Display, EnumString)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Restart {
    /// Only on request.
    #[default]
    Never,
    /// Unless it exited with 0 or someone stopped it.
    OnFailure,
    /// Unless someone stopped it.
    Always,
}

/// What a run's heartbeats say, apart from its state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Health {
    /// No heartbeat yet, and the first deadline is still ahead.
    Unknown,
    /// The last heartbeat came in time.
    Healthy,
    /// It missed a deadline.
    Unhealthy,
}
