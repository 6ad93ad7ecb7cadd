//! `vigil archive`.

use super::each::Targets;
use super::{Context, Outcome};

/// Hide ended agents from `ps`
///
/// Their history and logs are kept, and `ps --all` shows them.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil archive fixer")]
pub struct Args {
    #[command(flatten)]
    targets: Targets,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let client = cx.client()?;
    args.targets
        .in_turn(cx, async |reference| client.archive(reference).await, |run| format!("{} archived", run.name))
        .await
}
