//! The connection to the keeper. Nothing here waits for it: it is a state with a deadline.

mod calls;
mod custody;

use std::collections::{HashMap, HashSet, VecDeque};
use std::io::{self, PipeReader};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::sync::{Notify, oneshot};

use self::calls::{Calls, PING};
pub use self::custody::{Custody, Holdings};
use super::budget::{Descriptors, Lease};
use super::watch::{Timer, Watch};
use crate::api::{Code, Descriptor, Error, Result, Text};
use crate::backoff::Backoff;
use crate::home::Home;
use crate::lifecycle::{Mono, RunId};
use crate::linux::{clock, reexec, socket};
use crate::protocol::channel::{Channel, Frame};
use crate::protocol::keeper::{Held, Notice, PROTOCOL, Phase, Progress, Reply, Request, Welcome};
use crate::rules::inheritance::Parent;
use crate::rules::owners::Role;

/// A keeper that owes an answer and is silent for this long is pinged. If it is then silent for `PATIENCE`, it is hung.
const SILENCE: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(4);
/// A keeper that lasted this long is replaced at once.
const STEADY: Duration = Duration::from_secs(1);
/// How many keepers in a row may fail to start or to greet before requests that need one are refused.
const ATTEMPTS: u32 = 8;

/// A descriptor that a queued message shares with its owner, so that the queue takes no duplicates.
pub type SharedFd = Arc<dyn AsFd + Send + Sync>;

enum State {
    /// There is no keeper. The next try is on the timer.
    Away,
    /// A thread is starting one, which can take as long as systemd does. The pipe closes when it is done.
    Starting(PipeReader, JoinHandle<Result<UnixStream>>),
    /// It is telling what it holds.
    Greeting(Channel),
    Ready(Channel, Welcome),
}

/// Something that the keeper has said, or failed to say.
pub enum Heard {
    /// It has told all that it holds. [`Link::resume`] is due once it has been given what it lacks.
    Welcome(HashMap<RunId, Holding>),
    Started {
        run: RunId,
        pid: u32,
        pidfd: Option<OwnedFd>,
    },
    Phase(RunId, Phase),
    Suspension(RunId),
    Closed(RunId, Progress),
    Progress(RunId, Progress),
    /// The answer to [`Link::ask_for_output`].
    Output(RunId, Option<Mono>),
    /// It is hung, or cannot be started.
    Trouble,
}

/// A run that the keeper held when it was greeted.
pub struct Holding {
    pub held: Held,
    /// Whether it has a pidfd of the main process, and a duplicate of that if the daemon had none.
    pub watches_main: bool,
    pub pidfd: Option<OwnedFd>,
}

struct Message {
    request: Request,
    bytes: Vec<u8>,
    fds: Vec<SharedFd>,
    /// For the descriptors that nothing but the message holds.
    _lease: Lease,
}

pub struct Link {
    pub holdings: Holdings,
    /// What the keeper passes on to runs, once that has been read.
    pub parent: Option<Arc<Parent>>,
    home: Home,
    budget: Descriptors,
    state: State,
    greeting: HashMap<RunId, Holding>,
    /// What waits for room in the socket, and what waits for a keeper.
    queue: VecDeque<Message>,
    postponed: Vec<Message>,
    watching_for_room: bool,
    calls: Calls,
    launching: HashSet<RunId>,
    /// When silence has gone on too long, and whether the keeper has been pinged.
    deadline: Option<(Mono, bool)>,
    trouble: Option<Error>,
    /// Wakes those who wait for a keeper, when one has greeted, and when trouble begins or ends.
    pub changed: Arc<Notify>,
    /// The tries since the last greeting, and when that was.
    attempts: u32,
    greeted_at: Mono,
    greetings: u32,
    backoff: Backoff,
    /// Whether the daemon answers requests, which each keeper is told.
    serving: bool,
}

impl Link {
    pub fn new(home: Home, budget: Descriptors) -> Self {
        Self {
            holdings: Holdings::default(),
            parent: None,
            home,
            budget,
            state: State::Away,
            greeting: HashMap::new(),
            queue: VecDeque::new(),
            postponed: Vec::new(),
            watching_for_room: false,
            calls: Calls::default(),
            launching: HashSet::new(),
            deadline: Some((Mono(0), false)),
            trouble: None,
            changed: Arc::default(),
            attempts: 0,
            greeted_at: Mono(0),
            greetings: 0,
            backoff: Backoff::between(Duration::from_millis(1), Duration::from_secs(2)),
            serving: false,
        }
    }

