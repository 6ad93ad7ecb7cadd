//! The pause between two tries of something that failed.

use std::io;
use std::time::Duration;

/// Whether a system call failed for a shortage or a fault of the host, so that the same call may work later.
pub fn may_pass(error: &io::Error) -> bool {
    use libc::{EINTR, EIO, EMFILE, ENFILE, ENOBUFS, ENOMEM, ENOSPC, ETOOMANYREFS};
    matches!(error.raw_os_error(), Some(EINTR | EIO | EMFILE | ENFILE | ENOBUFS | ENOMEM | ENOSPC | ETOOMANYREFS))
}

/// Keeps a failure that [may pass](may_pass), and turns one that another try would meet too into none.
pub fn unless_fault<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if may_pass(&error) => Err(error),
        result => Ok(result.ok()),
    }
}

/// Repeats `attempt` for as long as its failure [may pass](may_pass), and sleeps in between.
///
/// This blocks the thread. It is for calls that a working kernel never fails, and for those without
/// which the process can do nothing else. It allocates nothing.
pub fn insist<T, E: Into<io::Error>>(mut attempt: impl FnMut() -> Result<T, E>) -> io::Result<T> {
    let mut backoff = Backoff::default();
    loop {
        match attempt().map_err(Into::into) {
            Err(error) if may_pass(&error) => std::thread::sleep(backoff.failed()),
            result => return result,
        }
    }
}

/// The delay after `failures` earlier ones: `first`, doubled for each, up to `longest`.
pub fn doubled(first: Duration, failures: u32, longest: Duration) -> Duration {
    first.saturating_mul(2_u32.saturating_pow(failures)).min(longest)
}

/// Counts the failures in a row, and gives the delay after each.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    failures: u32,
}

impl Default for Backoff {
    fn default() -> Self {
        Self::between(Duration::from_millis(5), Duration::from_millis(500))
    }
}

impl Backoff {
    pub const fn between(first: Duration, longest: Duration) -> Self {
        Self { first, longest, failures: 0 }
    }

    /// Counts a failure, and gives the time to wait before the next try.
    pub fn failed(&mut self) -> Duration {
        let delay = doubled(self.first, self.failures, self.longest);
        self.failures = self.failures.saturating_add(1);
        delay
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }

    pub async fn pause(&mut self) {
        tokio::time::sleep(self.failed()).await;
    }
}
