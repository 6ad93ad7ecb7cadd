//! How a child says why it did not execute its command.
//!
//! It makes one write: the errno in four bytes, the step in one, the step's subject, a NUL, and the beginning of
//! a program that exists and was not found. So the reader needs nothing but the pipe, also after an upgrade.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::pipe::{PIPE_BUF, PipeFlags, pipe_with};
use strum::{FromRepr, IntoStaticStr};

use super::interpreter;
use crate::backoff::insist;
use crate::lifecycle::LaunchFailure;

/// The most characters of a subject, which keeps a report within one atomic write.
const SUBJECT_MAX: usize = 750;

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[repr(u8)]
pub(super) enum Step {
    Exec,
    Cwd,
    Cgroup,
    Clone,
    Stdio,
    Limits,
    Isolate,
    Interrupted,
}

impl Step {
    pub(super) fn failed(self, subject: &str, error: &io::Error) -> LaunchFailure {
        let attempt = match self {
            Self::Exec => "exec",
            Self::Cwd => "change cwd to",
            Self::Cgroup => "enter the cgroup",
            Self::Clone => "clone a process",
            Self::Stdio => "set up stdio",
            Self::Limits => "set the limits and priorities",
            Self::Isolate => "isolate signals",
            Self::Interrupted => "finish the interrupted launch",
        };
        let message = format!("cannot {attempt}{subject}: {error}");
        LaunchFailure { step: <&str>::from(self).into(), errno: error.raw_os_error(), message }
    }
}

/// A name as it follows a step in a message.
pub(super) fn subject(name: impl AsRef<OsStr>) -> String {
    format!(" {:?}", name.as_ref()).chars().take(SUBJECT_MAX).collect()
}

/// The reading end of a child's error pipe. It becomes readable when the launch is decided.
#[derive(Debug)]
pub struct Report(OwnedFd);

impl Report {
    pub(super) fn pipe() -> Result<(Self, OwnedFd), LaunchFailure> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)
            .map_err(|errno| Step::Clone.failed("", &errno.into()))?;
        Ok((Self(reader), writer))
    }

    /// The result, which is given once. None while the child is on its way. A child that a signal
    /// killed on its way counts as executed, and has that signal as its status.
    ///
    /// An error says nothing about the child, whose command may be running.
    pub fn read(&self) -> io::Result<Option<Result<(), LaunchFailure>>> {
        let mut buffer = [0; PIPE_BUF];
        match retry_on_intr(|| rustix::io::read(&self.0, &mut buffer)) {
            Ok(length) => Ok(Some(decode(&buffer[..length]).map_or(Ok(()), Err))),
            Err(Errno::AGAIN) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Sleeps until there is a result to read, or for `limit`, and says whether there is one.
    pub fn is_ready_within(&self, limit: Duration) -> bool {
        let limit = Timespec::try_from(limit).ok();
        insist(|| poll(&mut [PollFd::new(self, PollFlags::IN)], limit.as_ref())).is_ok_and(|ready| ready > 0)
    }

    /// Sleeps until there is a result.
    pub fn wait(&self) -> Result<(), LaunchFailure> {
        self.wait_for(Duration::MAX)
    }

    pub(super) fn wait_for(&self, limit: Duration) -> Result<(), LaunchFailure> {
        self.is_ready_within(limit);
        let result = insist(|| self.read()?.ok_or(io::Error::from(io::ErrorKind::TimedOut)));
        result.map_err(|error| Step::Interrupted.failed("", &error))?
    }
}

fn decode(report: &[u8]) -> Option<LaunchFailure> {
    let (errno, rest) = report.split_first_chunk()?;
    let (step, rest) = rest.split_first()?;
    let mut parts = rest.splitn(2, |byte| *byte == 0);
    let mut subject = String::from_utf8_lossy(parts.next()?).into_owned();
    let (lacking, advice) = parts.next().and_then(interpreter::missing).unzip();
    subject.extend(lacking.map(|lacking| format!(" with {lacking}")));
    let error = io::Error::from_raw_os_error(i32::from_le_bytes(*errno));
    let mut failure = Step::from_repr(*step).unwrap_or(Step::Exec).failed(&subject, &error);
    failure.message.extend(advice);
    Some(failure)
}

impl From<OwnedFd> for Report {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl AsFd for Report {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
