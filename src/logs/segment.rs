//! The files of one stream, and their names.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::api::Stream;

/// A stretch of a stream that is in one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub start: u64,
    pub len: u64,
}

impl Segment {
    pub fn end(&self) -> u64 {
        self.start + self.len
    }
}

pub fn data_path(dir: &Path, stream: Stream, start: u64) -> PathBuf {
    dir.join(format!("{stream}.{start:020}"))
}

pub fn times_path(dir: &Path, stream: Stream, start: u64) -> PathBuf {
    dir.join(format!("{stream}.{start:020}.times"))
}

/// Opens a file for writing at given positions, since `splice` refuses one that appends.
pub fn open_for_writing(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// None for a file that is not there: it was rotated away, or was never needed.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// A stream's segments, oldest first.
pub fn list(dir: &Path, stream: Stream) -> io::Result<Vec<Segment>> {
    let prefix = format!("{stream}.");
    let mut starts = Vec::new();
    for entry in if_present(fs::read_dir(dir))?.into_iter().flatten() {
        let name = entry?.file_name();
        starts.extend(name.to_str().and_then(|name| name.strip_prefix(&prefix)?.parse::<u64>().ok()));
    }
    starts.sort_unstable();
    // Sizes are read after all the names: a segment that has a successor is complete by then.
    let mut segments = Vec::with_capacity(starts.len());
    for start in starts {
        let found = if_present(fs::metadata(data_path(dir, stream, start)))?;
        segments.extend(found.map(|found| Segment { start, len: found.len() }));
    }
    Ok(segments)
}
