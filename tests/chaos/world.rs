//! A vigil whose processes may die at any moment, and a client that does not mind.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use crate::common::*;

/// One of vigil's two processes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Daemon,
    Keeper,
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
    /// It rises before and after each kill of the keeper, so it is odd during one.
    keeper_kills: AtomicU64,
    names: AtomicU64,
}

impl World {
    pub fn new() -> Self {
        let vigil = Vigil::new().with_config("[retention]\nmax_runs = 10000000\nmax_events = 100000000\n");
        fs::write(vigil.path("agent.sh"), include_str!("agent.sh")).unwrap();
        let [fired, given_up, lost_statuses, lost_tails, keeper_kills, names] = Default::default();
        Self {
            vigil,
            processes: Mutex::default(),
            fuse: None,
            daemon_stays: false,
            fired,
            given_up,
            lost_statuses,
            lost_tails,
            keeper_kills,
            names,
        }
    }

    pub fn new_name(&self) -> String {
        format!("a{}", self.names.fetch_add(1, SeqCst))
    }

    fn keeper_fuse(&self) -> Option<&PathBuf> {
        self.fuse.as_ref().filter(|fuse| fuse.to_string_lossy().contains("/crash/keeper."))
    }

    /// A mark for [`Self::keeper_died_since`].
    pub fn keeper_mark(&self) -> u64 {
        self.keeper_kills.load(SeqCst) + 2 * u64::from(self.keeper_fuse().is_some_and(|fuse| !fuse.exists()))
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
            self.keeper_kills.fetch_add(4 * u64::from(self.keeper_fuse().is_some()), SeqCst);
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
        let step = u64::from(roles.contains(&Role::Keeper));
        self.keeper_kills.fetch_add(step, SeqCst);
        let victims: Vec<_> = roles.iter().filter_map(|role| self.find(*role)).collect();
        victims.iter().skip(1).for_each(|victim| victim.signal(Signal::STOP));
        victims.iter().for_each(|victim| victim.signal(Signal::KILL));
        victims.iter().for_each(Process::wait);
        self.keeper_kills.fetch_add(step, SeqCst);
        victims.len() as u64
    }

    /// Waits for something that needs vigil. Only when both processes are dead does it take a command to bring them back.
    #[track_caller]
    pub fn eventually<T>(&self, what: &str, mut found: impl FnMut() -> Option<T>) -> T {
        eventually(what, || {
            let value = found();
            if value.is_none() && ![Role::Daemon, Role::Keeper].iter().any(|role| cgroup::populated(self.cgroup(*role)))
            {
                self.vigil.cli(&["daemon", "start"]);
            }
            value
        })
    }

    /// A command tries only so often when vigil dies under it again and again. It has no other reason to give up.
    #[track_caller]
    pub fn excuse(&self, error: &str) {
        let deaths = ["keeper keeps exiting", "died of SIGKILL", "launch was cut short", "lost the connection"];
        assert!(deaths.iter().any(|death| error.contains(death)), "a command gave up: {error}");
        self.given_up.fetch_add(1, SeqCst);
    }

    /// Repeats a request until a daemon has answered it.
    #[track_caller]
    pub fn call(&self, request: &Request) -> Response {
        self.eventually("an answer", || request.try_send().ok().filter(|response| response.status != 503))
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.call(&self.vigil.request("GET", path)).expect(200)
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Response {
        self.call(&self.vigil.request("POST", path).json(&body))
    }

    /// With every agent ended: each has a record, no record is live, and nothing of any is left in the kernel.
    pub fn audit(&self) {
        let runs = self.get("/v1/runs?all=true");
        let mut recorded = runs.each("name");
        recorded.sort_unstable();
        let mut launched: Vec<_> = (0..self.names.load(SeqCst)).map(|number| format!("a{number}")).collect();
        launched.sort_unstable();
        assert_eq!(recorded, launched, "the records are not those of the agents that were launched");
        assert_eq!(self.get("/v1/runs?live=true&all=true"), json!([]), "stale live records");
        assert_eq!(self.get("/v1/items?open=true"), json!([]), "items are open below ended runs");
        for name in launched {
            let journal = fs::read_to_string(self.vigil.path(&name).join("journal")).unwrap_or_default();
            assert!(journal.matches("started").count() <= 1, "{name} was launched twice: {journal}");
        }
        let agents = self.vigil.root.join("agents");
        assert_eq!(cgroup::pids(&agents), [0; 0], "unrecorded processes");
        self.eventually("the cgroups to be removed", || cgroup::children(&agents).is_empty().then_some(()));
        self.eventually("the keeper to let go of every run", || {
            let keeper = self.find(Role::Keeper)?;
            let held = fs::read_dir(format!("/proc/{}/fd", keeper.pid)).ok()?;
            let is_stream =
                |target: PathBuf| ["pipe:", "/fifos/"].iter().any(|part| target.to_string_lossy().contains(part));
            // One pipe is the error pipe of the daemon that it started.
            (held.flatten().filter(|fd| fs::read_link(fd.path()).is_ok_and(is_stream)).count() <= 1).then_some(())
        });
    }
}
