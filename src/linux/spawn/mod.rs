//! Starting a process inside a cgroup, with a pidfd from birth.
//!
//! The parent prepares a `Plan`, the child carries it out without allocating, and a pipe that
//! closes on `exec` reports the result.

mod child;
mod interpreter;
mod lean;
mod plan;
mod report;

use std::ffi::OsStr;
use std::io::{self, PipeWriter, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, PidfdFlags, WaitOptions, pidfd_open, waitpid};

use self::plan::{Plan, Target};
pub use self::report::Report;
use self::report::Step;
use super::attributes::{self, Changes};
use super::pidfd::Pidfd;
use super::{isolate, signals};
use crate::backoff::insist;
use crate::lifecycle::{Attributes, LaunchFailure};

/// How long a detached process may take to reach its `exec`. In a frozen cgroup it never does.
const EXEC_PATIENCE: Duration = Duration::from_secs(30);

/// A run's command.
#[derive(Debug)]
pub struct Command<'a> {
    /// The program, which is looked up in `env`'s `PATH` as `execvp` would, and its arguments.
    pub args: Vec<&'a OsStr>,
    /// The whole environment, as `NAME=VALUE`.
    pub env: Vec<&'a OsStr>,
    /// None keeps the parent's directory.
    pub cwd: Option<&'a Path>,
    /// The directory to be born in: `<run>/main`.
    pub cgroup: &'a Path,
    pub isolate_signals: bool,
}

/// What replaces all that a process would otherwise inherit.
#[derive(Debug, Default)]
pub struct Session<'a> {
    /// These become descriptors 0, 1, 2 and so on. Every other one is closed.
    pub fds: &'a [Option<BorrowedFd<'a>>],
    /// The terminal of the new session.
    pub controlling: Option<BorrowedFd<'a>>,
    pub umask: u32,
    /// The soft and hard descriptor limits, lowered to what the parent may give.
    pub open_files: Option<(u64, u64)>,
    /// Start with SIGHUP ignored.
    pub ignore_hangup: bool,
    /// Also give it a reading end of its stdout and its stderr, which are pipes, on high descriptors.
    pub spare_readers: bool,
    /// The parent has so many descriptors that a detour is faster than copying them.
    pub crowded: bool,
}

/// One of vigil's own processes. It starts in `/`, in a session of its own, with default signals.
#[derive(Debug)]
pub struct Own<'a> {
    /// An open executable, which works even after its path was replaced. See [`super::reexec::own_binary`].
    pub binary: BorrowedFd<'a>,
    /// The arguments, beginning with the program's name.
    pub args: Vec<&'a OsStr>,
    /// The whole environment, as `NAME=VALUE`.
    pub env: Vec<&'a OsStr>,
    /// None keeps the parent's cgroup.
    pub cgroup: Option<&'a Path>,
    /// These become descriptors 0, 1, 2 and so on. Every other one is closed.
    pub fds: &'a [BorrowedFd<'a>],
}

/// A process that may not have executed its command yet. Its parent reaps it, also after a failure.
#[derive(Debug)]
pub struct Child {
    pub pid: u32,
    pub pidfd: Pidfd,
    pub report: Report,
    /// Set when the child waits outside its cgroup for someone else to move it.
    pub hold: Option<ChildHold>,
}

/// Holds a child back. If it is dropped without a release, the child fails with the step `interrupted`.
#[derive(Debug)]
pub struct ChildHold(PipeWriter);

impl ChildHold {
    /// Lets the child go on. One that is dead already shows that on its pidfd.
    pub fn release(mut self) {
        let _ = insist(|| self.0.write(&[1]));
    }
}

/// Starts a run's main process in a session of its own, with default signals. It never waits for the child.
/// The child gets those of `wanted` that this process is allowed to give.
pub fn agent(command: &Command<'_>, session: &Session<'_>, wanted: &Attributes) -> Result<Child, LaunchFailure> {
    let own = attributes::own().map_err(|error| Step::Limits.failed("", &error))?;
    let cgroup = open_cgroup(command.cgroup)?;
    let ruleset = ruleset(command)?;
    let mut plan = Plan::of_command(command, ruleset.as_ref().map(AsFd::as_fd))?;
    plan.enter(session);
    plan.changes = Changes::between(&own, wanted);
    plan.cgroup = Some(cgroup.as_raw_fd());
    plan.writes_birth = true;
    start(&mut plan, session.crowded)
}

