//! Deleting history: `rm`, `prune` and the configured retention.

use std::fs;
use std::io::ErrorKind;
use std::time::Duration;

use super::Engine;
use super::sensors::Timer;
use crate::api::{Code, Prune, Pruned, Result};
use crate::lifecycle::{Cause, Observation, Order, RunId, Span, Time};
use crate::linux::clock;

/// What one transaction deletes, so that exits are never kept waiting for long.
const RUNS_AT_ONCE: u32 = 100;
const EVENTS_AT_ONCE: u64 = 2000;
/// A run's age is never enforced sooner than this after the last look, however many come of age meanwhile.
const RETENTION_STEP: Duration = Duration::from_secs(1);

/// Where history is cut.
#[derive(Clone, Copy, Debug)]
pub struct Horizon {
    /// Runs that ended by this time go.
    runs: Option<Time>,
    /// Events up to this one go.
    events: u64,
}

fn before(age: Span) -> Time {
    Time::from_micros(clock::wall().as_micros().saturating_sub(age.0.as_micros() as i64))
}

impl Engine {
    /// The runs that removing `id` deletes: its agent's if it is the latest, or else itself, and all that were below them.
    pub fn doomed_with(&mut self, id: RunId) -> Result<Vec<RunId>> {
        let name = self.record(id)?.name.clone();
        let own = match self.store.latest_run(&name)? == Some(id) {
            true => self.store.history(&name)?.iter().map(|record| record.id).collect(),
            false => vec![id],
        };
        own.iter().try_for_each(|id| self.check_ended(*id))?;
        let mut doomed = Vec::new();
        for id in own {
            doomed.extend(self.store.subtree(id)?);
        }
        doomed.sort_unstable();
        doomed.dedup();
        doomed.iter().for_each(|id| self.observe(*id, Observation::Stop(Order::new(Cause::Requested))));
        self.settle().map(|()| doomed)
    }

    /// Deletes what [`Self::doomed_with`] gives, with its logs, its items and the agent's stored environment.
    pub fn remove(&mut self, id: RunId) -> Result<Pruned> {
        let (doomed, run) = (self.doomed_with(id)?, self.view(id)?);
        let pruned = self.delete(&doomed, 0, Some(run))?;
        self.erase();
        Ok(pruned)
    }

    /// Empties the write-ahead log, which still holds what was deleted.
    pub fn erase(&self) {
        if let Err(error) = self.store.checkpoint(true) {
            tracing::warn!(%error, "cannot empty the write-ahead log");
        }
    }

    fn delete(&mut self, runs: &[RunId], events: u64, removed: Option<crate::api::Run>) -> Result<Pruned> {
        // Logs go first: on a full disk that makes the room for the commit.
        for dir in runs.iter().map(|id| self.home.logs(*id)) {
            if let Some(error) = fs::remove_dir_all(&dir).err().filter(|error| error.kind() != ErrorKind::NotFound) {
                return Err(Code::StorageFull.error(format!("cannot delete {}: {error}", dir.display())));
            }
        }
        let floor = self.store.event_range()?.0;
        let agents = self.transact(|ledger| {
            let agents = runs.iter().map(|id| ledger.store.delete_run(*id).map(u64::from)).sum::<Result<u64>>()?;
            ledger.store.delete_events_to(events)?;
            if let Some(run) =
                removed.filter(|run| ledger.store.latest_run(&run.name).is_ok_and(|latest| latest.is_none()))
            {
                ledger.event("agent.removed".into(), Some(run), None)?;
            }
            Ok(agents)
        })?;
        for id in runs {
            self.release_tree(*id);
            self.forget(*id);
        }
        Ok(Pruned { runs: runs.len() as u64, agents, events: events.saturating_sub(floor) })
    }

    /// A prune keeps what either of its limits would keep. The newest event always stays, since it holds `seq`.
    pub fn horizon(&self, prune: &Prune) -> Result<Horizon> {
        let by_age = prune.older_than.map_or(Time::from_micros(i64::MAX), before);
        let cut = match prune.keep {
            Some(keep) => self.store.closing_time(keep)?.map(|time| time.min(by_age)),
            None => Some(by_age),
        };
        Ok(Horizon { runs: cut, events: self.last_event_by(cut)? })
    }

