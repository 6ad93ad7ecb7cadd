//! What is left, and what is recorded, after vigil's processes, its database or its disk fail.

#[path = "../common/mod.rs"]
pub mod common;

mod daemon_death;
mod formats;
mod keeper_death;
mod pruning;
mod reconciliation;
mod storage;
mod tracking;
