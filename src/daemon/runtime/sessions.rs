//! An agent's conversation: recording it, closing what its transcript says has ended, and hibernating.

use super::Runtime;
use crate::adapters::mirror::Sign;
use crate::api::{Code, Hibernate, Item, ItemFilter, Result, Session, Stop};
use crate::lifecycle::{Activity, Observation, RunId, Then};
use crate::linux::clock;
use crate::rules::{Origin, hibernation, validate};

impl Runtime {
    /// A run's first report makes it idle.
    pub fn report_session(&mut self, id: RunId, session: Session) -> Result<()> {
        validate::session(&session)?;
        self.commit()?;
        let mut record = self.record(id)?.into_owned();
        if !record.can_act() {
            return Err(record.not_running("it is in no conversation"));
        }
        if record.session.as_deref() == Some(&session) {
            return Ok(());
        }
        // A process that hosts several sessions is not in the directory of any.
        if record.origin == Origin::Tracked && session.directory.is_some() {
            record.cwd.clone_from(&session.directory);
        }
        let mut changed = (record.cwd, Some(Box::new(session)));
        let mut swap = |runtime: &mut Self| {
            runtime.runs.tree.edit(id, |record| {
                std::mem::swap(&mut record.cwd, &mut changed.0);
                std::mem::swap(&mut record.session, &mut changed.1);
            });
        };
        swap(self);
        let record = self.record(id)?.into_owned();
        self.transact_items(id, &[], Some(Activity::Idle), |transaction| transaction.store.update_run(&record))
            .inspect_err(|_| swap(self))?;
        self.runs.tree.progress(id, clock::now());
        self.follow_steps();
        self.runs.notify(id);
        Ok(())
    }

    /// Closes the items of `session` that these signs say have ended.
    pub fn follow_signs(&mut self, id: RunId, session: &str, signs: &[Sign]) -> Result<()> {
        if signs.is_empty() {
            return Ok(());
        }
        let open = self.open_items_of(id, session)?;
        for (item, state, result) in signs.iter().flat_map(|sign| sign.closes(&open)) {
            match self.end_item(&item.id, Some(state), result) {
                // An earlier sign has closed it.
                Err(error) if matches!(error.code, Code::ItemClosed | Code::ApprovalExpired) => {}
                ended => drop(ended?),
            }
        }
        Ok(())
    }

    fn open_items_of(&self, id: RunId, session: &str) -> Result<Vec<Item>> {
        let filter = ItemFilter { open: true, session: Some(session.to_owned()), ..ItemFilter::default() };
        let mut open = Vec::new();
        for number in self.commits.store.item_numbers(Some(id), &filter, 0)? {
            let item = self.commits.store.item_passing(number, &filter)?.map(|item| self.commits.current(item));
            open.extend(item.filter(|item| item.state.is_open()));
        }
        Ok(open)
    }

    /// Stops an idle run for good, and marks it as one to be resumed. Asking again changes nothing.
    pub fn hibernate(&mut self, id: RunId, Hibernate { grace }: Hibernate) -> Result<()> {
        self.check_main(id);
        let record = self.record(id)?;
        if record.life.hibernates() {
            return Ok(());
        }
        hibernation::check(&self.runs.tree, &record)?;
        self.observe(id, Observation::Hibernate);
        self.stop(id, &Stop { grace, ..Stop::default() }, Then::Stay)
    }
}
