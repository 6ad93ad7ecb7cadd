//! A caller's stdin and stdout, used without blocking and without changing flags that other processes share.

use std::cell::Cell;
use std::future::pending;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::{Errno, ioctl_fionread};
use rustix::net::{AddressFamily, SendFlags, send, sockopt};
use rustix::pipe::{PIPE_BUF, fcntl_getpipe_size, fcntl_setpipe_size};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{caller, reactor};

fn events(fd: BorrowedFd<'_>, wanted: PollFlags) -> PollFlags {
    let mut fds = [PollFd::new(&fd, wanted)];
    poll(&mut fds, Some(&Timespec::default())).map_or(PollFlags::empty(), |_| fds[0].revents())
}

/// Whether `fd` is a pipe or a socket whose other end is closed.
pub fn has_no_reader(fd: BorrowedFd<'_>) -> bool {
    events(fd, PollFlags::empty()).intersects(PollFlags::ERR | PollFlags::HUP)
}

/// A stream to read.
pub struct Inlet {
    fd: BorrowedFd<'static>,
    /// None for a file, which is always ready.
    ready: Option<AsyncFd<OwnedFd>>,
}

impl Inlet {
    pub fn new(fd: BorrowedFd<'static>) -> Self {
        Self { fd, ready: reactor::register(fd, Interest::READABLE).ok() }
    }

    /// What is there now. It is empty at the end, and None if nothing has come.
    pub fn try_read(&self) -> Option<Vec<u8>> {
        if events(self.fd, PollFlags::IN).is_empty() {
            return None;
        }
        let mut bytes = vec![0; 64 << 10];
        match rustix::io::read(self.fd, &mut bytes[..]) {
            Err(Errno::AGAIN | Errno::INTR) => return None,
            read => bytes.truncate(read.unwrap_or(0)),
        }
        Some(bytes)
    }

    /// It can be cancelled without losing a byte.
    pub async fn read(&self) -> Vec<u8> {
        let Some(ready) = &self.ready else {
            return self.try_read().unwrap_or_default();
        };
        let read = |_: &OwnedFd| self.try_read().ok_or_else(|| io::ErrorKind::WouldBlock.into());
        ready.async_io(Interest::READABLE, read).await.unwrap_or_default()
    }
}

enum Kind {
    /// With the size that it had.
    Pipe(usize),
    /// Set once its peer has closed with bytes unread. The kernel says that only once.
    Socket(Cell<bool>),
    Other,
}

/// A stream to write, which can tell when its reader has taken everything.
pub struct Outlet {
    fd: BorrowedFd<'static>,
    kind: Kind,
    ready: Option<AsyncFd<OwnedFd>>,
}

impl Outlet {
    pub fn new(fd: BorrowedFd<'static>) -> io::Result<Self> {
        let kind = match FileType::from_raw_mode(fstat(fd)?.st_mode) {
            // A writer is woken only when a full pipe gets room. One of a single page is full until it is empty.
            FileType::Fifo => {
                let size = fcntl_getpipe_size(fd)?;
                fcntl_setpipe_size(fd, 1).map_or(Kind::Other, |_| Kind::Pipe(size))
            }
            FileType::Socket if sockopt::socket_domain(fd)? == AddressFamily::UNIX => Kind::Socket(Cell::new(false)),
            _ => Kind::Other,
        };
        let ready = (!matches!(kind, Kind::Other)).then(|| reactor::register(fd, Interest::WRITABLE)).transpose()?;
        Ok(Self { fd, kind, ready })
    }

    /// Writes what fits, and says how much that was. Only a file or a terminal is waited for.
    pub fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        let written = match self.kind {
            Kind::Pipe(_) if !events(self.fd, PollFlags::OUT).contains(PollFlags::OUT) => Ok(0),
            Kind::Pipe(_) => rustix::io::write(self.fd, &bytes[..bytes.len().min(PIPE_BUF)]),
            Kind::Socket(_) => send(self.fd, bytes, SendFlags::DONTWAIT),
            Kind::Other => caller::write_all(self.fd, bytes).map(|()| bytes.len()),
        };
        match written {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            Err(Errno::PIPE | Errno::CONNRESET) if self.ready.is_some() => Ok(0),
            written => Ok(written?),
        }
    }

    /// How many of the written bytes have not been read. None if that is some, and the kernel cannot say how many.
    pub fn unread(&self) -> Option<usize> {
        match &self.kind {
            Kind::Pipe(_) => ioctl_fionread(self.fd).ok().map(|count| count as usize),
            Kind::Socket(reset) => {
                let mut memory: libc::c_int = 0;
                // SAFETY: the request writes one int, which outlives the call.
                let asked = unsafe { libc::ioctl(self.fd.as_raw_fd(), libc::TIOCOUTQ, &raw mut memory) };
                // A peer that closes sets the error first, and then discards what it has not read.
                reset.set(reset.get() || sockopt::socket_error(self.fd) != Ok(Ok(())));
                // This counts the kernel's buffers, of which one byte is still charged while it wakes the writer.
                (asked == 0 && memory <= 1 && !reset.get()).then_some(0)
            }
            Kind::Other => Some(0),
        }
    }

    pub fn has_no_reader(&self) -> bool {
        self.ready.is_some() && has_no_reader(self.fd)
    }

    /// Completes when the reader may have taken something, or left.
    pub async fn changed(&self) {
        match &self.ready {
            Some(ready) => drop(ready.writable().await.map(|mut guard| guard.clear_ready())),
            None => pending().await,
        }
    }

    /// Gives a pipe its size back. [`Self::changed`] then no longer tells of every read.
    pub fn widen(&self) {
        if let Kind::Pipe(size) = self.kind {
            let _ = fcntl_setpipe_size(self.fd, size);
        }
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        self.widen();
    }
}
