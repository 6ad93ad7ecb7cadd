//! A run's output and input.

use serde::{Deserialize, Serialize};
use strum::Display;
use utoipa::{IntoParams, ToSchema};

use super::is_default;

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
}

/// How far a reader has come: the body of `POST /v1/runs/{ref}/output/taken`.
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
