//! What clients do to a run: stop, signal, pause, heartbeat, archive.

use super::Runtime;
use crate::api::{Code, Result, Run, Signal, Stop};
use crate::daemon::refusal;
use crate::lifecycle::{Cause, Observation, Order, RunId, State, Then};
use crate::linux::cgroup::controllers;
use crate::linux::clock;
use crate::rules::owners::Role;
use crate::rules::{Origin, Record, validate};

impl Runtime {
    /// A tracked process is not vigil's child, so it may be one that vigil must not, or cannot, signal.
    fn check_signal_to(&self, record: &Record) -> Result<()> {
        let (Origin::Tracked, true) = (record.origin, record.is_live()) else {
            return Ok(());
        };
        // An earlier version may have tracked init.
        record.main.iter().try_for_each(|main| self.check_ordinary(main.pid))?;
        match self.watch.pidfd(record.id, Role::Main) {
            Some(main) if !main.takes_signals() => {
                Err(Code::Forbidden
                    .error(format!("{} is another user's process, which vigil may not signal", record.name)))
            }
            _ => Ok(()),
        }
    }

    /// Records a stop and begins it. On an ended run it only cancels a pending restart.
    pub fn stop(&mut self, id: RunId, stop: &Stop, then: Then) -> Result<()> {
        stop.reason.iter().try_for_each(|reason| validate::title("the reason", reason))?;
        let tree = &self.runs.tree;
        let Some(record) = tree.get(id) else {
            return Ok(());
        };
        self.check_signal_to(record)?;
        if stop.if_idle && !record.life.main_has_ended() {
            let open: usize =
                tree.subtree(id).iter().filter_map(|id| tree.node(*id)).map(|run| run.items.count()).sum();
            if open > 0 {
                let why = format!("{} is not idle: it has {open} open item(s); see `vigil item ls`", record.name);
                return Err(Code::AgentBusy.error(why));
            }
        }
        if record.is_live() && record.stop_reason.is_none() && stop.reason.is_some() {
            self.runs.tree.edit(id, |record| record.stop_reason.clone_from(&stop.reason));
            self.commits.save(id);
        }
        let kill_at = stop.grace.map(|grace| clock::mono() + grace.0);
        self.observe(
            id,
            Observation::Stop(Order { cause: Cause::Requested, kill_at, main_first: stop.main_first, then }),
        );
        self.commit()
            .map_err(|error| error.code.error(format!("the stop is under way, but is not recorded yet: {error}")))
    }

    /// Stops every run that vigil launched, and gives their ids. Tracked processes are not vigil's to end.
    pub fn stop_all(&mut self, host: bool) -> Vec<RunId> {
        self.closing = true;
        let launched = self.runs.tree.records().filter(|record| record.origin != Origin::Tracked);
        let ids: Vec<_> = launched.map(|record| record.id).collect();
        let order = Order { then: if host { Then::Return } else { Then::Stay }, ..Order::new(Cause::Shutdown) };
        ids.iter().for_each(|id| self.observe(*id, Observation::Stop(order)));
        ids
    }

    /// Cancels the pending restarts of ended runs.
    pub fn cancel_restarts(&mut self, ids: &[RunId]) -> Result<()> {
        ids.iter().filter_map(|id| self.runs.tree.get(*id)).try_for_each(Record::check_ended)?;
        ids.iter().for_each(|id| self.observe(*id, Observation::Stop(Order::new(Cause::Requested))));
        Ok(())
    }

    pub fn signal(&mut self, id: RunId, signal: Signal) -> Result<()> {
        let record = self.record(id)?;
        let main = self.watch.pidfd(id, Role::Main).filter(|_| !record.life.main_has_ended());
        let main = main.ok_or_else(|| record.not_running("it has no main process to signal"))?;
        self.check_signal_to(&record)?;
        main.signal(signal)
            .map_err(|error| Code::Forbidden.error(format!("cannot send {signal} to {}: {error}", record.name)))
    }

    /// Asks the kernel to freeze or thaw the run. Its state follows once `cgroup.events` says so.
    pub fn freeze(&mut self, id: RunId, frozen: bool) -> Result<()> {
        let record = self.record(id)?;
        let name = &record.name;
        if record.origin == Origin::Tracked {
            return Err(Code::Unsupported.error(format!("{name} is only tracked, and has no cgroup to freeze")));
        }
        let able = matches!(record.life.state(), State::Running | State::Lingering | State::Paused);
        let group = self.runs.group(id).filter(|_| able);
        let group = group.ok_or_else(|| record.not_running("it cannot be paused or resumed"))?;
        let paused_above =
            self.runs.tree.lineage(id).skip(1).filter(|above| above.life.state() == State::Paused).last();
        if let Some(above) = paused_above.filter(|_| !frozen) {
            return Err(Code::NotRunning.error(format!("{name} is paused with {}; resume that", above.name)));
        }
        let failed = |error| refusal(&format!("freeze or thaw {}", group.dir().display()), &error);
        controllers::freeze(group.dir(), frozen).map_err(failed)?;
        self.runs.resources_mut(id).into_iter().for_each(|resources| resources.freezing = frozen);
        self.runs.notify(id);
        self.read_cgroup(id);
        self.commit()
    }

    pub fn resume(&mut self, id: RunId) -> Result<()> {
        let record = self.record(id)?;
        if record.origin == Origin::Tracked && self.is_suspended(id).unwrap_or(false) {
            self.check_signal_to(&record)?;
        } else {
            self.freeze(id, false)?;
        }
        self.continue_suspended(id)
    }

    pub fn heartbeat(&mut self, id: RunId) -> Result<()> {
        let record = self.record(id)?;
        if !record.is_live() {
            return Err(record.not_running("it has no health to report"));
        }
        // A heartbeat is usually sent by a command of the agent's, which may be a subagent with no deadline of its own.
        let watched = self.runs.tree.lineage(id).find(|record| record.life.health().is_some());
        self.observe(watched.map_or(id, |record| record.id), Observation::Heartbeat);
        self.commit()
    }

    /// The open runs of an agent: its latest, and older ones with background subagents.
    pub fn open_runs_of(&self, name: &str) -> Vec<RunId> {
        self.runs.tree.records().filter(|record| record.name == name).map(|record| record.id).collect()
    }

    /// Hides the agent of `id`, and cancels its pending restart.
    pub fn archive(&mut self, id: RunId) -> Result<()> {
        self.cancel_restarts(&self.open_runs_of(&self.record(id)?.name))?;
        let run = Run { archived: true, ..self.record(id)?.view() };
        self.transact(|transaction| match transaction.store.archive(&run.name)? {
            true => transaction.event("agent.archived".into(), Some(run), None),
            false => Ok(()),
        })
    }
}
