//! `vigil restart`.

use super::each::Target;
use super::start::Variables;
use super::stop::Manner;
use super::{Context, Outcome};
use crate::api::Relaunch;

/// Stop an agent and launch it again
///
/// The two steps are recorded as one intent, so the new run starts even if this command is interrupted.
/// Prints the new run's id.
#[derive(Debug, clap::Args)]
#[command(after_help = r#"Examples:
  vigil restart reviewer
  vigil restart reviewer --env MODEL=large --unset-env DEBUG
  vigil restart reviewer --if-idle --reason "new prompt""#)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    manner: Manner,
    #[command(flatten)]
    variables: Variables,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let relaunch = Relaunch::new(args.manner.into(), args.variables.into());
    let run = cx.client()?.restart_with(&args.target.reference, &relaunch).await?;
    cx.warn(&run.warnings);
    cx.print(&run, || run.id)
}
