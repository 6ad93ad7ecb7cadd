//! Reading one of a run's outputs into its log.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::fs::FileType;
use rustix::io::Errno;

use super::poller::{Interest, Poller, RETRY, Token, Watched, never_block};
use crate::api::{Descriptor, Stream};
use crate::lifecycle::{Mono, RunId};
use crate::linux::clock;
use crate::logs::{Flow, Writer};
use crate::protocol::keeper::Descriptors;

/// The most that is read from a terminal in one turn.
const TERMINAL_TURN: usize = 32 << 10;
/// The longest wait before a full disk is tried again.
const RETRY_MAX: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Output {
    stream: Stream,
    source: Option<Watched<OwnedFd>>,
    /// While a foreground client has this open, the source is the client's to read.
    copy: Option<Watched<OwnedFd>>,
    source_is_pipe: bool,
    /// While the disk is full: when it is tried next, and how long that wait was.
    retry: Option<(Mono, Duration)>,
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
        let [source, copy] = purposes(stream)
            .map(|purpose| descriptors.remove(&purpose).map(|fd| poller.adopt(fd, Token::Output(run, stream))));
        let kind = source.as_ref().and_then(|fd| rustix::fs::fstat(&**fd).ok());
        let source_is_pipe = kind.is_some_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Fifo);
        let mut output = Self { stream, source, copy, source_is_pipe, retry: None };
        output.begin_reading();
        output
    }

    /// The flag is shared with every duplicate, so a source keeps its own while it is the client's.
    fn begin_reading(&mut self) {
        if let Some(fd) = self.copy.as_mut().or(self.source.as_mut()) {
            never_block(&**fd);
            fd.want(Interest::IN);
        }
    }

    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        self.source.as_ref().map(|fd| fd.as_fd())
    }

    pub fn descriptors(&self) -> impl Iterator<Item = (Descriptor, BorrowedFd<'_>)> {
        let held = purposes(self.stream).into_iter().zip([&self.source, &self.copy]);
        held.filter_map(|(purpose, fd)| Some((purpose, fd.as_ref()?.as_fd())))
    }

    pub fn is_relayed(&self) -> bool {
        self.copy.is_some()
    }

    pub fn close_source(&mut self) {
        self.source = None;
    }

    /// Logs one turn's worth, and says whether there may be more. `seen` gets what a terminal gave.
    pub fn pump(&mut self, log: &mut Writer, seen: impl FnMut(&[u8])) -> bool {
        let (relayed, stream) = (self.is_relayed(), self.stream);
        let Some(fd) = self.copy.as_mut().or(self.source.as_mut()) else {
            return false;
        };
        let flow = match relayed || self.source_is_pipe {
            true => log.pump(stream, fd.as_fd()),
            false => read_terminal(fd.as_fd(), stream, log, seen),
        };
        let retry = self.retry.take();
        match flow {
            Flow::More | Flow::Empty => fd.want(Interest::IN),
            Flow::Ended if relayed => {
                self.copy = None;
                self.begin_reading();
                return true;
            }
            // A terminal or a FIFO can be opened again. By edges, its hang-up is reported only once.
            Flow::Ended => fd.want(Interest::IN | Interest::ET),
            Flow::Held => fd.want(Interest::empty()),
            Flow::DiskFull => {
                fd.want(Interest::empty());
                self.retry = retry.filter(|(due, _)| *due > clock::mono()).or_else(|| {
                    let delay = retry.map_or(RETRY, |(_, waited)| (waited * 2).min(RETRY_MAX));
                    Some((fd.wake_in(delay), delay))
                });
            }
        }
        flow == Flow::More
    }
}

fn read_terminal(master: BorrowedFd<'_>, stream: Stream, log: &mut Writer, mut seen: impl FnMut(&[u8])) -> Flow {
    let room = match log.admit(stream) {
        Ok(room) => room.min(TERMINAL_TURN),
        Err(flow) => return flow,
    };
    let (mut buffer, mut filled, mut flow) = ([0; TERMINAL_TURN], 0, Flow::More);
    while filled < room && flow == Flow::More {
        match rustix::io::read(master, &mut buffer[filled..room]) {
            Err(Errno::AGAIN | Errno::INTR) => flow = Flow::Empty,
            // A master gives EIO while no slave is open.
            Ok(0) | Err(_) => flow = Flow::Ended,
            Ok(read) => filled += read,
        }
    }
    if filled > 0 {
        log.append(stream, &buffer[..filled]);
        seen(&buffer[..filled]);
    }
    flow
}
