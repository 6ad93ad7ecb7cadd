//! `vigil events`.

use super::context::to_json;
use super::{Context, Outcome, describe, output, status, text};
use crate::api::{Cursor, Event};

/// Print what has happened, one numbered event to a line
///
/// With --follow it goes on across the daemon's restarts, with no gap or repeat.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil events --agent fixer
  vigil events -f --kind run.crashed --json
  vigil events --since 120")]
pub struct Args {
    /// Begin after this event: SEQ, or EPOCH:SEQ, which also detects a restored database
    #[arg(long, value_name = "CURSOR")]
    since: Option<Cursor>,
    /// Go on with each new event
    #[arg(short, long)]
    follow: bool,
    /// Only this kind, such as run.crashed, or all of run, item, agent or daemon; may be repeated
    #[arg(long)]
    kind: Vec<String>,
    /// Only those of the agent with this name, or of the run with this id
    #[arg(long, value_name = "REF")]
    agent: Option<String>,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let (client, since) = (cx.client()?, args.since.clone());
    let mut events = if args.follow { client.follow(since) } else { client.events(since) };
    let copy = async {
        while let Some(event) = events.next().await? {
            if args.selects(&event) {
                let line = if cx.json { to_json(&event)? } else { line(&event) };
                output::stream(std::io::stdout(), line + "\n")?;
            }
        }
        Ok(status::SUCCESS)
    };
    tokio::select! {
        outcome = copy => outcome,
        () = output::abandoned(std::io::stdout()) => Ok(status::SUCCESS),
    }
}

impl Args {
    fn selects(&self, event: &Event) -> bool {
        let is_kind = |kind: &String| *kind == event.kind || event.kind.split('.').next() == Some(kind);
        let is_agent =
            |agent: &String| event.run.as_ref().is_some_and(|run| run.name == *agent || agent.parse() == Ok(run.id));
        (self.kind.is_empty() || self.kind.iter().any(is_kind)) && self.agent.as_ref().is_none_or(is_agent)
    }
}

fn line(event: &Event) -> String {
    let subject = event.run.as_ref().map(|run| format!("{} {}", run.id, run.name)).unwrap_or_default();
    let detail = match (&event.item, &event.run) {
        (Some(item), _) => format!("{} {} {}", item.kind, item.id, item.title.as_deref().unwrap_or_default()),
        (None, Some(run)) if event.kind.starts_with("run.") => {
            run.error.clone().unwrap_or_else(|| describe::result(run))
        }
        (None, _) => String::new(),
    };
    text::escape(
        format!("{:<5} {}  {:<16} {subject}  {detail}", event.seq, text::clock(event.time), event.kind).trim_end(),
    )
}
