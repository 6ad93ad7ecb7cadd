//! This process's own signal mask and dispositions.

use std::io;
use std::sync::OnceLock;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, SigmaskHow, Signal, sigaction};
use nix::sys::signalfd::{SfdFlags, SignalFd};

/// The highest signal number.
const LAST: i32 = 64;

/// What a process passes on through `exec`. The default blocks and ignores nothing.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    blocked: SigSet,
    /// Bit N - 1 stands for signal N.
    ignored: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { blocked: SigSet::empty(), ignored: 0 }
    }
}

impl Settings {
    fn current() -> Self {
        let ignored = (1..=LAST).filter(|signal| is_ignored(*signal)).fold(0, |set, signal| set | 1 << (signal - 1));
        Self { blocked: SigSet::thread_get_mask().unwrap_or(SigSet::empty()), ignored }
    }

    pub fn ignores(&self, signal: i32) -> bool {
        (1..=LAST).contains(&signal) && self.ignored >> (signal - 1) & 1 == 1
    }

    pub(super) fn ignore(&mut self, signal: i32) {
        self.ignored |= 1 << (signal - 1);
    }

    /// Makes them this process's. It allocates nothing, so a child can call it between clone and exec.
    pub(super) fn apply(&self) {
        for signal in 1..=LAST {
            if self.ignores(signal) {
                // SAFETY: no handler is installed.
                unsafe { libc::signal(signal, libc::SIG_IGN) };
            } else {
                set_default(signal);
            }
        }
        let _ = self.blocked.thread_set_mask();
    }
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: zero is valid for every field, and the call only writes to `action`.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// The raw call, because the C library's refuses the signals that it keeps for itself.
fn set_default(signal: i32) {
    let action = [0_u64; 4];
    // SAFETY: all zeroes is the default action in every architecture's layout, and none is longer.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, action.as_ptr(), 0_usize, LAST as usize / 8) };
}

static AT_START: OnceLock<Settings> = OnceLock::new();

/// Runs before Rust's runtime, which ignores SIGPIPE and forgets what the caller had chosen.
#[used]
// SAFETY: the loader calls each function in this section once, and this one needs no runtime.
#[unsafe(link_section = ".init_array")]
static REMEMBER: extern "C" fn() = {
    extern "C" fn remember() {
        let _ = AT_START.set(Settings::current());
    }
    remember
};

/// What this process inherited.
pub fn at_start() -> Settings {
    AT_START.get().copied().unwrap_or_default()
}

/// Ends this process by `signal`, whatever it did with that before. It returns only if the signal ends no process.
pub fn die_of(signal: i32) {
    // A core file of this process could overwrite the one that matters.
    let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
    set_default(signal);
    let only = 1_u64 << (signal - 1);
    // SAFETY: `raise` takes no pointer, and the set outlives the call, which is given its size.
    unsafe {
        libc::raise(signal);
        libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_UNBLOCK, &raw const only, 0_usize, LAST as usize / 8);
    }
}

/// Undoes an inherited SIG_IGN for SIGCHLD, under which the kernel discards children's statuses.
pub fn keep_zombies() {
    if is_ignored(libc::SIGCHLD) {
        set_default(libc::SIGCHLD);
    }
}

/// Runs `act` with SIGHUP ignored. Unlike a handler, that lasts through an `exec`.
pub fn ignoring_hangup<T>(act: impl FnOnce() -> T) -> T {
    let ignore = SigAction::new(SigHandler::SigIgn, SaFlags::empty(), SigSet::empty());
    // SAFETY: no handler is installed.
    let before = unsafe { sigaction(Signal::SIGHUP, &ignore) };
    let result = act();
    // SAFETY: it is the action that was installed already.
    let _ = before.and_then(|before| unsafe { sigaction(Signal::SIGHUP, &before) });
    result
}

/// Blocks every signal in this thread while it lives, so that no handler runs in a new child.
pub(super) struct Blocked(Option<SigSet>);

impl Blocked {
    pub(super) fn all() -> Self {
        Self(SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK).ok())
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        let _ = self.0.map(|before| before.thread_set_mask());
    }
}

/// Blocks every signal for good, and gives a descriptor from which `wanted` can be read. For a
/// process with one thread. Blocking, unlike ignoring, keeps a signal that a new child gets before its `exec`.
pub fn block_and_watch(wanted: &[Signal]) -> io::Result<SignalFd> {
    keep_zombies();
    SigSet::all().thread_set_mask()?;
    Ok(SignalFd::with_flags(&wanted.iter().copied().collect(), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?)
}
