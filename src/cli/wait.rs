//! `vigil wait`.

use super::each::Target;
use super::{Context, Outcome, describe, status};
use crate::api::{Activities, Until};

/// Wait for a run to end, and exit with its status
///
/// The status is the run's code, 128+N for signal N, 124 if it timed out, 126 or 127 if it never launched,
/// and 125 if it is lost or vigil itself failed. The wait goes on across the daemon's restarts.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil wait fixer && git push
  vigil wait fixer --tree --json
  vigil wait fixer --activity waiting,idle")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Wait for its background subagents too
    #[arg(long)]
    tree: bool,
    /// Wait only for its main process, whatever is left running
    #[arg(long, conflicts_with = "tree")]
    main: bool,
    /// Wait until it is waiting, working or idle, or any of several; the status is 1 if it ends first
    #[arg(long, value_name = "A[,A]", conflicts_with_all = ["tree", "main"])]
    activity: Option<Activities>,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    if let Some(wanted) = &args.activity {
        let run = cx.client()?.wait_for_activity(&args.target.reference, wanted).await?;
        cx.print(&run, || match run.activity {
            Some(activity) => format!("{} is {activity}", run.name),
            None => describe::summary(&run),
        })?;
        return Ok(if wanted.include(run.activity) { status::SUCCESS } else { status::FAILURE });
    }
    let until = match args {
        Args { tree: true, .. } => Until::Tree,
        Args { main: true, .. } => Until::Main,
        _ => Until::End,
    };
    let run = cx.client()?.wait(&args.target.reference, until).await?;
    cx.print(&run, || describe::summary(&run))?;
    Ok(status::of_run(&run))
}
