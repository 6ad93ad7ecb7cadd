//! A handle on one process, which stays that process whatever happens to its pid.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{WaitId, WaitIdOptions, waitid};

use crate::lifecycle::{Exit, Signal};

/// A pidfd. It becomes readable when its process ends.
#[derive(Debug)]
pub struct Pidfd(Handle);

/// The `pidfd` crate opens by pid, but cannot wrap a descriptor that a clone or a socket gave.
enum Handle {
    Opened(pidfd::PidFd),
    Given(OwnedFd),
}

impl std::fmt::Debug for Handle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Opened(fd) => fd.as_raw_fd().fmt(f),
            Self::Given(fd) => fd.as_raw_fd().fmt(f),
        }
    }
}

impl Pidfd {
    /// Opens whichever process has `pid` now. None means that no process has it.
    pub fn open(pid: u32) -> io::Result<Option<Self>> {
        let pid = i32::try_from(pid).ok().filter(|pid| *pid > 0).ok_or(Errno::INVAL)?;
        // SAFETY: pidfd_open takes no pointer, and the handle owns the descriptor that it returns.
        match unsafe { pidfd::PidFd::open(pid, 0) } {
            Ok(fd) => Ok(Some(Self(Handle::Opened(fd)))),
            // A pid that only a thread has, or that only a group or session still uses, is EINVAL or ENOENT.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ESRCH | libc::EINVAL | libc::ENOENT)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Whether the process has ended, reaped or not.
    pub fn has_ended(&self) -> io::Result<bool> {
        let mut fds = [PollFd::new(self, PollFlags::IN)];
        Ok(retry_on_intr(|| poll(&mut fds, Some(&Timespec::default())))? > 0)
    }

    /// Sends `signal`. A process that is gone needs none, so that is no failure.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        match self.send(signal.0) {
            Err(Errno::SRCH) => Ok(()),
            result => Ok(result?),
        }
    }

    /// Whether the process is not yet reaped, so that its pid, and what `/proc` says under it, is still its own.
    pub fn owns_pid(&self) -> bool {
        self.send(0) != Err(Errno::SRCH)
    }

    /// Whether this process has the permission to signal it.
    pub fn takes_signals(&self) -> bool {
        self.send(0) != Err(Errno::PERM)
    }

    fn send(&self, signal: i32) -> Result<(), Errno> {
        let info = std::ptr::null::<libc::siginfo_t>();
        // SAFETY: the descriptor is open, and the call allows a null `info`.
        match unsafe { libc::syscall(libc::SYS_pidfd_send_signal, self.as_fd().as_raw_fd(), signal, info, 0) } {
            0 => Ok(()),
            _ => Err(Errno::from_raw_os_error(nix::errno::Errno::last_raw())),
        }
    }

    /// The process's id in this pid namespace. None once it is reaped, or where it has none here.
    pub fn pid(&self) -> io::Result<Option<u32>> {
        let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", self.as_fd().as_raw_fd()))?;
        let pid =
            info.lines().find_map(|line| line.strip_prefix("Pid:")).ok_or_else(|| io::Error::other("not a pidfd"))?;
        Ok(pid.trim().parse().ok().filter(|pid| *pid > 0))
    }

    /// The result of a child that has ended, which stays a zombie. None while it lives; ECHILD if it is no child.
    pub fn peek_child(&self) -> io::Result<Option<Exit>> {
        self.wait(WaitIdOptions::NOWAIT)
    }

    /// As [`Self::peek_child`], and reaps it.
    pub fn reap_child(&self) -> io::Result<Option<Exit>> {
        self.wait(WaitIdOptions::empty())
    }

    fn wait(&self, options: WaitIdOptions) -> io::Result<Option<Exit>> {
        let options = options | WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
        let status = retry_on_intr(|| waitid(WaitId::PidFd(self.as_fd()), options))?;
        Ok(status.and_then(|status| {
            let signal = status.terminating_signal().map(|signal| Exit::Signal(Signal(signal)));
            signal.or(status.exit_status().map(|code| Exit::Code(code as u8)))
        }))
    }

    /// The result that the kernel keeps with the pidfd after the process is reaped, from Linux 6.15.
    pub fn kept_exit(&self) -> io::Result<Option<Exit>> {
        // SAFETY: the structure holds only integers, for which zero is valid.
        let mut info: libc::pidfd_info = unsafe { std::mem::zeroed() };
        let wanted = u64::from(libc::PIDFD_INFO_EXIT);
        info.mask = wanted;
        // SAFETY: the request's number encodes the size of `info`, which outlives the call.
        let result = unsafe { libc::ioctl(self.as_fd().as_raw_fd(), libc::PIDFD_GET_INFO, &raw mut info) };
        match nix::Error::result(result) {
            Ok(_) => Ok((info.mask & wanted != 0).then(|| Exit::from_wait_status(info.exit_code))),
            Err(errno @ (nix::Error::ENOMEM | nix::Error::EIO)) => Err(errno.into()),
            // Older kernels refuse the request in several ways.
            Err(_) => Ok(None),
        }
    }
}

impl From<OwnedFd> for Pidfd {
    fn from(fd: OwnedFd) -> Self {
        Self(Handle::Given(fd))
    }
}

impl AsFd for Pidfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.0 {
            // SAFETY: the handle keeps the descriptor open for as long as it is borrowed.
            Handle::Opened(fd) => unsafe { BorrowedFd::borrow_raw(fd.as_raw_fd()) },
            Handle::Given(fd) => fd.as_fd(),
        }
    }
}
