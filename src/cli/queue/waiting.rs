//! The first of the tasks that wait, as `ps` and `top` show them beside the runs.

use std::num::NonZeroU32;

use super::describe;
use crate::api::{Code, Page, Queue, Result, Task, TaskFilter, TaskState};
use crate::client::Client;

#[derive(Debug, Default)]
pub struct Waiting {
    /// The queues in which a task waits.
    pub queues: Vec<Queue>,
    pub tasks: Vec<Task>,
    /// Whether there are further tasks.
    pub more: bool,
}

async fn queues(client: &Client) -> Result<Vec<Queue>> {
    match client.queues().await {
        // An older daemon has no such route, and neither has a fleet.
        Err(error) if matches!(error.code, Code::NotFound | Code::Unsupported) => Ok(Vec::new()),
        queues => queues,
    }
}

/// The tasks with each of `labels` that have no run: those that wait, and those that were cancelled.
pub async fn without_run(client: &Client, labels: &[String]) -> Result<Vec<Task>> {
    if queues(client).await?.iter().all(|queue| queue.queued + queue.cancelled == 0) {
        return Ok(Vec::new());
    }
    let filter = TaskFilter { queue: None, state: None, label: labels.to_vec() };
    let tasks = client.tasks(&filter, &Page::default()).await?;
    Ok(tasks.into_iter().filter(|task| task.state != TaskState::Started).collect())
}

impl Waiting {
    /// Reads the tasks that have each of `labels`, or the first `most` of them.
    pub async fn read(client: &Client, labels: &[String], most: Option<u32>) -> Result<Self> {
        let mut queues = queues(client).await?;
        queues.retain(|queue| queue.queued > 0);
        if queues.is_empty() {
            return Ok(Self::default());
        }
        let filter = TaskFilter { queue: None, state: Some(TaskState::Queued), label: labels.to_vec() };
        let page = Page { limit: most.and_then(|most| NonZeroU32::new(most + 1)), after: None };
        let mut tasks = client.tasks(&filter, &page).await?;
        let more = most.is_some_and(|most| tasks.len() > most as usize) && tasks.pop().is_some();
        queues.retain(|queue| labels.is_empty() || tasks.iter().any(|task| task.queue == queue.name));
        Ok(Self { queues, tasks, more })
    }

    /// A table of the tasks, and a line for each queue.
    pub fn section(&self) -> Option<String> {
        let more = self.more.then(|| "… and more; see `vigil queue ls`".to_owned());
        let lines =
            [describe::tasks(&self.tasks)].into_iter().chain(more).chain(self.queues.iter().map(describe::queue));
        (!self.tasks.is_empty()).then(|| lines.collect::<Vec<_>>().join("\n"))
    }
}
