//! One epoll over everything that can change a run: pidfds, cgroup files, the keeper and deadlines.
//!
//! It is the daemon's own and not tokio's, so that a request can empty it before it is answered.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::entry::Role;
use crate::lifecycle::{Mono, RunId};
use crate::linux::clock;
use crate::linux::pidfd::Pidfd;

/// A pidfd's token is its number. These lie above any.
const FILES: u64 = u64::MAX;
const TIMERS: u64 = u64::MAX - 1;
const KEEPER: u64 = u64::MAX - 2;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Timer {
    Run(RunId),
    Item(String),
    /// Try a failed commit again.
    Commit,
    /// Try to start a keeper again.
    Keeper,
    /// The oldest history passes its age limit.
    Retention,
}

#[derive(Debug)]
pub enum Wake {
    Ended(RunId, Role),
    Cgroup(RunId),
    /// inotify lost events, so any cgroup may have changed.
    Overflow,
    Keeper,
    Timer(Timer),
}

pub struct Sensors {
    epoll: OwnedFd,
    pidfds: HashMap<u64, (RunId, Role)>,
    inotify: Inotify,
    files: HashMap<WatchDescriptor, RunId>,
    timerfd: OwnedFd,
    timers: HashMap<Timer, Mono>,
    queue: BTreeSet<(Mono, Timer)>,
    armed: Option<Mono>,
}

fn token(fd: impl AsFd) -> u64 {
    fd.as_fd().as_raw_fd() as u64
}

impl Sensors {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let inotify = Inotify::init()?;
        let timerfd =
            rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        epoll::add(&epoll, &inotify, EventData::new_u64(FILES), EventFlags::IN)?;
        epoll::add(&epoll, &timerfd, EventData::new_u64(TIMERS), EventFlags::IN)?;
        Ok(Self {
            epoll,
            pidfds: HashMap::new(),
            inotify,
            files: HashMap::new(),
            timerfd,
            timers: HashMap::new(),
            queue: BTreeSet::new(),
            armed: None,
        })
    }

    /// Reports the process's end once.
    pub fn watch_process(&mut self, pidfd: &Pidfd, run: RunId, role: Role) -> io::Result<()> {
        epoll::add(&self.epoll, pidfd, EventData::new_u64(token(pidfd)), EventFlags::IN | EventFlags::ONESHOT)?;
        self.pidfds.insert(token(pidfd), (run, role));
        Ok(())
    }

    /// Closing is not enough: epoll keeps a descriptor for as long as the keeper has a duplicate of it.
    pub fn forget_process(&mut self, pidfd: Pidfd) {
        if self.pidfds.remove(&token(&pidfd)).is_some() {
            let _ = epoll::delete(&self.epoll, &pidfd);
        }
    }

    /// A change from before this call is not reported, so read the file afterwards.
    pub fn watch_file(&mut self, file: &Path, run: RunId) -> io::Result<WatchDescriptor> {
        let watch = self.inotify.watches().add(file, WatchMask::MODIFY)?;
        self.files.insert(watch.clone(), run);
        Ok(watch)
    }

    /// Removing a cgroup does not remove its watches on every kernel.
    pub fn forget_file(&mut self, watch: WatchDescriptor) {
        if self.files.remove(&watch).is_some() {
            let _ = self.inotify.watches().remove(watch);
        }
    }

    pub fn watch_keeper(&self, socket: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, socket, EventData::new_u64(KEEPER), EventFlags::IN)?)
    }

    pub fn watch_keeper_for_room(&self, socket: impl AsFd, wanted: bool) -> io::Result<()> {
        let flags = if wanted { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        Ok(epoll::modify(&self.epoll, socket, EventData::new_u64(KEEPER), flags)?)
    }

    pub fn forget_keeper(&self, socket: impl AsFd) {
        let _ = epoll::delete(&self.epoll, socket);
    }

    /// Moves or cancels a timer. It counts from the next [`Self::arm`].
    pub fn set(&mut self, timer: Timer, at: Option<Mono>) {
        if let Some(old) = self.timers.remove(&timer) {
            self.queue.remove(&(old, timer.clone()));
        }
        if let Some(at) = at {
            self.timers.insert(timer.clone(), at);
            self.queue.insert((at, timer));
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

    /// What is ready now. It never sleeps.
    pub fn ready(&mut self) -> Vec<Wake> {
        let mut room = [MaybeUninit::uninit(); 1024];
        let ready = epoll::wait(&self.epoll, &mut room, Some(&Timespec::default()));
        let (events, _) =
            ready.inspect_err(|error| tracing::error!(%error, "cannot read the epoll")).unwrap_or_default();
        let mut wakes = Vec::new();
        for event in events {
            match event.data.u64() {
                FILES => self.read_files(&mut wakes),
                TIMERS => self.read_timers(&mut wakes),
                KEEPER => wakes.push(Wake::Keeper),
                fd => wakes.extend(self.pidfds.get(&fd).map(|(run, role)| Wake::Ended(*run, *role))),
            }
        }
        wakes
    }

    fn read_files(&mut self, wakes: &mut Vec<Wake>) {
        let mut buffer = [0; 4096];
        while let Ok(events) = self.inotify.read_events(&mut buffer) {
            for event in events {
                if event.mask.contains(EventMask::Q_OVERFLOW) {
                    wakes.push(Wake::Overflow);
                }
                wakes.extend(self.files.get(&event.wd).map(|run| Wake::Cgroup(*run)));
            }
        }
    }

    fn read_timers(&mut self, wakes: &mut Vec<Wake>) {
        let _ = rustix::io::read(&self.timerfd, &mut [0; 8]);
        self.armed = None;
        let now = clock::mono();
        while let Some((_, timer)) = self.queue.first().filter(|(at, _)| *at <= now).cloned() {
            self.set(timer.clone(), None);
            wakes.push(Wake::Timer(timer));
        }
    }
}

impl AsFd for Sensors {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
