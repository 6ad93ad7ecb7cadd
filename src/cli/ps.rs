//! `vigil ps`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::queue::Waiting;
use super::table::{Field, Table};
use super::{Context, Outcome, describe, fleet, place, text, tree};
use crate::api::{Activities, Run, RunFilter, StateFilter, States, Time};
use crate::fleet::Unseen;

/// How many of the tasks that wait are shown.
const TASKS: u32 = 20;

/// List agents as a tree, with their live subagents
///
/// Shows each unarchived top-level agent's latest run, ended or not, and then the tasks that wait. With --json, a
/// flat array of those runs.
#[derive(Debug, clap::Args)]
#[command(after_help = r#"Examples:
  vigil ps
  vigil ps --activity waiting,idle
  vigil ps --live --label team=web
  vigil ps --state crashed,lost --json | jq -r '.[].name'"#)]
pub struct Args {
    #[command(flatten)]
    filter: Filter,
    /// Archived agents and ended subagents too
    #[arg(short, long)]
    all: bool,
    /// Print only the runs' ids
    #[arg(short, long)]
    quiet: bool,
}

// What `ps` and `top` both choose by.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Filter {
    /// Only live runs
    #[arg(long)]
    live: bool,
    /// Only runs with this label; may be repeated, and all must match
    #[arg(short, long, value_name = "KEY[=VALUE]")]
    label: Vec<String>,
    /// Only runs in one of these states, such as crashed,lost
    #[arg(long, value_name = "S[,S]")]
    state: Vec<States>,
    /// Only runs that are waiting, working or idle, or any of several
    #[arg(long, value_name = "A[,A]")]
    activity: Vec<Activities>,
}

impl Filter {
    pub fn into_query(self) -> (RunFilter, StateFilter) {
        let state = self.state.into_iter().reduce(|all, more| States([all.0, more.0].concat()));
        let activity = self.activity.into_iter().reduce(|all, more| Activities([all.0, more.0].concat()));
        (RunFilter { live: self.live, all: false, label: self.label }, StateFilter { state, activity })
    }
}

pub async fn run(Args { filter, all, quiet }: Args, cx: &Context) -> Outcome {
    let (filter, states) = filter.into_query();
    let waiting = match cx.json || quiet || !shows_tasks(&filter, &states) {
        true => Waiting::default(),
        false => Waiting::read(&cx.client()?, &filter.label, Some(TASKS)).await?,
    };
    let (runs, unseen) = fleet::runs(cx, &RunFilter { all, ..filter }, &states).await?;
    if quiet {
        let ids: Vec<_> =
            runs.iter().map(|run| run.id.to_string()).chain(unseen.iter().map(|it| it.name.clone())).collect();
        return cx.print(&ids, || ids.join("\n"));
    }
    cx.print(&fleet::entries(&runs, &unseen), || {
        let (now, arranged) = (text::now(), tree::arrange(&runs, |run| (run.id, run.parent)));
        let places = if cx.host().is_none() { Places::of(&runs) } else { Places::default() };
        let rows = arranged
            .iter()
            .map(|(branch, run)| row(branch, run, &places, now))
            .chain(unseen.iter().map(unseen_row))
            .collect();
        let table = Table { headings: HEADINGS, rows }.sparing(&["DIRECTORY", "RUN", "BRANCH", "WHEN", "HEALTH"]);
        let tasks = waiting.section();
        let runs = (!runs.is_empty() || tasks.is_none()).then(|| table.to_string());
        runs.into_iter().chain(tasks).collect::<Vec<_>>().join("\n\n")
    })
}

/// A task is not live, and has none of a run's states.
pub fn shows_tasks(filter: &RunFilter, states: &StateFilter) -> bool {
    !filter.live && states.state.is_none() && states.activity.is_none()
}

/// What this machine's files say of the runs' directories.
#[derive(Default)]
struct Places {
    home: Option<PathBuf>,
    branches: HashMap<PathBuf, String>,
}

impl Places {
    fn of(runs: &[Run]) -> Self {
        let dirs = runs.iter().filter_map(place::of_live).map(Into::into).collect();
        Self { home: std::env::home_dir(), branches: place::branches(dirs) }
    }
}

const HEADINGS: [&str; 12] = [
    "NAME",
    "NODE",
    "RUN",
    "STATE",
    "ACTIVITY",
    "DETAIL",
    "HEALTH",
    "WHEN",
    "RESTART",
    "BRANCH",
    "DIRECTORY",
    "COMMAND",
];

fn row(branch: &str, run: &Run, places: &Places, now: Time) -> [Field; 12] {
    let mark = if run.archived {
        " (archived)"
    } else if run.background {
        " &"
    } else {
        ""
    };
    let when = match run.ended_at {
        Some(ended_at) => text::relative(ended_at, now),
        None => format!("up {}", describe::lifetime(run.started_at, None, now)),
    };
    let directory =
        |dir: &Path| Field::from(place::directory(dir, places.home.as_deref())).or_just(place::last_part(dir));
    [
        format!("{branch}{}{mark}", run.name).into(),
        run.node.as_deref().into(),
        run.id.into(),
        run.state.into(),
        Field::from(describe::activity(run, now)).coloured_for(run.activity),
        detail(run),
        run.health.into(),
        when.into(),
        describe::restart(run, now).map(|(word, why)| Field::from(describe::because(&word, why)).or_just(word)).into(),
        place::of_live(run).and_then(|dir| places.branches.get(dir).cloned()).into(),
        run.cwd.as_ref().map(|dir| directory(dir.as_ref())).into(),
        text::command(&run.command).into(),
    ]
}

/// The reason stands in the last column, which has the room.
fn unseen_row(unseen: &Unseen) -> [Field; 12] {
    let mut row: [Field; 12] = Default::default();
    [row[0], row[1], row[2]] = [unseen.name.as_str().into(), unseen.node.as_deref().into(), unseen.id.into()];
    [row[3], row[11]] = [unseen.state.to_string().into(), format!("({})", unseen.reason).into()];
    row
}

fn detail(run: &Run) -> Field {
    let result = describe::result(run);
    if result.is_empty() {
        return Field::from(run.pid.map(|pid| format!("pid {pid}"))).or_just("");
    }
    let whole = [Some(result.clone()), describe::left_behind(run)].into_iter().flatten().collect::<Vec<_>>().join(", ");
    Field::from(whole).or_just(result.split(',').next().unwrap_or_default())
}
