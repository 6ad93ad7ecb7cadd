//! Runs that the database does not know, after it was restored or deleted.

use std::collections::HashMap;
use std::io;

use super::Runtime;
use crate::api::{Process, Result};
use crate::daemon::commit::Change;
use crate::daemon::failed;
use crate::lifecycle::{Cause, Life, Observation, Order, Policy, Restart, RunId};
use crate::linux::cgroup::group::{self, Events, Group};
use crate::linux::cgroup::label;
use crate::linux::{clock, process};
use crate::rules::admission::LOG_MAX;
use crate::rules::{Origin, Record};

impl Runtime {
    /// Records each of the runs `found` that has a process and no record, and gives their ids.
    pub(super) fn adopt_unrecorded(
        &mut self,
        found: &[(RunId, Group)],
        is_held: impl Fn(RunId) -> bool,
    ) -> Result<Vec<RunId>> {
        let unreadable = failed("read the runs' cgroups");
        let mut records = Vec::new();
        for &(id, ref group) in found {
            // One that ended while no daemon was there has an empty cgroup, and its zombie is still worth a record.
            if self.runs.tree.get(id).is_none()
                && (is_held(id) || Events::read(group.dir()).map_err(&unreadable)?.populated)
                && self.commits.store.run(id)?.is_none()
            {
                records.push(record_of(id, group, &self.boot).map_err(&unreadable)?);
            }
        }
        // In the order of their launches, parents come first and an agent's newest run becomes its latest.
        records.sort_by_key(|record| record.life.started.mono);
        let adopted = records.iter().map(|record| record.id).collect();
        let mut latest = HashMap::new();
        for mut record in records {
            if let Some(older) = latest.insert(record.name.clone(), record.id).or(self.latest_run(&record.name)?) {
                self.retire(older);
                record.attempt = record.attempt.max(self.record(older).map_or(0, |older| older.attempt) + 1);
            }
            if self.commits.store.declared(&record.name)?.is_none() {
                // Its environment went with the database.
                record.life.policy.restart = Restart::Never;
            }
            tracing::warn!(run = %record.id, name = record.name, "adopted from its cgroup: the database has no record of it");
            record.number = self.commits.store.run_number(record.id)?.unwrap_or_else(|| self.runs.next_number());
            self.commits.add(Change::Insert(record.id));
            self.enter_found(record);
        }
        Ok(adopted)
    }

    pub(super) fn cgroups_found(&self) -> io::Result<Vec<(RunId, Group)>> {
        self.cgroups.found(|id| self.runs.tree.live(id).is_some_and(|record| !record.life.is_unborn()))
    }

    /// Makes sure that a run is not replaced.
    pub(super) fn retire(&mut self, id: RunId) {
        match self.runs.tree.live(id) {
            Some(_) => self.runs.tree.edit(id, |record| record.life.policy.restart = Restart::Never),
            None => self.observe(id, Observation::Stop(Order::new(Cause::Requested))),
        }
    }
}

/// The record on the cgroup's label or, without one, what its processes tell.
fn record_of(id: RunId, group: &Group, boot: &str) -> io::Result<Record> {
    let labelled =
        label::read(group.dir(), label::RUN)?.and_then(|label| serde_json::from_slice::<Record>(&label).ok());
    let mut record = match labelled.filter(|record| record.id == id) {
        Some(record) => record,
        None => {
            let life = Life::new(Policy::default(), clock::now());
            let mut record = Record::new(id, format!("adopted-{:016x}", id.0), Origin::Detached, life, boot.into());
            let first = group.own_pids()?.into_iter().min().and_then(process::describe).map(Process::from);
            record.command = first.map(|process| process.command).unwrap_or_default();
            record.parent = group::runs_in(group.dir()).nth(1);
            record.streams.log_max = LOG_MAX;
            record
        }
    };
    record.cgroup = Some(group.dir().to_owned().into());
    Ok(record)
}
