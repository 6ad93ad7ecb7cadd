//! Agents and their records, while vigil's own processes are killed and replaced.
//!
//! The oracle uses nothing of vigil's: each agent writes its own journal, and the test holds its own pidfds.

#[path = "../common/mod.rs"]
pub mod common;

mod agent;
mod audit;
mod chaos;
#[cfg(feature = "crash-points")]
mod crash_points;
mod keeper;
mod killed_tests;
mod lives;
mod older;
mod pressure;
mod queues;
mod spells;
mod sweep;
mod tmpfs;
mod upgrade;
mod witness;
mod world;

/// A number from the environment.
fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}
