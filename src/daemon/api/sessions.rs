//! The routes about an agent's conversation.

use axum::Json;
use axum::extract::State;
use utoipa_axum::routes;

use super::extract::{Body, Ref};
use super::{Routes, Shared};
use crate::api::{Code, Hibernate, Result, Run, Session, Stop};
use crate::daemon::follow;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(report_session)).routes(routes!(hibernate))
}

/// Say which conversation a run's agent is in.
///
/// A run that has reported nothing before becomes idle. The answer reflects all that the transcript holds so far.
#[utoipa::path(post, path = "/v1/runs/{ref}/session", tag = "runs", params(Ref), request_body = Session,
    responses((status = 200, description = "The run", body = Run)))]
async fn report_session(State(daemon): Shared, target: Ref, Body(session): Body<Session>) -> Result<Json<Run>> {
    let report = daemon.command(|runtime| {
        let id = target.find(runtime)?;
        runtime.report_session(id, session).map(|()| id)
    });
    let id = report.await?;
    follow::begin(&daemon, id);
    follow::catch_up(&daemon, id).await;
    daemon.peek(|runtime| runtime.view(id)).map(Json)
}

/// End an idle agent's processes, and keep its conversation for a `start` with `resume`.
///
/// The answer comes when its cgroup is empty. An agent with work open is refused as `agent_busy`.
#[utoipa::path(post, path = "/v1/runs/{ref}/hibernate", tag = "runs", params(Ref), request_body = Option<Hibernate>,
    responses((status = 200, description = "The ended run", body = Run)))]
async fn hibernate(State(daemon): Shared, target: Ref, Body(hibernate): Body<Hibernate>) -> Result<Json<Run>> {
    let begun = daemon.command(|runtime| {
        let id = target.find(runtime)?;
        runtime.hibernate(id, hibernate).map(|()| id)
    });
    match super::control::stopped(&daemon, begun.await?, &Stop::default()).await? {
        run if run.hibernated => Ok(Json(run)),
        Run { name, state, .. } => Err(Code::NotRunning.error(format!("{name} ended by itself first, as {state}"))),
    }
}
