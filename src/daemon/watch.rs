//! One epoll over everything that can change a run: pidfds, cgroup files, the keeper and deadlines.
//!
//! It is the daemon's own and not tokio's, so that a request can empty it before it is answered.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use tokio::sync::Notify;

use crate::lifecycle::{Mono, RunId};
use crate::linux::clock;
use crate::linux::pidfd::Pidfd;
use crate::rules::owners::Role;

/// Pidfds' tokens count up from 1. These lie above any.
const FILES: u64 = u64::MAX;
const TIMERS: u64 = u64::MAX - 1;
const KEEPER: u64 = u64::MAX - 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Timer {
    /// A deadline of a run or of one of its items.
    Run(RunId),
    /// Something failed for this run, and is to be tried again.
    Retry(RunId),
    /// A kept run has had no host for long enough.
    Keep(RunId),
    Commit,
    Chores,
    /// A task could not be started or cancelled.
    Tasks,
    Keeper,
}

#[derive(Debug)]
pub enum Wake {
    Ended(RunId, Role),
    Cgroup(RunId),
    /// inotify lost events or could not be read, so any cgroup may have changed.
    Overflow,
    Keeper,
    Timer(Timer),
}

pub struct Watch {
    epoll: OwnedFd,
    pidfds: HashMap<(RunId, Role), (Arc<Pidfd>, u64)>,
    last_token: u64,
    /// The pidfds that are in the epoll, by their tokens, and those that it has refused so far.
    /// No token is used twice, so a wake proves its process's end.
    tokens: HashMap<u64, (RunId, Role)>,
    refused: BTreeSet<(RunId, Role)>,
    inotify: Inotify,
    files: HashMap<WatchDescriptor, RunId>,
    files_of: HashMap<RunId, Vec<WatchDescriptor>>,
    home: Option<WatchDescriptor>,
    /// Told when something may have left the home.
    pub removals: Arc<Notify>,
    timerfd: OwnedFd,
    timers: HashMap<Timer, Mono>,
    queue: BTreeSet<(Mono, Timer)>,
    armed: Option<Mono>,
}

