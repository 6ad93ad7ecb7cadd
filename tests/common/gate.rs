//! FIFOs, by which a test and an agent wait for each other.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, mkfifoat};

use super::{Process, patience, quoted, readable};

/// Carries lines one way: use one gate to hold an agent, and another to hear from it.
///
/// The test keeps both ends open, so a line waits there until it is read, whoever comes first.
pub struct Gate {
    path: PathBuf,
    fifo: File,
}

impl Gate {
    pub(super) fn at(path: PathBuf) -> Self {
        mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR).unwrap();
        Self { fifo: File::options().read(true).write(true).open(&path).unwrap(), path }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A shell command that blocks until [`Gate::open`], and starts no process.
    pub fn hold(&self) -> String {
        format!("read _ < {}", quoted(&self.path))
    }

    /// Lets one holder go on.
    pub fn open(&self) {
        (&self.fifo).write_all(b"\n").unwrap();
    }

    /// A shell command that sends `words`, which the shell expands, to [`Gate::hear`].
    pub fn say(&self, words: &str) -> String {
        format!("echo {words} > {}", quoted(&self.path))
    }

    /// The next line that an agent said.
    #[track_caller]
    pub fn hear(&self) -> String {
        let (mut line, mut byte) = (Vec::new(), [0]);
        loop {
            assert!(readable(&self.fifo, patience()), "nobody wrote to {}", self.path.display());
            (&self.fifo).read_exact(&mut byte).unwrap();
            match byte {
                [b'\n'] => return String::from_utf8(line).unwrap(),
                [other] => line.push(other),
            }
        }
    }

    /// The process whose pid an agent said, as with `say("$!")`.
    #[track_caller]
    pub fn hear_process(&self) -> Process {
        Process::open(self.hear().parse().unwrap())
    }
}
