//! Counts the times that something was done to vigil, so that the oracle can ask whether an agent lived through one.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// The count rises as a spell begins and as it ends, so it is odd during one. Spells of one kind do not overlap.
#[derive(Default)]
pub struct Spells(AtomicU64);

/// Dropping it ends the spell.
pub struct Spell<'a>(&'a Spells);

impl Spells {
    pub fn begin(&self) -> Spell<'_> {
        self.0.fetch_add(1, SeqCst);
        Spell(self)
    }

    /// A mark for [`Self::any_since`].
    pub fn mark(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn any_since(&self, mark: u64) -> bool {
        mark % 2 == 1 || self.mark() != mark
    }
}

impl Drop for Spell<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_add(1, SeqCst);
    }
}
