//! Staying below the descriptor limit.
//!
//! The kernel gives out the lowest free number, so a high one means that all below it are in use.
//! Each kind of descriptor is kept out of the last so many numbers. The very last are left for writing
//! logs, receiving messages and starting a daemon, without which no run could be released.
//!
//! The daemon keeps 88 numbers of the same limit free of runs. The keeper's own 14 and
//! [`Margin::Run`] fit in those, so it can hold every run that a daemon admits.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::backoff::insist;
use crate::protocol::keeper::Descriptors;

/// How many of the last numbers a kind of descriptor must leave free.
#[derive(Clone, Copy)]
pub enum Margin {
    /// An attached client. From here on, launches also wait for each other.
    Viewer = 48,
    /// What is sent with a launch.
    Run = 36,
    /// A connection to the keeper, or the pidfd of a run that is handed over.
    Connection = 20,
}

impl Margin {
    pub fn excludes_any(self, descriptors: &Descriptors) -> bool {
        descriptors.values().max_by_key(|fd| fd.as_raw_fd()).is_some_and(|highest| self.excludes(highest))
    }

    pub fn excludes(self, fd: impl AsFd) -> bool {
        getrlimit(Resource::Nofile).current.is_some_and(|limit| fd.as_fd().as_raw_fd() as u64 + self as u64 >= limit)
    }
}

/// Moves a descriptor to the lowest free number, if that is below its own.
pub fn lower<T: AsFd + From<OwnedFd>>(fd: &mut T) {
    let number = fd.as_fd().as_raw_fd();
    if let Some(lower) = fd.as_fd().try_clone_to_owned().ok().filter(|copy| copy.as_raw_fd() < number) {
        *fd = lower.into();
    }
}

/// Raises soft limits to the hard ones, so that the first caller's `ulimit -S` does not stick to every later agent.
pub fn raise_limits() {
    for resource in [Resource::Nofile, Resource::As, Resource::Cpu, Resource::Data, Resource::Fsize, Resource::Nproc] {
        let hard = getrlimit(resource).maximum;
        if let Err(error) = insist(|| setrlimit(resource, Rlimit { current: hard, maximum: hard })) {
            tracing::warn!(?resource, %error, "cannot raise a limit");
        }
    }
}
