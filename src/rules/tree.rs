//! The open runs, and how a change in one reaches the runs and items above and below it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::items::{Closed, EVENT_BYTES, OpenItems};
use super::{Record, activity, hibernation};
use crate::lifecycle::{Action, Effect, Moment, Mono, News, Observation, Order, RunId, Work};

/// What the daemon must do about a change. All that one observation leads to is committed together.
#[derive(Clone, Debug)]
pub enum Step {
    /// Record the event `run.<name>`, with the run as it was at that moment.
    Announce(&'static str, Arc<Record>),
    /// The run has reached its final state. Record that, with its last figures.
    Ended(RunId),
    /// Record the run, with no event.
    Save(RunId),
    /// Record that these items of the run have closed.
    Close(RunId, Vec<Closed>),
    /// When the run next needs [`Observation::Tick`].
    Deadline(RunId, Option<Mono>),
    /// Give this order to a subagent. It goes through the daemon, which first looks whether that has ended by itself.
    Order(RunId, Order),
    /// Carry this out after the commit.
    Act(RunId, Action),
}

/// An open run: one that is live, or that still holds something.
#[derive(Debug)]
pub struct Node {
    /// Shared, so that a list can keep every run as it was without copying any.
    pub record: Arc<Record>,
    pub items: OpenItems,
    /// Its open subagents.
    pub children: BTreeSet<RunId>,
    /// Whether it has had a subagent, so that its own usage can differ from its tree's.
    pub had_subagent: bool,
    below: Below,
}

/// Counts of the live runs below one.
#[derive(Clone, Copy, Debug, Default)]
struct Below {
    /// At any depth.
    live: i32,
    /// Its own subagents that it must outlast.
    foreground: i32,
    /// Background ones, at any depth.
    background: i32,
}

#[derive(Debug, Default)]
pub struct Tree {
    nodes: HashMap<RunId, Node>,
    settling: BTreeSet<RunId>,
    isolated: usize,
    /// The sum of [`OpenItems::bytes_to_close`].
    item_bytes: usize,
    steps: Vec<Step>,
}

impl Tree {
    pub fn node(&self, id: RunId) -> Option<&Node> {
        self.nodes.get(&id)
    }

    pub fn get(&self, id: RunId) -> Option<&Record> {
        self.node(id).map(|node| &*node.record)
    }

    pub fn live(&self, id: RunId) -> Option<&Record> {
        self.get(id).filter(|record| record.is_live())
    }

    /// For what is known about a run besides its life. Only [`Self::observe`] changes a state.
    pub fn edit(&mut self, id: RunId, edit: impl FnOnce(&mut Record)) {
        if let Some(node) = self.nodes.get_mut(&id) {
            edit(Arc::make_mut(&mut node.record));
        }
    }

    pub fn records(&self) -> impl Iterator<Item = &Arc<Record>> {
        self.nodes.values().map(|node| &node.record)
    }

    pub fn live_records(&self) -> impl Iterator<Item = &Record> {
        self.records().map(|record| &**record).filter(|record| record.is_live())
    }

    pub fn children(&self, id: RunId) -> Vec<RunId> {
        self.node(id).map(|node| node.children.iter().copied().collect()).unwrap_or_default()
    }

    /// The run and the open runs below it, each after its own subagents.
    pub fn subtree(&self, id: RunId) -> Vec<RunId> {
        self.children(id).into_iter().flat_map(|child| self.subtree(child)).chain([id]).collect()
    }

    /// The run and the open runs above it, nearest first.
    pub fn lineage(&self, id: RunId) -> impl Iterator<Item = &Record> {
        std::iter::successors(self.get(id), |record| self.get(record.parent?))
    }

    /// Every run, each after its own subagents.
    pub fn deepest_first(&self) -> Vec<RunId> {
        let mut ids: Vec<_> = self.nodes.keys().copied().collect();
        ids.sort_by_cached_key(|id| std::cmp::Reverse(self.lineage(*id).count()));
        ids
    }

    /// The runs whose main process is dead while their state does not show it yet.
    pub fn settling(&self) -> &BTreeSet<RunId> {
        &self.settling
    }

