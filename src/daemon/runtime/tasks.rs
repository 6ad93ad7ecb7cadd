//! Adding tasks, starting the next one when a run has ended, and telling what they wait for.

use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, Instant};

use super::launch::Occasion;
use super::{Runtime, SLICE};
use crate::api::{Code, Error, Launch, Queue, QueueChanges, Result, Task, TaskId};
use crate::backoff::Backoff;
use crate::config::Capacity;
use crate::crash::crash_point;
use crate::daemon::auth::Caller;
use crate::daemon::commit::Change;
use crate::daemon::watch::Timer;
use crate::lifecycle::{Restart, RunId};
use crate::linux::clock;
use crate::protocol::keeper::Descriptors;
use crate::random;
use crate::rules::inheritance::Differences;
use crate::rules::owners::Role;
use crate::rules::tasks::{Membership, Outcome, Schedule, Settings, Standing, TaskRecord, Update};
use crate::rules::{Declared, admission, prefix, replay, restart, validate};
use crate::store::Store;

/// The most tasks that one transaction sets out to cancel.
const DOOMED: usize = 256;

pub struct Tasks {
    pub schedule: Schedule,
    /// Whether something has changed since the schedule last had nothing to do.
    pub(super) woken: bool,
    /// Nothing starts before recovery is complete, or once the daemon is leaving.
    pub(super) halted: bool,
    /// Why the last try to start or cancel a task failed.
    trouble: Option<Error>,
    retry: Backoff,
}

impl Tasks {
    pub(super) fn read(store: &Store, capacity: &Capacity) -> Result<Self> {
        let mut schedule = Schedule::new(capacity.labels.keys().cloned());
        for (queue, settings) in store.queues()? {
            // A queue whose settings cannot be read starts nothing until it is told to.
            let settings = settings.unwrap_or(Settings { paused: true, ..Settings::first(&queue) });
            schedule.apply(Update::Set(queue, Some(settings)));
        }
        for (queue, standing, count) in store.count_finished_tasks()? {
            schedule.count(&queue, standing, count);
        }
        store.each_unfinished_task(|task| {
            let waits = if task.after.is_empty() { Vec::new() } else { store.waits_of(task.number)? };
            schedule.apply(Update::Entered(task, waits));
            Ok(())
        })?;
        let retry = Backoff::between(Duration::from_millis(10), Duration::from_secs(5));
        Ok(Self { schedule, woken: true, halted: true, trouble: None, retry })
    }
}

fn no_queue(name: &str) -> Error {
    let shown: String = name.chars().take(200).collect();
    Code::NotFound.error(format!("there is no queue {shown:?}; see `vigil queue status`"))
}

impl Runtime {
    /// A vigil that is shutting down leaves even the cancellations to the next, which finds them in the database.
    pub(super) fn tasks_are_due(&self) -> bool {
        self.tasks.woken && !self.tasks.halted && !self.closing && self.tasks.schedule.has_work()
    }

    /// Cancels some doomed tasks, or starts one. Its record is committed together with whatever is pending, which is
    /// usually the end that made room for it.
    pub(super) fn advance_tasks(&mut self) {
        let has_room = |labels: &_| admission::check_caps(&self.runs.tree, labels, &self.config.capacity).is_ok();
        // The commit that ends a failure wakes the tasks again.
        let result = if self.commits.error().is_some() {
            Ok(false)
        } else if self.tasks.schedule.doomed().next().is_some() {
            self.cancel_doomed()
        } else if let Some(number) = self.tasks.schedule.next(has_room) {
            self.start_task(number).map(|()| true)
        } else {
            Ok(false)
        };
        self.tasks.woken = result == Ok(true);
        match &result {
            Ok(_) => self.tasks.retry.reset(),
            Err(error) => self.watch.set_once(Timer::Tasks, || {
                tracing::warn!(%error, "cannot start the next task, and will try again");
                self.tasks.retry.failed()
            }),
        }
        self.tasks.trouble = result.err();
    }

    /// Cancels some of the tasks whose dependency has failed, and says whether there were any.
    pub fn cancel_doomed(&mut self) -> Result<bool> {
        let doomed: Vec<_> = self.tasks.schedule.doomed().take(DOOMED).map(|(n, wait)| (n, wait.clone())).collect();
        let Some(&(first, _)) = doomed.first() else {
            return Ok(false);
        };
        crash_point!("daemon.task.doomed");
        self.transact(|transaction| transaction.cancel_doomed(doomed.into(), Instant::now() + SLICE))?;
        if self.tasks.schedule.is_queued(first) { Err(unreadable(first)) } else { Ok(true) }
    }

    fn start_task(&mut self, number: u64) -> Result<()> {
        if !self.link.is_usable()? {
            return Err(Code::KeeperUnreachable.error("the keeper is being replaced"));
        }
        let task = self.commits.store.task_numbered(number)?;
        let task = task.ok_or_else(|| unreadable(number))?;
        match self.launch_task(&task) {
            Err(error) if restart::is_hopeless(&error) => {
                self.transact(|transaction| transaction.cancel_task(&task, format!("it cannot start: {error}"), false))
            }
            result => result,
        }
    }

