//! The bytes that all logs together may still write. The rest of the disk is kept for records.

use std::cell::Cell;
use std::io;
use std::path::Path;
use std::rc::Rc;

use crate::disk::Disk;

/// How many streams may have a wide pipe. The kernel gives small pipes to a user whose pipes add up to 64 MiB.
const WIDE_PIPES: u32 = 8;

/// One count, which its clones share. The disk is measured only when the count runs out.
#[derive(Clone, Debug, Default)]
pub struct Room(Rc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    /// What may be written before the disk is measured again.
    allowance: Cell<u64>,
    /// The sum of every [`Share::freed`].
    set_aside: Cell<u64>,
    wide_pipes: Cell<u32>,
}

/// One stream's access to the room.
#[derive(Debug)]
pub(super) struct Share {
    room: Rc<Shared>,
    /// What it freed by removing its own oldest segment. It may write that again even on a full disk.
    freed: u64,
    has_wide_pipe: bool,
}

impl Share {
    pub fn of(room: &Room) -> Self {
        Self { room: room.0.clone(), freed: 0, has_wide_pipe: false }
    }

    /// Says whether the stream's pipe may be widened now. That is at most once.
    pub fn take_wide_pipe(&mut self) -> bool {
        let taken = !self.has_wide_pipe && self.room.wide_pipes.get() < WIDE_PIPES;
        self.room.wide_pipes.set(self.room.wide_pipes.get() + u32::from(taken));
        self.has_wide_pipe |= taken;
        taken
    }

    /// The bytes that may be written in `dir` now.
    pub fn available(&self, dir: &Path) -> io::Result<u64> {
        match (self.freed, self.room.allowance.get()) {
            (0, 0) => self.measure(dir),
            (0, allowance) => Ok(allowance),
            (freed, _) => Ok(freed),
        }
    }

    /// Asks the disk how much any log may write.
    pub fn measure(&self, dir: &Path) -> io::Result<u64> {
        let disk = Disk::of(dir)?;
        // Other programs fill the disk unseen. With steps this small, logs still stop well above the floor.
        let step = disk.floor() / 2;
        self.room.allowance.set(disk.room_for_logs().saturating_sub(self.room.set_aside.get()).min(step));
        Ok(self.room.allowance.get())
    }

    pub fn spend(&mut self, bytes: u64) {
        self.spend_shared(bytes.saturating_sub(self.freed));
        self.set_freed(self.freed.saturating_sub(bytes));
    }

    pub fn spend_shared(&self, bytes: u64) {
        self.room.allowance.set(self.room.allowance.get().saturating_sub(bytes));
    }

    pub fn set_freed(&mut self, bytes: u64) {
        self.room.set_aside.set(self.room.set_aside.get() - self.freed + bytes);
        self.freed = bytes;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.set_freed(0);
        self.room.wide_pipes.set(self.room.wide_pipes.get() - u32::from(self.has_wide_pipe));
    }
}
