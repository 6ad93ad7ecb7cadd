//! What gives way near the descriptor limit. Runs and the daemon come first; attached clients and
//! commands are disconnected for them, and connect again by themselves.

use std::time::Duration;

use super::Keeper;
use super::room::{self, Margin};
use super::run::Run;
use crate::lifecycle::RunId;
use crate::protocol::keeper::Descriptors;

/// The longest that a launch near the limit keeps the keeper waiting for its `exec`.
const EXEC_WAIT: Duration = Duration::from_millis(50);

impl Keeper {
    /// Takes a new connection. It is never refused for lack of room, because it may be the next daemon's.
    pub(super) fn accept(&mut self) {
        let Some(mut socket) = self.peers.accept() else {
            return;
        };
        if Margin::Connection.excludes(&socket) {
            // One of them may have said `Hello` and not been heard yet.
            self.peers.guests().collect::<Vec<_>>().into_iter().for_each(|guest| self.serve(guest));
            self.free_descriptor();
            room::lower(&mut socket);
        }
        self.peers.admit(socket);
    }

    /// Moves a new run's descriptors out of the margin if anything can give way, and says whether the limit is near.
    pub(super) fn make_room(&mut self, descriptors: &mut Descriptors) -> bool {
        if !Margin::Viewer.excludes_any(descriptors) {
            return false;
        }
        self.observe_launches();
        for fd in descriptors.values_mut() {
            room::lower(fd);
            while Margin::Run.excludes(&*fd) && self.free_descriptor() {
                room::lower(fd);
            }
        }
        true
    }

    /// Until its `exec`, a run takes one more descriptor than the daemon counts for it. So near the
    /// limit, a burst of launches is carried out one at a time.
    pub(super) fn settle_launches(&mut self, latest: RunId) {
        self.runs.get(&latest).inspect(|run| run.process.await_exec(EXEC_WAIT));
        self.observe_launches();
    }

    fn observe_launches(&mut self) {
        let undecided = self.runs.iter().filter(|(_, run)| run.process.is_undecided()).map(|(id, _)| *id);
        undecided.collect::<Vec<_>>().into_iter().for_each(|id| self.with_run(id, Run::observe));
    }

    /// Closes a connection that no run needs, and says whether there was one.
    fn free_descriptor(&mut self) -> bool {
        if self.parting.pop_first().is_some() || self.runs.values_mut().any(|run| run.drop_viewer()) {
            return true;
        }
        let oldest = self.peers.guests().next();
        oldest.map(|guest| self.peers.close(guest)).is_some()
    }
}
