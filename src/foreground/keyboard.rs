//! Passes keys to the command's terminal, and notices the ones that concern the whole job.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::termios::{LocalModes, SpecialCodeIndex, Termios};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::console::Console;
use super::redraw::RedrawHold;
use crate::linux::{reactor, signals};

/// Ctrl-Z in the keyboard protocols of kitty and xterm, which full-screen programs turn on.
const ENCODED_SUSPEND: [&[u8]; 2] = [b"\x1b[122;5u", b"\x1b[27;5;122~"];

/// A key that concerns job control. It has already been passed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    /// The command's terminal turned it into SIGINT.
    Interrupt,
    /// The command's terminal turned it into SIGTSTP.
    Suspend,
    /// Ctrl-Z, to a command that reads it as an ordinary key.
    RawSuspend,
}

pub struct Keyboard {
    pub console: Console,
    redraw: RedrawHold,
    outer: AsyncFd<OwnedFd>,
    master: AsyncFd<OwnedFd>,
    /// Keys that the command's terminal had no room for.
    unsent: Vec<u8>,
    previous: Option<u8>,
}

impl Keyboard {
    pub fn new(console: Console, redraw: RedrawHold) -> io::Result<Self> {
        let outer = reactor::register(console.lock().outer(), Interest::READABLE)?;
        let master = reactor::register(&console.lock().master, Interest::WRITABLE)?;
        Ok(Self { console, redraw, outer, master, unsent: Vec::new(), previous: None })
    }

    /// Passes keys on until one of them is a [`Key`]. It can be cancelled without losing any.
    pub async fn next(&mut self) -> io::Result<Key> {
        loop {
            while !self.unsent.is_empty() {
                let write = |master: &OwnedFd| Ok(rustix::io::write(master, &self.unsent)?);
                let sent = self.master.async_io(Interest::WRITABLE, write).await?;
                self.unsent.drain(..sent);
            }
            let mut ready = self.outer.readable().await?;
            if ready.ready().is_read_closed() {
                return Err(Errno::IO.into());
            }
            let mut terminals = self.console.lock();
            let (Some(mut keys), Some(modes)) = (terminals.read_keys(), terminals.modes()) else {
                ready.clear_ready();
                continue;
            };
            let key = sift(&mut keys, &modes, &mut self.previous);
            if matches!(key, Some(Key::Suspend | Key::RawSuspend)) {
                self.redraw.watch();
            }
            let sent = rustix::io::write(&self.master, &keys).unwrap_or(0);
            self.unsent.extend(&keys[sent..]);
            if let Some(key) = key {
                return Ok(key);
            }
        }
    }
}

/// Finds the last [`Key`], and takes out those that would send a signal that the caller ignores.
fn sift(keys: &mut Vec<u8>, modes: &Termios, previous: &mut Option<u8>) -> Option<Key> {
    // A special character that is switched off is 0.
    let is = |key: u8, index| key != 0 && key == modes.special_codes[index];
    let sends_signals = modes.local_modes.contains(LocalModes::ISIG);
    let quotes = modes.local_modes.contains(LocalModes::ICANON | LocalModes::IEXTEN);
    let ignores = |signal| signals::at_start().ignores(signal);
    let mut found = ENCODED_SUSPEND.iter().any(|encoded| keys.ends_with(encoded)).then_some(Key::RawSuspend);
    keys.retain(|&key| {
        if previous.take().is_some_and(|previous| quotes && is(previous, SpecialCodeIndex::VLNEXT)) {
            return true;
        }
        *previous = Some(key);
        if is(key, SpecialCodeIndex::VSUSP) {
            found = Some(if sends_signals { Key::Suspend } else { Key::RawSuspend });
        } else if sends_signals && is(key, SpecialCodeIndex::VINTR) {
            if ignores(libc::SIGINT) {
                return false;
            }
            found = Some(Key::Interrupt);
        }
        !(sends_signals && is(key, SpecialCodeIndex::VQUIT) && ignores(libc::SIGQUIT))
    });
    found
}
