//! `vigil apply`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::table::{Field, Table};
use super::{Context, Outcome, status};
use crate::api::{Applied, Apply, ApplyAction, ApplyStep};
use crate::config::manifest;

/// Bring agents in line with a manifest
///
/// New agents are launched, changed ones are replaced, and the rest are left alone. A change of labels
/// alone touches no process. An invalid manifest changes nothing.
#[derive(Debug, clap::Args)]
#[command(after_help = "A manifest:
  [agents.worker]
  command = [\"./worker\", \"--queue\", \"main\"]
  replicas = 3
  restart = \"on-failure\"

Examples:
  vigil apply agents.toml --dry-run
  vigil apply agents.toml --prune")]
pub struct Args {
    /// A TOML file; the paths in it are relative to it
    #[arg(value_hint = clap::ValueHint::FilePath)]
    file: PathBuf,
    /// Show the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Stop and archive the agents that have left the file
    #[arg(long)]
    prune: bool,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let apply = Apply { prune: args.prune, dry_run: args.dry_run, ..manifest::load(&args.file, cx.host().is_some())? };
    let applied = cx.client()?.apply(&apply).await?;
    cx.print(&applied, || describe(&applied))?;
    cx.warn(applied.agents.iter().flat_map(|step| &step.warnings).collect::<BTreeSet<_>>());
    let failures: Vec<_> = applied.agents.iter().filter_map(|step| step.error.as_ref()).collect();
    failures.iter().for_each(|error| cx.report(error));
    Ok(if failures.is_empty() { status::SUCCESS } else { status::FAILURE })
}

fn describe(applied: &Applied) -> String {
    let table = Table { headings: ["NAME", "ACTION", "STATE", "NOTE"], rows: applied.agents.iter().map(row).collect() };
    format!("{table}{}", if applied.dry_run { "\n\nThis is a dry run: nothing was changed." } else { "" })
}

fn row(step: &ApplyStep) -> [Field; 4] {
    let waiting = step.task.as_ref().filter(|task| task.run.is_none());
    let note = match step.action {
        ApplyAction::Undeclared => Some("--prune removes it".to_owned()),
        _ if step.changed.is_empty() => waiting.and_then(|task| task.reason.clone()),
        _ => Some(format!("changed: {}", step.changed.join(", "))),
    };
    let state = waiting.map_or(step.state.into(), |task| task.state.to_string().into());
    [step.name.as_str().into(), step.action.to_string().into(), state, note.into()]
}
