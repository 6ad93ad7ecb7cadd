//! How the free space of a home's file system is shared out: logs stop first, then new work, and records last.

use std::io;
use std::path::Path;

/// The most that is kept free for records. A file system below 256 MiB keeps a quarter of itself.
const RESERVE_MAX: u64 = 64 << 20;

/// A file system's bytes.
#[derive(Clone, Copy, Debug)]
pub struct Disk {
    size: u64,
    pub free: u64,
}

impl Disk {
    pub fn of(path: &Path) -> io::Result<Self> {
        let found = rustix::fs::statvfs(path)?;
        Ok(match found.f_blocks {
            // A file system with no fixed size, such as ramfs, reports none.
            0 => Self { size: u64::MAX, free: u64::MAX },
            blocks => Self { size: blocks * found.f_frsize, free: found.f_bavail * found.f_frsize },
        })
    }

    fn reserve(self) -> u64 {
        RESERVE_MAX.min(self.size / 4)
    }

    /// The bytes that logs may still take.
    pub fn room_for_logs(self) -> u64 {
        self.free.saturating_sub(self.reserve())
    }

    /// The free bytes below which new runs and items are refused, so that the ends of those that exist can be recorded.
    pub fn floor(self) -> u64 {
        self.reserve() / 2
    }
}
