//! The schedule beside a model that looks through every task for each choice.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::*;
use crate::api::{Launch, QueueChanges, TaskId};
use crate::lifecycle::{RunId, State, Time};
use crate::rules::Declared;

const QUEUES: [&str; 3] = ["a", "b", crate::api::UNLIMITED_QUEUE];
/// The caps on all live runs, and on those of one team.
const CAPS: (usize, usize) = (6, 2);

/// What the database would hold.
struct Model {
    schedule: Schedule,
    tasks: Vec<(TaskRecord, Vec<Wait>)>,
    settings: BTreeMap<&'static str, Settings>,
}

fn now() -> Time {
    Time::from_micros(0)
}

fn empty_schedule() -> Schedule {
    Schedule::new(["team".to_owned()])
}

impl Model {
    fn all(&self, standing: Standing) -> impl Iterator<Item = &TaskRecord> {
        self.tasks.iter().map(|(task, _)| task).filter(move |task| task.standing == standing)
    }

    fn has_room(&self, labels: &BTreeMap<String, String>) -> bool {
        let mates = |team| self.all(Standing::Running).filter(|task| task.labels.get("team") == Some(team)).count();
        self.all(Standing::Running).count() < CAPS.0 && labels.get("team").is_none_or(|team| mates(team) < CAPS.1)
    }

    /// The rule, as the manual states it.
    fn expected(&self) -> Option<u64> {
        let may_start = |task: &&TaskRecord| {
            let Settings { parallel, paused, .. } = self.settings[&*task.queue];
            let busy = self.all(Standing::Running).filter(|other| other.queue == task.queue).count();
            let has_exited = |name: &String| self.all(Standing::Exited).any(|other| other.name == *name);
            !paused
                && parallel.is_none_or(|slots| busy < slots as usize)
                && task.after.iter().all(has_exited)
                && self.has_room(&task.labels)
        };
        let first = self.all(Standing::Queued).filter(may_start).min_by_key(|it| (Reverse(it.priority), it.number));
        first.map(|task| task.number)
    }

    fn waits_of(&self, task: &TaskRecord) -> Vec<Wait> {
        let others = self.tasks.iter().map(|(other, _)| other);
        let unmet = others.filter(|other| task.after.contains(&other.name) && other.standing != Standing::Exited);
        unmet.map(|other| Wait { name: other.name.clone(), failure: other.blame.clone() }).collect()
    }

    fn put(&mut self, task: TaskRecord) {
        let (index, waits) = (task.number as usize, self.waits_of(&task));
        match self.tasks.get_mut(index) {
            Some(old) => self.schedule.apply(Update::Left(std::mem::replace(old, (task.clone(), waits.clone())).0)),
            None => self.tasks.push((task.clone(), waits.clone())),
        }
        self.schedule.apply(Update::Entered(task.clone(), waits));
        if task.is_finished() {
            self.schedule.free_slot(RunId(task.number));
            for (_, waits) in &mut self.tasks {
                let open = |wait: &Wait| wait.name == task.name && wait.failure.is_none();
                waits.iter_mut().filter(|wait| open(wait)).for_each(|wait| wait.failure.clone_from(&task.blame));
                waits.retain(|wait| !open(wait));
            }
            self.schedule.apply(Update::Settled(Wait { name: task.name, failure: task.blame }));
        }
    }

    fn add(&mut self, random: &mut fastrand::Rng) {
        let number = self.tasks.len() as u64;
        let launch = Launch {
            queue: random.choice(QUEUES).map(Into::into),
            priority: Some(random.i32(-1..=1)),
            labels: random
                .choice(["team", "free"])
                .map(|key| (key.into(), random.u8(..3).to_string()))
                .into_iter()
                .collect(),
            ..Launch::default()
        };
        let declared = Declared { launch, source: None, attributes: Default::default() };
        let task = TaskRecord::new(TaskId(number), format!("t{number}"), &declared, now());
        let after = (number.saturating_sub(6)..number).filter(|_| random.u8(..8) == 0).map(|n| format!("t{n}"));
        self.put(TaskRecord { number, after: after.collect(), ..task });
    }

    fn pick(&self, random: &mut fastrand::Rng, standing: Standing) -> Option<TaskRecord> {
        random.choice(self.all(standing).collect::<Vec<_>>()).cloned()
    }

    /// A new daemon, which knows only what is stored.
    fn restart(&mut self) {
        let mut schedule = empty_schedule();
        self.settings.iter().for_each(|(queue, set)| schedule.apply(Update::Set(queue.to_string(), Some(*set))));
        self.tasks.iter().for_each(|(task, waits)| schedule.apply(Update::Entered(task.clone(), waits.clone())));
        self.all(Standing::Running).for_each(|task| schedule.take_slot(RunId(task.number), &task.queue));
        self.schedule = schedule;
    }

