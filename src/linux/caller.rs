//! What a command that stands in for another takes over from its caller: streams, mask and signals.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::Mode;
use rustix::io::{Errno, FdFlags, fcntl_getfd, retry_on_intr};

use super::signals;

/// Rust's runtime opens `/dev/null` on a closed standard stream, and a command would inherit that.
/// This comes first, with one that closes on `exec`, which no inherited descriptor does.
#[used]
// SAFETY: the loader calls each function in this section once, and this one needs no runtime.
#[unsafe(link_section = ".init_array")]
static FILL_CLOSED: extern "C" fn() = {
    extern "C" fn fill_closed() {
        for fd in 0..3 {
            // SAFETY: the path is a C string. The new descriptor gets the lowest free number, which is `fd`.
            unsafe {
                if libc::fcntl(fd, libc::F_GETFD) < 0 {
                    libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
                }
            }
        }
    }
    fill_closed
};

/// Standard input, output and error. None for one that the caller had closed.
pub fn streams() -> [Option<BorrowedFd<'static>>; 3] {
    [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()]
        .map(|fd| fcntl_getfd(fd).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC)).then_some(fd))
}

/// Takes a further descriptor that the caller left open. None if it did not, or if it has been taken already.
pub fn take_inherited(fd: i32) -> Option<OwnedFd> {
    // SAFETY: all that this program opens closes on `exec`, so one that does not is inherited and has no owner yet.
    unsafe {
        let is_inherited = fd > 2 && libc::fcntl(fd, libc::F_GETFD) == 0;
        (is_inherited && libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) == 0).then(|| OwnedFd::from_raw_fd(fd))
    }
}

/// Lets go of a standard stream, so that its other end sees it close when the command closes it.
pub fn release(stream: BorrowedFd<'static>) {
    if let Ok(null) = std::fs::File::options().read(true).write(true).open("/dev/null") {
        // SAFETY: the number stays open, so nothing that borrows it is left dangling.
        unsafe { libc::dup2(null.as_raw_fd(), stream.as_raw_fd()) };
    }
}

/// Writes all of `bytes`, also to a descriptor that another program has made non-blocking.
pub fn write_all(sink: impl AsFd, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(&sink, bytes) {
            Ok(length) => bytes = &bytes[length..],
            Err(Errno::AGAIN) => drop(retry_on_intr(|| poll(&mut [PollFd::new(&sink, PollFlags::OUT)], None))?),
            Err(Errno::INTR) => {}
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}

/// The file mode mask. Reading it means setting it, so no other thread may be creating files.
pub fn umask() -> u32 {
    let mask = rustix::process::umask(Mode::from_bits_truncate(0o077));
    rustix::process::umask(mask);
    mask.bits()
}

/// Whether this process leads its session. A leader outside this pid namespace is 0, which rustix cannot hold.
pub fn leads_session() -> bool {
    nix::unistd::getsid(None) == Ok(nix::unistd::getpid())
}

/// Blocks the signals that can be passed on to a command, in this thread and those that it starts,
/// and gives a descriptor to read them from. One that the caller ignores, as under `nohup`, stays ignored.
pub fn catch_signals() -> io::Result<SignalFd> {
    const OWN: [i32; 5] = [libc::SIGKILL, libc::SIGSTOP, libc::SIGCHLD, libc::SIGPIPE, libc::SIGXFSZ];
    let inherited = signals::at_start();
    let wanted = (1..=libc::SIGSYS).chain(libc::SIGRTMIN()..=libc::SIGRTMAX());
    let mut set = MaybeUninit::uninit();
    // SAFETY: sigemptyset initializes the set, and each number is a valid signal.
    let set = unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in wanted.filter(|signal| !OWN.contains(signal) && !inherited.ignores(*signal)) {
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        SigSet::from_sigset_t_unchecked(set.assume_init())
    };
    set.thread_block()?;
    Ok(SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?)
}

/// Who gets a signal that this process sends to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Process,
    /// Its whole process group, as from a key on its terminal.
    Job,
}

/// Takes the default action of a signal that [`catch_signals`] blocked. After a stop, it returns when continued.
pub fn submit_to(signal: Signal, reach: Reach) {
    let _ = match (reach, rustix::process::Signal::from_named_raw(signal as i32)) {
        (Reach::Job, Some(named)) => rustix::process::kill_current_process_group(named).ok(),
        _ => nix::sys::signal::raise(signal).ok(),
    };
    let only = SigSet::from(signal);
    let _ = only.thread_unblock();
    let _ = only.thread_block();
}

/// Becomes `command`, with the signal mask and dispositions that this process began with. Returns only on failure.
pub fn replace_with(mut command: Command) -> io::Error {
    let restore = || {
        signals::at_start().apply();
        Ok(())
    };
    // SAFETY: `exec` does not fork, so the closure runs in this process like any other code.
    unsafe { command.pre_exec(restore) }.exec()
}
