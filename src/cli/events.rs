//! `vigil events`.

use std::str::FromStr;
use std::sync::Arc;

use super::context::to_json;
use super::{Context, Outcome, describe, each, fleet, output, status, text};
use crate::api::{Code, Cursor, Event, Result, Run, When, kinds, labels};
use crate::client::Client;
use crate::fleet::Fleet;

/// Print what has happened, one numbered event to a line
///
/// With --follow it goes on across the daemon's restarts, with no gap or repeat.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil events --agent fixer
  vigil events -f --kind run.crashed --json
  vigil events -f --since now
  vigil events --since 1h --label team=web")]
pub struct Args {
    /// Begin now, at a time, or a duration ago; or after an event: SEQ, or EPOCH:SEQ, which detects a restored database
    #[arg(long, value_name = "WHEN")]
    since: Option<Since>,
    /// Go on with each new event
    #[arg(short, long)]
    follow: bool,
    /// Only this kind, such as run.crashed, or all of run, item, agent or daemon; may be repeated
    #[arg(long, value_delimiter = ',')]
    kind: Vec<String>,
    /// Only those of the agent with this name, or of the run with this id
    #[arg(long, value_name = "REF", value_parser = each::reference)]
    agent: Option<String>,
    /// Only those of runs with this label; may be repeated, and all must match
    #[arg(short, long, value_name = "KEY[=VALUE]")]
    label: Vec<String>,
}

#[derive(Clone, Debug)]
enum Since {
    Event(Cursor),
    Time(When),
}

impl FromStr for Since {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let time = When::unless_cursor(given).map(Self::Time);
        let wrong = || format!("{given:?} is not a cursor or a time; write now, 1h, 2026-01-02, SEQ or EPOCH:SEQ");
        time.or_else(|| given.parse().ok().map(Self::Event)).ok_or_else(wrong)
    }
}

/// A warning for a kind that this version never records. It is no error, since a newer daemon may.
fn doubt_about(kind: &String) -> Option<String> {
    let known = kinds::all();
    let likeness = |name: &str| {
        let (kind, short) = (kind.to_lowercase(), name.rsplit('.').next().unwrap_or(name));
        strsim::jaro_winkler(&kind, name).max(strsim::jaro_winkler(&kind, short))
    };
    let nearest = known.iter().rev().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    (!known.contains(kind)).then(|| format!("no event has the kind {kind:?}; did you mean {nearest}?"))
}

/// What events call the agent or run. One that is not there may have been removed, or may be yet to come.
async fn in_full(client: &Client, reference: String) -> Result<String> {
    match client.inspect(&reference).await {
        Ok(run) if run.name != reference => return Ok(run.id.to_string()),
        Err(error) if error.code == Code::NotFound => {
            output::warn([&format!("there is no agent or run {reference:?} now")])
        }
        Err(error) if matches!(error.code, Code::Invalid | Code::DaemonUnreachable) => return Err(error),
        Ok(_) | Err(_) => {}
    }
    Ok(reference)
}

pub async fn run(mut args: Args, cx: &Context) -> Outcome {
    output::warn(&args.kind.iter().filter_map(doubt_about).collect::<Vec<_>>());
    if let Some(nodes) = cx.fleet()? {
        return until_abandoned(Box::pin(of_fleet(nodes, &args, cx))).await;
    }
    let client = cx.client()?;
    let since = match args.since.take() {
        Some(Since::Time(time)) => Some(client.cursor_at(time).await?),
        Some(Since::Event(cursor)) => Some(cursor),
        None => None,
    };
    if let Some(reference) = args.agent.take() {
        args.agent = Some(in_full(&client, reference).await?);
    }
    let mut events = if args.follow { client.follow(since) } else { client.events(since) };
    let copy = async {
        while let Some(event) = events.next().await? {
            if args.selects(&event) {
                let line = if cx.json { to_json(&event)? } else { line(&event) };
                output::stream(std::io::stdout(), line + "\n")?;
            }
        }
        Ok(())
    };
    until_abandoned(copy).await
}

async fn of_fleet(nodes: Arc<Fleet>, args: &Args, cx: &Context) -> Result<()> {
    #[derive(serde::Serialize)]
    struct OnNode<'a> {
        node: &'a str,
        #[serde(flatten)]
        event: &'a Event,
    }
    let since = match args.since {
        Some(Since::Event(_)) => {
            return Err(Code::Invalid.error("each node numbers its own events; give --since a time"));
        }
        Some(Since::Time(time)) => Some(time),
        None => None,
    };
    let show = |node: &str, event: &Event| {
        let line = if cx.json {
            to_json(&OnNode { node, event })?
        } else {
            format!("{}  {}", text::escape(node), line(event))
        };
        if args.selects(event) { output::stream(std::io::stdout(), line + "\n") } else { Ok(()) }
    };
    if args.follow {
        fleet::events::follow(nodes, since, show).await
    } else {
        fleet::events::past(&nodes, since, show).await
    }
}

async fn until_abandoned(copy: impl Future<Output = Result<()>>) -> Outcome {
    tokio::select! {
        outcome = copy => outcome.map(|()| status::SUCCESS),
        () = output::abandoned(std::io::stdout()) => Ok(status::SUCCESS),
    }
}

impl Args {
    fn selects(&self, event: &Event) -> bool {
        let is_kind = |kind: &String| *kind == event.kind || event.kind.split('.').next() == Some(kind);
        let is_agent = |agent: &String| {
            event.run.as_ref().is_some_and(|run| run.name == *agent || agent.parse() == Ok(run.id))
                || event.task.as_ref().is_some_and(|task| task.name == *agent || agent.parse() == Ok(task.id))
        };
        let own = event.run.as_ref().map(|run| &run.labels).or(event.task.as_ref().map(|task| &task.labels));
        (self.kind.is_empty() || self.kind.iter().any(is_kind))
            && self.agent.as_ref().is_none_or(is_agent)
            && (self.label.is_empty() || own.is_some_and(|own| labels::include(own, &self.label)))
    }
}

fn line(event: &Event) -> String {
    let about_tasks = match (&event.task, &event.queue) {
        (Some(task), _) => Some(format!("{} {}  {}", task.id, task.name, task.reason.as_ref().unwrap_or(&task.queue))),
        (None, queue) => queue.as_ref().map(super::queue::describe::queue),
    };
    let subject = event.run.as_ref().map(|run| format!("{} {}", run.id, run.name)).or(about_tasks).unwrap_or_default();
    let detail = match (&event.item, &event.run) {
        (Some(item), _) => format!("{} {} {}", item.kind, item.id, item.title.as_deref().unwrap_or_default()),
        (None, Some(run)) => event.kind.strip_prefix("run.").map(|news| detail(news, run)).unwrap_or_default(),
        (None, None) => String::new(),
    };
    text::escape(
        format!("{:<5} {}  {:<16} {subject}  {detail}", event.seq, text::clock(event.time), event.kind).trim_end(),
    )
}

fn detail(news: &str, run: &Run) -> String {
    match news {
        "activity" => run.activity.map(|activity| activity.to_string()).unwrap_or_default(),
        "relabelled" => run.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(", "),
        "restart_waiting" => run.restart_waits.clone().unwrap_or_default(),
        _ => {
            let result = run.error.clone().or(Some(describe::result(run)).filter(|result| !result.is_empty()));
            let gave_up = run.restart_gave_up.as_ref().map(|why| format!("restart gave up: {why}"));
            [result, describe::left_behind(run), gave_up].into_iter().flatten().collect::<Vec<_>>().join("; ")
        }
    }
}
