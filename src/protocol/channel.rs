//! Framed messages with descriptors on a unix stream socket, without ever blocking.
//!
//! A frame is three little-endian `u32`s (the length of its JSON, the length of its bytes, its
//! number of descriptors), then the JSON, then the bytes. Descriptors travel with its first byte.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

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

/// One end of a connection, with what is not yet sent and not yet parsed.
#[derive(Debug)]
pub struct Channel {
    socket: UnixStream,
    inbox: Vec<u8>,
    inbox_fds: VecDeque<OwnedFd>,
    outbox: VecDeque<(Vec<u8>, Vec<OwnedFd>)>,
}

impl Channel {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket, inbox: Vec::new(), inbox_fds: VecDeque::new(), outbox: VecDeque::new() })
    }

    /// Sends what the socket takes now and queues the rest for [`Self::flush`]. The caller keeps its descriptors.
    pub fn send(&mut self, message: &impl Serialize, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut frame = vec![0; HEADER];
        serde_json::to_writer(&mut frame, message)?;
        let lengths = [frame.len() - HEADER, bytes.len(), fds.len()];
        for (field, length) in frame.chunks_exact_mut(4).zip(lengths) {
            field.copy_from_slice(&(length as u32).to_le_bytes());
        }
        frame.extend_from_slice(bytes);
        let sent = if self.outbox.is_empty() { self.write(&frame, fds)? } else { 0 };
        if sent < frame.len() {
            let unsent = if sent == 0 { fds } else { &[] };
            let unsent = unsent.iter().map(BorrowedFd::try_clone_to_owned).collect::<io::Result<_>>()?;
            self.outbox.push_back((frame.split_off(sent), unsent));
        }
        Ok(())
    }

    /// Sends as much of the queue as the socket takes.
    pub fn flush(&mut self) -> io::Result<()> {
        while let Some((frame, fds)) = self.outbox.front() {
            let sent = self.write(frame, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
            if sent == frame.len() {
                self.outbox.pop_front();
            } else if sent == 0 {
                break;
            } else {
                self.outbox[0] = (frame[sent..].to_vec(), Vec::new());
            }
        }
        Ok(())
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
    /// Call it until it gives none: a message that was read already makes the socket no readier.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<Frame<T>>> {
        loop {
            if let Some(frame) = self.parse()? {
                return Ok(Some(frame));
            }
            let mut chunk = [0; READ_SIZE];
            match socket::receive(&self.socket, &mut chunk, &mut self.inbox_fds) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(read) => self.inbox.extend_from_slice(&chunk[..read]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }

    /// Sleeps until a message has come, flushing meanwhile. For callers with no event loop yet.
    pub fn receive_blocking<T: DeserializeOwned>(&mut self) -> io::Result<Frame<T>> {
        loop {
            self.flush()?;
            if let Some(frame) = self.receive()? {
                return Ok(frame);
            }
            self.wait(if self.has_unsent() { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN })?;
        }
    }

    /// Sleeps until the queue is sent.
    pub fn flush_blocking(&mut self) -> io::Result<()> {
        self.flush()?;
        while self.has_unsent() {
            self.wait(PollFlags::OUT)?;
            self.flush()?;
        }
        Ok(())
    }

    fn wait(&self, flags: PollFlags) -> io::Result<()> {
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&self.socket, flags)], None))?;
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

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
