//! Counters and histograms in Prometheus's text format. Every label comes from a fixed list.

use std::collections::BTreeMap;
use std::fmt::{self, Formatter};
use std::time::Duration;

use strum::IntoEnumIterator;

use super::engine::Engine;
use crate::lifecycle::{Cause, State};

const BUCKETS: [f64; 12] = [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 2.5];

#[derive(Default)]
pub struct Histogram {
    buckets: [u64; BUCKETS.len()],
    count: u64,
    sum: f64,
}

impl Histogram {
    pub fn observe(&mut self, took: Duration, times: u64) {
        let seconds = took.as_secs_f64();
        self.buckets
            .iter_mut()
            .zip(BUCKETS)
            .filter(|(_, bound)| seconds <= *bound)
            .for_each(|(bucket, _)| *bucket += times);
        self.count += times;
        self.sum += seconds * times as f64;
    }

    fn write(&self, f: &mut Formatter<'_>, name: &str, help: &str) -> fmt::Result {
        heading(f, name, "histogram", help)?;
        for (bound, count) in BUCKETS.iter().zip(self.buckets) {
            writeln!(f, "{name}_bucket{{le=\"{bound}\"}} {count}")?;
        }
        writeln!(f, "{name}_bucket{{le=\"+Inf\"}} {0}\n{name}_sum {1}\n{name}_count {0}", self.count, self.sum)
    }
}

/// What this daemon has counted since it started.
#[derive(Default)]
pub struct Metrics {
    ends: BTreeMap<(State, Cause), u64>,
    pub restarts: u64,
    pub adoptions: u64,
    pub keeper_revivals: u64,
    pub commits: Histogram,
    pub exit_handling: Histogram,
}

impl Metrics {
    pub fn count_end(&mut self, state: State, cause: Cause) {
        *self.ends.entry((state, cause)).or_default() += 1;
    }

    pub fn ends(&self) -> u64 {
        self.ends.values().sum()
    }
}

fn heading(f: &mut Formatter<'_>, name: &str, kind: &str, help: &str) -> fmt::Result {
    writeln!(f, "# HELP {name} {help}\n# TYPE {name} {kind}")
}

/// The body of `/metrics`.
pub struct Exposition<'a>(pub &'a Engine);

impl fmt::Display for Exposition<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (engine, metrics) = (self.0, &self.0.metrics);
        let ends = |pick: &dyn Fn(&(State, Cause)) -> bool| -> u64 {
            metrics.ends.iter().filter(|(end, _)| pick(end)).map(|(_, count)| count).sum()
        };
        heading(f, "vigil_runs", "gauge", "Live runs by state.")?;
        for state in State::iter().filter(|state| state.is_live()) {
            writeln!(
                f,
                "vigil_runs{{state=\"{state}\"}} {}",
                engine.live_states().filter(|found| *found == state).count()
            )?;
        }
        heading(f, "vigil_runs_ended_total", "counter", "Runs that ended, by state.")?;
        for state in State::iter().filter(|state| !state.is_live()) {
            writeln!(f, "vigil_runs_ended_total{{state=\"{state}\"}} {}", ends(&|end| end.0 == state))?;
        }
        heading(f, "vigil_ends_total", "counter", "Runs that ended, by cause.")?;
        for cause in Cause::iter() {
            writeln!(f, "vigil_ends_total{{cause=\"{cause}\"}} {}", ends(&|end| end.1 == cause))?;
        }
        for (name, kind, help, value) in [
            ("vigil_restarts_total", "counter", "Runs launched to replace one that ended.", metrics.restarts),
            (
                "vigil_adoptions_total",
                "counter",
                "Live runs that this daemon took over as it started.",
                metrics.adoptions,
            ),
            (
                "vigil_keeper_revivals_total",
                "counter",
                "Keepers that this daemon has replaced.",
                metrics.keeper_revivals,
            ),
            (
                "vigil_storage_failing",
                "gauge",
                "1 while changes cannot be committed.",
                engine.storage_error().is_some().into(),
            ),
        ] {
            heading(f, name, kind, help)?;
            writeln!(f, "{name} {value}")?;
        }
        metrics.commits.write(f, "vigil_commit_seconds", "The time that a transaction takes.")?;
        metrics.exit_handling.write(
            f,
            "vigil_exit_handling_seconds",
            "From the daemon's wake to the commit of a run's end.",
        )
    }
}