    fn launch_task(&mut self, task: &TaskRecord) -> Result<()> {
        let declared = self.commits.store.task_launch(task)?;
        let declared = declared.ok_or_else(|| Code::NotFound.error("its stored launch cannot be read"))?;
        self.check_launch(&declared.launch)?;
        let occasion = Occasion::Task(Membership { id: task.id, queue: task.queue.clone() });
        let dependants = [(Role::Owner, None), (Role::Client, None)];
        let id = self.admit(&declared, &Differences::default(), None, dependants, occasion, None)?;
        self.metrics.tasks_started.inc();
        self.spawn(id, &declared, Descriptors::new());
        Ok(())
    }

    /// Follows a run that has ended or has had its restart cancelled. Its result goes into the same transaction.
    pub(super) fn conclude(&mut self, id: RunId) {
        let matters =
            self.runs.tree.get(id).filter(|run| run.task.is_some() || self.tasks.schedule.is_awaited(&run.name));
        if let Some(outcome) = matters.and_then(Outcome::of) {
            self.commits.add(Change::Concluded(outcome));
        }
        self.free_slot(id);
    }

    /// A run has its slot until its cgroup is empty and no restart is to follow.
    pub(super) fn free_slot(&mut self, id: RunId) {
        if self.runs.tree.get(id).is_some_and(|run| run.task.is_some() && !run.is_open()) {
            self.tasks.schedule.free_slot(id);
            self.tasks.woken = true;
        }
    }

    /// Concludes what tasks wait for and no run will ever give. That is left only by a database that was put back.
    pub(super) fn reconcile_tasks(&mut self) -> Result<()> {
        let (store, tree, schedule) = (&self.commits.store, &self.runs.tree, &self.tasks.schedule);
        let going: HashSet<_> = tree.records().filter(|run| Outcome::of(run).is_none()).map(|run| &run.name).collect();
        let mut names: BTreeSet<_> = schedule.awaited().cloned().collect();
        names.extend(store.running_tasks()?);
        let mut outcomes = Vec::new();
        for name in names.iter().filter(|name| !going.contains(name)) {
            let run = match store.task_named(name)? {
                Some(task) if task.standing == Standing::Queued => continue,
                Some(task) => task.run,
                None => self.latest_run(name)?,
            };
            let record = run.map(|run| self.find_record(run)).transpose()?.flatten();
            outcomes.push(record.and_then(|run| Outcome::of(&run)).unwrap_or_else(|| Outcome::lost(name, run)));
        }
        outcomes.into_iter().for_each(|outcome| self.commits.add(Change::Concluded(outcome)));
        Ok(())
    }

    /// Records a task. `caller` is None for one of a manifest, whose dependencies are names.
    pub fn add_task(
        &mut self,
        declared: &Declared,
        caller: Option<&Caller>,
        sandbox: &Differences,
        key: Option<&str>,
    ) -> Result<TaskRecord> {
        let launch = &declared.launch;
        validate::task(launch)?;
        self.check_launch(launch)?;
        let after = self.dependencies(launch, caller)?;
        let (id, name) = self.name_task(launch)?;
        let (_, warnings) = self.differences(launch, &declared.attributes, sandbox)?;
        let digest = key.map(|_| replay::digest(launch));
        let task = TaskRecord { after, warnings, digest, ..TaskRecord::new(id, name, declared, clock::wall()) };
        let known = self.tasks.schedule.queue(&task.queue);
        if let Some(Queue { name, max_queued, .. }) = known.as_ref().filter(|it| it.queued >= it.max_queued.into()) {
            let advice = format!("wait, or raise it with `vigil queue set {name} --max-queued N`");
            return Err(Code::TooLarge
                .error(format!("the queue {name} is at its limit of {max_queued} waiting tasks; {advice}")));
        }
        let arguments = launch.command.iter().chain(launch.env.values()).chain(&launch.env_entries);
        self.check_disk(2 * arguments.map(|text| text.as_bytes().len() as u64).sum::<u64>())?;
        let declared = restart::for_later(declared, &task.name);
        self.transact(|transaction| {
            if known.is_none() {
                let queue = Queue { name: task.queue.clone(), ..Queue::default() };
                transaction.set_queue(queue, Some(Settings::first(&task.queue)))?;
            }
            transaction.add_task(task, &declared, key)
        })
    }

    /// The names of the agents that `launch` comes after.
    fn dependencies(&self, launch: &Launch, caller: Option<&Caller>) -> Result<Vec<String>> {
        let mut names = BTreeSet::new();
        for reference in &launch.after {
            let name = match (self.find_task(reference)?, caller) {
                (Some(task), _) => Ok(task.name),
                _ if launch.name.as_ref() == Some(reference) => Ok(reference.clone()),
                (None, Some(caller)) => self.resolve(reference, caller).and_then(|id| self.agent_to_follow(id)),
                (None, None) => self.latest_run(reference)?.map(|_| reference.clone()).ok_or(Code::NotFound.error("")),
            };
            names.insert(
                name.map_err(|error| if error.code == Code::NotFound { no_dependency(reference) } else { error })?,
            );
        }
        match launch.name.as_ref().filter(|name| names.contains(*name)) {
            Some(name) => Err(Code::Invalid.error(format!("the dependencies form a cycle: {name} after {name}"))),
            None => Ok(names.into_iter().collect()),
        }
    }

