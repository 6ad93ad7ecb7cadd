//! `vigil inspect`.

use std::collections::HashMap;
use std::time::Duration;

use super::each::Target;
use super::table::{self, Field, Table};
use super::{Context, Outcome, describe, text, tree};
use crate::api::{Code, LeftBehind, Limits, Process, Restart, Run, Usage};

/// Show one run, with its open items, its processes and what it used
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil inspect fixer
  vigil inspect r_3f9a1c07be52d648 --json")]
pub struct Args {
    #[command(flatten)]
    target: Target,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let (client, reference) = (cx.client()?, &args.target.reference);
    let run = match client.inspect(reference).await {
        Err(error) if matches!(error.code, Code::Queued | Code::Cancelled) => {
            let task = client.task(reference).await?;
            return cx.print(&task, || super::queue::describe::fields(&task));
        }
        run => run?,
    };
    cx.print(&run, || {
        let mut sections = vec![table::fields(outcome(&run).into_iter().chain(launch(&run)).chain(resources(&run)))];
        let items = run.items.as_deref().filter(|items| !items.is_empty());
        sections.extend(items.map(|items| describe::items(items, &HashMap::new()).to_string()));
        sections.extend(run.processes.as_deref().filter(|all| !all.is_empty()).map(processes));
        sections.extend((!run.left_behind.is_empty()).then(|| left_behind(&run.left_behind)));
        sections.join("\n\n")
    })
}

type Line = (&'static str, Field);

/// The parts that are there, with commas between them.
fn list(parts: impl IntoIterator<Item = Option<String>>) -> Field {
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ").into()
}

fn outcome(run: &Run) -> Vec<Line> {
    let now = text::now();
    let when = |time| format!("{} ({})", text::clock(time), text::relative(time, now));
    let ended =
        run.ended_at.map(|end| format!("{}, after {}", when(end), describe::lifetime(run.started_at, Some(end), now)));
    let restart = describe::restart(run, now).map(|(word, why)| match why {
        Some(_) => describe::because(&word, why),
        None => format!("next {word}"),
    });
    let policy = (run.restart != Restart::Never).then(|| run.restart.to_string());
    vec![
        ("name", run.name.as_str().into()),
        ("run", format!("{}, attempt {}", run.id, run.attempt).into()),
        ("parent", run.parent.map(String::from).into()),
        ("task", run.task.zip(run.queue.as_ref()).map(|(task, queue)| format!("{task}, in the queue {queue}")).into()),
        ("state", run.state.into()),
        ("activity", describe::activity(run, now).into()),
        ("warning", run.unrecorded.then_some("a change waits for the database to become writable").into()),
        ("result", describe::result(run).into()),
        ("error", run.error.as_deref().into()),
        ("reason", run.stop_reason.as_deref().into()),
        ("health", run.health.into()),
        ("started", when(run.started_at).into()),
        ("ended", ended.into()),
        ("restart", list([policy, restart])),
    ]
}

fn launch(run: &Run) -> Vec<Line> {
    let flags =
        [(run.background, "background"), (run.tracked, "tracked"), (run.tty, "terminal"), (run.archived, "archived")];
    vec![
        ("command", text::command(&run.command).into()),
        ("directory", run.cwd.as_ref().map(text::plain).into()),
        ("session", run.session.as_ref().map(|session| format!("{} {}", session.agent, session.id)).into()),
        ("labels", list(run.labels.iter().map(|(key, value)| Some(format!("{key}={value}"))))),
        ("flags", list(flags.map(|(set, name)| set.then(|| name.to_owned())))),
        ("warnings", run.warnings.join(". ").into()),
        ("pid", run.pid.map(|pid| pid.to_string()).into()),
        ("cgroup", run.cgroup.as_ref().map(text::plain).into()),
    ]
}

fn resources(run: &Run) -> Vec<Line> {
    let Limits { memory, cpus, pids } = run.limits;
    let limits = [
        memory.map(|size| format!("memory {}", text::bytes(size.0))),
        cpus.map(|cpus| format!("cpus {cpus}")),
        pids.map(|pids| format!("pids {pids}")),
    ];
    let dropped = run.dropped_bytes.filter(|bytes| *bytes > 0);
    vec![
        ("limits", list(limits)),
        ("usage", usage(run.usage)),
        ("with subagents", Some(usage(run.tree_usage)).filter(|all| *all != usage(run.usage)).into()),
        ("oom kills", (run.oom_kills > 0).then(|| run.oom_kills.to_string()).into()),
        ("dropped", dropped.map(|bytes| format!("{} of output, past the log's cap", text::bytes(bytes))).into()),
    ]
}

fn usage(usage: Usage) -> Field {
    list([
        usage.cpu_usec.map(|micros| format!("cpu {}", text::duration(Duration::from_micros(micros)))),
        usage.memory_bytes.map(|bytes| format!("memory {}", text::bytes(bytes))),
        usage.memory_peak_bytes.map(|bytes| format!("peak memory {}", text::bytes(bytes))),
        usage.pids_peak.map(|pids| format!("peak pids {pids}")),
        usage.pids_denied.filter(|forks| *forks > 0).map(|forks| format!("{} refused", text::count(forks, "fork"))),
    ])
}

fn processes(all: &[Process]) -> String {
    let arranged = tree::arrange(all, |process| (process.pid, Some(process.parent_pid)));
    let rows = arranged.iter().map(|(branch, process)| {
        [process.pid.to_string().into(), format!("{branch}{}", text::command(&process.command)).into()]
    });
    Table { headings: ["PID", "COMMAND"], rows: rows.collect() }.to_string()
}

fn left_behind(all: &[LeftBehind]) -> String {
    let rows = all.iter().map(|process| [process.pid.to_string().into(), text::command(&process.command).into()]);
    Table { headings: ["PID", "LEFT BEHIND"], rows: rows.collect() }.to_string()
}
