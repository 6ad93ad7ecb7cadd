//! A foreground run as a shell's job: its signals, its suspension and its status.

use std::future::pending;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use nix::sys::signal::Signal as Named;
use rustix::termios::LocalModes;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::console::Console;
use super::host;
use super::keyboard::{Key, Keyboard};
use super::main_process::MainProcess;
use super::redraw::RedrawHold;
use super::signals::{Caught, Signals};
use super::status;
use crate::api::{Code, Exit, Kill, Launch, Leftovers, Result, Run, Signal, State, Until};
use crate::backoff::Backoff;
use crate::client::{Approach, Client};
use crate::linux::caller::{self, Reach};
use crate::linux::{suspension, terminal};

/// How long a full-screen program has, after Ctrl-Z, to put the terminal back as it found it.
const LEAVING_THE_SCREEN: Duration = Duration::from_millis(300);
/// How long a command that has stopped itself has for its last output to be shown, before the shell's prompt is.
const LAST_WORDS: Duration = Duration::from_millis(50);
/// After a fatal signal that came too late for the command, its last output and leftovers are awaited this long.
const LAST_OUTPUT_PATIENCE: Duration = Duration::from_secs(2);
/// Only the daemon knows whether a run timed out. A dead one has this long to return before the kernel's status is used.
const UNATTENDED: Duration = Duration::from_secs(1);
/// A host learns of the command's exit at most this late, however long its leftovers take to end.
const LEFTOVERS_PATIENCE: Duration = Duration::from_millis(500);

/// How the command ended.
#[derive(Clone, Copy)]
pub struct CommandExit {
    pub status: u8,
    signal: Option<Signal>,
}

impl CommandExit {
    pub fn of_run(run: &Run) -> Result<Self> {
        match run.state {
            State::Lost => Err(Code::Internal.error(format!("the run {} is lost: its exit status is unknown", run.id))),
            _ => Ok(Self { status: status::of_run(run), signal: run.signal }),
        }
    }

    /// The signal that the status stands for. A run that timed out has a status of its own.
    pub fn fatal_signal(&self) -> Option<Signal> {
        self.signal.filter(|signal| i32::from(self.status) == 128 + signal.0)
    }

    pub fn of(exit: Exit) -> Self {
        match exit {
            Exit::Code(status) => Self { status, signal: None },
            Exit::Signal(signal) => Self { status: 128 + signal.0 as u8, signal: Some(signal) },
        }
    }
}

/// What the wait for the command's end and the loop that takes signals tell each other about its stops.
#[derive(Default)]
struct Stops {
    seen: Notify,
    over: Notify,
}

pub struct Job<'a> {
    pub client: &'a Client,
    pub run: &'a Run,
    pub redraw: RedrawHold,
    leftovers: Leftovers,
    /// This is `vigil wrap`.
    wraps: bool,
    main: Option<Rc<MainProcess>>,
    keyboard: Option<Keyboard>,
    /// Set after a Ctrl-C that only the command got. Without vigil in between, its SIGINT would have had this reach.
    interrupted: Option<Reach>,
    suspend_at: Option<(Instant, Key)>,
    give_up_at: Option<(Instant, Caught)>,
    stops: Rc<Stops>,
    /// When to stop along with the command, and whether that has happened since the last SIGCONT.
    follow_at: Option<(Instant, ())>,
    followed: bool,
}

/// Sleeps until the deadline and gives its value. Without a deadline it never completes.
pub async fn due<T>(deadline: Option<(Instant, T)>) -> T {
    match deadline {
        Some((deadline, what)) => {
            sleep_until(deadline).await;
            what
        }
        None => pending().await,
    }
}

async fn next_key(keyboard: &mut Option<Keyboard>) -> io::Result<Key> {
    match keyboard {
        Some(keyboard) => keyboard.next().await,
        None => pending().await,
    }
}

impl Drop for Job<'_> {
    /// Restores the caller's terminal. Dropping the console would not, since a relay's thread may still share it.
    fn drop(&mut self) {
        self.use_terminal(false);
    }
}

impl<'a> Job<'a> {
    /// Takes the caller's terminal at once, before any output is relayed. Otherwise a password typed at the
    /// command's first prompt could be echoed.
    pub fn new(client: &'a Client, run: &'a Run, launch: &Launch, console: Option<Console>) -> io::Result<Self> {
        let (main, redraw) = (MainProcess::open(run).map(Rc::new), RedrawHold::default());
        let keyboard = console.map(|console| Keyboard::new(console, redraw.clone())).transpose()?;
        let job = Self {
            client,
            run,
            redraw,
            leftovers: launch.leftovers,
            wraps: launch.wrap,
            main,
            keyboard,
            interrupted: None,
            suspend_at: None,
            give_up_at: None,
            stops: Rc::default(),
            follow_at: None,
            followed: false,
        };
        job.use_terminal(true);
        Ok(job)
    }

