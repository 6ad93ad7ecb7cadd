//! The user's own terminal, while another program's screen is on it.

use std::io::{self, IsTerminal};
use std::os::fd::OwnedFd;

use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, Interest, Stdin};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::api::{Code, Error, Result, TtySize};
use crate::linux::{caller, reactor, terminal};
use crate::screen::Restorer;

const SAVE_TITLE: &str = "\x1b[22;2t";
const RESTORE_TITLE: &str = "\x1b[23;2t";

/// What the user did.
pub enum UserAction {
    Typed(Vec<u8>),
    Resized,
    /// The terminal has gone.
    HungUp,
}

enum Source {
    /// Read without a thread, so that no key is taken from whatever has the terminal next.
    Terminal {
        keys: AsyncFd<OwnedFd>,
        _raw: terminal::Raw,
    },
    Other(Stdin),
    Ended,
}

/// Standard input, raw if it is a terminal, and changes of size.
pub struct UserInput {
    source: Source,
    resizes: Signal,
}

pub fn failed(error: io::Error) -> Error {
    Code::Internal.error(format!("cannot use the terminal: {error}"))
}

/// The size of the terminal that output goes to, within what vigil emulates.
pub fn size() -> Option<TtySize> {
    let size = terminal::size(io::stdout()).or_else(|| terminal::size(io::stdin()))?;
    Some(TtySize { rows: size.rows.min(TtySize::MAX), cols: size.cols.min(TtySize::MAX) })
}

impl UserInput {
    pub fn open() -> Result<Self> {
        let source = if io::stdin().is_terminal() {
            let keys = terminal::reopen(io::stdin()).and_then(|keys| reactor::register(keys, Interest::READABLE));
            Source::Terminal { keys: keys.map_err(failed)?, _raw: terminal::Raw::enter(io::stdin()).map_err(failed)? }
        } else {
            Source::Other(tokio::io::stdin())
        };
        Ok(Self { source, resizes: signal(SignalKind::window_change()).map_err(failed)? })
    }

    /// Cancelling it loses nothing.
    pub async fn next(&mut self) -> UserAction {
        tokio::select! {
            typed = self.source.read() => typed.map_or(UserAction::HungUp, UserAction::Typed),
            _ = self.resizes.recv() => UserAction::Resized,
        }
    }
}

impl Source {
    /// The end of a file or a pipe only means that nothing more is typed.
    async fn read(&mut self) -> Option<Vec<u8>> {
        let mut typed = vec![0; 4096];
        loop {
            let read = match self {
                Self::Terminal { keys, .. } => {
                    keys.async_io(Interest::READABLE, |keys| Ok(rustix::io::read(keys, &mut typed[..])?)).await
                }
                Self::Other(stdin) => stdin.read(&mut typed).await,
                Self::Ended => std::future::pending().await,
            };
            match (read, &self) {
                (Ok(read @ 1..), _) => return Some(typed[..read].to_vec()),
                (_, Self::Terminal { .. }) => return None,
                _ => *self = Self::Ended,
            }
        }
    }
}

/// Standard output. Dropping it undoes the modes that what was shown has set.
#[derive(Default)]
pub struct UserScreen {
    restorer: Option<Restorer>,
}

impl UserScreen {
    pub fn is_used(&self) -> bool {
        self.restorer.is_some()
    }

    pub fn show(&mut self, bytes: &[u8]) -> Result<()> {
        if !self.is_used() {
            // A redraw clears the screen, so what is on it is first scrolled into the history.
            let rows = terminal::size(io::stdout()).map_or(0, |size| size.rows);
            print(format!("{SAVE_TITLE}{}", "\n".repeat(rows.into())))?;
        }
        self.restorer.get_or_insert_default().observe(bytes);
        print(bytes)
    }
}

impl Drop for UserScreen {
    fn drop(&mut self) {
        if let Some(restorer) = &self.restorer {
            // This fails only once the terminal has hung up.
            let _ = print(format!("{}{RESTORE_TITLE}\r\n\x1b[J", restorer.reset()));
        }
    }
}

/// Catches the signals that would end this process with its terminal still raw, and waits for one.
pub fn told_to_end() -> Result<impl Future<Output = ()>> {
    let catch = |kind| signal(kind).map_err(failed);
    let (mut term, mut hangup) = (catch(SignalKind::terminate())?, catch(SignalKind::hangup())?);
    let (mut interrupt, mut quit) = (catch(SignalKind::interrupt())?, catch(SignalKind::quit())?);
    Ok(async move {
        tokio::select! {
            _ = term.recv() => {}
            _ = hangup.recv() => {}
            _ = interrupt.recv() => {}
            _ = quit.recv() => {}
        }
    })
}

/// A reader that has left is no failure.
fn print(bytes: impl AsRef<[u8]>) -> Result<()> {
    match caller::write_all(io::stdout(), bytes.as_ref()) {
        Ok(()) | Err(rustix::io::Errno::PIPE) => Ok(()),
        Err(errno) => Err(failed(errno.into())),
    }
}
