//! Sleeping until a descriptor is ready or a deadline has come.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

pub use rustix::event::epoll::EventFlags as Interest;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;

use super::peers::PeerId;
use crate::api::Stream;
use crate::lifecycle::{Mono, RunId};
use crate::linux::clock;

const BATCH: usize = 256;
/// How long to wait before asking again for something that the kernel had no room for.
pub const RETRY: Duration = Duration::from_millis(100);

/// What to look at. It is only a hint: whoever gets it finds out for itself whether there is work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Token {
    Listener,
    Peer(PeerId),
    Signals,
    Orphans,
    Daemon,
    Upgrade,
    Process(RunId),
    Output(RunId, Stream),
    Input(RunId),
    Viewers(RunId),
}

#[derive(Clone, Debug)]
pub struct Poller(Rc<Shared>);

#[derive(Debug)]
struct Shared {
    epoll: OwnedFd,
    /// By descriptor number.
    tokens: RefCell<Vec<Option<Token>>>,
    deadlines: RefCell<BTreeSet<(Mono, Token)>>,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self(Rc::new(Shared { epoll, tokens: RefCell::default(), deadlines: RefCell::default() })))
    }

    /// Ties `inner` to `token`. Nothing is reported before [`Watched::want`].
    pub fn adopt<T: AsFd>(&self, inner: T, token: Token) -> Watched<T> {
        let (mut tokens, number) = (self.0.tokens.borrow_mut(), inner.as_fd().as_raw_fd() as usize);
        if tokens.len() <= number {
            tokens.resize(number + 1, None);
        }
        tokens[number] = Some(token);
        Watched { inner, poller: self.clone(), interest: Interest::empty() }
    }

    /// Reports `token` whenever `inner` can be read.
    pub fn watch<T: AsFd>(&self, inner: T, token: Token) -> Watched<T> {
        let mut watched = self.adopt(inner, token);
        watched.want(Interest::IN);
        watched
    }

    /// Reports `token` once, after `delay`, and says when that is.
    pub fn wake_in(&self, delay: Duration, token: Token) -> Mono {
        let due = clock::mono() + delay;
        self.0.deadlines.borrow_mut().insert((due, token));
        due
    }

    pub fn cancel(&self, due: Mono, token: Token) {
        self.0.deadlines.borrow_mut().remove(&(due, token));
    }

    /// Sleeps until there is something to add to `ready`. A descriptor that stays ready goes to the
    /// back of the kernel's list, so all get their turn.
    pub fn wait(&self, ready: &mut Vec<Token>) -> io::Result<()> {
        let mut deadlines = self.0.deadlines.borrow_mut();
        let timeout = deadlines.first().and_then(|(due, _)| Timespec::try_from(due.since(clock::mono())).ok());
        let mut events = [MaybeUninit::uninit(); BATCH];
        match epoll::wait(&self.0.epoll, &mut events, timeout.as_ref()) {
            Ok((events, _)) => ready.extend(events.iter().filter_map(|event| self.token(event.data.u64() as usize))),
            Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let now = clock::mono();
        while deadlines.first().is_some_and(|(due, _)| *due <= now) {
            ready.extend(deadlines.pop_first().map(|(_, token)| token));
        }
        Ok(())
    }

    fn token(&self, number: usize) -> Option<Token> {
        *self.0.tokens.borrow().get(number)?
    }
}

/// A descriptor that leaves the epoll set when it is dropped. Closing alone would not remove it,
/// because the daemon holds a duplicate.
#[derive(Debug)]
pub struct Watched<T: AsFd> {
    inner: T,
    poller: Poller,
    interest: Interest,
}

impl<T: AsFd> Watched<T> {
    /// Sets what is reported. With no interest, not even a hang-up is.
    pub fn want(&mut self, interest: Interest) {
        let (epoll, fd) = (&self.poller.0.epoll, self.inner.as_fd());
        let data = epoll::EventData::new_u64(fd.as_raw_fd() as u64);
        let changed = match (self.interest.is_empty(), interest.is_empty()) {
            _ if interest == self.interest => return,
            (true, _) => epoll::add(epoll, fd, data, interest),
            (false, true) => epoll::delete(epoll, fd),
            (false, false) => epoll::modify(epoll, fd, data, interest),
        };
        match changed {
            Ok(()) => self.interest = interest,
            Err(errno) => {
                tracing::warn!(%errno, "cannot watch a descriptor");
                self.wake_in(RETRY);
            }
        }
    }

    /// Reports its token once, after `delay`, and says when that is.
    pub fn wake_in(&self, delay: Duration) -> Mono {
        let token = self.poller.token(self.inner.as_fd().as_raw_fd() as usize);
        token.map_or_else(clock::mono, |token| self.poller.wake_in(delay, token))
    }
}

impl<T: AsFd> Drop for Watched<T> {
    fn drop(&mut self) {
        self.want(Interest::empty());
    }
}

impl<T: AsFd> Deref for Watched<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsFd> DerefMut for Watched<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

/// A descriptor that blocked would halt every run.
pub fn never_block(fd: impl AsFd) {
    if let Err(errno) = rustix::io::ioctl_fionbio(fd, true) {
        tracing::warn!(%errno, "cannot make a descriptor non-blocking");
    }
}
