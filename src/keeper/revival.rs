//! Starting the daemon on request, and bringing it back when it dies unasked.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Options;
use super::helper::{Helper, HelperExit, Task};
use super::peers::{PeerId, Peers};
use super::poller::{Interest, Poller, Wake, Watched};
use super::saved::{Keep, SavedRevival};
use crate::api::Text;
use crate::backoff::{doubled, insist, may_pass};
use crate::crash::crash_point;
use crate::home::DAEMON_TAKEN;
use crate::lifecycle::{Exit, Mono};
use crate::linux::cgroup::group;
use crate::linux::pidfd::Pidfd;
use crate::linux::{clock, process, reexec};
use crate::protocol::keeper::Notice;
use crate::start;

/// The second delay. The first is none, and each later one is twice the last.
const BACKOFF: Duration = Duration::from_millis(10);
/// The longest delay after a death, and after a start that failed, which a person may have to cure.
/// No deadline fires without a daemon, so even that one is short.
const AFTER_DEATH: Duration = Duration::from_millis(500);
const AFTER_FAILURE: Duration = Duration::from_secs(2);
/// A daemon that answered requests for this long is revived at once.
const HEALTHY: Duration = Duration::from_secs(1);
/// How many starts a command waits through, when they fail for a reason that may pass.
const ATTEMPTS: u32 = 10;
/// How long a new keeper waits to hear from whoever started it.
const FIRST_CONTACT: Duration = Duration::from_secs(1);
/// The beginnings of the variables that are about the keeper itself, and that a daemon must not inherit.
const NOT_PASSED_ON: [&str; 5] = ["VIGIL_", "LISTEN_", "WATCHDOG_", "NOTIFY_SOCKET", "JOURNAL_STREAM"];

/// What is known of the daemon. An upgrade passes this on as it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DaemonState {
    /// The `VIGIL_*` variables to start it with.
    env: BTreeMap<String, Text>,
    /// Whether it is to be revived.
    wanted: bool,
    /// Since when it answers requests.
    ready_at: Option<Mono>,
    ever_ready: bool,
    /// Commands that wait for `DaemonStarted`.
    waiting: Vec<PeerId>,
    /// The starts that they have waited through.
    attempts: u32,
    /// Deaths since the last healthy stretch.
    deaths: u32,
    /// No start is made before this.
    not_before: Mono,
}

#[derive(Debug)]
pub struct Revival {
    poller: Poller,
    options: Options,
    binary: OwnedFd,
    state: DaemonState,
    /// The process that said `Hello`. A closed connection does not mean that a new daemon can start: a dying
    /// one still holds its lock, and an upgrading one comes back. Only its pidfd tells.
    daemon: Option<(u32, Watched<Pidfd>)>,
    /// The connection whose process is the daemon, for as long as its pidfd could not be opened.
    unwatched: Option<PeerId>,
    /// The last daemon that was started here, which is `daemon` too unless another took the lock first.
    child: Option<Helper>,
    /// Set when a start failed for good, and no daemon has ever answered requests.
    pub gave_up: bool,
}