    fn last_event_by(&self, time: Option<Time>) -> Result<u64> {
        let Some(time) = time else {
            return Ok(0);
        };
        Ok(self.store.first_event_after(time)?.map_or(self.feed.head(), |(seq, _)| seq).saturating_sub(1))
    }

    pub fn count_behind(&self, horizon: Horizon) -> Result<Pruned> {
        let (runs, agents) = horizon.runs.map(|cut| self.store.count_closed_by(cut)).transpose()?.unwrap_or_default();
        Ok(Pruned { runs, agents, events: horizon.events.saturating_sub(self.store.event_range()?.0) })
    }

    /// Deletes a piece of what lies behind the horizon. None means that nothing is left there.
    pub fn prune_some(&mut self, horizon: Horizon) -> Result<Option<Pruned>> {
        let closed = horizon.runs.map(|cut| self.store.closed_by(cut, RUNS_AT_ONCE)).transpose()?.unwrap_or_default();
        // A log that is still being written would come back with no record.
        let runs: Vec<_> = closed
            .into_iter()
            .map(|(id, _)| id)
            .filter(|id| self.entry(*id).is_none_or(|entry| !entry.is_held()))
            .collect();
        let floor = self.store.event_range()?.0;
        if runs.is_empty() && horizon.events <= floor {
            return Ok(None);
        }
        self.delete(&runs, horizon.events.min(floor + EVENTS_AT_ONCE), None).map(Some)
    }

    /// Finding the cut costs a step for each run that is kept, so with a high limit it is looked for less often.
    pub(super) fn wants_retention(&self) -> bool {
        let limits = &self.config.retention;
        let lowest = [limits.max_runs, limits.max_events].into_iter().flatten().min();
        // An age limit has its timer, once there is something that can age.
        let every =
            if limits.max_age.is_some() && !self.chores.aging { Some(0) } else { lowest.map(|lowest| lowest / 100) };
        every.is_some_and(|rows| self.store.rows_written() - self.chores.retained > u64::from(rows))
    }

    pub(super) fn enforce_retention(&mut self) {
        let more = self.retention_horizon().and_then(|horizon| self.prune_some(horizon));
        self.chores.retention =
            more.inspect_err(|error| tracing::warn!(%error, "cannot prune")).is_ok_and(|more| more.is_some());
        self.chores.retained = self.store.rows_written();
        if let Some(age) = self.config.retention.max_age {
            let wait = self.oldest_history().map(|oldest| (oldest + age.0).as_micros() - clock::wall().as_micros());
            let wait = wait.map(|micros| Duration::from_micros(micros.max(0) as u64).max(RETENTION_STEP));
            self.sensors.set(Timer::Retention, wait.map(|wait| clock::mono() + wait));
            self.chores.aging = wait.is_some();
        }
    }

    /// The retention deletes what either of its limits would.
    fn retention_horizon(&self) -> Result<Horizon> {
        let limits = &self.config.retention;
        let by_count = limits.max_runs.map(|keep| self.store.closing_time(keep)).transpose()?.flatten();
        let runs = by_count.max(limits.max_age.map(before));
        let by_count = limits.max_events.map_or(0, |keep| self.feed.head().saturating_sub(u64::from(keep.max(1))));
        Ok(Horizon { runs, events: self.last_event_by(runs)?.max(by_count) })
    }

    /// When the oldest run or event that could be pruned was made.
    fn oldest_history(&self) -> Option<Time> {
        let run = self.store.closed_by(Time::from_micros(i64::MAX), 1).ok()?.pop().map(|(_, time)| time);
        let event =
            self.store.first_event_after(Time::from_micros(i64::MIN)).ok()?.filter(|(seq, _)| *seq < self.feed.head());
        [run, event.map(|(_, time)| time)].into_iter().flatten().min()
    }
}
