//! Waiting with a deadline, for things that a hung process could otherwise withhold for ever.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::backoff::Backoff;
use crate::linux::socket;

/// How long a keeper may stay silent before it counts as hung.
pub const SILENCE: Duration = Duration::from_secs(2);
/// Longer than any holder of a start lock needs it, unless systemd is slow.
const LOCK_PATIENCE: Duration = Duration::from_secs(60);

/// Yields at once, and then after each pause of a backoff, until `patience` is over.
pub fn tries(patience: Duration) -> impl Iterator<Item = ()> {
    let deadline = Instant::now() + patience;
    let mut backoff = Backoff::between(Duration::from_millis(1), Duration::from_millis(100));
    let later = move || (Instant::now() < deadline).then(|| std::thread::sleep(backoff.failed()));
    std::iter::once(()).chain(std::iter::from_fn(later))
}

/// Takes the file's lock, or fails with `TimedOut`.
pub fn lock(file: File) -> io::Result<File> {
    for () in tries(LOCK_PATIENCE) {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
    let why = "another vigil process has held it for a minute; continue or end the one that `fuser` shows";
    Err(io::Error::new(io::ErrorKind::TimedOut, why))
}

/// Connects to a unix socket. If its backlog stays full for [`SILENCE`], that is `WouldBlock`.
pub fn connect(path: &Path) -> io::Result<UnixStream> {
    let is_full =
        |result: &io::Result<_>| result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
    let connected = tries(SILENCE).map(|()| socket::connect_at_once(path)).find(|result| !is_full(result));
    let socket: UnixStream = connected.ok_or(io::ErrorKind::WouldBlock)??;
    socket.set_nonblocking(false).map(|()| socket)
}