    /// A dependency is an agent. An earlier run stands for it only if the later ones can be its restarts.
    fn agent_to_follow(&self, id: RunId) -> Result<String> {
        let run = self.record(id)?;
        let name = run.name.clone();
        if run.life.policy.restart == Restart::Never && self.latest_run(&name)? != Some(id) {
            let why = format!("{id} is over, and {name} has had a later run; to come after that one, give the name");
            return Err(Code::Invalid.error(why));
        }
        Ok(name)
    }

    /// Refuses a manifest's dependency that it does not declare itself, unless there is such an agent or task.
    pub fn check_dependency(&self, name: &str) -> Result<()> {
        if self.is_name_used(name)? { Ok(()) } else { Err(no_dependency(name)) }
    }

    pub(super) fn is_name_used(&self, name: &str) -> Result<bool> {
        Ok(self.latest_run(name)?.is_some() || self.find_named_task(name)?.is_some())
    }

    fn name_task(&self, launch: &Launch) -> Result<(TaskId, String)> {
        loop {
            let bits = random::bits();
            let made = || admission::name_for(launch.command[0].as_ref(), RunId(bits));
            let name = launch.name.clone().unwrap_or_else(made);
            if launch.name.is_some() || !self.is_name_used(&name)? {
                return Ok((TaskId(bits), name));
            }
        }
    }

    /// Makes the queue if it is new.
    pub fn set_queue(&mut self, name: &str, changes: &QueueChanges) -> Result<Queue> {
        validate::queue(name)?;
        let old = self.tasks.schedule.settings(name);
        let new = old.unwrap_or(Settings::first(name)).with(changes)?;
        if old != Some(new) {
            let queue = self.queue(name).unwrap_or(Queue { name: name.to_owned(), ..Queue::default() });
            self.transact(|transaction| transaction.set_queue(queue, Some(new)))?;
        }
        self.queue(name)
    }

    pub fn queue(&self, name: &str) -> Result<Queue> {
        self.tasks.schedule.queue(name).ok_or_else(|| no_queue(name))
    }

    pub fn find_named_task(&self, name: &str) -> Result<Option<TaskRecord>> {
        if self.tasks.schedule.is_empty() { Ok(None) } else { self.commits.store.task_named(name) }
    }

    /// The task with this name or id. The start of an id does too, unless an agent has that for its name.
    pub fn find_task(&self, reference: &str) -> Result<Option<TaskRecord>> {
        let store = &self.commits.store;
        match self.find_named_task(reference)? {
            None if reference.starts_with("t_") && self.latest_run(reference)?.is_none() => {
                let whole = prefix::complete(reference, "t_", |first, last| store.task_ids_within(first, last))?;
                whole.as_deref().unwrap_or(reference).parse().map_or(Ok(None), |id| store.task(id))
            }
            named => Ok(named),
        }
    }

    pub fn task(&self, reference: &str) -> Result<TaskRecord> {
        self.find_task(reference)?.ok_or_else(|| {
            let shown: String = reference.chars().take(200).collect();
            Code::NotFound.error(format!("there is no task {shown:?}; see `vigil queue ls`"))
        })
    }

    pub fn view_task(&self, task: &TaskRecord) -> Task {
        let shortage = |labels: &_| {
            let full = admission::check_caps(&self.runs.tree, labels, &self.config.capacity).err();
            full.as_ref().or(self.commits.error()).or(self.tasks.trouble.as_ref()).map(|error| error.message.clone())
        };
        let view = task.view();
        Task { reason: self.tasks.schedule.why(task.number, shortage).or(view.reason), ..view }
    }

    /// The run that a task's id or name means. An agent's earlier runs are not what became of its task.
    pub(super) fn run_of_task(&self, task: &TaskRecord) -> Result<RunId> {
        let (name, reason) = (&task.name, || self.view_task(task).reason.unwrap_or_default());
        match (task.run, task.standing) {
            (Some(run), _) if self.find_record(run)?.is_some() => Ok(run),
            (Some(_), _) => Err(Code::NotFound.error(format!("the run of the task {name} has been deleted"))),
            (None, Standing::Cancelled) => Err(Code::Cancelled.error(format!("{name} was cancelled: {}", reason()))),
            (None, _) => Err(Code::Queued.error(format!("{name} is queued, and has no run yet: {}", reason()))),
        }
    }
}

fn no_dependency(reference: &str) -> Error {
    let shown: String = reference.chars().take(200).collect();
    Code::NotFound.error(format!("there is no agent, run or task {shown:?} to come after; add that first"))
}

fn unreadable(number: u64) -> Error {
    Code::Internal.error(format!("the row of task {number} cannot be read"))
}
