//! The fault sweep: each system call of the daemon and of the keeper fails in turn, and every promise must hold.
//!
//! Each of the [`scenarios`] first runs with no fault, which counts its calls. A *point* is one of those calls, one
//! error that it can give (EMFILE, ENOSPC, EIO or ENOMEM, by the table in [`calls`]), and a mode. In the mode `once`
//! only that call fails. In the mode `lasting`, so does each later call of that process, or of its replacements, that
//! can give the error, for 250 ms. The binary is the ordinary one: a [`seccomp`] filter fails its calls from outside.
//! An agent's calls count as the keeper's until it executes its command, and never fail after that.
//!
//! When the fault has lifted, the oracle of the chaos tests checks the scenario's agents, a new launch, every event, and
//! that nothing is left in the kernel or the home. It excuses only these:
//!
//! - a request is refused, and then a refused launch must never run, and a stop that says `storage_full` must act;
//! - a process dies of the fault and the other revives it, with the losses that `docs/recovery.md` gives for that;
//! - output is dropped and counted under ENOSPC.
//!
//! Nothing restarts vigil, unless the scenario killed one process and the fault then killed the other.
//!
//! ```sh
//! cargo test --test chaos sweep                              # a sample from each scenario and role
//! VIGIL_SWEEP=all cargo test --test chaos sweep              # every point
//! VIGIL_SWEEP='stop keeper' cargo test --test chaos sweep    # the points that have all of these words
//! VIGIL_SWEEP='rm daemon fdatasync(home/vigil.db-wal) #1 EIO once' cargo test --test chaos sweep    # one point
//! ```
//!
//! | Variable | Meaning |
//! |---|---|
//! | `VIGIL_SWEEP` | `all`, or words of a point's name as a report prints it. `openat` also matches `openat(PATH)`. |
//! | `VIGIL_SWEEP_SAMPLE` | The most points to take from each scenario and role. Without `VIGIL_SWEEP` it is 10. |
//! | `VIGIL_SWEEP_SEED` | Chooses the sample, and the order of the points. The default is 1. |
//! | `VIGIL_SWEEP_WORLDS` | How many points run at once. The default is 5 for each core. |
//!
//! The sweep goes on after a failure, and names each failed point. A point that hangs takes `VIGIL_TEST_PATIENCE` to
//! fail. Some calls, such as a second read of a socket, come in one run and not in the next. A point whose call does not
//! come in two tries is reported as not reached, and does not count as covered.

mod calls;
mod injector;
mod report;
mod scenarios;
mod seccomp;
mod trial;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{env, fmt, thread};

use fastrand::Rng;

use self::injector::{Aim, Site};
use self::report::Report;
use self::scenarios::Scenario;
use crate::common::*;
use crate::setting;
use crate::tmpfs::Tmpfs;
use crate::world::Role;

const SAMPLE: u64 = 10;
/// Each site gets as many points as the most calls that it made in this many runs.
const COUNTING_RUNS: usize = 3;

struct Point {
    scenario: &'static Scenario,
    aim: Aim,
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Aim { site: Site { role, call, fault }, nth, lasting } = &self.aim;
        write!(f, "{} {role} {call} #{nth} {fault} {}", self.scenario.name, if *lasting { "lasting" } else { "once" })
    }
}

impl Point {
    fn has(&self, wanted: &[&str]) -> bool {
        let name = self.to_string();
        wanted
            .iter()
            .all(|wanted| name.split(' ').any(|word| word == *wanted || word.split('(').next() == Some(wanted)))
    }
}

/// Every point of a scenario.
fn points_of(scenario: &'static Scenario, scratch: &Path) -> Vec<Point> {
    let mut most = BTreeMap::new();
    for counted in race(COUNTING_RUNS, |_| trial::run(scenario, None, scratch)) {
        let passed = counted.unwrap_or_else(|failed| panic!("{} fails with no fault\n{}", scenario.name, failed.log));
        for (site, count) in passed.seen.counts {
            let known = most.entry(site).or_default();
            *known = count.max(*known);
        }
    }
    assert!(!most.is_empty(), "no call was seen in {}", scenario.name);
    let calls = most.iter().flat_map(|(site, count)| (1..=*count).map(move |nth| (site, nth)));
    let aims = calls.flat_map(|(site, nth)| [false, true].map(|lasting| Aim { site: site.clone(), nth, lasting }));
    aims.map(|aim| Point { scenario, aim }).collect()
}

/// The points that the variables ask for, in a random order. The report learns how many there are in all.
fn choose(scratch: &Path, report: &Report) -> Vec<Point> {
    let asked = env::var("VIGIL_SWEEP").unwrap_or_default();
    let wanted: Vec<_> = asked.split_whitespace().filter(|word| *word != "all").collect();
    let sample = setting("VIGIL_SWEEP_SAMPLE", if asked.is_empty() { SAMPLE } else { u64::MAX });
    let mut rng = Rng::with_seed(setting("VIGIL_SWEEP_SEED", 1));
    let named = scenarios::ALL.iter().find(|scenario| wanted.contains(&scenario.name));
    let mut chosen = Vec::new();
    for scenario in named.map_or(&scenarios::ALL[..], std::slice::from_ref) {
        let mut points = points_of(scenario, scratch);
        points.iter().for_each(|point| report.exists(point));
        points.retain(|point| point.has(&wanted));
        rng.shuffle(&mut points);
        let (daemon, keeper): (Vec<_>, _) = points.into_iter().partition(|point| point.aim.site.role == Role::Daemon);
        chosen.extend([daemon, keeper].into_iter().flat_map(|points| points.into_iter().take(sample as usize)));
    }
    assert!(!chosen.is_empty(), "no point has the words {asked:?}");
    rng.shuffle(&mut chosen);
    chosen
}

fn sweep() {
    // A sync costs nothing there, and can be failed all the same.
    let scratch = janitor::scratch_in(&env::temp_dir());
    let _memory = Tmpfs::mount(scratch.path());
    let report = Report::new();
    let (points, next) = (choose(scratch.path(), &report), AtomicUsize::new(0));
    let worlds = setting("VIGIL_SWEEP_WORLDS", 5 * thread::available_parallelism().unwrap().get() as u64);
    report.begin(points.len());
    race(worlds as usize, |_| {
        while let Some(point) = points.get(next.fetch_add(1, SeqCst)) {
            let attempt = || trial::run(point.scenario, Some(&point.aim), scratch.path());
            report.add(
                point,
                attempt().and_then(|first| if first.seen.failed_calls > 0 { Ok(first) } else { attempt() }),
            );
        }
    });
    report.conclude();
}

#[test]
fn every_promise_holds_whichever_system_call_fails() {
    in_pid_namespace_at_length(sweep);
}
