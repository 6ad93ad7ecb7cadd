//! Reading from a pipe or socket without hanging for ever.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Result, ensure};
use nix::sys::stat::Mode;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::ioctl_fionread;

use crate::common;

/// A descriptor whose reads fail after a long silence.
pub struct Feed(BufReader<Guarded>);

struct Guarded(File);

impl Read for Guarded {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Feed::wait_for(&self.0)?;
        self.0.read(buffer)
    }
}

impl Feed {
    pub fn new(fd: impl Into<OwnedFd>) -> Self {
        Self(BufReader::with_capacity(1 << 16, Guarded(fd.into().into())))
    }

    /// Reads the FIFO at `path`, made if it is missing, and holds it open so that writers may come and go.
    pub fn fifo(path: &Path) -> Result<Self> {
        if !path.exists() {
            nix::unistd::mkfifo(path, Mode::S_IRWXU)?;
        }
        Ok(Self::new(File::options().read(true).write(true).open(path)?))
    }

    /// Blocks until `fd` is readable.
    pub fn wait_for(fd: impl AsFd) -> io::Result<()> {
        let limit = common::patience().try_into().map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&limit))? {
            0 => Err(ErrorKind::TimedOut.into()),
            _ => Ok(()),
        }
    }

    /// Whether there is something to read at once.
    pub fn is_ready(&self) -> Result<bool> {
        let unread = ioctl_fionread(&self.0.get_ref().0)?;
        Ok(unread > 0 || !self.0.buffer().is_empty())
    }

    pub fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.0.read_line(&mut line)? > 0, "the stream ended");
        Ok(line.trim_end().to_owned())
    }

    pub fn bytes(&mut self, count: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        self.0.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}
