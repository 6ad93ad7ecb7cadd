//! What the daemon may hold at one time: descriptors, and the bytes of request bodies.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{Resource, getrlimit};

use crate::api::{Code, Result};

/// Descriptors that nothing may lease: the daemon's own, those that it opens for a moment to stop, read or hand over a
/// run, and the connections that it is refusing.
const RESERVED: usize = 56;
/// Descriptors that only short requests may lease, so that a full daemon can still be told to stop something.
const FOR_SHORT_REQUESTS: usize = 16;

/// A count of something that is in use.
#[derive(Clone, Debug, Default)]
pub struct Budget(Arc<AtomicUsize>);

/// A share of a [`Budget`], which is given back when this is dropped.
#[derive(Debug)]
pub struct Lease {
    budget: Budget,
    amount: usize,
}

impl Budget {
    /// None if more than `limit` would then be in use.
    pub fn lease(&self, amount: usize, limit: usize) -> Option<Lease> {
        (self.0.load(Ordering::Relaxed) + amount <= limit).then(|| self.count(amount))
    }

    /// For what is in use already, and so cannot be refused.
    pub fn count(&self, amount: usize) -> Lease {
        self.0.fetch_add(amount, Ordering::Relaxed);
        Lease { budget: self.clone(), amount }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.amount, Ordering::Relaxed);
    }
}

/// How long descriptors will be held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Term {
    Short,
    Long,
}

/// The budget of descriptors. Its limit is read each time, since `prlimit` can change it.
#[derive(Clone, Debug, Default)]
pub struct Descriptors {
    shared: Budget,
    /// It is apart, so that it is there even when the limit was lowered under the runs.
    for_short_requests: Budget,
}

impl Descriptors {
    pub fn lease(&self, amount: usize, term: Term) -> Result<Lease> {
        let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
        let shared = self.shared.lease(amount, limit.saturating_sub(RESERVED + FOR_SHORT_REQUESTS));
        let kept = || self.for_short_requests.lease(amount, if term == Term::Short { FOR_SHORT_REQUESTS } else { 0 });
        shared.or_else(kept).ok_or_else(|| {
            Code::AtCapacity.error(format!(
                "runs and clients are using the daemon's limit of {limit} open files; end some, or raise the hard limit"
            ))
        })
    }

    pub fn count(&self, amount: usize) -> Lease {
        self.shared.count(amount)
    }
}
