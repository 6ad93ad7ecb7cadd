//! Reading one of a run's outputs into its log.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::poller::{Interest, Poller, Wake, Watched, never_block};
use crate::api::{Descriptor, Stream};
use crate::backoff::insist;
use crate::lifecycle::RunId;
use crate::logs::{Flow, Writer};
use crate::protocol::keeper::Descriptors;

/// The most that is read from a terminal in one turn.
const TERMINAL_TURN: usize = 32 << 10;

#[derive(Debug)]
pub struct Output {
    stream: Stream,
    source: Option<Watched<Arc<OwnedFd>>>,
    /// While a foreground client has this open, the source is the client's to read.
    copy: Option<Watched<Arc<OwnedFd>>>,
    source_is_pipe: bool,
    /// The last turn left output unlogged because of a fault that should pass.
    pub is_delayed: bool,
    pub is_paused: bool,
}

/// A stream's source and copy.
fn purposes(stream: Stream) -> [Descriptor; 2] {
    match stream {
        Stream::Stdout => [Descriptor::StdoutSource, Descriptor::StdoutCopy],
        Stream::Stderr => [Descriptor::StderrSource, Descriptor::StderrCopy],
    }
}

impl Output {
    /// Takes the stream's descriptors out of `descriptors`.
    pub fn new(poller: &Poller, run: RunId, stream: Stream, descriptors: &mut Descriptors) -> Self {
        let [source, copy] = purposes(stream).map(|purpose| {
            descriptors.remove(&purpose).map(|fd| poller.adopt(Arc::new(fd), Wake::Output(run, stream)))
        });
        // Unlike `fstat`, this does not depend on the health of a FIFO's file system.
        let source_is_pipe =
            source.as_ref().is_some_and(|fd| insist(|| rustix::pipe::fcntl_getpipe_size(&**fd)).is_ok());
        let mut output = Self { stream, source, copy, source_is_pipe, is_delayed: false, is_paused: false };
        output.begin_reading();
        output
    }

    /// All duplicates of a descriptor share `O_NONBLOCK`, so the source is left alone while a client reads it.
    fn begin_reading(&mut self) {
        if let Some(fd) = self.copy.as_mut().or(self.source.as_mut()) {
            never_block(&**fd);
            fd.want(Interest::IN);
        }
    }

    pub fn source(&self) -> Option<&Arc<OwnedFd>> {
        self.source.as_deref()
    }

    pub fn descriptors(&self) -> impl Iterator<Item = (Descriptor, &Arc<OwnedFd>)> {
        let held = purposes(self.stream).into_iter().zip([&self.source, &self.copy]);
        held.filter_map(|(purpose, fd)| Some((purpose, fd.as_deref()?)))
    }

    pub fn is_relayed(&self) -> bool {
        self.copy.is_some()
    }

    /// Nothing is reported before the next [`Self::pump`].
    pub fn pause(&mut self) {
        self.is_paused = true;
        self.source.iter_mut().for_each(|source| source.want(Interest::empty()));
    }

    pub fn close_source(&mut self) {
        self.source = None;
    }

    /// Logs one turn's worth, and says whether there may be more. `seen` gets what a terminal gave.
    pub fn pump(&mut self, log: &mut Writer, seen: impl FnMut(&[u8])) -> bool {
        let (relayed, stream) = (self.is_relayed(), self.stream);
        (self.is_delayed, self.is_paused) = (false, false);
        let Some(fd) = self.copy.as_mut().or(self.source.as_mut()) else {
            return false;
        };
        let flow = match relayed || self.source_is_pipe {
            true => log.pump(stream, fd.as_fd()),
            false => read_terminal(fd.as_fd(), stream, log, seen),
        };
        self.is_delayed = flow == Flow::Delayed;
        match flow {
            Flow::More | Flow::Empty => fd.want(Interest::IN),
            Flow::Ended if relayed => {
                self.copy = None;
                self.begin_reading();
                return true;
            }
            // A terminal or a FIFO can be opened again. Edge-triggered, its hang-up is reported only once.
            Flow::Ended => fd.want(Interest::IN | Interest::ET),
            Flow::Held => fd.want(Interest::empty()),
            Flow::Delayed | Flow::Stuck => fd.pause_and_retry("output cannot be logged"),
        }
        flow == Flow::More
    }
}

// Inlined, its buffer would have every turn at a pipe touch that much of the stack.
#[inline(never)]
fn read_terminal(master: BorrowedFd<'_>, stream: Stream, log: &mut Writer, mut seen: impl FnMut(&[u8])) -> Flow {
    let room = match log.admit(stream) {
        Ok(room) => room.min(TERMINAL_TURN),
        Err(flow) => return flow,
    };
    let (mut buffer, mut filled, mut flow) = ([0; TERMINAL_TURN], 0, Flow::More);
    while filled < room && flow == Flow::More {
        match rustix::io::read(master, &mut buffer[filled..room]) {
            Ok(0) => flow = Flow::Ended,
            Err(Errno::IO) if is_drained(master) => flow = Flow::Ended,
            Err(errno) => flow = log.read_failed(stream, errno),
            Ok(read) => filled += read,
        }
    }
    if filled > 0 {
        log.append(stream, &buffer[..filled]);
        seen(&buffer[..filled]);
    }
    // Bytes that the disk refused need a retry even if the terminal has no more.
    if log.unwritten(stream).is_empty() { flow } else { log.admit(stream).err().unwrap_or(flow) }
}

/// A master gives EIO once it is empty and no slave is open. This tells that from a fault.
fn is_drained(master: BorrowedFd<'_>) -> bool {
    let mut watched = [PollFd::new(&master, PollFlags::IN)];
    poll(&mut watched, Some(&Timespec::default())).is_ok() && !watched[0].revents().contains(PollFlags::IN)
}
