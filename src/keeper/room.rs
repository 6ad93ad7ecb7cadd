//! Staying below the descriptor limit.
//!
//! The kernel gives out the lowest free number, so a high one means that all below it are in use.
//! New work with such a number is refused. That leaves the rest for writing logs, receiving
//! messages and taking a new daemon's connection, without which no run could be released.

use std::os::fd::{AsFd, AsRawFd};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Numbers that no launch or attached client may have.
const RESERVE: u64 = 48;
/// Numbers that no connection may have either.
const LAST_RESORT: u64 = 20;

/// Raises soft limits to the hard ones, so that the first caller's `ulimit -S` does not stick to every later agent.
pub fn raise_limits() {
    for resource in [Resource::Nofile, Resource::As, Resource::Cpu, Resource::Data, Resource::Fsize, Resource::Nproc] {
        let hard = getrlimit(resource).maximum;
        if let Err(errno) = setrlimit(resource, Rlimit { current: hard, maximum: hard }) {
            tracing::warn!(?resource, %errno, "cannot raise a limit");
        }
    }
}

fn is_among_last(count: u64, fd: impl AsFd) -> bool {
    getrlimit(Resource::Nofile).current.is_some_and(|limit| fd.as_fd().as_raw_fd() as u64 + count >= limit)
}

pub fn is_reserved(fd: impl AsFd) -> bool {
    is_among_last(RESERVE, fd)
}

pub fn is_last_resort(fd: impl AsFd) -> bool {
    is_among_last(LAST_RESORT, fd)
}
