//! Mirrors the Agent Client Protocol traffic that `vigil run --acp` relays.
//!
//! This sees only copies of the traffic. A dead daemon or a line that is not JSON can lose items, but never
//! changes or delays what the editor and the agent send each other.

mod messages;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use self::messages::{Conversation, Side};
use super::mirror::{self, Step};
use crate::api::{Code, RunId};
use crate::backoff::Backoff;
use crate::client::Client;

/// The label of a run that is mirrored this way. Its hooks see the label, and record nothing a second time.
pub const LABEL: &str = "vigil.acp";
/// The longest line that is mirrored.
const LINE_BYTES: usize = 8 << 20;
/// The most memory in lines that wait for the daemon.
const QUEUE_BYTES: usize = 32 << 20;
/// What a waiting line costs beside its bytes.
const ENTRY_BYTES: usize = 64;
/// The longest that the end of the editor's input is held back.
const SETTLE: Duration = Duration::from_secs(2);

enum Entry {
    Line(Side, Vec<u8>, OwnedSemaphorePermit),
    /// Dropped once all entries before it are recorded.
    Mark(oneshot::Sender<()>),
}

/// The task that records one run's traffic.
#[derive(Clone)]
pub struct AcpMirror(mpsc::UnboundedSender<Entry>);

impl AcpMirror {
    /// Starts the task. The taps are for the bytes that go to the agent, and those that come from it.
    pub fn start(client: Client, run: RunId) -> (Self, Tap, Tap) {
        let (queue, entries) = mpsc::unbounded_channel();
        tokio::spawn(follow(client, run, entries));
        let room = Arc::new(Semaphore::new(QUEUE_BYTES));
        let tap = |from| Tap { from, line: Some(Vec::new()), queue: queue.clone(), room: room.clone() };
        (Self(queue.clone()), tap(Side::Editor), tap(Side::Agent))
    }

    /// Waits briefly until all that was fed is recorded, since the agent's exit interrupts whatever is still open.
    pub async fn settle(&self) {
        let (mark, reached) = oneshot::channel();
        let _ = self.0.send(Entry::Mark(mark));
        let _ = tokio::time::timeout(SETTLE, reached).await;
    }
}

/// Splits one direction into lines.
pub struct Tap {
    from: Side,
    /// The line so far, or None once it is too long.
    line: Option<Vec<u8>>,
    queue: mpsc::UnboundedSender<Entry>,
    room: Arc<Semaphore>,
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
                && let Some(line) = self.line.replace(Vec::new())
                && let Ok(room) = self.room.clone().try_acquire_many_owned((line.capacity() + ENTRY_BYTES) as u32)
            {
                let _ = self.queue.send(Entry::Line(self.from, line, room));
            }
        }
    }
}

async fn follow(client: Client, run: RunId, mut entries: mpsc::UnboundedReceiver<Entry>) {
    let mut conversation = Conversation::default();
    while let Some(entry) = entries.recv().await {
        match entry {
            Entry::Line(from, line, _room) => {
                for (session, step) in conversation.read(from, &line) {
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
