//! Requests about items and approvals.

use super::{Client, Request, Retry, item_path, run_path};
use crate::api::{Answer, Code, EndItem, Item, ItemFilter, ItemState, OpenItem, Page, Result};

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
        self.items_page(filter, &Page::default()).await
    }

    /// One page of those items.
    pub async fn items_page(&self, filter: &ItemFilter, page: &Page) -> Result<Vec<Item>> {
        self.call(Request::get("/v1/items").query(filter)?.query(page)?).await
    }

    /// Waits until an item is closed: for an approval, until it is answered or expires.
    pub async fn wait_item(&self, id: &str) -> Result<Item> {
        self.call(Request::get(item_path(id, "/wait")).retry(Retry::Wait)).await
    }

    /// Grants an approval.
    pub async fn allow(&self, id: &str, answer: &Answer) -> Result<Item> {
        self.answer(id, "/allow", ItemState::Allowed, answer).await
    }

    /// Refuses an approval.
    pub async fn deny(&self, id: &str, answer: &Answer) -> Result<Item> {
        self.answer(id, "/deny", ItemState::Denied, answer).await
    }

    /// Only the first answer is taken, so one that is sent again may be refused because of its own first try.
    async fn answer(&self, id: &str, route: &str, state: ItemState, answer: &Answer) -> Result<Item> {
        let request = || Request::post(item_path(id, route)).json(answer);
        match self.call(request()?).await {
            Err(error) if error.code == Code::DaemonUnreachable => {}
            first => return first,
        }
        match self.call(request()?.retry(Retry::Safe)).await {
            Err(refusal) if refusal.code == Code::ItemClosed => {
                let item = self.item(id).await?;
                if item.state == state && item.result == answer.result { Ok(item) } else { Err(refusal) }
            }
            second => second,
        }
    }
}
