//! The loop between a host and its kept agent, and the ways in which it ends.

use std::future::pending;
use std::pin::{Pin, pin};
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout};

use super::notes::Notes;
use super::streams::{self, Sent};
use crate::adapters::acp;
use crate::adapters::takeover::{Bytes, Event, Exchange};
use crate::adapters::tap::Mirror;
use crate::api::{Code, Exit, Kill, LabelChanges, LogRecord, Result, Run, Stop, Stream, Until, WrapReport};
use crate::client::Client;
use crate::foreground::host::{self, Host};
use crate::foreground::job::{CommandExit, due};
use crate::foreground::main_process::MainProcess;
use crate::foreground::run::setup_failed;
use crate::foreground::signals::{Caught, Signals};
use crate::linux::caller::{self, Reach};
use crate::linux::outlet::{Inlet, Outlet};

/// With this much waiting for one side, nothing more is read from the other.
const BACKLOG_BYTES: usize = 1 << 20;
/// A host that closes stdout has this long to close stdin too, or to send a signal. Otherwise it has let go.
/// One that closes stdin has this long to crash: after an uncaught exception, Python closes its pipes and then exits.
const CLOSING: Duration = Duration::from_millis(250);
/// An agent that nobody reads any more has this long to exit at the end of its input, before it is stopped.
const OWN_EXIT: Duration = Duration::from_secs(1);
/// How long the last words of a host that has gone wait for the agent to take them. The notes have them in any case.
const LAST_INPUT: Duration = Duration::from_secs(2);

type Sending<'a> = Pin<Box<dyn Future<Output = Result<Sent>> + 'a>>;

/// The message that the host is reading. The next is not written before it has, so what a dead host missed is known.
struct Offer {
    number: u64,
    bytes: Vec<u8>,
    written: usize,
}

/// Why the loop ended.
enum End {
    /// The host has had all of the agent's output.
    Finished(CommandExit),
    /// The host died, or let go.
    Left,
}

pub struct Relay<'a> {
    client: &'a Client,
    run: &'a Run,
    host: &'a Host,
    main: Option<MainProcess>,
    exchange: Exchange,
    notes: Notes,
    mirror: Option<Mirror>,
    /// The number of this process's claim.
    writer: u64,
    receipts: watch::Sender<[u64; 2]>,
    /// None once the host's input has ended.
    inlet: Option<Inlet>,
    /// When to pass that end on.
    input_ends_at: Option<Instant>,
    /// None once nobody reads it.
    outlet: Option<Outlet>,
    offer: Option<Offer>,
    /// The write to the agent that is under way, and its length.
    sending: Option<(Sending<'a>, usize)>,
    input_is_closed: bool,
    /// When the host last wrote or read.
    active_at: Instant,
    /// Whether the host has asked for the agent's end, and when to act on its having closed stdout.
    is_dismissed: bool,
    unread_at: Option<Instant>,
    exit: Option<CommandExit>,
}

impl<'a> Relay<'a> {
    pub fn new(
        client: &'a Client,
        run: &'a Run,
        host: &'a Host,
        writer: u64,
        exchange: Exchange,
        notes: Notes,
    ) -> Result<Self> {
        let [stdin, stdout, _] = caller::streams();
        let mut relay = Self {
            client,
            run,
            host,
            main: MainProcess::open(run),
            exchange,
            notes,
            mirror: None,
            writer,
            receipts: streams::receipts(client, run.id, writer),
            inlet: stdin.map(Inlet::new),
            input_ends_at: None,
            outlet: stdout.map(Outlet::new).transpose().map_err(setup_failed)?,
            offer: None,
            sending: None,
            input_is_closed: false,
            active_at: Instant::now(),
            is_dismissed: false,
            unread_at: None,
            exit: None,
        };
        relay.start_mirror();
        for (from, number, line) in relay.exchange.context() {
            relay.mirror.iter().for_each(|mirror| mirror.remind(from, number, line.clone()));
        }
        if stdin.is_none() {
            relay.apply(Event::InputEnded);
        }
        Ok(relay)
    }

