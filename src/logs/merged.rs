//! Both streams of a run as one sequence, in the order in which they were read.

use std::io;
use std::path::Path;

use super::{Chunk, Reader};
use crate::api::{LogRecord, LogsQuery, Stream, Time};

const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];

#[derive(Debug)]
pub struct Merged {
    readers: [Reader; 2],
    /// The next offset of each.
    pub offsets: [u64; 2],
}

impl Merged {
    /// Begins where `query` says, in streams whose lengths are `ends`.
    pub fn begin(dir: &Path, query: &LogsQuery, ends: [u64; 2]) -> io::Result<Self> {
        let mut readers = STREAMS.map(|stream| Reader::new(dir.into(), stream));
        let resumed = [query.stdout_offset, query.stderr_offset];
        let mut offsets = ends.map(|end| end.saturating_sub(query.tail_bytes.unwrap_or(end)));
        if let Some(since) = query.since {
            for (reader, offset) in readers.iter_mut().zip(&mut offsets) {
                *offset = reader.offset_since(since)?.max(*offset);
            }
        }
        if let Some(count) = query.tail.filter(|_| resumed.contains(&None)) {
            offsets = tail(&mut readers, offsets, ends, count)?;
        }
        Ok(Self { readers, offsets: [0, 1].map(|which| resumed[which].unwrap_or(offsets[which])) })
    }

    /// Whether nothing is left before `ends`.
    pub fn is_at(&self, ends: [u64; 2]) -> bool {
        self.offsets.iter().zip(ends).all(|(offset, end)| *offset >= end)
    }

    /// The next output or gap before `ends`.
    pub fn next(&mut self, ends: [u64; 2]) -> io::Result<Option<LogRecord>> {
        let which = match [0, 1].map(|which| self.offsets[which] < ends[which]) {
            [false, false] => return Ok(None),
            [true, true] => {
                usize::from(self.readers[1].time_at(self.offsets[1])? < self.readers[0].time_at(self.offsets[0])?)
            }
            [_, stderr] => usize::from(stderr),
        };
        let (stream, offset, end) = (STREAMS[which], self.offsets[which], ends[which]);
        Ok(Some(match self.readers[which].read_timed(offset)? {
            Some((time, Chunk { offset: first, mut bytes })) if first == offset => {
                bytes.truncate((end - offset).min(bytes.len() as u64) as usize);
                self.offsets[which] += bytes.len() as u64;
                LogRecord::Output { stream, offset, time, data: bytes.into() }
            }
            later => {
                self.offsets[which] = later.map_or(end, |(_, chunk)| chunk.offset.min(end));
                LogRecord::Dropped { stream, offset, bytes: self.offsets[which] - offset }
            }
        }))
    }
}

/// Where each stream's share of the last `count` lines begins. It reads no more than those lines and one more.
fn tail(readers: &mut [Reader; 2], floors: [u64; 2], ends: [u64; 2], count: u64) -> io::Result<[u64; 2]> {
    let mut starts = ends;
    if count == 0 {
        return Ok(starts);
    }
    let [stdout, stderr] = readers;
    let mut streams = [(stdout, floors[0]), (stderr, floors[1])].map(|(reader, floor)| Backwards::new(reader, floor));
    let mut earlier = [streams[0].line_before(ends[0])?, streams[1].line_before(ends[1])?];
    for left in (0..count).rev() {
        let which = usize::from(earlier[1] >= earlier[0]);
        let Some((_, start)) = earlier[which] else { break };
        starts[which] = start;
        if left > 0 {
            earlier[which] = streams[which].line_before(start)?;
        }
    }
    Ok(starts)
}

/// Walks one stream's lines from its end down to `floor`.
struct Backwards<'a> {
    reader: &'a mut Reader,
    floor: u64,
    /// What has been read and not yet searched.
    unsearched: Chunk,
}

impl<'a> Backwards<'a> {
    fn new(reader: &'a mut Reader, floor: u64) -> Self {
        Self { reader, floor, unsearched: Chunk { offset: u64::MAX, bytes: Vec::new() } }
    }

    /// The time and the start of the line that ends at `end`.
    fn line_before(&mut self, end: u64) -> io::Result<Option<(Option<Time>, u64)>> {
        if end <= self.floor {
            return Ok(None);
        }
        // The line's last byte may be its own newline.
        let start = self.newline_before(end - 1)?.map_or(0, |newline| newline + 1).max(self.floor);
        Ok(Some((self.reader.time_at(start)?, start)))
    }

    fn newline_before(&mut self, mut end: u64) -> io::Result<Option<u64>> {
        while end > self.floor {
            let Chunk { offset, bytes } = &mut self.unsearched;
            bytes.truncate(end.saturating_sub(*offset).min(bytes.len() as u64) as usize);
            if let Some(found) = bytes.iter().rposition(|&byte| byte == b'\n') {
                return Ok(Some(*offset + found as u64));
            }
            end = end.min(*offset);
            let Some(earlier) = self.reader.read_before(end)? else { break };
            self.unsearched = earlier;
        }
        Ok(None)
    }
}
