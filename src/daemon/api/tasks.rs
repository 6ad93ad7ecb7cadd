//! The routes about tasks.

use std::collections::VecDeque;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use utoipa_axum::routes;

use super::extract::{Body, Idempotency, Limited, Paged, Ref, TaskRef};
use super::inheritance::WouldRenew;
use super::launch::replay_header;
use super::lists::{Array, Next, start_of};
use super::{Routes, Shared};
use crate::api::{Affected, Cancel, Code, Launch, Page, Result, Task, TaskFilter, TaskState, TaskWait, WaitLimit};
use crate::daemon::auth::Caller;
use crate::daemon::queues;
use crate::daemon::runtime::Runtime;
use crate::daemon::shared::Daemon;
use crate::rules::access::Request;
use crate::rules::inheritance::{Examined, open_files};
use crate::rules::replay::{self, Replay};
use crate::rules::tasks::{Standing, TaskRecord};
use crate::rules::{Declared, validate};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(add_task, list_tasks))
        .routes(routes!(inspect_task))
        .routes(routes!(wait_for_task))
        .routes(routes!(cancel_task))
        .routes(routes!(retry_task))
}

/// The task as it is now, or as it last was if it has been forgotten.
fn view(runtime: &Runtime, task: TaskRecord) -> Result<Task> {
    Ok(runtime.view_task(&runtime.commits.store.task(task.id)?.unwrap_or(task)))
}

pub async fn add(
    daemon: &Daemon,
    caller: &Caller,
    key: Option<String>,
    would_renew: WouldRenew,
    launch: Launch,
    status: StatusCode,
) -> Result<Response> {
    // Its run is a top-level one, and so outside any isolated tree.
    daemon.peek(|runtime| caller.scope(runtime))?.allow(Request::LaunchBelow(&[]))?;
    let Examined { attributes, sandbox } = would_renew.examine(daemon, caller).await?;
    let launch = Launch { open_files: launch.open_files.or(open_files(&attributes)), ..launch };
    let declared = Declared { launch, source: None, attributes };
    let added = daemon.command(|runtime| {
        match key.as_deref().map(|key| runtime.commits.store.task_with_key(key)).transpose()?.flatten() {
            Some(first) if first.digest == Some(replay::digest(&declared.launch)) => Ok((first, Some(Replay::Same))),
            Some(first) => Ok((first, Some(Replay::Different))),
            None => Ok((runtime.add_task(&declared, Some(caller), &sandbox, key.as_deref())?, None)),
        }
    });
    let added = added.await;
    if added.is_err() {
        daemon.until_no_doubt().await?;
    }
    let (task, replay) = added?;
    let mut task = daemon.peek(|runtime| view(runtime, task))?;
    if replay == Some(Replay::Different) {
        let why = "Nothing was added: this is the task of an earlier, different request with the same Idempotency-Key.";
        task.warnings.push(why.into());
    }
    Ok((status, replay_header(replay), Json(task)).into_response())
}

/// Add a task: a launch that waits for a slot of its queue, for the agents in `after`, and for room.
#[utoipa::path(post, path = "/v1/tasks", tag = "queues", params(Idempotency), request_body = Launch,
    responses((status = 201, description = "The task, which may have started already", body = Task)))]
async fn add_task(
    State(daemon): Shared,
    caller: Caller,
    Idempotency { key }: Idempotency,
    would_renew: WouldRenew,
    Body(launch): Body<Launch>,
) -> Result<Response> {
    add(&daemon, &caller, key, would_renew, launch, StatusCode::CREATED).await
}

/// List tasks in the order of their arrival.
#[utoipa::path(get, path = "/v1/tasks", tag = "queues", params(TaskFilter, Page), responses((status = 200, description = "The tasks", body = Vec<Task>)))]
async fn list_tasks(State(daemon): Shared, Paged(filter, page): Paged<TaskFilter>) -> Result<Response> {
    let start = |runtime: &Runtime| start_of(&page, |id| Ok(runtime.find_task(id)?.map(|task| task.number)));
    let (mut after, mut numbers) = (daemon.query(start).await?, VecDeque::new());
    let only_queued = filter.state == Some(TaskState::Queued);
    let next = move |runtime: &Runtime| {
        let store = &runtime.commits.store;
        if numbers.is_empty() {
            numbers = store.task_numbers(filter.queue.as_deref(), only_queued, after)?.into();
        }
        let Some(number) = numbers.pop_front() else {
            return Ok(Next::End);
        };
        after = number;
        if only_queued && !runtime.tasks.schedule.is_queued(number) {
            return Ok(Next::Nothing);
        }
        let task = store.task_numbered(number)?.filter(|task| task.passes(&filter));
        Ok(task.map_or(Next::Nothing, |task| Next::Entry(runtime.view_task(&task))))
    };
    Array::new(&page, next).answer(daemon, b"[".into())
}

