//! A run's output and input.

use serde::{Deserialize, Serialize};
use strum::Display;
use utoipa::{IntoParams, ToSchema};

use super::{Code, Result, Span, Text, Time, TtySize, is_default};

/// One of a run's two outputs. A terminal's output is `stdout`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Stream {
    /// Descriptor 1.
    #[default]
    Stdout,
    /// Descriptor 2.
    Stderr,
}

/// The query of `GET /v1/runs/{ref}/output`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct OutputQuery {
    /// Which output.
    #[serde(default, skip_serializing_if = "is_default")]
    #[param(inline, required = false)]
    pub stream: Stream,
    /// The first byte wanted. The default is the oldest that is kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
    /// Go on until the run has ended and all its output is sent.
    #[serde(default, skip_serializing_if = "is_default")]
    #[param(required = false)]
    pub follow: bool,
    /// On a lossless run, do not count the bytes as taken; `/output/taken` does that.
    #[serde(default, skip_serializing_if = "is_default")]
    #[param(required = false)]
    pub peek: bool,
    /// The number that `/claim` gave, or 0 before any claim. After a later claim the answer is `superseded`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub writer: Option<u64>,
}

/// How far a driver has come: the body of `POST /v1/runs/{ref}/output/taken`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Taken)]
pub struct Receipt {
    /// Which output.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stream: Stream,
    /// The first byte that it still needs.
    pub offset: u64,
    /// The number that `/claim` gave, or 0 before any claim. After a later claim the answer is `superseded`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub writer: Option<u64>,
}

/// A [`Receipt`] that names no claim.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Taken {
    /// Which output.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stream: Stream,
    /// The first byte that it still needs.
    pub offset: u64,
}

/// The query of `POST /v1/runs/{ref}/input`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct InputQuery {
    /// The offset of the body's first byte. Bytes that were written already are skipped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
    /// End the input after the body.
    #[serde(default, skip_serializing_if = "is_default")]
    #[param(required = false)]
    pub close: bool,
    /// The number that `/claim` gave. It is needed once the input has been claimed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub writer: Option<u64>,
    /// First wait up to this long until the program on the terminal takes input. If it does not, nothing is written,
    /// and the answer is `not_ready`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[param(value_type = Option<String>)]
    pub wait_ready: Option<Span>,
}

/// The answer to a write.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Written {
    /// The next offset.
    pub input_bytes: u64,
}

/// Where a new driver takes up a run's streams: the answer to `POST /v1/runs/{ref}/claim`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Claim {
    /// Pass this with each write. Earlier writers are refused from now on.
    pub writer: u64,
    /// The next input offset.
    pub input_bytes: u64,
    /// The first byte of stdout that no reader has taken.
    pub stdout_taken: u64,
    /// The same for stderr.
    pub stderr_taken: u64,
}

/// The query of `DELETE /v1/runs/{ref}/output`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct CloseOutput {
    /// Which output.
    #[serde(default, skip_serializing_if = "is_default")]
    #[param(inline, required = false)]
    pub stream: Stream,
}

/// The query of `GET /v1/runs/{ref}/logs`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LogsQuery {
    /// Begin with the last lines, this many of both streams together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tail: Option<u64>,
    /// Begin with at most this many bytes of each stream, however long its lines are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tail_bytes: Option<u64>,
    /// Leave out what was written before this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Time>,
    /// Go on until the run has ended and all its output is sent.
    #[serde(default, skip_serializing_if = "is_default")]
    #[param(required = false)]
    pub follow: bool,
    /// Resume stdout at this offset, whatever `tail` and `since` would begin with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdout_offset: Option<u64>,
    /// The same for stderr.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stderr_offset: Option<u64>,
    /// Give text with no control sequences: for a terminal, the lines as they were drawn, which `tail` then counts.
    /// A record's `offset` is then only near its text, so such an answer cannot be resumed.
    #[serde(default, skip_serializing_if = "is_default")]
    #[param(required = false)]
    pub plain: bool,
    /// For a terminal, add a `resized` record before the first output, and wherever its size changed.
    #[serde(default, skip_serializing_if = "is_default")]
    #[param(required = false)]
    pub sizes: bool,
}