    /// The keeper, once it has greeted.
    pub fn welcome(&self) -> Option<&Welcome> {
        if let State::Ready(_, welcome) = &self.state { Some(welcome) } else { None }
    }

    pub fn is_away(&self) -> bool {
        matches!(self.state, State::Away)
    }

    /// Fails while the keeper is hung or cannot be started.
    pub fn check(&self) -> Result<()> {
        self.trouble.clone().map_or(Ok(()), Err)
    }

    /// Whether the keeper that has just greeted is not this daemon's first.
    pub fn is_replacement(&self) -> bool {
        self.greetings > 1
    }

    /// Whether the keeper can take a launch now. False means that one is on its way.
    pub fn is_usable(&mut self) -> Result<bool> {
        self.hurry();
        self.check().map(|()| self.welcome().is_some())
    }

    /// Tells the keeper to let go of a run whose end is committed. Says whether that was still to do.
    pub fn release(&mut self, run: RunId) -> bool {
        let due = matches!(self.holdings.custody(run), Some(Custody::Watching | Custody::Reported));
        if due {
            self.holdings.set(run, Custody::Released);
            self.send(Request::Release { run }, Vec::new(), Vec::new());
        }
        due
    }

    /// A request needs a keeper, so a missing one is started now and not after the backoff.
    fn hurry(&mut self) {
        if self.is_away() {
            (self.deadline, self.trouble) = (Some((Mono(0), false)), None);
        }
    }

    /// Queues a request. What a dead keeper misses is made up for when the next one is greeted.
    pub fn send(&mut self, request: Request, bytes: Vec<u8>, fds: Vec<SharedFd>) {
        let awaited = match &request {
            Request::Launch { run, .. } => self.launching.insert(*run),
            Request::Await { .. } | Request::Hold { .. } | Request::Release { .. } | Request::Taken { .. } => false,
            Request::Ready | Request::CloseOutput { .. } | Request::Attach { .. } => false,
            _ => true,
        };
        let _lease = self.budget.count(fds.iter().filter(|fd| Arc::strong_count(fd) == 1).count());
        let message = Message { request, bytes, fds, _lease };
        match self.state {
            State::Ready(..) => self.queue.push_back(message),
            _ => self.postponed.push(message),
        }
        if awaited {
            self.expect_word();
        }
    }

    /// Queues the request that `make` builds around a call number. The receiver closes if the keeper dies first.
    pub fn call(
        &mut self,
        run: RunId,
        make: impl FnOnce(u64) -> Request,
        bytes: Vec<u8>,
        fds: Vec<SharedFd>,
    ) -> Result<oneshot::Receiver<Result<Reply>>> {
        self.hurry();
        self.check()?;
        let (client, reply) = oneshot::channel();
        let request = self.calls.begin(run, make, Some(client));
        self.send(request, bytes, fds);
        Ok(reply)
    }

    pub fn ask_for_output(&mut self, run: RunId) {
        let request = self.calls.begin(run, |call| Request::Sync { call, run }, None);
        self.send(request, Vec::new(), Vec::new());
    }

    /// Sends what was postponed while there was no keeper.
    pub fn resume(&mut self) {
        if self.serving {
            self.send(Request::Ready, Vec::new(), Vec::new());
        }
        if !self.postponed.is_empty() {
            self.queue.extend(self.postponed.drain(..));
            self.expect_word();
        }
    }

    pub fn begin_serving(&mut self) {
        self.serving = true;
        if self.welcome().is_some() {
            self.resume();
        }
    }

    fn expect_word(&mut self) {
        if self.trouble.is_none() {
            self.deadline.get_or_insert_with(|| (clock::mono() + SILENCE, false));
        }
    }

    /// Sends what the socket takes, and sets the timer. Call it before the daemon sleeps.
    pub fn flush(&mut self, watch: &mut Watch) {
        if let State::Greeting(channel) | State::Ready(channel, _) = &mut self.state {
            let sent = write(channel, &mut self.queue).and_then(|()| match channel.has_unsent() {
                wanted if wanted == self.watching_for_room => Ok(()),
                wanted => watch.keeper_for_room(&*channel, wanted).map(|()| self.watching_for_room = wanted),
            });
            if sent.is_err() {
                // That reads as the end of the connection, after all that the keeper had sent.
                let _ = rustix::net::shutdown(&*channel, rustix::net::Shutdown::Both);
                self.queue.clear();
            }
        }
        watch.set(Timer::Keeper, self.deadline.map(|(at, _)| at));
    }

