//! An agent's next run: on request, or as the replacement that its restart policy asks for.

use super::Engine;
use super::entry::Entry;
use super::launch::{Setting, find_living};
use super::ledger::RETRY;
use super::sensors::Timer;
use crate::api::{Code, Result};
use crate::lifecycle::{RunId, State};
use crate::linux::process::Identity;
use crate::protocol::keeper::Descriptors;
use crate::store::Declared;

fn is_alive(process: &Identity) -> bool {
    matches!(process.open(), Ok(Some(pidfd)) if !pidfd.has_ended().unwrap_or(true))
}

impl Engine {
    /// The launch that makes the next run of `id`'s agent, with the same parent and owner while they live.
    pub fn relaunch_of(&self, id: RunId) -> Result<Declared> {
        let record = self.record(id)?;
        let Some(mut declared) = self.store.declared(&record.name)? else {
            let why = "it was tracked, run by `vigil exec` or adopted from its cgroup; use `vigil run --name`";
            return Err(Code::Unsupported.error(format!("vigil does not know how to launch {}: {why}", record.name)));
        };
        let parent = record.parent.filter(|parent| self.entry(*parent).is_some_and(Entry::is_live));
        declared.launch.parent = parent.map(|parent| parent.to_string());
        declared.launch.no_parent = parent.is_none();
        declared.launch.background &= parent.is_some();
        declared.launch.owner =
            record.owner.filter(|owner| record.boot == self.boot && is_alive(owner)).map(|owner| owner.pid);
        Ok(declared)
    }

    /// Launches each replacement that is due and can start. Says whether that changed anything.
    pub(super) fn replace_due(&mut self) -> bool {
        if self.due.is_empty() || self.closing || self.journal.error.is_some() {
            return false;
        }
        let mut changed = false;
        for id in std::mem::take(&mut self.due) {
            match self.replace(id) {
                Ok(launched) => changed |= launched,
                // The end of another run makes room, and leads here again.
                Err(error) if matches!(error.code, Code::AtCapacity | Code::AgentLive) => drop(self.due.insert(id)),
                Err(error)
                    if matches!(error.code, Code::NotRunning | Code::NotFound | Code::Unsupported | Code::Invalid) =>
                {
                    tracing::warn!(run = %id, %error, "its restart is cancelled");
                    self.retire(id);
                    changed = true;
                }
                Err(_) => {
                    self.due.insert(id);
                    self.set_timer(Timer::Commit, RETRY);
                }
            }
        }
        changed
    }

    /// Launches the replacement of `id`, unless that was cancelled meanwhile.
    fn replace(&mut self, id: RunId) -> Result<bool> {
        let Some((record, replacement)) =
            self.entry(id).and_then(|entry| Some((&entry.record, entry.record.life.replacement()?)))
        else {
            return Ok(false);
        };
        if record.draining || self.ancestors(id).any(|above| above.record.life.state() == State::Paused) {
            return Err(Code::AgentLive.error("its cgroup is not empty, or its parent is paused"));
        }
        if self.store.latest_run(&record.name)? != Some(id) {
            return Err(Code::NotRunning.error("its agent has a newer run"));
        }
        let declared = self.relaunch_of(id)?;
        self.check_launch(&declared.launch)?;
        if record.owner.is_some() && declared.launch.owner.is_none() {
            return Err(Code::NotFound.error("its owner has died"));
        }
        let owner = declared.launch.owner.map(|pid| find_living(pid, "the owner")).transpose()?;
        let setting = Setting { parent: record.parent, owner, client: None, streak: replacement.streak };
        let new = self.admit(&declared, setting, None)?;
        self.metrics.restarts += 1;
        self.spawn(new, &declared.launch, Descriptors::new());
        Ok(true)
    }
}
