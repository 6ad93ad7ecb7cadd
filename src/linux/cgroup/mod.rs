//! cgroup v2 directories.
//!
//! ```text
//! <root>/keeper/, <root>/daemon/      vigil's own processes
//! <root>/agents/                      the total limit
//! <root>/agents/<run>/                a run's limits, shared with its subagents
//! <root>/agents/<run>/main/           its own processes
//! <root>/agents/<run>/<child-run>/    a subagent, in the same form
//! ```

pub mod controllers;
pub mod group;
pub mod label;
pub mod mount;
pub mod root;
mod walk;
