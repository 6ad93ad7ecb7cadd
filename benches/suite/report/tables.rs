//! The results as Markdown. What a run did not measure is left out.

use super::{ASSETS, charts, count, targets, time};
use crate::results::{Machine, Results, Timing};
use crate::rows::{TRIALS, terminals};
use crate::supervisors::{PEERS, PIDFD, POWER, PROCESS, SYNCED};

type Rows = Vec<Vec<String>>;

const SPREAD: [&str; 4] = ["Samples", "p50", "p99", "Max"];

pub fn markdown(results: &Results) -> String {
    let (usual, history) = (results.sizes.usual(), count(results.sizes.history));
    let drawn = charts::all(results);
    let chart = |file: &str| match drawn.iter().find(|chart| chart.file == file) {
        Some(chart) => format!("![{}]({ASSETS}/{file}.svg)\n\n", chart.title),
        None => String::new(),
    };
    let wake_ups = format!("Wake-ups in {} s", results.sizes.idle_seconds);
    let (exit, restart) = (format!("Exit, {history} ended"), format!("Restart, {history} ended"));
    let printed = format!("{} KiB of output", count(terminals::output_bytes(&results.sizes) >> 10));
    let sections = [
        ("Targets".into(), table(&["Work", "Target", "Measured", ""], targets::rows(results))),
        (
            format!("Exit to client, with {usual} live jobs"),
            table(&[&["Supervisor", "Its client hears through"], &SPREAD[..]].concat(), exits(results))
                + &chart("exit"),
        ),
        ("Correctness".into(), table(&[&["Supervisor"], &TRIALS[..]].concat(), correctness(results))),
        (format!("At rest, with {usual} live jobs"), table(&["Supervisor", "PSS", &wake_ups], footprints(results))),
        ("Other work".into(), table(&[&["Work", "Done by"], &SPREAD[..]].concat(), other_work(results))),
        ("An exit beside long work".into(), table(&[&["The daemon is"], &SPREAD[..]].concat(), neighbours(results))),
        (
            "Beside a flooding terminal".into(),
            table(&["The terminal prints", "Launch", "Launch, p99", &printed, "Echo", "Echo, p99"], floods(results)),
        ),
        (
            "Growth".into(),
            table(&["Live runs", &exit, "Restart", &restart, "PSS"], growth(results))
                + &["exit-scaling", "restart", "memory"].map(chart).concat(),
        ),
    ];
    let filled = sections.into_iter().filter(|(_, body)| !body.is_empty());
    conditions(results) + &filled.map(|(title, body)| format!("### {title}\n\n{body}")).collect::<String>()
}

fn conditions(results: &Results) -> String {
    let Machine { kernel, cpu, cores, file_system, load } = &results.machine;
    let mut text = format!("Linux {kernel}, {cores} cores of {cpu}, {file_system}, load {load:.1} at the start.\n");
    let versions: Vec<_> = results.versions.iter().map(|(name, version)| format!("{name} {version}")).collect();
    text += &format!("Versions: {}.\n", versions.join(", "));
    for (what, names) in [("Peers left out", &results.absent), ("Rows that failed", &results.failed)] {
        if !names.is_empty() {
            text += &format!("{what}: {}.\n", names.join(", "));
        }
    }
    text + if results.brief { "This was a brief run, and its figures mean nothing.\n\n" } else { "\n" }
}

fn table(head: &[&str], rows: Rows) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let body: String = rows.iter().map(|cells| format!("| {} |\n", cells.join(" | "))).collect();
    format!("| {} |\n|{}\n{body}\n", head.join(" | "), "---|".repeat(head.len()))
}

fn spread(first: &str, second: &str, timing: &Timing) -> Vec<String> {
    vec![first.into(), second.into(), count(timing.samples), time(timing.p50), time(timing.p99), time(timing.max)]
}

