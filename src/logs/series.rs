//! The segments of one stream as it is written: beginning them, dating them and removing the oldest.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::Duration;

use super::room::{Room, Share};
use super::segment::{self, Segment};
use super::times::{self, MARK_BYTES, Mark};
use crate::api::Stream;
use crate::backoff::may_pass;
use crate::lifecycle::{Moment, Mono};

/// The cap is spread over this many segments, so a rotation drops that share of it.
const SEGMENTS: u64 = 8;
/// Shorter segments cost more to create than to fill. Only a cap below twice this gets them.
const SEGMENT_MIN: u64 = 64 << 10;
/// A reader holds the index of one segment in memory.
const SEGMENT_MAX: u64 = 16 << 20;
/// What a segment takes besides its bytes: the last block of each of its two files, and one of the directory.
const SEGMENT_OVERHEAD: u64 = 3 * 4096;
/// Output gets a new time this often, as long as the index is no larger than its segment and this allowance.
const FINE: Duration = Duration::from_millis(1);
const INDEX_ALLOWANCE: u64 = 4096;
/// Output gets a new time this often, whatever the index's size.
const COARSE: Duration = Duration::from_secs(1);

/// How much of a stream is kept.
#[derive(Clone, Copy, Debug)]
pub struct Cap {
    pub bytes: u64,
    /// No byte is dropped before it is taken.
    pub lossless: bool,
}

impl Cap {
    fn segment_size(self) -> u64 {
        (self.bytes / SEGMENTS).clamp((self.bytes / 2).clamp(1, SEGMENT_MIN), SEGMENT_MAX)
    }
}

#[derive(Debug)]
pub struct Series {
    stream: Stream,
    segments: VecDeque<Segment>,
    /// Whether `segments` has been read from the disk.
    loaded: bool,
    pub(super) share: Share,
    /// The offset of the next byte.
    pub end: u64,
    /// A reader has every byte before this offset.
    pub taken: u64,
    /// How many marks the newest segment has, and when it got the last.
    marks: u64,
    marked: Option<Mono>,
    /// The other stream was written since the last mark, so only a new mark can tell their order.
    pub overtaken: bool,
}

impl Series {
    pub fn new(stream: Stream, room: &Room, end: u64, taken: u64) -> Self {
        let (segments, share) = (VecDeque::new(), Share::of(room));
        Self { stream, segments, loaded: false, share, end, taken, marks: 0, marked: None, overtaken: false }
    }

    pub fn is_loaded(&self) -> bool {
        self.loaded
    }

    /// Finds what an earlier keeper wrote. Writing without that would overwrite it.
    pub fn load(&mut self, dir: &Path) -> io::Result<()> {
        self.segments = segment::list(dir, self.stream)?.into();
        if let Some(newest) = self.segments.back() {
            self.marks = times::count(&segment::times_path(dir, self.stream, newest.start))?;
            self.end = self.end.max(newest.end());
        }
        self.loaded = true;
        Ok(())
    }

    /// The size of the segments that a reader has not taken all of.
    pub fn untaken(&self) -> u64 {
        self.segments.iter().filter(|segment| segment.end() > self.taken).map(|segment| segment.len).sum()
    }

    /// Has `write` put between one and `wanted` bytes at a position in the newest segment.
    /// A disk that has no room for logs is `StorageFull` with no errno, which does not pass by waiting.
    pub fn store(
        &mut self,
        dir: &Path,
        cap: Cap,
        now: Moment,
        wanted: usize,
        write: impl FnOnce(&File, u64, usize) -> io::Result<usize>,
    ) -> io::Result<()> {
        let stored = self.newest(dir, cap.segment_size()).and_then(|(file, newest)| {
            let below_cap = self.rotate(dir, cap)?.min(cap.segment_size() - newest.len);
            let most = below_cap.min(self.share.available(dir)?).min(wanted as u64);
            if most == 0 {
                return Err(io::ErrorKind::StorageFull.into());
            }
            self.mark(dir, newest, now)?;
            let written = write(&file, newest.len, most as usize)? as u64;
            if written == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            self.share.spend(written);
            self.share.spend_shared(if newest.len == 0 { SEGMENT_OVERHEAD } else { 0 });
            self.end += written;
            self.segments.pop_back();
            self.segments.push_back(Segment { start: newest.start, len: newest.len + written });
            Ok(())
        });
        stored.map_err(|error| {
            let existing = || dir.ancestors().find(|dir| dir.exists()).unwrap_or(dir);
            let full = error.raw_os_error() == Some(libc::ENOSPC) && matches!(self.share.measure(existing()), Ok(0));
            if full { io::ErrorKind::StorageFull.into() } else { error }
        })
    }

