//! One agent's conversation with a series of hosts, each of which believes that it launched the agent.
//!
//! This is pure: [`Exchange::apply`] is the only thing that changes it. So a stored copy, and the events since,
//! give the next `wrap --keep` all that the last one knew.

mod dialect;
mod from_agent;
mod from_host;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::dialect::Protocol;
use self::dialect::Purpose;
use super::acp::Side;
use crate::api::Text;

/// A line that is longer than this is passed on in pieces, unread.
const LINE_BYTES: usize = 64 << 20;
/// A new host that has had its answers, and is silent for this long, is ready for what it missed.
const READY_AFTER: Duration = Duration::from_millis(500);
/// The same for one that has not greeted, or that still waits for an answer.
const READY_ANYWAY_AFTER: Duration = Duration::from_secs(5);
/// A host that lives this long after it has read a prompt's outcome is taken to have noted it.
const NOTED_AFTER: Duration = Duration::from_secs(1);

/// Bytes, stored as text where they are text.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Text", into = "Text")]
pub struct Bytes(pub Vec<u8>);

impl From<Text> for Bytes {
    fn from(text: Text) -> Self {
        Self(text.0.into_encoded_bytes())
    }
}

impl From<Bytes> for Text {
    fn from(bytes: Bytes) -> Self {
        bytes.0.into()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// Another host has come.
    NewHost,
    /// The host wrote this.
    Input(Bytes),
    /// The host closed the agent's stdin.
    InputEnded,
    /// The agent's stdin has taken this many more bytes.
    Written(usize),
    /// The keeper's count of the agent's input is this, whatever was thought.
    InputIsAt(u64),
    /// The keeper died while it wrote `count` bytes, and the next one counts from `offset`.
    InputLost { count: usize, offset: u64 },
    /// The agent wrote this, at this offset of its stdout.
    Output(u64, Bytes),
    /// Its stderr is passed on up to this offset.
    Errors(u64),
    /// Its stdout has ended.
    OutputEnded,
    /// The host has read the whole message with this number.
    Read(u64),
    /// It read only this many bytes of it, and is gone.
    ReadPart(u64, usize),
    /// The host has been silent for as long as [`Exchange::patience`] said.
    Silence,
}

/// Why a message still matters once a host has read it, so that the next host must get it too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Open {
    /// It is the agent's request with this id.
    Request(String),
    /// It announces a turn in this session.
    Turn(Option<String>),
}

/// A message for the host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Outgoing {
    pub number: u64,
    pub bytes: Bytes,
    /// It answers a request of the present host, and means nothing to another.
    is_answer: bool,
    opens: Option<Open>,
    closes: Option<Open>,
    /// The numbers of the prompts whose outcome it is.
    settles: Vec<u64>,
}

/// A host's request that the agent has not answered.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Awaited {
    number: u64,
    /// The id that the agent knows it by.
    agent_id: String,
    /// The id that the present host knows it by. None if only an earlier host asked.
    host_id: Option<String>,
    purpose: Purpose,
    session: Option<String>,
    /// Kept for a prompt, which a mirror has to know of.
    line: Option<Bytes>,
}

