//! A run's main process, from its clone until it is reaped.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::poller::{Interest, Poller, Wake, Watched};
use super::room::{self, Margin};
use super::saved::{Keep, SavedProcess};
use crate::api::{Descriptor, Text};
use crate::backoff::may_pass;
use crate::lifecycle::{Exit, LaunchFailure, RunId};
use crate::linux::pidfd::Pidfd;
use crate::linux::spawn::{self, Report};
use crate::linux::{self, clock, reexec};
use crate::protocol::channel::SharedFd;
use crate::protocol::keeper::{Descriptors, Notice, Phase, Program};

/// For a launch that names no limit. Programs that use `select` fail above it.
const OPEN_FILES: (u64, u64) = (1024, u64::MAX);

/// Copying more descriptors than this costs a launch more than [`spawn::Session::crowded`] does.
const CROWDED: usize = 400;

#[derive(Debug)]
pub struct Process {
    run: RunId,
    pub pid: Option<u32>,
    pub phase: Phase,
    pidfd: Option<Watched<Arc<Pidfd>>>,
    /// Open until the launch is decided.
    report: Option<Watched<Report>>,
    /// What the child reported, until it has ended too.
    failure: Option<LaunchFailure>,
}

impl Process {
    /// Its phase is `Failed` at once if no process could be made. The command's own ends of `descriptors` are closed.
    pub fn launch(poller: &Poller, run: RunId, program: &Program, descriptors: &mut Descriptors) -> Self {
        let mut process = Self { run, pid: None, phase: Phase::Launching, pidfd: None, report: None, failure: None };
        match clone(program, descriptors, poller.highest_descriptor() > CROWDED) {
            Ok(mut child) => {
                for purpose in [Descriptor::Stdin, Descriptor::Stdout, Descriptor::Stderr, Descriptor::Controlling] {
                    descriptors.remove(&purpose);
                }
                // The pidfd was made last, so it has the highest number, and it stays for the run's whole life.
                if Margin::Viewer.excludes(&child.pidfd) {
                    room::lower(&mut child.pidfd);
                }
                process.pid = Some(child.pid);
                process.pidfd = Some(poller.adopt(Arc::new(child.pidfd), Wake::Process(run)));
                process.report = Some(poller.watch(child.report, Wake::Process(run)));
            }
            Err(failure) => process.phase = Phase::Failed { failure },
        }
        process
    }

    /// A process that another one launched.
    pub fn hold(poller: &Poller, run: RunId, pid: Option<u32>, pidfd: Option<Pidfd>) -> Self {
        let pid = pid.or_else(|| pidfd.as_ref()?.pid().ok()?);
        let pidfd = pidfd.filter(|pidfd| !Margin::Connection.excludes(pidfd));
        let pidfd = pidfd.map(|pidfd| poller.watch(Arc::new(pidfd), Wake::Process(run)));
        Self { run, pid, phase: Phase::Started, pidfd, report: None, failure: None }
    }

