//! `vigil queue`.

pub(super) mod describe;
mod wait;
mod waiting;

pub(super) use self::waiting::{Waiting, without_run};
use super::each::{self, Targets};
use super::{Context, Outcome, output, status, text};
use crate::api::{Affected, Cancel, Code, Page, QueueChanges, Requeue, Result, TaskFilter, TaskState};

/// List, steer and wait for the tasks that `run -d --queue` adds
///
/// A task is a launch that waits: for a slot of its queue, for the agents that it comes after, and for room under
/// the caps of config.toml.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil queue set night --parallel 4
  vigil run -d --queue night --name fix-7 -- claude -p 'fix bug 7'
  vigil run -d --queue night --after fix-7 -- codex exec 'review the fix'
  vigil queue wait night || vigil queue retry night")]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Debug, clap::Subcommand)]
enum Verb {
    /// List tasks in the order of their arrival, with what each waits for
    #[command(alias = "list")]
    #[command(after_help = "Example:\n  vigil queue ls night --state queued")]
    Ls {
        /// Only those of this queue
        #[arg(value_parser = each::reference)]
        name: Option<String>,
        /// Only those in this state, or with this result
        #[arg(long, value_parser = ["queued", "started", "cancelled", "exited", "crashed", "stopped", "error", "lost"])]
        state: Option<String>,
        /// Only those with this label; may be repeated, and all must match
        #[arg(short, long, value_name = "KEY[=VALUE]")]
        label: Vec<String>,
        /// Print only the tasks' ids
        #[arg(short, long)]
        quiet: bool,
    },
    /// List queues, with their slots and the counts of their tasks
    #[command(after_help = "Example:\n  vigil queue status")]
    Status {
        /// Only this queue
        #[arg(value_parser = each::reference)]
        name: Option<String>,
    },
    /// Set a queue's slots or size, making it if it is new
    #[command(after_help = "Example:\n  vigil queue set night --parallel 4")]
    Set {
        #[command(flatten)]
        queue: Named,
        /// How many of its tasks run at one time [default: 1]
        #[arg(long, value_name = "N")]
        parallel: Option<u32>,
        /// The most tasks that may wait in it [default: 200000]
        #[arg(long, value_name = "N")]
        max_queued: Option<u32>,
    },
    /// Start nothing more from a queue; what has started goes on
    #[command(after_help = "Example:\n  vigil queue pause night")]
    Pause(Named),
    /// Let a paused queue start its tasks again
    #[command(after_help = "Example:\n  vigil queue resume night")]
    Resume(Named),
    /// Wait until nothing of a queue is queued or live
    ///
    /// The status is 0 if all its tasks exited with 0, and otherwise 1. The wait goes on across the daemon's restarts.
    #[command(after_help = "Example:\n  vigil queue wait night && git push")]
    Wait(Named),
    /// Queue failed tasks again, and all that was cancelled because of them
    #[command(after_help = "Examples:\n  vigil queue retry night\n  vigil queue retry fix-7")]
    Retry {
        /// A queue or, if none has this name, one task
        #[arg(value_parser = each::reference)]
        name: String,
        /// Also bring back the tasks that were cancelled on request
        #[arg(long)]
        all: bool,
    },
    /// Cancel tasks that wait, and all that comes after them
    #[command(
        after_help = "Examples:\n  vigil queue cancel fix-7 fix-8 --reason 'fixed by hand'\n  vigil queue cancel --queue night"
    )]
    Cancel {
        /// A task's name or id
        #[arg(value_name = "TASK", required_unless_present = "queue", value_parser = each::reference)]
        tasks: Vec<String>,
        /// Every task that waits in this queue
        #[arg(long, value_name = "NAME", conflicts_with = "tasks", value_parser = each::reference)]
        queue: Option<String>,
        /// Store this with each task
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// Forget a queue's finished and cancelled tasks; their runs and logs stay
    #[command(after_help = "Example:\n  vigil queue clear night")]
    Clear(Named),
    /// Delete a queue of which nothing is queued or live; its tasks' runs and logs stay
    #[command(after_help = "Example:\n  vigil queue rm night")]
    Rm(Named),
}

