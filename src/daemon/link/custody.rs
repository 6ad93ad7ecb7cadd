//! Which runs the keeper holds, and the daemon's duplicates of their streams, from which a new keeper takes over.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::SharedFd;
use crate::api::Descriptor;
use crate::daemon::stdio;
use crate::lifecycle::RunId;
use crate::protocol::keeper::Descriptors;

/// What the keeper has to do with a run that it holds, or should.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Custody {
    /// It has not said yet whether it holds the run, or is still to be given it.
    #[default]
    Unsettled,
    /// It is yet to report the main process's end.
    Watching,
    /// It has nothing more to report.
    Reported,
    /// It has been told to let go.
    Released,
}

#[derive(Default)]
pub struct Holdings(HashMap<RunId, (Custody, BTreeMap<Descriptor, Arc<OwnedFd>>)>);

impl Holdings {
    /// None means that the run's log is complete, or that it never had one.
    pub fn custody(&self, run: RunId) -> Option<Custody> {
        self.0.get(&run).map(|(custody, _)| *custody)
    }

    /// Whether a keeper has all of the run's streams, or is done with them.
    pub fn is_settled(&self, run: RunId) -> bool {
        self.custody(run) != Some(Custody::Unsettled)
    }

    pub fn set(&mut self, run: RunId, custody: Custody) {
        self.0.entry(run).or_default().0 = custody;
    }

    pub fn forget(&mut self, run: RunId) {
        self.0.remove(&run);
    }

    pub fn retain(&mut self, wanted: impl Fn(RunId) -> bool) {
        self.0.retain(|run, _| wanted(*run));
    }

    /// Keeps vigil's ends among `descriptors`, and gives all of them for a message.
    pub fn share(&mut self, run: RunId, descriptors: Descriptors) -> Vec<(Descriptor, SharedFd)> {
        let all: Vec<_> = descriptors.into_iter().map(|(end, fd)| (end, Arc::new(fd))).collect();
        self.0.entry(run).or_default().1 = all.iter().filter(|(end, _)| stdio::is_ours(*end)).cloned().collect();
        all.into_iter().map(|(end, fd)| (end, fd as SharedFd)).collect()
    }

    /// Keeps a keeper's duplicates, unless the daemon has its own: two sets would pass the budget.
    pub(super) fn take_duplicates(&mut self, run: RunId, descriptors: Descriptors) {
        if self.streams(run).next().is_none() {
            self.share(run, descriptors);
        }
    }

    pub fn streams(&self, run: RunId) -> impl Iterator<Item = (Descriptor, SharedFd)> {
        self.0.get(&run).into_iter().flat_map(|(_, streams)| streams).map(|(end, fd)| (*end, fd.clone() as SharedFd))
    }

    /// Closes the daemon's duplicate of one end, so that the run sees it close when the keeper closes its own.
    pub fn close(&mut self, run: RunId, end: Descriptor) {
        self.0.get_mut(&run).map(|(_, streams)| streams.remove(&end));
    }
}
