//! The routes of items and approvals.

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use utoipa_axum::routes;

use super::extract::{Body, ItemId, Query, Ref};
use super::{Routes, Shared};
use crate::api::{Answer, EndItem, Item, ItemState, OpenItem, Result, WaitLimit};
use crate::daemon::auth::Caller;
use crate::daemon::shared::Daemon;
use crate::rules::access::Request;
use crate::rules::items;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(open_item))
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
    let (item, new) = daemon.command(|runtime| runtime.open_item(target.find(runtime)?, open, &target.caller)).await?;
    Ok((if new { StatusCode::CREATED } else { StatusCode::OK }, Json(item)))
}

/// Read one item.
#[utoipa::path(get, path = "/v1/items/{id}", tag = "items", params(ItemId), responses((status = 200, description = "The item", body = Item)))]
async fn read_item(State(daemon): Shared, ItemId { id }: ItemId) -> Result<Json<Item>> {
    daemon.query(|runtime| runtime.commits.item(&id)).await.map(Json)
}

/// Wait for an item to close, as an approval does when it is answered.
#[utoipa::path(get, path = "/v1/items/{id}/wait", tag = "items", params(ItemId, WaitLimit), responses((status = 200, description = "The closed item", body = Item)))]
async fn wait_item(
    State(daemon): Shared,
    caller: Caller,
    ItemId { id }: ItemId,
    Query(limit): Query<WaitLimit>,
) -> Result<Json<Item>> {
    caller.check_may_wait()?;
    let run = daemon.query(|runtime| runtime.commits.run_of_item(&id)).await?;
    let closed = daemon.until(run, |runtime| Ok(Some(runtime.commits.item(&id)?).filter(|item| !item.state.is_open())));
    super::within(limit, &id, closed).await.map(Json)
}

/// Move a pending item to running.
#[utoipa::path(post, path = "/v1/items/{id}/begin", tag = "items", params(ItemId), responses((status = 200, description = "The item", body = Item)))]
async fn begin_item(State(daemon): Shared, ItemId { id }: ItemId) -> Result<Json<Item>> {
    daemon.command(|runtime| runtime.begin_item(&id)).await.map(Json)
}

/// Close an item, and what is open in it.
#[utoipa::path(post, path = "/v1/items/{id}/end", tag = "items", params(ItemId), request_body = Option<EndItem>,
    responses((status = 200, description = "The closed item", body = Item)))]
async fn end_item(
    State(daemon): Shared,
    caller: Caller,
    ItemId { id }: ItemId,
    Body(end): Body<EndItem>,
) -> Result<Json<Item>> {
    let ended = daemon.command(|runtime| {
        // For a mirrored approval this only reports the answer that the agent was given elsewhere.
        if end.state.is_some_and(items::is_answer) && !runtime.commits.item(&id)?.mirrored {
            caller.scope(runtime)?.allow(Request::Answer)?;
        }
        runtime.end_item(&id, end.state, end.result)
    });
    ended.await.map(Json)
}

async fn answer(daemon: &Daemon, id: &str, state: ItemState, Answer { result }: Answer) -> Result<Json<Item>> {
    let answered = daemon.command(|runtime| {
        items::check_answerable(&runtime.commits.item(id)?)?;
        runtime.end_item(id, Some(state), result)
    });
    answered.await.map(Json)
}

/// Grant an approval. Only the first answer succeeds.
#[utoipa::path(post, path = "/v1/items/{id}/allow", tag = "items", params(ItemId), request_body = Option<Answer>,
    responses((status = 200, description = "The approval", body = Item)))]
async fn allow(State(daemon): Shared, ItemId { id }: ItemId, Body(body): Body<Answer>) -> Result<Json<Item>> {
    answer(&daemon, &id, ItemState::Allowed, body).await
}

/// Refuse an approval. Only the first answer succeeds.
#[utoipa::path(post, path = "/v1/items/{id}/deny", tag = "items", params(ItemId), request_body = Option<Answer>,
    responses((status = 200, description = "The approval", body = Item)))]
async fn deny(State(daemon): Shared, ItemId { id }: ItemId, Body(body): Body<Answer>) -> Result<Json<Item>> {
    answer(&daemon, &id, ItemState::Denied, body).await
}
