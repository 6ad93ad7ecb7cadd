//! What the daemon may hold at one time: descriptors, and the bytes of request bodies.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{Resource, getrlimit};

use crate::api::limits::CONNECTIONS;
use crate::api::{Code, Result};

/// Descriptors that nothing may lease: the daemon's own, those that it opens for a moment to stop, read or hand over a
/// run, and the connections that it is refusing.
const RESERVED: usize = 56;
/// Descriptors that no run may lease: this many for requests that wait, and as many again for those that do not.
/// A daemon that is full can so still be watched, and be told to stop something.
const FOR_REQUESTS: usize = 16;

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

/// How long a request will hold descriptors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Term {
    Short,
    Long,
}

/// The budget of descriptors. Its limit is read each time, since `prlimit` can change it.
#[derive(Clone, Debug, Default)]
pub struct Descriptors {
    shared: Budget,
    /// By [`Term`]. These are apart, so that they are there even when the limit was lowered under the runs.
    for_requests: [Budget; 2],
}

fn limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

impl Descriptors {
    /// For what only saves time. It is given while most of a large budget is free.
    pub fn lease_spare(&self, amount: usize) -> Option<Lease> {
        self.shared.lease(amount, limit().saturating_sub(2 * CONNECTIONS) / 2)
    }

    pub fn lease_for_run(&self, amount: usize) -> Result<Lease> {
        let limit = limit();
        self.shared.lease(amount, limit.saturating_sub(RESERVED + 2 * FOR_REQUESTS)).ok_or_else(|| {
            Code::AtCapacity.error(format!(
                "runs and clients are using the daemon's limit of {limit} open files; end some, or raise the hard limit"
            ))
        })
    }

    pub fn lease(&self, amount: usize, term: Term) -> Result<Lease> {
        self.lease_for_run(amount)
            .or_else(|full| self.for_requests[term as usize].lease(amount, FOR_REQUESTS).ok_or(full))
    }

    pub fn count(&self, amount: usize) -> Lease {
        self.shared.count(amount)
    }
}
