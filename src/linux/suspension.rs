//! Processes that a signal has stopped: noticing them, stopping along with one, and being woken again.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use nix::sys::signal::{SigSet, Signal, raise};
use rustix::process::{WaitId, WaitIdOptions, waitid};

use super::pidfd::Pidfd;
use super::process;

/// The `si_code` of a SIGCONT that is meant for a client alone. The kernel leaves negative codes to programs.
pub const WAKE_CODE: i32 = -86;

/// Whether the process behind `pidfd`, which had `pid`, is stopped. A debugger's stop does not count.
pub fn is_stopped(pidfd: &Pidfd, pid: u32) -> io::Result<bool> {
    Ok(process::stat(pid)?.is_some_and(|stat| stat.state == 'T') && pidfd.owns_pid())
}

/// Whether a child has stopped since this was last asked. Unlike [`is_stopped`], it needs no `/proc`.
pub fn take_stop(child: &Pidfd) -> bool {
    matches!(waitid(WaitId::PidFd(child.as_fd()), WaitIdOptions::STOPPED | WaitIdOptions::NOHANG), Ok(Some(_)))
}

/// Whether a child has been continued since [`take_stop`] found it stopped, whatever it has done after that.
pub fn has_moved(child: &Pidfd) -> bool {
    let changes = WaitIdOptions::STOPPED | WaitIdOptions::CONTINUED | WaitIdOptions::EXITED;
    !matches!(waitid(WaitId::PidFd(child.as_fd()), changes | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT), Ok(None))
}

/// A child that was stopped or continued since it was last given. It reaps nothing.
pub fn next_changed_child() -> Option<u32> {
    // SAFETY: zero is valid for every field, and `info` outlives the call, which leaves its pid 0 or fills it in.
    let pid = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_ALL, 0, &raw mut info, libc::WSTOPPED | libc::WCONTINUED | libc::WNOHANG);
        info.si_pid()
    };
    (pid > 0).then_some(pid as u32)
}

/// Continues a client that stopped along with its command, in a way that it can tell from a shell's `fg`.
pub fn wake(client: &Pidfd) -> io::Result<()> {
    // SAFETY: zero is valid for every field, and `info` outlives the call.
    let result = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        (info.si_signo, info.si_code) = (libc::SIGCONT, WAKE_CODE);
        libc::syscall(libc::SYS_pidfd_send_signal, client.as_fd().as_raw_fd(), libc::SIGCONT, &raw const info, 0)
    };
    match nix::Error::result(result) {
        Ok(_) | Err(nix::Error::ESRCH | nix::Error::EPERM) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

/// Stops this process, which has SIGTSTP blocked, if `is_due` holds, and returns when it is continued.
/// Says whether it held.
///
/// The signal is pending while `is_due` is asked, and a SIGCONT discards it. So one that follows the answer is never
/// missed. The kernel also discards it where no shell could continue this process.
pub fn stop_if(is_due: impl FnOnce() -> bool) -> bool {
    let stop = SigSet::from(Signal::SIGTSTP);
    let _ = raise(Signal::SIGTSTP);
    let is_due = is_due();
    if is_due {
        let _ = stop.thread_unblock();
        let _ = stop.thread_block();
    } else {
        discard(Signal::SIGTSTP);
    }
    is_due
}

/// Whether every thread of this process but the calling one waits for something. Without `/proc`, they count as waiting.
pub fn other_threads_sleep() -> bool {
    let own = rustix::thread::gettid().as_raw_pid();
    let threads =
        procfs::process::Process::myself().and_then(|process| process.tasks()).into_iter().flatten().flatten();
    threads.filter(|thread| thread.tid != own).all(|thread| thread.stat().map_or(true, |stat| stat.state == 'S'))
}

/// Drops a signal that is blocked, if it is pending.
pub fn discard(signal: Signal) {
    // SAFETY: zero is a valid time, and the set and the time outlive the call.
    unsafe { libc::sigtimedwait(SigSet::from(signal).as_ref(), std::ptr::null_mut(), &std::mem::zeroed()) };
}
