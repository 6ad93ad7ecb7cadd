//! Wire types: the HTTP API, and what the daemon and the keeper say to each other.

pub mod api;
pub mod channel;
pub mod keeper;
