//! The table of items.

use rusqlite::params;

use super::{Store, json};
use crate::api::{Item, ItemFilter, Result};
use crate::lifecycle::{Mono, RunId};

impl Store {
    pub const ITEM_PAGE: usize = 4096;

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

    /// The number of the item `id`, and its run. Unlike [`Self::item`], this does not read its data.
    pub fn locate_item(&self, id: &str) -> Result<Option<(u64, RunId)>> {
        self.one("SELECT n, run FROM items WHERE id = ?", [id], |row| Ok((row.get(0)?, row.get(1)?)))
    }

    /// Two of the ids from `first` to `last`, or fewer if there are no more.
    pub fn item_ids_within(&self, first: &str, last: &str) -> Result<Vec<String>> {
        self.all("SELECT id FROM items WHERE id BETWEEN ? AND ? LIMIT 2", [first, last], |row| row.get(0))
    }

    /// The item that holds the item `id`.
    pub fn holder_of(&self, id: &str) -> Result<Option<String>> {
        Ok(self.one("SELECT parent FROM items WHERE id = ?", [id], |row| row.get(0))?.flatten())
    }

    pub fn item_with_key(&self, run: RunId, key: &str) -> Result<Option<Item>> {
        Ok(self.documents("SELECT item FROM items WHERE run = ? AND key = ?", params![run, key])?.pop())
    }

    pub fn last_turn(&self, run: RunId) -> Result<Option<Item>> {
        let newest = "SELECT max(n) FROM items INDEXED BY items_by_key WHERE run = ? AND kind = 'turn'";
        Ok(self.documents(&format!("SELECT item FROM items WHERE n = ({newest})"), [run])?.pop())
    }

    /// The numbers of the next [`Self::ITEM_PAGE`] items after `after` that may pass `filter`, oldest first.
    /// Only an index is read, so [`Self::item_passing`] has the last word.
    pub fn item_numbers(&self, run: Option<RunId>, filter: &ItemFilter, after: u64) -> Result<Vec<u64>> {
        let rows = match (run, &filter.key, filter.open) {
            (Some(_), Some(_), _) => "INDEXED BY items_by_key WHERE run = ?1 AND key = ?2",
            (Some(_), None, true) => "INDEXED BY items_open WHERE open AND run = ?1",
            (Some(_), None, false) => "INDEXED BY items_by_key WHERE run = ?1",
            (None, _, true) => "INDEXED BY items_open WHERE open",
            (None, _, false) => "WHERE true",
        };
        let sql = format!("SELECT n FROM items {rows} AND n > ?3 ORDER BY n LIMIT ?4");
        self.all(&sql, params![run, filter.key, after, Self::ITEM_PAGE], |row| row.get(0))
    }

    pub fn item_passing(&self, number: u64, filter: &ItemFilter) -> Result<Option<Item>> {
        let sql = "SELECT item FROM items WHERE n = ?1
                   AND (?2 IS NULL OR kind = ?2) AND (?3 IS NULL OR key = ?3) AND (?4 IS NULL OR session = ?4)";
        Ok(self.documents(sql, params![number, filter.kind.map(<&str>::from), filter.key, filter.session])?.pop())
    }

    /// The number of every open item, oldest first, and when it times out.
    pub fn open_items(&self) -> Result<Vec<(u64, Option<Mono>)>> {
        let sql = "SELECT n, expires FROM items INDEXED BY items_open WHERE open ORDER BY n";
        self.all(sql, [], |row| Ok((row.get(0)?, row.get::<_, Option<u64>>(1)?.map(Mono))))
    }

    /// Deletes one of a run's items, and says whether there was one.
    pub fn delete_an_item(&self, run: RunId) -> Result<bool> {
        Ok(self.execute("DELETE FROM items WHERE n = (SELECT n FROM items WHERE run = ? LIMIT 1)", [run])? > 0)
    }
}
