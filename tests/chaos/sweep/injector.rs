//! Answers the held calls of one vigil: it counts them, and fails the chosen one.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use super::calls::{self, Call, Fault};
use super::seccomp::{self, Held, Listener};
use crate::common::*;
use crate::world::Role;

/// How long a lasting fault lasts.
const LASTS: Duration = Duration::from_millis(250);
/// The daemon puts off its tidying for 250 ms at most, so after this long without a call none is coming.
const QUIET: Duration = Duration::from_millis(300);

/// Calls of one process that look alike, and an error that they can give.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site {
    pub role: Role,
    pub call: String,
    pub fault: Fault,
}

/// The call to fail. Counting within a site keeps the aim true when the number of other calls varies.
#[derive(Clone, Debug)]
pub struct Aim {
    pub site: Site,
    /// From 1.
    pub nth: u32,
    /// Whether each later call of that role fails too for a while, if it can give that error.
    pub lasting: bool,
}

/// What happened while the injector was armed.
#[derive(Default)]
pub struct Seen {
    /// How many calls each site made. With an aim, only its own site is counted.
    pub counts: BTreeMap<Site, u32>,
    pub failed_calls: u32,
}

struct Armed {
    aim: Option<Aim>,
    seen: Seen,
    fired: Option<Instant>,
    last_call: Instant,
    /// None stands for a thread that is not vigil's.
    roles: HashMap<u32, Option<Role>>,
}

pub struct Injector {
    armed: Mutex<Option<Armed>>,
    /// The name of the test's cgroup and scratch directory.
    own: String,
    binary: PathBuf,
}

impl Injector {
    /// Starts `vigil` under a filter, which its processes, their replacements and its agents all inherit.
    pub fn start(vigil: &Vigil) -> Arc<Self> {
        let own = vigil.root.file_name().unwrap().to_str().unwrap().to_owned();
        let injector = Arc::new(Self { armed: Mutex::default(), own, binary: binary().canonicalize().unwrap() });
        let mut command = vigil.command(&["daemon", "start"]);
        let (socket, serving) = (seccomp::filter(&mut command, calls::numbers()), injector.clone());
        thread::spawn(move || serving.serve(&Listener::receive(&socket)));
        command.finish().ok();
        injector
    }

    /// With no aim, calls are only counted.
    pub fn arm(&self, aim: Option<Aim>) {
        let armed = Armed { aim, seen: Seen::default(), fired: None, last_call: Instant::now(), roles: HashMap::new() };
        *self.armed.lock().unwrap() = Some(armed);
    }

    /// Waits until the fault has come and gone, or vigil has fallen quiet without making the call.
    pub fn disarm(&self) -> Seen {
        let is_over = |armed: &mut Armed| match (armed.fired, &armed.aim) {
            (Some(at), Some(aim)) => !aim.lasting || at.elapsed() >= LASTS,
            _ => armed.last_call.elapsed() >= QUIET,
        };
        eventually("vigil to fall quiet", || self.armed.lock().unwrap().take_if(is_over)).seen
    }

    fn serve(&self, listener: &Listener) {
        while let Some(held) = listener.next_call() {
            let mut armed = self.armed.lock().unwrap();
            let fault = armed.as_mut().and_then(|armed| self.judge(armed, &held));
            let answered = listener.answer(&held, fault.map(Fault::errno));
            if let Some(armed) = armed.as_mut().filter(|_| answered && fault.is_some()) {
                armed.fired.get_or_insert_with(Instant::now);
                armed.seen.failed_calls += 1;
            }
        }
    }

    fn judge(&self, armed: &mut Armed, held: &Held) -> Option<Fault> {
        if armed.fired.is_some_and(|at| at.elapsed() >= LASTS || armed.aim.as_ref().is_some_and(|aim| !aim.lasting)) {
            return None;
        }
        let (role, call) = (self.role(armed, held.thread)?, Call::of(held));
        armed.last_call = Instant::now();
        let Some(Aim { site, nth, .. }) = &armed.aim else {
            for fault in call.faults() {
                *armed.seen.counts.entry(Site { role, call: call.describe(&self.own), fault }).or_default() += 1;
            }
            return None;
        };
        if role != site.role || !call.can_give(site.fault) {
            return None;
        }
        let due = armed.fired.is_some()
            || call.describe(&self.own) == site.call && {
                let count = armed.seen.counts.entry(site.clone()).or_default();
                *count += 1;
                *count >= *nth
            };
        due.then_some(site.fault)
    }

    /// A thread belongs to the process whose cgroup it is in. So does a child there, such as the check of an upgrade.
    fn role(&self, armed: &mut Armed, thread: u32) -> Option<Role> {
        if let Some(known) = armed.roles.get(&thread) {
            return *known;
        }
        let listed = fs::read_to_string(format!("/proc/{thread}/cgroup")).ok()?;
        let part = listed.split_once(&self.own).and_then(|(_, below)| below.split(['/', '\n']).nth(1));
        let role = match part {
            Some("daemon") => Some(Role::Daemon),
            Some("keeper") => Some(Role::Keeper),
            // A new agent runs the keeper's code until it executes its command, so this answer is not kept.
            Some(_) if fs::read_link(format!("/proc/{thread}/exe")).ok()? == self.binary => return Some(Role::Keeper),
            _ => None,
        };
        armed.roles.insert(thread, role);
        role
    }
}
