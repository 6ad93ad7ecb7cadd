//! Writing a run's output within its cap. Between calls a writer holds no descriptor.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::pipe::{SpliceFlags, splice};

use super::Driver;
use super::segment::{self, Segment};
use super::times::{self, MARK_BYTES, Mark};
use crate::api::Stream;
use crate::lifecycle::{Moment, Mono};
use crate::linux::clock;
use crate::protocol::keeper::{Progress, Streams};

/// The most that one call moves, so that a noisy run cannot keep the others waiting.
const TURN: u64 = 1 << 20;
const COPY_SIZE: usize = 64 << 10;
/// The cap is spread over this many segments, so a rotation drops that share of it.
const SEGMENTS: u64 = 8;
/// Shorter segments cost more to create than to fill. Only a cap below twice this gets them.
const SEGMENT_MIN: u64 = 64 << 10;
/// A reader holds the index of one segment in memory.
const SEGMENT_MAX: u64 = 16 << 20;
/// Output gets a new time this often, as long as the index is no larger than its segment and this allowance.
const FINE: Duration = Duration::from_millis(1);
const INDEX_ALLOWANCE: u64 = 4096;
/// Output gets a new time this often, whatever the index's size.
const COARSE: Duration = Duration::from_secs(1);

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
    /// A lossless stream cannot be written. Try again after a while.
    DiskFull,
}

/// Both streams of one run.
#[derive(Debug)]
pub struct Writer {
    dir: PathBuf,
    policy: Policy,
    logs: [Log; 2],
    last_output: Option<Mono>,
}

#[derive(Clone, Copy, Debug)]
struct Policy {
    cap: u64,
    /// No byte is dropped before it is taken.
    lossless: bool,
    /// The run is over: what it left goes past the cap rather than wait.
    lifted: bool,
}

#[derive(Debug)]
struct Log {
    stream: Stream,
    segments: VecDeque<Segment>,
    /// The offset of the next byte.
    end: u64,
    taken: u64,
    /// How many marks the newest segment has.
    marks: u64,
    /// When it got the last one, unless the other stream was written since.
    marked: Option<Mono>,
    overtaken: bool,
    /// Bytes of a lossless stream that were read from a terminal and that the disk refused.
    unwritten: Vec<u8>,
}

impl Writer {
    /// Goes on from what is on disk, or from `streams.progress` where that is further.
    pub fn open(dir: PathBuf, streams: &Streams) -> Self {
        let done = &streams.progress;
        let driver = streams.lossless.then(|| Driver::load(&dir).ok()).flatten().unwrap_or_default();
        let logs = [
            Log::open(&dir, Stream::Stdout, done.stdout_bytes, done.stdout_taken.max(driver.taken[0])),
            Log::open(&dir, Stream::Stderr, done.stderr_bytes, done.stderr_taken.max(driver.taken[1])),
        ];
        let policy = Policy { cap: streams.log_max, lossless: streams.lossless, lifted: false };
        Self { dir, policy, logs, last_output: done.last_output }
    }

    /// Logs what a pipe holds. The kernel moves the bytes, so each is in the pipe or in the file
    /// at whatever instruction this process is killed.
    pub fn pump(&mut self, stream: Stream, pipe: BorrowedFd<'_>) -> Flow {
        let stop = self.len(stream) + TURN;
        while self.len(stream) < stop {
            let waiting = match waiting(pipe) {
                Ok(waiting) => waiting,
                Err(flow) => return flow,
            };
            let room = match self.admit(stream) {
                Ok(room) => room.min(waiting),
                Err(flow) => return flow,
            };
            let mut refused = false;
            let spliced = self.store(stream, room, |file, mut position, most| {
                let moved = splice(pipe, None, file, Some(&mut position), most, SpliceFlags::NONBLOCK);
                refused = moved == Err(Errno::INVAL);
                Ok(moved?)
            });
            match spliced {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Flow::Empty,
                Err(_) if self.policy.holds() && !refused => return Flow::DiskFull,
                Err(_) => {
                    if let Err(flow) = self.copy(stream, pipe, room) {
                        return flow;
                    }
                }
            }
        }
        Flow::More
    }

