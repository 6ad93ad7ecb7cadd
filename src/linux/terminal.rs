//! The terminal that this process was started on: its size, its modes and whose turn it is.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcgetwinsize, tcsetattr};

/// A terminal's size in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowSize {
    pub rows: u16,
    pub cols: u16,
}

/// None if `terminal` is no terminal, or was never given a size.
pub fn size(terminal: impl AsFd) -> Option<WindowSize> {
    let size = tcgetwinsize(terminal).ok().filter(|size| size.ws_row > 0 && size.ws_col > 0)?;
    Some(WindowSize { rows: size.ws_row, cols: size.ws_col })
}

/// Whether job control lets this process read the terminal and set its modes. It applies only to
/// the controlling terminal, so any other is always ours.
pub fn is_foreground(terminal: impl AsFd) -> bool {
    foreground_group(terminal).is_none_or(|group| group == nix::unistd::getpgrp().as_raw())
}

/// Whether `terminal` is this process's controlling terminal.
pub fn is_controlling(terminal: impl AsFd) -> bool {
    foreground_group(terminal).is_some()
}

/// A group whose leader is outside this pid namespace is 0, which rustix gives as an error.
fn foreground_group(terminal: impl AsFd) -> Option<i32> {
    match tcgetpgrp(terminal) {
        Ok(group) => Some(group.as_raw_pid()),
        Err(errno) => (errno == Errno::OPNOTSUPP).then_some(0),
    }
}

/// Opens the terminal again, so that it can be non-blocking without the shell, which shares the
/// original's flags, finding it so. After `su` only `/dev/tty` may be opened.
pub fn reopen(terminal: impl AsFd) -> io::Result<OwnedFd> {
    let path = match is_controlling(&terminal) {
        true => "/dev/tty".to_owned(),
        false => format!("/proc/self/fd/{}", terminal.as_fd().as_raw_fd()),
    };
    Ok(rustix::fs::open(path, OFlags::RDWR | OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?)
}

/// Sets a terminal's modes at once, and discards no input.
pub fn set_modes(terminal: impl AsFd, modes: &Termios) -> io::Result<()> {
    Ok(retry_on_intr(|| tcsetattr(&terminal, OptionalActions::Now, modes))?)
}

/// Whether two sets of modes treat input and output alike.
pub fn same_modes(a: &Termios, b: &Termios) -> bool {
    (a.input_modes, a.output_modes, a.local_modes) == (b.input_modes, b.output_modes, b.local_modes)
}

/// Keeps a terminal in raw mode until it is dropped.
#[derive(Debug)]
pub struct Raw {
    terminal: OwnedFd,
    before: Termios,
    raw: Termios,
}

impl Raw {
    /// From now on every byte passes unchanged, in both directions, and no key sends a signal.
    pub fn enter(terminal: impl AsFd) -> io::Result<Self> {
        let terminal = terminal.as_fd().try_clone_to_owned()?;
        let before = tcgetattr(&terminal)?;
        let mut raw = before.clone();
        raw.make_raw();
        set_modes(&terminal, &raw)?;
        Ok(Self { terminal, before, raw })
    }
}

impl Drop for Raw {
    /// Modes that another program has set since are that program's to restore.
    fn drop(&mut self) {
        if tcgetattr(&self.terminal).is_ok_and(|now| same_modes(&now, &self.raw)) {
            // This fails only once the terminal has hung up.
            let _ = set_modes(&self.terminal, &self.before);
        }
    }
}
