//! The keeper: every agent's parent, and the holder of their pipes and terminals.
//!
//! It is one thread on one epoll set, and decides nothing: the daemon tells it what to launch and
//! when to let go. Whether or not a daemon is there, it logs output and keeps exit statuses.

mod crowding;
mod helper;
mod input;
mod orphans;
mod output;
mod peers;
mod poller;
mod process;
mod requests;
mod revival;
mod room;
mod run;
mod saved;
mod terminal;
mod upgrade;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::path::PathBuf;
use std::time::Duration;

use self::orphans::Orphans;
use self::peers::Peers;
use self::poller::{Poller, Wake};
use self::revival::Revival;
use self::run::Run;
use self::terminal::{Schedule, Terminal};
use self::upgrade::Upgrade;
pub use self::upgrade::check_state;
use crate::backoff::insist;
use crate::home::Home;
use crate::lifecycle::{Mono, RunId};
use crate::linux::cgroup::group;
use crate::linux::unforked::{Pool, Unforked};
use crate::linux::{attributes, clock, reexec, suspension};
use crate::logs;
use crate::protocol::keeper::Notice;

/// Where whoever starts a keeper puts the listening `keeper.sock` and the held `keeper.lock`.
const LISTENER: RawFd = 0;
const LOCK: RawFd = 3;
/// How long an attached client has to read a closed run's last output.
const PARTING: Duration = Duration::from_secs(5);

/// An exit wakes the daemon too, which needs nothing from the keeper. This leaves the cores to it and to its clients.
const GIVE_WAY: Duration = Duration::from_millis(1);
/// In a storm of exits it gives way that long again for each this many wakes.
const WAKES_PER_PAUSE: usize = 32;

/// What a keeper is started with.
#[derive(Clone, Debug)]
pub struct Options {
    pub home: Home,
    pub cgroup_root: PathBuf,
    /// A stub in a systemd unit replaces this keeper when it dies.
    pub supervised: bool,
}

struct Keeper {
    options: Options,
    lock: OwnedFd,
    poller: Poller,
    peers: Peers,
    orphans: Orphans,
    revival: Revival,
    runs: BTreeMap<RunId, Unforked<Run>>,
    /// Runs are most of the keeper's memory, which each launch would otherwise copy.
    pool: Pool<Run>,
    log_room: logs::Room,
    /// Closed runs' terminals whose clients are still owed output, and until when.
    parting: BTreeMap<RunId, (Box<Terminal>, Mono)>,
    schedule: Schedule,
    upgrade: Option<Upgrade>,
    done: bool,
}

/// Serves until told to exit. `state` is the descriptor in which the previous binary left its state.
pub fn run(options: Options, state: Option<RawFd>) -> io::Result<()> {
    reexec::restore_name();
    crate::diagnostics::init(&options.home);
    room::raise_limits();
    attributes::reset_tuning();
    if state.is_none() && crate::start::was_on_demand() {
        let _ = attributes::lift_priorities();
    }
    let keeper = match state {
        Some(state) => Keeper::resume(options, state),
        None => Keeper::start(options),
    };
    keeper.and_then(Keeper::serve_until_done).inspect_err(|error| tracing::error!(%error, "the keeper cannot go on"))
}

impl Keeper {
    fn start(options: Options) -> io::Result<Self> {
        // Descriptor 0 is left open and harmless, as the standard library expects of it.
        let (stdin, lock) = (reexec::inherit(LISTENER)?, reexec::inherit(LOCK)?);
        let listener = insist(|| stdin.try_clone())?;
        insist(|| io::Result::Ok(rustix::stdio::dup2_stdin(File::open("/dev/null")?)?))?;
        std::mem::forget(stdin);
        let poller = Poller::new()?;
        Ok(Self {
            lock,
            peers: Peers::new(&poller, listener.into())?,
            orphans: Orphans::adopt(&poller)?,
            revival: Revival::new(&poller, &options)?,
            options,
            poller,
            runs: BTreeMap::new(),
            pool: Pool::new(),
            log_room: logs::Room::default(),
            parting: BTreeMap::new(),
            schedule: Schedule::default(),
            upgrade: None,
            done: false,
        })
    }

