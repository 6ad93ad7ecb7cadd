//! The connection to the keeper: what is told and heard, and bringing a dead keeper back.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use tokio::sync::oneshot;

use super::Engine;
use super::entry::{Custody, Role};
use super::sensors::Timer;
use crate::api::{Code, Descriptor, Result, Text};
use crate::crash::crash_point;
use crate::home::Home;
use crate::lifecycle::{Mono, Observation, RunId};
use crate::linux::pidfd::Pidfd;
use crate::linux::process::Identity;
use crate::linux::{clock, reexec};
use crate::protocol::channel::{Channel, Frame};
use crate::protocol::keeper::{Descriptors, Held, Notice, PROTOCOL, Phase, Reply, Request, Welcome};

/// A keeper that lasted this long is replaced at once.
const STEADY: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// What a keeper holds, as it said on being greeted.
pub type Holdings = HashMap<RunId, (Held, Descriptors)>;

pub struct Link {
    channel: Option<Channel>,
    /// The last keeper that was greeted.
    welcome: Welcome,
    since: Mono,
    /// How many keepers in a row died young or did not start.
    failures: u32,
    watching_for_room: bool,
    /// A write failed. The connection is replaced at the next [`Engine::mind_link`].
    broken: bool,
    last_call: u64,
    calls: HashMap<u64, (Option<RunId>, Option<oneshot::Sender<Reply>>)>,
}

fn greet(home: &Home) -> Result<(Channel, Welcome, Holdings)> {
    let socket = crate::start::keeper(home)?;
    let talk = || -> io::Result<_> {
        let mut channel = Channel::new(socket)?;
        let ours = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, Text(value))));
        let env = ours.filter(|(name, _)| name.starts_with("VIGIL_")).collect();
        channel.send(&Request::Hello { protocol: PROTOCOL, env }, &[], &[reexec::own_binary()?.as_fd()])?;
        let mut holdings = Holdings::new();
        loop {
            let Frame { message, fds, .. } = channel.receive_blocking()?;
            match message {
                Notice::Holding { run, held, descriptors } => {
                    holdings.insert(run, (held, descriptors.into_iter().zip(fds).collect()));
                }
                Notice::Welcome(welcome) => return Ok((channel, welcome, holdings)),
                _ => {}
            }
        }
    };
    talk().map_err(|error| Code::DaemonUnreachable.error(format!("the keeper did not answer: {error}")))
}

impl Link {
    /// Greets the home's keeper, which is started if need be. One that dies meanwhile is replaced.
    pub fn open(home: &Home) -> Result<(Self, Holdings)> {
        let mut greeted = greet(home);
        for _ in 0..3 {
            if greeted.as_ref().is_err_and(|error| error.code == Code::DaemonUnreachable) {
                greeted = greet(home);
            }
        }
        let (channel, welcome, holdings) = greeted?;
        let link = Self {
            channel: Some(channel),
            welcome,
            since: clock::mono(),
            failures: 0,
            watching_for_room: false,
            broken: false,
            last_call: 0,
            calls: HashMap::new(),
        };
        Ok((link, holdings))
    }

    pub fn welcome(&self) -> &Welcome {
        &self.welcome
    }

    pub fn socket(&self) -> Option<BorrowedFd<'_>> {
        self.channel.as_ref().map(AsFd::as_fd)
    }

    /// What a dead keeper misses is made up for when the next one is greeted.
    pub fn send(&mut self, request: &Request, bytes: &[u8], fds: &[BorrowedFd<'_>]) {
        self.broken |= self.channel.as_mut().is_some_and(|channel| channel.send(request, bytes, fds).is_err());
    }
}

impl Engine {
    /// The keeper, while there is one.
    pub fn keeper(&self) -> Option<&Welcome> {
        self.link.socket().map(|_| &self.link.welcome)
    }