    pub fn has_isolated(&self) -> bool {
        self.isolated > 0
    }

    /// About how much the database would grow if every run and item ended now.
    pub fn bytes_to_end(&self) -> usize {
        self.nodes.len() * EVENT_BYTES * 2 + self.item_bytes
    }

    /// What has to be done since this was last asked.
    pub fn take_steps(&mut self) -> Vec<Step> {
        std::mem::take(&mut self.steps)
    }

    /// Takes a run in, after its parent. Follow with [`Self::recount`] once the whole tree is there.
    pub fn enter(&mut self, record: Record) {
        let (id, live) = (record.id, record.is_live());
        if let Some(parent) = record.parent.and_then(|parent| self.nodes.get_mut(&parent)) {
            parent.children.insert(id);
        }
        self.isolated += usize::from(record.isolated);
        self.steps.push(Step::Deadline(id, record.life.deadline()));
        let (items, children, below) = Default::default();
        self.nodes.insert(id, Node { record: Arc::new(record), items, children, had_subagent: false, below });
        if live {
            self.count_above(id, 1);
        }
    }

    /// Drops an ended run, and gives its parent.
    pub fn forget(&mut self, id: RunId) -> Option<RunId> {
        let record = self.nodes.remove(&id)?.record;
        self.isolated -= usize::from(record.isolated);
        self.nodes.get_mut(&record.parent?)?.children.remove(&id);
        record.parent
    }

    /// Changes a run's open items, which may halt or release its idle clock.
    pub fn change_items(&mut self, id: RunId, now: Moment, change: impl FnOnce(&mut OpenItems)) {
        if let Some(node) = self.nodes.get_mut(&id) {
            self.item_bytes -= node.items.bytes_to_close();
            change(&mut node.items);
            self.item_bytes += node.items.bytes_to_close();
            self.recount_one(id, now);
        }
    }

    /// Every change of a run's state starts here.
    pub fn observe(&mut self, id: RunId, observation: Observation, now: Moment) {
        if observation == Observation::Tick && self.close_items(id, |items| items.expired_by(now.mono)) {
            self.review_activity(id, now);
            self.recount_one(id, now);
        }
        // What is open in its subagents is only looked at now, when hibernation may be due.
        if matches!(observation, Observation::Output(_))
            && let Some(record) = self.live(id).filter(|record| record.life.policy.hibernate_after.is_some())
            && self.work_of(id) == Some(Work::Resting)
            && hibernation::check_idle(self, record).is_err()
        {
            self.observe(id, Observation::Progress, now);
        }
        let Some(node) = self.nodes.get_mut(&id) else {
            return;
        };
        let record = Arc::make_mut(&mut node.record);
        let was_live = record.is_live();
        let effects = record.life.step(observation, now);
        let ended = was_live && !record.is_live();
        record.draining |= ended && node.below.live > 0;
        match record.life.is_settling() {
            true => self.settling.insert(id),
            false => self.settling.remove(&id),
        };
        let record = node.record.clone();
        let deadline = [record.life.deadline(), node.items.deadline().filter(|_| !ended)].into_iter().flatten().min();
        self.steps.push(Step::Deadline(id, deadline));
        for effect in effects {
            match effect {
                Effect::Announce(News::State) if ended => self.end(&record, now),
                Effect::Announce(news) => self.steps.push(Step::Announce(name_of(news, &record), record.clone())),
                Effect::Save => self.steps.push(Step::Save(id)),
                Effect::StopSubagents { order, background_too } => self.stop_subagents(id, order, background_too),
                Effect::Act(action) => self.steps.push(Step::Act(id, action)),
            }
        }
        if ended {
            self.count_above(id, -1);
            record.parent.inspect(|parent| self.recount(*parent, now));
        }
    }

    /// A run's own items close with it, and so do the items of its parent that are bound to it.
    fn end(&mut self, record: &Record, now: Moment) {
        self.close_items(record.id, OpenItems::all_abandoned);
        let changed = record.parent.filter(|parent| self.close_items(*parent, |items| items.bound_to(record)));
        self.steps.push(Step::Ended(record.id));
        changed.inspect(|parent| self.review_activity(*parent, now));
    }

