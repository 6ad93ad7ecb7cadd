//! A run's open items: which may open, which close together, and as what. Their data stays in the database.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::{Record, activity};
use crate::api::limits::{OPEN_DATA_BYTES, OPEN_ITEMS};
use crate::api::{Code, Data, Error, Item, ItemKind, ItemState, OpenItem, Result};
use crate::lifecycle::{Activity, Mono, RunId, State};

/// What an event usually takes in the database, without an item's data.
pub const EVENT_BYTES: usize = 2048;

/// What the rules need to know of an open item.
#[derive(Clone, Debug)]
struct Open {
    id: String,
    parent: Option<String>,
    session: Option<String>,
    kind: ItemKind,
    state: ItemState,
    background: bool,
    child: Option<RunId>,
    expires: Option<Mono>,
    bytes: usize,
}

/// The closing of one item.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Closed {
    pub id: String,
    pub state: ItemState,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub result: Option<Data>,
    /// The size of its data, which says what rewriting its row costs.
    pub bytes: usize,
}

impl Open {
    fn closed(&self, state: ItemState, result: Option<Data>) -> Closed {
        Closed { id: self.id.clone(), state, result, bytes: self.bytes }
    }

    fn abandoned(&self) -> Closed {
        self.closed(self.state.abandoned(self.kind), None)
    }
}

pub fn data_bytes(data: Option<&Data>) -> usize {
    data.map_or(0, |data| data.get().len())
}

#[derive(Debug, Default)]
pub struct OpenItems {
    /// Oldest first, so an item comes after the one that holds it.
    items: Vec<Open>,
    totals: Totals,
}

#[derive(Debug, Default)]
struct Totals {
    bytes: usize,
    halts_idle_clock: bool,
    awaits_work: bool,
    activity: Option<Activity>,
    deadline: Option<Mono>,
}

impl Totals {
    fn with(self, item: &Open) -> Self {
        Self {
            bytes: self.bytes + item.bytes,
            halts_idle_clock: self.halts_idle_clock || item.background || item.kind == ItemKind::Approval,
            awaits_work: self.awaits_work || item.kind != ItemKind::Turn,
            activity: activity::most_pressing([self.activity, activity::of_item(item.kind)]),
            deadline: self.deadline.into_iter().chain(item.expires).min(),
        }
    }
}

impl OpenItems {
    pub fn count(&self) -> usize {
        self.items.len()
    }

    /// About how much the events of their closing will take, each of which repeats its item's data.
    pub fn bytes_to_close(&self) -> usize {
        self.count() * EVENT_BYTES + self.totals.bytes
    }

    /// Whether the run awaits an approval or background work, so that its silence is not idleness.
    pub fn halts_idle_clock(&self) -> bool {
        self.totals.halts_idle_clock
    }

    /// Whether anything but a turn is open.
    pub fn awaits_work(&self) -> bool {
        self.totals.awaits_work
    }

    /// The activity that they give their run once those in `closing` are gone.
    pub fn activity(&self, closing: &[Closed]) -> Option<Activity> {
        if closing.is_empty() {
            return self.totals.activity;
        }
        let gone: HashSet<_> = closing.iter().map(|closed| &closed.id).collect();
        let given = self.items.iter().map(|item| activity::of_item(item.kind).filter(|_| !gone.contains(&item.id)));
        activity::most_pressing(given)
    }

    /// When the next one times out.
    pub fn deadline(&self) -> Option<Mono> {
        self.totals.deadline
    }

    pub fn add(&mut self, item: &Item, expires: Option<Mono>) {
        let &Item { kind, state, background, child, .. } = item;
        let (id, parent, session) = (item.id.clone(), item.parent.clone(), item.session.clone());
        let bytes = data_bytes(item.data.as_ref());
        let open = Open { id, parent, session, kind, state, background, child, expires, bytes };
        self.totals = std::mem::take(&mut self.totals).with(&open);
        self.items.push(open);
    }

    pub fn begin(&mut self, id: &str) {
        self.items.iter_mut().filter(|item| item.id == id).for_each(|item| item.state = ItemState::Running);
    }

    pub fn remove(&mut self, closed: &[Closed]) {
        if closed.len() == self.items.len() {
            *self = Self::default();
        } else if !closed.is_empty() {
            let ids: HashSet<_> = closed.iter().map(|closed| &closed.id).collect();
            self.items.retain(|item| !ids.contains(&item.id));
            self.totals = self.items.iter().fold(Totals::default(), Totals::with);
        }
    }

    /// Closes each item for which `end` gives a result, and before it what is open in it, background items aside.
    fn closing(&self, mut end: impl FnMut(&Open) -> Option<Closed>) -> Vec<Closed> {
        // By an item's id: the items that close inside it.
        let mut inside: HashMap<&str, Vec<(&str, Closed)>> = HashMap::new();
        let mut outermost = Vec::new();
        for item in &self.items {
            let holder = item.parent.as_deref().filter(|_| !item.background).and_then(|parent| inside.get_mut(parent));
            match (end(item), holder) {
                (own, Some(holder)) => holder.push((&item.id, own.unwrap_or_else(|| item.abandoned()))),
                (Some(own), None) => outermost.push((item.id.as_str(), own)),
                (None, None) => continue,
            }
            inside.insert(&item.id, Vec::new());
        }
        // Each item is listed before those in it, the newest first. The reverse of that is the order of closing.
        let mut closed = Vec::new();
        while let Some((id, item)) = outermost.pop() {
            closed.push(item);
            outermost.extend(inside.remove(id).unwrap_or_default());
        }
        closed.reverse();
        closed
    }

