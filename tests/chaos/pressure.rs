//! What chaos does to vigil between kills: it stops a process, takes its descriptors away, or fills the disk.

use std::time::Duration;
use std::{fmt, fs, thread};

use fastrand::Rng;
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::common::*;
use crate::tmpfs::Tmpfs;
use crate::world::{Role, World};

/// `at_capacity`, `keeper_unreachable` and `storage_full`.
pub const REFUSALS: &[u16] = &[429, 503, 507];

const SHORT_MAX: Duration = Duration::from_millis(100);
/// Longer than the 5 s that the daemon gives the keeper to answer.
const LONG: Duration = Duration::from_millis(5500);
/// So many short spells pass between two long stops, once the first two are over.
const BETWEEN_LONG: u64 = 200;
/// The process to stop for long, and whether the other is killed meanwhile.
const LONG_STOPS: [(Role, bool); 4] =
    [(Role::Keeper, false), (Role::Keeper, true), (Role::Daemon, true), (Role::Daemon, false)];

#[derive(Clone, Copy)]
enum Kind {
    Stop(Role),
    Descriptors(Role),
    Disk,
}

const KINDS: [Kind; 5] = [
    Kind::Stop(Role::Daemon),
    Kind::Stop(Role::Keeper),
    Kind::Descriptors(Role::Daemon),
    Kind::Descriptors(Role::Keeper),
    Kind::Disk,
];

pub struct Pressure<'a> {
    world: &'a World,
    home: &'a Tmpfs,
    /// The kinds still to come before any comes again, so that a short run has them all.
    deck: Vec<Kind>,
    /// By role.
    stops: [u64; 2],
    long_stops: u64,
    squeezes: [u64; 2],
    full_disks: u64,
}

impl<'a> Pressure<'a> {
    pub fn new(world: &'a World, home: &'a Tmpfs) -> Self {
        Self { world, home, deck: Vec::new(), stops: [0; 2], long_stops: 0, squeezes: [0; 2], full_disks: 0 }
    }

    pub fn spells(&self) -> u64 {
        self.stops.iter().chain(&self.squeezes).sum::<u64>() + self.full_disks
    }

    /// One spell. In the middle of some it calls `kill`, with the process that is not being pressed.
    pub fn apply(&mut self, rng: &mut Rng, mut kill: impl FnMut(Role)) {
        let long = self.spells() >= 5 + self.long_stops.saturating_sub(1) * BETWEEN_LONG + self.long_stops * 5;
        let (kind, kills, length) = if long {
            let (role, kills) = LONG_STOPS[self.long_stops as usize % LONG_STOPS.len()];
            self.long_stops += 1;
            (Kind::Stop(role), kills, LONG)
        } else {
            (self.draw(rng), rng.u8(..3) == 0, SHORT_MAX.mul_f64(rng.f64()))
        };
        let victim = match kind {
            Kind::Stop(role) | Kind::Descriptors(role) => role.other(),
            Kind::Disk => *rng.choice(&[Role::Daemon, Role::Keeper]).unwrap(),
        };
        let lead = length.min(SHORT_MAX).mul_f64(rng.f64());
        let hold = || {
            thread::sleep(lead);
            kills.then(|| kill(victim));
            thread::sleep(length - lead);
        };
        match kind {
            Kind::Stop(role) => self.stop(role, hold),
            Kind::Descriptors(role) => self.squeeze(role, rng.u64(..4), hold),
            Kind::Disk => self.fill_disk(rng, hold),
        }
    }

    fn draw(&mut self, rng: &mut Rng) -> Kind {
        if self.deck.is_empty() {
            self.deck = KINDS.to_vec();
            rng.shuffle(&mut self.deck);
        }
        self.deck.pop().unwrap()
    }

    fn process(&self, role: Role) -> Process {
        self.world.eventually(&format!("a {role}"), || self.world.find(role))
    }

    fn stop(&mut self, role: Role, hold: impl FnOnce()) {
        let process = self.process(role);
        process.signal(Signal::STOP);
        hold();
        process.signal(Signal::CONT);
        self.stops[role as usize] += 1;
    }

    /// Lowers the soft limit until only about `spare` more descriptors can be opened.
    fn squeeze(&mut self, role: Role, spare: u64, hold: impl FnOnce()) {
        let process = self.process(role);
        let lowest_free = (0..).find(|fd| fs::symlink_metadata(format!("/proc/{}/fd/{fd}", process.pid)).is_err());
        // The hard limit is left alone, since it may not be possible to raise it again.
        let limits = fs::read_to_string(format!("/proc/{}/limits", process.pid)).unwrap_or_default();
        let line = limits.lines().find_map(|line| line.strip_prefix("Max open files"));
        let maximum = line.and_then(|line| line.split_whitespace().nth(1)?.parse().ok());
        let set = |process: &Process, current| {
            let pid = Pid::from_raw(process.pid.cast_signed());
            process.is_alive().then(|| prlimit(pid, Resource::Nofile, Rlimit { current, maximum }).ok()).flatten()
        };
        let before = set(&process, Some(lowest_free.unwrap() + spare));
        hold();
        if let Some(before) = before {
            set(&process, before.current);
            self.squeezes[role as usize] += 1;
        }
    }

    /// Half of the time some room is left, in which vigil gives up logs but not records.
    fn fill_disk(&mut self, rng: &mut Rng, hold: impl FnOnce()) {
        let free = if rng.bool() { 0 } else { rng.u64(..=(self.home.used() / 3).min(64 << 20)) };
        let _spell = self.world.full_disks.begin();
        let _filled = self.home.fill(free);
        hold();
        self.full_disks += 1;
    }
}

impl fmt::Display for Pressure<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { stops, long_stops, squeezes, full_disks, .. } = self;
        writeln!(f, "{} stops of the daemon and {} of the keeper, {long_stops} of them long", stops[0], stops[1])?;
        write!(f, "{} squeezes of the daemon's descriptors, {} of the keeper's", squeezes[0], squeezes[1])?;
        write!(f, " and {full_disks} of the disk")
    }
}