    /// Sends a request that has no answer.
    pub fn tell(&mut self, request: &Request, fds: &[BorrowedFd<'_>]) {
        self.link.send(request, &[], fds);
        self.settle_quietly();
    }

    /// Sends the request that `make` builds around a call number. The receiver fails if the keeper dies first.
    /// A `Progress` in the answer is put into the record of `run` before the receiver gets it.
    pub fn call(
        &mut self,
        run: RunId,
        make: impl FnOnce(u64) -> Request,
        bytes: &[u8],
        fds: &[BorrowedFd<'_>],
    ) -> Result<oneshot::Receiver<Reply>> {
        self.ensure_keeper()?;
        let (sender, receiver) = oneshot::channel();
        self.send_call(run, Some(sender), make, bytes, fds);
        self.settle_quietly();
        Ok(receiver)
    }

    /// The answer comes back as an observation.
    pub(super) fn ask_for_output(&mut self, run: RunId) {
        self.send_call(run, None, |call| Request::Sync { call, run }, &[], &[]);
    }

    fn send_call(
        &mut self,
        run: RunId,
        sender: Option<oneshot::Sender<Reply>>,
        make: impl FnOnce(u64) -> Request,
        bytes: &[u8],
        fds: &[BorrowedFd<'_>],
    ) {
        self.link.last_call += 1;
        let request = make(self.link.last_call);
        // A claim counts input that is only queued, from which no new keeper may be seeded.
        let about = (!matches!(request, Request::Claim { .. })).then_some(run);
        self.link.calls.insert(self.link.last_call, (about, sender));
        self.link.send(&request, bytes, fds);
    }

    /// Sends a last request, and sleeps until the keeper has it.
    pub(super) fn tell_last(&mut self, request: &Request) {
        self.link.send(request, &[], &[]);
        if let Some(mut channel) = self.link.channel.take() {
            let _ = channel.flush_blocking();
            self.sensors.forget_keeper(&channel);
        }
    }

    pub(super) fn hear_keeper(&mut self) {
        while let Some(channel) = &mut self.link.channel {
            match channel.receive() {
                Ok(Some(frame)) => self.heed(frame),
                Ok(None) => return self.link.broken |= channel.flush().is_err(),
                Err(error) => return self.lose_keeper(&error),
            }
        }
    }

    /// Watches for room while something is queued, and gives up a connection that cannot be written.
    pub(super) fn mind_link(&mut self) {
        let Some(channel) = &self.link.channel else {
            return;
        };
        if std::mem::take(&mut self.link.broken) {
            // That reads as the end of the connection, after all that the keeper had sent.
            let _ = rustix::net::shutdown(channel, rustix::net::Shutdown::Both);
        } else if channel.has_unsent() != self.link.watching_for_room {
            self.link.watching_for_room = channel.has_unsent();
            let _ = self.sensors.watch_keeper_for_room(channel, channel.has_unsent());
        }
    }

    fn heed(&mut self, Frame { message, mut fds, .. }: Frame<Notice>) {
        match message {
            Notice::Started { run, pid } => {
                crash_point!("daemon.launch.started");
                self.executed(run, pid, fds.pop());
            }
            Notice::Failed { run, failure } => self.follow_phase(run, Phase::Failed { failure }),
            Notice::Exited { run, exit, at } => self.follow_phase(run, Phase::Exited { exit, at }),
            Notice::Closed { run, progress } => self.closed(run, progress),
            Notice::Reply { call, reply } => self.answered(call, reply),
            Notice::DaemonStarted { .. } | Notice::Holding { .. } | Notice::Welcome(_) | Notice::Unknown(_) => {}
        }
    }

    fn answered(&mut self, call: u64, reply: Reply) {
        let Some((run, sender)) = self.link.calls.remove(&call) else {
            return;
        };
        match (&reply, run.and_then(|run| self.runs.get_mut(&run))) {
            (Reply::Progress(progress), Some(entry)) => entry.record.streams.progress = *progress,
            (Reply::Upgraded(welcome), _) => self.link.welcome = welcome.clone(),
            _ => {}
        }
        if let Some(sender) = sender {
            let _ = sender.send(reply);
        } else if let Some(run) = run {
            let last = self.entry(run).and_then(|entry| entry.record.streams.progress.last_output);
            self.check_main(run);
            self.observe(run, Observation::Output(last));
        }
    }

    /// The command was executed. The process is not reaped yet, so its pid is still its own.
    pub(super) fn executed(&mut self, id: RunId, pid: u32, pidfd: Option<OwnedFd>) {
        let Some(entry) = self.entry_mut(id) else {
            return;
        };
        entry.record.main.get_or_insert_with(|| Identity::alive_at(pid, clock::since_boot()));
        if let Some(pidfd) = pidfd {
            self.watch_process(id, Role::Main, Pidfd::from(pidfd));
        }
        self.observe(id, Observation::Executed);
    }

    pub(super) fn follow_phase(&mut self, id: RunId, phase: Phase) {
        if let (Phase::Failed { .. } | Phase::Exited { .. }, Some(entry)) = (&phase, self.entry_mut(id))
            && entry.custody == Custody::Watching
        {
            entry.custody = Custody::Reported;
        }
        match phase {
            Phase::Launching | Phase::Started => {}
            Phase::Failed { failure } => self.observe(id, Observation::LaunchFailed(failure)),
            Phase::Exited { exit, at } => self.main_ended(id, exit, at),
        }
    }

    /// Hands a run's process and streams to a keeper that did not launch it.
    pub(super) fn hand_over(&mut self, id: RunId) {
        let Some(entry) = self.runs.get_mut(&id) else {
            return;
        };
        entry.custody = if entry.pidfd(Role::Main).is_some() { Custody::Watching } else { Custody::Reported };
        let main = entry.pidfd(Role::Main).map(|main| (Descriptor::Pidfd, main.as_fd()));
        let (descriptors, fds): (_, Vec<_>) =
            entry.descriptors.iter().map(|(role, fd)| (*role, fd.as_fd())).chain(main).unzip();
        let (pid, streams) = (entry.record.main.map(|main| main.pid), entry.record.streams.clone());
        self.link.send(&Request::Hold { run: id, pid, streams, descriptors }, &[], &fds);
    }

    fn lose_keeper(&mut self, error: &io::Error) {
        tracing::warn!(%error, pid = self.link.welcome.pid, "the keeper is gone");
        self.link.channel.take().inspect(|channel| self.sensors.forget_keeper(channel));
        self.link.calls.clear();
        if clock::mono().since(self.link.since) >= STEADY {
            self.link.failures = 0;
        }
        self.revive_keeper_soon();
    }

    fn revive_keeper_soon(&mut self) {
        let pause = Duration::from_millis(2u64.saturating_pow(self.link.failures) - 1).min(LONGEST_PAUSE);
        self.link.failures += 1;
        self.set_timer(Timer::Keeper, pause);
    }

    pub(super) fn revive_keeper(&mut self) {
        if let Err(error) = self.ensure_keeper() {
            tracing::error!(%error, "cannot start a keeper");
            self.revive_keeper_soon();
        }
    }

    pub(super) fn ensure_keeper(&mut self) -> Result<()> {
        if self.link.channel.is_some() {
            return Ok(());
        }
        let (link, holdings) = Link::open(&self.home)?;
        self.link = Link { failures: self.link.failures, ..link };
        self.sensors.set(Timer::Keeper, None);
        self.metrics.keeper_revivals += 1;
        crash_point!("daemon.revival.greeted");
        self.join_keeper(holdings)?;
        self.link.send(&Request::Ready, &[], &[]);
        Ok(())
    }
}
