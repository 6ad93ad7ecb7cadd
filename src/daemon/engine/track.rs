//! Processes that vigil did not launch.

use std::path::Path;

use super::Engine;
use super::entry::Role;
use super::launch::find_living;
use crate::api::{Code, Result, Track};
use crate::daemon::caller::Caller;
use crate::daemon::validate;
use crate::lifecycle::{Observation, RunId};
use crate::linux::{clock, process};
use crate::store::{Origin, Record};

impl Engine {
    /// The run of the process, and whether it is new.
    pub fn track(&mut self, track: &Track, caller: Caller) -> Result<(RunId, bool)> {
        validate::identity(track.name.as_deref(), &track.labels)?;
        self.confine(self.run_of(caller)?, None, "track a process")?;
        let (main, pidfd) = find_living(track.pid, "the process to track")?;
        if [Some(std::process::id()), self.keeper().map(|keeper| keeper.pid)].contains(&Some(main.pid)) {
            return Err(Code::Invalid.error(format!("process {} is vigil's own, and cannot be tracked", main.pid)));
        }
        let is_same = |record: &&Record| {
            record.origin == Origin::Tracked
                && record.main == Some(main)
                && track.name.as_ref().is_none_or(|name| *name == record.name)
        };
        if let Some(record) =
            self.runs.values().filter(|entry| entry.is_live()).map(|entry| &entry.record).find(is_same)
        {
            return Ok((record.id, false));
        }
        if let Some(holder) = self.holder_of(track.name.as_deref())? {
            return Err(Code::AgentBusy
                .error(format!("what is left of run {holder} is being ended; wait for it, then track again")));
        }
        self.check_room(&track.labels)?;
        let command = process::describe(main.pid)
            .map(crate::api::Process::from)
            .map(|process| process.command)
            .unwrap_or_default();
        let program = command.first().map_or(Path::new(""), AsRef::as_ref);
        let blank = self.new_record(track.name.as_deref(), program, Origin::Tracked, self.default_policy())?;
        let mut record = Record { command, labels: track.labels.clone(), main: Some(main), ..blank };
        // It was never `starting`, so its first event says `running`.
        record.life.step(Observation::Executed, clock::now());
        let id = self.insert(record, None, None)?;
        self.watch_process(id, Role::Main, pidfd);
        self.check_main(id);
        self.settle().map(|()| (id, true))
    }
}