    /// For a file system that cannot splice, and to empty the pipe when the disk takes nothing.
    fn copy(&mut self, stream: Stream, pipe: BorrowedFd<'_>, most: usize) -> Result<(), Flow> {
        let mut buffer = [0; COPY_SIZE];
        match rustix::io::read(pipe, &mut buffer[..most.min(COPY_SIZE)]) {
            Err(Errno::AGAIN | Errno::INTR) => return Err(Flow::Empty),
            Ok(0) | Err(_) => return Err(Flow::Ended),
            Ok(read) => self.append(stream, &buffer[..read]),
        }
        Ok(())
    }

    /// The most bytes that may be read for [`Self::append`] now, or why none may.
    pub fn admit(&mut self, stream: Stream) -> Result<usize, Flow> {
        if !self.logs[stream as usize].unwritten.is_empty() {
            self.append(stream, &[]);
        }
        let log = &self.logs[stream as usize];
        if !self.policy.holds() {
            return Ok(TURN as usize);
        }
        if !log.unwritten.is_empty() {
            return Err(Flow::DiskFull);
        }
        let untaken = log.segments.iter().filter(|segment| segment.end() > log.taken).map(|segment| segment.len);
        match self.policy.cap.max(1).saturating_sub(untaken.sum()) {
            0 => Err(Flow::Held),
            room => Ok(room.min(TURN) as usize),
        }
    }

    /// Logs bytes that were read already. What the disk refuses is counted as dropped, or kept
    /// for the next [`Self::admit`] if the stream is lossless.
    pub fn append(&mut self, stream: Stream, bytes: &[u8]) {
        let mut earlier = std::mem::take(&mut self.logs[stream as usize].unwritten);
        let mut rest = bytes;
        if !earlier.is_empty() {
            earlier.extend_from_slice(bytes);
            rest = &earlier;
        }
        while !rest.is_empty() {
            let before = self.len(stream);
            if self.store(stream, rest.len(), |file, position, most| file.write_at(&rest[..most], position)).is_err() {
                break;
            }
            rest = &rest[(self.len(stream) - before) as usize..];
        }
        if rest.is_empty() {
            return;
        }
        self.last_output = Some(clock::mono());
        let log = &mut self.logs[stream as usize];
        if self.policy.holds() {
            log.unwritten = rest.to_vec();
        } else {
            log.skip(&self.dir, rest.len() as u64);
        }
    }

    /// Has `write` put between one and `wanted` bytes at a position in the newest segment.
    fn store(
        &mut self,
        stream: Stream,
        wanted: usize,
        write: impl FnOnce(&File, u64, usize) -> io::Result<usize>,
    ) -> io::Result<()> {
        if self.policy.cap == 0 && !self.policy.lossless {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        let (log, now) = (&mut self.logs[stream as usize], clock::now());
        let (file, newest) = log.newest(&self.dir, self.policy.segment_size())?;
        let room = log.make_room(&self.dir, self.policy).min(self.policy.segment_size() - newest.len);
        log.mark(&self.dir, newest, now);
        let written = match write(&file, newest.len, wanted.min(room as usize))? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => written as u64,
        };
        log.end += written;
        log.segments.pop_back();
        log.segments.push_back(Segment { start: newest.start, len: newest.len + written });
        self.logs[1 - stream as usize].overtaken = true;
        self.last_output = Some(now.mono);
        Ok(())
    }

    /// A reader has every byte before `offset`.
    pub fn taken(&mut self, stream: Stream, offset: u64) {
        let log = &mut self.logs[stream as usize];
        log.taken = log.taken.max(offset.min(log.end));
    }

    /// Holds nothing back from now on, so that what an ended run left in its pipes can be logged.
    pub fn lift_cap(&mut self) {
        self.policy.lifted = true;
        self.append(Stream::Stdout, &[]);
        self.append(Stream::Stderr, &[]);
    }

    /// The bytes of a stream so far, dropped ones included.
    pub fn len(&self, stream: Stream) -> u64 {
        self.logs[stream as usize].end
    }

