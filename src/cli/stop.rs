//! `vigil stop`.

use super::each::Targets;
use super::{Context, Outcome, describe};
use crate::api::{Span, Stop};

/// End runs and their subagents: TERM, then KILL after the grace
///
/// Returns when no process is left. Several are stopped at the same time. On an ended run it succeeds,
/// and only cancels a pending restart.
#[derive(Debug, clap::Args)]
#[command(after_help = r#"Examples:
  vigil stop fixer
  vigil stop --turn fixer
  vigil stop fixer reviewer --grace 30s --reason "end of shift"
  vigil stop $(vigil ps --live --quiet --label team=web)"#)]
pub struct Args {
    #[command(flatten)]
    targets: Targets,
    /// End only the processes and subagents that the open turn started, and leave the agent
    #[arg(long, conflicts_with_all = ["main_first", "if_idle"])]
    turn: bool,
    #[command(flatten)]
    manner: Manner,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let (client, stop) = (cx.client()?, Stop { turn: args.turn, ..args.manner.into() });
    args.targets.together(cx, async |reference| client.stop(reference, &stop).await, describe::summary).await
}

#[derive(Debug, clap::Args)]
pub struct Manner {
    /// The time between TERM and KILL [default: the run's own, or 10s]
    #[arg(long, value_name = "DURATION")]
    grace: Option<Span>,
    /// Store this with the run
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Give TERM to the main process alone, so that it can end its own children
    #[arg(long)]
    main_first: bool,
    /// Refuse while a turn or another item is open
    #[arg(long)]
    if_idle: bool,
    /// Fail, naming the survivors, if processes outlive this; the stop goes on
    #[arg(long, value_name = "DURATION")]
    wait: Option<Span>,
}

impl From<Manner> for Stop {
    fn from(Manner { grace, reason, main_first, if_idle, wait }: Manner) -> Self {
        Self { grace, reason, main_first, if_idle, wait, turn: false }
    }
}
