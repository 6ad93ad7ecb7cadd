//! Making the standard streams of a detached run.
//!
//! The daemon makes them, so that it has its duplicates before there is a process that could miss them.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags};
use rustix::pipe::PipeFlags;

use crate::api::{Descriptor, Stream, TtySize};
use crate::backoff::unless_fault;
use crate::home::Home;
use crate::lifecycle::RunId;
use crate::linux::cgroup::group::Group;
use crate::linux::pty;
use crate::protocol::keeper::Descriptors;

const OUTPUTS: [(Stream, Descriptor, Descriptor); 2] = [
    (Stream::Stdout, Descriptor::Stdout, Descriptor::StdoutSource),
    (Stream::Stderr, Descriptor::Stderr, Descriptor::StderrSource),
];

fn fifo(home: &Home, run: RunId, stream: Stream) -> PathBuf {
    home.fifos().join(format!("{run}.{stream}"))
}

fn open(path: impl rustix::path::Arg, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty())?)
}

/// vigil's end of a FIFO. It counts as a writer, so the run's exit is no hang-up, which would wake the keeper before the daemon.
fn open_source(path: impl rustix::path::Arg) -> io::Result<OwnedFd> {
    open(path, OFlags::RDWR | OFlags::NONBLOCK)
}

/// Pipes: a FIFO for each output, and a stdin that is empty unless the run is `interactive`.
///
/// The command must get no SIGPIPE even with both of vigil's processes dead, so it has to be a reader too. With
/// `spare_readers` the keeper sees to that. An older one cannot, and gets outputs that are open for both.
pub fn pipes(home: &Home, run: RunId, interactive: bool, spare_readers: bool) -> io::Result<Descriptors> {
    let mut made = Descriptors::new();
    if interactive {
        let (stdin, input) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        made.extend([(Descriptor::Stdin, stdin), (Descriptor::Input, input)]);
    } else {
        made.insert(Descriptor::Stdin, open("/dev/null", OFlags::RDONLY)?);
    }
    fs::create_dir_all(home.fifos())?;
    for (stream, theirs, ours) in OUTPUTS {
        let path = fifo(home, run, stream);
        rustix::fs::mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR)?;
        made.insert(ours, open_source(&path)?);
        // Python's asyncio takes an output that becomes readable for one that was closed.
        made.insert(theirs, open(&path, if spare_readers { OFlags::WRONLY } else { OFlags::RDWR })?);
    }
    Ok(made)
}

pub fn terminal(size: TtySize) -> io::Result<Descriptors> {
    let (master, slave) = pty::open(size.into())?;
    let mut made = Descriptors::from([(Descriptor::StdoutSource, master)]);
    for theirs in [Descriptor::Stdin, Descriptor::Stdout, Descriptor::Stderr] {
        made.insert(theirs, slave.try_clone()?);
    }
    made.insert(Descriptor::Controlling, slave);
    Ok(made)
}

/// Whether this end is vigil's to keep. The others are the command's own, and must close with it.
pub fn is_ours(end: Descriptor) -> bool {
    !matches!(end, Descriptor::Stdin | Descriptor::Stdout | Descriptor::Stderr | Descriptor::Controlling)
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Opens a run's FIFOs again, with whatever it wrote meanwhile still in them.
pub fn reopen(home: &Home, run: RunId, group: Option<&Group>) -> io::Result<Descriptors> {
    let mut reopened = Descriptors::new();
    for (stream, _, ours) in OUTPUTS {
        let path = fifo(home, run, stream);
        let fd = match (unless_missing(open_source(&path))?, group) {
            (None, Some(group)) => reopen_removed(&path, group)?,
            (named, _) => named,
        };
        reopened.extend(fd.map(|fd| (ours, fd)));
    }
    Ok(reopened)
}

/// A FIFO that has lost its name cannot be given one again, but it can be opened through a process that has it.
fn reopen_removed(path: &Path, group: &Group) -> io::Result<Option<OwnedFd>> {
    let shown = format!("{} (deleted)", path.file_name().unwrap_or_default().display());
    for pid in group.own_pids()? {
        for entry in unless_fault(fs::read_dir(format!("/proc/{pid}/fd")))?.into_iter().flatten().flatten() {
            if unless_fault(fs::read_link(entry.path()))?.is_some_and(|target| target.ends_with(&shown))
                && let Some(fd) = unless_fault(open_source(entry.path()))?
            {
                return Ok(Some(fd));
            }
        }
    }
    Ok(None)
}

pub fn remove_fifos(home: &Home, run: RunId) -> io::Result<()> {
    OUTPUTS.into_iter().try_for_each(|(stream, ..)| unless_missing(fs::remove_file(fifo(home, run, stream))).map(drop))
}

/// The runs that have a FIFO.
pub fn runs_with_fifos(home: &Home) -> io::Result<Vec<RunId>> {
    let files: Vec<_> = unless_missing(fs::read_dir(home.fifos()))?.into_iter().flatten().collect::<io::Result<_>>()?;
    Ok(files.iter().filter_map(|file| file.path().file_stem()?.to_str()?.parse().ok()).collect())
}