/// A prompt that a later host may send again.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Prompt {
    number: u64,
    /// The last host that sent it, or that has gone on to another.
    host: u64,
    session: Option<String>,
    id: Option<String>,
    content: String,
    /// The answer to its request.
    answer: Option<Bytes>,
    /// The notice that ended its turn.
    ending: Option<Bytes>,
    is_over: bool,
    /// The last host that read its outcome.
    heard_by: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Session {
    id: String,
    /// How it was made, if it was made here.
    made: Option<Purpose>,
    answer: Bytes,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Exchange {
    /// None until the first host has written something.
    pub protocol: Option<Protocol>,
    /// What waits for the agent's stdin, and the offset there of its first byte.
    pub to_agent: Bytes,
    pub input_offset: u64,
    pub input_ended: bool,
    /// The next offsets of the agent's stdout and stderr.
    pub output_offset: u64,
    pub errors_offset: u64,
    to_host: VecDeque<Outgoing>,
    /// Messages that a host has read, and that are still open.
    in_hand: Vec<Outgoing>,
    /// The beginnings of lines.
    host_line: Bytes,
    agent_line: Bytes,
    /// Counts messages.
    last_number: u64,
    /// Counts hosts. The first is 0.
    host: u64,
    /// The present host gets only answers, because it would not yet know what to do with anything else.
    holding: bool,
    has_greeted: bool,
    has_session: bool,
    awaited: Vec<Awaited>,
    /// The agent's answer to the handshake, and whether it was then told that the host is ready.
    greeting: Option<Bytes>,
    was_ready: bool,
    /// The one that was used last comes last.
    sessions: Vec<Session>,
    prompts: Vec<Prompt>,
    /// The lines that have passed, as the agent knows them, for a mirror.
    #[serde(skip)]
    pub seen: Vec<(Side, u64, Vec<u8>)>,
}

/// Adds `bytes` to an unfinished line, and gives the lines that this completes.
fn lines(begun: &mut Bytes, bytes: &[u8]) -> Vec<Vec<u8>> {
    let complete = |piece: &[u8]| {
        begun.0.extend_from_slice(piece);
        (piece.ends_with(b"\n") || begun.0.len() > LINE_BYTES).then(|| std::mem::take(&mut begun.0))
    };
    bytes.split_inclusive(|byte| *byte == b'\n').filter_map(complete).collect()
}

impl Exchange {
    pub fn new(protocol: Option<Protocol>) -> Self {
        Self { protocol, ..Self::default() }
    }

    pub fn apply(&mut self, event: &Event) {
        match event {
            Event::NewHost => self.change_host(),
            Event::Input(bytes) if !self.input_ended => self.take_input(&bytes.0),
            Event::Input(_) => {}
            Event::InputEnded => {
                self.to_agent.0.append(&mut self.host_line.0);
                (self.input_ended, self.holding) = (true, false);
            }
            Event::Written(count) => {
                self.input_offset += self.to_agent.0.drain(..self.to_agent.0.len().min(*count)).len() as u64;
            }
            Event::InputIsAt(offset) => {
                self.apply(&Event::Written(offset.saturating_sub(self.input_offset) as usize));
                self.input_offset = *offset;
            }
            Event::InputLost { count, offset } => {
                self.apply(&Event::Written(*count));
                self.input_offset = *offset;
                // The agent may have half a line, which must not swallow the next.
                if self.framing().is_some() {
                    self.to_agent.0.insert(0, b'\n');
                }
            }
            Event::Output(offset, bytes) => {
                // After a gap in the log, the start of a line has no end.
                if *offset != self.output_offset {
                    self.agent_line.0.clear();
                }
                self.output_offset = offset + bytes.0.len() as u64;
                self.take_output(&bytes.0);
            }
            Event::Errors(offset) => self.errors_offset = *offset,
            Event::OutputEnded => {
                let rest = std::mem::take(&mut self.agent_line.0);
                if !rest.is_empty() {
                    self.pass_on(rest);
                }
                self.holding = false;
            }
            Event::Read(number) => self.note_read(*number),
            Event::ReadPart(number, count) => {
                // In a known protocol the next host needs the whole line.
                let is_raw = self.framing().is_none();
                if let Some(message) = self.to_host.iter_mut().find(|message| is_raw && message.number == *number) {
                    message.bytes.0.drain(..message.bytes.0.len().min(*count));
                }
            }
            Event::Silence if self.protocol.is_none() => self.decide(Protocol::Bytes),
            Event::Silence if self.holding => self.holding = false,
            Event::Silence => {
                let host = self.host;
                self.prompts.retain(|prompt| !prompt.is_being_noted(host));
            }
        }
    }

    /// The protocol, if it is one of lines.
    pub fn framing(&self) -> Option<Protocol> {
        self.protocol.filter(|protocol| *protocol != Protocol::Bytes)
    }

    /// Whether its hosts begin with a handshake, unlike those that only write a task and wait for the result.
    pub fn is_interactive(&self) -> bool {
        self.greeting.is_some() || self.awaited.iter().any(|request| request.purpose == Purpose::Handshake)
    }

    /// What the host is to get next.
    pub fn next(&self) -> Option<&Outgoing> {
        self.to_host.iter().find(|message| !self.holding || message.is_answer)
    }

    /// Whether the host has at least this much to read. Nothing counts that is held back.
    pub fn has_waiting(&self, bytes: usize) -> bool {
        let mut sum = 0;
        let reaches = |message: &Outgoing| {
            sum += message.bytes.0.len() + size_of::<Outgoing>();
            sum >= bytes
        };
        !self.holding && self.to_host.iter().any(reaches)
    }

    /// After how long without a word from the host, or a message for it, [`Event::Silence`] is due.
    pub fn patience(&self) -> Option<Duration> {
        if self.protocol.is_none() {
            return (!self.host_line.0.is_empty()).then_some(READY_AFTER);
        } else if !self.holding {
            return self.prompts.iter().any(|prompt| prompt.is_being_noted(self.host)).then_some(NOTED_AFTER);
        }
        // An ACP host refuses a request about a session that it has not opened.
        if self.protocol == Some(Protocol::Acp) && self.has_greeted && !self.has_session {
            return None;
        }
        let waits = self.awaited.iter().any(|request| request.host_id.is_some());
        let is_ready = (self.has_greeted || self.greeting.is_none()) && !waits;
        Some(if is_ready { READY_AFTER } else { READY_ANYWAY_AFTER })
    }

    /// The earlier lines that a new mirror needs to understand the next: the handshake, and all that is open.
    pub fn context(&self) -> Vec<(Side, u64, Vec<u8>)> {
        let mut lines = Vec::new();
        if let Some(answer) = &self.greeting {
            lines.push((Side::Editor, 0, br#"{"id":0,"method":"initialize"}"#.to_vec()));
            lines.push((Side::Agent, 0, self.with_id(&answer.0, "0")));
        }
        for request in &self.awaited {
            lines.extend(request.line.iter().map(|line| (Side::Editor, request.number, line.0.clone())));
        }
        let is_closed = |message: &Outgoing| {
            self.to_host.iter().any(|later| later.closes == message.opens && later.number > message.number)
        };
        let open =
            self.in_hand.iter().chain(&self.to_host).filter(|message| message.opens.is_some() && !is_closed(message));
        lines.extend(open.map(|message| (Side::Agent, message.number, message.bytes.0.clone())));
        lines
    }

    fn number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    fn change_host(&mut self) {
        self.host += 1;
        // Half a line from a dead host must never reach the agent.
        self.host_line.0.clear();
        self.awaited.iter_mut().for_each(|request| request.host_id = None);
        let unread = std::mem::take(&mut self.to_host).into_iter().filter(|message| !message.is_answer);
        self.to_host = std::mem::take(&mut self.in_hand).into_iter().chain(unread).collect();
        (self.has_greeted, self.has_session) = (false, false);
        self.holding = self.framing().is_some() && !self.input_ended;
    }

    fn note_read(&mut self, number: u64) {
        let place = self.to_host.iter().position(|message| message.number == number);
        let Some(message) = place.and_then(|place| self.to_host.remove(place)) else {
            return;
        };
        for prompt in self.prompts.iter_mut().filter(|prompt| message.settles.contains(&prompt.number)) {
            prompt.heard_by = Some(self.host);
        }
        if message.closes.is_some() {
            self.in_hand.retain(|held| held.opens != message.closes);
        }
        if message.opens.is_some() {
            self.in_hand.retain(|held| held.opens != message.opens);
            self.in_hand.push(message);
        }
    }

    /// The agent's request with this id needs no answer any more.
    fn close_request(&mut self, id: &str) {
        let is_other = |message: &Outgoing| !matches!(&message.opens, Some(Open::Request(open)) if open == id);
        self.in_hand.retain(is_other);
        self.to_host.retain(is_other);
    }

    fn pass_on(&mut self, bytes: Vec<u8>) {
        let number = self.number();
        self.to_host.push_back(Outgoing { number, bytes: Bytes(bytes), ..Outgoing::default() });
    }

    fn with_id(&self, answer: &[u8], id: &str) -> Vec<u8> {
        match self.protocol.map(|protocol| protocol.read(answer).form) {
            Some(dialect::Form::Answer { id: old, .. }) => old.replace(answer, id),
            _ => answer.to_vec(),
        }
    }

    /// The agent's answer to some request, as the answer to the present host's request `id`.
    fn answer_with(&mut self, answer: &[u8], id: &str, settles: Vec<u64>) -> Outgoing {
        let bytes = self.with_id(answer, id);
        Outgoing { number: self.number(), bytes: Bytes(bytes), is_answer: true, settles, ..Outgoing::default() }
    }
}

impl Prompt {
    /// `host` has read its outcome, and could still die before it has noted that. Only a prompt with no id is then
    /// forgotten: the same words may later be meant anew, while the same id never is.
    fn is_being_noted(&self, host: u64) -> bool {
        self.heard_by == Some(host) && self.id.is_none()
    }
}