#[derive(Debug, clap::Args)]
struct Named {
    /// The queue
    #[arg(value_parser = each::reference)]
    name: String,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let client = cx.client()?;
    let set = async |name: &str, changes| {
        let queue = client.set_queue(name, &changes).await?;
        cx.print(&queue, || describe::queue(&queue))
    };
    let counted =
        |verb: &str, done: Affected| cx.print(&done, || format!("{verb} {}", text::count(done.tasks, "task")));
    match args.verb {
        Verb::Ls { name, state, label, quiet } => list(name, state, label, quiet, cx).await,
        Verb::Status { name: Some(name) } => {
            let queue = client.queue(&name).await?;
            cx.print(&queue, || describe::queues(std::slice::from_ref(&queue)))
        }
        Verb::Status { name: None } => {
            let queues = client.queues().await?;
            cx.print(&queues, || describe::queues(&queues))
        }
        Verb::Set { queue, parallel, max_queued } => {
            set(&queue.name, QueueChanges { parallel, max_queued, paused: None }).await
        }
        Verb::Pause(Named { name }) => {
            if !cx.json && client.queue(&name).await.is_err_and(|error| error.code == Code::NotFound) {
                output::warn([&format!("there was no queue {name:?}, so a new one is made and paused")]);
            }
            set(&name, QueueChanges { paused: Some(true), ..Default::default() }).await
        }
        Verb::Resume(Named { name }) => {
            // A mistyped name would otherwise make a queue, and leave the real one paused.
            client.queue(&name).await?;
            set(&name, QueueChanges { paused: Some(false), ..Default::default() }).await
        }
        Verb::Wait(Named { name }) => wait::run(&name, cx).await,
        Verb::Retry { name, all } => retry(&name, all, cx).await,
        Verb::Cancel { queue: Some(name), reason, .. } => {
            counted("cancelled", client.cancel_queue(&name, &Cancel { reason }).await?)
        }
        Verb::Cancel { tasks, reason, .. } => {
            let cancel = Cancel { reason };
            Targets::of(tasks)
                .in_turn(cx, async |task| client.cancel_task(task, &cancel).await, describe::summary)
                .await
        }
        Verb::Clear(Named { name }) => counted("forgot", client.clear_queue(&name).await?),
        Verb::Rm(Named { name }) => counted("removed the queue and", client.remove_queue(&name).await?),
    }
}

async fn list(queue: Option<String>, word: Option<String>, label: Vec<String>, quiet: bool, cx: &Context) -> Outcome {
    let client = cx.client()?;
    if let Some(name) = &queue {
        client.queue(name).await?;
    }
    let state = word.as_ref().and_then(|word| word.parse::<TaskState>().ok());
    let mut tasks = client.tasks(&TaskFilter { queue, state, label }, &Page::default()).await?;
    if word.is_some() && state.is_none() {
        tasks.retain(|task| task.result.map(|result| result.to_string()) == word);
    }
    if quiet {
        let ids: Vec<_> = tasks.iter().map(|task| task.id.to_string()).collect();
        return cx.print(&ids, || ids.join("\n"));
    }
    cx.print(&tasks, || describe::tasks(&tasks))
}

async fn requeue(name: &str, all: bool, cx: &Context) -> Result<Affected> {
    let client = cx.client()?;
    match client.retry_queue(name, &Requeue { all }).await {
        Err(error) if error.code == Code::NotFound && client.task(name).await.is_ok() => client.retry_task(name).await,
        done => done,
    }
}

async fn retry(name: &str, all: bool, cx: &Context) -> Outcome {
    let done = requeue(name, all, cx).await?;
    cx.print(&done, || format!("queued {} again", text::count(done.tasks, "task")))?;
    if done.left > 0 && !cx.json {
        output::note(format_args!("{} not queued again:", text::count(done.left, "task")));
        done.reasons.iter().for_each(|reason| output::complain(format!("  {}\n", text::escape(reason))));
    }
    Ok(status::SUCCESS)
}