    /// What closes with the run, the innermost first.
    pub fn all_abandoned(&self) -> Vec<Closed> {
        self.items.iter().rev().map(Open::abandoned).collect()
    }

    /// What closes with the item `id`, which is the last of them.
    pub fn ended_with(&self, id: &str, state: ItemState) -> Vec<Closed> {
        self.closing(|item| (item.id == id).then(|| item.closed(state, None)))
    }

    pub fn expired_by(&self, now: Mono) -> Vec<Closed> {
        self.closing(|item| item.expires.filter(|at| *at <= now).map(|_| item.abandoned()))
    }

    /// What closes because the subagent `child` has ended.
    pub fn bound_to(&self, child: &Record) -> Vec<Closed> {
        self.closing(|item| {
            let (state, result) = (item.child == Some(child.id)).then(|| outcome_of(child))?;
            Some(item.closed(state, result))
        })
    }

    /// Says why `open` cannot open in the run. Otherwise gives what closes to make way for it.
    pub fn admit(&self, run: &Record, open: &OpenItem) -> Result<Vec<Closed>> {
        let name = &run.name;
        if !run.is_live() || run.life.state() == State::Stopping {
            return Err(run.not_running("it takes no new item"));
        }
        if self.count() >= OPEN_ITEMS {
            let why = format!("{name} has {OPEN_ITEMS} open items, which is the limit; end some");
            return Err(Code::TooLarge.error(why));
        }
        let bytes = data_bytes(open.data.as_ref());
        if bytes > 0 && self.totals.bytes + bytes > OPEN_DATA_BYTES {
            let why =
                format!("the data of {name}'s open items would pass the limit of {OPEN_DATA_BYTES} bytes; end some");
            return Err(Code::TooLarge.error(why));
        }
        let is_rival = |item: &&Open| item.kind == ItemKind::Turn && item.session == open.session;
        match (open.kind == ItemKind::Turn).then(|| self.items.iter().find(is_rival)).flatten() {
            None => Ok(Vec::new()),
            // The turn of a main process that has ended is in nobody's way.
            Some(turn) if open.supersede || run.life.main_has_ended() => {
                Ok(self.ended_with(&turn.id, ItemState::Interrupted))
            }
            Some(turn) => {
                Err(Code::AgentBusy
                    .error(format!("{name} has an open turn, {}; end it, or use another session", turn.id)))
            }
        }
    }
}

/// The state and the result of an item that is bound to the ended run `child`.
pub fn outcome_of(child: &Record) -> (ItemState, Option<Data>) {
    let run = child.brief_view();
    let result =
        serde_json::json!({"state": run.state, "cause": run.cause, "exit_code": run.exit_code, "signal": run.signal});
    (ItemState::mirroring(run.state), result.to_string().parse().ok())
}

pub fn closed_already(item: &Item) -> Error {
    Code::ItemClosed.error(format!("the {} {} is {} already", item.kind, item.id, item.state))
}

pub fn expired(item: &Item) -> Error {
    Code::ApprovalExpired
        .error(format!("the approval {} has expired: it timed out, or what asked it has ended", item.id))
}

pub fn is_answer(state: ItemState) -> bool {
    matches!(state, ItemState::Allowed | ItemState::Denied)
}

/// Says why `item` cannot be answered through vigil.
pub fn check_answerable(item: &Item) -> Result<()> {
    let Item { id, kind, .. } = item;
    if *kind != ItemKind::Approval {
        return Err(Code::Invalid.error(format!("the item {id} is a {kind}, and only an approval can be answered")));
    }
    if item.mirrored && item.state.is_open() {
        return Err(Code::Unsupported.error(format!(
            "the approval {id} is only mirrored, so the agent would never hear this; answer it in the agent"
        )));
    }
    Ok(())
}

/// The state in which a request to end `item` closes it. None means that it has that state already.
///
/// Repeating a request is harmless, except for an answer, of which exactly one may win. An answer to a run whose
/// main process is dead would reach nobody, so the approval expires instead.
pub fn end_state(item: &Item, asked: Option<ItemState>, run: &Record) -> Result<Option<ItemState>> {
    let usual = if item.kind == ItemKind::Approval { ItemState::Expired } else { ItemState::Completed };
    let state = asked.unwrap_or(usual);
    if !state.closes(item.kind) {
        return Err(Code::Invalid.error(format!("an item of the kind {} cannot end as {state}", item.kind)));
    }
    let unheard = run.life.main_has_ended() && run.life.state() == State::Stopping;
    match item.state {
        ItemState::Expired if is_answer(state) => Err(expired(item)),
        same if same == state && !is_answer(state) => Ok(None),
        other if !other.is_open() => Err(closed_already(item)),
        _ if unheard && is_answer(state) => Ok(Some(ItemState::Expired)),
        _ => Ok(Some(state)),
    }
}
