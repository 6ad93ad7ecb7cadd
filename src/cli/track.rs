//! `vigil track`.

use super::{Context, Outcome};
use crate::api::Track;

/// Record a process that vigil did not launch as a run
///
/// The run ends when the process does, and closes its items. It has no cgroup and no log. Prints the run's id.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil track --pid $$ --name session
  vigil track --pid 4242 --label role=host")]
pub struct Args {
    /// The process
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pid: u32,
    /// The agent's name [default: generated]
    #[arg(long)]
    name: Option<String>,
    /// Tag the run; may be repeated
    #[arg(short, long = "label", value_name = "KEY=VALUE", value_parser = label)]
    labels: Vec<(String, String)>,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let track = Track { pid: args.pid, name: args.name, labels: args.labels.into_iter().collect() };
    let run = cx.client()?.track(&track).await?;
    cx.print(&run, || run.id)
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("write it as KEY=VALUE")
}
