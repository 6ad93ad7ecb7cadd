//! Reading: what clients are told of runs and of the daemon.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::Engine;
use super::entry::Entry;
use crate::api::{Code, Error, Result, Run, RunFilter, SELF_REF, Status, Usage};
use crate::daemon::caller::Caller;
use crate::lifecycle::{RunId, State};
use crate::linux::cgroup::group;
use crate::linux::process;
use crate::store::Record;

fn has_labels(labels: &BTreeMap<String, String>, wanted: &[String]) -> bool {
    wanted.iter().all(|wanted| match wanted.split_once('=') {
        Some((key, value)) => labels.get(key).is_some_and(|found| found == value),
        None => labels.contains_key(wanted),
    })
}

fn not_found(reference: &str) -> Error {
    let shown: String = reference.chars().take(200).collect();
    Code::NotFound.error(format!("there is no agent or run {shown:?}; see `vigil ps --all`"))
}

impl Engine {
    /// The run that an agent's name, a run's id or `@self` means.
    pub fn resolve(&self, reference: &str, caller: Caller) -> Result<RunId> {
        if reference == SELF_REF {
            return self
                .run_of(caller)?
                .ok_or_else(|| Code::NotFound.error("the caller is not inside a run of this home"));
        }
        match reference.parse() {
            Ok(id) => self.record(id).map(|_| id),
            Err(_) => self.store.latest_run(reference)?.ok_or_else(|| not_found(reference)),
        }
    }

    pub fn record(&self, id: RunId) -> Result<Cow<'_, Record>> {
        match self.entry(id) {
            Some(entry) => Ok(Cow::Borrowed(&entry.record)),
            None => self.store.run(id)?.map(Cow::Owned).ok_or_else(|| not_found(&id.to_string())),
        }
    }

    /// Whether all that is known of the run is committed.
    pub fn is_recorded(&self, id: RunId) -> bool {
        !self.journal.holds(id)
    }

    pub fn storage_error(&self) -> Option<&Error> {
        self.journal.error.as_ref()
    }

    /// What the run's own processes, and its whole tree, have used so far.
    pub(super) fn usage(&self, entry: &Entry) -> (Usage, Usage) {
        let Some(group) = entry.group() else {
            return (entry.record.usage, entry.record.tree_usage);
        };
        let tree = self.controllers.usage(group.dir()).into();
        // A daemon that started since may not know of subagents that have ended.
        let shared = entry.below.ever || entry.record.life.started.wall < self.started_at;
        (if shared { self.controllers.usage(&group.main()).into() } else { tree }, tree)
    }

    fn view_of(&self, record: &Record, archived: bool) -> Run {
        let Some(entry) = self.entry(record.id) else {
            return Run { archived, ..record.view() };
        };
        let mut run = Run { archived, unrecorded: !self.is_recorded(record.id), ..entry.record.view() };
        if run.state.is_live() {
            (run.usage, run.tree_usage) = self.usage(entry);
        } else if self.journal.holds_end_of(run.id) {
            // It is not running, and nobody may hear how it ended before that is committed.
            (run.state, run.cause, run.ended_at, run.next_restart_at) = (State::Stopping, None, None, None);
        }
        run
    }

    pub fn view(&self, id: RunId) -> Result<Run> {
        let record = self.record(id)?;
        Ok(self.view_of(&record, !record.life.state().is_live() && self.store.is_archived(&record.name)?))
    }

    /// One run, with what is too costly for a list.
    pub fn inspect(&self, id: RunId) -> Result<Run> {
        let record = self.record(id)?;
        let pids = match self.entry(id).map(|entry| (entry.group(), entry.is_live())) {
            Some((Some(group), _)) => group::pids_below(group.dir()).unwrap_or_default(),
            Some((None, true)) => record.main.map(|main| main.pid).into_iter().collect(),
            _ => Vec::new(),
        };
        let mut processes: Vec<_> =
            pids.into_iter().filter_map(process::describe).map(crate::api::Process::from).collect();
        processes.sort_by_key(|process| process.pid);
        Ok(Run {
            dropped_bytes: Some(crate::logs::dropped_bytes(&self.home.logs(id), &record.streams.progress)),
            items: Some(self.store.open_items(id)?),
            processes: Some(processes),
            ..self.view(id)?
        })
    }

    pub fn list(&self, filter: &RunFilter) -> Result<Vec<Run>> {
        let wanted = |record: &Record| has_labels(&record.labels, &filter.label);
        let is_live = |id| self.entry(id).is_some_and(|entry| entry.is_live() || self.journal.holds_end_of(id));
        let live = self.runs.values().map(|entry| &entry.record).filter(|record| is_live(record.id) && wanted(record));
        let mut runs: Vec<_> = live.map(|record| self.view_of(record, false)).collect();
        if !filter.live && !filter.all {
            // A subagent's crash stays in sight for its whole backoff too.
            let backing_off = |record: &&Record| record.parent.is_some() && record.life.replacement().is_some();
            let ended = self.runs.values().map(|entry| &entry.record).filter(|record| !is_live(record.id));
            runs.extend(
                ended.filter(backing_off).filter(|record| wanted(record)).map(|record| self.view_of(record, false)),
            );
        }
        if !filter.live {
            let ended = |record: Record, archived| {
                (!is_live(record.id) && wanted(&record)).then(|| self.view_of(&record, archived))
            };
            runs.extend(self.store.latest_runs(filter.all, ended)?);
        }
        runs.sort_by_key(|run| (run.started_at, run.id));
        Ok(runs)
    }

    pub fn history(&self, id: RunId) -> Result<Vec<Run>> {
        let name = &self.record(id)?.name;
        let archived = self.store.is_archived(name)?;
        Ok(self.store.history(name)?.iter().map(|record| self.view_of(record, archived)).collect())
    }

    /// The processes that keep a run, or one below it, from ending.
    pub fn survivors(&self, id: RunId) -> Vec<u32> {
        let Some(entry) = self.entry(id) else {
            return Vec::new();
        };
        let mut pids = entry.group().and_then(|group| group::pids_below(group.dir()).ok()).unwrap_or_default();
        pids.extend(entry.record.main.filter(|_| !entry.record.life.main_has_ended()).map(|main| main.pid));
        pids.sort_unstable();
        pids.dedup();
        pids
    }

    pub fn live_states(&self) -> impl Iterator<Item = State> {
        self.runs.values().map(|entry| entry.record.life.state()).filter(|state| state.is_live())
    }

    pub fn status(&self) -> Status {
        Status {
            daemon_pid: std::process::id(),
            keeper_pid: self.keeper().map(|keeper| keeper.pid),
            version: crate::VERSION.into(),
            keeper_version: self.keeper().map(|keeper| keeper.version.clone()),
            cgroup_root: self.root.clone().into(),
            home: self.home.dir().to_owned().into(),
            durability: self.config.durability.to_string(),
            started_at: self.started_at,
            epoch: self.feed.epoch().into(),
            seq: self.feed.head(),
            live_runs: self.live_states().count() as u64,
            storage_error: self.storage_error().map(|error| error.message.clone()),
        }
    }
}
