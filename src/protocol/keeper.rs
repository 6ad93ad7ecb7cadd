//! What is said on `keeper.sock`. It only grows: a new daemon must work with an older keeper, so
//! a field is added with a default, and a message is added with a higher [`PROTOCOL`].

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::api::{Descriptor, Rlimit, Stream, Text, TtySize};
use crate::lifecycle::{Attributes, Exit, LaunchFailure, Moment, Mono, RunId};

/// The newest version of this protocol that this build speaks.
pub const PROTOCOL: u32 = 2;
/// The first version whose launches carry attributes and spare readers.
pub const WITH_ATTRIBUTES: u32 = 2;

/// A run's descriptors by purpose.
pub type Descriptors = BTreeMap<Descriptor, OwnedFd>;

/// A message to the keeper. One with a `call` number gets exactly one [`Notice::Reply`].
/// One about a run that the keeper does not hold is ignored, or answered with [`Reply::NotHeld`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// From any command that finds no daemon: start one, unless one is there or on its way.
    /// A descriptor, if one is sent, is the binary to run. Answered by [`Notice::DaemonStarted`].
    StartDaemon {
        /// The `VIGIL_*` variables to start it with.
        env: BTreeMap<String, Text>,
    },
    /// The sender is the daemon from now on. Its binary comes as a descriptor, to revive it from.
    /// The keeper first handles all that the previous daemon had sent. It then sends one
    /// [`Notice::Holding`] for each run, and [`Notice::Welcome`].
    Hello {
        /// The daemon's [`PROTOCOL`].
        protocol: u32,
        /// The `VIGIL_*` variables to revive it with.
        env: BTreeMap<String, Text>,
    },
    /// The daemon has finished recovery and answers requests.
    Ready,
    /// The daemon is leaving on request, and is not to be revived.
    Goodbye,
    /// Start a process. Answered by [`Notice::Started`] or [`Notice::Failed`]. The run is held from
    /// now until [`Notice::Closed`], and a second launch of it is ignored.
    Launch {
        run: RunId,
        program: Box<Program>,
        streams: Streams,
        /// What the descriptors sent with this are.
        descriptors: Vec<Descriptor>,
    },
    /// Take over a run that this keeper did not launch: an earlier keeper's, or one that
    /// `vigil exec` forked. If its process falls to the keeper, it is not reaped before `Release`.
    Hold { run: RunId, pid: Option<u32>, streams: Streams, descriptors: Vec<Descriptor> },
    /// The run's end is committed: reap it, log what is left, close everything and send
    /// [`Notice::Closed`]. A foreground client's copy is logged to its end first.
    Release { run: RunId },
    /// Log all the output that can be read now, and answer [`Reply::Progress`]. If a fault of the host
    /// holds the log up, the answer waits for that. About `RunId(0)`, which no run has, this is a ping.
    Sync { call: u64, run: RunId },
    /// Answer [`Reply::Progress`] once the stream is longer than `offset`, or the run is closed.
    /// The oldest call is answered early when more wait than the daemon can have clients.
    Await { call: u64, run: RunId, stream: Stream, offset: u64 },
    /// A reader has taken every byte before `offset`.
    Taken { run: RunId, stream: Stream, offset: u64 },
    /// Stop reading a stream and close its source, so that its writer gets SIGPIPE.
    CloseOutput { run: RunId, stream: Stream },
    /// Write the frame's bytes to the run's input, skipping those before `input_bytes` when an
    /// `offset` is given. Answered with [`Reply::Progress`] once all of them are written.
    Input { call: u64, run: RunId, offset: Option<u64>, close: bool },
    /// Answer [`Reply::Progress`] at once, with `input_bytes` as it will be when the waiting writes are done.
    Claim { call: u64, run: RunId },
    /// As `Input`, for lines that a person would paste and then submit with Enter.
    Send { call: u64, run: RunId },
    /// Answer [`Reply::Reader`] once the program on the run's terminal takes input, or `within` has passed.
    /// With no `within`, only a program that is still starting is waited for. Since protocol 2.
    AwaitReader { call: u64, run: RunId, within: Option<Duration> },
    /// Join the socket that is sent with this to the run's terminal. `history` bounds the scrollback that it gets.
    Attach {
        run: RunId,
        size: Option<TtySize>,
        read_only: bool,
        #[serde(default)]
        history: Option<u32>,
    },
    /// Answer [`Reply::Screen`], which begins with up to `history` rows of scrollback.
    Capture {
        call: u64,
        run: RunId,
        formatted: bool,
        #[serde(default)]
        history: u32,
    },
    /// Execute the binary that is sent with this, keeping every child, descriptor and connection.
    /// The new binary answers [`Reply::Upgraded`]; the old one answers [`Reply::Refused`].
    Upgrade { call: u64 },
    /// No run is left: exit for good.
    Exit,
    /// A message from a later protocol.
    #[serde(untagged)]
    Unknown(serde_json::Value),
}

