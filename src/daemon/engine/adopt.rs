//! Cgroups of ours that the database does not know, after it was restored or deleted.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::Engine;
use super::effects::report;
use super::launch::LOG_MAX;
use super::link::Holdings;
use crate::api::{Result, Text};
use crate::lifecycle::{Cause, Life, Observation, Order, Policy, Restart, RunId};
use crate::linux::cgroup::group::{self, AGENTS, Events, Group};
use crate::linux::cgroup::label;
use crate::linux::{clock, process};
use crate::store::{Origin, Record};

/// The record as it is put on its cgroup. Of one that is too long, the end of the command goes, then the labels.
pub fn label_of(record: &Record) -> Vec<u8> {
    let encode = |record: &Record| serde_json::to_vec(record).ok().filter(|label| label.len() <= label::VALUE_MAX);
    encode(record).unwrap_or_else(|| {
        let start = |text: &Text| Text::from(text.as_bytes()[..text.as_bytes().len().min(200)].to_vec());
        let short =
            Record { command: record.command.iter().take(16).map(start).collect(), cwd: None, ..record.clone() };
        encode(&short).or_else(|| encode(&Record { labels: Default::default(), ..short })).unwrap_or_default()
    })
}

/// The runs' cgroups below `dir`, each before those inside it.
fn run_dirs(dir: &Path, found: &mut Vec<(RunId, PathBuf)>) {
    for child in group::children(dir).unwrap_or_default() {
        if let Some(id) = child.file_name().and_then(|name| name.to_str()?.parse().ok()) {
            found.push((id, child.clone()));
            run_dirs(&child, found);
        }
    }
}

impl Engine {
    /// Records each run that has a process and no record, and removes the cgroups that are only left over.
    pub(super) fn adopt_unrecorded(&mut self, holdings: &Holdings) -> Result<Vec<RunId>> {
        let (mut found, mut records, mut stale) = (Vec::new(), Vec::new(), Vec::new());
        run_dirs(&self.root.join(AGENTS), &mut found);
        for (id, dir) in found.into_iter().filter(|(id, _)| !self.runs.contains_key(id)) {
            // One that ended while no daemon was there has an empty cgroup, and its zombie is still worth a record.
            let is_wanted = holdings.contains_key(&id) || Events::read(&dir).map_or(true, |events| events.populated);
            if is_wanted && self.store.run(id)?.is_none() {
                records.push(self.record_from_label(id, &dir));
            } else {
                stale.push((id, dir));
            }
        }
        // In the order of their launches, parents come first and an agent's newest run becomes its latest.
        records.sort_by_key(|record| record.life.started.mono);
        let adopted = records.iter().map(|record| record.id).collect();
        let mut latest = HashMap::new();
        for record in records {
            let older = latest.insert(record.name.clone(), record.id).or(self.store.latest_run(&record.name)?);
            self.adopt(record, older)?;
        }
        for (id, dir) in stale.into_iter().rev() {
            if Events::read(&dir).is_ok_and(|events| !events.populated) {
                report(id, "remove its cgroup", Group::at(dir).remove());
            }
        }
        Ok(adopted)
    }

    fn record_from_label(&self, id: RunId, dir: &Path) -> Record {
        let label = label::read(dir, label::RUN).ok().flatten();
        let labelled = label.and_then(|label| serde_json::from_slice::<Record>(&label).ok());
        let record = labelled.filter(|record| record.id == id).unwrap_or_else(|| self.record_from_processes(id, dir));
        Record { cgroup: Some(dir.to_owned().into()), ..record }
    }

    /// Makes `record` its agent's latest run, after `older`.
    fn adopt(&mut self, mut record: Record, older: Option<RunId>) -> Result<()> {
        if let Some(older) = older {
            self.retire(older);
            record.attempt = record.attempt.max(self.record(older).map_or(0, |older| older.attempt) + 1);
        }
        if self.store.declared(&record.name)?.is_none() {
            // Its environment went with the database.
            record.life.policy.restart = Restart::Never;
        }
        tracing::warn!(run = %record.id, name = record.name, "adopted from its cgroup: the database has no record of it");
        self.journal.insert(record.id);
        self.enter(record);
        Ok(())
    }

    /// Makes sure that a run is not replaced.
    pub(super) fn retire(&mut self, id: RunId) {
        match self.entry_mut(id) {
            Some(entry) if entry.is_live() => entry.record.life.policy.restart = Restart::Never,
            _ => self.observe(id, Observation::Stop(Order::new(Cause::Requested))),
        }
    }

    fn record_from_processes(&self, id: RunId, dir: &Path) -> Record {
        let life = Life::new(Policy::default(), clock::now());
        let mut record = Record::new(id, format!("adopted-{:016x}", id.0), Origin::Detached, life, self.boot.clone());
        let first = Group::at(dir)
            .own_pids()
            .unwrap_or_default()
            .into_iter()
            .min()
            .and_then(process::describe)
            .map(crate::api::Process::from);
        record.command = first.map(|process| process.command).unwrap_or_default();
        record.parent = group::runs_in(dir).nth(1);
        record.streams.log_max = LOG_MAX;
        record
    }
}
