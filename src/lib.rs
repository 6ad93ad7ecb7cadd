//! vigil launches AI agents, each in a cgroup of its own, and records what the kernel says of them.
//!
//! The library is a [`client`] of the daemon's HTTP API, with the [`api`] types that it speaks.

#[doc(hidden)]
pub mod cli;
pub mod client;
#[doc(hidden)]
pub mod fleet;

mod adapters;
mod backoff;
mod config;
mod crash;
mod daemon;
mod diagnostics;
mod disk;
mod foreground;
mod home;
mod keeper;
mod lifecycle;
mod linux;
mod logs;
mod protocol;
mod random;
mod resources;
mod rules;
mod sandbox;
mod screen;
mod start;
mod store;

pub use protocol::api;

/// This build's version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
