//! Reading one stream while it is written and rotated.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::segment::{self, Segment, if_present};
use super::times::{self, Mark};
use crate::api::{Stream, Time};

/// The most bytes in a chunk.
const READ_SIZE: u64 = 128 << 10;

/// Bytes that follow one another in a stream.
#[derive(Debug, PartialEq, Eq)]
pub struct Chunk {
    /// The offset of the first. It is past the one asked for when bytes were dropped.
    pub offset: u64,
    pub bytes: Vec<u8>,
}

/// One stream of one run.
#[derive(Debug)]
pub struct Reader {
    dir: PathBuf,
    stream: Stream,
    open: Option<Open>,
}

/// The segment that was read last. It stays readable when it is rotated away.
#[derive(Debug)]
struct Open {
    start: u64,
    data: File,
    index: Option<File>,
    marks: Vec<Mark>,
}

impl Reader {
    pub fn new(dir: PathBuf, stream: Stream) -> Self {
        Self { dir, stream, open: None }
    }

    /// The offset after the last byte that the log knows of.
    pub fn end(&self) -> io::Result<u64> {
        Ok(self.segments()?.last().map_or(0, Segment::end))
    }

    /// The first bytes that are kept at or after `offset`; none if there are none yet.
    pub fn read(&mut self, offset: u64) -> io::Result<Option<Chunk>> {
        let Some((open, offset, available)) = self.seek(offset)? else {
            return Ok(None);
        };
        open.read(offset, available).map(Some)
    }

    /// As [`Self::read`], for bytes that were read from the run at one time.
    pub fn read_timed(&mut self, offset: u64) -> io::Result<Option<(Time, Chunk)>> {
        let Some((open, offset, available)) = self.seek(offset)? else {
            return Ok(None);
        };
        let (time, until) = open.time_at(offset)?;
        Ok(Some((time, open.read(offset, available.min(until - offset))?)))
    }

    /// When the first byte that is kept at or after `offset` was read.
    pub fn time_at(&mut self, offset: u64) -> io::Result<Option<Time>> {
        self.seek(offset)?.map(|(open, offset, _)| Ok(open.time_at(offset)?.0)).transpose()
    }

    /// The offset from which all bytes that are kept were read at or after `time`.
    pub fn offset_since(&mut self, time: Time) -> io::Result<u64> {
        for segment in self.segments()?.iter().rev().filter(|segment| segment.len > 0) {
            let Some(open) = self.open(segment.start)? else { break };
            let (first, _) = open.time_at(segment.start)?;
            open.load_marks()?;
            match open.marks.iter().rposition(|mark| mark.time < time) {
                Some(older) => return Ok(open.marks.get(older + 1).map_or(segment.end(), |mark| mark.offset)),
                None if first < time => return Ok(segment.end()),
                None => {}
            }
        }
        Ok(0)
    }

    /// The last bytes that are kept before `offset`.
    pub fn read_before(&mut self, offset: u64) -> io::Result<Option<Chunk>> {
        let start = match &self.open {
            Some(open) if open.start < offset && offset <= open.end()? => Some(open.start),
            _ => self.segments()?.iter().rfind(|it| it.start < offset && it.len > 0).map(|it| it.start),
        };
        let Some(open) = start.map(|start| self.open(start)).transpose()?.flatten() else {
            return Ok(None);
        };
        let end = offset.min(open.end()?);
        let from = end.saturating_sub(READ_SIZE).max(open.start);
        open.read(from, end - from).map(Some)
    }

    fn segments(&self) -> io::Result<Vec<Segment>> {
        segment::list(&self.dir, self.stream)
    }

    /// The segment with the first kept byte at or after `offset`, that byte's offset, and how many follow it there.
    fn seek(&mut self, offset: u64) -> io::Result<Option<(&mut Open, u64, u64)>> {
        let mut from = offset;
        let end = loop {
            if let Some(open) = self.open.as_ref().filter(|open| open.start <= from) {
                let end = open.end()?;
                if from < end {
                    break end;
                }
            }
            // A listing can miss a segment that is created meanwhile, so a gap counts only if it is seen twice.
            let next = || Ok::<_, io::Error>(self.segments()?.into_iter().find(|it| it.len > 0 && it.end() > offset));
            let found = match next()? {
                Some(found) if found.start > offset => next()?,
                found => found,
            };
            let Some(found) = found else { return Ok(None) };
            from = offset.max(found.start);
            self.open(found.start)?;
        };
        Ok(self.open.as_mut().map(|open| (open, from, end - from)))
    }

    fn open(&mut self, start: u64) -> io::Result<Option<&mut Open>> {
        if self.open.as_ref().is_none_or(|open| open.start != start) {
            let index = if_present(File::open(segment::times_path(&self.dir, self.stream, start)))?;
            let data = if_present(File::open(segment::data_path(&self.dir, self.stream, start)))?;
            self.open = data.map(|data| Open { start, data, index, marks: Vec::new() });
        }
        Ok(self.open.as_mut())
    }
}

impl Open {
    fn end(&self) -> io::Result<u64> {
        Ok(self.start + self.data.metadata()?.len())
    }

    fn read(&self, offset: u64, most: u64) -> io::Result<Chunk> {
        let mut bytes = vec![0; most.min(READ_SIZE) as usize];
        self.data.read_exact_at(&mut bytes, offset - self.start)?;
        Ok(Chunk { offset, bytes })
    }

    fn load_marks(&mut self) -> io::Result<()> {
        if let Some(index) = &self.index {
            self.marks.extend(times::read(index, self.marks.len())?);
        }
        Ok(())
    }

    /// The time of a byte, and the offset where the next time begins.
    fn time_at(&mut self, offset: u64) -> io::Result<(Time, u64)> {
        if self.marks.last().is_none_or(|last| last.offset <= offset) {
            self.load_marks()?;
        }
        let after = self.marks.partition_point(|mark| mark.offset <= offset);
        let time = match self.marks.get(after.saturating_sub(1)) {
            Some(mark) => mark.time,
            // The disk had no room for an index.
            None => Time(self.data.metadata()?.modified()?.try_into().map_err(io::Error::other)?),
        };
        Ok((time, self.marks.get(after).map_or(u64::MAX, |next| next.offset.max(offset + 1))))
    }
}
