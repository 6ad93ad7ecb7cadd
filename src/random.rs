//! The one source of ids, keys and jitter.

use std::hash::{BuildHasher, RandomState};

/// 64 unpredictable bits. The standard hasher's keys come from the system's entropy once, so this cannot fail later.
pub fn bits() -> u64 {
    RandomState::new().hash_one(())
}
