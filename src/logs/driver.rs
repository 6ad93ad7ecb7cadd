//! Who drives a run, and how far its output has been taken. The file `driver` holds the
//! fields as little-endian `u64`s, so they outlast the daemon, the keeper and the run itself.

use std::fs;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::segment;
use crate::lifecycle::Identity;

const FILE: &str = "driver";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Driver {
    /// The number of the last claim, or 0.
    pub writer: u64,
    /// The first byte of stdout, and of stderr, that no reader has taken.
    pub taken: [u64; 2],
    /// The process that made the last claim.
    pub claimant: Option<Identity>,
}

impl Driver {
    pub fn load(dir: &Path) -> io::Result<Self> {
        let stored = segment::if_present(fs::read(dir.join(FILE)))?.unwrap_or_default();
        let field = |place: usize| stored.as_chunks().0.get(place).copied().map_or(0, u64::from_le_bytes);
        let claimant = (field(3) != 0).then(|| Identity { pid: field(3) as u32, born_by: field(4) });
        Ok(Self { writer: field(0), taken: [field(1), field(2)], claimant })
    }

    /// One write in place, which no kill can tear and which needs no new block after the first.
    pub fn store(&self, dir: &Path) -> io::Result<()> {
        let (pid, born_by) = self.claimant.map_or((0, 0), |claimant| (claimant.pid.into(), claimant.born_by));
        let fields = [self.writer, self.taken[0], self.taken[1], pid, born_by].map(u64::to_le_bytes);
        segment::open_for_writing(&dir.join(FILE))?.write_all_at(fields.as_flattened(), 0)
    }
}
