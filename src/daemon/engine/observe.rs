//! Feeding the state machine, and passing a change of one run on to the rest of its tree.

use super::Engine;
use super::entry::Entry;
use super::sensors::Timer;
use crate::lifecycle::{Effect, News, Observation, Order, RunId};
use crate::linux::cgroup::controllers;
use crate::linux::clock;
use crate::store::Record;

impl Engine {
    /// Every change of a run's state starts here. The whole cascade lands in the journal, to be one transaction.
    pub(super) fn observe(&mut self, id: RunId, observation: Observation) {
        let Some(entry) = self.runs.get_mut(&id) else {
            return;
        };
        let was_live = entry.is_live();
        let effects = entry.record.life.step(observation, clock::now());
        let ended = was_live && !entry.is_live();
        self.sensors.set(Timer::Run(id), entry.record.life.deadline());
        if entry.record.life.is_settling() {
            self.settling.insert(id);
        } else {
            self.settling.remove(&id);
        }
        if ended {
            self.take_final_figures(id);
        }
        let mut cascades = Vec::new();
        for effect in effects {
            match effect {
                Effect::Announce(news) => self.announce(id, news, ended),
                Effect::Save => self.journal.touch(id),
                Effect::StopSubagents { order, background_too } => cascades.push((order, background_too)),
                effect => self.effects.push((id, effect)),
            }
        }
        if ended {
            self.count_in_ancestors(id, -1);
            self.tell_ancestors(id);
        }
        for (order, background_too) in cascades {
            self.stop_subagents(id, order, background_too);
        }
    }

    fn announce(&mut self, id: RunId, news: News, ended: bool) {
        let record = &self.runs[&id].record;
        let what = match news {
            News::State => record.life.state().into(),
            News::Oom => "oom",
            News::Healthy => "healthy",
            News::RestartCancelled => "restart_cancelled",
        };
        self.journal.announce(record, what, ended && news == News::State);
    }

    /// The cgroup's accounts go with it.
    fn take_final_figures(&mut self, id: RunId) {
        let (usage, tree_usage) = self.usage(&self.runs[&id]);
        let Some(entry) = self.runs.get_mut(&id) else {
            return;
        };
        let last = |usage| crate::api::Usage { memory_bytes: None, ..usage };
        (entry.record.usage, entry.record.tree_usage) = (last(usage), last(tree_usage));
        entry.record.draining = entry.below.live > 0;
        // An ended run cannot be resumed, so its background subagents would stay frozen for ever.
        if let Some(group) = entry.group().filter(|_| entry.record.draining) {
            super::effects::report(id, "thaw", controllers::freeze(group.dir(), false));
        }
        if let Some(cause) = entry.record.life.cause() {
            self.metrics.count_end(entry.record.life.state(), cause);
        }
    }

    fn stop_subagents(&mut self, id: RunId, order: Order, background_too: bool) {
        for child in self.children(id) {
            let Some(entry) = self.entry(child).filter(|entry| background_too || !entry.record.background) else {
                continue;
            };
            // A live one passes the order on by itself.
            if !entry.is_live() && background_too {
                self.stop_subagents(child, order, true);
            }
            self.check_main(child);
            self.observe(child, Observation::Stop(order));
        }
    }

    pub(super) fn children(&self, id: RunId) -> Vec<RunId> {
        self.entry(id).map(|entry| entry.children.iter().copied().collect()).unwrap_or_default()
    }

    /// The open runs above `id`, nearest first.
    pub(super) fn ancestors(&self, id: RunId) -> impl Iterator<Item = &Entry> {
        std::iter::successors(self.entry(id), |entry| self.entry(entry.record.parent?)).skip(1)
    }

    /// Takes a recorded run in. Its parent, if that is open, is in already.
    pub(super) fn enter(&mut self, record: Record) {
        let (id, live) = (record.id, record.life.state().is_live());
        if let Some(parent) = record.parent.and_then(|parent| self.entry_mut(parent)) {
            parent.children.insert(id);
        }
        self.sensors.set(Timer::Run(id), record.life.deadline());
        self.runs.insert(id, Box::new(Entry::new(record)));
        if live {
            self.count_in_ancestors(id, 1);
        }
    }

    fn count_in_ancestors(&mut self, id: RunId, sign: i32) {
        let Record { parent, background, .. } = self.runs[&id].record;
        let mut next = parent;
        while let Some(above) = next.and_then(|above| self.runs.get_mut(&above)) {
            above.below.ever = true;
            above.below.live += sign;
            if background {
                above.below.background += sign;
            } else if next == parent {
                above.below.foreground += sign;
            }
            next = above.record.parent;
        }
    }

    pub(super) fn tell_ancestors(&mut self, id: RunId) {
        for above in self.ancestors(id).map(|entry| entry.record.id).collect::<Vec<_>>() {
            self.recount(above);
        }
    }

    /// Tells a run what is open below and in it.
    pub(super) fn recount(&mut self, id: RunId) {
        let Some(entry) = self.runs.get_mut(&id) else {
            return;
        };
        let (below, items) = (entry.below, entry.items);
        if entry.is_live() {
            self.observe(id, Observation::Subagents(below.foreground > 0));
            self.observe(id, Observation::Waiting(below.background > 0 || items.waiting > 0));
        } else if entry.record.draining && below.live == 0 {
            entry.record.draining = false;
            self.journal.announce(&entry.record, "drained", false);
        }
    }
}