    pub fn pidfd(&self) -> Option<BorrowedFd<'_>> {
        self.pidfd.as_ref().map(|pidfd| pidfd.as_fd())
    }

    pub fn shared_pidfd(&self) -> Option<SharedFd> {
        self.pidfd.as_deref().map(|pidfd| pidfd.clone() as SharedFd)
    }

    /// Whether it still holds the pipe on which the child reports its `exec`.
    pub fn is_undecided(&self) -> bool {
        self.report.is_some()
    }

    /// Sleeps until the launch is decided, or for `limit`.
    pub fn await_exec(&self, limit: Duration) {
        self.report.as_ref().map(|report| report.is_ready_within(limit));
    }

    /// Looks at the kernel, and gives the notice of the next phase if that has come.
    /// If the kernel cannot be asked, the phase stays as it is and the question is repeated later.
    pub fn advance(&mut self) -> Option<Notice> {
        self.try_advance().unwrap_or_else(|error| {
            self.report.iter_mut().for_each(|report| report.want(Interest::empty()));
            self.pidfd.as_mut()?.pause_and_retry(error);
            None
        })
    }

    fn try_advance(&mut self) -> io::Result<Option<Notice>> {
        let (run, Some(pidfd)) = (self.run, &mut self.pidfd) else {
            return Ok(None);
        };
        if let Some(report) = &mut self.report {
            report.want(Interest::IN);
            let Some(result) = report.read()? else {
                return Ok(None);
            };
            (self.failure, self.report) = (result.err(), None);
        }
        Ok(match self.phase {
            Phase::Launching if self.failure.is_none() => {
                pidfd.want(Interest::IN);
                self.phase = Phase::Started;
                self.pid.map(|pid| Notice::Started { run, pid })
            }
            Phase::Launching | Phase::Started if !pidfd.has_ended()? => {
                pidfd.want(Interest::IN);
                None
            }
            Phase::Launching => {
                pidfd.want(Interest::empty());
                self.failure.take().map(|failure| {
                    self.phase = Phase::Failed { failure: failure.clone() };
                    Notice::Failed { run, failure }
                })
            }
            Phase::Started => {
                pidfd.want(Interest::empty());
                let (at, exit) = (clock::now(), status(pidfd, self.pid)?);
                self.phase = Phase::Exited { exit, at };
                Some(Notice::Exited { run, exit, at })
            }
            Phase::Failed { .. } | Phase::Exited { .. } => None,
        })
    }

    /// The pid that the orphan sweep must leave alone. A process that was another's child may have been
    /// reaped by that one, and its pid given to a real orphan.
    pub fn guarded_pid(&self) -> Option<u32> {
        let ended = matches!(self.phase, Phase::Exited { .. });
        self.pid.filter(|_| self.pidfd.as_ref().is_some_and(|pidfd| !ended || pidfd.owns_pid()))
    }

    /// Reaps the process if it is a child and has ended. Otherwise it counts as an orphan from now on.
    pub fn reap(&mut self, poller: &Poller) {
        self.report = None;
        if let Some(error) = self.pidfd.take().and_then(|pidfd| pidfd.reap_child().err()).filter(may_pass) {
            poller.retry(Wake::Orphans, error);
        }
    }

    pub fn save<'a>(&'a self, keep: &mut Keep<'a>) -> SavedProcess {
        SavedProcess {
            pid: self.pid,
            phase: self.phase.clone(),
            pidfd: self.pidfd().map(|fd| keep.add(fd)),
            report: self.report.as_ref().map(|report| keep.add(report.as_fd())),
            failure: self.failure.clone(),
        }
    }

    /// The first [`Self::advance`] watches its descriptors again.
    pub fn restore(poller: &Poller, run: RunId, saved: SavedProcess) -> io::Result<Self> {
        let [pidfd, report] = [saved.pidfd, saved.report].map(|fd| fd.map(reexec::inherit).transpose());
        let pidfd = pidfd?.map(|fd| poller.adopt(Arc::new(fd.into()), Wake::Process(run)));
        let report = report?.map(|fd| poller.adopt(fd.into(), Wake::Process(run)));
        Ok(Self { run, pid: saved.pid, phase: saved.phase, pidfd, report, failure: saved.failure })
    }
}

/// Reads an ended process's status and leaves the zombie, which keeps it safe until the daemon has committed it.
fn status(pidfd: &Pidfd, pid: Option<u32>) -> io::Result<Option<Exit>> {
    match (pidfd.peek_child(), pid) {
        (Ok(Some(exit)), _) => Ok(Some(exit)),
        (Err(error), _) if may_pass(&error) => Err(error),
        // It is another process's child.
        (_, Some(pid)) => linux::process::exit_of(pidfd, pid),
        (_, None) => Ok(None),
    }
}

fn clone(program: &Program, descriptors: &Descriptors, crowded: bool) -> Result<spawn::Child, LaunchFailure> {
    if Margin::Run.excludes_any(descriptors) {
        let message = "cannot clone a process: the keeper has too many open files; end some runs, or raise its limit";
        return Err(LaunchFailure { step: "clone".into(), errno: Some(libc::EMFILE), message: message.into() });
    }
    let borrow = |purpose| descriptors.get(&purpose).map(AsFd::as_fd);
    let command = spawn::Command {
        args: program.command.iter().map(|Text(text)| text.as_os_str()).collect(),
        env: program.env.iter().map(|Text(text)| text.as_os_str()).collect(),
        cwd: Some(program.cwd.as_ref()),
        cgroup: program.cgroup.as_ref(),
        isolate_signals: program.isolate_signals,
    };
    let session = spawn::Session {
        fds: &[Descriptor::Stdin, Descriptor::Stdout, Descriptor::Stderr].map(borrow),
        controlling: borrow(Descriptor::Controlling),
        umask: program.umask,
        open_files: Some(program.open_files.map_or(OPEN_FILES, |limit| (limit.soft, limit.hard))),
        ignore_hangup: program.ignore_hangup,
        spare_readers: program.spare_readers,
        crowded,
    };
    spawn::agent(&command, &session, &program.attributes)
}
