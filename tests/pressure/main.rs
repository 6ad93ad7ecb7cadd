//! A host or clients that press vigil: too few descriptors, a full or failing disk, and very large requests and lists.

#[path = "../common/mod.rs"]
pub mod common;

mod bodies;
mod callers;
mod crowd;
mod descriptors;
mod disk;
mod large;

use common::*;

/// Syncing each of many thousand commits would only time the disk.
fn unsynced() -> Vigil {
    let vigil = Vigil::new().with_env("VIGIL_DURABILITY", "process");
    vigil.start();
    vigil
}

/// The most memory that a process has had, in MiB.
fn peak_mib(process: &Process) -> u64 {
    process.status("VmHWM").unwrap().trim_end_matches(" kB").trim().parse::<u64>().unwrap() >> 10
}
