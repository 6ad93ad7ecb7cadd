//! Safe wrappers for what vigil asks of the kernel. All `unsafe` is below this module, and no policy.
#![allow(unsafe_code)]

pub mod attributes;
pub mod caller;
pub mod cgroup;
pub mod child;
pub mod clock;
pub mod isolate;
pub mod outlet;
pub mod pidfd;
pub mod probe;
pub mod process;
pub mod pty;
pub mod reactor;
pub mod reexec;
pub mod signals;
pub mod socket;
pub mod spawn;
pub mod surroundings;
pub mod suspension;
pub mod systemd;
pub mod terminal;
pub mod unforked;
