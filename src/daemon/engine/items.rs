//! Opening, answering and closing items.

use super::Engine;
use super::control::not_running;
use super::sensors::Timer;
use crate::api::limits::{DEPTH, OPEN_ITEMS};
use crate::api::{Code, Data, Error, Item, ItemFilter, ItemKind, ItemState, OpenItem, Result, Run};
use crate::daemon::caller::Caller;
use crate::daemon::validate;
use crate::lifecycle::{RunId, State};
use crate::linux::clock;

fn closed(item: &Item) -> Error {
    Code::ItemClosed.error(format!("the {} {} is {} already", item.kind, item.id, item.state))
}

fn expired(item: &Item) -> Error {
    Code::ApprovalExpired
        .error(format!("the approval {} has expired: it timed out, or what asked it has ended", item.id))
}

impl Engine {
    pub fn item(&self, id: &str) -> Result<Item> {
        self.store.item(id)?.ok_or_else(|| Code::NotFound.error(format!("there is no item {id:?}")))
    }

    /// The item, and whether it is new.
    pub fn open_item(&mut self, run: RunId, open: OpenItem, caller: Caller) -> Result<(Item, bool)> {
        validate::item(&open)?;
        self.check_main(run);
        self.settle()?;
        let with_key = ItemFilter { key: open.key.clone(), ..ItemFilter::default() };
        if let Some(first) = open
            .key
            .as_ref()
            .map(|_| self.store.items(Some(run), &with_key))
            .transpose()?
            .and_then(|mut found| found.pop())
        {
            return Ok((first, false));
        }
        self.check_room_for_item(run)?;
        open.parent.iter().try_for_each(|parent| self.check_holder(run, parent))?;
        let child = open.child.as_deref().map(|child| self.bound_run(run, child, caller)).transpose()?;
        let superseded = self.open_turn(run, &open)?;
        let (now, timeout) = (clock::now(), open.timeout);
        let deadline = timeout.map(|timeout| now + timeout.0);
        let pending = open.pending || open.kind == ItemKind::Approval;
        let item = Item {
            id: format!("i_{:016x}", crate::daemon::random()),
            run,
            parent: open.parent,
            key: open.key,
            session: open.session,
            kind: open.kind,
            title: open.title,
            state: if pending { ItemState::Pending } else { ItemState::Running },
            background: open.background,
            child: child.as_ref().map(|child| child.id),
            mirrored: open.mirrored,
            data: open.data,
            result: None,
            started_at: now.wall,
            expires_at: deadline.map(|deadline| deadline.wall),
            ended_at: None,
        };
        let item = self.transact(|ledger| {
            superseded.map(|turn| ledger.close_item(turn, ItemState::Interrupted)).transpose()?;
            // Closing the old turn may have closed what was to hold the new one.
            if let Some(holder) = item.parent.as_deref().map(|parent| ledger.store.item(parent)).transpose()?.flatten()
            {
                holder.state.is_open().then_some(()).ok_or_else(|| closed(&holder))?;
            }
            ledger.store.insert_item(&item, deadline.map(|deadline| deadline.mono))?;
            ledger.item_event(&item, 1)?;
            match child.filter(|child| !child.state.is_live()) {
                Some(ended) => ledger.close_with(item, &ended),
                None => Ok(item),
            }
        })?;
        let deadline = deadline.filter(|_| item.state.is_open());
        self.sensors.set(Timer::Item(item.id.clone()), deadline.map(|deadline| deadline.mono));
        let _ = self.settle();
        Ok((item, true))
    }

    fn check_room_for_item(&self, run: RunId) -> Result<()> {
        let record = self.record(run)?;
        let entry = self.entry(run).filter(|entry| entry.is_live() && record.life.state() != State::Stopping);
        if entry.ok_or_else(|| not_running(&record, "it takes no new item"))?.items.open as usize >= OPEN_ITEMS {
            return Err(Code::TooLarge
                .error(format!("{} has {OPEN_ITEMS} open items, which is the limit; end some", record.name)));
        }
        Ok(())
    }

