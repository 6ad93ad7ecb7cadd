//! What `top` knows: runs and open items as events leave them, and the last samples of usage.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::Instant;

use crate::api::{Activity, Event, Item, ItemKind, Run, RunId, Time, Usage};
use crate::cli::place;

/// A run's use of resources, with its subagents.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// Of one core, between the last two samples.
    pub cpu_percent: Option<f64>,
    pub usage: Usage,
    at: Instant,
}

#[derive(Debug, Default)]
pub struct Board {
    runs: HashMap<RunId, Run>,
    /// Each agent's run that is shown.
    latest: HashMap<String, RunId>,
    /// Oldest first.
    items: HashMap<RunId, Vec<Item>>,
    loads: HashMap<RunId, Load>,
    /// The git branch of each directory that has been looked at.
    pub branches: HashMap<PathBuf, Option<String>>,
}

impl Board {
    pub fn new(runs: Vec<Run>, items: Vec<Item>) -> Self {
        let mut board = Self::default();
        runs.into_iter().for_each(|run| board.put_run(run));
        items.into_iter().for_each(|item| board.put_item(item));
        board
    }

    pub fn replace_node(&mut self, node: &str, runs: Vec<Run>, items: Vec<Item>) {
        self.keep_nodes(|other| other != node);
        runs.into_iter().for_each(|run| self.put_run(run));
        items.into_iter().for_each(|item| self.put_item(item));
    }

    /// Forgets the runs of every other node, since their last word may no longer be true.
    pub fn keep_nodes(&mut self, is_kept: impl Fn(&str) -> bool) {
        let nodes: HashSet<_> = self.runs().filter_map(|run| run.node.clone()).collect();
        for node in nodes.into_iter().filter(|node| !is_kept(node)) {
            let gone: Vec<_> = self.runs().filter(|run| run.node.as_ref() == Some(&node)).map(|run| run.id).collect();
            gone.into_iter().for_each(|id| self.remove(id));
        }
    }

    pub fn apply(&mut self, event: Event) {
        match (event.item, event.run) {
            (Some(item), _) => self.put_item(item),
            (None, Some(run)) if event.kind.starts_with("agent.") => self.remove(run.id),
            (None, Some(run)) => self.put_run(run),
            (None, None) => {}
        }
    }

    /// Keeps what `vigil ps` lists: each agent's latest run, and a subagent only while it lives.
    fn put_run(&mut self, run: Run) {
        match self.by_name(&run.name).filter(|shown| shown.id != run.id) {
            Some(shown) if shown.node == run.node && shown.attempt > run.attempt => return,
            Some(shown)
                if shown.node != run.node
                    && !run.state.is_live()
                    && (shown.state.is_live() || shown.started_at > run.started_at) =>
            {
                return;
            }
            Some(shown) => self.remove(shown.id),
            None => {}
        }
        if run.archived || (run.parent.is_some() && !run.state.is_live()) {
            return self.remove(run.id);
        }
        self.latest.insert(run.name.clone(), run.id);
        self.runs.insert(run.id, run);
    }

    fn remove(&mut self, id: RunId) {
        if let Some(run) = self.runs.remove(&id) {
            self.latest.remove(&run.name);
        }
        self.items.remove(&id);
        self.loads.remove(&id);
    }

    fn put_item(&mut self, item: Item) {
        let run = item.run;
        let open = self.items.entry(run).or_default();
        match (open.iter().position(|known| known.id == item.id), item.state.is_open()) {
            (Some(place), true) => open[place] = item,
            (Some(place), false) => drop(open.remove(place)),
            (None, true) => open.push(item),
            (None, false) => {}
        }
        if open.is_empty() {
            self.items.remove(&run);
        }
    }

    pub fn sample(&mut self, run: RunId, usage: Usage, at: Instant) {
        let cpu_percent = self.loads.get(&run).and_then(|last| {
            let used = usage.cpu_usec?.checked_sub(last.usage.cpu_usec?)?;
            Some(used as f64 * 100.0 / at.duration_since(last.at).as_micros().max(1) as f64)
        });
        if self.runs.contains_key(&run) {
            self.loads.insert(run, Load { cpu_percent, usage, at });
        }
    }

    pub fn runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.values()
    }

    pub fn run(&self, id: RunId) -> Option<&Run> {
        self.runs.get(&id)
    }

    pub fn by_name(&self, name: &str) -> Option<&Run> {
        self.run(*self.latest.get(name)?)
    }

    /// None once the run has ended.
    pub fn load(&self, run: &Run) -> Option<&Load> {
        self.loads.get(&run.id).filter(|_| run.state.is_live())
    }

    pub fn branch(&self, run: &Run) -> Option<&str> {
        self.branches.get(place::of_live(run)?)?.as_deref()
    }

    /// Since when it has needed an answer. An older daemon reports no activity, so the approvals count too.
    pub fn waiting_since(&self, run: &Run) -> Option<Time> {
        let reported = run.activity_since.filter(|_| run.activity == Some(Activity::Waiting));
        reported.or_else(|| Some(self.approvals(run.id).next()?.started_at))
    }

    pub fn items(&self, run: RunId) -> &[Item] {
        self.items.get(&run).map_or(&[], Vec::as_slice)
    }

    pub fn approvals(&self, run: RunId) -> impl Iterator<Item = &Item> {
        self.items(run).iter().filter(|item| item.kind == ItemKind::Approval)
    }
}