impl Watch {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let inotify = Inotify::init()?;
        let timerfd =
            rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        epoll::add(&epoll, &inotify, EventData::new_u64(FILES), EventFlags::IN)?;
        epoll::add(&epoll, &timerfd, EventData::new_u64(TIMERS), EventFlags::IN)?;
        let (pidfds, tokens, refused, files, files_of, timers, queue, home, removals) = Default::default();
        Ok(Self {
            epoll,
            pidfds,
            last_token: 0,
            tokens,
            refused,
            inotify,
            files,
            files_of,
            home,
            removals,
            timerfd,
            timers,
            queue,
            armed: None,
        })
    }

    pub fn pidfd(&self, run: RunId, role: Role) -> Option<&Arc<Pidfd>> {
        self.pidfds.get(&(run, role)).map(|(pidfd, _)| pidfd)
    }

    /// Reports the process's end once. If this fails the pidfd is kept, for [`Self::register`] to try again.
    pub fn process(&mut self, run: RunId, role: Role, pidfd: Pidfd) -> io::Result<()> {
        self.forget_process(run, role);
        self.last_token += 1;
        self.pidfds.insert((run, role), (Arc::new(pidfd), self.last_token));
        self.refused.insert((run, role));
        self.register(run)
    }

    /// Adds those of a run's pidfds to the epoll that are not in it.
    pub fn register(&mut self, run: RunId) -> io::Result<()> {
        while let Some(&key) = self.refused.range((run, Role::Main)..=(run, Role::Client)).next() {
            let (pidfd, token) = &self.pidfds[&key];
            epoll::add(&self.epoll, pidfd, EventData::new_u64(*token), EventFlags::IN | EventFlags::ONESHOT)?;
            self.tokens.insert(*token, key);
            self.refused.remove(&key);
        }
        Ok(())
    }

    /// Closing is not enough: epoll keeps a descriptor for as long as the keeper has a duplicate of it.
    pub fn forget_process(&mut self, run: RunId, role: Role) {
        self.refused.remove(&(run, role));
        if let Some((pidfd, _)) =
            self.pidfds.remove(&(run, role)).filter(|(_, token)| self.tokens.remove(token).is_some())
        {
            // If this fails, the pidfd can still fire once, with a token that means nothing.
            let _ = epoll::delete(&self.epoll, &pidfd);
        }
    }

    /// A change from before this call is not reported, so read the file afterwards.
    pub fn file(&mut self, run: RunId, file: &Path) -> io::Result<()> {
        let watch = self.inotify.watches().add(file, WatchMask::MODIFY)?;
        if self.files.insert(watch.clone(), run).is_none() {
            self.files_of.entry(run).or_default().push(watch);
        }
        Ok(())
    }

    /// Watches for names that leave the home's own directory. No write, and nothing about a run, is such an event.
    pub fn home(&mut self, dir: &Path) -> io::Result<()> {
        let leaving = WatchMask::DELETE | WatchMask::MOVED_FROM | WatchMask::MOVE_SELF;
        self.home = Some(self.inotify.watches().add(dir, leaving)?);
        Ok(())
    }

    /// Removing a cgroup does not remove its watches on every kernel.
    pub fn forget_files(&mut self, run: RunId) {
        for watch in self.files_of.remove(&run).unwrap_or_default() {
            self.files.remove(&watch);
            let _ = self.inotify.watches().remove(watch);
        }
    }

    /// Reports [`Wake::Keeper`] whenever `fd` can be read.
    pub fn keeper(&self, fd: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, EventData::new_u64(KEEPER), EventFlags::IN)?)
    }

    pub fn keeper_for_room(&self, fd: impl AsFd, wanted: bool) -> io::Result<()> {
        let flags = if wanted { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        Ok(epoll::modify(&self.epoll, fd, EventData::new_u64(KEEPER), flags)?)
    }

    pub fn forget_keeper(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// Moves or cancels a timer. It counts from the next [`Self::arm`].
    pub fn set(&mut self, timer: Timer, at: Option<Mono>) {
        if let Some(old) = self.timers.remove(&timer) {
            self.queue.remove(&(old, timer));
        }
        if let Some(at) = at {
            self.timers.insert(timer, at);
            self.queue.insert((at, timer));
        }
    }

    /// Sets a timer unless it is set already. Only then is `delay` asked for.
    pub fn set_once(&mut self, timer: Timer, delay: impl FnOnce() -> Duration) {
        if !self.timers.contains_key(&timer) {
            self.set(timer, Some(clock::mono() + delay()));
        }
    }

    pub fn arm(&mut self) {
        let first = self.queue.first().map(|(at, _)| *at);
        if first == self.armed {
            return;
        }
        // Zero disarms.
        let nanos = first.map_or(0, |at| at.0.max(1));
        let it_value = Timespec { tv_sec: (nanos / 1_000_000_000) as _, tv_nsec: (nanos % 1_000_000_000) as _ };
        let when = Itimerspec { it_interval: Timespec::default(), it_value };
        match rustix::time::timerfd_settime(&self.timerfd, TimerfdTimerFlags::ABSTIME, &when) {
            Ok(_) => self.armed = first,
            Err(error) => tracing::error!(%error, "cannot set the timer"),
        }
    }

    /// What is ready now. With `sleep`, it waits until something is.
    pub fn ready(&mut self, sleep: bool) -> Vec<Wake> {
        let mut room = [MaybeUninit::uninit(); 1024];
        let ready = epoll::wait(&self.epoll, &mut room, (!sleep).then_some(&Timespec::default()));
        let mut wakes = Vec::new();
        // It fails only with EINTR, and only in a sleep.
        for event in ready.unwrap_or_default().0 {
            match event.data.u64() {
                FILES => self.read_files(&mut wakes),
                TIMERS => self.read_timers(&mut wakes),
                KEEPER => wakes.push(Wake::Keeper),
                token => wakes.extend(self.tokens.get(&token).map(|(run, role)| Wake::Ended(*run, *role))),
            }
        }
        // An exit changes its cgroup too, which then need not be read a second time.
        wakes.sort_by_key(|wake| matches!(wake, Wake::Cgroup(_)));
        // An answer must reflect these too.
        self.refused.retain(|key| {
            let ended = self.pidfds[key].0.has_ended().unwrap_or(false);
            wakes.extend(ended.then_some(Wake::Ended(key.0, key.1)));
            !ended
        });
        wakes
    }

    fn read_files(&mut self, wakes: &mut Vec<Wake>) {
        let mut buffer = [0; 4096];
        loop {
            match self.inotify.read_events(&mut buffer) {
                Ok(events) => {
                    for event in events {
                        let overflow = event.mask.contains(EventMask::Q_OVERFLOW).then_some(Wake::Overflow);
                        if overflow.is_some() || self.home.as_ref() == Some(&event.wd) {
                            self.removals.notify_one();
                        }
                        wakes.extend(overflow.or_else(|| self.files.get(&event.wd).map(|run| Wake::Cgroup(*run))));
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => return wakes.push(Wake::Overflow),
            }
        }
    }

    fn read_timers(&mut self, wakes: &mut Vec<Wake>) {
        let _ = rustix::io::read(&self.timerfd, &mut [0; 8]);
        self.armed = None;
        let now = clock::mono();
        while let Some((_, timer)) = self.queue.first().filter(|(at, _)| *at <= now).copied() {
            self.set(timer, None);
            wakes.push(Wake::Timer(timer));
        }
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
