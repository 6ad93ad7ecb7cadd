//! Joining this terminal to a run's. When a connection ends while the run lives, another is made.

mod key;
pub mod viewer;

use std::pin::pin;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub use self::key::DetachKey;
use self::viewer::{UserAction, UserInput, UserScreen};
use crate::api::{AttachQuery, Code, Result, RunId};
use crate::backoff::Backoff;
use crate::client::Client;
use crate::screen::attach::Message;

/// Keys are left unread while this much waits for a program that does not read its input.
const UNSENT_MAX: usize = 1 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Neither keys nor this terminal's size are passed on.
    pub read_only: bool,
    pub detach_key: DetachKey,
    /// The most lines of the run's scrollback that go into this terminal's.
    pub history: Option<u32>,
}

/// Why a session is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SessionEnd {
    Detached,
    /// The run ended while it was shown.
    Ended,
    /// It had ended before anything was shown.
    TooLate,
}

struct Session {
    options: Options,
    screen: UserScreen,
    input: UserInput,
    /// Frames that are not sent yet.
    unsent: Vec<u8>,
}

/// Joins this process's terminal to a run's. However it ends, by being dropped too, the terminal is left as it was found.
pub async fn session(client: &Client, run: RunId, options: Options) -> Result<SessionEnd> {
    let mut session = Session { options, screen: UserScreen::default(), input: UserInput::open()?, unsent: Vec::new() };
    let (mut client, mut backoff) = (client.clone(), Backoff::default());
    loop {
        let size = viewer::size().filter(|_| !options.read_only);
        let (rows, cols) = size.map(|size| (size.rows, size.cols)).unzip();
        let query = AttachQuery { rows, cols, read_only: options.read_only, history: options.history };
        let connection = match session.meanwhile(client.attach(run, query)).await {
            None => return Ok(SessionEnd::Detached),
            Some(Err(error)) if [Code::NotRunning, Code::NotFound].contains(&error.code) => {
                return Ok(if session.screen.is_used() { SessionEnd::Ended } else { SessionEnd::TooLate });
            }
            Some(connection) => connection?,
        };
        client = client.waiting_for_room(true);
        session.handle(UserAction::Resized);
        if !session.relay(connection, &mut backoff).await? || session.meanwhile(backoff.pause()).await.is_none() {
            return Ok(SessionEnd::Detached);
        }
    }
}

impl Session {
    /// Listens to the user until `work` is done. None means that they detached.
    async fn meanwhile<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                done = &mut work => return Some(done),
                action = self.input.next(), if self.unsent.len() < UNSENT_MAX => self.handle(action).then_some(())?,
            }
        }
    }

    /// True when the connection ended, and false when the user detached.
    async fn relay(&mut self, connection: impl AsyncRead + AsyncWrite, backoff: &mut Backoff) -> Result<bool> {
        let (mut from_run, mut to_run) = tokio::io::split(connection);
        let mut shown = vec![0; 64 << 10];
        loop {
            tokio::select! {
                read = from_run.read(&mut shown) => {
                    let Ok(read @ 1..) = read else { break };
                    self.screen.show(&shown[..read])?;
                    backoff.reset();
                }
                // After a failed write there may still be output to read.
                sent = to_run.write(&self.unsent), if !self.unsent.is_empty() => {
                    self.unsent.drain(..sent.unwrap_or(self.unsent.len()));
                }
                action = self.input.next(), if self.unsent.len() < UNSENT_MAX => if !self.handle(action) {
                    // What was typed before the key still goes, if it can go at once.
                    let _ = futures_util::FutureExt::now_or_never(to_run.write_all(&self.unsent));
                    return Ok(false);
                },
            }
        }
        // What is left may begin in the middle of a frame, which a new connection could not parse.
        self.unsent.clear();
        Ok(true)
    }

    /// Queues the frame that tells the run of an action. False means that the user detached.
    fn handle(&mut self, action: UserAction) -> bool {
        let Options { read_only, detach_key, .. } = self.options;
        let (message, stays) = match action {
            UserAction::HungUp => (None, false),
            UserAction::Resized => (viewer::size().map(Message::Resize), true),
            UserAction::Typed(mut keys) => {
                let detach = detach_key.find(&keys).or_else(|| DetachKey::INTERRUPT.find(&keys).filter(|_| read_only));
                keys.truncate(detach.unwrap_or(keys.len()));
                (Some(Message::Input(keys)), detach.is_none())
            }
        };
        self.unsent.extend(message.filter(|_| !read_only).iter().flat_map(Message::encode));
        stays
    }
}