/// Read one task.
#[utoipa::path(get, path = "/v1/tasks/{ref}", tag = "queues", params(TaskRef), responses((status = 200, description = "The task", body = Task)))]
async fn inspect_task(State(daemon): Shared, TaskRef { reference }: TaskRef) -> Result<Json<Task>> {
    daemon.query(|runtime| Ok(Json(runtime.view_task(&runtime.task(&reference)?)))).await
}

async fn until_left_queue(daemon: &Daemon, task: &TaskRecord) -> Result<()> {
    daemon.until_event(|runtime| Ok((!runtime.tasks.schedule.is_queued(task.number)).then_some(()))).await
}

/// If `target` is a queued task, waits until it has started or is cancelled.
pub async fn until_started(daemon: &Daemon, target: &Ref) -> Result<()> {
    while let Some(task) = daemon.peek(|runtime| runtime.find_task(target.text()))?
        && task.standing == Standing::Queued
    {
        target.caller.check_may_wait()?;
        until_left_queue(daemon, &task).await?;
    }
    Ok(())
}

/// Wait until a task has its result or is cancelled.
#[utoipa::path(get, path = "/v1/tasks/{ref}/wait", tag = "queues", params(TaskRef, TaskWait, WaitLimit), responses((status = 200, description = "The task", body = Task)))]
async fn wait_for_task(
    State(daemon): Shared,
    caller: Caller,
    TaskRef { reference }: TaskRef,
    Limited(TaskWait { started }, limit): Limited<TaskWait>,
) -> Result<Json<Task>> {
    let has_come = |task: &TaskRecord| task.is_finished() || started && task.standing != Standing::Queued;
    let task = daemon.query(|runtime| runtime.task(&reference)).await?;
    if !has_come(&task) {
        caller.check_may_wait()?;
    }
    let id = task.id.to_string();
    let done = |runtime: &Runtime| Ok(Some(runtime.task(&id)?).filter(has_come).map(|task| runtime.view_task(&task)));
    let wait = async {
        until_left_queue(&daemon, &task).await?;
        daemon.until_event(done).await
    };
    super::within(limit, &task.name, wait).await.map(Json)
}

/// What a task is told that someone cancels.
pub fn reason_of(Cancel { reason }: Cancel) -> Result<String> {
    reason.iter().try_for_each(|reason| validate::title("the reason", reason))?;
    Ok(reason.unwrap_or_else(|| "requested".to_owned()))
}

/// Cancel a task that waits, and all that comes after it.
///
/// One that is cancelled already stays as it is. One that has started is refused with `agent_live`: stop its run.
#[utoipa::path(post, path = "/v1/tasks/{ref}/cancel", tag = "queues", params(TaskRef), request_body = Option<Cancel>,
    responses((status = 200, description = "The task", body = Task)))]
async fn cancel_task(
    State(daemon): Shared,
    TaskRef { reference }: TaskRef,
    Body(cancel): Body<Cancel>,
) -> Result<Json<Task>> {
    let reason = reason_of(cancel)?;
    let cancelled = daemon.command(|runtime| {
        let task = runtime.task(&reference)?;
        let name = &task.name;
        match task.standing {
            Standing::Queued => runtime.transact(|transaction| transaction.cancel_task(&task, reason, true))?,
            Standing::Cancelled => runtime.transact(|transaction| transaction.withdraw(&task))?,
            Standing::Running => {
                return Err(Code::AgentLive.error(format!("{name} has started; end it with `vigil stop {name}`")));
            }
            Standing::Exited | Standing::Failed => {
                return Err(Code::NotRunning.error(format!("{name} has run already")));
            }
        }
        view(runtime, task)
    });
    cancelled.await.map(Json)
}

/// Queue a failed or cancelled task again, and all that was cancelled because of it.
#[utoipa::path(post, path = "/v1/tasks/{ref}/retry", tag = "queues", params(TaskRef), responses((status = 200, description = "What was queued", body = Affected)))]
async fn retry_task(State(daemon): Shared, TaskRef { reference }: TaskRef) -> Result<Json<Affected>> {
    let TaskRecord { number, id, .. } = daemon.query(|runtime| runtime.task(&reference)).await?;
    let work = async move { queues::retry(&daemon, [number].into(), |task| task.id == id).await };
    super::to_its_end(work).await.map(Json)
}
