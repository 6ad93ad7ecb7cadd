//! The table of items.

use rusqlite::{ToSql, params};

use super::{Store, json};
use crate::api::{Item, ItemFilter, Result};
use crate::lifecycle::{Mono, RunId};

impl Store {
    pub fn insert_item(&self, item: &Item, expires: Option<Mono>) -> Result<()> {
        let (kind, expires): (&str, _) = (item.kind.into(), expires.map(|expires| expires.0));
        self.execute(
            "INSERT INTO items (id, run, parent, key, session, kind, child, open, expires, item) VALUES (?, ?, ?, ?, ?, ?, ?, 1, ?, ?)",
            params![item.id, item.run, item.parent, item.key, item.session, kind, item.child, expires, json(item)?],
        )
        .map(drop)
    }

    pub fn update_item(&self, item: &Item) -> Result<()> {
        self.execute(
            "UPDATE items SET open = ?, item = ? WHERE id = ?",
            params![item.state.is_open(), json(item)?, item.id],
        )
        .map(drop)
    }

    pub fn item(&self, id: &str) -> Result<Option<Item>> {
        Ok(self.documents("SELECT item FROM items WHERE id = ?", [id])?.pop())
    }

    /// The items of `run`, or of all runs, that pass the rest of `filter`, oldest first.
    pub fn items(&self, run: Option<RunId>, filter: &ItemFilter) -> Result<Vec<Item>> {
        let kind = filter.kind.map(<&str>::from);
        let columns: [(&str, Option<&dyn ToSql>); 4] = [
            (" AND run = ?", run.as_ref().map(|run| run as _)),
            (" AND kind = ?", kind.as_ref().map(|kind| kind as _)),
            (" AND key = ?", filter.key.as_ref().map(|key| key as _)),
            (" AND session = ?", filter.session.as_ref().map(|session| session as _)),
        ];
        let (clauses, values): (String, Vec<_>) =
            columns.into_iter().filter_map(|(clause, value)| Some((clause, value?))).unzip();
        // `+n` keeps the planner from scanning the whole table to save a sort.
        let open = if filter.open { "open" } else { "1" };
        self.documents(&format!("SELECT item FROM items WHERE {open}{clauses} ORDER BY +n"), values.as_slice())
    }

    pub fn open_items(&self, run: RunId) -> Result<Vec<Item>> {
        self.items(Some(run), &ItemFilter { open: true, ..ItemFilter::default() })
    }

    pub fn open_items_in(&self, item: &str) -> Result<Vec<Item>> {
        self.documents("SELECT item FROM items WHERE open AND parent = ? ORDER BY n", [item])
    }

    pub fn open_items_bound_to(&self, child: RunId) -> Result<Vec<Item>> {
        self.documents("SELECT item FROM items WHERE open AND child = ? ORDER BY n", [child])
    }

    /// The open items that time out, and when.
    pub fn item_deadlines(&self) -> Result<Vec<(String, Mono)>> {
        self.all("SELECT id, expires FROM items INDEXED BY items_open WHERE open AND expires IS NOT NULL", [], |row| {
            Ok((row.get(0)?, Mono(row.get(1)?)))
        })
    }
}
