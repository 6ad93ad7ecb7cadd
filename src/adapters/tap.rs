//! Mirrors the traffic of Codex's app-server, or of the Agent Client Protocol, that a client relays.
//!
//! This sees only copies of the traffic. A dead daemon or a line that is not JSON can lose items, but never
//! changes or delays what the host and the agent send each other.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::acp::{self, Side};
use super::codex;
use super::mirror::{self, Step};
use super::takeover::Protocol;
use crate::api::{Code, RunId};
use crate::backoff::Backoff;
use crate::client::Client;

/// The longest line that is mirrored.
const LINE_BYTES: usize = 8 << 20;
/// The most memory in lines that wait for the daemon.
const QUEUE_BYTES: usize = 32 << 20;
/// What a waiting line costs beside its bytes.
const ENTRY_BYTES: usize = 64;
/// The longest that the end of the host's input is held back.
const SETTLE: Duration = Duration::from_secs(2);

struct Line {
    from: Side,
    /// Its place in a kept conversation. Ids that are made from it are the same for each relay of that.
    number: Option<u64>,
    bytes: Vec<u8>,
    /// An earlier relay has recorded it, and it is read only to understand its answer.
    is_old: bool,
}

enum Entry {
    Line(Line, OwnedSemaphorePermit),
    /// Dropped once all entries before it are recorded.
    Mark(oneshot::Sender<()>),
}

enum Dialect {
    Acp(acp::Conversation),
    Codex(codex::Conversation),
}

impl Dialect {
    fn read(&mut self, Line { from, number, bytes, .. }: &Line) -> Vec<(String, Step)> {
        match self {
            Self::Acp(conversation) => {
                // One line can hold a batch of requests.
                number.inspect(|number| conversation.count_from(number * 1000));
                conversation.read(*from, bytes)
            }
            Self::Codex(conversation) => conversation.read(*from, bytes),
        }
    }
}

/// The task that records one run's traffic.
#[derive(Clone)]
pub struct Mirror {
    queue: mpsc::UnboundedSender<Entry>,
    room: Arc<Semaphore>,
}

impl Mirror {
    /// Starts the task. None for a protocol that is not mirrored.
    pub fn start(client: Client, run: RunId, protocol: Protocol) -> Option<Self> {
        let dialect = match protocol {
            Protocol::Acp => Dialect::Acp(Default::default()),
            Protocol::Codex => Dialect::Codex(Default::default()),
            Protocol::Claude | Protocol::Bytes => return None,
        };
        let (queue, entries) = mpsc::unbounded_channel();
        tokio::spawn(follow(client, run, dialect, entries));
        Some(Self { queue, room: Arc::new(Semaphore::new(QUEUE_BYTES)) })
    }

    /// For the bytes that one side writes.
    pub fn tap(&self, from: Side) -> Tap {
        Tap { from, line: Some(Vec::new()), mirror: self.clone() }
    }

    /// Takes a whole line of a kept conversation.
    pub fn show(&self, from: Side, number: u64, bytes: Vec<u8>) {
        self.add(Line { from, number: Some(number), bytes, is_old: false });
    }

    /// The same for a line from before this relay took the conversation over.
    pub fn remind(&self, from: Side, number: u64, bytes: Vec<u8>) {
        self.add(Line { from, number: Some(number), bytes, is_old: true });
    }

    fn add(&self, line: Line) {
        if line.bytes.len() <= LINE_BYTES
            && let Ok(room) = self.room.clone().try_acquire_many_owned((line.bytes.capacity() + ENTRY_BYTES) as u32)
        {
            let _ = self.queue.send(Entry::Line(line, room));
        }
    }

    /// Waits briefly until all that was fed is recorded, since the agent's exit interrupts whatever is still open.
    pub async fn settle(&self) {
        let (mark, reached) = oneshot::channel();
        let _ = self.queue.send(Entry::Mark(mark));
        let _ = tokio::time::timeout(SETTLE, reached).await;
    }
}

/// Splits one direction into lines.
pub struct Tap {
    from: Side,
    /// The line so far, or None once it is too long.
    line: Option<Vec<u8>>,
    mirror: Mirror,
}

impl Tap {
    /// Takes the next bytes without waiting. Call it before passing them on, so that a request precedes its answer.
    pub fn feed(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.line.take_if(|line| line.len() + piece.len() > LINE_BYTES);
            if let Some(line) = &mut self.line {
                line.extend_from_slice(piece);
            }
            if piece.ends_with(b"\n")
                && let Some(bytes) = self.line.replace(Vec::new())
            {
                self.mirror.add(Line { from: self.from, number: None, bytes, is_old: false });
            }
        }
    }
}

async fn follow(client: Client, run: RunId, mut dialect: Dialect, mut entries: mpsc::UnboundedReceiver<Entry>) {
    while let Some(entry) = entries.recv().await {
        match entry {
            Entry::Line(line, _room) => {
                for (session, step) in dialect.read(&line).into_iter().filter(|_| !line.is_old) {
                    record(&client, &run, &session, &step).await;
                }
            }
            Entry::Mark(reached) => drop(reached),
        }
    }
}

/// Tries again while the daemon is away. Any other failure drops the step silently, since stderr is the agent's.
async fn record(client: &Client, run: &RunId, session: &str, step: &Step) {
    let mut backoff = Backoff::between(Duration::from_millis(20), Duration::from_secs(5));
    while mirror::record(client, run, Some(session), step)
        .await
        .is_err_and(|error| error.code == Code::DaemonUnreachable)
    {
        backoff.pause().await;
    }
}
