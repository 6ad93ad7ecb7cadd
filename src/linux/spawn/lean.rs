//! Making a child at a cost that does not grow with the parent's descriptors.
//!
//! A clone copies the whole descriptor table, and the child then closes the copies: about 2 µs for each live run.
//! So a helper that shares the parent's memory and table gives that table up, receives the few descriptors that the
//! child needs, and makes the child as its own sibling. The parent sleeps meanwhile. The helper stays in the parent's
//! cgroup, so nothing that is done to a run can freeze it or kill it for memory.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsFd, IntoRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions, waitpid};

use super::plan::Plan;
use super::{CLONE_INTO_CGROUP, CloneArgs, child};
use crate::backoff::insist;
use crate::linux::pidfd::Pidfd;
use crate::linux::{signals, socket};

/// The child runs on its copy of the helper's stack until it executes.
const STACK_BYTES: usize = 96 << 10;

struct Work<'a> {
    plan: &'a mut Plan,
    /// The kernel writes it as part of the clone, so it is right however the helper ends.
    pid: libc::pid_t,
}

/// None if no child was made, for whatever reason. For a process with one thread, whose descriptor 0 is open.
pub(super) fn clone(plan: &mut Plan) -> Option<Result<(u32, Pidfd), Errno>> {
    let numbers: Vec<RawFd> = plan.descriptors().map(|fd| *fd).collect();
    let (sender, receiver) = UnixStream::pair().ok()?;
    socket::send(&sender, &[0], &numbers.iter().copied().map(child::borrow).collect::<Vec<_>>()).ok()?;
    let stdin = io::stdin().as_fd().try_clone_to_owned().ok()?;
    rustix::stdio::dup2_stdin(&receiver).ok()?;
    // They arrive in a table that holds only descriptor 0.
    plan.descriptors().zip(1..).for_each(|(fd, number)| *fd = number);
    let pid = run_helper(plan);
    plan.descriptors().zip(numbers).for_each(|(fd, number)| *fd = number);
    let _ = insist(|| rustix::stdio::dup2_stdin(&stdin));
    drop((stdin, sender, receiver));
    pid.map(super::open_child)
}

fn run_helper(plan: &mut Plan) -> Option<Pid> {
    let (mut work, mut stack) = (Work { plan, pid: 0 }, Vec::<u128>::with_capacity(STACK_BYTES / size_of::<u128>()));
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES | libc::SIGCHLD;
    let _blocked = signals::Blocked::all();
    // SAFETY: this process sleeps until the helper has exited, so the helper alone uses `work` and the aligned stack.
    let helper = unsafe { libc::clone(helper, top.cast(), flags, (&raw mut work).cast()) };
    let helper = Pid::from_raw(helper.max(0))?;
    let _ = insist(|| waitpid(Some(helper), WaitOptions::empty()));
    Pid::from_raw(work.pid)
}

/// Counts descriptors, and leaves them open.
struct Received(usize);

impl Extend<OwnedFd> for Received {
    fn extend<T: IntoIterator<Item = OwnedFd>>(&mut self, fds: T) {
        self.0 += fds.into_iter().map(IntoRawFd::into_raw_fd).count();
    }
}

/// It allocates nothing.
extern "C" fn helper(work: *mut c_void) -> c_int {
    // SAFETY: it is the pointer that `run_helper` gave.
    let work = unsafe { &mut *work.cast::<Work<'_>>() };
    // SAFETY: with this flag only the helper's own new table loses descriptors, and the kernel does not copy those.
    let unshared = unsafe { libc::syscall(libc::SYS_close_range, 1, u32::MAX, libc::CLOSE_RANGE_UNSHARE) } == 0;
    let mut received = Received(0);
    if !unshared
        || socket::receive(child::borrow(0), &mut [0], &mut received).is_err()
        || received.0 != work.plan.descriptors().count()
    {
        return 1;
    }
    let args = CloneArgs {
        flags: (libc::CLONE_PARENT | libc::CLONE_PARENT_SETTID) as u64 | CLONE_INTO_CGROUP,
        parent_tid: (&raw mut work.pid) as u64,
        cgroup: work.plan.cgroup.unwrap_or(-1) as u64,
        ..CloneArgs::default()
    };
    // SAFETY: `args` and `work` outlive the call. The child has its own copy of the memory, and never returns.
    match unsafe { libc::syscall(libc::SYS_clone3, &raw const args, size_of::<CloneArgs>()) } {
        0 => child::run(work.plan),
        _ => 0,
    }
}
