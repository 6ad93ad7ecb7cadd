//! Carries one stream between the caller and the command.
//!
//! The caller's descriptors share their flags with other processes, so they stay blocking, and
//! each relay has a thread. A slow reader then holds up its own stream and nothing else.

use std::io::{self, PipeReader};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::termios::{OutputModes, isatty, tcgetattr};

use super::redraw::RedrawHold;
use crate::linux::caller::write_all;

const CHUNK: usize = 64 << 10;
/// The most that is read from a terminal at the finish. Unlike a pipe, a terminal cannot say how much it holds.
const TERMINAL_HOLDS: u64 = 128 << 10;

/// Sees each chunk before it is passed on.
pub type Observer = Box<dyn FnMut(&[u8]) + Send>;

/// Why a relay ended.
#[derive(Debug)]
pub enum RelayEnd {
    /// All that was written has been passed on.
    Drained,
    /// Nobody reads the sink any more.
    ReaderGone,
    Failed(io::Error),
}

impl From<Errno> for RelayEnd {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::PIPE | Errno::CONNRESET => Self::ReaderGone,
            errno => Self::Failed(errno.into()),
        }
    }
}

pub struct Relay {
    pub source: OwnedFd,
    pub sink: OwnedFd,
    /// The pipe to the run's log.
    pub copy: Option<OwnedFd>,
    pub observers: Vec<Observer>,
    pub redraw: Option<RedrawHold>,
}

impl Relay {
    pub fn new(source: OwnedFd, sink: BorrowedFd<'_>) -> io::Result<Self> {
        Ok(Self { source, sink: sink.try_clone_to_owned()?, copy: None, observers: Vec::new(), redraw: None })
    }

    /// Relays until the source ends. Once `finish` closes it passes on only what is waiting, since a
    /// leftover may hold the source open, and write to it, for ever.
    pub fn run(&mut self, finish: &PipeReader) -> RelayEnd {
        self.pump(finish).err().unwrap_or(RelayEnd::Drained)
    }

    fn pump(&mut self, finish: &PipeReader) -> Result<(), RelayEnd> {
        let between_terminals = isatty(&self.source) && isatty(&self.sink);
        let mut buffer = vec![0; CHUNK];
        let mut owed = None;
        while owed != Some(0) {
            if owed.is_none() && self.wait(finish)? {
                let waiting = || rustix::io::ioctl_fionread(&self.source).unwrap_or(0);
                owed = Some(if between_terminals { TERMINAL_HOLDS } else { waiting() });
                continue;
            }
            let mut length = match retry_on_intr(|| rustix::io::read(&self.source, &mut buffer[..CHUNK - 1])) {
                Err(Errno::AGAIN) if owed.is_none() => continue,
                Ok(0) | Err(Errno::AGAIN) => break,
                result => result?,
            };
            // A terminal writes CR and LF together, but a read can end between them.
            if between_terminals && buffer[length - 1] == b'\r' {
                length += rustix::io::read(&self.source, &mut buffer[length..=length]).unwrap_or(0);
            }
            owed = owed.map(|owed| owed.saturating_sub(length as u64));
            self.pass_on(&buffer[..length], between_terminals)?;
        }
        Ok(())
    }

    /// Sleeps until there is something to read. True when it is time to finish.
    fn wait(&self, finish: &PipeReader) -> Result<bool, RelayEnd> {
        let mut fds = [
            PollFd::new(&self.source, PollFlags::IN),
            PollFd::new(finish, PollFlags::IN),
            PollFd::new(&self.sink, PollFlags::empty()),
        ];
        retry_on_intr(|| poll(&mut fds, None))?;
        match fds[2].revents().is_empty() {
            true => Ok(!fds[1].revents().is_empty()),
            false => Err(RelayEnd::ReaderGone),
        }
    }

    fn pass_on(&mut self, bytes: &[u8], between_terminals: bool) -> Result<(), RelayEnd> {
        for observer in &mut self.observers {
            observer(bytes);
        }
        // The log's pipe breaks only if the keeper and the daemon die together. The caller still gets every byte.
        self.copy.take_if(|copy| write_all(copy, bytes).is_err());
        let Some(redraw) = &self.redraw else {
            return self.show(bytes, between_terminals);
        };
        let (now, later) = bytes.split_at(redraw.shown_of(bytes));
        self.show(now, between_terminals)?;
        if !later.is_empty() {
            redraw.wait();
            self.show(later, between_terminals)?;
        }
        Ok(())
    }

    fn show(&self, bytes: &[u8], between_terminals: bool) -> Result<(), RelayEnd> {
        let written = match between_terminals && adds_carriage_returns(self.sink.as_fd()) {
            true => write_all(&self.sink, &without_carriage_returns(bytes)),
            false => write_all(&self.sink, bytes),
        };
        match written {
            Err(Errno::IO) if between_terminals => Err(RelayEnd::ReaderGone),
            written => Ok(written?),
        }
    }
}

/// Whether a read would return at once.
pub fn is_readable(fd: impl AsFd) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

fn adds_carriage_returns(terminal: BorrowedFd<'_>) -> bool {
    tcgetattr(terminal).is_ok_and(|modes| modes.output_modes.contains(OutputModes::OPOST | OutputModes::ONLCR))
}

/// Takes out the CR that the command's terminal put before each LF, where the caller's will put it back.
fn without_carriage_returns(bytes: &[u8]) -> Vec<u8> {
    let kept = bytes.iter().enumerate().filter(|(at, _)| !bytes[*at..].starts_with(b"\r\n"));
    kept.map(|(_, byte)| *byte).collect()
}