    /// Sends a last request, and sleeps until the keeper has it or proves to be hung.
    pub fn say_last(&mut self, request: Request) {
        let (State::Greeting(channel) | State::Ready(channel, _)) = &mut self.state else {
            return;
        };
        self.queue.push_back(Message { request, bytes: Vec::new(), fds: Vec::new(), _lease: self.budget.count(0) });
        let patience = Timespec::try_from(PATIENCE).ok();
        while write(channel, &mut self.queue).is_ok() && channel.has_unsent() {
            if poll(&mut [PollFd::new(&*channel, PollFlags::OUT)], patience.as_ref()) == Ok(0) {
                return;
            }
        }
    }

    /// Moves the connection on, and gives the next news. Call it until it gives none.
    pub fn next(&mut self, watch: &mut Watch) -> Option<Heard> {
        loop {
            let overdue = self.deadline.filter(|(at, _)| *at <= clock::mono());
            let step = match &mut self.state {
                State::Away => overdue.map(|_| self.connect(watch).map(|()| None)),
                State::Starting(done, _) if is_readable(&*done) => Some(self.finish_starting(watch).map(|()| None)),
                State::Starting(..) => overdue.map(|(_, pinged)| Ok(self.time_out(pinged))),
                State::Greeting(channel) | State::Ready(channel, _) => match channel.receive() {
                    Ok(Some(frame)) => Some(Ok(self.hear(frame, watch))),
                    Ok(None) => overdue.map(|(_, pinged)| Ok(self.time_out(pinged))),
                    Err(error) => Some(Err(unreachable(format!("the keeper is gone: {error}")))),
                },
            };
            if let Some(heard) = step?.unwrap_or_else(|error| self.lose(error, watch)) {
                if matches!(heard, Heard::Welcome(_) | Heard::Trouble) {
                    self.changed.notify_waiters();
                }
                return Some(heard);
            }
        }
    }

    fn connect(&mut self, watch: &Watch) -> Result<()> {
        self.deadline = Some((clock::mono() + SILENCE, false));
        if let Ok(socket) = socket::connect_at_once(&self.home.keeper_socket()) {
            return self.greet(socket, watch);
        }
        let home = self.home.clone();
        let started = io::pipe().and_then(|(done, doing)| {
            watch.keeper(&done)?;
            let start = move || (crate::start::keeper(&home), doing).0;
            Ok(State::Starting(done, thread::Builder::new().spawn(start)?))
        });
        self.state = started.map_err(|error| unreachable(format!("cannot start a keeper: {error}")))?;
        Ok(())
    }

    fn finish_starting(&mut self, watch: &Watch) -> Result<()> {
        let State::Starting(done, thread) = std::mem::replace(&mut self.state, State::Away) else {
            return Ok(());
        };
        watch.forget_keeper(done);
        self.deadline = Some((clock::mono() + SILENCE, false));
        self.greet(thread.join().map_err(|_| unreachable("the keeper's start panicked".into()))??, watch)
    }

