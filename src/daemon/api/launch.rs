//! The routes that make a run.

use std::time::Duration;

use axum::extract::State;
use axum::{Extension, Json};
use http::StatusCode;
use utoipa_axum::routes;

use super::extract::{Body, Idempotency, Ref};
use super::{Routes, Shared};
use crate::api::{Code, Descriptor, Error, Launch, ProcessReport, Result, Run, Stop, Track};
use crate::daemon::caller::Caller;
use crate::daemon::connection::Parcel;
use crate::daemon::engine::{Admission, Application};
use crate::daemon::shared::Daemon;
use crate::lifecycle::{RunId, Then};
use crate::linux::clock;
use crate::protocol::keeper::Descriptors;
use crate::store::{Declared, Origin};

/// How long after their KILL the leftovers of a dead run may hold its name.
const UNKILLABLE: Duration = Duration::from_secs(10);

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(launch))
        .routes(routes!(start))
        .routes(routes!(restart))
        .routes(routes!(report_process))
        .routes(routes!(track))
}

/// Records a run, once what is left of a dead one with its name has been ended.
pub async fn admit(daemon: &Daemon, mut application: Application) -> Result<RunId> {
    loop {
        let holder = match daemon.with(|engine| engine.launch(&mut application)).await? {
            Admission::Recorded(id) => return Ok(id),
            Admission::After(holder) => holder,
        };
        let kill_at = daemon.now(|engine| engine.entry(holder)?.record.life.kill_at());
        let patience = kill_at.unwrap_or_default().since(clock::mono()) + UNKILLABLE;
        let decided = daemon.until_run(holder, |record| {
            !record.life.state().is_live() || record.life.kill_at() != kill_at || kill_at.is_none()
        });
        let stuck = |_| {
            Code::AgentBusy.error(format!("run {holder} has the name, and processes of it have outlived their KILL"))
        };
        tokio::time::timeout(patience, decided).await.map_err(stuck)??;
    }
}

/// Waits for the run's `exec`.
pub async fn launched(daemon: &Daemon, id: RunId) -> Result<Run> {
    let run = daemon.until(id, |engine| {
        let record = engine.record(id)?;
        (!record.life.is_unborn() || record.origin == Origin::InPlace).then(|| engine.view(id)).transpose()
    });
    match run.await? {
        Run { error: Some(why), name, .. } => {
            Err(Error { run: Some(id), ..Code::LaunchFailed.error(format!("cannot launch {name}: {why}")) })
        }
        run => Ok(run),
    }
}

async fn created(daemon: &Daemon, application: Application) -> Result<(StatusCode, Json<Run>)> {
    let id = admit(daemon, application).await?;
    Ok((StatusCode::CREATED, Json(launched(daemon, id).await?)))
}

fn unpack(launch: &Launch, parcel: &Parcel) -> Result<Descriptors> {
    let (roles, fds) = (launch.foreground.as_deref().unwrap_or_default(), parcel.take());
    let sent = fds.len();
    let descriptors: Descriptors = roles.iter().copied().zip(fds).collect();
    if [sent, descriptors.len()] != [roles.len(); 2] || descriptors.contains_key(&Descriptor::Pidfd) {
        return Err(Code::Invalid.error(format!(
            "foreground must name each of the {sent} descriptors that came with the request once, and no pidfd"
        )));
    }
    Ok(descriptors)
}

/// Launch a run.
///
/// The answer comes once the command's `exec` has succeeded. A launch that fails is recorded as `error`.
#[utoipa::path(post, path = "/v1/runs", tag = "runs", params(Idempotency), request_body = Launch,
    responses((status = 201, description = "The run", body = Run)))]
async fn launch(
    State(daemon): Shared,
    caller: Caller,
    Idempotency { key }: Idempotency,
    Extension(parcel): Extension<Parcel>,
    Body(launch): Body<Launch>,
) -> Result<(StatusCode, Json<Run>)> {
    let descriptors = unpack(&launch, &parcel)?;
    created(&daemon, Application { declared: Declared { launch, source: None }, caller, key, descriptors }).await
}

async fn start_again(
    daemon: &Daemon,
    id: RunId,
    caller: Caller,
    key: Option<String>,
) -> Result<(StatusCode, Json<Run>)> {
    let declared = daemon.now(|engine| engine.relaunch_of(id))?;
    created(daemon, Application { declared, caller, key, descriptors: Descriptors::new() }).await
}

/// Launch a new, detached run of an agent that has ended.
#[utoipa::path(post, path = "/v1/runs/{ref}/start", tag = "runs", params(Ref, Idempotency),
    responses((status = 201, description = "The new run", body = Run)))]
async fn start(
    State(daemon): Shared,
    target: Ref,
    Idempotency { key }: Idempotency,
) -> Result<(StatusCode, Json<Run>)> {
    let id = daemon.with(|engine| target.target(engine)).await?;
    start_again(&daemon, id, target.caller, key).await
}

/// Stop an agent's run and launch its next, as one intent that outlives the request.
#[utoipa::path(post, path = "/v1/runs/{ref}/restart", tag = "runs", params(Ref), request_body = Option<Stop>,
    responses((status = 200, description = "The new run", body = Run)))]
async fn restart(State(daemon): Shared, target: Ref, Body(stop): Body<Stop>) -> Result<Json<Run>> {
    let (id, name, was_live) = daemon
        .with(|engine| {
            let name = engine.record(target.target(engine)?)?.name.clone();
            let id = engine.resolve(&name, target.caller)?;
            engine.check_launch(&engine.relaunch_of(id)?.launch)?;
            let was_live = engine.record(id)?.life.state().is_live();
            was_live.then(|| engine.stop(id, &stop, Then::Again)).transpose()?;
            Ok((id, name, was_live))
        })
        .await?;
    if !was_live {
        return Ok(start_again(&daemon, id, target.caller, None).await?.1);
    }
    super::control::stopped(&daemon, id, &stop).await?;
    daemon.until_run(id, |record| !record.is_open()).await?;
    match daemon.now(|engine| engine.resolve(&name, target.caller))? {
        same if same == id => {
            Err(Code::NotRunning.error(format!("{name} was stopped, and its restart was then cancelled")))
        }
        new => Ok(Json(launched(&daemon, new).await?)),
    }
}

/// Report on the process of an `in_place` run.
///
/// Only the process that launched the run may. A pidfd is sent as `SCM_RIGHTS` with the request.
#[utoipa::path(post, path = "/v1/runs/{ref}/process", tag = "runs", params(Ref), request_body = ProcessReport,
    responses((status = 200, description = "The run", body = Run)))]
async fn report_process(
    State(daemon): Shared,
    target: Ref,
    Extension(parcel): Extension<Parcel>,
    Body(report): Body<ProcessReport>,
) -> Result<Json<Run>> {
    let pidfd = parcel.take().pop();
    let reported = daemon.with(|engine| {
        let id = target.find(engine)?;
        engine.report_process(id, target.caller, report, pidfd)?;
        engine.view(id)
    });
    reported.await.map(Json)
}

/// Record a process that vigil did not launch as a run.
#[utoipa::path(post, path = "/v1/tracked", tag = "runs", request_body = Track,
    responses((status = 201, description = "The new run", body = Run), (status = 200, description = "The run that tracks it already", body = Run)))]
async fn track(State(daemon): Shared, caller: Caller, Body(track): Body<Track>) -> Result<(StatusCode, Json<Run>)> {
    daemon
        .with(|engine| {
            let (id, new) = engine.track(&track, caller)?;
            Ok((if new { StatusCode::CREATED } else { StatusCode::OK }, Json(engine.view(id)?)))
        })
        .await
}
