//! Framed messages with descriptors on a unix stream socket, without ever blocking.
//!
//! A frame is three little-endian `u32`s (the length of its JSON, the length of its bytes, its
//! number of descriptors), then the JSON, then the bytes. Descriptors travel with its first byte.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;
use std::{fmt, io};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::backoff::insist;
use crate::linux::socket;

const HEADER: usize = 12;
/// Room for the largest command and environment, each byte escaped.
const FRAME_MAX: usize = 64 << 20;
const READ_SIZE: usize = 16 << 10;

/// One message as it was received.
#[derive(Debug)]
pub struct Frame<T> {
    pub message: T,
    pub bytes: Vec<u8>,
    pub fds: Vec<OwnedFd>,
}

/// A descriptor that its owner and a queued message share, so that queueing takes no duplicate.
pub type SharedFd = Arc<dyn AsFd + Send + Sync>;

/// A frame that the socket has not taken all of.
struct Unsent {
    frame: Vec<u8>,
    sent: usize,
    fds: Vec<SharedFd>,
}

impl fmt::Debug for Unsent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes and {} descriptors", self.frame.len() - self.sent, self.fds.len())
    }
}

/// One end of a connection, with what is not yet sent and not yet parsed.
#[derive(Debug)]
pub struct Channel {
    socket: UnixStream,
    inbox: Vec<u8>,
    inbox_fds: VecDeque<OwnedFd>,
    outbox: VecDeque<Unsent>,
    unsent_bytes: usize,
}

impl Channel {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        insist(|| socket.set_nonblocking(true))?;
        Ok(Self { socket, inbox: Vec::new(), inbox_fds: VecDeque::new(), outbox: VecDeque::new(), unsent_bytes: 0 })
    }

    /// Sends what the socket takes now and queues the rest for [`Self::flush`]. The caller keeps its
    /// descriptors, so a message that has to wait takes a duplicate of each.
    pub fn send(&mut self, message: &impl Serialize, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let frame = encode(message, bytes, fds.len())?;
        let sent = if self.outbox.is_empty() { self.write(&frame, fds)? } else { 0 };
        if sent < frame.len() {
            let duplicate = |fd: &BorrowedFd<'_>| Ok(Arc::new(fd.try_clone_to_owned()?) as SharedFd);
            let fds = fds.iter().filter(|_| sent == 0).map(duplicate).collect::<io::Result<_>>()?;
            self.push(Unsent { frame, sent, fds });
        }
        Ok(())
    }

    /// Queues a message for [`Self::flush`]. It makes no system call and takes no new descriptor.
    pub fn queue(&mut self, message: &impl Serialize, fds: Vec<SharedFd>) -> io::Result<()> {
        self.push(Unsent { frame: encode(message, &[], fds.len())?, sent: 0, fds });
        Ok(())
    }

    fn push(&mut self, unsent: Unsent) {
        self.unsent_bytes += unsent.frame.len() - unsent.sent;
        self.outbox.push_back(unsent);
    }

    /// Sends as much of the queue as the socket takes. A failure leaves the rest queued, for another try.
    pub fn flush(&mut self) -> io::Result<()> {
        while let Some(Unsent { frame, sent, fds }) = self.outbox.front() {
            let written = self.write(&frame[*sent..], &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
            if written == 0 {
                break;
            }
            self.unsent_bytes -= written;
            let first = &mut self.outbox[0];
            first.sent += written;
            first.fds.clear();
            if first.sent == first.frame.len() {
                self.outbox.pop_front();
            }
        }
        Ok(())
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent_bytes
    }

    /// Whether something is queued, so that the socket must be watched for room.
    pub fn has_unsent(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Whether nothing is half sent or half read, so that the socket can pass to another program.
    pub fn is_between_frames(&self) -> bool {
        self.outbox.is_empty() && self.inbox.is_empty()
    }

    /// The next whole message, if there is one. A closed connection is `UnexpectedEof`.
    /// Call it until it gives none, because epoll does not report messages that are in the buffer here.
    ///
    /// At its descriptor limit a process gets a message without its descriptors, which the kernel closes
    /// (`MSG_CTRUNC`). That is `InvalidData`, and the two ends must start over on a new connection.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<Frame<T>>> {
        loop {
            if let Some(frame) = self.parse()? {
                return Ok(Some(frame));
            }
            let mut chunk = [0; READ_SIZE];
            // A header is completed by itself, or a later frame's descriptors could pass for ones that were cut off.
            let most = if (1..HEADER).contains(&self.inbox.len()) { HEADER - self.inbox.len() } else { READ_SIZE };
            match socket::receive(&self.socket, &mut chunk[..most], &mut self.inbox_fds) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(read) => self.inbox.extend_from_slice(&chunk[..read]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }

    /// Sleeps until a message has come, flushing meanwhile. None means that `deadline` came first.
    pub fn receive_by<T: DeserializeOwned>(&mut self, deadline: Instant) -> io::Result<Option<Frame<T>>> {
        loop {
            self.flush()?;
            let frame = self.receive()?;
            if frame.is_some() || Instant::now() >= deadline {
                return Ok(frame);
            }
            self.wait(if self.has_unsent() { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN }, deadline)?;
        }
    }

    fn wait(&self, flags: PollFlags, deadline: Instant) -> io::Result<()> {
        let left = || Timespec::try_from(deadline.saturating_duration_since(Instant::now())).unwrap_or_default();
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&self.socket, flags)], Some(&left())))?;
        Ok(())
    }

    fn write(&self, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<usize> {
        match socket::send(&self.socket, bytes, fds) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
            result => result,
        }
    }

    fn parse<T: DeserializeOwned>(&mut self) -> io::Result<Option<Frame<T>>> {
        let Some(header) = self.inbox.first_chunk::<HEADER>() else {
            return Ok(None);
        };
        let [json, bytes, fds] = [0, 1, 2].map(|field| u32::from_le_bytes(header.as_chunks().0[field]) as usize);
        let end = HEADER + json + bytes;
        if end > FRAME_MAX || fds > self.inbox_fds.len() {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "a frame is too long or lacks its descriptors"));
        }
        if self.inbox.len() < end {
            return Ok(None);
        }
        let frame = Frame {
            message: serde_json::from_slice(&self.inbox[HEADER..HEADER + json])?,
            bytes: self.inbox[HEADER + json..end].to_vec(),
            fds: self.inbox_fds.drain(..fds).collect(),
        };
        self.inbox.drain(..end);
        self.inbox.shrink_to(self.inbox.len().max(2 * READ_SIZE));
        Ok(Some(frame))
    }
}

fn encode(message: &impl Serialize, bytes: &[u8], fds: usize) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; HEADER];
    serde_json::to_writer(&mut frame, message)?;
    let lengths = [frame.len() - HEADER, bytes.len(), fds];
    for (field, length) in frame.chunks_exact_mut(4).zip(lengths) {
        field.copy_from_slice(&(length as u32).to_le_bytes());
    }
    frame.extend_from_slice(bytes);
    Ok(frame)
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
