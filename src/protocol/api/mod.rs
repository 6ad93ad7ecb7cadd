//! The types of the HTTP API.
//!
//! Requests refuse fields that they do not know, and leave out the ones that are not set, so a
//! newer client works with an older daemon until it asks for something that daemon lacks.

mod apply;
mod command;
mod daemon;
mod error;
mod event;
mod item;
pub(crate) mod kinds;
pub(crate) mod labels;
mod launch;
pub mod limits;
mod run;
mod select;
mod session;
mod stream;
mod task;
mod text;

pub use apply::*;
pub use command::*;
pub use daemon::*;
pub use error::*;
pub use event::*;
pub use item::*;
pub use labels::*;
pub use launch::*;
pub use run::*;
pub use select::*;
pub use session::*;
pub use stream::*;
pub use task::*;
pub use text::*;

pub use crate::lifecycle::{
    Activities, Activity, Cause, Exit, Health, ItemKind, ItemState, LaunchFailure, Leftovers, Restart, RunId, Signal,
    Size, Span, State, Time,
};

/// As a `{ref}`, the run that the calling process is in. No name can contain `@`.
pub const SELF_REF: &str = "@self";

/// The names of vigil's own HTTP headers.
pub mod header {
    /// On a launch: a repeated key returns the run that the first request made.
    pub const IDEMPOTENCY_KEY: &str = "idempotency-key";
    /// On a launch, a `start`, a `restart` or an `apply`: refuse with `keeper_unfit` if the keeper is `replaceable`.
    pub const RENEW: &str = "vigil-renew";
    /// On a command: it was sent before, so refuse it rather than risk running it twice.
    pub const REPEAT: &str = "vigil-repeat";
    /// The last event that the answer reflects.
    pub const SEQ: &str = "vigil-seq";
    /// The daemon's epoch, which makes `Vigil-Seq` a cursor.
    pub const EPOCH: &str = "vigil-epoch";
    /// The offset of the first byte of an output body.
    pub const OFFSET: &str = "vigil-offset";
    /// The length that the stream had when an output body began. A body that ends before it has met a gap.
    pub const LENGTH: &str = "vigil-length";
    /// The request repeated an idempotency key, and launched nothing. `same`, `different` or `unknown` says how it
    /// compares with the first.
    pub const REPLAY: &str = "vigil-replay";
    /// The daemon's version.
    pub const VERSION: &str = "vigil-version";
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
