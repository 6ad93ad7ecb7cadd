//! One run from launch to removal, seen from outside: commands, HTTP, and what the kernel shows.

#[path = "../common/mod.rs"]
pub mod common;

mod access;
mod bad_input;
mod commands;
mod deadlines;
mod exit;
mod home;
mod hosts;
mod http;
mod launch;
mod metrics;
mod names;
mod queues;
mod removal;
mod restarts;
mod start_up;
mod stop;
