//! `vigil history`.

use super::each::Target;
use super::table::{Field, Table};
use super::{Context, Outcome, describe, text};
use crate::api::{Run, Time};

/// List an agent's runs, oldest first
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil history fixer
  vigil history fixer --json | jq '.[].exit_code'")]
pub struct Args {
    #[command(flatten)]
    target: Target,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let runs = cx.client()?.history(&args.target.reference).await?;
    let now = text::now();
    cx.print(&runs, || Table {
        headings: ["ATTEMPT", "RUN", "STATE", "RESULT", "STARTED", "TIME", "REASON"],
        rows: runs.iter().map(|run| row(run, now)).collect(),
    })
}

fn row(run: &Run, now: Time) -> [Field; 7] {
    [
        run.attempt.to_string().into(),
        run.id.to_string().into(),
        run.state.into(),
        describe::result(run).into(),
        text::relative(run.started_at, now).into(),
        describe::lifetime(run.started_at, run.ended_at, now).into(),
        run.error.as_deref().or(run.stop_reason.as_deref()).into(),
    ]
}
