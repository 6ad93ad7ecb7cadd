//! What this daemon has counted since it started, for Prometheus. Every label comes from a fixed list.

use std::time::Duration;

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;

use crate::lifecycle::{Activity, Cause, Life, State};
use crate::rules::Record;
use crate::rules::tasks::Schedule;
use crate::rules::tree::Tree;

const BUCKETS: [f64; 12] = [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 2.5];

type Labelled<M> = Family<[(&'static str, &'static str); 1], M>;

pub struct Metrics {
    pub restarts: Counter,
    pub adoptions: Counter,
    pub keeper_revivals: Counter,
    pub tasks_started: Counter,
    ends: u64,
    ends_by_state: Labelled<Counter>,
    ends_by_cause: Labelled<Counter>,
    commits: Histogram,
    exit_handling: Histogram,
}

impl Metrics {
    pub fn new() -> Self {
        let (restarts, adoptions, keeper_revivals, tasks_started) = Default::default();
        let (ends_by_state, ends_by_cause) = (Labelled::default(), Labelled::default());
        // A series that is there from the start shows its first rise.
        State::iter()
            .filter(|state| !state.is_live())
            .for_each(|end| drop(ends_by_state.get_or_create(&[("state", end.into())])));
        Cause::iter().for_each(|cause| drop(ends_by_cause.get_or_create(&[("cause", cause.into())])));
        let (commits, exit_handling) = (Histogram::new(BUCKETS), Histogram::new(BUCKETS));
        Self {
            restarts,
            adoptions,
            keeper_revivals,
            tasks_started,
            ends: 0,
            ends_by_state,
            ends_by_cause,
            commits,
            exit_handling,
        }
    }

    pub fn count_end(&mut self, life: &Life) {
        self.ends += 1;
        self.ends_by_state.get_or_create(&[("state", life.state().into())]).inc();
        life.cause().map(|cause| self.ends_by_cause.get_or_create(&[("cause", cause.into())]).inc());
    }

    pub fn ends(&self) -> u64 {
        self.ends
    }

    pub fn time_commit(&self, took: Duration) {
        self.commits.observe(took.as_secs_f64());
    }

    pub fn time_exits(&self, took: Duration, count: u64) {
        (0..count).for_each(|_| self.exit_handling.observe(took.as_secs_f64()));
    }

    /// The body of `/metrics`.
    pub fn text(&self, tree: &Tree, schedule: &Schedule, storage_failing: bool) -> Result<String, std::fmt::Error> {
        let (live, failing): (Labelled<Gauge>, Gauge) = Default::default();
        for state in State::iter().filter(|state| state.is_live()) {
            let count = tree.live_records().filter(|record| record.life.state() == state).count();
            live.get_or_create(&[("state", state.into())]).set(count as i64);
        }
        let active = Labelled::<Gauge>::default();
        for activity in Activity::iter() {
            let count = tree.live_records().filter_map(Record::doing).filter(|now| now.activity == activity).count();
            active.get_or_create(&[("activity", activity.into())]).set(count as i64);
        }
        let (tasks, paused): (Labelled<Gauge>, Gauge) = Default::default();
        let states = ["queued", "running", "exited", "failed", "cancelled"]
            .map(|it| tasks.get_or_create(&[("state", it)]).clone());
        for queue in schedule.queues() {
            let counts = [queue.queued, queue.running, queue.exited, queue.failed, queue.cancelled];
            states.iter().zip(counts).for_each(|(state, count)| _ = state.inc_by(count as i64));
            paused.inc_by(queue.paused.into());
        }
        failing.set(storage_failing.into());
        let mut all = Registry::with_prefix("vigil");
        all.register("runs", "Live runs by state", live);
        all.register("activity", "Live runs by what their agent is doing", active);
        all.register("runs_ended", "Runs that ended, by state", self.ends_by_state.clone());
        all.register("ends", "Runs that ended, by cause", self.ends_by_cause.clone());
        all.register("restarts", "Runs launched to replace one that ended", self.restarts.clone());
        all.register("tasks", "Tasks that are kept, by state", tasks);
        all.register("tasks_started", "Tasks that this daemon has started", self.tasks_started.clone());
        all.register("queues_paused", "Queues that are paused", paused);
        all.register("adoptions", "Live runs that this daemon took over as it started", self.adoptions.clone());
        all.register("keeper_revivals", "Keepers that this daemon has replaced", self.keeper_revivals.clone());
        all.register("storage_failing", "1 while changes cannot be committed", failing);
        all.register("commit_seconds", "The time that a transaction takes", self.commits.clone());
        let help = "From the daemon's wake to the commit of a run's end";
        all.register("exit_handling_seconds", help, self.exit_handling.clone());
        let mut text = String::new();
        prometheus_text::encode(&mut text, &all).map(|()| text)
    }
}