impl Revival {
    pub fn new(poller: &Poller, options: &Options) -> io::Result<Self> {
        let env = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, Text(value))));
        let env = env.filter(|(name, _)| name.starts_with("VIGIL_")).collect();
        let mut state = DaemonState { env, ..DaemonState::default() };
        // If an earlier keeper left agents, they need a daemon even if the one that started this keeper dies
        // before it says `Hello`.
        let agents = options.cgroup_root.join(group::AGENTS);
        let inherited = insist(|| group::Events::read(&agents)).is_ok_and(|seen| seen.populated);
        if inherited && may_revive() {
            (state.wanted, state.not_before) = (true, poller.wake_in(FIRST_CONTACT, Wake::Daemon));
        }
        Ok(Self::with(poller, options, insist(reexec::own_binary)?, state))
    }

    fn with(poller: &Poller, options: &Options, binary: OwnedFd, state: DaemonState) -> Self {
        let (poller, options) = (poller.clone(), options.clone());
        Self { poller, options, binary, state, daemon: None, unwatched: None, child: None, gave_up: false }
    }

    pub fn child_pid(&self) -> Option<u32> {
        self.child.as_ref().map(|child| child.pid)
    }

    /// A command found no daemon.
    pub fn request(&mut self, from: PeerId, env: BTreeMap<String, Text>, binary: Option<OwnedFd>, peers: &mut Peers) {
        let dying = self.daemon.as_ref().is_some_and(|(pid, _)| process::is_dying(*pid));
        if self.state.ready_at.is_some() && peers.has_daemon() && !dying {
            return peers.send(from, &Notice::DaemonStarted { error: None }, Vec::new());
        }
        if self.state.waiting.is_empty() {
            self.state.attempts = 0;
            self.remember(env, binary);
        }
        self.state.waiting.retain(|peer| peers.is_open(*peer));
        self.state.waiting.push(from);
        self.note_deaths(peers);
        self.cancel_backoff();
        self.review(peers);
    }

    pub fn hello(&mut self, peer: PeerId, peers: &Peers, env: BTreeMap<String, Text>, binary: Option<OwnedFd>) {
        self.remember(env, binary);
        self.cancel_backoff();
        (self.daemon, self.unwatched) = (None, Some(peer));
        self.watch_daemon(peers);
        self.state.ready_at = None;
        self.state.wanted = may_revive();
    }

    fn watch_daemon(&mut self, peers: &Peers) {
        if let Some((_, pidfd)) = &mut self.daemon {
            pidfd.want(Interest::IN);
        }
        let Some(pid) = self.unwatched.and_then(|peer| peers.pid(peer)) else {
            return self.unwatched = None;
        };
        match Pidfd::open(pid) {
            Err(error) if may_pass(&error) => self.poller.retry(Wake::Daemon, error),
            opened => {
                self.daemon = opened.ok().flatten().map(|pidfd| (pid, self.poller.watch(pidfd, Wake::Daemon)));
                self.unwatched = None;
            }
        }
    }

    pub fn ready(&mut self, peers: &mut Peers) {
        (self.state.ready_at, self.state.ever_ready) = (Some(clock::mono()), true);
        self.answer(None, peers);
    }

    pub fn goodbye(&mut self) {
        (self.state.wanted, self.state.ready_at, self.state.deaths) = (false, None, 0);
    }

    fn remember(&mut self, env: BTreeMap<String, Text>, binary: Option<OwnedFd>) {
        self.state.env = env;
        if let Some(binary) = binary {
            self.binary = binary;
        }
    }

    fn cancel_backoff(&mut self) {
        self.poller.cancel(std::mem::take(&mut self.state.not_before), Wake::Daemon);
    }

    fn answer(&mut self, error: Option<&str>, peers: &mut Peers) {
        for peer in std::mem::take(&mut self.state.waiting) {
            peers.send(peer, &Notice::DaemonStarted { error: error.map(String::from) }, Vec::new());
        }
    }

    /// Starts a daemon if one is needed, none is there and the backoff is over.
    pub fn review(&mut self, peers: &mut Peers) {
        self.watch_daemon(peers);
        self.note_deaths(peers);
        let needed = self.state.wanted || !self.state.waiting.is_empty();
        let present = self.daemon.is_some() || self.child.is_some() || peers.has_daemon();
        if !needed || present || self.state.not_before > clock::mono() {
            return;
        }
        crash_point!("keeper.revive.due");
        self.state.ready_at = None;
        match self.start() {
            Ok(child) => self.child = Some(child),
            Err(error) => {
                let passing = may_pass(&error);
                self.back_off(if passing { AFTER_DEATH } else { AFTER_FAILURE });
                self.start_failed(&format!("cannot start the daemon: {error}"), passing, peers);
            }
        }
        crash_point!("keeper.revive.cloned");
    }

    fn note_deaths(&mut self, peers: &mut Peers) {
        let ended = self.child.as_mut().and_then(Helper::reap);
        let died = self.daemon.take_if(|(_, pidfd)| matches!(insist(|| pidfd.has_ended()), Ok(true))).is_some();
        if ended.is_some() {
            self.child = None;
        }
        if self.daemon.is_some() || !(died || ended.is_some()) {
            return;
        }
        let was_ready = self.state.ready_at.is_some();
        let refused = matches!(ended, Some(HelperExit { exit: Some(Exit::Code(1..)), .. })) && !was_ready;
        self.back_off(if refused { AFTER_FAILURE } else { AFTER_DEATH });
        match ended {
            Some(HelperExit { exit: Some(Exit::Code(0)), .. }) if died => {}
            Some(HelperExit { message, .. }) if was_ready => tracing::warn!("the daemon is gone: {message}"),
            Some(HelperExit { exit, message }) => {
                // It was killed on its way, or found another daemon on its way.
                let passing = matches!(exit, Some(Exit::Signal(_))) || message.starts_with(DAEMON_TAKEN);
                self.start_failed(&message, passing, peers);
            }
            None => {}
        }
    }

    fn back_off(&mut self, longest: Duration) {
        if self.state.ready_at.take().is_some_and(|since| clock::mono().since(since) >= HEALTHY) {
            self.state.deaths = 0;
        }
        // A command that waits is not held up by the deaths that came before it.
        let count = if self.state.waiting.is_empty() { self.state.deaths } else { self.state.attempts };
        self.state.deaths = self.state.deaths.saturating_add(1);
        self.cancel_backoff();
        let delay = count.checked_sub(1).map_or(Duration::ZERO, |earlier| doubled(BACKOFF, earlier, longest));
        self.state.not_before = self.poller.wake_in(delay, Wake::Daemon);
    }

    /// Tells the waiting commands why, unless the failure is a `passing` one and they have attempts left.
    fn start_failed(&mut self, why: &str, passing: bool, peers: &mut Peers) {
        self.state.attempts = self.state.attempts.saturating_add(1);
        if passing && self.state.attempts < ATTEMPTS {
            return;
        }
        tracing::error!("the daemon did not start: {why}");
        self.gave_up = !self.state.ever_ready && !self.state.waiting.is_empty();
        self.answer(Some(why), peers);
    }

    fn start(&self) -> io::Result<Helper> {
        // Made anew, because some kernels kill whatever is born in a cgroup that once got `cgroup.kill`.
        let cgroup = self.options.cgroup_root.join("daemon");
        let _ = fs::remove_dir(&cgroup);
        fs::create_dir_all(&cgroup)?;
        let stdin = File::open("/dev/null")?;
        let task = Task {
            binary: self.binary.as_fd(),
            args: &["vigil", "daemon", "run"],
            env: &self.environment(),
            cgroup: Some(&cgroup),
            stdin: stdin.as_fd(),
        };
        Helper::start(&self.poller, Wake::Daemon, &task)
    }

    fn environment(&self) -> Vec<OsString> {
        let passed_on = |name: &OsStr| !NOT_PASSED_ON.iter().any(|start| name.as_bytes().starts_with(start.as_bytes()));
        let mut env: BTreeMap<_, _> = std::env::vars_os().filter(|(name, _)| passed_on(name)).collect();
        env.extend(self.state.env.iter().map(|(name, value)| (name.into(), value.0.clone())));
        env.extend(start::was_on_demand().then(|| (start::ON_DEMAND.into(), "1".into())));
        env.insert("VIGIL_HOME".into(), self.options.home.dir().into());
        reexec::environment(env)
    }

    pub fn save<'a>(&'a self, keep: &mut Keep<'a>) -> SavedRevival {
        SavedRevival {
            state: self.state.clone(),
            daemon: self.daemon.as_ref().map(|(pid, pidfd)| (*pid, keep.add(pidfd.as_fd()))),
            child: self.child.as_ref().map(|child| child.save(keep)),
        }
    }

    /// A daemon that dies before its own part of the upgrade comes back from the new binary.
    pub fn restore(poller: &Poller, options: &Options, peers: &Peers, saved: SavedRevival) -> io::Result<Self> {
        let mut revival = Self::with(poller, options, insist(reexec::own_binary)?, saved.state);
        if let Some((pid, pidfd)) = saved.daemon {
            revival.daemon = Some((pid, poller.watch(reexec::inherit(pidfd)?.into(), Wake::Daemon)));
        }
        revival.child = saved.child.map(|child| Helper::restore(poller, Wake::Daemon, &child)).transpose()?;
        revival.unwatched = peers.daemon.filter(|_| revival.daemon.is_none());
        poller.wake_in(revival.state.not_before.since(clock::mono()), Wake::Daemon);
        Ok(revival)
    }
}

fn may_revive() -> bool {
    std::env::var_os("VIGIL_NO_AUTOSTART").is_none_or(|value| value != "1")
}