    pub async fn run(mut self, signals: &Signals, early: Vec<Caught>) -> Result<CommandExit> {
        let (errors, errors_written) = streams::errors();
        match self.carry(signals, early, errors).await {
            Ok(End::Finished(exit)) => {
                self.settle_mirror().await;
                self.notes.remove();
                tokio::select! {
                    _ = errors_written => {}
                    _ = signals.next() => {}
                }
                Ok(exit)
            }
            Ok(End::Left) => self.leave().await.map(|()| CommandExit::of(Exit::Code(0))),
            // Another driver has claimed the agent, which must not be ended for this process's death.
            Err(error) if error.code == Code::Superseded => {
                host::report(self.client, self.run.id, WrapReport::Left).await.and(Err(error))
            }
            Err(error) => Err(error),
        }
    }

    async fn carry(&mut self, signals: &Signals, early: Vec<Caught>, errors: mpsc::Sender<Vec<u8>>) -> Result<End> {
        let (client, host, reference) = (self.client, self.host, self.run.id.to_string());
        let offsets = [self.exchange.output_offset, self.exchange.errors_offset];
        let (mut records, mut has_output) = (streams::follow(client, self.run.id, offsets), true);
        let mut ended = pin!(client.wait(&reference, Until::End));
        for caught in early {
            if let Some(end) = self.take_signal(caught).await {
                return Ok(end);
            }
        }
        loop {
            self.deliver()?;
            self.begin_send();
            if let Some(exit) = self.exit.filter(|_| !has_output && self.exchange.next().is_none()) {
                return Ok(End::Finished(exit));
            }
            let takes_input = self.exchange.to_agent.0.len() < BACKLOG_BYTES;
            let takes_output = has_output && !self.exchange.has_waiting(BACKLOG_BYTES);
            let silent_at = self.exchange.patience().map(|patience| (self.active_at + patience, ()));
            let next_record = async { (errors.reserve().await, records.recv().await) };
            let end = tokio::select! {
                biased;
                caught = signals.next() => self.take_signal(caught).await,
                () = host.died() => Some(End::Left),
                bytes = read(self.inlet.as_ref()), if takes_input => self.take_input(bytes),
                sent = sent(&mut self.sending) => {
                    self.note_sent(sent?);
                    None
                }
                run = &mut ended, if self.exit.is_none() => {
                    self.exit = Some(CommandExit::of_run(&run?)?);
                    self.outlet.iter().for_each(Outlet::widen);
                    None
                }
                () = due(self.input_ends_at.map(|at| (at, ()))) => {
                    self.end_input();
                    None
                }
                () = due(self.unread_at.map(|at| (at, ()))) => self.take_closed_output(),
                () = changed(self.outlet.as_ref()) => None,
                (room, record) = next_record, if takes_output => {
                    match record.transpose()? {
                        Some(LogRecord::Output { stream: Stream::Stdout, offset, data, .. }) => {
                            self.apply(Event::Output(offset, data.into()));
                        }
                        Some(LogRecord::Output { offset, data, .. }) => {
                            let end = offset + data.as_bytes().len() as u64;
                            room.into_iter().for_each(|room| room.send(data.as_bytes().to_vec()));
                            self.apply(Event::Errors(end));
                        }
                        Some(_) => {}
                        None => {
                            has_output = false;
                            self.apply(Event::OutputEnded);
                        }
                    }
                    None
                }
                () = due(silent_at) => {
                    self.apply(Event::Silence);
                    None
                }
            };
            if let Some(end) = end {
                return Ok(end);
            }
        }
    }

    /// Every change of the exchange is noted before it is acted on.
    fn apply(&mut self, event: Event) {
        self.exchange.apply(&event);
        self.notes.add(&event, &self.exchange);
        if matches!(event, Event::Input(_) | Event::Read(_) | Event::Silence) {
            self.active_at = Instant::now();
        } else if matches!(event, Event::Output(..) | Event::Errors(_)) && self.notes.is_current() {
            self.receipts.send_replace([self.exchange.output_offset, self.exchange.errors_offset]);
        }
        self.start_mirror();
        for (from, number, line) in self.exchange.seen.drain(..) {
            if let Some(mirror) = &self.mirror {
                mirror.show(from, number, line);
            }
        }
    }

