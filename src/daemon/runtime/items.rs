//! Opening, answering and closing items. Each is committed first, and only then changes the tree.

use super::Runtime;
use crate::api::limits::DEPTH;
use crate::api::{Code, Data, Item, ItemKind, ItemState, OpenItem, Result};
use crate::daemon::auth::Caller;
use crate::daemon::commit::Transaction;
use crate::lifecycle::{Activity, RunId};
use crate::linux::clock;
use crate::rules::items::{self, Closed, OpenItems};
use crate::rules::{Record, activity, validate};

/// An item's data is written to its row and to its event, first in the write-ahead log and then in the database.
const COPIES: u64 = 4;

impl Runtime {
    fn change_items(&mut self, run: RunId, change: impl FnOnce(&mut OpenItems)) {
        self.runs.tree.change_items(run, clock::now(), change);
        self.runs.tree.progress(run, clock::now());
        self.follow_steps();
    }

    /// Commits `write`, which closes `closing` and may bring an activity of its own, together with the run's new
    /// activity. Nothing else may be pending.
    pub(super) fn transact_items(
        &mut self,
        run: RunId,
        closing: &[Closed],
        brought: Option<Activity>,
        write: impl FnOnce(&mut Transaction<'_>) -> Result<()>,
    ) -> Result<()> {
        let change = self.runs.tree.node(run).filter(|node| node.record.can_act()).and_then(|node| {
            let open = activity::most_pressing([node.items.activity(closing), brought]);
            Some((node.record.reported, activity::change(node.record.reported, open, clock::wall())?))
        });
        let Some((before, after)) = change else {
            return self.transact(write);
        };
        // The items' own events show the run too, and it is to be as the transaction leaves it.
        self.runs.tree.edit(run, |record| record.reported = Some(after));
        let record = self.record(run)?.into_owned();
        let committed = self.transact(|transaction| {
            write(transaction)?;
            transaction.store.update_run(&record)?;
            transaction.event("run.activity".into(), Some(record.view()), None)
        });
        committed.inspect_err(|_| self.runs.tree.edit(run, |record| record.reported = before))
    }

    /// The item, and whether it is new.
    pub fn open_item(&mut self, run: RunId, open: OpenItem, caller: &Caller) -> Result<(Item, bool)> {
        validate::item(&open)?;
        self.commit()?;
        if let Some(first) =
            open.key.as_ref().map(|key| self.commits.store.item_with_key(run, key)).transpose()?.flatten()
        {
            return Ok((self.commits.current(first), false));
        }
        let (record, none) = (self.record(run)?, OpenItems::default());
        let superseded = self.runs.tree.node(run).map_or(&none, |node| &node.items).admit(&record, &open)?;
        if let Some(holder) = &open.parent {
            self.check_holder(
                run,
                holder,
                superseded.iter().find(|closed| closed.id == *holder).map(|closed| closed.state),
            )?;
        }
        let child = open.child.as_deref().map(|child| self.bound_run(run, child, caller)).transpose()?;
        self.check_disk(COPIES * items::data_bytes(open.data.as_ref()) as u64)?;
        let now = clock::now();
        let deadline = open.timeout.map(|timeout| now + timeout.0);
        let mut item = Item {
            id: format!("i_{:016x}", crate::random::bits()),
            run,
            parent: open.parent,
            key: open.key,
            session: open.session,
            kind: open.kind,
            title: open.title,
            state: if open.pending || open.kind == ItemKind::Approval {
                ItemState::Pending
            } else {
                ItemState::Running
            },
            background: open.background,
            child: child.as_ref().map(|child| child.id),
            mirrored: open.mirrored,
            data: open.data,
            result: None,
            started_at: now.wall,
            expires_at: deadline.map(|deadline| deadline.wall),
            ended_at: None,
        };
        if let Some(resources) = self.runs.resources_mut(run).filter(|_| item.kind == ItemKind::Turn) {
            resources.turn = Some((item.id.clone(), crate::daemon::turn::mark(std::time::Duration::ZERO)));
        }
        let expires = deadline.map(|deadline| deadline.mono);
        let stays_open = child.as_ref().is_none_or(Record::is_live);
        let brought = activity::of_item(item.kind).filter(|_| stays_open);
        self.transact_items(run, &superseded, brought, |transaction| {
            transaction.close(run, &superseded)?;
            transaction.store.insert_item(&item, expires)?;
            transaction.item_event(&item)?;
            let ended = child.filter(|child| !child.is_live());
            ended.map_or(Ok(()), |child| transaction.change_item(&mut item, items::outcome_of(&child)))
        })?;
        self.change_items(run, |items| {
            items.remove(&superseded);
            item.state.is_open().then(|| items.add(&item, expires));
        });
        Ok((item, true))
    }

    /// `closing_as` is set if the holder is about to close, with the turn that the new item supersedes.
    fn check_holder(&self, run: RunId, holder: &str, closing_as: Option<ItemState>) -> Result<()> {
        let mut item = self.commits.item(holder)?;
        item.state = closing_as.unwrap_or(item.state);
        if item.run != run {
            return Err(Code::Invalid.error(format!("the item {holder} belongs to another run, {}", item.run)));
        }
        if !item.state.is_open() {
            return Err(items::closed_already(&item));
        }
        let mut above = item.parent;
        for _ in 0..DEPTH {
            match above {
                Some(id) => above = self.commits.store.holder_of(&id)?,
                None => return Ok(()),
            }
        }
        Err(Code::TooLarge.error(format!("the item would be deeper than the limit of {DEPTH} levels")))
    }

    fn bound_run(&self, run: RunId, child: &str, caller: &Caller) -> Result<Record> {
        let child = self.record(self.resolve(child, caller)?)?;
        if child.parent != Some(run) {
            let why =
                format!("{} is not a subagent of run {run}, so no item of that run can be bound to it", child.name);
            return Err(Code::Invalid.error(why));
        }
        Ok(child.into_owned())
    }

    pub fn begin_item(&mut self, id: &str) -> Result<Item> {
        self.commit()?;
        let mut item = self.commits.item(id)?;
        match item.state {
            _ if item.kind == ItemKind::Approval => {
                return Err(Code::Invalid.error("an approval is never running; allow it or deny it"));
            }
            ItemState::Running => {}
            ItemState::Pending => {
                self.transact(|transaction| transaction.change_item(&mut item, (ItemState::Running, None)))?;
                self.change_items(item.run, |items| items.begin(id));
            }
            _ => return Err(items::closed_already(&item)),
        }
        Ok(item)
    }

    /// Closes an item, and first what is open in it.
    pub fn end_item(&mut self, id: &str, asked: Option<ItemState>, result: Option<Data>) -> Result<Item> {
        validate::data("the result", result.as_ref())?;
        self.commit()?;
        let mut item = self.commits.item(id)?;
        let Some(state) = items::end_state(&item, asked, &*self.record(item.run)?)? else {
            return Ok(item);
        };
        let unheard = asked.is_some_and(|asked| asked != state);
        let closed = self.runs.tree.node(item.run).map(|node| node.items.ended_with(id, state)).unwrap_or_default();
        self.transact_items(item.run, &closed, None, |transaction| {
            transaction.close(item.run, closed.split_last().map_or(&[], |(_, inside)| inside))?;
            transaction.change_item(&mut item, (state, result.filter(|_| !unheard)))
        })?;
        self.change_items(item.run, |items| items.remove(&closed));
        if unheard { Err(items::expired(&item)) } else { Ok(item) }
    }
}
