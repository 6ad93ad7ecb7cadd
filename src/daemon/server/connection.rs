//! A client's connection, on which descriptors may arrive along with the HTTP.

use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::UnixStream;

use crate::api::{Code, Result};
use crate::daemon::budget::{Descriptors, Lease, Term};
use crate::linux::socket;

/// More than any request uses. The rest are closed.
const PASSED_MAX: usize = 16;

/// The descriptors that a connection has brought and no request has taken yet.
#[derive(Clone, Debug, Default)]
pub struct Passed(Arc<Mutex<Received>>);

#[derive(Debug, Default)]
struct Received {
    fds: Vec<(OwnedFd, Lease)>,
    /// Whether some were closed for lack of room.
    lost: bool,
}

impl Passed {
    fn lock(&self) -> MutexGuard<'_, Received> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn take(&self) -> Result<Vec<OwnedFd>> {
        match std::mem::take(&mut *self.lock()) {
            Received { lost: true, .. } => {
                Err(Code::AtCapacity.error("the daemon has no room for the descriptors that came with the request"))
            }
            Received { fds, .. } => Ok(fds.into_iter().map(|(fd, _)| fd).collect()),
        }
    }
}

pub struct Connection {
    socket: UnixStream,
    passed: Passed,
    budget: Descriptors,
}

impl Connection {
    pub fn new(socket: UnixStream, passed: Passed, budget: Descriptors) -> Self {
        Self { socket, passed, budget }
    }

    /// The bare socket, for another process to go on with.
    pub fn into_socket(self) -> io::Result<OwnedFd> {
        self.socket.into_std().map(OwnedFd::from)
    }

    fn receive(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let (mut fds, mut received) = (Vec::new(), self.passed.lock());
        let (length, lost) = socket::receive_noting_loss(&self.socket, buffer, &mut fds)?;
        received.lost |= lost;
        for fd in fds.into_iter().take(PASSED_MAX - received.fds.len()) {
            match self.budget.lease(1, Term::Short) {
                Ok(lease) => received.fds.push((fd, lease)),
                Err(_) => received.lost = true,
            }
        }
        Ok(length)
    }
}

impl AsyncRead for Connection {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            ready!(self.socket.poll_read_ready(cx))?;
            match self.socket.try_io(Interest::READABLE, || self.receive(buffer.initialize_unfilled())) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return Poll::Ready(read.map(|read| buffer.advance(read))),
            }
        }
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
