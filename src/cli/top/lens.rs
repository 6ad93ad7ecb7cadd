//! Which runs `top` lists, and in what order.

use std::cmp::Reverse;
use std::collections::HashMap;

use clap::ValueEnum;
use strum::{Display, EnumIter, IntoEnumIterator};

use super::board::Board;
use crate::api::{Activity, Run, RunFilter, RunId, State, StateFilter, Task, Time, labels};
use crate::cli::tree;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum Show {
    #[default]
    All,
    Waiting,
    Idle,
    Working,
    Live,
    Failed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumIter, ValueEnum)]
#[strum(serialize_all = "snake_case")]
pub enum Sort {
    /// Waiting, then live, then to be restarted, then failed, then the rest
    #[default]
    Attention,
    /// By name, with numbers in their order
    Name,
    /// The newest first
    Age,
    /// The busiest first
    Cpu,
    /// The largest first
    Memory,
}

/// The choice after `current`, and the first after the last.
pub fn next<T: IntoEnumIterator + PartialEq + Default>(current: T) -> T {
    T::iter().skip_while(|choice| *choice != current).nth(1).unwrap_or_default()
}

/// A line of the tree.
#[derive(Debug)]
pub struct Row {
    pub branch: String,
    pub run: RunId,
}

#[derive(Debug, Default)]
pub struct Lens {
    /// What the command line asked for. No key changes it.
    pub fixed: (RunFilter, StateFilter),
    pub search: String,
    pub show: Show,
    pub sort: Sort,
    pub reversed: bool,
}

/// A run's claim on its owner. Within a kind, rows do not move as agents go from turn to turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    WaitingSince(Time),
    Live,
    Restarting,
    Failed(Reverse<Option<Time>>),
    Ended(Reverse<Option<Time>>),
}

pub fn has_failed(run: &Run) -> bool {
    matches!(run.state, State::Crashed | State::Error | State::Lost)
}

impl Lens {
    /// Whether the order depends on the usage of runs that are not on the screen.
    pub fn needs_all_usage(&self) -> bool {
        matches!(self.sort, Sort::Cpu | Sort::Memory)
    }

    /// The tree of the runs that pass. One whose parent does not pass stands at the top level.
    pub fn rows(&self, board: &Board) -> Vec<Row> {
        let search = self.search.to_lowercase();
        let words: Vec<_> = search.split_whitespace().collect();
        let mut runs: Vec<_> =
            board.runs().filter(|run| self.admits(board, run) && has_all(board, run, &words)).collect();
        runs.sort_by_key(|run| (run.started_at, run.id));
        match self.sort {
            Sort::Attention => {
                let urgencies = urgencies(board, &runs);
                runs.sort_by_key(|run| urgencies.get(&run.id).copied());
            }
            Sort::Name => runs.sort_by_cached_key(|run| in_natural_order(&run.name)),
            Sort::Age => runs.reverse(),
            Sort::Cpu => {
                runs.sort_by_key(|run| Reverse(board.load(run).and_then(|load| Some(load.cpu_percent? as u64))))
            }
            Sort::Memory => runs.sort_by_key(|run| Reverse(board.load(run).and_then(|load| load.usage.memory_bytes))),
        }
        if self.reversed {
            runs.reverse();
        }
        let arranged = tree::arrange(&runs, |run| (run.id, run.parent));
        arranged.into_iter().map(|(branch, run)| Row { branch, run: run.id }).collect()
    }

    /// Whether each word of the search is somewhere in what is known of the task.
    pub fn finds(&self, task: &Task) -> bool {
        let mut facts = vec![task.name.clone(), task.id.to_string(), task.state.to_string(), task.queue.clone()];
        facts.extend(task.labels.iter().map(|(key, value)| format!("{key}={value}")));
        facts.extend(task.command.iter().map(|text| text.0.to_string_lossy().into_owned()));
        let facts = facts.join(" ").to_lowercase();
        self.search.to_lowercase().split_whitespace().all(|word| facts.contains(word))
    }

    fn admits(&self, board: &Board, run: &Run) -> bool {
        let (filter, states) = &self.fixed;
        let is_shown = match self.show {
            Show::All => true,
            Show::Waiting => board.waiting_since(run).is_some(),
            Show::Idle => run.activity == Some(Activity::Idle),
            Show::Working => run.activity == Some(Activity::Working),
            Show::Live => run.state.is_live(),
            Show::Failed => has_failed(run),
        };
        is_shown
            && (run.state.is_live() || !filter.live)
            && states.admits(run)
            && labels::include(&run.labels, &filter.label)
    }
}

/// Whether each of `words`, which are in lower case, is somewhere in what is known of the run.
fn has_all(board: &Board, run: &Run, words: &[&str]) -> bool {
    if words.is_empty() {
        return true;
    }
    let mut facts = vec![run.name.clone(), run.id.to_string(), run.state.to_string()];
    facts.extend(run.activity.map(|activity| activity.to_string()));
    facts.extend(run.labels.iter().map(|(key, value)| format!("{key}={value}")));
    facts.extend(run.command.iter().chain(&run.cwd).map(|text| text.0.to_string_lossy().into_owned()));
    facts.extend(board.branch(run).map(str::to_owned));
    facts.extend(board.items(run.id).iter().filter_map(|item| item.title.clone()));
    let facts = facts.join(" ").to_lowercase();
    words.iter().all(|word| facts.contains(word))
}

/// A run is as urgent as the most urgent one below it, so that a waiting subagent lifts its whole tree.
fn urgencies(board: &Board, runs: &[&Run]) -> HashMap<RunId, Urgency> {
    let mut urgencies = HashMap::new();
    for &run in runs {
        let own = match board.waiting_since(run) {
            Some(since) => Urgency::WaitingSince(since),
            None if run.state.is_live() => Urgency::Live,
            None if run.next_restart_at.is_some() => Urgency::Restarting,
            None if has_failed(run) => Urgency::Failed(Reverse(run.ended_at)),
            None => Urgency::Ended(Reverse(run.ended_at)),
        };
        for lifted in std::iter::successors(Some(run), |run| board.run(run.parent?)) {
            urgencies.entry(lifted.id).and_modify(|known| *known = own.min(*known)).or_insert(own);
        }
    }
    urgencies
}

/// `worker-2` comes before `worker-10`.
fn in_natural_order(name: &str) -> (String, Option<u64>) {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    (stem.to_lowercase(), name[stem.len()..].parse().ok())
}
