//! Requests about tasks and queues.

use super::{Client, Request, Retry, fresh_key, path_of};
use crate::api::{
    Affected, Cancel, Launch, Page, Queue, QueueChanges, Requeue, Result, Task, TaskFilter, TaskId, TaskWait, header,
};

impl Client {
    /// Adds a task: a launch that waits as its `queue`, `after` and `priority` say. A broken connection never makes two.
    pub async fn enqueue(&self, launch: &Launch) -> Result<Task> {
        self.enqueue_once(launch, &fresh_key()).await
    }

    /// As [`Self::enqueue`], with the caller's own idempotency key: a repeated `key` returns the first task.
    pub async fn enqueue_once(&self, launch: &Launch, key: &str) -> Result<Task> {
        let request = Request::post("/v1/tasks").header(header::IDEMPOTENCY_KEY, key)?;
        self.call(request.json(launch)?.retry(Retry::Safe).launches(true)).await
    }

    /// Tasks, in the order of their arrival.
    pub async fn tasks(&self, filter: &TaskFilter, page: &Page) -> Result<Vec<Task>> {
        let fields = [("queue", filter.queue.clone()), ("state", filter.state.map(|state| state.to_string()))];
        let labels = filter.label.iter().map(|label| ("label", label.clone()));
        let query: Vec<_> = fields.into_iter().filter_map(|(name, value)| Some((name, value?))).chain(labels).collect();
        self.call(Request::get("/v1/tasks").query(&query)?.query(page)?).await
    }

    /// The task with this id or name.
    pub async fn task(&self, reference: &str) -> Result<Task> {
        self.call(Request::get(path_of("tasks", reference, ""))).await
    }

    /// Waits until a task has its result or is cancelled, or only until it has started.
    pub async fn wait_for_task(&self, reference: &str, wait: &TaskWait) -> Result<Task> {
        let id: TaskId = match reference.parse() {
            Ok(id) => id,
            Err(_) => self.task(reference).await?.id,
        };
        self.call(Request::get(path_of("tasks", &id.to_string(), "/wait")).query(wait)?.retry(Retry::Wait)).await
    }

    /// Cancels a task that waits, and all that comes after it.
    pub async fn cancel_task(&self, reference: &str, cancel: &Cancel) -> Result<Task> {
        self.call(Request::post(path_of("tasks", reference, "/cancel")).json(cancel)?.retry(Retry::Safe)).await
    }

    /// Queues a failed or cancelled task again, and all that was cancelled because of it.
    pub async fn retry_task(&self, reference: &str) -> Result<Affected> {
        self.call(Request::post(path_of("tasks", reference, "/retry"))).await
    }

    /// Every queue, by name.
    pub async fn queues(&self) -> Result<Vec<Queue>> {
        self.call(Request::get("/v1/queues")).await
    }

    /// One queue.
    pub async fn queue(&self, name: &str) -> Result<Queue> {
        self.call(Request::get(path_of("queues", name, ""))).await
    }

    /// Sets a queue's slots or size, or pauses or resumes it. A queue that is not there is made.
    pub async fn set_queue(&self, name: &str, changes: &QueueChanges) -> Result<Queue> {
        self.call(Request::post(path_of("queues", name, "")).json(changes)?.retry(Retry::Safe)).await
    }

    /// Waits until nothing of a queue is queued or live.
    pub async fn wait_for_queue(&self, name: &str) -> Result<Queue> {
        self.call(Request::get(path_of("queues", name, "/wait")).retry(Retry::Wait)).await
    }

    /// Queues a queue's failed tasks again, and all that was cancelled because of a failure.
    pub async fn retry_queue(&self, name: &str, requeue: &Requeue) -> Result<Affected> {
        self.call(Request::post(path_of("queues", name, "/retry")).json(requeue)?).await
    }

    /// Cancels every task that waits in a queue.
    pub async fn cancel_queue(&self, name: &str, cancel: &Cancel) -> Result<Affected> {
        self.call(Request::post(path_of("queues", name, "/cancel")).json(cancel)?.retry(Retry::Safe)).await
    }

    /// Forgets a queue's finished and cancelled tasks.
    pub async fn clear_queue(&self, name: &str) -> Result<Affected> {
        self.call(Request::post(path_of("queues", name, "/clear")).retry(Retry::Safe)).await
    }

    /// Deletes a queue of which nothing is queued or live.
    pub async fn remove_queue(&self, name: &str) -> Result<Affected> {
        self.call(Request::delete(path_of("queues", name, ""))).await
    }
}
