//! Moving a run's output into its log, and deciding what happens to bytes that cannot be written.
//!
//! | Why they cannot be | An ordinary stream | A lossless one |
//! |---|---|---|
//! | The disk has no room for logs, or refuses them for good | drops and counts them | waits |
//! | A fault that may pass, such as EMFILE or EIO | waits for [`FAULT_PATIENCE`], and then drops them | waits |
//!
//! Between calls a writer holds no descriptor.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::pipe::{SpliceFlags, splice};

use super::series::{Cap, Series};
use super::{Driver, Room};
use crate::api::Stream;
use crate::backoff::may_pass;
use crate::lifecycle::Mono;
use crate::linux::clock;
use crate::protocol::keeper::{Progress, Streams};

/// The most that one call moves, so that a noisy run cannot keep the others waiting.
const TURN: u64 = 1 << 20;
const COPY_SIZE: usize = 64 << 10;
/// A stream that fills its pipe after this many bytes gets a pipe that holds a whole turn. A splice locks the writer
/// out of the pipe, so fewer and longer ones are faster.
const FLOOD: u64 = 4 << 20;
/// How long output is held back for a fault that may pass.
const FAULT_PATIENCE: Duration = Duration::from_secs(10);

/// Why a writer stopped reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// It has had its turn, and there may be more.
    More,
    /// Nothing is left to read for now.
    Empty,
    /// Nothing is left, and the pipe has no writer.
    Ended,
    /// A lossless stream is at its cap, until [`Writer::taken`].
    Held,
    /// A call failed, and should work soon. Try again after a while, and do not call the log complete.
    Delayed,
    /// A call failed, and nobody should wait for it to work. Try again after a while.
    Stuck,
}

/// Both streams of one run.
#[derive(Debug)]
pub struct Writer {
    dir: PathBuf,
    cap: Cap,
    /// The run is over: what it left goes past the cap rather than wait.
    lifted: bool,
    series: [Series; 2],
    /// Bytes that were read from a terminal, and wait for the disk to take them.
    unwritten: [Vec<u8>; 2],
    /// The first and the latest failure since each stream was last written.
    faults: [Option<(Mono, Mono)>; 2],
    last_output: Option<Mono>,
}

impl Writer {
    /// Goes on from what is on disk, or from `streams.progress` where that is further.
    pub fn open(dir: PathBuf, streams: &Streams, room: &Room) -> Self {
        let done = &streams.progress;
        let mut writer = Self {
            dir,
            cap: Cap { bytes: streams.log_max, lossless: streams.lossless },
            lifted: false,
            series: [
                Series::new(Stream::Stdout, room, done.stdout_bytes, done.stdout_taken),
                Series::new(Stream::Stderr, room, done.stderr_bytes, done.stderr_taken),
            ],
            unwritten: Default::default(),
            faults: [None; 2],
            last_output: done.last_output,
        };
        // What fails here is tried again before the stream is read.
        let _ = [Stream::Stdout, Stream::Stderr].map(|stream| writer.load(stream));
        writer
    }

    fn load(&mut self, stream: Stream) -> io::Result<()> {
        let series = &mut self.series[stream as usize];
        if series.is_loaded() {
            return Ok(());
        }
        if self.cap.lossless {
            series.taken = series.taken.max(Driver::load(&self.dir)?.taken[stream as usize]);
        }
        series.load(&self.dir)
    }

    /// Logs what a pipe holds. The kernel moves the bytes, so each is in the pipe or in the file
    /// at whatever instruction this process is killed.
    pub fn pump(&mut self, stream: Stream, pipe: BorrowedFd<'_>) -> Flow {
        let stop = self.len(stream) + TURN;
        while self.len(stream) < stop {
            if let Err(flow) = self.splice(stream, pipe) {
                return flow;
            }
        }
        Flow::More
    }

    fn splice(&mut self, stream: Stream, pipe: BorrowedFd<'_>) -> Result<(), Flow> {
        let admitted = self.admit(stream);
        if let Err(flow @ (Flow::Delayed | Flow::Stuck)) = admitted {
            return Err(flow);
        }
        let waiting = waiting(pipe).map_err(|errno| self.read_failed(stream, errno))??;
        let most = admitted?.min(waiting);
        let series = &mut self.series[stream as usize];
        if waiting >= COPY_SIZE && series.end >= FLOOD && !self.cap.lossless && series.share.take_wide_pipe() {
            let _ = rustix::pipe::fcntl_setpipe_size(pipe, TURN as usize);
        }
        let spliced = self.store(stream, most, |file, mut position, most| {
            Ok(splice(pipe, None, file, Some(&mut position), most, SpliceFlags::NONBLOCK)?)
        });
        match spliced {
            Ok(()) => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Err(Flow::Empty),
            // The file system cannot splice.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
            Err(error) => self.may_drop(stream, &error)?,
        }
        let mut buffer = vec![0; most.min(COPY_SIZE)];
        match rustix::io::read(pipe, &mut buffer[..]) {
            Ok(0) => return Err(Flow::Ended),
            Ok(read) => self.append(stream, &buffer[..read]),
            Err(errno) => return Err(self.read_failed(stream, errno)),
        }
        Ok(())
    }

