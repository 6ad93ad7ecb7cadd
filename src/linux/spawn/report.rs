//! How a child says why it did not execute its command.
//!
//! It makes one write: the errno in four bytes, the step in one, then the step's subject. So the
//! reader needs nothing but the pipe, also after an upgrade.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::pipe::{PIPE_BUF, PipeFlags, pipe_with};
use strum::{FromRepr, IntoStaticStr};

use crate::lifecycle::LaunchFailure;

/// The most characters of a subject, which keeps a report within one atomic write.
const SUBJECT_MAX: usize = 1000;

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
            Self::Limits => "set the descriptor limits",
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
    pub fn read(&self) -> Option<Result<(), LaunchFailure>> {
        let mut buffer = [0; PIPE_BUF];
        match retry_on_intr(|| rustix::io::read(&self.0, &mut buffer)) {
            Ok(length) => Some(decode(&buffer[..length]).map_or(Ok(()), Err)),
            Err(Errno::AGAIN) => None,
            Err(errno) => Some(Err(Step::Interrupted.failed("", &errno.into()))),
        }
    }

    /// Sleeps until there is a result.
    pub fn wait(&self) -> Result<(), LaunchFailure> {
        loop {
            retry_on_intr(|| poll(&mut [PollFd::new(self, PollFlags::IN)], None))
                .map_err(|errno| Step::Interrupted.failed("", &errno.into()))?;
            if let Some(result) = self.read() {
                return result;
            }
        }
    }
}

fn decode(report: &[u8]) -> Option<LaunchFailure> {
    let (errno, rest) = report.split_first_chunk()?;
    let (step, subject) = rest.split_first()?;
    let error = io::Error::from_raw_os_error(i32::from_le_bytes(*errno));
    Some(Step::from_repr(*step).unwrap_or(Step::Exec).failed(&String::from_utf8_lossy(subject), &error))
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
