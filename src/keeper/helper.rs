//! Another run of vigil's binary as the keeper's child: a daemon, or the check of an upgrade.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{MemfdFlags, memfd_create};

use super::poller::{Poller, Token, Watched};
use super::saved::{Keep, SavedHelper};
use crate::lifecycle::Exit;
use crate::linux::pidfd::Pidfd;
use crate::linux::reexec;
use crate::linux::spawn::{self, Report};

/// The most of a helper's last words that is passed on.
const WORDS_MAX: u64 = 4096;

#[derive(Debug)]
pub struct Helper {
    pub pid: u32,
    pub pidfd: Watched<Pidfd>,
    report: Report,
    /// Its stdout and stderr. Unlike a pipe, this neither blocks it nor breaks when the keeper dies.
    words: File,
}

/// How a helper ended.
#[derive(Debug)]
pub struct Ending {
    pub exit: Option<Exit>,
    /// What it printed last, or else what became of it.
    pub words: String,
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
    /// `token` is reported when it has ended.
    pub fn start(poller: &Poller, token: Token, task: &Task<'_>) -> io::Result<Self> {
        let words = File::from(memfd_create("vigil-output", MemfdFlags::CLOEXEC)?);
        let child = spawn::own(&spawn::Own {
            binary: task.binary,
            args: task.args.iter().map(OsStr::new).collect(),
            env: task.env.iter().map(OsString::as_os_str).collect(),
            cgroup: task.cgroup,
            fds: &[task.stdin, words.as_fd(), words.as_fd()],
        })
        .map_err(|failure| io::Error::other(failure.message))?;
        Ok(Self { pid: child.pid, pidfd: poller.watch(child.pidfd, token), report: child.report, words })
    }

    /// Reaps it, if it has ended.
    pub fn ending(&self) -> Option<Ending> {
        self.pidfd.has_ended().ok().filter(|ended| *ended)?;
        let exit = self.pidfd.reap_child().ok().flatten();
        let words = match (self.report.read(), self.last_words(), exit) {
            (Some(Err(failure)), ..) => failure.message,
            (_, Some(words), _) => words,
            (.., Some(Exit::Code(code))) => format!("it exited with {code}"),
            (.., Some(Exit::Signal(signal))) => format!("it died of {signal}"),
            (.., None) => "it ended".into(),
        };
        Some(Ending { exit, words })
    }

    fn last_words(&self) -> Option<String> {
        let length = self.words.metadata().ok()?.len();
        let mut tail = vec![0; length.min(WORDS_MAX) as usize];
        self.words.read_exact_at(&mut tail, length.saturating_sub(WORDS_MAX)).ok()?;
        let text = String::from_utf8_lossy(&tail);
        let last_error = text.strip_prefix("vigil: ").or_else(|| Some(text.rsplit_once("\nvigil: ")?.1));
        Some(last_error.unwrap_or(&text).trim().to_owned()).filter(|words| !words.is_empty())
    }

    pub fn save<'a>(&'a self, keep: &mut Keep<'a>) -> SavedHelper {
        let [pidfd, report, words] =
            [self.pidfd.as_fd(), self.report.as_fd(), self.words.as_fd()].map(|fd| keep.add(fd));
        SavedHelper { pid: self.pid, pidfd, report, words }
    }

    pub fn restore(poller: &Poller, token: Token, saved: &SavedHelper) -> io::Result<Self> {
        Ok(Self {
            pid: saved.pid,
            pidfd: poller.watch(reexec::inherit(saved.pidfd)?.into(), token),
            report: reexec::inherit(saved.report)?.into(),
            words: reexec::inherit(saved.words)?.into(),
        })
    }
}