    fn serve_until_done(mut self) -> io::Result<()> {
        tracing::info!(version = crate::VERSION, runs = self.runs.len(), "the keeper is running");
        let mut ready = Vec::new();
        while !self.done || self.runs.values().any(|run| run.is_delayed()) {
            if self.poller.wait(&mut ready)? {
                self.peers.await_daemon(GIVE_WAY * (1 + ready.len() / WAKES_PER_PAUSE) as u32);
            }
            ready.drain(..).for_each(|wake| self.attend(wake));
            self.draw_screens();
            self.continue_upgrade();
            if std::mem::take(&mut self.revival.gave_up) {
                self.leave_if_idle();
            }
        }
        Ok(())
    }

    fn attend(&mut self, wake: Wake) {
        self.note_contention(wake);
        match wake {
            Wake::Listener => self.accept(),
            Wake::Peer(peer) => self.serve(peer),
            Wake::Signals => self.orphans.schedule(),
            Wake::Orphans => {
                let helpers = [self.revival.child_pid(), self.upgrade.as_ref().and_then(Upgrade::check_pid)];
                if self.orphans.sweep(self.runs.values().map(|run| run.process.guarded_pid()).chain(helpers).flatten())
                {
                    self.mend_files();
                }
                self.tell_of_suspensions();
            }
            Wake::Daemon if self.done => {}
            Wake::Daemon => {
                // It may have sent `Goodbye` before it exited, and is then not to be revived.
                self.peers.daemon.into_iter().for_each(|daemon| self.serve(daemon));
                self.revival.review(&mut self.peers);
            }
            // These are looked at after every round.
            Wake::Upgrade | Wake::Turn => {}
            Wake::Screen(id) => self.queue_screen(id),
            Wake::Trim => self.trim(),
            Wake::Process(id) => self.with_run(id, Run::observe),
            Wake::Output(id, stream) => self.with_run(id, |run, peers| run.serve_output(stream, peers)),
            Wake::Input(id) => self.with_run(id, Run::flush),
            Wake::Viewers(id) => {
                self.with_run(id, Run::serve_viewers);
                self.part(id);
            }
        }
    }

    fn tell_of_suspensions(&mut self) {
        let changed: BTreeSet<_> = std::iter::from_fn(suspension::next_changed_child).collect();
        for (id, run) in self.runs.iter().take_while(|_| !changed.is_empty()) {
            if run.process.pid.is_some_and(|pid| changed.contains(&pid)) {
                self.peers.tell_daemon(&Notice::Suspension { run: *id }, Vec::new());
            }
        }
    }

    /// After a failure, the next command that finds no socket asks again.
    fn mend_files(&mut self) {
        match crate::start::mend_claim(&self.options.home, &self.options.cgroup_root, &mut self.lock) {
            Ok(listener) => listener.into_iter().for_each(|listener| self.peers.listen_on(listener)),
            Err(error) => tracing::warn!(%error, "cannot put the keeper's files back"),
        }
    }

    /// Acts on a run if it is held, and closes it if that was all it waited for.
    fn with_run(&mut self, id: RunId, act: impl FnOnce(&mut Run, &mut Peers)) {
        let Some(run) = self.runs.get_mut(&id) else {
            return;
        };
        act(run, &mut self.peers);
        if run.finish(&mut self.peers)
            && let Some(terminal) = self.runs.remove(&id).and_then(|run| self.pool.unbox(run).close(&mut self.peers))
        {
            self.parting.insert(id, (terminal, self.poller.wake_in(PARTING, Wake::Viewers(id))));
            self.part(id);
        }
    }

    fn part(&mut self, id: RunId) {
        if let Some((terminal, deadline)) = self.parting.get_mut(&id)
            && (!terminal.part() || *deadline <= clock::mono())
        {
            self.poller.cancel(*deadline, Wake::Viewers(id));
            self.parting.remove(&id);
            self.trim_soon();
        }
    }

    /// A first start that failed leaves no process behind.
    fn leave_if_idle(&mut self) {
        if self.runs.is_empty() && !self.options.supervised {
            for name in [group::AGENTS, "daemon"] {
                let _ = fs::remove_dir(self.options.cgroup_root.join(name));
            }
            self.done = true;
        }
    }
}
