//! `vigil heartbeat`.

use super::{Context, Outcome, each};
use crate::api::SELF_REF;

/// Report that a run is healthy
///
/// A run that was launched with --heartbeat is stopped as `unhealthy` when it goes that long without one.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil run -d --heartbeat 1m -- sh -c 'while work; do vigil heartbeat; done'
  vigil heartbeat reviewer")]
pub struct Args {
    /// The agent or run [default: the run that this command is in]
    #[arg(value_name = "REF", value_parser = each::reference)]
    pub reference: Option<String>,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let run = cx.client()?.heartbeat(args.reference.as_deref().unwrap_or(SELF_REF)).await?;
    cx.print(&run, || "")
}