/// How to execute a command.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    pub command: Vec<Text>,
    /// The whole environment, as `NAME=VALUE`.
    pub env: Vec<Text>,
    pub cwd: Text,
    pub umask: u32,
    pub open_files: Option<Rlimit>,
    pub isolate_signals: bool,
    /// Start with SIGHUP ignored, which a terminal's session leader sends to its group when it exits.
    #[serde(default)]
    pub ignore_hangup: bool,
    /// The outputs are write-only FIFOs, of which the command is to inherit a reading end too. From protocol 2.
    #[serde(default)]
    pub spare_readers: bool,
    /// From protocol 2. `open_files` stands in for one of its limits.
    #[serde(default)]
    pub attributes: Attributes,
    /// The cgroup directory to be born in.
    pub cgroup: Text,
}

/// How to keep a run's streams.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Streams {
    /// The most bytes to keep of each.
    pub log_max: u64,
    pub lossless: bool,
    /// Set when `StdoutSource` is the master of a terminal that the keeper emulates and writes input to.
    pub terminal: Option<TtySize>,
    /// The lines of scrollback that the terminal keeps, if not the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scrollback: Option<u32>,
    /// Where an earlier keeper had come to.
    pub progress: Progress,
}

/// How far a run's streams have come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// Bytes read from stdout, dropped ones included.
    pub stdout_bytes: u64,
    pub stderr_bytes: u64,
    /// Bytes of stdout that a reader has taken.
    pub stdout_taken: u64,
    pub stderr_taken: u64,
    pub input_bytes: u64,
    /// When output was last read.
    pub last_output: Option<Mono>,
}

/// A message from the keeper.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    /// A daemon answers requests now, or could not start for this reason.
    DaemonStarted { error: Option<String> },
    /// A run that the keeper holds, with duplicates of its open descriptors.
    Holding { run: RunId, held: Held, descriptors: Vec<Descriptor> },
    /// The end of the answer to `Hello`.
    Welcome(Welcome),
    /// The command was executed. Its pidfd comes with this.
    Started { run: RunId, pid: u32 },
    /// The command was not executed, and its process, if it had one, has ended.
    Failed { run: RunId, failure: LaunchFailure },
    /// A held process ended. `exit` is none when it was another's child, and the kernel no longer says.
    Exited { run: RunId, exit: Option<Exit>, at: Moment },
    /// A signal has stopped or continued a held process. From protocol 2.
    Suspension { run: RunId },
    /// The run is no longer held, and its log is complete.
    Closed { run: RunId, progress: Progress },
    /// The answer to a request with this `call` number.
    Reply { call: u64, reply: Reply },
    /// A message from a later protocol.
    #[serde(untagged)]
    Unknown(serde_json::Value),
}

/// Who the keeper is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub protocol: u32,
    pub version: String,
    pub pid: u32,
    /// The cgroup directory that vigil owns.
    pub cgroup_root: Text,
    /// Whether a stub in a systemd unit replaces this keeper, so that the daemon need not.
    pub supervised: bool,
}

/// What the keeper knows of a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Held {
    pub pid: Option<u32>,
    pub phase: Phase,
    pub streams: Streams,
}

/// The last notice that the keeper sent, or would have sent, about a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// None yet: `Started` or `Failed` will follow.
    Launching,
    Started,
    Failed {
        failure: LaunchFailure,
    },
    Exited {
        exit: Option<Exit>,
        at: Moment,
    },
}

/// The answer to a call.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Progress(Progress),
    Screen {
        text: String,
    },
    /// Whether the terminal's program takes input.
    Reader {
        ready: bool,
    },
    Upgraded(Welcome),
    /// The keeper does not hold the run, so its log is complete.
    NotHeld,
    /// The run has no input, or that is closed.
    InputClosed,
    /// The call cannot be carried out, for this reason.
    Refused {
        reason: String,
    },
}
