//! The routes about the daemon itself.

use axum::Json;
use axum::extract::State;
use axum::response::IntoResponse;
use http::header::CONTENT_TYPE;
use utoipa_axum::routes;

use super::extract::Body;
use super::{Routes, Shared};
use crate::api::{Code, Result, Shutdown, Status, Upgrade};
use crate::daemon::shared::Daemon;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(status)).routes(routes!(shut_down)).routes(routes!(upgrade)).routes(routes!(metrics))
}

/// Read the daemon's status.
#[utoipa::path(get, path = "/v1/daemon", tag = "daemon", responses((status = 200, description = "Its status", body = Status)))]
async fn status(State(daemon): Shared) -> Result<Json<Status>> {
    daemon.query(|runtime| Ok(Json(runtime.status()))).await
}

async fn end_everything(daemon: &Daemon, host: bool) -> Result<()> {
    for id in daemon.command(|runtime| Ok(runtime.stop_all(host))).await? {
        daemon.until(id, |runtime| Ok(runtime.runs.tree.live(id).is_none().then_some(()))).await?;
    }
    daemon.change(|runtime| {
        // The zombies and the cgroups are the only record of these ends until they are committed.
        runtime.commit().map_err(|error| {
            runtime.closing = host;
            error.code.error(format!("every run has ended, but that is not recorded yet, so vigil stays: {error}"))
        })?;
        runtime.remove_agents_cgroup();
        Ok(())
    })
}

/// Stop the daemon, which exits after it has answered.
#[utoipa::path(post, path = "/v1/daemon/stop", tag = "daemon", request_body = Option<Shutdown>,
    responses((status = 200, description = "Its last status", body = Status)))]
async fn shut_down(State(daemon): Shared, Body(Shutdown { all, host }): Body<Shutdown>) -> Result<Json<Status>> {
    // It goes on without the caller, which may be in one of the runs that it ends.
    super::to_its_end(async move {
        if all {
            end_everything(&daemon, host).await?;
        }
        daemon.leave();
        Ok(Json(daemon.peek(|runtime| runtime.status())))
    })
    .await
}

/// Move the daemon and the keeper to another binary.
///
/// On success the connection closes with no answer, and the next `GET /v1/daemon` shows a new epoch.
#[utoipa::path(post, path = "/v1/daemon/upgrade", tag = "daemon", request_body = Upgrade,
    responses((status = 200, description = "Reserved for a version that can answer", body = Status)))]
async fn upgrade(State(daemon): Shared, Body(Upgrade { binary }): Body<Upgrade>) -> Result<Json<Status>> {
    match crate::daemon::upgrade::to(&daemon, binary.as_ref()).await? {}
}

/// Read the metrics, in Prometheus's text format.
#[utoipa::path(get, path = "/metrics", tag = "daemon", responses((status = 200, description = "The metrics", content_type = "text/plain", body = String)))]
async fn metrics(State(daemon): Shared) -> Result<impl IntoResponse> {
    let text = daemon
        .query(|runtime| {
            Ok(runtime.metrics.text(&runtime.runs.tree, &runtime.tasks.schedule, runtime.commits.error().is_some()))
        })
        .await?;
    let text = text.map_err(|error| Code::Internal.error(format!("cannot write the metrics: {error}")))?;
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}
