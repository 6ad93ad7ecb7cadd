//! Runs' output on disk. Later versions must be able to open this format.
//!
//! A run's directory is made at its first output. A stream in it is a series of segments:
//!
//! - `stdout.00000000000000004096` holds raw bytes, the first of which is byte 4096 of the stream.
//! - `stdout.00000000000000004096.times` says when they were read; see [`times`].
//!
//! Offsets count dropped bytes too, so whatever no segment covers is a known gap.

mod driver;
mod merged;
mod reader;
mod room;
mod segment;
mod series;
#[cfg(test)]
mod tests;
mod times;
mod writer;

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

pub use driver::Driver;
pub use merged::Merged;
pub use reader::{Chunk, Reader};
pub use room::Room;
pub use writer::{Flow, Writer};

use crate::api::Stream;
use crate::protocol::keeper::Progress;

/// Makes a run's directory, for this user alone.
pub fn create_dir(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

/// The bytes of both streams that were read and are no longer in the log.
pub fn dropped_bytes(dir: &Path, progress: &Progress) -> u64 {
    let dropped = |stream, read: u64| {
        let segments = segment::list(dir, stream).unwrap_or_default();
        let end = segments.last().map_or(0, segment::Segment::end).max(read);
        end.saturating_sub(segments.iter().map(|segment| segment.len).sum())
    };
    dropped(Stream::Stdout, progress.stdout_bytes) + dropped(Stream::Stderr, progress.stderr_bytes)
}
