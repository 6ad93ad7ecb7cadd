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
use super::helper::{Ending, Helper, Task};
use super::peers::{PeerId, Peers};
use super::poller::{Poller, Token, Watched};
use super::saved::{Keep, SavedRevival};
use crate::api::Text;
use crate::crash::crash_point;
use crate::home::DAEMON_TAKEN;
use crate::lifecycle::{Exit, Mono};
use crate::linux::cgroup::group;
use crate::linux::pidfd::Pidfd;
use crate::linux::{clock, process, reexec};
use crate::protocol::keeper::Notice;

/// The second delay. The first is none, and each later one is twice the last.
const BACKOFF: Duration = Duration::from_millis(10);
/// The longest delay after a death, and after a start that failed, which a person may have to cure.
const AFTER_DEATH: Duration = Duration::from_millis(500);
const AFTER_FAILURE: Duration = Duration::from_secs(30);
/// A daemon that answered requests for this long did not die of its start.
const HEALTHY: Duration = Duration::from_secs(1);
/// How many starts a command waits through, when they fail for a reason that may pass.
const ATTEMPTS: u32 = 10;
/// How long a new keeper waits to hear from whoever started it.
const FIRST_CONTACT: Duration = Duration::from_secs(1);
/// What the keeper's environment says about the keeper alone.
const NOT_PASSED_ON: [&str; 5] = ["VIGIL_", "LISTEN_", "WATCHDOG_", "NOTIFY_SOCKET", "JOURNAL_STREAM"];

/// What is known of the daemon. An upgrade passes this on as it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Standing {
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
    standing: Standing,
    /// The process that said `Hello`. Its connection closes before its lock does, and also when it
    /// upgrades, so only its pidfd tells that another is needed.
    daemon: Option<(u32, Watched<Pidfd>)>,
    /// The last daemon that was started here, which is the same process unless it lost a race.
    child: Option<Helper>,
    /// Set when a start failed for good, and no daemon has ever answered requests.
    pub gave_up: bool,
}

