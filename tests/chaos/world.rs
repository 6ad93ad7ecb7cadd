//! A vigil whose processes may die at any moment, and a client that does not mind.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use crate::common::*;
use crate::spells::Spells;

/// One of vigil's two processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    Daemon,
    Keeper,
}

impl Role {
    pub fn other(self) -> Self {
        if self == Self::Daemon { Self::Keeper } else { Self::Daemon }
    }
}

/// What the records are to say of a name in the end.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Recorded,
    /// Its launch was refused, so it has no record or one of an error.
    Refused,
    Removed,
}

pub struct World {
    pub vigil: Vigil,
    /// The processes that must be gone before the agent of that name is called ended.
    pub processes: Mutex<HashMap<String, Vec<Arc<Process>>>>,
    /// A file that goes when a process dies at its crash point, and how often it has.
    pub fuse: Option<PathBuf>,
    pub fired: AtomicU64,
    /// The daemon is there at every death of the keeper, so it has the streams and pidfds.
    pub daemon_stays: bool,
    /// Runs whose status or last output went with a keeper.
    pub lost_statuses: AtomicU64,
    pub lost_tails: AtomicU64,
    /// Commands that launched nothing, and said so.
    pub given_up: AtomicU64,
    /// The statuses with which vigil may refuse a request, because the host is failing it.
    pub refusals: &'static [u16],
    pub refused: AtomicU64,
    /// An agent that lives through one of these may have output dropped, as long as that is counted.
    pub full_disks: Spells,
    pub gapped_logs: AtomicU64,
    pub uncounted_gaps: AtomicU64,
    /// Whether a command may start vigil when both of its processes are dead, and how often one has.
    pub may_start: bool,
    pub starts: AtomicU64,
    /// The first daemon and keeper, where they may die without being killed by the test.
    pub first: Option<[Process; 2]>,
    pub fates: Mutex<BTreeMap<String, Fate>>,
    keeper_kills: Spells,
}

impl World {
    pub fn new() -> Self {
        Self::around(Vigil::new())
    }

    pub fn around(vigil: Vigil) -> Self {
        let vigil = vigil.with_config("[retention]\nmax_runs = 10000000\nmax_events = 100000000\n");
        fs::write(vigil.path("agent.sh"), include_str!("agent.sh")).unwrap();
        let [fired, given_up, lost_statuses, lost_tails, refused, gapped_logs, uncounted_gaps, starts] =
            Default::default();
        Self {
            vigil,
            processes: Mutex::default(),
            fuse: None,
            fired,
            daemon_stays: false,
            lost_statuses,
            lost_tails,
            given_up,
            refusals: &[],
            refused,
            full_disks: Spells::default(),
            gapped_logs,
            uncounted_gaps,
            may_start: true,
            starts,
            first: None,
            fates: Mutex::default(),
            keeper_kills: Spells::default(),
        }
    }

    pub fn new_name(&self) -> String {
        let mut fates = self.fates.lock().unwrap();
        let name = format!("a{}", fates.len());
        fates.insert(name.clone(), Fate::Recorded);
        name
    }

    /// Whether the host may be failing vigil.
    pub fn is_pressed(&self) -> bool {
        !self.refusals.is_empty()
    }

    pub fn first_died(&self, role: Role) -> bool {
        self.first.as_ref().is_some_and(|both| !both[role as usize].is_alive())
    }

    fn keeper_fuse(&self) -> Option<&PathBuf> {
        self.fuse.as_ref().filter(|fuse| fuse.to_string_lossy().contains("/crash/keeper."))
    }

    /// A mark for [`Self::keeper_died_since`].
    pub fn keeper_mark(&self) -> u64 {
        let died_by_itself = self.keeper_fuse().is_some_and(|fuse| !fuse.exists()) || self.first_died(Role::Keeper);
        self.keeper_kills.mark() + 2 * u64::from(died_by_itself)
    }

    pub fn keeper_died_since(&self, mark: u64) -> bool {
        mark % 2 == 1 || self.keeper_mark() != mark
    }

    /// Arms the crash point again if it has fired, so that what comes next meets it too.
    pub fn rearm(&self) {
        if let Some(fuse) = self.fuse.as_ref().filter(|fuse| !fuse.exists()) {
            // Whatever comes next starts with both processes up.
            self.eventually("both processes", || self.get("/v1/daemon")["keeper_pid"].as_u64());
            fs::write(fuse, "").unwrap();
            if self.keeper_fuse().is_some() {
                // The missing fuse counted as one kill, and the mark must still move on.
                (0..2).for_each(|_| drop(self.keeper_kills.begin()));
            }
            self.fired.fetch_add(1, SeqCst);
        }
    }

