//! `vigil pause`.

use super::each::Targets;
use super::{Context, Outcome, describe};

/// Freeze runs and their subagents
///
/// No process sees a signal. A paused run can still be stopped.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil pause fixer
  vigil pause $(vigil ps --live --quiet)")]
pub struct Args {
    #[command(flatten)]
    targets: Targets,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let client = cx.client()?;
    args.targets.in_turn(cx, async |reference| client.pause(reference).await, describe::summary).await
}
