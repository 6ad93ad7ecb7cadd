//! Wire types: the HTTP API, and what the daemon and the keeper say to each other.

pub mod api;
pub mod channel;
mod convert;
pub mod keeper;
