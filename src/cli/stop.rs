//! `vigil stop`.

use std::collections::HashSet;

use super::each::Selection;
use super::queue::{self, Waiting};
use super::{Context, Outcome, describe, fleet};
use crate::api::{Activity, Cancel, Code, Result, Run, Span, Stop, Task};
use crate::client::Client;

/// End runs and their subagents: TERM, then KILL after the grace
///
/// Returns when no process is left. Several are stopped at the same time. On an ended run it succeeds,
/// and only cancels a pending restart. A queued task is cancelled.
#[derive(Debug, clap::Args)]
#[command(after_help = r#"Examples:
  vigil stop fixer
  vigil stop --turn fixer
  vigil stop fixer reviewer --grace 30s --reason "end of shift"
  vigil stop -l team=web"#)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// End only the processes and subagents that the open turn started, and leave the agent
    #[arg(long, conflicts_with_all = ["main_first", "if_idle"])]
    turn: bool,
    #[command(flatten)]
    manner: Manner,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let (client, stop) = (cx.client()?, Stop { turn: args.turn, ..args.manner.into() });
    let targets = args.selection.targets(cx, !args.turn, if args.turn { keep_busy } else { keep_stoppable }).await?;
    if let Some(nodes) = cx.fleet()? {
        let stop = async |reference: &str| Box::pin(fleet::stop(&nodes, reference, &stop)).await;
        return targets.together(cx, stop, fleet::Entry::summary).await;
    }
    let cancel = Cancel { reason: stop.reason.clone() };
    // Otherwise the end of one would start the next. What cannot be cancelled is dealt with below.
    if !stop.turn && targets.references().len() > 1 && !Waiting::read(&client, &[], Some(1)).await?.tasks.is_empty() {
        for reference in targets.references().iter().rev() {
            client.cancel_task(reference, &cancel).await.ok();
        }
    }
    let line = |stopped: &Stopped| match stopped {
        Stopped::Run(run) => describe::summary(run),
        Stopped::Task(task) => queue::describe::summary(task),
    };
    targets.together(cx, async |reference| stop_one(&client, reference, &stop, &cancel).await, line).await
}

#[derive(serde::Serialize)]
#[serde(untagged)]
enum Stopped {
    Run(Box<Run>),
    Task(Box<Task>),
}

async fn stop_one(client: &Client, reference: &str, stop: &Stop, cancel: &Cancel) -> Result<Stopped> {
    loop {
        match client.stop(reference, stop).await {
            Err(error) if matches!(error.code, Code::Queued | Code::Cancelled) && !stop.turn => {}
            stopped => return stopped.map(|run| Stopped::Run(run.into())),
        }
        match client.cancel_task(reference, cancel).await {
            // It has started meanwhile.
            Err(error) if matches!(error.code, Code::AgentLive | Code::NotRunning) => {}
            cancelled => return cancelled.map(|task| Stopped::Task(task.into())),
        }
    }
}

fn keep_busy(runs: &mut Vec<Run>) {
    runs.retain(|run| matches!(run.activity, Some(Activity::Working | Activity::Waiting)));
}

/// Keeps the runs that are live or are to be restarted, but for subagents that their parent's stop takes.
fn keep_stoppable(runs: &mut Vec<Run>) {
    let live: HashSet<_> = runs.iter().filter(|run| run.state.is_live()).map(|run| run.id).collect();
    runs.retain(|run| run.state.is_live() || run.next_restart_at.is_some());
    runs.retain(|run| run.parent.is_none_or(|parent| !live.contains(&parent)));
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