impl Revival {
    pub fn new(poller: &Poller, options: &Options) -> io::Result<Self> {
        let env = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, Text(value))));
        let env = env.filter(|(name, _)| name.starts_with("VIGIL_")).collect();
        let mut standing = Standing { env, ..Standing::default() };
        // Agents were left by a keeper that died, and the daemon that started this one may die too before it speaks.
        let inherited = group::Events::read(&options.cgroup_root.join(group::AGENTS)).is_ok_and(|seen| seen.populated);
        if inherited && may_revive() {
            (standing.wanted, standing.not_before) = (true, poller.wake_in(FIRST_CONTACT, Token::Daemon));
        }
        Ok(Self::with(poller, options, reexec::own_binary()?, standing))
    }

    fn with(poller: &Poller, options: &Options, binary: OwnedFd, standing: Standing) -> Self {
        let (poller, options) = (poller.clone(), options.clone());
        Self { poller, options, binary, standing, daemon: None, child: None, gave_up: false }
    }

    pub fn child_pid(&self) -> Option<u32> {
        self.child.as_ref().map(|child| child.pid)
    }

    /// A command found no daemon.
    pub fn request(&mut self, from: PeerId, env: BTreeMap<String, Text>, binary: Option<OwnedFd>, peers: &mut Peers) {
        let dying = self.daemon.as_ref().is_some_and(|(pid, _)| process::is_dying(*pid));
        if self.standing.ready_at.is_some() && peers.has_daemon() && !dying {
            return peers.send(from, &Notice::DaemonStarted { error: None }, &[]);
        }
        if self.standing.waiting.is_empty() {
            self.standing.attempts = 0;
            self.remember(env, binary);
        }
        self.standing.waiting.push(from);
        self.note_deaths(peers);
        self.cancel_backoff();
        self.review(peers);
    }

    pub fn hello(&mut self, pid: Option<u32>, env: BTreeMap<String, Text>, binary: Option<OwnedFd>) {
        self.remember(env, binary);
        self.cancel_backoff();
        let pidfd = pid.and_then(|pid| Pidfd::open(pid).ok()?);
        self.daemon = pid.zip(pidfd.map(|pidfd| self.poller.watch(pidfd, Token::Daemon)));
        self.standing.ready_at = None;
        self.standing.wanted = may_revive();
    }

    pub fn ready(&mut self, peers: &mut Peers) {
        (self.standing.ready_at, self.standing.ever_ready) = (Some(clock::mono()), true);
        self.answer(None, peers);
    }

    pub fn goodbye(&mut self) {
        (self.standing.wanted, self.standing.ready_at, self.standing.deaths) = (false, None, 0);
    }

    fn remember(&mut self, env: BTreeMap<String, Text>, binary: Option<OwnedFd>) {
        self.standing.env = env;
        if let Some(binary) = binary {
            self.binary = binary;
        }
    }

    fn cancel_backoff(&mut self) {
        self.poller.cancel(std::mem::take(&mut self.standing.not_before), Token::Daemon);
    }

    fn answer(&mut self, error: Option<&str>, peers: &mut Peers) {
        for peer in std::mem::take(&mut self.standing.waiting) {
            peers.send(peer, &Notice::DaemonStarted { error: error.map(String::from) }, &[]);
        }
    }

    /// Starts a daemon if one is needed, none is there and the backoff is over.
    pub fn review(&mut self, peers: &mut Peers) {
        self.note_deaths(peers);
        let needed = self.standing.wanted || !self.standing.waiting.is_empty();
        let present = self.daemon.is_some() || self.child.is_some() || peers.has_daemon();
        if !needed || present || self.standing.not_before > clock::mono() {
            return;
        }
        crash_point!("keeper.revive.due");
        self.standing.ready_at = None;
        match self.start() {
            Ok(child) => self.child = Some(child),
            Err(error) => {
                self.back_off(AFTER_FAILURE);
                self.fail(&format!("cannot start the daemon: {error}"), peers);
            }
        }
        crash_point!("keeper.revive.cloned");
    }

    fn note_deaths(&mut self, peers: &mut Peers) {
        let ending = self.child.as_ref().and_then(Helper::ending);
        let died = self.daemon.take_if(|(_, pidfd)| pidfd.has_ended().unwrap_or(false)).is_some();
        if ending.is_some() {
            self.child = None;
        }
        if self.daemon.is_some() || !(died || ending.is_some()) {
            return;
        }
        let was_ready = self.standing.ready_at.is_some();
        let refused = matches!(ending, Some(Ending { exit: Some(Exit::Code(1..)), .. })) && !was_ready;
        self.back_off(if refused { AFTER_FAILURE } else { AFTER_DEATH });
        match ending {
            Some(Ending { exit: Some(Exit::Code(0)), .. }) if died => {}
            Some(Ending { words, .. }) if was_ready => tracing::warn!("the daemon is gone: {words}"),
            Some(ending) => self.start_failed(&ending, peers),
            None => {}
        }
    }

    fn back_off(&mut self, longest: Duration) {
        if self.standing.ready_at.take().is_some_and(|since| clock::mono().since(since) >= HEALTHY) {
            self.standing.deaths = 0;
        }
        let doubled = |times| BACKOFF.saturating_mul(2_u32.saturating_pow(times)).min(longest);
        // A command that waits is not held up by the deaths that came before it.
        let count = if self.standing.waiting.is_empty() { self.standing.deaths } else { self.standing.attempts };
        self.standing.deaths = self.standing.deaths.saturating_add(1);
        self.cancel_backoff();
        let delay = count.checked_sub(1).map_or(Duration::ZERO, doubled);
        self.standing.not_before = self.poller.wake_in(delay, Token::Daemon);
    }

    /// A daemon that was killed on its way, or that found another one on its way, is tried again.
    fn start_failed(&mut self, ending: &Ending, peers: &mut Peers) {
        let killed = matches!(ending.exit, Some(Exit::Signal(_)));
        self.standing.attempts = self.standing.attempts.saturating_add(1);
        if self.standing.attempts >= ATTEMPTS || !(killed || ending.words.starts_with(DAEMON_TAKEN)) {
            self.fail(&ending.words, peers);
        }
    }

    fn fail(&mut self, why: &str, peers: &mut Peers) {
        tracing::error!("the daemon did not start: {why}");
        self.gave_up = !self.standing.ever_ready && !self.standing.waiting.is_empty();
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
        Helper::start(&self.poller, Token::Daemon, &task)
    }

    fn environment(&self) -> Vec<OsString> {
        let passed_on = |name: &OsStr| !NOT_PASSED_ON.iter().any(|start| name.as_bytes().starts_with(start.as_bytes()));
        let mut env: BTreeMap<_, _> = std::env::vars_os().filter(|(name, _)| passed_on(name)).collect();
        env.extend(self.standing.env.iter().map(|(name, value)| (name.into(), value.0.clone())));
        env.insert("VIGIL_HOME".into(), self.options.home.dir().into());
        reexec::environment(env)
    }

    pub fn save<'a>(&'a self, keep: &mut Keep<'a>) -> SavedRevival {
        SavedRevival {
            standing: self.standing.clone(),
            daemon: self.daemon.as_ref().map(|(pid, pidfd)| (*pid, keep.add(pidfd.as_fd()))),
            child: self.child.as_ref().map(|child| child.save(keep)),
        }
    }

    /// A daemon that dies before its own part of the upgrade comes back from the new binary.
    pub fn restore(poller: &Poller, options: &Options, saved: SavedRevival) -> io::Result<Self> {
        let mut revival = Self::with(poller, options, reexec::own_binary()?, saved.standing);
        if let Some((pid, pidfd)) = saved.daemon {
            revival.daemon = Some((pid, poller.watch(reexec::inherit(pidfd)?.into(), Token::Daemon)));
        }
        revival.child = saved.child.map(|child| Helper::restore(poller, Token::Daemon, &child)).transpose()?;
        poller.wake_in(revival.standing.not_before.since(clock::mono()), Token::Daemon);
        Ok(revival)
    }
}

fn may_revive() -> bool {
    std::env::var_os("VIGIL_NO_AUTOSTART").is_none_or(|value| value != "1")
}
