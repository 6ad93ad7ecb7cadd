//! Waiting on a descriptor from tokio.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Registers a duplicate of `fd` with the running runtime.
pub fn register(fd: impl AsFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    let fd = fd.as_fd().try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` stays open, and stays the same descriptor, until the `AsyncFd` drops it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}
