//! `vigil kill`.

use super::each::Targets;
use super::{Context, Outcome, describe};
use crate::api::{Kill, Run, Signal};

/// End runs with no grace, or send a signal to a main process
///
/// Without --signal the run is `stopped`. A death by the signal that you send is `crashed`.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil kill fixer
  vigil kill server --signal HUP")]
pub struct Args {
    #[command(flatten)]
    targets: Targets,
    /// Send this to the main process alone: a name such as HUP, or a number
    #[arg(short, long)]
    signal: Option<Signal>,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let (client, kill) = (cx.client()?, Kill { signal: args.signal });
    let line = |run: &Run| match args.signal {
        Some(signal) => format!("sent {signal} to {}", run.name),
        None => describe::summary(run),
    };
    args.targets.together(cx, async |reference| client.kill(reference, &kill).await, line).await
}
