//! `vigil wait`.

use super::each::Target;
use super::{Context, Outcome, describe, status};
use crate::api::Until;

/// Wait for a run to end, and exit with its status
///
/// The status is the run's code, 128+N for signal N, 124 if it timed out, 126 or 127 if it never launched,
/// and 125 if it is lost or vigil itself failed. The wait goes on across the daemon's restarts.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil wait fixer && git push
  vigil wait fixer --tree --json")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Wait for its background subagents too
    #[arg(long)]
    tree: bool,
    /// Wait only for its main process, whatever is left running
    #[arg(long, conflicts_with = "tree")]
    main: bool,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let until = match args {
        Args { tree: true, .. } => Until::Tree,
        Args { main: true, .. } => Until::Main,
        _ => Until::End,
    };
    let run = cx.client()?.wait(&args.target.reference, until).await?;
    cx.print(&run, || describe::summary(&run))?;
    Ok(status::of_run(&run))
}