    /// The segment that takes the next byte, begun if the last one is full or a gap follows it.
    fn newest(&mut self, dir: &Path, size: u64) -> io::Result<(File, Segment)> {
        let open = |start| segment::open_for_writing(&segment::data_path(dir, self.stream, start));
        let last = self.segments.back().copied();
        let unfinished = last.filter(|last| last.end() == self.end && last.len < size);
        let mut newest = unfinished.unwrap_or(Segment { start: self.end, len: 0 });
        let opened = if last.is_some() { segment::if_present(open(newest.start))? } else { None };
        let file = match opened {
            Some(file) => file,
            // This is the first output, or someone deleted the directory.
            None => {
                self.segments.clear();
                newest = Segment { start: self.end, len: 0 };
                super::create_dir(dir)?;
                open(newest.start)?
            }
        };
        if self.segments.back() != Some(&newest) {
            self.segments.push_back(newest);
            (self.marks, self.marked) = (0, None);
        }
        Ok((file, newest))
    }

    /// Removes the oldest segments until the cap has room, and says how much. The newest always
    /// stays, because its name is the record of how long the stream is.
    fn rotate(&mut self, dir: &Path, cap: Cap) -> io::Result<u64> {
        loop {
            let kept: u64 = self.segments.iter().map(|segment| segment.len).sum();
            if kept < cap.bytes {
                return Ok(cap.bytes - kept);
            }
            let oldest = self.segments[0];
            if self.segments.len() == 1 || (cap.lossless && oldest.end() > self.taken) {
                return Ok(u64::MAX);
            }
            self.remove(dir, oldest)?;
            self.share.set_freed(oldest.len);
        }
    }

    /// Fails only if another try may work. A file that can never be removed is left to go with its run.
    fn remove(&mut self, dir: &Path, segment: Segment) -> io::Result<()> {
        for path in [segment::times_path, segment::data_path] {
            fs::remove_file(path(dir, self.stream, segment.start))
                .or_else(|error| if may_pass(&error) { Err(error) } else { Ok(()) })?;
        }
        self.segments.retain(|kept| *kept != segment);
        Ok(())
    }

    /// Writes the time before the bytes that it dates, so that a reader never finds those without it.
    fn mark(&mut self, dir: &Path, newest: Segment, now: Moment) -> io::Result<()> {
        let age = self.marked.map_or(Duration::MAX, |marked| now.mono.since(marked));
        let affordable = self.marks * MARK_BYTES < newest.len + INDEX_ALLOWANCE;
        if age >= COARSE || (affordable && (age >= FINE || self.overtaken)) {
            let path = segment::times_path(dir, self.stream, newest.start);
            times::write(&path, self.marks, Mark { offset: self.end, time: now.wall })?;
            self.share.spend_shared(MARK_BYTES);
            (self.marks, self.marked, self.overtaken) = (self.marks + 1, Some(now.mono), false);
        }
        Ok(())
    }

    /// Counts bytes as dropped. An empty segment needs no block, so even a full disk can often record the new length.
    pub fn skip(&mut self, dir: &Path, count: u64) {
        self.end += count;
        let stale = self.segments.back().copied().filter(|newest| newest.len == 0);
        if self.loaded
            && self.newest(dir, 1).is_ok()
            && let Some(stale) = stale
        {
            let _ = self.remove(dir, stale);
        }
    }
}
