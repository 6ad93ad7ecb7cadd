//! Which task starts next.
//!
//! The schedule follows the database, one committed [`Update`] at a time, and holds only what the choice needs. A task
//! that could start is kept in order of its rank, so neither a change nor a choice looks through the tasks that wait.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::{Settings, Standing, TaskRecord, Wait};
use crate::api::Queue;
use crate::lifecycle::RunId;

/// The lowest starts first: by priority, and then by arrival.
type Rank = (Reverse<i32>, u64);
/// Those of a task's labels that `[capacity]` caps. Tasks with the same ones have room, or lack it, together.
type Capped = BTreeMap<String, String>;

/// A committed change.
#[derive(Clone, Debug)]
pub enum Update {
    /// The task is no longer as it was here.
    Left(TaskRecord),
    /// The task is now as it is here. If it is queued, these are its dependencies that have not exited.
    Entered(TaskRecord, Vec<Wait>),
    /// The agent has exited or, with a failure, never will.
    Settled(Wait),
    /// None deletes the queue.
    Set(String, Option<Settings>),
}

#[derive(Debug)]
struct Waiting {
    queue: Arc<str>,
    rank: Rank,
    capped: Arc<Capped>,
    unmet: BTreeSet<String>,
}

#[derive(Debug)]
struct Line {
    name: Arc<str>,
    settings: Settings,
    busy: u64,
    /// By [`Standing`].
    counts: [u64; 5],
    /// The tasks that wait for no other agent, and the first of each of those sets.
    ready: BTreeMap<Arc<Capped>, BTreeSet<Rank>>,
    heads: BTreeMap<Rank, Arc<Capped>>,
}

impl Line {
    fn has_free_slot(&self) -> bool {
        self.settings.parallel.is_none_or(|slots| self.busy < slots.into())
    }

    fn set_ready(&mut self, Waiting { rank, capped, .. }: &Waiting, is_ready: bool) {
        let ranks = self.ready.entry(capped.clone()).or_default();
        ranks.first().inspect(|head| drop(self.heads.remove(head)));
        let _ = if is_ready { ranks.insert(*rank) } else { ranks.remove(rank) };
        match ranks.first() {
            Some(head) => drop(self.heads.insert(*head, capped.clone())),
            None => drop(self.ready.remove(capped)),
        }
    }

    fn view(&self) -> Queue {
        let (Settings { parallel, paused, max_queued }, busy) = (self.settings, self.busy);
        let [queued, running, exited, failed, cancelled] = self.counts;
        let name = self.name.to_string();
        Queue { name, parallel, paused, max_queued, busy, queued, running, exited, failed, cancelled }
    }
}

#[derive(Debug, Default)]
pub struct Schedule {
    /// The keys of `[capacity.labels]`.
    caps: BTreeSet<String>,
    no_labels: Arc<Capped>,
    lines: BTreeMap<Arc<str>, Line>,
    /// The queues that have both a free slot and a task for it. Unless room is short, it is empty between events.
    open: BTreeSet<Arc<str>>,
    waiting: BTreeMap<u64, Waiting>,
    /// By an agent's name: the tasks that wait for its result.
    dependents: BTreeMap<String, BTreeSet<u64>>,
    /// The tasks that are still to be cancelled, each with the dependency that failed.
    doomed: BTreeMap<u64, Wait>,
    /// The queue of each run that has a slot.
    slots: HashMap<RunId, Arc<str>>,
}

impl Schedule {
    pub fn new(caps: impl IntoIterator<Item = String>) -> Self {
        Self { caps: caps.into_iter().collect(), ..Self::default() }
    }

    /// The number of the task to start now, if `has_room` for a run with its labels.
    pub fn next(&self, has_room: impl Fn(&Capped) -> bool) -> Option<u64> {
        if self.open.is_empty() || !has_room(&self.no_labels) {
            return None;
        }
        let first = |queue| self.lines[queue].heads.iter().find(|(_, capped)| has_room(capped));
        self.open.iter().filter_map(first).map(|(rank, _)| *rank).min().map(|(_, number)| number)
    }

    pub fn apply(&mut self, update: Update) {
        match update {
            Update::Left(task) => self.leave(&task),
            Update::Entered(task, waits) => self.enter(&task, waits),
            Update::Settled(wait) => self.settle(&wait),
            Update::Set(queue, Some(settings)) => self.change(&queue, |line| line.settings = settings),
            Update::Set(queue, None) => {
                self.open.remove(&*queue);
                self.lines.remove(&*queue);
            }
        }
    }

    /// Counts tasks that an earlier daemon saw to their end.
    pub fn count(&mut self, queue: &str, standing: Standing, tasks: u64) {
        self.change(queue, |line| line.counts[standing as usize] += tasks);
    }

    pub fn take_slot(&mut self, run: RunId, queue: &str) {
        self.change(queue, |line| line.busy += 1);
        self.slots.insert(run, self.lines[queue].name.clone());
    }

    pub fn free_slot(&mut self, run: RunId) {
        if let Some(queue) = self.slots.remove(&run) {
            self.change(&queue, |line| line.busy -= 1);
        }
    }

