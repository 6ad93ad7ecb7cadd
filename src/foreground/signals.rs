//! The signals that are sent to this process and meant for its command.

use std::io;
use std::os::fd::OwnedFd;

use nix::sys::signal::Signal as Named;
use nix::sys::signalfd::SignalFd;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::api::Signal;
use crate::linux::{caller, reactor, suspension};

#[derive(Clone, Copy, Debug)]
pub struct Caught {
    pub signal: Signal,
    /// A terminal sent it, and so to the whole process group.
    pub from_terminal: bool,
    /// The daemon sent it to end this process's own stop, so it is not meant for the command.
    pub is_wake: bool,
    /// The pid of the process that sent it, or 0.
    pub sender: u32,
}

impl Caught {
    /// The signal, if it would have stopped this process.
    pub fn stop(self) -> Option<Named> {
        [Named::SIGTSTP, Named::SIGTTIN, Named::SIGTTOU].into_iter().find(|stop| *stop as i32 == self.signal.0)
    }

    /// Whether it would have ended this process.
    pub fn ends(self) -> bool {
        self.stop().is_none() && !matches!(self.signal.0, libc::SIGWINCH | libc::SIGCONT | libc::SIGURG)
    }

    /// The status that a shell gives a process that it ended.
    pub fn status(self) -> u8 {
        128 + self.signal.0 as u8
    }
}

pub struct Signals {
    queue: SignalFd,
    ready: AsyncFd<OwnedFd>,
}

impl Signals {
    /// Blocks signals so that they can be read. Call it before starting any thread, which would still receive them.
    pub fn catch() -> io::Result<Self> {
        let queue = caller::catch_signals()?;
        Ok(Self { ready: reactor::register(&queue, Interest::READABLE)?, queue })
    }

    /// The next signal. It can be cancelled without losing one.
    pub async fn next(&self) -> Caught {
        let read = |_: &OwnedFd| self.queue.read_signal()?.ok_or_else(|| io::ErrorKind::WouldBlock.into());
        match self.ready.async_io(Interest::READABLE, read).await {
            Ok(info) => {
                let (from_terminal, is_wake) =
                    (info.ssi_code == libc::SI_KERNEL, info.ssi_code == suspension::WAKE_CODE);
                Caught { signal: Signal(info.ssi_signo as i32), from_terminal, is_wake, sender: info.ssi_pid }
            }
            Err(_) => std::future::pending().await,
        }
    }
}