fn exits(results: &Results) -> Rows {
    let kinds = [&PIDFD, &SYNCED, &PROCESS, &POWER].into_iter().chain(&PEERS).map(|kind| (kind.name, kind.way));
    let ways = kinds.chain([("polling loop", "a look at every job, once a second")]);
    ways.filter_map(|(name, way)| Some(spread(name, way, results.timings.get(&format!("exit/{name}"))?))).collect()
}

fn supervisors() -> impl Iterator<Item = &'static str> {
    ["vigil"].into_iter().chain(PEERS.iter().map(|peer| peer.name))
}

fn correctness(results: &Results) -> Rows {
    supervisors().filter_map(|name| Some([&[name.to_owned()], &results.correctness.get(name)?[..]].concat())).collect()
}

fn footprints(results: &Results) -> Rows {
    let row = |name: &str| {
        let figure = |what: &str| results.figures.get(&format!("{what}/{name}"));
        Some(vec![name.into(), format!("{:.1} MiB", figure("memory")?), figure("wake-ups")?.to_string()])
    };
    supervisors().filter_map(row).collect()
}

fn other_work(Results { timings, sizes, .. }: &Results) -> Rows {
    let rows = [
        ("descendant", "Last descendant's exit".to_owned()),
        ("mass", format!("{} killed at once", count(sizes.killed_at_once))),
        ("launch", "Launch".into()),
        ("exit in a crowd", "Exit, by live runs".into()),
        ("launch in a crowd", "Launch, by live runs".into()),
        ("queue", format!("{} trivial tasks, {} at a time", count(sizes.tasks), crate::rows::queue::SLOTS)),
        ("add beside a queue", "Adding a task, by tasks that wait".into()),
        ("exit beside a queue", "Exit, by tasks that wait".into()),
        ("commands", "A whole command".into()),
        ("echo", "A key's echo in an attached client".into()),
        ("output", format!("{} MiB of output", sizes.output_mib)),
        ("upgrade", format!("Longest pause in an upgrade with {} live runs", count(sizes.many()))),
    ];
    let mut table = Rows::new();
    for (row, mut work) in rows {
        let of_row =
            timings.iter().filter_map(|(key, timing)| Some((key.strip_prefix(row)?.strip_prefix('/')?, timing)));
        let mut variants: Vec<_> = of_row.collect();
        variants.sort_by(|one, other| one.1.p50.total_cmp(&other.1.p50));
        table.extend(variants.into_iter().map(|(name, timing)| spread(&std::mem::take(&mut work), name, timing)));
    }
    table
}

fn neighbours(results: &Results) -> Rows {
    let rows =
        results.timings.iter().filter_map(|(key, timing)| Some(spread("", key.strip_prefix("neighbours/")?, timing)));
    rows.map(|cells| cells[1..].to_vec()).collect()
}

fn floods(Results { timings, .. }: &Results) -> Rows {
    let row = |name: &str| {
        let [launch, output, echo] = ["launch", "output", "echo"].map(|work| timings.get(&terminals::key(work, name)));
        let times = [launch?.p50, launch?.p99, output?.p50, echo?.p50, echo?.p99];
        Some([name.to_owned()].into_iter().chain(times.map(time)).collect())
    };
    [terminals::QUIET].into_iter().chain(terminals::FLOODS.iter().map(|flood| flood.name)).filter_map(row).collect()
}

fn growth(Results { timings, figures, sizes, .. }: &Results) -> Rows {
    let row = |live: usize| {
        let p50 = |row: &str| timings.get(&format!("{row}/{live}")).map(|timing| time(timing.p50));
        let memory = figures.get(&format!("memory by live runs/{live}")).map(|mib| format!("{mib:.1} MiB"));
        let cells = [p50("vigil process with history"), p50("restart"), p50("restart with history"), memory];
        let any = cells.iter().any(Option::is_some);
        any.then(|| [count(live)].into_iter().chain(cells.map(Option::unwrap_or_default)).collect())
    };
    sizes.live.into_iter().filter_map(row).collect()
}