    fn change(&mut self, queue: &str, change: impl FnOnce(&mut Line)) {
        let line = self.lines.entry(queue.into()).or_insert_with_key(|name| {
            let (busy, counts, ready, heads) = Default::default();
            Line { name: name.clone(), settings: Settings::first(queue), busy, counts, ready, heads }
        });
        change(line);
        match !line.settings.paused && line.has_free_slot() && !line.heads.is_empty() {
            true => self.open.insert(line.name.clone()),
            false => self.open.remove(queue),
        };
    }

    fn enter(&mut self, task: &TaskRecord, waits: Vec<Wait>) {
        self.count(&task.queue, task.standing, 1);
        if task.standing != Standing::Queued {
            return;
        }
        let is_capped = |(key, value): &(&String, &String)| {
            !self.caps.is_empty() && (self.caps.contains(*key) || self.caps.contains(&format!("{key}={value}")))
        };
        let capped: Capped = task.labels.iter().filter(is_capped).map(|(k, v)| (k.clone(), v.clone())).collect();
        let waiting = Waiting {
            queue: self.lines[&*task.queue].name.clone(),
            rank: (Reverse(task.priority), task.number),
            capped: if capped.is_empty() { self.no_labels.clone() } else { capped.into() },
            unmet: waits.iter().map(|wait| wait.name.clone()).collect(),
        };
        if waits.is_empty() {
            self.change(&task.queue, |line| line.set_ready(&waiting, true));
        }
        for wait in waits {
            match wait.failure {
                Some(_) => _ = self.doomed.entry(task.number).or_insert(wait),
                None => _ = self.dependents.entry(wait.name).or_default().insert(task.number),
            }
        }
        self.waiting.insert(task.number, waiting);
    }

    fn leave(&mut self, task: &TaskRecord) {
        let waiting = self.waiting.remove(&task.number);
        self.doomed.remove(&task.number);
        for name in waiting.iter().flat_map(|waiting| &waiting.unmet) {
            if let Some(numbers) = self.dependents.get_mut(name)
                && numbers.remove(&task.number)
                && numbers.is_empty()
            {
                self.dependents.remove(name);
            }
        }
        self.change(&task.queue, |line| {
            let count = &mut line.counts[task.standing as usize];
            *count = count.saturating_sub(1);
            waiting.inspect(|waiting| line.set_ready(waiting, false));
        });
    }

    /// A dependency that failed stays unmet, so a doomed task never becomes ready.
    fn settle(&mut self, wait: &Wait) {
        for number in self.dependents.remove(&wait.name).unwrap_or_default() {
            if wait.failure.is_some() {
                self.doomed.entry(number).or_insert_with(|| wait.clone());
            } else if let Some(mut waiting) = self.waiting.remove(&number) {
                waiting.unmet.remove(&wait.name);
                if waiting.unmet.is_empty() {
                    self.change(&waiting.queue, |line| line.set_ready(&waiting, true));
                }
                self.waiting.insert(number, waiting);
            }
        }
    }

    /// Whether there is no queue, and so no task.
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// Whether a task is to be cancelled, or could start if there were room.
    pub fn has_work(&self) -> bool {
        !self.open.is_empty() || !self.doomed.is_empty()
    }

    pub fn doomed(&self) -> impl Iterator<Item = (u64, &Wait)> {
        self.doomed.iter().map(|(number, wait)| (*number, wait))
    }

    pub fn is_awaited(&self, name: &str) -> bool {
        self.dependents.contains_key(name)
    }

    pub fn awaited(&self) -> impl Iterator<Item = &String> {
        self.dependents.keys()
    }

    pub fn is_queued(&self, number: u64) -> bool {
        self.waiting.contains_key(&number)
    }

    pub fn settings(&self, queue: &str) -> Option<Settings> {
        self.lines.get(queue).map(|line| line.settings)
    }

    pub fn queue(&self, name: &str) -> Option<Queue> {
        self.lines.get(name).map(Line::view)
    }

    pub fn queues(&self) -> impl Iterator<Item = Queue> {
        self.lines.values().map(Line::view)
    }

    /// What a queued task waits for. `shortage` says why there is no room for a run with these labels.
    pub fn why(&self, number: u64, shortage: impl FnOnce(&Capped) -> Option<String>) -> Option<String> {
        let Waiting { queue, capped, unmet, .. } = self.waiting.get(&number)?;
        let line = &self.lines[queue];
        Some(if !unmet.is_empty() {
            let names: Vec<_> = unmet.iter().take(3).map(String::as_str).collect();
            let more = (unmet.len() > names.len()).then(|| format!(" and {} more", unmet.len() - names.len()));
            format!("it waits for {}{}", names.join(", "), more.unwrap_or_default())
        } else if line.settings.paused {
            "its queue is paused".to_owned()
        } else if !line.has_free_slot() {
            format!("it waits for a slot ({} of {} in use)", line.busy, line.settings.parallel.unwrap_or_default())
        } else {
            shortage(capped).unwrap_or_else(|| "it is about to start".to_owned())
        })
    }
}
