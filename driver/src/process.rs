//! Noticing that a process has exited. This only times a wake-up: what Nomad is told of a task comes from vigil.

use std::io;
use std::os::fd::AsRawFd;

use rustix::process::{Pid, PidfdFlags, Resource, getrlimit, pidfd_open};
use tokio::net::unix::pipe::Receiver;

/// It fails rather than use the upper half of the driver's descriptors, which requests to vigil need.
pub async fn exit(pid: u32) -> io::Result<()> {
    let pid = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(io::ErrorKind::InvalidInput)?;
    let pidfd = pidfd_open(pid, PidfdFlags::empty())?;
    if getrlimit(Resource::Nofile).current.is_some_and(|limit| pidfd.as_raw_fd() as u64 >= limit / 2) {
        return Err(io::ErrorKind::QuotaExceeded.into());
    }
    // This is tokio's one safe way to wait on any descriptor. Nothing is read from it.
    Receiver::from_owned_fd_unchecked(pidfd)?.readable().await
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::process::{Command, Stdio};

    use futures_util::FutureExt;
    use rustix::process::{Rlimit, setrlimit};

    use super::*;

    #[tokio::test]
    async fn many_watches_leave_descriptors_free_and_end_with_the_process() {
        let mut cat = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        setrlimit(Resource::Nofile, Rlimit { current: Some(64), ..getrlimit(Resource::Nofile) }).unwrap();
        let mut watches: Vec<_> = (0..100).map(|_| Box::pin(exit(cat.id()))).collect();
        watches.retain_mut(|watch| watch.now_or_never().map(Result::unwrap_err).is_none());
        assert!(!watches.is_empty());
        let others: io::Result<Vec<_>> = (0..30).map(|_| File::open("/dev/null")).collect();
        others.unwrap();
        cat.wait().unwrap();
        for watch in watches {
            watch.await.unwrap();
        }
    }
}