    pub fn console(&self) -> Option<Console> {
        self.keyboard.as_ref().map(|keyboard| keyboard.console.clone())
    }

    fn use_terminal(&self, active: bool) {
        if let Some(console) = self.console() {
            console.lock().set_active(active);
        }
    }

    /// Waits for the run's end: from the daemon, or from the kernel while no daemon is there.
    pub fn exit(&self) -> impl Future<Output = Result<CommandExit>> + use<'a> {
        let (client, id, main, wraps) = (self.client, self.run.id, self.main.clone(), self.wraps);
        let until = if self.leftovers == Leftovers::Keep { Until::Main } else { Until::End };
        // A terminal that the keeper holds is shared, and outlasts this job.
        let stops = Some(self.stops.clone()).filter(|_| !self.run.tty);
        async move {
            let reference = id.to_string();
            let recorded = tokio::select! {
                recorded = recorded_end(client, &reference, until, stops.as_deref()) => recorded,
                recorded = main_end(client, &reference, main.as_deref()), if wraps => recorded,
                ended = unattended(client, main.as_deref()) => return Ok(ended),
            };
            match recorded.and_then(|run| CommandExit::of_run(&run)) {
                Ok(ended) => Ok(ended),
                Err(error) => from_kernel(main.as_deref()).await.ok_or(error),
            }
        }
    }

    /// Passes on signals and keys until `finished`, and gives how the command ended.
    pub async fn forward_until(
        &mut self,
        signals: &Signals,
        finished: impl Future<Output = Result<CommandExit>>,
    ) -> Result<CommandExit> {
        let mut finished = std::pin::pin!(finished);
        let ended = loop {
            tokio::select! {
                biased;
                caught = signals.next() => self.take_signal(caught).await,
                ended = &mut finished => break ended,
                key = next_key(&mut self.keyboard) => self.take_key(key).await,
                key = due(self.suspend_at) => self.suspend_if_it_tried(key).await,
                () = self.stops.seen.notified() => self.follow_at = Some((Instant::now() + LAST_WORDS, ())),
                () = due(self.follow_at) => self.follow_stop().await,
                caught = due(self.give_up_at) => break Ok(CommandExit { status: caught.status(), signal: self.wraps.then_some(caught.signal) }),
            }
        };
        self.use_terminal(false);
        let ended = ended?;
        // A shell abandons its loop or script only if its child dies of SIGINT, so this process dies as the command
        // did. A session's leader has no shell above it to tell.
        let has_shell = !caller::leads_session();
        if let Some(reach) = self.interrupted.filter(|_| has_shell && ended.signal == Some(Signal(libc::SIGINT))) {
            caller::submit_to(Named::SIGINT, reach);
        }
        Ok(ended)
    }

    pub async fn take_signal(&mut self, caught: Caught) {
        if let Some(stop) = caught.stop() {
            return self.suspend(stop, Reach::Process).await;
        }
        match (caught.signal.0, self.console()) {
            (libc::SIGWINCH, Some(console)) => {
                console.lock().review();
                return console.lock().resize();
            }
            (libc::SIGCONT, console) => {
                console.inspect(|console| console.lock().review());
                let is_fg = std::mem::take(&mut self.followed) && !caught.is_wake;
                if is_fg && !self.main.as_ref().is_some_and(|main| main.signal_group(caught.signal)) {
                    let _ = self.client.resume(&self.run.id.to_string()).await;
                }
                self.stops.over.notify_one();
                if is_fg || caught.is_wake {
                    return;
                }
            }
            (libc::SIGINT, _) if caught.from_terminal => self.interrupted = Some(Reach::Process),
            _ => {}
        }
        if self.wraps {
            host::note_signal(self.client, self.run.id, caught.signal).await;
        }
        // A signal for the group of `vigil wrap` looks like one for its pid, so each goes to the command's group.
        let reached = self.main.as_ref().is_some_and(|main| match caught.from_terminal {
            true => main.signal_group(caught.signal),
            false if self.wraps => !main.has_ended() && main.signal_group(caught.signal),
            false => !main.has_ended() && main.signal(caught.signal),
        });
        let gone = match &self.main {
            Some(main) if reached || main.has_ended() => !reached,
            _ => self.client.kill(&self.run.id.to_string(), &Kill { signal: Some(caught.signal) }).await.is_err(),
        };
        if gone && caught.ends() {
            self.give_up_at.get_or_insert((Instant::now() + LAST_OUTPUT_PATIENCE, caught));
        }
    }

    async fn take_key(&mut self, key: io::Result<Key>) {
        let controlling = self.console().is_some_and(|console| terminal::is_controlling(console.lock().outer()));
        match key {
            // The terminal hung up. Closing the command's terminal passes that on.
            Err(_) => self.keyboard = None,
            Ok(Key::Interrupt) => self.interrupted = controlling.then_some(Reach::Job),
            Ok(_) if !controlling || !self.would_stop() => self.redraw.release(),
            Ok(Key::Suspend) if self.edits_lines() => self.suspend(Named::SIGTSTP, Reach::Job).await,
            Ok(key) => drop(self.suspend_at.get_or_insert((Instant::now() + LEAVING_THE_SCREEN, key))),
        }
    }

    /// Whether the command's terminal is in the ordinary mode, and not a full-screen program's.
    fn edits_lines(&self) -> bool {
        let modes = self.console().and_then(|console| console.lock().modes());
        modes.is_some_and(|modes| modes.local_modes.contains(LocalModes::ICANON | LocalModes::ISIG))
    }

    /// Whether Ctrl-Z should have stopped the command. The kernel drops that SIGTSTP, because the main process has
    /// no parent in its session, so vigil stops it instead. A command that is a shell stops its own jobs.
    fn would_stop(&self) -> bool {
        let group = self.console().and_then(|console| console.lock().foreground_group());
        self.main.as_ref().is_some_and(|main| group == Some(main.pid) && !main.ignores(libc::SIGTSTP))
    }

    /// In raw mode Ctrl-Z is an ordinary key. The job is suspended only if the program then left its screen or raw mode.
    async fn suspend_if_it_tried(&mut self, key: Key) {
        self.suspend_at = None;
        if (key == Key::Suspend || self.edits_lines() || self.redraw.is_holding()) && self.would_stop() {
            self.suspend(Named::SIGTSTP, Reach::Job).await;
        }
        self.redraw.release();
    }

    /// The command has stopped, so this process does too, and its shell sees the job stop.
    async fn follow_stop(&mut self) {
        self.follow_at = None;
        if self.suspend_at.take().is_some() {
            return self.suspend(Named::SIGTSTP, Reach::Job).await;
        }
        // The relays stop with this process, so they first pass on what the command has written.
        let is_due = || self.main.as_ref().is_some_and(|main| main.is_stopped()) && suspension::other_threads_sleep();
        let mut stopped = false;
        if is_due() {
            self.use_terminal(false);
            stopped = suspension::stop_if(is_due);
            self.use_terminal(true);
        }
        self.followed |= stopped;
        if !stopped && self.main.is_some() {
            self.stops.over.notify_one();
        }
    }

    /// Pauses the run and stops this process, and undoes both after `fg` or `bg`.
    async fn suspend(&mut self, signal: Named, reach: Reach) {
        let id = self.run.id.to_string();
        let paused = self.client.waiting_for_room(false).pause(&id).await.is_ok();
        let signal_group = |signal| self.main.as_ref().map(|main| main.signal_group(Signal(signal)));
        if !paused {
            signal_group(libc::SIGSTOP);
        }
        self.use_terminal(false);
        caller::submit_to(signal, reach);
        self.use_terminal(true);
        self.redraw.release();
        if paused {
            let _ = self.client.resume(&id).await;
        }
        // A program that stopped itself needs SIGCONT to go on, and a full-screen one redraws when it gets it.
        signal_group(libc::SIGCONT);
    }
}