    /// What to do after a read of the stream's source failed. That is never its end.
    pub fn read_failed(&mut self, stream: Stream, errno: Errno) -> Flow {
        match errno {
            Errno::AGAIN => Flow::Empty,
            _ if self.is_worth_waiting(stream, &errno.into()) => Flow::Delayed,
            _ => Flow::Stuck,
        }
    }

    /// After the disk refused bytes: whether they are dropped, or else why they wait.
    fn may_drop(&mut self, stream: Stream, error: &io::Error) -> Result<(), Flow> {
        match self.is_worth_waiting(stream, error) {
            true => Err(Flow::Delayed),
            false if self.holds() => Err(Flow::Stuck),
            false => Ok(()),
        }
    }

    /// Notes a failure, and says whether it may pass and began less than [`FAULT_PATIENCE`] ago.
    fn is_worth_waiting(&mut self, stream: Stream, error: &io::Error) -> bool {
        if !may_pass(error) {
            return false;
        }
        let (fault, now) = (&mut self.faults[stream as usize], clock::mono());
        let first = fault.filter(|(_, latest)| now.since(*latest) < FAULT_PATIENCE).map(|(first, _)| first);
        if first.is_none() {
            tracing::warn!(%error, log = %self.dir.display(), "cannot log {stream}; holding it back");
        }
        let (first, _) = *fault.insert((first.unwrap_or(now), now));
        now.since(first) < FAULT_PATIENCE
    }

    fn holds(&self) -> bool {
        self.cap.lossless && !self.lifted
    }

    /// The most bytes that may be read for [`Self::append`] now, or why none may.
    pub fn admit(&mut self, stream: Stream) -> Result<usize, Flow> {
        self.load(stream).or_else(|error| self.may_drop(stream, &error))?;
        self.write_unwritten(stream)?;
        if !self.holds() {
            return Ok(TURN as usize);
        }
        match self.cap.bytes.max(1).saturating_sub(self.series[stream as usize].untaken()) {
            0 => Err(Flow::Held),
            room => Ok(room.min(TURN) as usize),
        }
    }

    /// Logs bytes that were read already. Those that have to wait are kept for the next [`Self::admit`].
    pub fn append(&mut self, stream: Stream, bytes: &[u8]) {
        self.unwritten[stream as usize].extend_from_slice(bytes);
        self.last_output = Some(clock::mono());
        let _ = self.write_unwritten(stream);
    }

    pub fn unwritten(&self, stream: Stream) -> &[u8] {
        &self.unwritten[stream as usize]
    }

    fn write_unwritten(&mut self, stream: Stream) -> Result<(), Flow> {
        let bytes = std::mem::take(&mut self.unwritten[stream as usize]);
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let mut written = 0;
            let stored = self.store(stream, rest.len(), |file, position, most| {
                file.write_at(&rest[..most], position).inspect(|count| written = *count)
            });
            if let Err(error) = stored {
                self.may_drop(stream, &error).inspect_err(|_| self.unwritten[stream as usize] = rest.to_vec())?;
                self.series[stream as usize].skip(&self.dir, rest.len() as u64);
                break;
            }
            rest = &rest[written..];
        }
        Ok(())
    }

    fn store(
        &mut self,
        stream: Stream,
        wanted: usize,
        write: impl FnOnce(&File, u64, usize) -> io::Result<usize>,
    ) -> io::Result<()> {
        if self.cap.bytes == 0 && !self.cap.lossless {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        self.load(stream)?;
        let now = clock::now();
        self.series[stream as usize].store(&self.dir, self.cap, now, wanted, write)?;
        self.series[1 - stream as usize].overtaken = true;
        (self.faults[stream as usize], self.last_output) = (None, Some(now.mono));
        Ok(())
    }

    /// A reader has every byte before `offset`.
    pub fn taken(&mut self, stream: Stream, offset: u64) {
        let series = &mut self.series[stream as usize];
        series.taken = series.taken.max(if series.is_loaded() { offset.min(series.end) } else { offset });
    }

    /// Holds nothing back for a reader from now on, so that what an ended run left in its pipes can be logged.
    pub fn lift_cap(&mut self) {
        self.lifted = true;
    }

    /// The bytes of a stream so far, dropped ones included.
    pub fn len(&self, stream: Stream) -> u64 {
        self.series[stream as usize].end
    }

    pub fn progress(&self, input_bytes: u64) -> Progress {
        let [stdout, stderr] = &self.series;
        Progress {
            stdout_bytes: stdout.end,
            stderr_bytes: stderr.end,
            stdout_taken: stdout.taken,
            stderr_taken: stderr.taken,
            input_bytes,
            last_output: self.last_output,
        }
    }
}

/// How many bytes a pipe holds, or why it holds none. Asking first spares a silent run its files.
fn waiting(pipe: BorrowedFd<'_>) -> Result<Result<usize, Flow>, Errno> {
    if poll(&mut [PollFd::new(&pipe, PollFlags::IN)], Some(&Timespec::default()))? == 0 {
        return Ok(Err(Flow::Empty));
    }
    // It is ready, so with no bytes its last writer has gone.
    Ok(Some(rustix::io::ioctl_fionread(pipe)? as usize).filter(|&waiting| waiting > 0).ok_or(Flow::Ended))
}
