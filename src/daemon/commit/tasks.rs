//! Every change of a task or a queue. Each reads the database within its own transaction, and leaves the updates
//! that bring the schedule in line once that is committed.
//!
//! A task only ever begins to wait for an agent that has no result yet, at a moment when nothing waits for the task
//! itself. So the dependencies cannot form a cycle.

use std::collections::VecDeque;
use std::time::Instant;

use super::Transaction;
use crate::api::{Code, Event, Queue, Result};
use crate::rules::tasks::{Outcome, Settings, Standing, TaskRecord, Update, Wait};
use crate::rules::{Declared, Record};

impl Transaction<'_> {
    fn task_event(&mut self, name: &str, task: &TaskRecord) -> Result<()> {
        let event = self.next_event(format!("task.{name}"));
        self.record(&Event { task: Some(task.brief_view()), ..event })
    }

    /// `waits` are those of a task that is now queued.
    fn replace_task(&mut self, old: &TaskRecord, new: &TaskRecord, waits: Vec<Wait>) -> Result<()> {
        self.tasks.extend([Update::Left(old.clone()), Update::Entered(new.clone(), waits)]);
        self.store.update_task(new)
    }

    fn settle_waits(&mut self, name: &str, failure: Option<String>) -> Result<()> {
        let wait = Wait { name: name.to_owned(), failure };
        self.store.settle_waits(&wait)?;
        self.tasks.push(Update::Settled(wait));
        Ok(())
    }

    /// `queue` is as it was before.
    pub fn set_queue(&mut self, queue: Queue, settings: Option<Settings>) -> Result<()> {
        self.store.set_queue(&queue.name, settings.as_ref())?;
        self.tasks.push(Update::Set(queue.name.clone(), settings));
        let (kind, queue) = match settings {
            Some(Settings { parallel, paused, max_queued }) => {
                ("changed", Queue { parallel, paused, max_queued, ..queue })
            }
            None => ("removed", queue),
        };
        let event = self.next_event(format!("queue.{kind}"));
        self.record(&Event { queue: Some(queue), ..event })
    }

    /// The latest run of an agent, and its result if it has one.
    fn agent(&self, name: &str) -> Result<Option<Option<Outcome>>> {
        let Some(id) = self.store.latest_run(name)? else {
            return Ok(None);
        };
        Ok(self.tree.get(id).map(Outcome::of).or(self.store.run(id)?.as_ref().map(Outcome::of)))
    }

    /// Those of the agents `names` that have not exited.
    fn unmet<'a>(&self, names: impl IntoIterator<Item = &'a String>) -> Result<Vec<Wait>> {
        let wait = |name: &String| {
            let failure = match (self.store.task_named(name)?, self.agent(name)?) {
                (Some(task), _) if task.standing == Standing::Exited => return Ok(None),
                (Some(task), _) => task.blame,
                (None, Some(Some(Outcome { failure: None, .. }))) => return Ok(None),
                (None, Some(outcome)) => outcome.and_then(|outcome| outcome.blame()),
                (None, None) => Outcome::lost(name, None).blame(),
            };
            Ok(Some(Wait { name: name.clone(), failure }))
        };
        names.into_iter().filter_map(|name| wait(name).transpose()).collect()
    }

    /// Makes way for a new use of `name`. A finished task that had it is forgotten.
    fn free_name(&mut self, name: &str) -> Result<()> {
        match self.store.task_named(name)? {
            Some(task) if task.is_finished() => self.delete_task(task),
            Some(task) => Err(task.name_is_taken()),
            None => Ok(()),
        }
    }

    pub fn add_task(&mut self, mut task: TaskRecord, declared: &Declared, key: Option<&str>) -> Result<TaskRecord> {
        self.free_name(&task.name)?;
        if let Some(None) = self.agent(&task.name)? {
            let why = format!("the agent {} is live, or is about to restart; stop it, or use another name", task.name);
            return Err(Code::AgentBusy.error(why));
        }
        let waits = self.unmet(&task.after)?;
        task.number = self.store.insert_task(&task, key)?;
        self.store.declare_task(task.number, Some(declared))?;
        self.store.set_waits(task.number, &waits)?;
        self.tasks.push(Update::Entered(task.clone(), waits));
        self.task_event("queued", &task).map(|()| task)
    }

    /// Gives a new run its name: it is the latest of its task, whose launch is now its agent's, or it is no task's.
    pub fn give_name_to(&mut self, run: &Record) -> Result<()> {
        match self.start_task(run)? {
            Some(number) => self.store.declare_task(number, None),
            None => self.free_name(&run.name),
        }
    }

    /// Makes `run` the latest of its task, if it has one, and gives that task's number.
    pub(super) fn start_task(&mut self, run: &Record) -> Result<Option<u64>> {
        let Some(old) = run.task.as_ref().map(|task| self.store.task(task.id)).transpose()?.flatten() else {
            return Ok(None);
        };
        let new = old.started(run.id, self.now);
        self.replace_task(&old, &new, Vec::new())?;
        if old.standing != Standing::Running {
            self.task_event("started", &new)?;
        }
        Ok(Some(new.number))
    }

    /// Records an agent's final result, for its task and for those that wait for it.
    pub(super) fn conclude(&mut self, outcome: &Outcome) -> Result<()> {
        match self.store.task_named(&outcome.name)?.filter(|task| !task.is_finished()) {
            Some(old) if old.standing == Standing::Running && old.run == outcome.run => {
                let new = old.ended(outcome, self.now);
                match new.standing == Standing::Failed && !outcome.remove {
                    true => self.store.keep_launch_for(&new)?,
                    false => self.store.declare_task(new.number, None)?,
                }
                self.replace_task(&old, &new, Vec::new())?;
                self.task_event(new.standing.into(), &new)?;
            }
            // The run is an earlier one, from a backup.
            Some(_) => return Ok(()),
            None => {}
        }
        self.settle_waits(&outcome.name, outcome.blame())
    }

    fn cancel(&mut self, old: &TaskRecord, new: &TaskRecord) -> Result<()> {
        self.replace_task(old, new, Vec::new())?;
        self.task_event("cancelled", new)?;
        self.settle_waits(&new.name, new.blame.clone())
    }

    /// Cancels a queued task, which someone has `withdrawn` or which cannot be launched.
    pub fn cancel_task(&mut self, task: &TaskRecord, reason: String, withdrawn: bool) -> Result<()> {
        self.cancel(task, &TaskRecord { withdrawn, ..task.cancelled(reason, None, self.now) })
    }

    /// Keeps a task that is cancelled already from coming back with its dependency.
    pub fn withdraw(&mut self, task: &TaskRecord) -> Result<()> {
        self.replace_task(task, &TaskRecord { withdrawn: true, ..task.clone() }, Vec::new())
    }

    /// Cancels tasks whose dependency has failed, and those after them, until the time is up.
    pub fn cancel_doomed(&mut self, mut doomed: VecDeque<(u64, Wait)>, until: Instant) -> Result<()> {
        while let Some((number, wait)) = doomed.pop_front() {
            if let Some(task) = self.store.task_numbered(number)?.filter(|task| task.standing == Standing::Queued) {
                self.cancel(&task, &task.cancelled(wait.reason(), wait.failure.clone(), self.now))?;
                let next = Wait { name: task.name, ..wait };
                doomed.extend(self.store.let_down_by(&next.name)?.into_iter().map(|number| (number, next.clone())));
            }
            if Instant::now() >= until {
                break;
            }
        }
        Ok(())
    }

    /// Queues a failed or cancelled task again, or says why it cannot be.
    pub fn requeue(&mut self, old: &TaskRecord) -> Result<Result<(), String>> {
        let Some(Declared { launch, .. }) = self.store.task_launch(old)? else {
            return Ok(Err("its environment was deleted with its run; add it again".into()));
        };
        let waits = self.unmet(self.store.waits_of(old.number)?.iter().map(|wait| &wait.name))?;
        if let Some(failed) = waits.iter().find(|wait| wait.failure.is_some()) {
            return Ok(Err(format!("{}; run that again first", failed.reason())));
        }
        // Its run may have been relabelled.
        let new = TaskRecord { labels: launch.labels, ..old.requeued(self.now) };
        self.store.set_waits(new.number, &waits)?;
        self.replace_task(old, &new, waits)?;
        self.task_event("queued", &new).map(Ok)
    }

    /// Forgets a finished task, with its environment. Its runs stay.
    pub fn delete_task(&mut self, task: TaskRecord) -> Result<()> {
        self.store.delete_task(task.number)?;
        self.tasks.push(Update::Left(task));
        Ok(())
    }
}