    fn start_mirror(&mut self) {
        let Some(protocol) = self.exchange.framing().filter(|_| self.mirror.is_none()) else {
            return;
        };
        self.mirror = Mirror::start(self.client.waiting_for_room(false), self.run.id, protocol);
        if self.mirror.is_some() && !self.run.labels.contains_key(acp::LABEL) {
            let (client, reference) = (self.client.clone(), self.run.id.to_string());
            let changes = LabelChanges { set: [(acp::LABEL.into(), "1".into())].into(), ..LabelChanges::default() };
            tokio::spawn(async move { client.relabel(&reference, &changes).await });
        }
    }

    async fn settle_mirror(&self) {
        if let Some(mirror) = &self.mirror {
            mirror.settle().await;
        }
    }

    /// Gives the host as much as it takes now.
    fn deliver(&mut self) -> Result<()> {
        let failed = |error| Code::Internal.error(format!("cannot write the command's stdout: {error}"));
        loop {
            let Some(outlet) = &self.outlet else {
                // Until it is clear what the host meant, the output is kept for the next one.
                while let Some(unwanted) = self.exchange.next().filter(|_| self.unread_at.is_none()) {
                    self.apply(Event::Read(unwanted.number));
                }
                return Ok(());
            };
            if outlet.has_no_reader() {
                self.close_outlet();
                self.unread_at = Some(Instant::now() + CLOSING);
                continue;
            }
            let next = || {
                self.exchange.next().map(|next| Offer { number: next.number, bytes: next.bytes.0.clone(), written: 0 })
            };
            self.offer = self.offer.take().or_else(next);
            let Some(offer) = &mut self.offer else {
                return Ok(());
            };
            while offer.written < offer.bytes.len() {
                match outlet.write(&offer.bytes[offer.written..]).map_err(failed)? {
                    0 => return Ok(()),
                    count => offer.written += count,
                }
            }
            // A host may wait for the command's exit before it reads, so the last output is not held to that.
            if self.exit.is_none() && outlet.unread() != Some(0) {
                return Ok(());
            }
            let number = offer.number;
            self.offer = None;
            self.apply(Event::Read(number));
        }
    }

    /// Notes how much the host had read of its last message.
    fn close_outlet(&mut self) {
        let Some((outlet, offer)) = self.outlet.take().zip(self.offer.take()) else {
            return;
        };
        match outlet.unread().map(|unread| offer.written.saturating_sub(unread)) {
            Some(read) if read == offer.bytes.len() => self.apply(Event::Read(offer.number)),
            Some(read) => self.apply(Event::ReadPart(offer.number, read)),
            None => {}
        }
    }

    fn take_input(&mut self, bytes: Vec<u8>) -> Option<End> {
        if !bytes.is_empty() {
            self.apply(Event::Input(Bytes(bytes)));
        } else if self.host.is_dying() {
            return Some(End::Left);
        } else {
            self.inlet = None;
            self.input_ends_at = Some(Instant::now() + if self.is_dismissed { Duration::ZERO } else { CLOSING });
        }
        None
    }

    /// Passes on the end of the host's input, if that has come.
    fn end_input(&mut self) {
        if self.input_ends_at.take().is_some() {
            self.apply(Event::InputEnded);
        }
    }

    fn take_closed_output(&mut self) -> Option<End> {
        if self.host.is_dying() || self.inlet.is_some() && !self.is_dismissed {
            return Some(End::Left);
        }
        self.unread_at = None;
        let (client, reference) = (self.client.clone(), self.run.id.to_string());
        tokio::spawn(async move {
            tokio::time::sleep(OWN_EXIT).await;
            client.stop(&reference, &Stop::default()).await
        });
        None
    }