/// The run once it has come to `until`. A command that is never stopped takes one request.
async fn recorded_end(client: &Client, reference: &str, until: Until, stops: Option<&Stops>) -> Result<Run> {
    let Some(stops) = stops else {
        return client.wait(reference, until).await;
    };
    let is_suspended = |run: &Run| run.suspended == Some(true);
    match client.wait(reference, Until::Suspended).await {
        Ok(run) if is_suspended(&run) => {}
        // An older daemon does not know that wait.
        Err(error) if error.code == Code::Invalid => return client.wait(reference, until).await,
        ended => return ended,
    }
    let report_stops = async {
        loop {
            stops.seen.notify_one();
            stops.over.notified().await;
            if !client.wait(reference, Until::Suspended).await.is_ok_and(|run| is_suspended(&run)) {
                return pending().await;
            }
        }
    };
    tokio::select! {
        biased;
        ended = client.wait(reference, until) => ended,
        never = report_stops => never,
    }
}

/// The run once its main process has ended and the rest has had a moment to follow.
async fn main_end(client: &Client, reference: &str, main: Option<&MainProcess>) -> Result<Run> {
    match main {
        Some(main) => main.ended().await,
        None => drop(client.wait(reference, Until::Main).await?),
    }
    tokio::time::sleep(LEFTOVERS_PATIENCE).await;
    client.wait(reference, Until::Main).await
}

async fn from_kernel(main: Option<&MainProcess>) -> Option<CommandExit> {
    main?.ended().await;
    main?.exit().map(CommandExit::of)
}

/// The command's end, once it has ended and no daemon is there to record it.
async fn unattended(client: &Client, main: Option<&MainProcess>) -> CommandExit {
    let Some(ended) = from_kernel(main).await else {
        return pending().await;
    };
    let (client, mut backoff) = (client.clone().without_autostart(), Backoff::between(UNATTENDED, UNATTENDED * 8));
    loop {
        backoff.pause().await;
        if client.dial(Approach::First).await.is_err() {
            return ended;
        }
    }
}
