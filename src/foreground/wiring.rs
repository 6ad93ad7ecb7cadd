//! Chooses the descriptors that a foreground command gets, from what the caller's own are.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{FileType, fstat};
use rustix::termios::isatty;

use super::console::{Console, KeyboardRule, terminal_like};
use super::relay::Relay;
use crate::api::{Descriptor, Stream};
use crate::linux::{caller, terminal};

/// A relay of the command's output.
pub struct Output {
    /// The log that it goes to. None for a terminal that shows only echo and prompts.
    pub stream: Option<Stream>,
    /// Whether it comes from the console's terminal.
    pub on_console: bool,
    pub relay: Relay,
}

#[derive(Default)]
pub struct Wiring {
    /// The descriptors that are sent with the launch.
    pub passed: Vec<(Descriptor, OwnedFd)>,
    pub outputs: Vec<Output>,
    /// Stdin, where it is relayed and not handed over.
    pub input: Option<Relay>,
    pub console: Option<Console>,
}

fn file_type(fd: BorrowedFd<'_>) -> Option<FileType> {
    fstat(fd).ok().map(|stat| FileType::from_raw_mode(stat.st_mode))
}

/// Whether both lead to one file, pipe or terminal, so that the order of writes to them must be kept.
/// `/dev/tty` has its own inode, but is the controlling terminal.
fn same_destination(a: BorrowedFd<'_>, b: BorrowedFd<'_>) -> bool {
    let identity = |fd| fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino));
    let discards = file_type(a) == Some(FileType::CharacterDevice) && !isatty(a);
    !discards && identity(a) == identity(b) || terminal::is_controlling(a) && terminal::is_controlling(b)
}

/// A pipe's reading end and its writing end.
fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))
}

impl Wiring {
    /// With `relay_input`, stdin passes through this process, which can then see it.
    pub fn new(relay_input: bool) -> io::Result<Self> {
        let [stdin, stdout, stderr] = caller::streams();
        let mut wiring = Self::default();
        let piped = stdout.is_some_and(|fd| matches!(file_type(fd), Some(FileType::Fifo | FileType::Socket)));
        // In a foreground pipeline the command gets the caller's terminal itself as stdin, so that a later pager
        // can share the keys. A background job cannot have it: job control does not restrain another session.
        let typed = stdin.filter(|fd| isatty(fd) && !relay_input && !(piped && terminal::is_foreground(fd)));
        let shown = [stdout, stderr].into_iter().flatten().find(|fd| isatty(fd));
        if let Some(outer) = typed.or(shown) {
            let rule = match (typed, piped) {
                (Some(_), false) => KeyboardRule::Always,
                (Some(_), true) => KeyboardRule::OnLine,
                (None, _) => KeyboardRule::OnDemand,
            };
            let console = Console::open(outer, rule)?;
            wiring.pass(Descriptor::Controlling, &console.lock().slave)?;
            if typed.is_some() {
                wiring.pass(Descriptor::Stdin, &console.lock().slave)?;
            }
            wiring.console = Some(console);
        }
        if let Some(stdin) = stdin.filter(|_| typed.is_none()) {
            wiring.connect_input(stdin, relay_input)?;
        }
        let on_console = |fd| typed.or(shown).is_some_and(|outer| same_destination(outer, fd));
        let together = stdout.zip(stderr).is_some_and(|(stdout, stderr)| same_destination(stdout, stderr));
        if let Some(stdout) = stdout {
            let end = wiring.connect_output(Stream::Stdout, stdout, on_console(stdout))?;
            if together {
                wiring.pass(Descriptor::Stderr, &end)?;
            }
            wiring.passed.push((Descriptor::Stdout, end));
        }
        if let Some(stderr) = stderr.filter(|_| !together) {
            let end = wiring.connect_output(Stream::Stderr, stderr, on_console(stderr))?;
            wiring.passed.push((Descriptor::Stderr, end));
        }
        wiring.connect_echo()?;
        Ok(wiring)
    }

    fn pass(&mut self, purpose: Descriptor, fd: impl AsFd) -> io::Result<()> {
        self.passed.push((purpose, fd.as_fd().try_clone_to_owned()?));
        Ok(())
    }

    fn connect_input(&mut self, stdin: BorrowedFd<'_>, relayed: bool) -> io::Result<()> {
        if !relayed {
            return self.pass(Descriptor::Stdin, stdin);
        }
        let (end, sink) = pipe()?;
        self.input = Some(Relay::new(stdin.try_clone_to_owned()?, sink.as_fd())?);
        self.pass(Descriptor::Stdin, end)
    }

    /// Returns the end that the command writes to.
    fn connect_output(&mut self, stream: Stream, sink: BorrowedFd<'_>, on_console: bool) -> io::Result<OwnedFd> {
        let (source, end) = match self.console.as_ref().filter(|_| on_console).map(Console::lock) {
            Some(terminals) => (terminals.master.try_clone()?, terminals.slave.try_clone()?),
            None if isatty(sink) => terminal_like(sink)?,
            None => pipe()?,
        };
        rustix::io::ioctl_fionbio(&source, true)?;
        let (logged, copy) = pipe()?;
        let (as_source, as_copy) = match stream {
            Stream::Stdout => (Descriptor::StdoutSource, Descriptor::StdoutCopy),
            Stream::Stderr => (Descriptor::StderrSource, Descriptor::StderrCopy),
        };
        self.pass(as_source, &source)?;
        self.passed.push((as_copy, logged));
        let relay = Relay { copy: Some(copy), ..Relay::new(source, sink)? };
        self.outputs.push(Output { stream: Some(stream), on_console, relay });
        Ok(end)
    }

    /// A terminal that is only stdin still has echo and prompts to show. The keeper holds it too, so
    /// that it does not hang up when this process ends.
    fn connect_echo(&mut self) -> io::Result<()> {
        let Some(console) = self.console.clone().filter(|_| !self.outputs.iter().any(|output| output.on_console))
        else {
            return Ok(());
        };
        let terminals = console.lock();
        self.pass(Descriptor::Input, &terminals.master)?;
        let relay = Relay::new(terminals.master.try_clone()?, terminals.outer())?;
        self.outputs.push(Output { stream: None, on_console: true, relay });
        Ok(())
    }
}
