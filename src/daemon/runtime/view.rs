//! Reading: what clients are told of runs and of the daemon.

use std::borrow::Cow;
use std::sync::Arc;

use super::Runtime;
use crate::api::{Code, Error, Result, Run, SELF_REF, Status, Usage};
use crate::daemon::auth::Caller;
use crate::daemon::exit_files::ExitFiles;
use crate::lifecycle::{RunId, State};
use crate::rules::{Record, prefix};

/// An open run as it was at one moment.
pub struct Snapshot {
    pub record: Arc<Record>,
    unrecorded: bool,
    /// It has ended, and nobody may hear how before that is committed.
    end_unrecorded: bool,
}

impl Snapshot {
    pub fn shows_as_live(&self) -> bool {
        self.record.is_live() || self.end_unrecorded
    }
}

fn not_found(reference: &str) -> Error {
    let shown: String = reference.chars().take(200).collect();
    Code::NotFound.error(format!("there is no agent or run {shown:?}; see `vigil ps --all`"))
}

impl Runtime {
    /// The run that an agent's name, the id of a run or a task, the start of one, or `@self` means.
    pub fn resolve(&self, reference: &str, caller: &Caller) -> Result<RunId> {
        if reference == SELF_REF {
            return caller
                .run(self)?
                .ok_or_else(|| Code::NotFound.error("the caller is not inside a run of this home"));
        }
        if reference.parse::<RunId>().is_err()
            && let Some(task) = self.find_task(reference)?
        {
            return self.run_of_task(&task);
        }
        match reference.parse() {
            Ok(id) => self.record(id).map(|_| id),
            Err(_) => self.latest_run(reference)?.map_or_else(|| self.run_beginning(reference), Ok),
        }
    }

    fn run_beginning(&self, start: &str) -> Result<RunId> {
        let id = prefix::complete(start, "r_", |first, last| self.commits.store.run_ids_within(first, last))?;
        id.and_then(|id| id.parse().ok()).ok_or_else(|| not_found(start))
    }

    pub fn latest_run(&self, name: &str) -> Result<Option<RunId>> {
        self.commits.store.latest_run(name)
    }

    pub fn find_record(&self, id: RunId) -> Result<Option<Cow<'_, Record>>> {
        match self.runs.tree.get(id) {
            Some(record) => Ok(Some(Cow::Borrowed(record))),
            None => Ok(self.commits.store.run(id)?.map(Cow::Owned)),
        }
    }

    pub fn record(&self, id: RunId) -> Result<Cow<'_, Record>> {
        self.find_record(id)?.ok_or_else(|| not_found(&id.to_string()))
    }

    /// Whether all that is known of the run is committed.
    pub fn is_recorded(&self, id: RunId) -> bool {
        !self.commits.unrecorded().contains(&id)
    }

    /// Whether the keeper may still add to the run's log.
    pub fn is_held(&self, id: RunId) -> bool {
        self.link.holdings.custody(id).is_some()
    }

    /// What the run's own processes, and its whole tree, have used so far. None without a cgroup.
    pub(super) fn usage(&self, id: RunId) -> Option<(Usage, Usage)> {
        let (node, group) = self.runs.tree.node(id).zip(self.runs.group(id))?;
        // A daemon that started after the run may not know of subagents that have ended.
        let had_subagent = node.had_subagent || node.record.life.started.wall < self.started_at;
        Some(self.cgroups.usage(&group, self.runs.exit_files(id).and_then(ExitFiles::cpu_time), had_subagent))
    }

    pub fn snapshot(&self, record: &Arc<Record>) -> Snapshot {
        let (unrecorded, end_unrecorded) = (!self.is_recorded(record.id), self.commits.holds_end_of(record.id));
        Snapshot { record: record.clone(), unrecorded, end_unrecorded }
    }

    pub fn view_of(&self, snapshot: &Snapshot) -> Run {
        let mut run = Run { unrecorded: snapshot.unrecorded, ..snapshot.record.view() };
        run.suspended = self.is_suspended(run.id).ok();
        if snapshot.end_unrecorded {
            (run.state, run.cause, run.ended_at, run.next_restart_at) = (State::Stopping, None, None, None);
            run.restart_gave_up = None;
        } else if snapshot.record.life.replacement().is_some_and(|replacement| replacement.due) {
            // These are not recorded, since a full disk is one of them.
            let refusal = self.link.check().err().or_else(|| self.runs.resources(run.id)?.refusal.clone());
            run.restart_waits = refusal.map(|refusal| refusal.message).or(run.restart_waits);
        } else if let Some(usage) = run.state.is_live().then(|| self.usage(run.id)).flatten() {
            (run.usage, run.tree_usage) = usage;
        }
        run
    }

    pub fn view(&self, id: RunId) -> Result<Run> {
        let run = match self.runs.tree.node(id) {
            Some(node) => self.view_of(&self.snapshot(&node.record)),
            None => self.record(id)?.view(),
        };
        // Archiving is a transaction, so it has not happened since an end that only the journal has.
        let may_be_archived = !run.state.is_live() && !self.commits.journal.has_end_of(id);
        Ok(Run { archived: may_be_archived && self.commits.store.is_archived(&run.name)?, ..run })
    }

    pub fn cgroup_root(&self) -> &std::path::Path {
        &self.cgroups.root
    }

    pub fn status(&self) -> Status {
        let keeper = self.link.welcome();
        Status {
            daemon_pid: std::process::id(),
            keeper_pid: keeper.map(|keeper| keeper.pid),
            version: crate::VERSION.into(),
            keeper_version: keeper.map(|keeper| keeper.version.clone()),
            cgroup_root: self.cgroups.root.clone().into(),
            home: self.home.dir().to_owned().into(),
            durability: self.config.durability.to_string(),
            started_at: self.started_at,
            epoch: self.commits.feed.epoch().into(),
            seq: self.commits.feed.head(),
            live_runs: self.runs.tree.live_records().count() as u64,
            storage_error: self.commits.error().map(|error| error.message.clone()),
            keeper_error: self.link.check().err().map(|error| error.message),
        }
    }
}
