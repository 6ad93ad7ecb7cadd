//! Requests that choose among runs, items and events by state, agent or time.

use super::{Client, Request};
use crate::api::{
    Cursor, CursorAt, CursorQuery, HistoryFilter, Item, ItemFilter, OfAgent, Page, Result, Run, RunFilter, StateFilter,
    When,
};

fn labels(wanted: &[String]) -> Vec<(&str, &str)> {
    wanted.iter().map(|label| ("label", label.as_str())).collect()
}

impl Request<'_> {
    /// `GET /v1/runs`.
    pub(super) fn runs(filter: &RunFilter) -> Result<Self> {
        let flags: Vec<_> = [("live", filter.live), ("all", filter.all)].into_iter().filter(|(_, set)| *set).collect();
        Self::get("/v1/runs").query(&flags)?.query(&labels(&filter.label))
    }
}

impl Client {
    /// As [`Self::runs`], only those with one of some states or activities.
    pub async fn runs_in(&self, filter: &RunFilter, states: &StateFilter) -> Result<Vec<Run>> {
        self.call(Request::runs(filter)?.query(states)?).await
    }

    /// The runs of every agent, oldest first. The default `page` is all of them.
    pub async fn all_history(&self, filter: &HistoryFilter, page: &Page) -> Result<Vec<Run>> {
        let plain = HistoryFilter { label: Vec::new(), ..filter.clone() };
        self.call(Request::get("/v1/history").query(&plain)?.query(&labels(&filter.label))?.query(page)?).await
    }

    /// The items of all of an agent's runs, oldest first. `filter` names no run.
    pub async fn items_of_agent(&self, reference: &str, filter: &ItemFilter) -> Result<Vec<Item>> {
        self.call(Request::get("/v1/items").query(filter)?.query(&OfAgent { agent: Some(reference.to_owned()) })?).await
    }

    /// The cursor from which [`Self::events`] and [`Self::follow`] give what was recorded after `since`.
    pub async fn cursor_at(&self, since: When) -> Result<Cursor> {
        let request = Request::get("/v1/events/cursor").query(&CursorQuery { since: Some(since) })?;
        self.call::<CursorAt>(request).await.map(|found| found.cursor)
    }
}
