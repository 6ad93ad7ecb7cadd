//! `vigil restart`.

use super::each::Target;
use super::stop::Manner;
use super::{Context, Outcome};

/// Stop an agent and launch it again
///
/// The two steps are recorded as one intent, so the new run starts even if this command is interrupted.
/// Prints the new run's id.
#[derive(Debug, clap::Args)]
#[command(after_help = r#"Examples:
  vigil restart reviewer
  vigil restart reviewer --if-idle --reason "new prompt""#)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    manner: Manner,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let run = cx.client()?.restart(&args.target.reference, &args.manner.into()).await?;
    cx.print(&run, || run.id)
}
