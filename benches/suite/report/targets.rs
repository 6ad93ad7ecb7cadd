//! vigil's targets, and whether a run met them.

use std::collections::BTreeMap;

use super::count;
use crate::results::{Results, Timing};
use crate::supervisors::PEERS;

#[derive(Clone, Copy)]
enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

use Bound::{AtLeast, AtMost};

/// One row for each target that the run measured: the work, the target, the figure and the verdict.
pub fn rows(results: &Results) -> Vec<Vec<String>> {
    let targets = exits(results).into_iter().chain(growth(results)).chain(costs(results));
    let row = |(work, bound, unit, figure): Target| {
        let figure = figure?;
        let (target, met) = match bound {
            AtMost(limit) => (format!("≤ {limit}{unit}"), figure <= limit),
            AtLeast(limit) => (format!("≥ {limit}{unit}"), figure >= limit),
        };
        let digits = if unit.is_empty() { 0 } else { 2 };
        Some(vec![work, target, format!("{figure:.digits$}{unit}"), (if met { "met" } else { "**missed**" }).into()])
    };
    targets.filter_map(row).collect()
}

type Target = (String, Bound, &'static str, Option<f64>);

fn ratio(timings: &BTreeMap<String, Timing>, of: &str, to: &str) -> Option<f64> {
    Some(timings.get(of)?.p50 / timings.get(to)?.p50)
}

fn times(work: impl Into<String>, limit: f64, figure: Option<f64>) -> Target {
    (work.into(), AtMost(limit), "×", figure)
}

fn exits(Results { timings, sizes, .. }: &Results) -> Vec<Target> {
    let ratio = |of: &str, to: &str| ratio(timings, of, to);
    let (power, synced) = ("exit/vigil power", "exit/bare pidfd + sync");
    let tail = timings.get(power).zip(timings.get(synced)).map(|(of, to)| of.p99 / to.p99);
    let peers = PEERS.iter().filter_map(|peer| ratio("exit/vigil process", &format!("exit/{}", peer.name)));
    vec![
        times("Exit, `power`, to a pidfd and a synced write", 1.5, ratio(power, synced)),
        times("The same at p99", 3.0, tail),
        times("Exit, `process`, to a bare pidfd", 2.5, ratio("exit/vigil process", "exit/bare pidfd")),
        times("Exit, `process`, to the fastest peer", 1.0, peers.reduce(f64::max)),
        times(
            "Last descendant, `process`, to bare inotify",
            1.5,
            ratio("descendant/vigil process", "descendant/bare inotify"),
        ),
        times(
            format!("{} killed at once, to a bare epoll", count(sizes.killed_at_once)),
            2.0,
            ratio("mass/vigil power", "mass/bare pidfd"),
        ),
    ]
}

fn growth(Results { timings, sizes, .. }: &Results) -> Vec<Target> {
    let (few, usual, many, history) = (sizes.few(), sizes.usual(), sizes.many(), count(sizes.history));
    let exit = |durability: &str| {
        let key = |which: &str| format!("vigil {durability} {which}/{many}");
        let work = format!("Exit, `{durability}`, with {} live and {history} ended runs, to {few} live", count(many));
        times(work, 1.2, ratio(timings, &key("with history"), &key("beside it")))
    };
    let restart = |row: &str, note: &str| {
        let work = format!("Daemon restart with {} live runs, to {usual}{note}", count(many));
        times(work, 11.0, ratio(timings, &format!("{row}/{many}"), &format!("{row}/{usual}")))
    };
    let with_history = restart("restart with history", &format!(", with {history} ended"));
    vec![exit("process"), exit("power"), restart("restart", ""), with_history]
}

fn costs(Results { timings, figures, sizes, .. }: &Results) -> Vec<Target> {
    let figure = |key: &str| figures.get(key).copied();
    let memory = |live: usize, limit: f64| {
        let work = format!("Memory with {} live runs", count(live));
        (work, AtMost(limit), " MiB", figure(&format!("memory by live runs/{live}")))
    };
    let after = |launches: usize| figure(&format!("memory by launches/{launches}"));
    let (early, late) = (sizes.history / 10, sizes.history);
    vec![
        times("Launch, `process`, to a plain spawn", 3.0, ratio(timings, "launch/vigil process", "launch/plain spawn")),
        ("Output rate, to a pipe into `cat`".into(), AtLeast(0.5), "×", ratio(timings, "output/cat", "output/vigil")),
        memory(sizes.usual(), 12.0),
        memory(sizes.many(), 32.0),
        times(
            format!("Memory after {} launches, to {}", count(late), count(early)),
            1.1,
            after(late).zip(after(early)).map(|(late, early)| late / early),
        ),
        ("Idle wake-ups".into(), AtMost(0.0), "", figure("wake-ups/vigil")),
    ]
}
