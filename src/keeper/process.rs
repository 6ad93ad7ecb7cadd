//! A run's main process, from its clone until it is reaped.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use super::poller::{Interest, Poller, Token, Watched};
use super::room;
use super::saved::{Keep, SavedProcess};
use crate::api::{Descriptor, Text};
use crate::lifecycle::{Exit, LaunchFailure, RunId};
use crate::linux::pidfd::Pidfd;
use crate::linux::spawn::{self, Report};
use crate::linux::{self, clock, reexec};
use crate::protocol::keeper::{Descriptors, Notice, Phase, Program};

/// For a launch that names no limit. Programs that use `select` fail above it.
const OPEN_FILES: (u64, u64) = (1024, u64::MAX);

#[derive(Debug)]
pub struct Process {
    run: RunId,
    pub pid: Option<u32>,
    pub phase: Phase,
    pidfd: Option<Watched<Pidfd>>,
    /// Open until the launch is decided.
    report: Option<Watched<Report>>,
    /// What the child reported, until it has ended too.
    failure: Option<LaunchFailure>,
}

impl Process {
    /// Its phase is `Failed` at once if no process could be made.
    pub fn launch(poller: &Poller, run: RunId, program: &Program, descriptors: &Descriptors) -> Self {
        let mut process = Self { run, pid: None, phase: Phase::Launching, pidfd: None, report: None, failure: None };
        match clone(program, descriptors) {
            Ok(child) => {
                process.pid = Some(child.pid);
                process.pidfd = Some(poller.adopt(child.pidfd, Token::Process(run)));
                process.report = Some(poller.watch(child.report, Token::Process(run)));
            }
            Err(failure) => process.phase = Phase::Failed { failure },
        }
        process
    }

    /// A process that another one launched.
    pub fn hold(poller: &Poller, run: RunId, pid: Option<u32>, pidfd: Option<Pidfd>) -> Self {
        let pid = pid.or_else(|| pidfd.as_ref()?.pid().ok()?);
        let pidfd = pidfd.filter(|pidfd| !room::is_reserved(pidfd));
        let pidfd = pidfd.map(|pidfd| poller.watch(pidfd, Token::Process(run)));
        Self { run, pid, phase: Phase::Started, pidfd, report: None, failure: None }
    }

    pub fn pidfd(&self) -> Option<BorrowedFd<'_>> {
        self.pidfd.as_ref().map(|pidfd| pidfd.as_fd())
    }

    /// Looks at the kernel, and gives the notice of the next phase if that has come.
    pub fn advance(&mut self) -> Option<Notice> {
        let (run, pidfd) = (self.run, self.pidfd.as_mut()?);
        if let Some(report) = &mut self.report {
            report.want(Interest::IN);
            self.failure = report.read()?.err();
            self.report = None;
        }
        match self.phase {
            Phase::Launching if self.failure.is_none() => {
                pidfd.want(Interest::IN);
                self.phase = Phase::Started;
                self.pid.map(|pid| Notice::Started { run, pid })
            }
            Phase::Launching | Phase::Started if !pidfd.has_ended().unwrap_or(false) => {
                pidfd.want(Interest::IN);
                None
            }
            Phase::Launching => {
                pidfd.want(Interest::empty());
                let failure = self.failure.take()?;
                self.phase = Phase::Failed { failure: failure.clone() };
                Some(Notice::Failed { run, failure })
            }
            Phase::Started => {
                pidfd.want(Interest::empty());
                let (at, exit) = (clock::now(), self.exit());
                self.phase = Phase::Exited { exit, at };
                Some(Notice::Exited { run, exit, at })
            }
            Phase::Failed { .. } | Phase::Exited { .. } => None,
        }
    }

    /// Reads the status and leaves the zombie, which keeps it safe until the daemon has committed it.
    fn exit(&self) -> Option<Exit> {
        let pidfd = self.pidfd.as_ref()?;
        pidfd.peek_child().ok().flatten().or_else(|| linux::process::exit_of(pidfd, self.pid?))
    }

    /// The pid that must not be reaped as an orphan's. Another parent's child may have given it up.
    pub fn guarded_pid(&self) -> Option<u32> {
        let ended = matches!(self.phase, Phase::Exited { .. });
        self.pid.filter(|_| self.pidfd.as_ref().is_some_and(|pidfd| !ended || pidfd.owns_pid()))
    }

    /// Reaps the process if it is a child and has ended. Otherwise it counts as an orphan from now on.
    pub fn reap(&mut self) {
        self.report = None;
        if let Some(pidfd) = self.pidfd.take() {
            let _ = pidfd.reap_child();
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
        let pidfd = pidfd?.map(|fd| poller.adopt(fd.into(), Token::Process(run)));
        let report = report?.map(|fd| poller.adopt(fd.into(), Token::Process(run)));
        Ok(Self { run, pid: saved.pid, phase: saved.phase, pidfd, report, failure: saved.failure })
    }
}

fn clone(program: &Program, descriptors: &Descriptors) -> Result<spawn::Child, LaunchFailure> {
    if descriptors.values().any(room::is_reserved) {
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
    };
    spawn::agent(&command, &session)
}
