//! What clients do to a run: stop, signal, pause, heartbeat, archive.

use super::Engine;
use super::entry::{Entry, Role};
use crate::api::{Code, Error, Result, Signal, Stop};
use crate::daemon::caller::Caller;
use crate::daemon::validate;
use crate::lifecycle::{Cause, Observation, Order, RunId, State, Then};
use crate::linux::cgroup::{controllers, group};
use crate::linux::clock;
use crate::store::{Origin, Record};

pub(super) fn not_running(record: &Record, cannot: &str) -> Error {
    Code::NotRunning.error(format!("{} is {}, so {cannot}", record.name, record.life.state()))
}

impl Engine {
    /// The run that the caller is in, found from its cgroup.
    pub fn run_of(&self, caller: Caller) -> Result<Option<RunId>> {
        // The path may pass through runs of other homes too.
        for id in group::runs_in(&caller.cgroup()?) {
            if self.runs.contains_key(&id) || self.store.run(id)?.is_some() {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    /// An isolated run cannot signal outside itself, so vigil does not do that for it. `target` None is the whole host.
    pub(super) fn confine(&self, enclosing: Option<RunId>, target: Option<RunId>, action: &str) -> Result<()> {
        let Some(inside) = enclosing.and_then(|id| self.entry(id)).filter(|entry| entry.record.isolated) else {
            return Ok(());
        };
        let outermost = self.ancestors(inside.record.id).filter(|entry| entry.record.isolated).last().unwrap_or(inside);
        let parent_of = |id: &RunId| self.record(*id).ok()?.parent;
        if std::iter::successors(target, parent_of).any(|id| id == outermost.record.id) {
            return Ok(());
        }
        Err(Code::Forbidden
            .error(format!("{} is isolated, and cannot {action} outside its own tree", outermost.record.name)))
    }

    /// Refuses a caller that is isolated from `target`.
    pub fn authorize(&self, caller: Caller, target: Option<RunId>) -> Result<()> {
        // Most hosts have no isolated run, and a caller that has left since it asked is then no obstacle.
        if !self.runs.values().any(|entry| entry.record.isolated) {
            return Ok(());
        }
        self.confine(self.run_of(caller)?, target, "act on anything")
    }

    /// The open items that a stop of `id` would close.
    fn open_items_below(&self, id: RunId) -> i32 {
        self.entry(id).map_or(0, |entry| {
            entry.items.open + entry.children.iter().map(|child| self.open_items_below(*child)).sum::<i32>()
        })
    }

    /// Records a stop and begins it. On an ended run it only cancels a pending restart.
    pub fn stop(&mut self, id: RunId, stop: &Stop, then: Then) -> Result<()> {
        stop.reason.iter().try_for_each(|reason| validate::title("the reason", reason))?;
        self.check_main(id);
        let open = if stop.if_idle { self.open_items_below(id) } else { 0 };
        let Some(entry) = self.entry_mut(id) else {
            return Ok(());
        };
        let name = &entry.record.name;
        if entry.record.origin == Origin::Tracked && entry.pidfd(Role::Main).is_some_and(|main| !main.takes_signals()) {
            return Err(Code::Forbidden.error(format!("{name} is another user's process, which vigil may not signal")));
        }
        if open > 0 && !entry.record.life.main_has_ended() {
            return Err(
                Code::AgentBusy.error(format!("{name} is not idle: it has {open} open item(s); see `vigil item ls`"))
            );
        }
        if entry.is_live() && entry.record.stop_reason.is_none() && stop.reason.is_some() {
            entry.record.stop_reason.clone_from(&stop.reason);
            self.journal.touch(id);
        }
        let kill_at = stop.grace.map(|grace| clock::mono() + grace.0);
        self.observe(
            id,
            Observation::Stop(Order { cause: Cause::Requested, kill_at, main_first: stop.main_first, then }),
        );
        self.settle()
            .map_err(|error| error.code.error(format!("the stop is under way, but is not recorded yet: {error}")))
    }

    /// Stops every run that vigil launched, and gives their ids. Tracked processes are not vigil's to end.
    pub fn stop_all(&mut self, host: bool) -> Vec<RunId> {
        self.closing = true;
        let launched = self.runs.values().filter(|entry| entry.record.origin != Origin::Tracked);
        let ids: Vec<_> = launched.map(|entry| entry.record.id).collect();
        let order = Order { then: if host { Then::Return } else { Then::Stay }, ..Order::new(Cause::Shutdown) };
        for id in &ids {
            self.check_main(*id);
            self.observe(*id, Observation::Stop(order));
        }
        let _ = self.settle();
        ids
    }

    pub fn signal(&mut self, id: RunId, signal: Signal) -> Result<()> {
        let record = self.record(id)?;
        let main = self
            .entry(id)
            .filter(|entry| !entry.record.life.main_has_ended())
            .and_then(|entry| entry.pidfd(Role::Main));
        let main = main.ok_or_else(|| not_running(&record, "it has no main process to signal"))?;
        main.signal(signal)
            .map_err(|error| Code::Forbidden.error(format!("cannot send {signal} to {}: {error}", record.name)))
    }

    /// Asks the kernel to freeze or thaw the run. Its state follows once `cgroup.events` says so.
    pub fn freeze(&mut self, id: RunId, frozen: bool) -> Result<()> {
        let record = self.record(id)?;
        if record.origin == Origin::Tracked {
            return Err(
                Code::Unsupported.error(format!("{} is only tracked, and has no cgroup to freeze", record.name))
            );
        }
        let able = matches!(record.life.state(), State::Running | State::Lingering | State::Paused);
        let group = self.entry(id).filter(|_| able).and_then(Entry::group);
        let group = group.ok_or_else(|| not_running(&record, "it cannot be paused or resumed"))?;
        if let Some(above) =
            self.ancestors(id).filter(|above| !frozen && above.record.life.state() == State::Paused).last()
        {
            return Err(
                Code::NotRunning.error(format!("{} is paused with {}; resume that", record.name, above.record.name))
            );
        }
        let failed = |error| Code::Internal.error(format!("cannot freeze or thaw {}: {error}", group.dir().display()));
        controllers::freeze(group.dir(), frozen).map_err(failed)?;
        if let Some(entry) = self.entry_mut(id) {
            entry.freezing = frozen;
            entry.changed.notify_waiters();
        }
        self.read_cgroup(id);
        self.settle()
    }

    pub fn heartbeat(&mut self, id: RunId) -> Result<()> {
        let record = self.record(id)?;
        if !record.life.state().is_live() {
            return Err(not_running(&record, "it has no health to report"));
        }
        // A heartbeat is usually sent by a command of the agent's, which may be a subagent with no deadline of its own.
        let watched =
            self.entry(id).into_iter().chain(self.ancestors(id)).find(|entry| entry.record.life.health().is_some());
        self.observe(watched.map_or(id, |entry| entry.record.id), Observation::Heartbeat);
        self.settle()
    }

    /// Refuses while any process of `id`, or of a run below it, lives.
    pub(super) fn check_ended(&self, id: RunId) -> Result<()> {
        match self.entry(id).map(|entry| &entry.record) {
            Some(Record { life, name, .. }) if life.state().is_live() => {
                Err(Code::AgentLive.error(format!("{name} is {}; stop it first", life.state())))
            }
            Some(Record { draining: true, name, .. }) => {
                Err(Code::AgentLive.error(format!("a background subagent of {name} still lives; stop it first")))
            }
            _ => Ok(()),
        }
    }

    /// The open runs of an agent: its latest, and older ones with background subagents.
    pub(super) fn open_runs_of(&self, name: &str) -> Vec<RunId> {
        self.runs.values().filter(|entry| entry.record.name == name).map(|entry| entry.record.id).collect()
    }

    /// Hides the agent of `id`, and cancels its pending restart.
    pub fn archive(&mut self, id: RunId) -> Result<()> {
        let name = self.record(id)?.name.clone();
        let open = self.open_runs_of(&name);
        open.iter().try_for_each(|id| self.check_ended(*id))?;
        open.iter().for_each(|id| self.observe(*id, Observation::Stop(Order::new(Cause::Requested))));
        let run = crate::api::Run { archived: true, ..self.record(id)?.view() };
        let archived = self.transact(|ledger| match ledger.store.archive(&name)? {
            true => ledger.event("agent.archived".into(), Some(run), None),
            false => Ok(()),
        });
        self.settle().and(archived)
    }
}
