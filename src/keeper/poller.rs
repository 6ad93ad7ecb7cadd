//! Sleeping until a descriptor is ready or a deadline has come.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::fmt::Display;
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
use crate::backoff::{Backoff, insist};
use crate::lifecycle::{Mono, RunId};
use crate::linux::clock;

const BATCH: usize = 256;
/// A failure that comes this long after the last retry starts the backoff anew.
const CALM: Duration = Duration::from_millis(250);

/// What to look at. It is only a hint: whoever gets it finds out for itself whether there is work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wake {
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
    /// A terminal has drawing to do; the next turn at that is due; ended terminals' memory can be given back.
    Screen(RunId),
    Turn,
    Trim,
}

#[derive(Clone, Debug)]
pub struct Poller(Rc<Shared>);

#[derive(Debug)]
struct Shared {
    epoll: OwnedFd,
    /// By descriptor number.
    wakes: RefCell<Vec<Option<Wake>>>,
    deadlines: RefCell<BTreeSet<(Mono, Wake)>>,
    /// When all that has failed is tried next, and the backoff that they share.
    retry: Cell<(Mono, Backoff)>,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let epoll = insist(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
        Ok(Self(Rc::new(Shared {
            epoll,
            wakes: RefCell::default(),
            deadlines: RefCell::default(),
            retry: Cell::default(),
        })))
    }

    /// Ties `inner` to `wake`. Nothing is reported before [`Watched::want`].
    pub fn adopt<T: AsFd>(&self, inner: T, wake: Wake) -> Watched<T> {
        let (mut wakes, number) = (self.0.wakes.borrow_mut(), inner.as_fd().as_raw_fd() as usize);
        if wakes.len() <= number {
            wakes.resize(number + 1, None);
        }
        wakes[number] = Some(wake);
        Watched { inner, poller: self.clone(), interest: Interest::empty() }
    }

    pub fn highest_descriptor(&self) -> usize {
        self.0.wakes.borrow().len().saturating_sub(1)
    }

    /// Reports `wake` whenever `inner` can be read.
    pub fn watch<T: AsFd>(&self, inner: T, wake: Wake) -> Watched<T> {
        let mut watched = self.adopt(inner, wake);
        watched.want(Interest::IN);
        watched
    }

    /// Reports `wake` once, after `delay`, and says when that is.
    pub fn wake_in(&self, delay: Duration, wake: Wake) -> Mono {
        let due = clock::mono() + delay;
        self.0.deadlines.borrow_mut().insert((due, wake));
        due
    }

    /// Reports `wake` after a backoff, because `error` kept its work from being done.
    pub fn retry(&self, wake: Wake, error: impl Display) {
        let ((mut due, mut backoff), now) = (self.0.retry.get(), clock::mono());
        if now.since(due) > CALM {
            tracing::warn!(?wake, %error, "trying again until it works");
            backoff.reset();
        }
        if due <= now {
            due = now + backoff.failed();
        }
        self.0.retry.set((due, backoff));
        self.0.deadlines.borrow_mut().insert((due, wake));
    }

    pub fn cancel(&self, due: Mono, wake: Wake) {
        self.0.deadlines.borrow_mut().remove(&(due, wake));
    }

    /// Sleeps until there is something to add to `ready`. A descriptor that stays ready goes to the
    /// back of the kernel's list, so all get their turn. Says whether all of it is about runs that end.
    pub fn wait(&self, ready: &mut Vec<Wake>) -> io::Result<bool> {
        let mut deadlines = self.0.deadlines.borrow_mut();
        let mut events = [MaybeUninit::uninit(); BATCH];
        let mut ends = 0;
        insist(|| {
            let timeout = deadlines.first().and_then(|(due, _)| Timespec::try_from(due.since(clock::mono())).ok());
            match epoll::wait(&self.0.epoll, &mut events, timeout.as_ref()) {
                Ok((events, _)) => ready.extend(events.iter().filter_map(|event| {
                    self.wake(event.data.u64() as usize).inspect(|wake| ends += usize::from(is_end(*wake, event.flags)))
                })),
                Err(Errno::INTR) => {}
                Err(errno) => return Err(errno),
            }
            Ok(())
        })?;
        let now = clock::mono();
        while deadlines.first().is_some_and(|(due, _)| *due <= now) {
            ready.extend(deadlines.pop_first().map(|(_, wake)| wake));
        }
        // A signal alone is no run's end: the helper of a launch sends one too.
        Ok(ends > 0 && ends + usize::from(ready.contains(&Wake::Signals)) == ready.len())
    }

    fn wake(&self, number: usize) -> Option<Wake> {
        *self.0.wakes.borrow().get(number)?
    }
}

/// A report pipe that hangs up is a launch that worked, and a pidfd that can be read is an exit.
fn is_end(wake: Wake, flags: Interest) -> bool {
    match wake {
        Wake::Process(_) => flags == Interest::IN,
        Wake::Output(..) => flags == Interest::HUP,
        _ => false,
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
    /// Sets what is reported. With no interest, not even a hang-up is. After a failure its wake is reported
    /// instead, so whoever handles that must call this again.
    pub fn want(&mut self, interest: Interest) {
        let (epoll, fd) = (&self.poller.0.epoll, self.inner.as_fd());
        let data = epoll::EventData::new_u64(fd.as_raw_fd() as u64);
        let changed = match (self.interest.is_empty(), interest.is_empty()) {
            _ if interest == self.interest => return,
            (true, _) => epoll::add(epoll, fd, data, interest).map_err(io::Error::from),
            (false, true) => insist(|| epoll::delete(epoll, fd)),
            (false, false) => insist(|| epoll::modify(epoll, fd, data, interest)),
        };
        match changed {
            Ok(()) => self.interest = interest,
            Err(error) => self.retry(format_args!("cannot watch a descriptor: {error}")),
        }
    }

    /// As [`Poller::retry`]. It is not watched meanwhile, since a ready descriptor would defeat the backoff.
    pub fn pause_and_retry(&mut self, error: impl Display) {
        self.want(Interest::empty());
        self.retry(error);
    }

    pub fn retry(&self, error: impl Display) {
        if let Some(wake) = self.poller.wake(self.inner.as_fd().as_raw_fd() as usize) {
            self.poller.retry(wake, error);
        }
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
    if let Err(error) = insist(|| rustix::io::ioctl_fionbio(&fd, true)) {
        tracing::warn!(%error, "cannot make a descriptor non-blocking");
    }
}