    /// The run has reported something, which puts off the deadlines that go by that.
    pub fn progress(&mut self, id: RunId, now: Moment) {
        if self.live(id).is_some_and(|record| record.life.heeds_work()) {
            self.observe(id, Observation::Progress, now);
            self.recount_one(id, now);
        }
    }

    fn work_of(&self, id: RunId) -> Option<Work> {
        let Node { record, items, below, .. } = self.node(id).filter(|node| node.record.life.heeds_work())?;
        let rests = || {
            let in_background = below.background > 0 || record.session.as_ref().is_some_and(|said| said.background);
            items.count() == 0 && !in_background && hibernation::check_resumable(record).is_ok()
        };
        Some(if items.awaits_work() {
            Work::Awaited
        } else if rests() {
            Work::Resting
        } else {
            Work::Other
        })
    }

    /// Announces the run's activity, if its open items now give another.
    pub fn review_activity(&mut self, id: RunId, now: Moment) {
        let Some(node) = self.nodes.get_mut(&id).filter(|node| node.record.can_act()) else {
            return;
        };
        if let Some(doing) = activity::change(node.record.reported, node.items.activity(&[]), now.wall) {
            Arc::make_mut(&mut node.record).reported = Some(doing);
            self.steps.push(Step::Announce("activity", node.record.clone()));
        }
    }

    /// Says whether `choose` chose any.
    fn close_items(&mut self, id: RunId, choose: impl FnOnce(&OpenItems) -> Vec<Closed>) -> bool {
        let Some(node) = self.nodes.get_mut(&id) else {
            return false;
        };
        let closed = choose(&node.items);
        let any = !closed.is_empty();
        if any {
            self.item_bytes -= node.items.bytes_to_close();
            node.items.remove(&closed);
            self.item_bytes += node.items.bytes_to_close();
            self.steps.push(Step::Close(id, closed));
        }
        any
    }

    fn stop_subagents(&mut self, id: RunId, order: Order, background_too: bool) {
        for child in self.children(id) {
            let Some(record) = self.get(child).filter(|record| background_too || !record.background) else {
                continue;
            };
            // A live subagent passes the order on by itself. An ended one may still have background subagents.
            if !record.is_live() && background_too {
                self.stop_subagents(child, order, true);
            }
            self.steps.push(Step::Order(child, order));
        }
    }

    /// Adds `change` to the count of live runs in each run above `id`.
    fn count_above(&mut self, id: RunId, change: i32) {
        let Record { parent, background, .. } = *self.nodes[&id].record;
        let mut next = parent;
        while let Some(above) = next.and_then(|above| self.nodes.get_mut(&above)) {
            above.had_subagent = true;
            above.below.live += change;
            if background {
                above.below.background += change;
            } else if next == parent {
                above.below.foreground += change;
            }
            next = above.record.parent;
        }
    }

    /// Tells a run, and each above it, what is live below it.
    pub fn recount(&mut self, id: RunId, now: Moment) {
        for id in self.lineage(id).map(|record| record.id).collect::<Vec<_>>() {
            self.recount_one(id, now);
        }
    }

    fn recount_one(&mut self, id: RunId, now: Moment) {
        let Some(node) = self.nodes.get_mut(&id) else {
            return;
        };
        let (below, waiting) = (node.below, node.items.halts_idle_clock());
        if node.record.is_live() {
            self.observe(id, Observation::Subagents(below.foreground > 0), now);
            self.observe(id, Observation::Waiting(below.background > 0 || waiting), now);
            self.work_of(id).inspect(|work| self.observe(id, Observation::Work(*work), now));
        } else if node.record.draining && below.live == 0 {
            Arc::make_mut(&mut node.record).draining = false;
            self.steps.push(Step::Announce("drained", node.record.clone()));
        }
    }
}

fn name_of(news: News, record: &Record) -> &'static str {
    match news {
        News::State => record.life.state().into(),
        News::Oom => "oom",
        News::Healthy => "healthy",
        News::RestartCancelled => "restart_cancelled",
    }
}