/// One line of the answer to `GET /v1/runs/{ref}/logs`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum LogRecord {
    /// Always first: where each stream begins.
    Start {
        /// The run that `{ref}` meant.
        run: super::RunId,
        /// The first offset of stdout.
        stdout_offset: u64,
        /// The first offset of stderr.
        stderr_offset: u64,
        /// Whether the run is lossless and no driver has claimed it, so that it waits for some
        /// reader to call `/output/taken`.
        awaits_reader: bool,
    },
    /// Bytes that the run wrote. They need not be whole lines.
    Output {
        /// Where it wrote them.
        stream: Stream,
        /// The offset of the first.
        offset: u64,
        /// When vigil read them.
        time: Time,
        /// The bytes.
        data: Text,
    },
    /// Bytes that the log no longer holds.
    Dropped {
        /// Where the run wrote them.
        stream: Stream,
        /// The offset of the first.
        offset: u64,
        /// How many.
        bytes: u64,
    },
    /// The size of the terminal that the output after this was written to. Only with `sizes`.
    Resized {
        /// The offset in stdout.
        offset: u64,
        /// The size.
        size: TtySize,
    },
    /// Last, when the log cannot be read.
    Failed {
        /// Why.
        error: super::Error,
    },
    /// Last. An answer with neither this nor `failed` was cut off.
    End,
}

/// The most bytes in one `send`.
pub const SEND_BYTES: usize = 1 << 20;

/// The most lines of scrollback that a terminal can keep.
pub const SCROLLBACK_LINES: u32 = 100_000;

/// The body of `POST /v1/runs/{ref}/send`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SendText {
    /// One or more lines. A terminal gets them as one paste and then Enter; a pipe gets them and a newline.
    pub text: Text,
    /// The number that `/claim` gave. It is needed once the input has been claimed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub writer: Option<u64>,
    /// First wait up to this long until the program on the terminal takes input. If it does not, nothing is written,
    /// and the answer is `not_ready`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait_ready: Option<Span>,
}

/// The query of `GET /v1/runs/{ref}/capture`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct CaptureQuery {
    /// Keep colours and styles, as escape sequences.
    #[serde(default, skip_serializing_if = "is_default")]
    #[param(required = false)]
    pub formatted: bool,
    /// Begin with up to this many lines of scrollback.
    #[serde(default, skip_serializing_if = "is_default")]
    #[param(required = false)]
    pub history: u32,
}

/// What a run's terminal shows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Capture {
    /// Its rows, without the blank ones at the end.
    pub text: String,
}

/// The protocol that `POST /v1/runs/{ref}/attach` upgrades to.
pub const ATTACH_PROTOCOL: &str = "vigil-terminal";

/// The query of `POST /v1/runs/{ref}/attach`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct AttachQuery {
    /// The height that the terminal is to take.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows: Option<u16>,
    /// Its width.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cols: Option<u16>,
    /// Only watch: neither input nor size is passed on.
    #[serde(default, skip_serializing_if = "is_default")]
    #[param(required = false)]
    pub read_only: bool,
    /// The most lines of scrollback that come before the screen. The default is all that are kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history: Option<u32>,
}

impl TtySize {
    /// The most rows, and the most columns.
    pub const MAX: u16 = 1000;

    /// Refuses a size that vigil does not emulate.
    pub fn check(self) -> Result<Self> {
        let Self { rows, cols } = self;
        let refuse = |code: Code| {
            Err(code.error(format!("a terminal has 1 to {} rows and columns, not {rows} by {cols}", Self::MAX)))
        };
        match (rows.min(cols), rows.max(cols)) {
            (0, _) => refuse(Code::Invalid),
            (_, ..=Self::MAX) => Ok(self),
            _ => refuse(Code::TooLarge),
        }
    }
}
