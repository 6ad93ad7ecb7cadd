//! Cgroups of ours that the database does not know, after it was restored or deleted.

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
        let (mut found, mut adopted) = (Vec::new(), Vec::new());
        run_dirs(&self.root.join(AGENTS), &mut found);
        // A parent that ended while the daemon was away has an empty cgroup, and its zombie is still worth a record.
        let is_wanted = |id: &RunId, dir: &Path| {
            holdings.contains_key(id) || Events::read(dir).map_or(true, |events| events.populated)
        };
        let mut stale = Vec::new();
        for (id, dir) in found.into_iter().filter(|(id, _)| !self.runs.contains_key(id)).collect::<Vec<_>>() {
            if is_wanted(&id, &dir) && self.store.run(id)?.is_none() {
                let record = self.record_from_label(id, &dir)?;
                tracing::warn!(run = %id, name = record.name, "adopted from its cgroup: the database has no record of it");
                self.enter(record);
                self.journal.insert(id);
                adopted.push(id);
            } else {
                stale.push((id, dir));
            }
        }
        for (id, dir) in stale.into_iter().rev() {
            if Events::read(&dir).is_ok_and(|events| !events.populated) {
                report(id, "remove its cgroup", Group::at(dir).remove());
            }
        }
        Ok(adopted)
    }

    fn record_from_label(&mut self, id: RunId, dir: &Path) -> Result<Record> {
        let labelled =
            label::read(dir, label::RUN).ok().flatten().and_then(|label| serde_json::from_slice::<Record>(&label).ok());
        let mut record =
            labelled.filter(|record| record.id == id).unwrap_or_else(|| self.record_from_processes(id, dir));
        record.cgroup = Some(dir.to_owned().into());
        if let Some(latest) = self.store.latest_run(&record.name)? {
            // A restored record of the agent may be live, or about to be replaced. Either would make a duplicate.
            self.retire(latest);
            record.attempt = record.attempt.max(self.record(latest).map_or(0, |latest| latest.attempt) + 1);
        }
        if self.store.declared(&record.name)?.is_none() {
            // Its environment went with the database.
            record.life.policy.restart = Restart::Never;
        }
        Ok(record)
    }

    /// Makes sure that an older run of an adopted run's agent is not replaced.
    fn retire(&mut self, id: RunId) {
        match self.entry_mut(id) {
            Some(entry) if entry.is_live() => entry.record.life.policy.restart = Restart::Never,
            _ => self.observe(id, Observation::Stop(Order::new(Cause::Requested))),
        }
    }

    fn record_from_processes(&self, id: RunId, dir: &Path) -> Record {
        let life = Life::new(Policy::default(), clock::now());
        let mut record = Record::new(id, format!("adopted-{:016x}", id.0), Origin::Detached, life, self.boot.clone());
        let first = Group::at(dir).own_pids().unwrap_or_default().into_iter().min().and_then(process::describe);
        record.command = first.map(|process| process.command).unwrap_or_default();
        record.parent = group::runs_in(dir).nth(1).filter(|parent| self.runs.contains_key(parent));
        record.streams.log_max = LOG_MAX;
        record
    }
}
