//! `vigil rm`.

use super::each::Targets;
use super::{Context, Outcome, prune};

/// Delete ended agents, with their runs, items and logs
///
/// Refused while a process of the agent lives, a background subagent's included.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil rm fixer
  vigil stop fixer && vigil rm fixer")]
pub struct Args {
    #[command(flatten)]
    targets: Targets,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let client = cx.client()?;
    let line = |removed: &_| format!("removed {}", prune::counts(removed));
    args.targets.in_turn(cx, async |reference| client.remove(reference).await, line).await
}