    fn cgroup(&self, role: Role) -> PathBuf {
        self.vigil.root.join(if role == Role::Daemon { "daemon" } else { "keeper" })
    }

    /// Found from its cgroup, so also while it starts or recovers. Its children there are passed over.
    pub fn find(&self, role: Role) -> Option<Process> {
        let pids = cgroup::pids(self.cgroup(role));
        pids.iter().filter_map(|pid| Process::try_open(*pid)).find(|process| {
            let parent = process.status("PPid").and_then(|pid| pid.parse().ok());
            parent.is_some_and(|parent| !pids.contains(&parent))
                && cgroup::pids(self.cgroup(role)).contains(&process.pid)
                && process.is_alive()
        })
    }

    /// Kills those of `roles` that are there, so that neither sees the other die, and says how many that was.
    pub fn kill(&self, roles: &[Role]) -> u64 {
        let _killing = roles.contains(&Role::Keeper).then(|| self.keeper_kills.begin());
        let victims: Vec<_> = roles.iter().filter_map(|role| self.find(*role)).collect();
        victims.iter().skip(1).for_each(|victim| victim.signal(Signal::STOP));
        victims.iter().for_each(|victim| victim.signal(Signal::KILL));
        victims.iter().for_each(Process::wait);
        victims.len() as u64
    }

    /// Waits for something that needs vigil. Only when both processes are dead does it take a command to bring them back.
    #[track_caller]
    pub fn eventually<T>(&self, what: &str, found: impl FnMut() -> Option<T>) -> T {
        let Some(value) = self.try_eventually(found) else { panic!("gave up waiting for {what}") };
        value
    }

    pub fn try_eventually<T>(&self, mut found: impl FnMut() -> Option<T>) -> Option<T> {
        let is_dead = |role| !cgroup::populated(self.cgroup(role));
        try_eventually(|| {
            let value = found();
            if value.is_none() && self.may_start && is_dead(Role::Daemon) && is_dead(Role::Keeper) {
                self.starts.fetch_add(1, SeqCst);
                self.vigil.cli(&["daemon", "start"]);
            }
            value
        })
    }

    /// The daemon's status, once it has a keeper that lives.
    #[track_caller]
    pub fn await_both(&self) -> Value {
        self.eventually("both processes", || {
            let status = self.get("/v1/daemon");
            Process::try_open(status["keeper_pid"].as_u64()? as u32)?.is_alive().then_some(status)
        })
    }

    /// A command tries only so often when vigil dies under it again and again. Its only other reason to give up is a
    /// refusal by a vigil that is pressed. `error` is what it printed under `--json`.
    #[track_caller]
    pub fn excuse(&self, error: &str) {
        let deaths = ["keeper keeps exiting", "died of SIGKILL", "launch was cut short", "lost the connection"];
        let refusals = ["at_capacity", "storage_full", "launch_failed", "keeper_unreachable"];
        let refused = self.is_pressed() && refusals.iter().any(|code| error.contains(&format!("\"{code}\"")));
        // A daemon can be squeezed while it starts.
        let starved = self.is_pressed() && error.contains("the daemon cannot start") && error.contains("(os error 24)");
        assert!(refused || starved || deaths.iter().any(|death| error.contains(death)), "a command gave up: {error}");
        self.given_up.fetch_add(1, SeqCst);
    }

    /// Whether this answer only means that the request has to be made again.
    pub fn is_refusal(&self, response: &Response) -> bool {
        response.status == 503 || self.refusals.contains(&response.status)
    }

    /// Repeats a request until a daemon has answered it.
    #[track_caller]
    pub fn call(&self, request: &Request) -> Response {
        let mut last = String::new();
        let answer = self.try_eventually(|| {
            match request.try_send() {
                Ok(response) if !self.is_refusal(&response) => return Some(response),
                Ok(refusal) => last = refusal.text(),
                Err(error) => last = error.to_string(),
            }
            None
        });
        let Some(response) = answer else { panic!("gave up waiting for an answer: {last}") };
        response
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.call(&self.vigil.request("GET", path)).expect(200)
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Response {
        self.call(&self.vigil.request("POST", path).json(&body))
    }
}
