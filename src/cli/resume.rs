//! `vigil resume`.

use super::each::Targets;
use super::{Context, Outcome, describe};

/// Thaw paused runs, and continue those that a signal has stopped
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil resume fixer")]
pub struct Args {
    #[command(flatten)]
    targets: Targets,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let client = cx.client()?;
    args.targets.in_turn(cx, async |reference| client.resume(reference).await, describe::summary).await
}
