//! Another run of vigil's binary as the keeper's child: a daemon, or the check of an upgrade.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{MemfdFlags, memfd_create};

use super::poller::{Interest, Poller, Wake, Watched};
use super::saved::{Keep, SavedHelper};
use crate::backoff::{insist, may_pass};
use crate::lifecycle::Exit;
use crate::linux::pidfd::Pidfd;
use crate::linux::reexec;
use crate::linux::spawn::{self, Report};

/// The most of a helper's last output that is passed on.
const OUTPUT_MAX: u64 = 4096;

#[derive(Debug)]
pub struct Helper {
    pub pid: u32,
    pub pidfd: Watched<Pidfd>,
    report: Report,
    /// Its stdout and stderr. Unlike a pipe, this neither blocks it nor breaks when the keeper dies.
    output: File,
}

/// How a helper ended.
#[derive(Debug)]
pub struct HelperExit {
    pub exit: Option<Exit>,
    /// What it printed last, or else what became of it.
    pub message: String,
}

/// What a helper runs.
pub struct Task<'a> {
    pub binary: BorrowedFd<'a>,
    pub args: &'a [&'a str],
    pub env: &'a [OsString],
    pub cgroup: Option<&'a Path>,
    pub stdin: BorrowedFd<'a>,
}

impl Helper {
    /// `wake` is reported when it has ended.
    pub fn start(poller: &Poller, wake: Wake, task: &Task<'_>) -> io::Result<Self> {
        let output = File::from(memfd_create("vigil-output", MemfdFlags::CLOEXEC)?);
        let child = spawn::own(&spawn::Own {
            binary: task.binary,
            args: task.args.iter().map(OsStr::new).collect(),
            env: task.env.iter().map(OsString::as_os_str).collect(),
            cgroup: task.cgroup,
            fds: &[task.stdin, output.as_fd(), output.as_fd()],
        })
        .map_err(|failure| match failure.errno.map(io::Error::from_raw_os_error) {
            Some(error) if may_pass(&error) => error,
            _ => io::Error::other(failure.message),
        })?;
        Ok(Self { pid: child.pid, pidfd: poller.watch(child.pidfd, wake), report: child.report, output })
    }

    /// Reaps it, if it has ended.
    pub fn reap(&mut self) -> Option<HelperExit> {
        self.pidfd.want(Interest::IN);
        insist(|| self.pidfd.has_ended()).ok().filter(|ended| *ended)?;
        let exit = insist(|| self.pidfd.reap_child()).ok().flatten();
        let output = insist(|| self.last_output()).ok().filter(|output| !output.is_empty());
        let message = match (insist(|| self.report.read()), output, exit) {
            (Ok(Some(Err(failure))), ..) => failure.message,
            (_, Some(output), _) => output,
            (.., Some(Exit::Code(code))) => format!("it exited with {code}"),
            (.., Some(Exit::Signal(signal))) => format!("it died of {signal}"),
            (.., None) => "it ended".into(),
        };
        Some(HelperExit { exit, message })
    }

    fn last_output(&self) -> io::Result<String> {
        let length = self.output.metadata()?.len();
        let mut tail = vec![0; length.min(OUTPUT_MAX) as usize];
        self.output.read_exact_at(&mut tail, length.saturating_sub(OUTPUT_MAX))?;
        let text = String::from_utf8_lossy(&tail);
        let last_error = text.strip_prefix("vigil: ").or_else(|| Some(text.rsplit_once("\nvigil: ")?.1));
        Ok(last_error.unwrap_or(&text).trim().to_owned())
    }

    pub fn save<'a>(&'a self, keep: &mut Keep<'a>) -> SavedHelper {
        let [pidfd, report, output] =
            [self.pidfd.as_fd(), self.report.as_fd(), self.output.as_fd()].map(|fd| keep.add(fd));
        SavedHelper { pid: self.pid, pidfd, report, output }
    }

    pub fn restore(poller: &Poller, wake: Wake, saved: &SavedHelper) -> io::Result<Self> {
        Ok(Self {
            pid: saved.pid,
            pidfd: poller.watch(reexec::inherit(saved.pidfd)?.into(), wake),
            report: reexec::inherit(saved.report)?.into(),
            output: reexec::inherit(saved.output)?.into(),
        })
    }
}