/// Starts a command with this process's descriptors and session, and with the signal mask and
/// dispositions that this process began with. Where the cgroup is out of reach, the child has a [`ChildHold`].
///
/// The child labels the cgroup with its pid only if `same_pid_namespace` says that the daemon knows it by that number.
pub fn in_place(command: &Command<'_>, same_pid_namespace: bool) -> Result<Child, LaunchFailure> {
    let ruleset = ruleset(command)?;
    let mut plan = Plan::of_command(command, ruleset.as_ref().map(AsFd::as_fd))?;
    plan.signals = signals::at_start();
    signals::keep_zombies();
    let (report, reporter) = Report::pipe()?;
    plan.reporter = reporter.as_raw_fd();
    if let Ok(cgroup) = open_cgroup(command.cgroup) {
        (plan.cgroup, plan.writes_birth) = (Some(cgroup.as_raw_fd()), same_pid_namespace);
        if let Ok((pid, pidfd)) = clone(&mut plan) {
            return Ok(Child { pid, pidfd, report, hold: None });
        }
    }
    let (waiting, hold) = io::pipe().map_err(|error| Step::Clone.failed("", &error))?;
    (plan.cgroup, plan.writes_birth) = (None, false);
    plan.hold = Some((waiting.as_raw_fd(), hold.as_raw_fd()));
    let (pid, pidfd) = fork(&mut plan).map_err(|errno| Step::Clone.failed("", &errno.into()))?;
    Ok(Child { pid, pidfd, report, hold: Some(ChildHold(hold)) })
}

/// Starts one of vigil's own processes as a child of this one. It never waits for the child.
pub fn own(process: &Own<'_>) -> Result<Child, LaunchFailure> {
    let cgroup = process.cgroup.map(open_cgroup).transpose()?;
    signals::keep_zombies();
    start(&mut own_plan(process, cgroup.as_ref())?, false)
}

/// Starts one of vigil's own processes so that it is not this one's child, and sleeps until it is executed.
pub fn own_detached(process: &Own<'_>) -> Result<(), LaunchFailure> {
    let cgroup = process.cgroup.map(open_cgroup).transpose()?;
    let mut plan = own_plan(process, cgroup.as_ref())?;
    let (report, reporter) = Report::pipe()?;
    plan.reporter = reporter.as_raw_fd();
    let between = raw_fork(|| {
        if let Err(errno) = clone_or_fork(&mut plan) {
            child::fail(&plan, step_of(errno), errno);
        }
    })
    .map_err(|errno| Step::Clone.failed("", &errno.into()))?;
    drop(reporter);
    // With SIGCHLD ignored the kernel reaps it, and this fails once it has.
    let _ = retry_on_intr(|| waitpid(Some(between), WaitOptions::empty()));
    report.wait_for(EXEC_PATIENCE)
}

fn own_plan(process: &Own<'_>, cgroup: Option<&OwnedFd>) -> Result<Plan, LaunchFailure> {
    let target = Target::Open(process.binary.as_raw_fd());
    let mut plan = Plan::new(target, &process.args, &process.env, Some(Path::new("/")), process.cgroup)?;
    let fds: Vec<_> = process.fds.iter().copied().map(Some).collect();
    plan.enter(&Session { fds: &fds, umask: 0o077, ..Session::default() });
    plan.cgroup = cgroup.map(AsRawFd::as_raw_fd);
    Ok(plan)
}

