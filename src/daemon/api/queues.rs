//! The routes about queues.

use axum::Json;
use axum::extract::State;
use utoipa_axum::routes;

use super::extract::{Body, Query, QueueName};
use super::{Routes, Shared, to_its_end};
use crate::api::{Affected, Cancel, Code, Queue, QueueChanges, Requeue, Result, WaitLimit};
use crate::daemon::auth::Caller;
use crate::daemon::queues;
use crate::daemon::runtime::{Runtime, Upkeep};
use crate::daemon::shared::Daemon;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_queues))
        .routes(routes!(inspect_queue, set_queue, remove_queue))
        .routes(routes!(wait_for_queue))
        .routes(routes!(retry_queue))
        .routes(routes!(cancel_queue))
        .routes(routes!(clear_queue))
}

/// List queues by name.
#[utoipa::path(get, path = "/v1/queues", tag = "queues", responses((status = 200, description = "The queues", body = Vec<Queue>)))]
async fn list_queues(State(daemon): Shared) -> Result<Json<Vec<Queue>>> {
    daemon.query(|runtime| Ok(Json(runtime.tasks.schedule.queues().collect()))).await
}

/// Read one queue.
#[utoipa::path(get, path = "/v1/queues/{name}", tag = "queues", params(QueueName), responses((status = 200, description = "The queue", body = Queue)))]
async fn inspect_queue(State(daemon): Shared, QueueName { name }: QueueName) -> Result<Json<Queue>> {
    daemon.query(|runtime| runtime.queue(&name)).await.map(Json)
}

/// Set a queue's slots or size, or pause or resume it. A queue that is not there is made.
#[utoipa::path(post, path = "/v1/queues/{name}", tag = "queues", params(QueueName), request_body = Option<QueueChanges>,
    responses((status = 200, description = "The queue", body = Queue)))]
async fn set_queue(
    State(daemon): Shared,
    QueueName { name }: QueueName,
    Body(changes): Body<QueueChanges>,
) -> Result<Json<Queue>> {
    daemon.command(|runtime| runtime.set_queue(&name, &changes)).await?;
    daemon.peek(|runtime| runtime.queue(&name)).map(Json)
}

/// Wait until nothing of a queue is queued or live.
#[utoipa::path(get, path = "/v1/queues/{name}/wait", tag = "queues", params(QueueName, WaitLimit), responses((status = 200, description = "The queue", body = Queue)))]
async fn wait_for_queue(
    State(daemon): Shared,
    caller: Caller,
    QueueName { name }: QueueName,
    Query(limit): Query<WaitLimit>,
) -> Result<Json<Queue>> {
    if !daemon.query(|runtime| runtime.queue(&name)).await?.is_idle() {
        caller.check_may_wait()?;
    }
    let idle = daemon.until_event(|runtime| Ok(Some(runtime.queue(&name)?).filter(Queue::is_idle)));
    super::within(limit, &name, idle).await.map(Json)
}

/// Queue a queue's failed tasks again, and all that was cancelled because of a failure.
#[utoipa::path(post, path = "/v1/queues/{name}/retry", tag = "queues", params(QueueName), request_body = Option<Requeue>,
    responses((status = 200, description = "What was queued", body = Affected)))]
async fn retry_queue(
    State(daemon): Shared,
    QueueName { name }: QueueName,
    Body(Requeue { all }): Body<Requeue>,
) -> Result<Json<Affected>> {
    let work = async move {
        queues::retry(&daemon, queues::tasks_of(&daemon, &name).await?, |task| all && task.queue == name).await
    };
    to_its_end(work).await.map(Json)
}

/// Cancel every task that waits in a queue. What has started goes on.
#[utoipa::path(post, path = "/v1/queues/{name}/cancel", tag = "queues", params(QueueName), request_body = Option<Cancel>,
    responses((status = 200, description = "What was cancelled", body = Affected)))]
async fn cancel_queue(
    State(daemon): Shared,
    QueueName { name }: QueueName,
    Body(cancel): Body<Cancel>,
) -> Result<Json<Affected>> {
    let reason = super::tasks::reason_of(cancel)?;
    let tasks = to_its_end(async move { queues::cancel(&daemon, &name, &reason).await }).await?;
    Ok(Json(Affected { tasks, ..Affected::default() }))
}

async fn clear(daemon: &Daemon, name: &str) -> Result<Json<Affected>> {
    let tasks = queues::forget(daemon, queues::tasks_of(daemon, name).await?, |task| task.queue == name).await?;
    daemon.change(|runtime| runtime.keep_up(Upkeep::Erase));
    Ok(Json(Affected { tasks, ..Affected::default() }))
}

/// Forget a queue's finished and cancelled tasks. Their runs and logs stay.
#[utoipa::path(post, path = "/v1/queues/{name}/clear", tag = "queues", params(QueueName), responses((status = 200, description = "What was forgotten", body = Affected)))]
async fn clear_queue(State(daemon): Shared, QueueName { name }: QueueName) -> Result<Json<Affected>> {
    to_its_end(async move { clear(&daemon, &name).await }).await
}

/// Delete a queue of which nothing is queued or live, with its tasks. Their runs and logs stay.
#[utoipa::path(delete, path = "/v1/queues/{name}", tag = "queues", params(QueueName), responses((status = 200, description = "What was forgotten", body = Affected)))]
async fn remove_queue(State(daemon): Shared, QueueName { name }: QueueName) -> Result<Json<Affected>> {
    to_its_end(async move {
        let in_use =
            || Code::AgentLive.error(format!("the queue {name} is in use; wait for its tasks, or cancel them"));
        let idle = |runtime: &Runtime| Some(runtime.queue(&name)?).filter(Queue::is_idle).ok_or_else(in_use);
        daemon.query(idle).await?;
        let cleared = clear(&daemon, &name).await?;
        let remove = |runtime: &mut Runtime| match idle(runtime)? {
            queue @ Queue { exited: 0, failed: 0, cancelled: 0, .. } => {
                runtime.transact(|it| it.set_queue(queue, None))
            }
            _ => Err(in_use()),
        };
        daemon.command(remove).await.map(|()| cleared)
    })
    .await
}
