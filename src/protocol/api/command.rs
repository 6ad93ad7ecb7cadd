//! A command that is launched, awaited and forgotten in one request.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Launch, Rlimit, Run, Size, Span, Text, is_default};

/// The body of `POST /v1/commands`. All but `input` and `output_max` are as in a launch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Command {
    /// The program and its arguments. The program is looked up in the run's own `PATH`.
    pub command: Vec<Text>,
    /// All of its stdin. The default is `/dev/null`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<Text>,
    /// The most that is given back of each output, counted from its end. The default is 1M.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_max: Option<Size>,
    /// Its name while it runs. One is generated when it is not given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The caller's own tags.
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: BTreeMap<String, String>,
    /// An absolute directory. The default is `HOME`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<Text>,
    /// Variables laid over `PATH`, `HOME` and `USER`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, Text>,
    /// More variables as `NAME=VALUE`, for names that are not UTF-8.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env_entries: Vec<Text>,
    /// Variables to remove.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unset_env: Vec<Text>,
    /// Start from an empty environment.
    #[serde(default, skip_serializing_if = "is_default")]
    pub clear_env: bool,
    /// The file mode mask. The default is 0o022, which is 18.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub umask: Option<u32>,
    /// The descriptor limit. The default is the calling process's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub open_files: Option<Rlimit>,
    /// The time between TERM and KILL. The default is 10s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grace: Option<Span>,
    /// Stop it after this long.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Span>,
    /// Stop it after this long without output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_timeout: Option<Span>,
    /// The run to launch below. The default is the run that the caller is in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
    /// Launch a top-level run from inside another.
    #[serde(default, skip_serializing_if = "is_default")]
    pub no_parent: bool,
    /// Stop it when this process dies. The default is the caller.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<u32>,
    /// The memory limit of the command and all that it starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Size>,
    /// Their CPU limit, in cores.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<f64>,
    /// Their limit on processes and threads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pids: Option<u32>,
    /// Deny it any signal to a process outside itself.
    #[serde(default, skip_serializing_if = "is_default")]
    pub isolate_signals: bool,
}

impl Command {
    /// The most bytes that are given back of each output.
    pub(crate) fn output_bytes(&self) -> u64 {
        self.output_max.map_or(1 << 20, |size| size.0)
    }

    /// Its launch, and its input.
    pub(crate) fn split(self) -> (Launch, Option<Text>) {
        let launch = Launch {
            // The log drops whole segments, each of up to half its cap.
            log_max: Some(Size(self.output_bytes().clamp(1 << 16, 1 << 52) * 2)),
            interactive: self.input.is_some(),
            remove: true,
            command: self.command,
            name: self.name,
            labels: self.labels,
            cwd: self.cwd,
            env: self.env,
            env_entries: self.env_entries,
            unset_env: self.unset_env,
            clear_env: self.clear_env,
            umask: self.umask,
            open_files: self.open_files,
            grace: self.grace,
            timeout: self.timeout,
            idle_timeout: self.idle_timeout,
            parent: self.parent,
            no_parent: self.no_parent,
            owner: self.owner,
            memory: self.memory,
            cpus: self.cpus,
            pids: self.pids,
            isolate_signals: self.isolate_signals,
            ..Launch::default()
        };
        (launch, self.input)
    }
}

/// The answer to `POST /v1/commands`: the ended run, with its output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Finished {
    /// How it ended, and what it used.
    #[serde(flatten)]
    pub run: Run,
    /// The end of its stdout.
    pub stdout: Text,
    /// How many bytes of stdout came before that.
    pub stdout_dropped: u64,
    /// The end of its stderr.
    pub stderr: Text,
    /// How many bytes of stderr came before that.
    pub stderr_dropped: u64,
}
