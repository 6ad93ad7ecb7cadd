//! `vigil start`.

use super::each::Target;
use super::{Context, Outcome};

/// Launch an ended agent again
///
/// The new run has the command, environment and options of the last one, and is detached. Prints its id.
#[derive(Debug, clap::Args)]
#[command(after_help = r#"Examples:
  vigil start fixer
  vigil wait "$(vigil start fixer)""#)]
pub struct Args {
    #[command(flatten)]
    target: Target,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let run = cx.client()?.start(&args.target.reference).await?;
    cx.print(&run, || run.id)
}
