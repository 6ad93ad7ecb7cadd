//! The caller's terminal and the command's, and when the keyboard belongs to the command.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::termios::{LocalModes, SpecialCodeIndex, Termios, tcgetattr, tcgetpgrp, tcgetwinsize, tcsetwinsize};

use super::relay::is_readable;
use crate::api::TtySize;
use crate::linux::pty;
use crate::linux::terminal::{self, Raw};

/// What a terminal's line holds.
const LINE: usize = 4096;

/// When the command gets the keyboard, provided that this job is in the foreground.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// Its stdin is the terminal.
    Always,
    /// So is it here, but a pager later in the pipeline comes first: only for a line that nobody else reads.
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
    claim: Claim,
    /// The modes that the command's terminal was given.
    given: Termios,
    /// They were copied in the background, where they may be those of the shell's line editor.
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
    pub fn open(outer: BorrowedFd<'_>, claim: Claim) -> io::Result<Self> {
        let (master, slave) = terminal_like(outer)?;
        let mut terminals = Terminals {
            // A terminal that cannot be opened again is still read only when it has input.
            outer: terminal::reopen(outer).or_else(|_| outer.try_clone_to_owned())?,
            given: tcgetattr(&slave)?,
            provisional: !terminal::is_foreground(outer),
            master,
            slave,
            claim,
            raw: None,
            active: false,
        };
        if claim == Claim::Always && !terminals.provisional {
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
        match self.claim {
            Claim::Always => true,
            Claim::OnLine => self.raw.is_some() || line_waits() || demanded(),
            Claim::OnDemand => demanded(),
        }
    }

    /// The modes of the command's terminal.
    pub fn modes(&self) -> Option<Termios> {
        tcgetattr(&self.slave).ok()
    }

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

    /// The caller's terminal has echoed them already. Before the launch, echo can be turned off unseen.
    fn pass_typed_lines_quietly(&mut self) -> io::Result<()> {
        if !is_readable(&self.outer) {
            return Ok(());
        }
        let mut quiet = self.given.clone();
        quiet.local_modes -= LocalModes::ECHO;
        terminal::set_modes(&self.slave, &quiet)?;
        self.pass_typed_lines();
        // A terminal takes its input in the background, and polling it waits for that.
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

    /// The process group that keys on the command's terminal signal.
    pub fn foreground_group(&self) -> Option<u32> {
        tcgetpgrp(&self.master).ok().map(|group| group.as_raw_pid() as u32)
    }
}
