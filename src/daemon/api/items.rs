//! The routes of items and approvals.

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use utoipa_axum::routes;

use super::extract::{Body, ItemId, Query, Ref};
use super::{Routes, Shared};
use crate::api::{Answer, EndItem, Item, ItemFilter, ItemState, OpenItem, Result};
use crate::daemon::caller::Caller;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(open_item))
        .routes(routes!(list_items))
        .routes(routes!(read_item))
        .routes(routes!(wait_item))
        .routes(routes!(begin_item))
        .routes(routes!(end_item))
        .routes(routes!(allow))
        .routes(routes!(deny))
}

/// Open a turn, command, tool call, subagent or approval in a run.
#[utoipa::path(post, path = "/v1/runs/{ref}/items", tag = "items", params(Ref), request_body = OpenItem,
    responses((status = 201, description = "The new item", body = Item), (status = 200, description = "The item that has this key already", body = Item)))]
async fn open_item(State(daemon): Shared, target: Ref, Body(open): Body<OpenItem>) -> Result<(StatusCode, Json<Item>)> {
    let (item, new) = daemon.with(|engine| engine.open_item(target.find(engine)?, open, target.caller)).await?;
    Ok((if new { StatusCode::CREATED } else { StatusCode::OK }, Json(item)))
}

/// List items, oldest first.
#[utoipa::path(get, path = "/v1/items", tag = "items", params(ItemFilter), responses((status = 200, description = "The items", body = Vec<Item>)))]
async fn list_items(
    State(daemon): Shared,
    caller: Caller,
    Query(filter): Query<ItemFilter>,
) -> Result<Json<Vec<Item>>> {
    let items = daemon.with(|engine| {
        let run = filter.run.as_deref().map(|run| engine.resolve(run, caller)).transpose()?;
        engine.store.items(run, &filter)
    });
    items.await.map(Json)
}

/// Read one item.
#[utoipa::path(get, path = "/v1/items/{id}", tag = "items", params(ItemId), responses((status = 200, description = "The item", body = Item)))]
async fn read_item(State(daemon): Shared, ItemId { id }: ItemId) -> Result<Json<Item>> {
    daemon.with(|engine| engine.item(&id)).await.map(Json)
}

/// Wait for an item to close, as an approval does when it is answered.
#[utoipa::path(get, path = "/v1/items/{id}/wait", tag = "items", params(ItemId), responses((status = 200, description = "The closed item", body = Item)))]
async fn wait_item(State(daemon): Shared, ItemId { id }: ItemId) -> Result<Json<Item>> {
    let run = daemon.with(|engine| engine.item(&id)).await?.run;
    daemon.until(run, |engine| Ok(Some(engine.item(&id)?).filter(|item| !item.state.is_open()))).await.map(Json)
}

/// Move a pending item to running.
#[utoipa::path(post, path = "/v1/items/{id}/begin", tag = "items", params(ItemId), responses((status = 200, description = "The item", body = Item)))]
async fn begin_item(State(daemon): Shared, ItemId { id }: ItemId) -> Result<Json<Item>> {
    daemon.with(|engine| engine.begin_item(&id)).await.map(Json)
}

/// Close an item, and what is open in it.
#[utoipa::path(post, path = "/v1/items/{id}/end", tag = "items", params(ItemId), request_body = Option<EndItem>,
    responses((status = 200, description = "The closed item", body = Item)))]
async fn end_item(State(daemon): Shared, ItemId { id }: ItemId, Body(end): Body<EndItem>) -> Result<Json<Item>> {
    daemon.with(|engine| engine.end_item(&id, end.state, end.result)).await.map(Json)
}

/// Grant an approval. Only the first answer succeeds.
#[utoipa::path(post, path = "/v1/items/{id}/allow", tag = "items", params(ItemId), request_body = Option<Answer>,
    responses((status = 200, description = "The approval", body = Item)))]
async fn allow(State(daemon): Shared, ItemId { id }: ItemId, Body(answer): Body<Answer>) -> Result<Json<Item>> {
    daemon.with(|engine| engine.answer(&id, ItemState::Allowed, answer.result)).await.map(Json)
}

/// Refuse an approval. Only the first answer succeeds.
#[utoipa::path(post, path = "/v1/items/{id}/deny", tag = "items", params(ItemId), request_body = Option<Answer>,
    responses((status = 200, description = "The approval", body = Item)))]
async fn deny(State(daemon): Shared, ItemId { id }: ItemId, Body(answer): Body<Answer>) -> Result<Json<Item>> {
    daemon.with(|engine| engine.answer(&id, ItemState::Denied, answer.result)).await.map(Json)
}