    pub fn progress(&self, input_bytes: u64) -> Progress {
        let [stdout, stderr] = &self.logs;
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
fn waiting(pipe: BorrowedFd<'_>) -> Result<usize, Flow> {
    let count = || rustix::io::ioctl_fionread(pipe).map(|count| count as usize).map_err(|_| Flow::Ended);
    if let waiting @ 1.. = count()? {
        return Ok(waiting);
    }
    let mut watched = [PollFd::new(&pipe, PollFlags::IN)];
    if poll(&mut watched, Some(&Timespec::default())).unwrap_or(0) == 0 {
        return Err(Flow::Empty);
    }
    // Ready, so either the last writer has gone or bytes have come in since.
    Some(count()?).filter(|&waiting| waiting > 0).ok_or(Flow::Ended)
}

impl Policy {
    fn holds(self) -> bool {
        self.lossless && !self.lifted
    }

    fn segment_size(self) -> u64 {
        (self.cap / SEGMENTS).clamp((self.cap / 2).clamp(1, SEGMENT_MIN), SEGMENT_MAX)
    }
}

impl Log {
    fn open(dir: &Path, stream: Stream, read: u64, taken: u64) -> Self {
        let segments = VecDeque::from(segment::list(dir, stream).unwrap_or_default());
        let end = segments.back().map_or(0, Segment::end).max(read);
        let marks = segments.back().map_or(0, |newest| times::count(&segment::times_path(dir, stream, newest.start)));
        Self { stream, segments, end, taken, marks, marked: None, overtaken: false, unwritten: Vec::new() }
    }

    /// The segment that takes the next byte, begun if the last one is full or a gap follows it.
    fn newest(&mut self, dir: &Path, size: u64) -> io::Result<(File, Segment)> {
        let open = |start| segment::open_for_writing(&segment::data_path(dir, self.stream, start));
        if let Some(&newest) = self.segments.back().filter(|newest| newest.end() == self.end && newest.len < size) {
            match segment::if_present(open(newest.start))? {
                Some(file) => return Ok((file, newest)),
                // Someone deleted the directory.
                None => self.segments.clear(),
            }
        }
        if self.segments.is_empty() {
            super::create_dir(dir)?;
        }
        let file = open(self.end).inspect_err(|error| {
            if error.kind() == io::ErrorKind::NotFound {
                self.segments.clear();
            }
        })?;
        let newest = Segment { start: self.end, len: 0 };
        self.segments.push_back(newest);
        (self.marks, self.marked) = (0, None);
        Ok((file, newest))
    }

    /// Drops the oldest segments until the cap has room, and says how much. The newest always
    /// stays, because its name is the record of how long the stream is.
    fn make_room(&mut self, dir: &Path, policy: Policy) -> u64 {
        loop {
            let kept: u64 = self.segments.iter().map(|segment| segment.len).sum();
            if kept < policy.cap {
                return policy.cap - kept;
            }
            let oldest = self.segments[0];
            if self.segments.len() == 1 || (policy.lossless && oldest.end() > self.taken) {
                return TURN;
            }
            self.segments.pop_front();
            self.remove(dir, oldest);
        }
    }

    fn remove(&self, dir: &Path, segment: Segment) {
        // A file that cannot be removed now goes with its run.
        let _ = fs::remove_file(segment::times_path(dir, self.stream, segment.start));
        let _ = fs::remove_file(segment::data_path(dir, self.stream, segment.start));
    }

    /// Comes before the bytes that it dates, so a reader never finds those without it.
    fn mark(&mut self, dir: &Path, newest: Segment, now: Moment) {
        let age = self.marked.map_or(Duration::MAX, |marked| now.mono.since(marked));
        let affordable = self.marks * MARK_BYTES < newest.len + INDEX_ALLOWANCE;
        if age >= COARSE || (affordable && (age >= FINE || self.overtaken)) {
            let path = segment::times_path(dir, self.stream, newest.start);
            if times::write(&path, self.marks, Mark { offset: self.end, time: now.wall }).is_ok() {
                (self.marks, self.marked, self.overtaken) = (self.marks + 1, Some(now.mono), false);
            }
        }
    }

    /// Counts bytes as dropped. An empty segment needs no block, so even a full disk can often record the new length.
    fn skip(&mut self, dir: &Path, count: u64) {
        self.end += count;
        let stale = self.segments.back().copied().filter(|newest| newest.len == 0);
        let _ = self.newest(dir, 1);
        if let Some(stale) = stale {
            self.segments.retain(|segment| *segment != stale);
            self.remove(dir, stale);
        }
    }
}
