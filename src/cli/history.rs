//! `vigil history`.

use std::time::Duration;

use super::table::{Field, Table};
use super::{Context, Outcome, describe, each, text};
use crate::api::{HistoryFilter, Page, Run, States, Time, When};

/// List past and present runs, oldest first, with how long each took and what it used
///
/// CPU time and peak memory include a run's subagents.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil history --since 8h
  vigil history --since yesterday --until today --state crashed,lost
  vigil history fixer
  vigil history fixer --json | jq '.[].exit_code'")]
pub struct Args {
    /// An agent's name, or the id of one of its runs [default: every agent]
    #[arg(value_name = "REF", value_parser = each::reference)]
    reference: Option<String>,
    /// Only runs that were live at this time or later: a time, a date, today, yesterday, or a duration ago
    #[arg(long, value_name = "T")]
    since: Option<When>,
    /// Only runs that had started by this time
    #[arg(long, value_name = "T")]
    until: Option<When>,
    /// Only runs in one of these states, such as crashed,lost
    #[arg(long, value_name = "S[,S]")]
    state: Option<States>,
    /// Only runs with this label; may be repeated, and all must match
    #[arg(short, long, value_name = "KEY[=VALUE]")]
    label: Vec<String>,
    /// Leave out subagents
    #[arg(long)]
    top_level: bool,
    /// Only the last N of them
    #[arg(short = 'n', long, value_name = "N")]
    tail: Option<usize>,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let Args { reference, since, until, state, label, top_level, tail } = args;
    let (client, filter) = (cx.client()?, HistoryFilter { since, until, state, label, top_level });
    let runs: Vec<_> = match &reference {
        Some(reference) => {
            let (all, now) = (client.history(reference).await?, text::now());
            all.into_iter().filter(|run| filter.admits(run, now)).collect()
        }
        None => client.all_history(&filter, &Page::default()).await?,
    };
    let (runs, now) = (&runs[tail.map_or(0, |tail| runs.len().saturating_sub(tail))..], text::now());
    cx.print(&runs, || {
        let headings = ["NAME", "ATTEMPT", "RUN", "STATE", "STARTED", "TIME", "CPU", "PEAK", "RESULT"];
        let rows = runs.iter().map(|run| row(run, reference.is_none(), now)).collect();
        Table { headings, rows }.sparing(&["ATTEMPT"])
    })
}

fn row(run: &Run, named: bool, now: Time) -> [Field; 9] {
    let usage = if run.tree_usage.cpu_usec.is_some() { run.tree_usage } else { run.usage };
    let result = [
        run.error.clone().or(Some(describe::result(run)).filter(|result| !result.is_empty())),
        run.stop_reason.clone(),
        describe::left_behind(run),
        describe::restart(run, now).map(|(word, why)| format!("restart {}", describe::because(&word, why))),
    ];
    [
        named.then_some(run.name.as_str()).into(),
        run.attempt.to_string().into(),
        run.id.into(),
        run.state.into(),
        text::relative(run.started_at, now).into(),
        describe::lifetime(run.started_at, run.ended_at, now).into(),
        usage.cpu_usec.map(|micros| text::duration(Duration::from_micros(micros))).into(),
        usage.memory_peak_bytes.map(|peak| Field::from(text::bytes(peak)).or_just(text::short_bytes(peak))).into(),
        result.into_iter().flatten().collect::<Vec<_>>().join("; ").into(),
    ]
}
