//! The routes about the daemon itself.

use axum::Json;
use axum::extract::State;
use axum::response::IntoResponse;
use http::header::CONTENT_TYPE;
use utoipa_axum::routes;

use super::extract::Body;
use super::{Routes, Shared};
use crate::api::{Code, Result, Shutdown, Status, Upgrade};
use crate::daemon::caller::Caller;
use crate::daemon::metrics::Exposition;
use crate::daemon::shared::Daemon;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(status)).routes(routes!(shut_down)).routes(routes!(upgrade)).routes(routes!(metrics))
}

/// Read the daemon's status.
#[utoipa::path(get, path = "/v1/daemon", tag = "daemon", responses((status = 200, description = "Its status", body = Status)))]
async fn status(State(daemon): Shared) -> Result<Json<Status>> {
    daemon.with(|engine| Ok(Json(engine.status()))).await
}

async fn end_everything(daemon: &Daemon, host: bool) -> Result<()> {
    for id in daemon.now(|engine| engine.stop_all(host)) {
        daemon.until(id, |engine| Ok(engine.entry(id).is_none_or(|entry| !entry.is_live()).then_some(()))).await?;
    }
    daemon.now(|engine| engine.remove_agents_cgroup());
    Ok(())
}

/// Stop the daemon, which exits after it has answered.
#[utoipa::path(post, path = "/v1/daemon/stop", tag = "daemon", request_body = Option<Shutdown>,
    responses((status = 200, description = "Its last status", body = Status)))]
async fn shut_down(
    State(daemon): Shared,
    caller: Caller,
    Body(Shutdown { all, host }): Body<Shutdown>,
) -> Result<Json<Status>> {
    daemon.with(|engine| engine.authorize(caller, None)).await?;
    // It goes on without the caller, which may be in one of the runs that it ends.
    let stopping = tokio::spawn(async move {
        if all {
            end_everything(&daemon, host).await?;
        }
        daemon.leave();
        Ok(Json(daemon.now(|engine| engine.status())))
    });
    stopping.await.map_err(|error| Code::Internal.error(error.to_string()))?
}

/// Move the daemon and the keeper to another binary.
///
/// On success the connection closes with no answer, and the next `GET /v1/daemon` shows a new epoch.
#[utoipa::path(post, path = "/v1/daemon/upgrade", tag = "daemon", request_body = Upgrade,
    responses((status = 200, description = "Reserved for a version that can answer", body = Status)))]
async fn upgrade(
    State(daemon): Shared,
    caller: Caller,
    Body(Upgrade { binary }): Body<Upgrade>,
) -> Result<Json<Status>> {
    daemon.with(|engine| engine.authorize(caller, None)).await?;
    match crate::daemon::upgrade::to(&daemon, binary.as_ref()).await? {}
}

/// Read the metrics, in Prometheus's text format.
#[utoipa::path(get, path = "/metrics", tag = "daemon", responses((status = 200, description = "The metrics", content_type = "text/plain", body = String)))]
async fn metrics(State(daemon): Shared) -> Result<impl IntoResponse> {
    let text = daemon.with(|engine| Ok(Exposition(engine).to_string())).await?;
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}
