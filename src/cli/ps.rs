//! `vigil ps`.

use super::table::{Field, Table};
use super::{Context, Outcome, describe, text, tree};
use crate::api::{Run, RunFilter, Time};

/// List agents as a tree, with their live subagents
///
/// Shows each unarchived top-level agent's latest run, ended or not. With --json, a flat array of those runs.
#[derive(Debug, clap::Args)]
#[command(after_help = r#"Examples:
  vigil ps
  vigil ps --live --label team=web
  vigil ps --json | jq -r '.[] | select(.state == "crashed").name'"#)]
pub struct Args {
    /// Only live runs
    #[arg(long)]
    live: bool,
    /// Archived agents and ended subagents too
    #[arg(short, long)]
    all: bool,
    /// Only runs with this label; may be repeated, and all must match
    #[arg(short, long, value_name = "KEY[=VALUE]")]
    label: Vec<String>,
    /// Print only the runs' ids
    #[arg(short, long)]
    quiet: bool,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let Args { live, all, label, quiet } = args;
    let runs = cx.client()?.runs(&RunFilter { live, all, label }).await?;
    if quiet {
        let ids: Vec<_> = runs.iter().map(|run| run.id.to_string()).collect();
        return cx.print(&ids, || ids.join("\n"));
    }
    cx.print(&runs, || {
        let (now, arranged) = (text::now(), tree::arrange(&runs, |run| (run.id, run.parent)));
        Table {
            headings: ["NAME", "RUN", "STATE", "DETAIL", "HEALTH", "WHEN", "RESTART", "COMMAND"],
            rows: arranged.iter().map(|(branch, run)| row(branch, run, now)).collect(),
        }
    })
}

fn row(branch: &str, run: &Run, now: Time) -> [Field; 8] {
    let mark = if run.archived {
        " (archived)"
    } else if run.background {
        " &"
    } else {
        ""
    };
    let result = Some(describe::result(run)).filter(|result| !result.is_empty());
    let when = match run.ended_at {
        Some(ended_at) => text::relative(ended_at, now),
        None => format!("up {}", describe::lifetime(run.started_at, None, now)),
    };
    [
        format!("{branch}{}{mark}", run.name).into(),
        run.id.to_string().into(),
        run.state.into(),
        result.or(run.pid.map(|pid| format!("pid {pid}"))).into(),
        run.health.into(),
        when.into(),
        run.next_restart_at.map(|due| text::due(due, now)).into(),
        text::command(&run.command).into(),
    ]
}
