//! What a new process does between clone and exec. Nothing here allocates, locks or panics.

use std::convert::Infallible;
use std::ffi::CString;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use rustix::fs::{Mode, OFlags, RawDir, XattrFlags};
use rustix::io::{Errno, FdFlags, retry_on_intr};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::interpreter::HEAD;
use super::plan::{Fresh, Plan, SHELL, Target};
use super::report::Step;
use crate::backoff::{insist, may_pass};
use crate::linux::cgroup::label::{BIRTH, Birth};
use crate::linux::isolate;

/// Where the spare readers go: far from the numbers that programs choose, and with no larger table than `select` needs.
const SPARE_READERS: u64 = 1000;

fn last_errno() -> Errno {
    Errno::from_raw_os_error(nix::errno::Errno::last_raw())
}

pub(super) fn checked(result: libc::c_long) -> Result<libc::c_long, Errno> {
    if result < 0 { Err(last_errno()) } else { Ok(result) }
}

pub(super) fn borrow(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: the child keeps each descriptor of its plan open until it executes or exits.
    unsafe { BorrowedFd::borrow_raw(fd) }
}

fn close(fd: RawFd) {
    // SAFETY: whatever owned it belongs to the parent's copy of the memory, and is never dropped here.
    unsafe { libc::close(fd) };
}

pub(super) fn exit(code: i32) -> ! {
    // SAFETY: it runs no handler and no destructor.
    unsafe { libc::_exit(code) }
}

/// Carries the plan out. All signals are blocked on entry.
pub(super) fn run(plan: &mut Plan) -> ! {
    let Err((step, errno)) = steps(plan);
    fail(plan, step, errno)
}

pub(super) fn fail(plan: &Plan, step: Step, errno: Errno) -> ! {
    let _ = write_birth(plan, errno.raw_os_error());
    let (missing, mut buffer) = ((step, errno) == (Step::Exec, Errno::NOENT), [0; HEAD]);
    let head = if missing { read_program(plan, &mut buffer) } else { &[] };
    let parts = [&errno.raw_os_error().to_le_bytes()[..], &[step as u8], plan.subject(step).as_bytes(), &[0], head];
    // Without this report, the parent would take the exit for the command's own.
    let _ = insist(|| rustix::io::writev(borrow(plan.reporter), &parts.map(IoSlice::new)));
    exit(if missing { 127 } else { 126 })
}

/// The beginning of the program's file, if there is one.
fn read_program<'a>(plan: &Plan, buffer: &'a mut [u8]) -> &'a [u8] {
    let Target::Search(paths) = &plan.target else {
        return &[];
    };
    let open =
        |path: &CString| rustix::fs::open(path.as_c_str(), OFlags::NONBLOCK | OFlags::NOCTTY, Mode::empty()).ok();
    let length = paths.iter().find_map(open).and_then(|file| rustix::io::read(file, &mut *buffer).ok());
    &buffer[..length.unwrap_or(0)]
}

fn steps(plan: &mut Plan) -> Result<Infallible, (Step, Errno)> {
    let at = |step| move |errno| (step, errno);
    // The label comes first: a command that ran without it could be run twice. A child that moves itself still holds
    // copies of its parent's sockets, so whoever sees those close finds the label written and the cgroup populated.
    match write_birth(plan, 0) {
        Err(errno) if may_pass(&errno.into()) => return Err((Step::Cgroup, errno)),
        _ => {}
    }
    if let Some(cgroup) = plan.cgroup.filter(|_| plan.moves_itself) {
        join(borrow(cgroup)).map_err(at(Step::Cgroup))?;
    }
    if let Some((waiting, parents)) = plan.hold {
        close(parents);
        await_release(borrow(waiting)).map_err(at(Step::Interrupted))?;
    }
    place_descriptors(plan).map_err(at(Step::Stdio))?;
    if let Some(session) = &plan.session {
        start_session(session).map_err(at(Step::Stdio))?;
        session.spare_readers.then(open_spare_readers).transpose().map_err(at(Step::Stdio))?;
        plan.changes.apply().map_err(at(Step::Limits))?;
        session.open_files.map_or(Ok(()), limit_open_files).map_err(at(Step::Limits))?;
    }
    plan.signals.apply();
    if let Some(dir) = &plan.cwd {
        rustix::process::chdir(dir.as_c_str()).map_err(at(Step::Cwd))?;
    }
    if let Some(ruleset) = plan.ruleset {
        isolate::enter(borrow(ruleset)).map_err(at(Step::Isolate))?;
    }
    Err((Step::Exec, execute(plan)))
}

fn write_birth(plan: &Plan, errno: i32) -> Result<(), Errno> {
    let Some(cgroup) = plan.cgroup.filter(|_| plan.writes_birth) else {
        return Ok(());
    };
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    let at = now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64;
    let birth = Birth { pid: std::process::id(), errno, at };
    rustix::fs::fsetxattr(borrow(cgroup), BIRTH, &birth.to_bytes(), XattrFlags::empty())
}

