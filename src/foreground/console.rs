//! The caller's terminal and the command's, and when the keyboard belongs to the command.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::termios::{LocalModes, SpecialCodeIndex, Termios, tcgetattr, tcgetpgrp, tcgetwinsize, tcsetwinsize};

use super::relay::is_readable;
use crate::api::TtySize;
use crate::linux::pty;
use crate::linux::terminal::{self, Raw};

/// The longest line that a terminal takes.
const LINE: usize = 4096;

/// When the command gets the keyboard, provided that this job is in the foreground.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyboardRule {
    /// Its stdin is the terminal.
    Always,
    /// Its stdin is the terminal and its stdout a pipe. A pager later in the pipeline may want the keys, so the
    /// command gets them only once a typed line is left unread.
    OnLine,
    /// Only while it has turned off echo or line editing on `/dev/tty`, as a password prompt or a pager does.
    OnDemand,
}

/// Shared by the task that reads keys and the thread that shows output.
#[derive(Clone)]
pub struct Console(Arc<Mutex<Terminals>>);

pub struct Terminals {
    outer: OwnedFd,
    pub master: OwnedFd,
    /// Held so that the terminal outlasts a command that closes its streams and opens `/dev/tty` later.
    pub slave: OwnedFd,
    rule: KeyboardRule,
    /// The modes that the command's terminal was given.
    given: Termios,
    /// `given` was copied while this job was in the background, so it may be the modes of the shell's line editor.
    provisional: bool,
    raw: Option<Raw>,
    /// Before the launch, while suspended and after the end, the caller's terminal is left alone.
    active: bool,
}

/// A new terminal with the modes and size of `outer`: its master, which does not block, and its slave.
pub fn terminal_like(outer: BorrowedFd<'_>) -> io::Result<(OwnedFd, OwnedFd)> {
    let (master, slave) = pty::open(TtySize::default().into())?;
    rustix::io::ioctl_fionbio(&master, true)?;
    terminal::set_modes(&slave, &tcgetattr(outer)?)?;
    tcsetwinsize(&slave, tcgetwinsize(outer)?)?;
    Ok((master, slave))
}

impl Console {
    pub fn open(outer: BorrowedFd<'_>, rule: KeyboardRule) -> io::Result<Self> {
        let (master, slave) = terminal_like(outer)?;
        let mut terminals = Terminals {
            // The fallback is a blocking descriptor. That is safe, because it is read only when it has input.
            outer: terminal::reopen(outer).or_else(|_| outer.try_clone_to_owned())?,
            given: tcgetattr(&slave)?,
            provisional: !terminal::is_foreground(outer),
            master,
            slave,
            rule,
            raw: None,
            active: false,
        };
        if rule == KeyboardRule::Always && !terminals.provisional {
            terminals.pass_typed_lines_quietly()?;
        }
        Ok(Self(Arc::new(Mutex::new(terminals))))
    }

    pub fn lock(&self) -> MutexGuard<'_, Terminals> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Terminals {
    pub fn outer(&self) -> BorrowedFd<'_> {
        self.outer.as_fd()
    }

    pub fn set_active(&mut self, active: bool) {
        self.active = active;
        self.review();
    }

    /// Takes the keyboard or gives it back, as things stand now. Nothing announces that a running job
    /// came to the foreground or that a command changed its modes, so this is called at each key and each output.
    pub fn review(&mut self) {
        if !(self.active && terminal::is_foreground(&self.outer) && self.wants_keys()) {
            self.raw = None;
        } else if self.raw.is_none() {
            self.settle_modes();
            self.resize();
            self.pass_typed_lines();
            self.raw = Raw::enter(&self.outer).ok();
        }
    }

    fn wants_keys(&self) -> bool {
        let cooked = LocalModes::ICANON | LocalModes::ECHO;
        let demanded = || self.modes().is_some_and(|now| !now.local_modes.contains(self.given.local_modes & cooked));
        let line_waits =
            || tcgetattr(&self.outer).is_ok_and(|modes| modes.local_modes.contains(cooked)) && is_readable(&self.outer);
        match self.rule {
            KeyboardRule::Always => true,
            KeyboardRule::OnLine => self.raw.is_some() || line_waits() || demanded(),
            KeyboardRule::OnDemand => demanded(),
        }
    }

    /// The modes of the command's terminal.
    pub fn modes(&self) -> Option<Termios> {
        tcgetattr(&self.slave).ok()
    }

    /// Copies the caller's modes again if the first copy was provisional, unless the command has changed them.
    fn settle_modes(&mut self) {
        let untouched = self.modes().is_some_and(|now| terminal::same_modes(&now, &self.given));
        if std::mem::take(&mut self.provisional)
            && untouched
            && let Ok(modes) = tcgetattr(&self.outer)
            && terminal::set_modes(&self.slave, &modes).is_ok()
        {
            self.given = modes;
        }
    }

    /// The kernel tells the command if this changes its size.
    pub fn resize(&self) {
        let _ = tcgetwinsize(&self.outer).and_then(|size| tcsetwinsize(&self.slave, size));
    }

    /// Passes on the lines that were typed ahead. In raw mode a Ctrl-D among them would read as a NUL.
    fn pass_typed_lines(&self) {
        let Some(modes) = tcgetattr(&self.outer).ok().filter(|modes| modes.local_modes.contains(LocalModes::ICANON))
        else {
            return;
        };
        let (mut typed, mut line) = (Vec::new(), [0; LINE]);
        while typed.len() < LINE && is_readable(&self.outer) {
            let Ok(length) = rustix::io::read(&self.outer, &mut line) else { break };
            typed.extend(&line[..length]);
            if !line[..length].ends_with(b"\n") {
                typed.push(modes.special_codes[SpecialCodeIndex::VEOF]);
            }
        }
        let _ = rustix::io::write(&self.master, &typed);
    }

    /// Passes on typed lines without echo, since the caller's terminal has shown them already. This is for before
    /// the launch, when no command can notice the change of modes.
    fn pass_typed_lines_quietly(&mut self) -> io::Result<()> {
        if !is_readable(&self.outer) {
            return Ok(());
        }
        let mut quiet = self.given.clone();
        quiet.local_modes -= LocalModes::ECHO;
        terminal::set_modes(&self.slave, &quiet)?;
        self.pass_typed_lines();
        // The kernel processes a terminal's input asynchronously. Polling waits for that, so echo is still off for it.
        is_readable(&self.slave);
        terminal::set_modes(&self.slave, &self.given)
    }

    /// The keys that wait for the command. None while there are none, or they are someone else's.
    pub fn read_keys(&mut self) -> Option<Vec<u8>> {
        self.review();
        self.raw.as_ref().filter(|_| is_readable(&self.outer))?;
        let mut keys = [0; LINE];
        let length = rustix::io::read(&self.outer, &mut keys).ok().filter(|length| *length > 0)?;
        Some(keys[..length].to_vec())
    }

    /// The process group to which the command's terminal sends the signals of Ctrl-C and Ctrl-Z.
    pub fn foreground_group(&self) -> Option<u32> {
        tcgetpgrp(&self.master).ok().map(|group| group.as_raw_pid() as u32)
    }
}