    fn check_holder(&self, run: RunId, holder: &str) -> Result<()> {
        let mut item = self.item(holder)?;
        if item.run != run {
            return Err(Code::Invalid.error(format!("the item {holder} belongs to another run, {}", item.run)));
        }
        if !item.state.is_open() {
            return Err(closed(&item));
        }
        for _ in 0..DEPTH {
            match &item.parent {
                Some(parent) => item = self.item(parent)?,
                None => return Ok(()),
            }
        }
        Err(Code::TooLarge.error(format!("the item would be deeper than the limit of {DEPTH} levels")))
    }

    fn bound_run(&self, run: RunId, child: &str, caller: Caller) -> Result<Run> {
        let child = self.record(self.resolve(child, caller)?)?;
        if child.parent != Some(run) {
            return Err(Code::Invalid.error(format!(
                "{} is not a subagent of run {run}, so no item of that run can be bound to it",
                child.name
            )));
        }
        Ok(child.view())
    }

    /// The turn that a new one takes the place of. Without `supersede`, an open turn of a living process is in the way.
    fn open_turn(&self, run: RunId, open: &OpenItem) -> Result<Option<Item>> {
        if open.kind != ItemKind::Turn {
            return Ok(None);
        }
        let filter = ItemFilter { kind: Some(ItemKind::Turn), open: true, ..ItemFilter::default() };
        let record = self.record(run)?;
        match self.store.items(Some(run), &filter)?.into_iter().find(|turn| turn.session == open.session) {
            Some(turn) if !open.supersede && !record.life.main_has_ended() => Err(Code::AgentBusy
                .error(format!("{} has an open turn, {}; end it, or use another session", record.name, turn.id))),
            turn => Ok(turn),
        }
    }

    pub fn begin_item(&mut self, id: &str) -> Result<Item> {
        self.settle()?;
        let mut item = self.item(id)?;
        match item.state {
            _ if item.kind == ItemKind::Approval => {
                Err(Code::Invalid.error("an approval is never running; allow it or deny it"))
            }
            ItemState::Running => Ok(item),
            ItemState::Pending => {
                item.state = ItemState::Running;
                self.transact(|ledger| ledger.store.update_item(&item).and_then(|()| ledger.item_event(&item, 0)))?;
                Ok(item)
            }
            _ => Err(closed(&item)),
        }
    }

    /// Closes an item. Repeating that is harmless, except for an answer, of which exactly one may win.
    pub fn end_item(&mut self, id: &str, state: Option<ItemState>, result: Option<Data>) -> Result<Item> {
        validate::data("the result", result.as_ref())?;
        let run = self.item(id)?.run;
        self.check_main(run);
        self.settle()?;
        let item = self.item(id)?;
        let state =
            state.unwrap_or(if item.kind == ItemKind::Approval { ItemState::Expired } else { ItemState::Completed });
        if !state.closes(item.kind) {
            return Err(Code::Invalid.error(format!("an item of the kind {} cannot end as {state}", item.kind)));
        }
        let is_answer = matches!(state, ItemState::Allowed | ItemState::Denied);
        let unheard =
            is_answer && self.record(run)?.life.main_has_ended() && self.record(run)?.life.state() == State::Stopping;
        let ended = match item.state {
            ItemState::Expired if is_answer => return Err(expired(&item)),
            same if same == state && !is_answer => return Ok(item),
            other if !other.is_open() => return Err(closed(&item)),
            _ if unheard => self.transact(|ledger| ledger.abandon(item)).and_then(|item| Err(expired(&item))),
            _ => self.transact(|ledger| ledger.close_item(Item { result, ..item }, state)),
        };
        let _ = self.settle();
        ended
    }

    pub fn answer(&mut self, id: &str, state: ItemState, result: Option<Data>) -> Result<Item> {
        let item = self.item(id)?;
        if item.kind != ItemKind::Approval {
            return Err(
                Code::Invalid.error(format!("the item {id} is a {}, and only an approval can be answered", item.kind))
            );
        }
        if item.mirrored && item.state.is_open() {
            return Err(Code::Unsupported.error(format!(
                "the approval {id} is only mirrored, so the agent would never hear this; answer it in the agent"
            )));
        }
        self.end_item(id, Some(state), result)
    }
}
