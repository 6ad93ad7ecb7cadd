//! Requests about items and approvals.

use super::{Client, Request, Retry, item_path, run_path};
use crate::api::{Answer, EndItem, Item, ItemFilter, OpenItem, Result};

impl Client {
    /// Opens an item in a run. Only one that has a `key` is sent again when the connection breaks.
    pub async fn open_item(&self, reference: &str, item: &OpenItem) -> Result<Item> {
        let retry = if item.key.is_some() { Retry::Safe } else { Retry::Never };
        self.call(Request::post(run_path(reference, "/items")).json(item)?.retry(retry)).await
    }

    /// Moves a `pending` item to `running`.
    pub async fn begin_item(&self, id: &str) -> Result<Item> {
        self.call(Request::post(item_path(id, "/begin")).retry(Retry::Safe)).await
    }

    /// Closes an item, and what is open inside it.
    pub async fn end_item(&self, id: &str, end: &EndItem) -> Result<Item> {
        self.call(Request::post(item_path(id, "/end")).json(end)?.retry(Retry::Safe)).await
    }

    /// One item.
    pub async fn item(&self, id: &str) -> Result<Item> {
        self.call(Request::get(item_path(id, ""))).await
    }

    /// The items that `filter` selects.
    pub async fn items(&self, filter: &ItemFilter) -> Result<Vec<Item>> {
        self.call(Request::get("/v1/items").query(filter)?).await
    }

    /// Waits until an item is closed: for an approval, until it is answered or expires.
    pub async fn wait_item(&self, id: &str) -> Result<Item> {
        self.call(Request::get(item_path(id, "/wait")).retry(Retry::Wait)).await
    }

    /// Grants an approval.
    pub async fn allow(&self, id: &str, answer: &Answer) -> Result<Item> {
        self.call(Request::post(item_path(id, "/allow")).json(answer)?.retry(Retry::Safe)).await
    }

    /// Refuses an approval.
    pub async fn deny(&self, id: &str, answer: &Answer) -> Result<Item> {
        self.call(Request::post(item_path(id, "/deny")).json(answer)?.retry(Retry::Safe)).await
    }
}