    fn greet(&mut self, socket: UnixStream, watch: &Watch) -> Result<()> {
        let ours = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, Text(value))));
        let env = ours.filter(|(name, _)| name.starts_with("VIGIL_")).collect();
        let greeted = Channel::new(socket).and_then(|mut channel| {
            channel.send(&Request::Hello { protocol: PROTOCOL, env }, &[], &[reexec::own_binary()?.as_fd()])?;
            watch.keeper(&channel).map(|()| channel)
        });
        self.state =
            State::Greeting(greeted.map_err(|error| unreachable(format!("cannot greet the keeper: {error}")))?);
        Ok(())
    }

    /// The connection, or the try to make one, has failed.
    fn lose(&mut self, error: Error, watch: &Watch) -> Option<Heard> {
        tracing::warn!("{error}");
        let state = std::mem::replace(&mut self.state, State::Away);
        if let State::Greeting(channel) | State::Ready(channel, _) = &state {
            watch.forget_keeper(channel);
        }
        if matches!(state, State::Ready(..)) && clock::mono().since(self.greeted_at) >= STEADY {
            self.backoff.reset();
        }
        (self.greeting, self.queue, self.postponed, self.calls, self.launching) = Default::default();
        (self.watching_for_room, self.trouble, self.attempts) = (false, None, self.attempts + 1);
        self.deadline = Some((clock::mono() + self.backoff.failed(), false));
        let may_pass = matches!(error.code, Code::DaemonUnreachable | Code::KeeperUnreachable);
        (self.attempts > ATTEMPTS || !may_pass).then(|| {
            self.trouble = Some(if may_pass { unreachable(error.message) } else { error });
            Heard::Trouble
        })
    }

    /// The deadline has passed in silence. It takes two, so that a daemon which was itself stopped blames nobody.
    fn time_out(&mut self, pinged: bool) -> Option<Heard> {
        if !pinged {
            if self.welcome().is_some() {
                self.send(Request::Sync { call: PING, run: RunId(0) }, Vec::new(), Vec::new());
            }
            self.deadline = Some((clock::mono() + PATIENCE, true));
            return None;
        }
        let who = self.welcome().map(|keeper| format!(", process {},", keeper.pid)).unwrap_or_default();
        let error = unreachable(format!("the keeper{who} does not answer; `vigil doctor` says what to do"));
        tracing::error!("{error}");
        self.calls.fail_due(&error);
        // Their senders have been told that they failed.
        self.postponed.retain(|message| matches!(message.request, Request::Await { .. }));
        (self.deadline, self.trouble) = (None, Some(error));
        Some(Heard::Trouble)
    }

    fn hear(&mut self, Frame { message, mut fds, .. }: Frame<Notice>, watch: &Watch) -> Option<Heard> {
        let pong = matches!(message, Notice::Reply { call: PING, .. });
        let heard = match message {
            Notice::Holding { run, held, descriptors } => {
                let mut descriptors: crate::protocol::keeper::Descriptors = descriptors.into_iter().zip(fds).collect();
                let pidfd = descriptors.remove(&Descriptor::Pidfd);
                self.holdings.take_duplicates(run, descriptors);
                let (watches_main, pidfd) = (pidfd.is_some(), pidfd.filter(|_| watch.pidfd(run, Role::Main).is_none()));
                self.greeting.insert(run, Holding { held, watches_main, pidfd });
                None
            }
            Notice::Welcome(welcome) => {
                if let State::Greeting(channel) | State::Ready(channel, _) =
                    std::mem::replace(&mut self.state, State::Away)
                {
                    self.state = State::Ready(channel, welcome);
                }
                (self.attempts, self.greeted_at, self.greetings) = (0, clock::mono(), self.greetings + 1);
                let undecided =
                    self.greeting.iter().filter(|(_, holding)| matches!(holding.held.phase, Phase::Launching));
                self.launching.extend(undecided.map(|(run, _)| *run));
                Some(Heard::Welcome(std::mem::take(&mut self.greeting)))
            }
            Notice::Started { run, pid } => self.advance(run, Phase::Started, pid, fds.pop()),
            Notice::Failed { run, failure } => self.advance(run, Phase::Failed { failure }, 0, None),
            Notice::Exited { run, exit, at } => self.advance(run, Phase::Exited { exit, at }, 0, None),
            Notice::Suspension { run } => Some(Heard::Suspension(run)),
            Notice::Closed { run, progress } => Some(Heard::Closed(run, progress)),
            Notice::Reply { call, reply } => {
                if let (Reply::Upgraded(new), State::Ready(_, welcome)) = (&reply, &mut self.state) {
                    welcome.clone_from(new);
                    self.parent = None;
                }
                self.calls.answer(call, reply)
            }
            Notice::DaemonStarted { .. } | Notice::Unknown(_) => None,
        };
        if self.trouble.take().is_some() {
            tracing::info!("the keeper answers again");
            self.changed.notify_waiters();
        }
        // What is still open after a ping's answer waits for an agent, as input does that it is not reading.
        let was_owed = self.deadline.take().is_some() && !pong;
        let owes = || !self.launching.is_empty() || self.calls.any_due();
        if self.welcome().is_none() || was_owed && owes() {
            self.expect_word();
        }
        heard
    }

    /// A keeper may tell of a run's next phase in the middle of its greeting.
    fn advance(&mut self, run: RunId, phase: Phase, pid: u32, pidfd: Option<OwnedFd>) -> Option<Heard> {
        self.launching.remove(&run);
        match (self.greeting.get_mut(&run), phase) {
            (Some(holding), phase) => holding.held.phase = phase,
            (None, Phase::Started) => return Some(Heard::Started { run, pid, pidfd }),
            (None, phase) => return Some(Heard::Phase(run, phase)),
        }
        None
    }
}

fn unreachable(why: String) -> Error {
    Code::KeeperUnreachable.error(why)
}

fn is_readable(fd: impl AsFd) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

/// The channel duplicates the descriptors of a message that it cannot send at once, so it gets one at a time.
fn write(channel: &mut Channel, queue: &mut VecDeque<Message>) -> io::Result<()> {
    channel.flush()?;
    while !channel.has_unsent()
        && let Some(Message { request, bytes, fds, .. }) = queue.pop_front()
    {
        channel.send(&request, &bytes, &fds.iter().map(|fd| fd.as_fd()).collect::<Vec<_>>())?;
    }
    Ok(())
}
