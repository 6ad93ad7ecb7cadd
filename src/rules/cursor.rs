//! Whose reading moves the cursor at which a run's next driver begins.
//!
//! A request shows that it is the driver's with the number of the claim. Clients that send none are told from onlookers
//! and from earlier drivers by their process.

use crate::lifecycle::Identity;

/// The last claim of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claimed {
    /// 0 if there has been none.
    pub writer: u64,
    /// The process that made it, where that is known.
    pub claimant: Option<Identity>,
}

impl Claimed {
    /// Whether a read with no number takes what it is sent. A driver resumes at an offset, and an onlooker need not.
    pub fn read_takes(self, caller: Option<Identity>, has_offset: bool) -> bool {
        self.writer == 0 || has_offset && (self.claimant.is_none() || self.claimant == caller)
    }

    /// Whether a receipt with no number counts. A driver may send it from a new process, as a script does with curl.
    /// A process that is older than the claimant is one that the claim replaced.
    pub fn receipt_counts(self, caller: Option<Identity>) -> bool {
        self.claimant.zip(caller).is_none_or(|(claimant, caller)| caller.born_by >= claimant.born_by)
    }
}
