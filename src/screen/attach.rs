//! An attached connection, which needs no more than a byte stream.
//!
//! The keeper sends what to write to a terminal, beginning with a whole redraw. The client sends
//! frames: a kind, a big-endian `u16` length, and that many bytes. Kind 0 is input. Kind 1 is the
//! client's size, as big-endian `u16` rows and columns. Other kinds are skipped.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::api::TtySize;

const INPUT: u8 = 0;
const RESIZE: u8 = 1;
const HEADER: usize = 3;
/// A viewer that is further behind is given no more output, and a redraw once it has caught up.
const BACKLOG_MAX: usize = 1 << 20;

/// What a client says.
#[derive(Debug, PartialEq, Eq)]
pub enum Message {
    Input(Vec<u8>),
    Resize(TtySize),
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        let frame = |kind, body: &[u8]| [&[kind][..], &(body.len() as u16).to_be_bytes(), body].concat();
        match self {
            Self::Input(bytes) => bytes.chunks(u16::MAX.into()).flat_map(|part| frame(INPUT, part)).collect(),
            Self::Resize(size) => frame(RESIZE, [size.rows.to_be_bytes(), size.cols.to_be_bytes()].as_flattened()),
        }
    }

    fn decode(kind: u8, body: &[u8]) -> Option<Self> {
        match (kind, body.as_chunks()) {
            (INPUT, _) => Some(Self::Input(body.into())),
            (RESIZE, (&[rows, cols], [])) => TtySize { rows: u16::from_be_bytes(rows), cols: u16::from_be_bytes(cols) }
                .check()
                .ok()
                .map(Self::Resize),
            _ => None,
        }
    }
}

/// The keeper's end of an attached connection.
#[derive(Debug)]
pub struct Viewer {
    socket: OwnedFd,
    read_only: bool,
    outbox: VecDeque<u8>,
    /// It has missed output, and needs a redraw.
    stale: bool,
    /// The rows of scrollback that its next redraw brings. Only the first brings any.
    history: usize,
    /// The frame that is being read.
    inbox: Vec<u8>,
    /// The size that it asked for, and the one that the screen had at the last flush.
    own_size: Option<TtySize>,
    screen_size: Option<TtySize>,
    /// Input that waits behind a resize.
    deferred: Option<Message>,
}

impl Viewer {
    pub fn new(socket: OwnedFd, read_only: bool, history: usize) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        let (outbox, inbox) = Default::default();
        Ok(Self {
            socket,
            read_only,
            outbox,
            stale: true,
            history,
            inbox,
            own_size: None,
            screen_size: None,
            deferred: None,
        })
    }

    pub fn read_only(&self) -> bool {
        self.read_only
    }

    /// Queues output for [`Self::flush`].
    pub fn show(&mut self, bytes: &[u8]) {
        self.stale |= self.outbox.len() > BACKLOG_MAX;
        if !self.stale {
            self.outbox.extend(bytes);
        }
    }

    /// Has the whole screen drawn again.
    pub fn redraw(&mut self) {
        self.stale = true;
    }

    /// The rows of scrollback that it wants, if it is ready for a redraw.
    pub fn wants_redraw(&self) -> Option<usize> {
        (self.stale && self.outbox.is_empty()).then_some(self.history)
    }

    /// Takes a redraw with that many rows of scrollback, if it is the one that it waits for.
    pub fn offer_redraw(&mut self, history: usize, redraw: &str) {
        if self.wants_redraw() == Some(history) {
            self.outbox.extend(redraw.as_bytes());
            (self.stale, self.history) = (false, 0);
        }
    }

    /// Whether it has had all that it is owed.
    pub fn is_current(&self) -> bool {
        !self.stale && self.outbox.is_empty()
    }

    /// Sends what the socket takes. `size` is the screen's.
    pub fn flush(&mut self, size: TtySize) -> io::Result<()> {
        self.screen_size = Some(size);
        while self.has_unsent() {
            match send(&self.socket, self.outbox.as_slices().0, SendFlags::NOSIGNAL) {
                Ok(sent) => drop(self.outbox.drain(..sent)),
                Err(Errno::AGAIN) => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
        self.outbox.shrink_to(4096);
        Ok(())
    }

    /// Whether the socket must be watched for room.
    pub fn has_unsent(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Whether no frame is half read, so that the socket can pass to another program.
    pub fn is_between_frames(&self) -> bool {
        self.inbox.is_empty()
    }

    /// The next message; call it until it gives none. An error means that the client has gone.
    /// The screen takes the size of whoever types, so input may be preceded by a resize.
    pub fn receive(&mut self) -> io::Result<Option<Message>> {
        if let Some(input) = self.deferred.take() {
            return Ok(Some(input));
        }
        while let Some(frame) = self.read_frame()? {
            let Some(message) = Message::decode(frame[0], &frame[HEADER..]).filter(|_| !self.read_only) else {
                continue;
            };
            let size = match (&message, self.own_size) {
                (&Message::Resize(size), _) => size,
                (Message::Input(_), Some(size)) if self.screen_size != self.own_size => {
                    self.deferred = Some(message);
                    size
                }
                (Message::Input(_), _) => return Ok(Some(message)),
            };
            // Its own terminal has moved what it showed, even if the screen has that size already.
            self.stale |= self.own_size.is_some_and(|own| own != size);
            (self.own_size, self.screen_size) = (Some(size), Some(size));
            return Ok(Some(Message::Resize(size)));
        }
        Ok(None)
    }

    /// Reads no further than the frame's end, so that the rest stays in the socket across an upgrade.
    fn read_frame(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            let length = match self.inbox[..] {
                [_, high, low, ..] => HEADER + usize::from(u16::from_be_bytes([high, low])),
                _ => HEADER,
            };
            if self.inbox.len() == length {
                return Ok(Some(std::mem::take(&mut self.inbox)));
            }
            let mut missing = vec![0; length - self.inbox.len()];
            match recv(&self.socket, &mut missing[..], RecvFlags::empty()) {
                Ok((0, _)) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok((read, _)) => self.inbox.extend_from_slice(&missing[..read]),
                Err(Errno::AGAIN) => return Ok(None),
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl AsFd for Viewer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
