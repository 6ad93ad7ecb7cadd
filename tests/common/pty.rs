//! A command on a terminal of its own, as a person would run it.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::process::{Command, ExitStatus};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Termios, Winsize, tcgetattr, tcgetwinsize, tcsetwinsize};

use super::job::Captured;
use super::{Job, Process};

const FLAGS: OpenptFlags = OpenptFlags::RDWR.union(OpenptFlags::NOCTTY).union(OpenptFlags::CLOEXEC);

/// The terminal's master, and the session leader on it. Dropping it kills that process.
pub struct Pty {
    job: Job,
    master: File,
    output: Captured,
}

impl Pty {
    /// Starts `command`, with its arguments, directory and only the variables that were set on it.
    pub fn start(command: &Command, rows: u16, cols: u16) -> Self {
        let master = openpt(FLAGS).unwrap();
        unlockpt(&master).unwrap();
        tcsetwinsize(&master, size(rows, cols)).unwrap();
        let slave = || -> OwnedFd { ioctl_tiocgptpeer(&master, FLAGS).unwrap() };

        // A new child leads no process group, so `setsid` executes the command without forking.
        let mut leader = Command::new("setsid");
        leader.arg("--ctty").arg(command.get_program()).args(command.get_args());
        leader.env_clear().env("TERM", "xterm-256color");
        leader.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        leader.current_dir(command.get_current_dir().unwrap_or(".".as_ref()));
        let job = Job::start(leader.stdin(slave()).stdout(slave()).stderr(slave()));

        let master = File::from(master);
        Self { job, output: Captured::from(master.try_clone().unwrap()), master }
    }

    pub fn process(&self) -> &Process {
        &self.job.process
    }

    /// Types `keys`.
    pub fn send(&self, keys: impl AsRef<[u8]>) {
        (&self.master).write_all(keys.as_ref()).unwrap();
    }

    pub fn resize(&self, rows: u16, cols: u16) {
        tcsetwinsize(&self.master, size(rows, cols)).unwrap();
    }

    /// The terminal's modes.
    pub fn modes(&self) -> Termios {
        tcgetattr(&self.master).unwrap()
    }

    /// Every byte written to the terminal so far.
    pub fn output(&self) -> Vec<u8> {
        self.output.so_far()
    }

    /// Waits until the bytes written contain `text`, and returns all of them so far.
    #[track_caller]
    pub fn expect(&self, text: &str) -> String {
        self.output.expect(text)
    }

    /// What a person sees: everything written so far, drawn at the present size.
    pub fn screen(&self) -> vt100::Screen {
        self.draw(&self.output())
    }

    /// Waits until the screen shows `text`, and returns what it shows.
    #[track_caller]
    pub fn expect_screen(&self, text: &str) -> String {
        let written = self.output.wait(|bytes| self.draw(bytes).contents().contains(text));
        let shown = self.draw(&written.unwrap_or_else(|_| self.output())).contents();
        assert!(shown.contains(text), "the screen never showed {text:?}:\n{shown}");
        shown
    }

    /// Waits for the command's end.
    #[track_caller]
    pub fn status(&mut self) -> ExitStatus {
        self.job.status()
    }

    /// Waits until nothing has the terminal open, and returns every byte written to it.
    #[track_caller]
    pub fn drain(&self) -> Vec<u8> {
        self.output.wait(|_| false).expect("something holds the terminal open")
    }

    fn draw(&self, bytes: &[u8]) -> vt100::Screen {
        let size = tcgetwinsize(&self.master).unwrap();
        let mut parser = vt100::Parser::new(size.ws_row.try_into().unwrap(), size.ws_col.try_into().unwrap(), 0);
        parser.process(bytes);
        parser.screen().clone()
    }
}

fn size(rows: u16, cols: u16) -> Winsize {
    Winsize { ws_row: rows, ws_col: cols, ws_xpixel: 0, ws_ypixel: 0 }
}