    fn end(&mut self, task: &TaskRecord, fails: bool) {
        let exited = Outcome { state: State::Exited, failure: None, ..Outcome::lost(&task.name, None) };
        self.put(task.ended(&if fails { Outcome::lost(&task.name, None) } else { exited }, now()));
    }

    fn set(&mut self, queue: &'static str, changes: &QueueChanges) {
        self.settings.insert(queue, self.settings[queue].with(changes).unwrap());
        self.schedule.apply(Update::Set(queue.into(), Some(self.settings[queue])));
    }

    /// Cancels and starts what the schedule says, and checks each choice. Gives the number of starts.
    fn advance(&mut self) -> usize {
        while let Some((number, wait)) = { self.schedule.doomed().next().map(|(n, wait)| (n, wait.clone())) } {
            let task = &self.tasks[number as usize].0;
            assert!(task.standing == Standing::Queued && task.after.contains(&wait.name), "{task:?} is doomed");
            self.put(task.cancelled(wait.reason(), wait.failure, now()));
        }
        let is_hopeless = |task: &TaskRecord| self.waits_of(task).iter().any(|wait| wait.failure.is_some());
        assert!(!self.all(Standing::Queued).any(is_hopeless), "a task waits for one that has failed");
        let mut starts = 0;
        loop {
            let next = self.schedule.next(|labels| self.has_room(labels));
            assert_eq!(next, self.expected());
            let Some(task) = next.map(|number| self.tasks[number as usize].0.clone()) else { return starts };
            self.put(task.started(RunId(task.number), now()));
            self.schedule.take_slot(RunId(task.number), &task.queue);
            starts += 1;
        }
    }

    fn check_counts(&self) {
        for queue in self.schedule.queues() {
            let count = |standing| self.all(standing).filter(|task| task.queue == queue.name).count() as u64;
            let counted =
                [Standing::Queued, Standing::Running, Standing::Exited, Standing::Failed, Standing::Cancelled];
            assert_eq!([queue.queued, queue.running, queue.exited, queue.failed, queue.cancelled], counted.map(count));
            assert_eq!(queue.busy, queue.running);
        }
    }
}

#[test]
fn the_schedule_chooses_what_a_look_through_every_task_would_and_leaves_none_behind() {
    let mut starts = 0;
    for seed in 0..60 {
        println!("seed {seed}");
        let random = &mut fastrand::Rng::with_seed(seed);
        let settings = QUEUES.map(|queue| (queue, Settings::first(queue))).into();
        let mut model = Model { schedule: empty_schedule(), tasks: Vec::new(), settings };
        for _ in 0..150 {
            match random.u8(..20) {
                0..8 => model.add(random),
                8..14 => _ = model.pick(random, Standing::Running).map(|task| model.end(&task, random.u8(..5) == 0)),
                14 => {
                    _ = model.pick(random, Standing::Queued).map(|it| model.put(it.cancelled("".into(), None, now())))
                }
                15 => _ = model.pick(random, Standing::Failed).map(|task| model.put(task.requeued(now()))),
                16 => _ = model.pick(random, Standing::Cancelled).map(|task| model.put(task.requeued(now()))),
                17 => model.restart(),
                _ => {
                    let (parallel, paused) = (Some(random.u32(1..5)), Some(random.u8(..3) == 0));
                    model.set(QUEUES[random.usize(..3)], &QueueChanges { parallel, paused, max_queued: None });
                }
            }
            // A daemon can also die between a failure and the cancellations that follow it.
            if random.u8(..10) == 0 {
                model.restart();
            }
            starts += model.advance();
            model.check_counts();
        }
        QUEUES.iter().for_each(|queue| model.set(queue, &QueueChanges { paused: Some(false), ..Default::default() }));
        model.advance();
        while let Some(task) = model.pick(random, Standing::Running) {
            model.end(&task, false);
            model.advance();
        }
        assert!(model.schedule.queues().all(|queue| queue.is_idle()) && model.schedule.awaited().next().is_none());
    }
    assert!(starts > 1000, "only {starts} starts");
}

#[test]
fn a_choice_asks_about_no_more_labels_when_many_tasks_wait() {
    let mut schedule = empty_schedule();
    for number in 0..10_000 {
        let team = if number < 9_999 { "full" } else { "other" };
        let launch = Launch { labels: [("team".into(), team.into())].into(), ..Launch::default() };
        let declared = Declared { launch, source: None, attributes: Default::default() };
        let task = TaskRecord::new(TaskId(number), number.to_string(), &declared, now());
        schedule.apply(Update::Entered(TaskRecord { number, ..task }, Vec::new()));
    }
    let asked = std::cell::Cell::new(0);
    let next = schedule.next(|labels| {
        asked.set(asked.get() + 1);
        labels.get("team").is_none_or(|team| team != "full")
    });
    assert_eq!((next, asked.get()), (Some(9_999), 3));
}