fn join(cgroup: BorrowedFd<'_>) -> Result<(), Errno> {
    let procs = rustix::fs::openat(cgroup, c"cgroup.procs", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(procs, b"0").map(drop)
}

fn await_release(hold: BorrowedFd<'_>) -> Result<(), Errno> {
    match retry_on_intr(|| rustix::io::read(hold, &mut [0]))? {
        0 => Err(Errno::CANCELED),
        _ => Ok(()),
    }
}

/// Closes what the plan does not need, since a slow `exec` must not hold other runs' pipes open,
/// and gives the session's descriptors their numbers.
fn place_descriptors(plan: &mut Plan) -> Result<(), Errno> {
    let Plan { session: Some(Fresh { fds, controlling, kept, .. }), target, cgroup, ruleset, reporter, .. } = plan
    else {
        return Ok(());
    };
    let count = fds.len() as RawFd;
    let binary = if let Target::Open(fd) = target { Some(fd) } else { None };
    let mut others = [Some(reporter), binary, cgroup.as_mut(), ruleset.as_mut(), controlling.as_mut()];
    kept.extend(fds.iter().flatten().copied().chain(others.iter().flatten().map(|fd| **fd)));
    kept.sort_unstable();
    close_all_but(kept)?;
    for fd in fds.iter_mut().flatten().chain(others.iter_mut().flatten().map(|fd| &mut **fd)) {
        if *fd < count {
            *fd = std::os::fd::IntoRawFd::into_raw_fd(rustix::io::fcntl_dupfd_cloexec(borrow(*fd), count)?);
        } else {
            rustix::io::fcntl_setfd(borrow(*fd), FdFlags::CLOEXEC)?;
        }
    }
    for (number, fd) in (0..).zip(fds) {
        match fd {
            // SAFETY: whatever had that number is not needed, or was copied above.
            Some(fd) => drop(checked(unsafe { libc::dup2(*fd, number) }.into())?),
            None => close(number),
        }
    }
    Ok(())
}

fn close_all_but(sorted: &[RawFd]) -> Result<(), Errno> {
    let mut first = 0;
    for end in sorted.iter().map(|fd| *fd as u32).chain([u32::MAX]) {
        // SAFETY: as for `close`.
        if first < end && unsafe { libc::syscall(libc::SYS_close_range, first, end - 1, 0) } != 0 {
            return close_listed_but(sorted);
        }
        first = end.saturating_add(1);
    }
    Ok(())
}

/// For seccomp filters that do not know `close_range`.
fn close_listed_but(sorted: &[RawFd]) -> Result<(), Errno> {
    let dir = rustix::fs::open(c"/proc/self/fd", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(&dir, &mut buffer);
    while let Some(entry) = entries.next() {
        let fd = entry?.file_name().to_str().ok().and_then(|name| name.parse().ok());
        if let Some(fd) = fd.filter(|fd| *fd != dir.as_raw_fd() && sorted.binary_search(fd).is_err()) {
            close(fd);
        }
    }
    Ok(())
}

fn start_session(session: &Fresh) -> Result<(), Errno> {
    rustix::process::setsid()?;
    rustix::process::umask(Mode::from_bits_truncate(session.umask));
    session.controlling.map_or(Ok(()), |terminal| rustix::process::ioctl_tiocsctty(borrow(terminal)))
}

/// A pipe that has a reader never gives SIGPIPE. These are opened anew: a duplicate of the parent's reader would
/// share `O_NONBLOCK` with it, and let the command make the parent block.
fn open_spare_readers() -> Result<(), Errno> {
    let first = SPARE_READERS.min(getrlimit(Resource::Nofile).current.map_or(u64::MAX, |limit| limit / 2));
    for output in [c"/proc/self/fd/1", c"/proc/self/fd/2"] {
        let reader = rustix::fs::open(output, OFlags::RDONLY | OFlags::NONBLOCK, Mode::empty())?;
        // SAFETY: the call takes no pointer, and the new descriptor is the command's.
        checked(unsafe { libc::fcntl(reader.as_raw_fd(), libc::F_DUPFD, first as RawFd) }.into())?;
    }
    Ok(())
}

fn limit_open_files((soft, hard): (u64, u64)) -> Result<(), Errno> {
    let set = |hard: u64| setrlimit(Resource::Nofile, Rlimit { current: Some(soft.min(hard)), maximum: Some(hard) });
    set(hard).or_else(|_| set(getrlimit(Resource::Nofile).maximum.unwrap_or(hard)))
}

/// Returns only on failure.
fn execute(plan: &mut Plan) -> Errno {
    let (args, env) = (&mut plan.args, plan.env.as_ptr());
    let paths = match &plan.target {
        Target::Search(paths) => paths,
        Target::Open(fd) => {
            // SAFETY: the path is a C string, and both arrays are null-terminated arrays of them.
            unsafe { libc::syscall(libc::SYS_execveat, *fd, c"".as_ptr(), args.as_ptr(), env, libc::AT_EMPTY_PATH) };
            return last_errno();
        }
    };
    let mut verdict = Errno::NOENT;
    for path in paths {
        // SAFETY: as above.
        unsafe { libc::execve(path.as_ptr(), args.as_ptr(), env) };
        match last_errno() {
            Errno::NOEXEC => {
                args.pointers[1] = path.as_ptr();
                // SAFETY: as above.
                unsafe { libc::execve(SHELL.as_ptr(), args.pointers.as_ptr(), env) };
                return last_errno();
            }
            Errno::ACCESS => verdict = Errno::ACCESS,
            Errno::NOENT | Errno::NOTDIR | Errno::STALE | Errno::NODEV | Errno::TIMEDOUT if paths.len() > 1 => {}
            errno => return errno,
        }
    }
    verdict
}
