//! Staying attached: when a connection ends while the run lives, another is made.

use std::pin::pin;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::console::{self, Action, Display, Keyboard};
use super::key::DetachKey;
use crate::api::{AttachQuery, Code, Result, RunId};
use crate::client::{Backoff, Client};
use crate::screen::attach::Message;

/// Keys are left unread while this much waits for a program that does not read its input.
const UNSENT_MAX: usize = 1 << 20;

/// How to attach.
#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct Options {
    /// Only watch: pass on neither keys nor this terminal's size. Ctrl-C detaches too
    #[arg(short, long)]
    pub read_only: bool,
    /// The key that detaches and leaves the run going
    #[arg(long, value_name = "KEY", env = "VIGIL_DETACH_KEY", default_value_t)]
    pub detach_key: DetachKey,
}

/// Why a session is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Left {
    Detached,
    /// The run ended while it was shown.
    Ended,
    /// It had ended before anything was shown.
    TooLate,
}

struct Session {
    options: Options,
    display: Display,
    keyboard: Keyboard,
    /// Frames that are not sent yet.
    unsent: Vec<u8>,
}

/// Joins this process's terminal to a run's. However it ends, by being dropped too, the terminal is left as it was found.
pub async fn session(client: &Client, run: RunId, options: Options) -> Result<Left> {
    let mut session = Session { options, display: Display::default(), keyboard: Keyboard::open()?, unsent: Vec::new() };
    let mut backoff = Backoff::default();
    loop {
        let size = console::size().filter(|_| !options.read_only);
        let (rows, cols) = size.map(|size| (size.rows, size.cols)).unzip();
        let query = AttachQuery { rows, cols, read_only: options.read_only };
        let connection = match session.meanwhile(client.attach(run, query)).await {
            None => return Ok(Left::Detached),
            Some(Err(error)) if [Code::NotRunning, Code::NotFound].contains(&error.code) => {
                return Ok(if session.display.is_used() { Left::Ended } else { Left::TooLate });
            }
            Some(connection) => connection?,
        };
        session.handle(Action::Resized);
        if !session.relay(connection, &mut backoff).await? || session.meanwhile(backoff.pause()).await.is_none() {
            return Ok(Left::Detached);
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
                action = self.keyboard.next(), if self.unsent.len() < UNSENT_MAX => self.handle(action).then_some(())?,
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
                    self.display.show(&shown[..read])?;
                    *backoff = Backoff::default();
                }
                // After a failed write there may still be output to read.
                sent = to_run.write(&self.unsent), if !self.unsent.is_empty() => {
                    self.unsent.drain(..sent.unwrap_or(self.unsent.len()));
                }
                action = self.keyboard.next(), if self.unsent.len() < UNSENT_MAX => if !self.handle(action) {
                    // What was typed before the key still goes, if it can go at once.
                    let _ = futures_util::FutureExt::now_or_never(to_run.write_all(&self.unsent));
                    return Ok(false);
                },
            }
        }
        // It may begin in the middle of a frame.
        self.unsent.clear();
        Ok(true)
    }

    /// Queues what the run is to hear of an action. False means that the user detached.
    fn handle(&mut self, action: Action) -> bool {
        let Options { read_only, detach_key } = self.options;
        let (message, stays) = match action {
            Action::HungUp => (None, false),
            Action::Resized => (console::size().map(Message::Resize), true),
            Action::Typed(mut keys) => {
                let detach = detach_key.find(&keys).or_else(|| DetachKey::INTERRUPT.find(&keys).filter(|_| read_only));
                keys.truncate(detach.unwrap_or(keys.len()));
                (Some(Message::Input(keys)), detach.is_none())
            }
        };
        self.unsent.extend(message.filter(|_| !read_only).iter().flat_map(Message::encode));
        stays
    }
}
