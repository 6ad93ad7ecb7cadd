//! A segment's time index: a row of 16-byte marks, each a little-endian `u64` offset in the stream
//! and an `i64` of microseconds since the Unix epoch. A byte has the time of the last mark at or before it.

use std::fs;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::segment;
use crate::api::Time;

pub const MARK_BYTES: u64 = 16;

/// When the bytes from `offset` on were read.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub offset: u64,
    pub time: Time,
}

/// Writes mark number `place`, over any half of one that a full disk left there.
pub fn write(path: &Path, place: u64, mark: Mark) -> io::Result<()> {
    let bytes = [mark.offset.to_le_bytes(), mark.time.as_micros().to_le_bytes()];
    segment::open_for_writing(path)?.write_all_at(bytes.as_flattened(), place * MARK_BYTES)
}

pub fn count(path: &Path) -> io::Result<u64> {
    Ok(segment::if_present(fs::metadata(path))?.map_or(0, |found| found.len() / MARK_BYTES))
}

/// The marks from number `place` on.
pub fn read(file: &fs::File, place: usize) -> io::Result<Vec<Mark>> {
    let from = place as u64 * MARK_BYTES;
    let mut bytes = vec![0; file.metadata()?.len().saturating_sub(from) as usize];
    file.read_exact_at(&mut bytes, from)?;
    let (fields, _) = bytes.as_chunks::<8>();
    let mark = |&[offset, micros]: &[[u8; 8]; 2]| Mark {
        offset: u64::from_le_bytes(offset),
        time: Time::from_micros(i64::from_le_bytes(micros)),
    };
    Ok(fields.as_chunks().0.iter().map(mark).collect())
}
