//! The route that turns a time into a place among the events.

use axum::Json;
use axum::extract::State;
use utoipa_axum::routes;

use super::extract::Query;
use super::{Routes, Shared};
use crate::api::{CursorAt, CursorQuery, Result, When};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(cursor))
}

/// Find the cursor of a time.
///
/// Follow events from it. Unlike the time itself, it means the same after a broken connection.
#[utoipa::path(get, path = "/v1/events/cursor", tag = "events", params(CursorQuery),
    responses((status = 200, description = "The cursor", body = CursorAt)))]
async fn cursor(State(daemon): Shared, Query(CursorQuery { since }): Query<CursorQuery>) -> Result<Json<CursorAt>> {
    let since = since.unwrap_or(When::NOW);
    let cursor = daemon.query(|runtime| runtime.commits.feed.cursor_at(&runtime.commits.store, since)).await?;
    Ok(Json(CursorAt { cursor }))
}
