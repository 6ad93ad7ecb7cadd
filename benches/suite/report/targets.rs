//! vigil's targets, and whether a run met them.

use std::collections::BTreeMap;

use super::count;
use crate::results::{Results, Timing};
use crate::rows::{commands, crowd, queue, terminals};
use crate::supervisors::PEERS;

#[derive(Clone, Copy)]
enum Bound {
    Below(f64),
    AtMost(f64),
    AtLeast(f64),
}

use Bound::{AtLeast, AtMost, Below};

/// One row for each target that the run measured: the work, the target, the figure and the verdict.
pub fn rows(results: &Results) -> Vec<Vec<String>> {
    let targets = exits(results)
        .into_iter()
        .chain([launch(results)])
        .chain(crowds(results))
        .chain(queues(results))
        .chain(costs(results))
        .chain(floods(results));
    let row = |(work, bound, unit, figure): Target| {
        let figure = figure?;
        let (target, met) = match bound {
            Below(limit) => (format!("< {limit}{unit}"), figure < limit),
            AtMost(limit) => (format!("≤ {limit}{unit}"), figure <= limit),
            AtLeast(limit) => (format!("≥ {limit}{unit}"), figure >= limit),
        };
        let digits = if matches!(unit, "" | " ms") { 0 } else { 2 };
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
        times("Exit, `power`, to a pidfd and a synced write", 1.3, ratio(power, synced)),
        times("The same at p99", 2.0, tail),
        times("Exit, `process`, to a bare pidfd", 1.75, ratio("exit/vigil process", "exit/bare pidfd")),
        ("Exit, `process`, to the fastest peer".into(), Below(1.0), "×", peers.reduce(f64::max)),
        times(
            "Last descendant, `process`, to bare inotify",
            1.4,
            ratio("descendant/vigil process", "descendant/bare inotify"),
        ),
        times(
            format!("{} killed at once, to a bare epoll", count(sizes.killed_at_once)),
            1.7,
            ratio("mass/vigil power", "mass/bare pidfd"),
        ),
    ]
}

fn launch(Results { timings, .. }: &Results) -> Target {
    times("Launch, `process`, to a plain spawn", 4.0, ratio(timings, "launch/vigil process", "launch/plain spawn"))
}

fn crowds(Results { timings, sizes, .. }: &Results) -> Vec<Target> {
    let target = |(title, work): (&str, &str), durability: &str| {
        let key = |live| crowd::key(work, &format!("vigil {durability}"), live);
        let work = format!("{title}, `{durability}`, with {} live runs, to {}", count(sizes.crowd), sizes.few());
        times(work, 1.25, ratio(timings, &key(sizes.crowd), &key(sizes.few())))
    };
    let works = [("Exit", "exit"), ("Launch", "launch")];
    works.into_iter().flat_map(|work| [target(work, "process"), target(work, "power")]).collect()
}

fn queues(Results { timings, figures, sizes, .. }: &Results) -> [Target; 5] {
    let work = format!("{} tasks, {} at a time, `process`", count(sizes.tasks), queue::SLOTS);
    let to = |other: &str| ratio(timings, "queue/vigil process", &format!("queue/{other}"));
    let long = format!("with {} tasks queued", count(sizes.queued));
    let slowed = |work| ratio(timings, &queue::key(work, sizes.queued), &queue::key(work, 0));
    [
        times(format!("{work}, to `xargs`"), 3.0, to("xargs")),
        (format!("{work}, to pueue"), Below(1.0), "×", to("pueue")),
        times(format!("Adding a task {long}, to none"), 1.25, slowed("add")),
        times(format!("Exit {long}, to none"), 1.25, slowed("exit")),
        (format!("Idle wake-ups {long}"), AtMost(0.0), "", figures.get("wake-ups beside a queue/vigil").copied()),
    ]
}

fn floods(Results { timings, .. }: &Results) -> [Target; 2] {
    [("Launch", "launch"), ("Output", "output")].map(|(title, work)| {
        let slowed = |flood: &terminals::Flood| {
            ratio(timings, &terminals::key(work, flood.name), &terminals::key(work, terminals::QUIET))
        };
        times(
            format!("{title} beside the worst flood of a terminal, to quiet"),
            2.0,
            terminals::FLOODS.iter().filter_map(slowed).reduce(f64::max),
        )
    })
}

fn costs(Results { timings, figures, sizes, .. }: &Results) -> Vec<Target> {
    let figure = |key: &str| figures.get(key).copied();
    let [exec, plain] = [commands::EXEC, commands::TRUE].map(|name| format!("commands/{name}"));
    let pause = format!("Longest pause of output in an upgrade with {} live runs", count(sizes.many()));
    // Two rows measure memory at the usual load, and the worse counts.
    let memory = [figure("memory/vigil"), figure(&format!("memory by live runs/{}", sizes.usual()))];
    let memory = memory.into_iter().flatten().reduce(f64::max);
    vec![
        times("`vigil exec -- true`, to `true`", 4.0, ratio(timings, &exec, &plain)),
        ("Output rate, to a pipe into `cat`".into(), AtLeast(0.8), "×", ratio(timings, "output/cat", "output/vigil")),
        (pause, AtMost(100.0), " ms", timings.get("upgrade/output").map(|pauses| pauses.p50 / 1e3)),
        (format!("Memory with {} live runs", count(sizes.usual())), AtMost(7.0), " MiB", memory),
        ("Idle wake-ups".into(), AtMost(0.0), "", figure("wake-ups/vigil")),
    ]
}
