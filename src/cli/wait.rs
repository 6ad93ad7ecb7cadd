//! `vigil wait`.

use super::each::Selection;
use super::{Context, Outcome, describe, status};
use crate::api::{Activities, Code, Run, Until};

/// Wait for runs to end, and exit with their status
///
/// The status is the run's code, 128+N for signal N, 124 if it timed out, 126 or 127 if it never launched,
/// and 125 if it is lost or vigil itself failed. Of several, it is the first that is not 0, in the order given.
/// The wait goes on across the daemon's restarts.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil wait fixer && git push
  vigil wait --final build test
  vigil wait -l batch=nightly --tree --json
  vigil wait fixer --activity waiting,idle")]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Wait for its background subagents too
    #[arg(long, group = "until")]
    tree: bool,
    /// Wait only for its main process, whatever is left running
    #[arg(long, group = "until")]
    main: bool,
    /// Follow the agent through its restarts, and give the status of its last run
    #[arg(long = "final", group = "until")]
    last: bool,
    /// Wait until it is waiting, working or idle, or any of several; the status is 1 if it ends first
    #[arg(long, value_name = "A[,A]", group = "until")]
    activity: Option<Activities>,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let (client, targets) = (cx.client()?, args.selection.targets(cx, true, |_| {}).await?);
    // A script would take it for the success of them all.
    if targets.is_empty() {
        return Err(Code::NotFound.error("there is nothing to wait for"));
    }
    if let Some(wanted) = &args.activity {
        let line =
            |run: &Run| run.activity.map_or_else(|| describe::summary(run), |it| format!("{} is {it}", run.name));
        let status = |run: &Run| if wanted.include(run.activity) { status::SUCCESS } else { status::FAILURE };
        return targets
            .wait(cx, async |reference| client.wait_for_activity(reference, wanted).await, line, status)
            .await;
    }
    let until = match args {
        Args { tree: true, .. } => Until::Tree,
        Args { main: true, .. } => Until::Main,
        Args { last: true, .. } => Until::Final,
        _ => Until::End,
    };
    targets.wait(cx, async |reference| client.wait(reference, until).await, describe::summary, status::of_run).await
}
