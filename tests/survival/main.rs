//! What is left, and what is recorded, after vigil's processes, its database or its disk fail.

#[path = "../common/mod.rs"]
pub mod common;

mod backup;
mod daemon_death;
mod formats;
mod hung;
mod journal;
mod keeper_death;
mod keeper_limits;
mod log_room;
mod own_files;
mod pruning;
mod queues;
mod reconciliation;
mod storage;
mod stub;
mod tracking;