    fn begin_send(&mut self) {
        let Exchange { to_agent, input_offset, input_ended, .. } = &self.exchange;
        if self.sending.is_some() || self.input_is_closed || to_agent.0.is_empty() && !input_ended {
            return;
        }
        let bytes = to_agent.0[..to_agent.0.len().min(BACKLOG_BYTES)].to_vec();
        // The agent exits when its input closes, and an exit marks open turns as interrupted.
        let (length, mirror) = (bytes.len(), self.mirror.clone().filter(|_| bytes.is_empty()));
        let send = streams::send(self.client, self.run.id, self.writer, *input_offset, bytes);
        let sending = async move {
            if let Some(mirror) = mirror {
                mirror.settle().await;
            }
            send.await
        };
        self.sending = Some((Box::pin(sending), length));
    }

    fn note_sent(&mut self, sent: Sent) {
        let length = self.sending.take().map_or(0, |(_, length)| length);
        match sent {
            Sent::Written => self.apply(Event::Written(length)),
            Sent::Closed => {
                self.input_is_closed = true;
                self.apply(Event::Written(usize::MAX));
                // The host is to get EPIPE, as it would from the agent.
                if let Some(stdin) = self.inlet.take().and(caller::streams()[0]) {
                    caller::release(stdin);
                }
            }
            // To send it again could run a prompt twice.
            Sent::InDoubt { offset, writer } => {
                let note = format!("vigil: the keeper died, and up to {length} bytes of input may be lost\n");
                let _ = caller::streams()[2].map(|stderr| caller::write_all(stderr, note.as_bytes()));
                (self.writer, self.receipts) = (writer, streams::receipts(self.client, self.run.id, writer));
                self.apply(Event::InputLost { count: length, offset });
            }
        }
    }

    async fn take_signal(&mut self, caught: Caught) -> Option<End> {
        if let Some(stop) = caught.stop() {
            caller::submit_to(stop, Reach::Process);
            return None;
        } else if caught.ends() && !self.host.has_pid(caught.sender) && self.host_dies().await {
            // It was meant for the host and whatever that leaves behind.
            return Some(End::Left);
        } else if let Some(exit) = self.exit {
            return caught.ends().then_some(End::Finished(exit));
        }
        self.end_input();
        self.is_dismissed |= host::is_cancel(caught.signal);
        host::note_signal(self.client, self.run.id, caught.signal).await;
        if !self.main.as_ref().is_some_and(|main| main.signal_group(caught.signal)) {
            let _ = self.client.kill(&self.run.id.to_string(), &Kill { signal: Some(caught.signal) }).await;
        }
        None
    }

    /// Whether a signal that came from elsewhere is ending the host as well.
    async fn host_dies(&self) -> bool {
        self.host.is_dying() || timeout(CLOSING, self.host.died()).await.is_ok()
    }

    /// Leaves the agent for the next host, with all that this one had written.
    async fn leave(&mut self) -> Result<()> {
        self.close_outlet();
        if self.host.has_succeeded() {
            self.end_input();
        }
        // A child of the host may hold the pipe and go on writing, so only what a pipe can hold is read.
        for _ in 0..64 {
            match self.inlet.as_ref().and_then(Inlet::try_read).filter(|bytes| !bytes.is_empty()) {
                Some(bytes) => self.apply(Event::Input(Bytes(bytes))),
                None => break,
            }
        }
        let left = host::report(self.client, self.run.id, WrapReport::Left).await;
        let flush = async {
            self.begin_send();
            while self.sending.is_some() {
                let Ok(sent) = sent(&mut self.sending).await else { break };
                self.note_sent(sent);
                self.begin_send();
            }
        };
        let _ = timeout(LAST_INPUT, flush).await;
        let _ = self.notes.rewrite(&self.exchange);
        self.settle_mirror().await;
        left.map(drop)
    }
}

async fn read(inlet: Option<&Inlet>) -> Vec<u8> {
    match inlet {
        Some(inlet) => inlet.read().await,
        None => pending().await,
    }
}

async fn changed(outlet: Option<&Outlet>) {
    match outlet {
        Some(outlet) => outlet.changed().await,
        None => pending().await,
    }
}

async fn sent(sending: &mut Option<(Sending<'_>, usize)>) -> Result<Sent> {
    match sending {
        Some((sending, _)) => sending.await,
        None => pending().await,
    }
}
