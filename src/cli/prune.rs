//! `vigil prune`.

use super::{Context, Outcome, text};
use crate::api::{Prune, Pruned, Span};

/// Delete ended runs and old events, with their logs
///
/// With no option, every ended run goes. Live runs are never touched.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil prune --dry-run
  vigil prune --older-than 7d
  vigil prune --keep 100")]
pub struct Args {
    /// Keep whatever is younger than this
    #[arg(long, value_name = "DURATION")]
    older_than: Option<Span>,
    /// Keep this many of the newest ended runs
    #[arg(long, value_name = "N")]
    keep: Option<u32>,
    /// Count, and delete nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let Args { older_than, keep, dry_run } = args;
    let pruned = cx.client()?.prune(&Prune { older_than, keep, dry_run }).await?;
    cx.print(&pruned, || format!("{} {}", if dry_run { "would remove" } else { "removed" }, counts(&pruned)))
}

/// `1 agent, 3 runs`.
pub fn counts(pruned: &Pruned) -> String {
    let all = [(pruned.agents, "agent"), (pruned.runs, "run"), (pruned.tasks, "task"), (pruned.events, "event")];
    let some: Vec<_> = all.iter().filter(|(number, _)| *number > 0).map(|(n, noun)| text::count(*n, noun)).collect();
    if some.is_empty() { "nothing".to_owned() } else { some.join(", ") }
}
