//! Giving a run other labels.

use super::Runtime;
use crate::api::{Result, Run};
use crate::lifecycle::RunId;
use crate::rules::Record;
use crate::rules::labels::{self, Labels};

impl Runtime {
    /// Gives the run exactly these labels. If it is its agent's latest, the next run gets them too.
    pub fn relabel(&mut self, id: RunId, labels: Labels) -> Result<()> {
        let old = self.record(id)?;
        labels::check_caps(&self.runs.tree, &old, &labels, &self.config.capacity)?;
        let is_latest = self.latest_run(&old.name)? == Some(id);
        let stored = is_latest.then(|| self.commits.store.declared(&old.name)).transpose()?.flatten();
        let mut stored = stored.filter(|stored| stored.launch.labels != labels);
        if old.labels == labels && stored.is_none() {
            return Ok(());
        }
        stored.iter_mut().for_each(|stored| stored.launch.labels.clone_from(&labels));
        let record = Record { labels, ..old.into_owned() };
        let archived = !record.is_live() && self.commits.store.is_archived(&record.name)?;
        self.transact(|transaction| {
            transaction.store.update_run(&record)?;
            stored.iter().try_for_each(|stored| transaction.store.declare(&record.name, Some(stored)))?;
            transaction.event("run.relabelled".into(), Some(Run { archived, ..record.view() }), None)
        })?;
        self.runs.tree.edit(id, |open| open.labels = record.labels);
        // It may have left a label whose cap held a restart back.
        self.actions.unblock_replacements();
        Ok(())
    }
}