fn open_cgroup(dir: &Path) -> Result<OwnedFd, LaunchFailure> {
    rustix::fs::open(dir, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
        .map_err(|errno| Step::Cgroup.failed(&report::subject(dir), &errno.into()))
}

fn ruleset(command: &Command<'_>) -> Result<Option<OwnedFd>, LaunchFailure> {
    command.isolate_signals.then(isolate::ruleset).transpose().map_err(|error| Step::Isolate.failed("", &error))
}

fn start(plan: &mut Plan, crowded: bool) -> Result<Child, LaunchFailure> {
    let (report, reporter) = Report::pipe()?;
    plan.reporter = reporter.as_raw_fd();
    match crowded.then(|| lean::clone(plan)).flatten().unwrap_or_else(|| clone_or_fork(plan)) {
        Ok((pid, pidfd)) => Ok(Child { pid, pidfd, report, hold: None }),
        Err(errno) => Err(step_of(errno).failed(plan.subject(step_of(errno)), &errno.into())),
    }
}

/// A clone fails for want of resources, or because of the cgroup.
fn step_of(errno: Errno) -> Step {
    match errno {
        Errno::AGAIN | Errno::NOMEM | Errno::MFILE | Errno::NFILE | Errno::NOSPC => Step::Clone,
        _ => Step::Cgroup,
    }
}

fn clone_or_fork(plan: &mut Plan) -> Result<(u32, Pidfd), Errno> {
    match clone(plan) {
        // Containers' seccomp filters cannot read clone3's flags, so they refuse it whole.
        Err(Errno::NOSYS | Errno::PERM) => {
            plan.moves_itself = true;
            fork(plan)
        }
        result => result,
    }
}

/// `struct clone_args`, which libc lacks on some targets.
#[repr(C, align(8))]
#[derive(Default)]
struct CloneArgs {
    flags: u64,
    pidfd: u64,
    child_tid: u64,
    parent_tid: u64,
    exit_signal: u64,
    stack: u64,
    stack_size: u64,
    tls: u64,
    set_tid: u64,
    set_tid_size: u64,
    cgroup: u64,
}

const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// The child gets a copy of the memory: were it shared, the run's out-of-memory kill would take the parent too.
fn clone(plan: &mut Plan) -> Result<(u32, Pidfd), Errno> {
    let mut pidfd: libc::c_int = -1;
    let args = CloneArgs {
        flags: libc::CLONE_PIDFD as u64 | plan.cgroup.map_or(0, |_| CLONE_INTO_CGROUP),
        pidfd: (&raw mut pidfd) as u64,
        exit_signal: libc::SIGCHLD as u64,
        cgroup: plan.cgroup.map_or(0, |fd| fd as u64),
        ..CloneArgs::default()
    };
    let _blocked = signals::Blocked::all();
    // SAFETY: `args` and `pidfd` outlive the call. The child has its own copy of this stack, takes
    // no lock that another thread may have held, and never returns.
    match child::checked(unsafe { libc::syscall(libc::SYS_clone3, &raw const args, size_of::<CloneArgs>()) })? {
        0 => child::run(plan),
        // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
        pid => Ok((pid as u32, unsafe { <OwnedFd as std::os::fd::FromRawFd>::from_raw_fd(pidfd) }.into())),
    }
}

fn fork(plan: &mut Plan) -> Result<(u32, Pidfd), Errno> {
    // This proves that pidfds can be opened, and keeps a descriptor free for the child's.
    let spare = pidfd_open(rustix::process::getpid(), PidfdFlags::empty())?;
    let pid = raw_fork(|| child::run(plan))?;
    drop(spare);
    open_child(pid)
}

/// The child is not reaped yet, so the pid is still its own. Its command may be running already,
/// so it is too late to report a failure.
fn open_child(pid: Pid) -> Result<(u32, Pidfd), Errno> {
    let pidfd = insist(|| pidfd_open(pid, PidfdFlags::empty())).map_err(|_| Errno::SRCH)?;
    Ok((pid.as_raw_nonzero().get() as u32, pidfd.into()))
}

/// Runs `in_child`, which must not allocate, in a new process that then exits.
fn raw_fork(in_child: impl FnOnce()) -> Result<Pid, Errno> {
    let _blocked = signals::Blocked::all();
    // SAFETY: the child takes no lock that another thread may have held, and never returns.
    let forked = child::checked(unsafe { libc::fork() }.into())?;
    Pid::from_raw(forked as i32).map_or_else(
        || {
            in_child();
            child::exit(0)
        },
        Ok,
    )
}
