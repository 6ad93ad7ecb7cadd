//! `vigil run`.

pub(super) mod options;

use super::{Context, Outcome, fleet, output, status};
use crate::adapters::takeover::Protocol;
use crate::api::{Code, Error, Launch, Result, TaskState};
use crate::client::Client;
use crate::foreground::{self, CommandExit};
use crate::linux::{caller, terminal};
use crate::start::manager;

/// Run a command as an agent, in a cgroup of its own
///
/// In the foreground it has the caller's streams and signals, and its exit status is the command's:
/// 128+N for signal N, 127 if it was not found, 126 if it could not be launched, 124 if it timed out,
/// and 125 if vigil itself failed. Inside a run, the new run is a subagent.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil run -- codex exec 'fix the failing test'
  vigil run -d --name fixer --timeout 2h --memory 4G -- claude -p 'fix the build'
  vigil run -d -t --name pair -- claude
  vigil run -d --queue night --after fixer -- codex review
  vigil run -d --restart on-failure --backoff 2s -- ./worker")]
pub struct Args {
    /// Return once the command is executed, and print the run's id
    #[arg(short, long, conflicts_with = "acp")]
    detach: bool,
    /// On a fleet, launch on this node only
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    #[command(flatten)]
    common: options::Common,
    #[command(flatten)]
    launched: options::Launched,
    /// Wait as a task for a slot of this queue, and print the task's id; see `vigil queue`
    #[arg(long, value_name = "NAME", requires = "detach", help_heading = "Queues (with -d)")]
    queue: Option<String>,
    /// Wait as a task until this agent, run or task has exited with 0; may be repeated
    #[arg(long, value_name = "REF", requires = "detach", help_heading = "Queues (with -d)", value_parser = super::each::reference)]
    after: Vec<String>,
    /// Start before the tasks with a lower priority [default: 0]
    #[arg(
        long,
        value_name = "N",
        requires = "detach",
        allow_negative_numbers = true,
        help_heading = "Queues (with -d)"
    )]
    priority: Option<i32>,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    if let Some(nodes) = cx.fleet()? {
        if args.queue.is_some() || !args.after.is_empty() || args.priority.is_some() {
            let why = "a queue belongs to one machine, so --queue, --after and --priority do not work on a fleet";
            return Err(Code::Unsupported.error(format!("{why}; use --host ssh://NODE")));
        }
        let (launch, node) = (args.launched.launch_elsewhere(&args.common).map(sized), args.node.as_deref());
        return match args.detach {
            true => Box::pin(fleet::run::detached(&nodes, launch?, node, cx)).await,
            false => cx.or_125(async { Box::pin(fleet::run::in_foreground(&nodes, launch?, node, cx)).await }.await),
        };
    }
    if args.node.is_some() {
        return Err(Code::Invalid.error("--node needs a fleet; add --host nomad://ADDR"));
    }
    let launch = args.launched.launch(&args.common).map(sized);
    if !args.detach {
        return cx.or_125(async { in_foreground(launch?, cx).await }.await);
    }
    let launch = Launch { queue: args.queue, after: args.after, priority: args.priority, ..launch? };
    if launch.is_task() {
        return as_task(&launch, cx).await;
    }
    let run = cx.client()?.launch(&launch).await?;
    cx.warn(&run.warnings);
    if let Some(home) = cx.client()?.home().filter(|_| !cx.json) {
        let logout = run.cgroup.as_ref().and_then(|dir| manager::logout_warning(dir.as_ref()));
        logout.into_iter().chain(home.network_warning()).for_each(output::note);
    }
    cx.print(&run, || run.id)
}

/// Gives a run with a terminal the size of the caller's.
pub fn sized(launch: Launch) -> Launch {
    let size = || caller::streams().into_iter().flatten().find_map(terminal::size).map(Into::into);
    Launch { tty_size: launch.tty.then(size).flatten(), ..launch }
}

async fn as_task(launch: &Launch, cx: &Context) -> Outcome {
    let task = cx.client()?.enqueue(launch).await?;
    cx.warn(&task.warnings);
    if task.state == TaskState::Cancelled && !cx.json {
        output::note(super::queue::describe::summary(&task));
    }
    cx.print(&task, || task.id)
}

async fn in_foreground(launch: Launch, cx: &Context) -> Outcome {
    let (client, protocol) = (cx.client()?, launch.acp.then_some(Protocol::Acp));
    let ended = foreground::run::run(&client, launch, protocol, |run| output::warn(&run.warnings)).await;
    status_of(ended, &client, cx).await
}

/// The status to exit with, which for a command that could not be launched is a shell's.
pub async fn status_of(ended: Result<CommandExit>, client: &Client, cx: &Context) -> Outcome {
    match ended {
        Err(error @ Error { code: Code::LaunchFailed, run: Some(id), .. }) => {
            cx.report(&error);
            Ok(client.inspect(&id.to_string()).await.map_or(status::CANNOT_LAUNCH, |run| status::of_run(&run)))
        }
        ended => ended.map(|ended| ended.status),
    }
}
