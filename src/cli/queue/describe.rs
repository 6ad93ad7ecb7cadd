//! Tasks and queues in words, the same in every verb.

use crate::api::{Queue, Task, TaskState};
use crate::cli::table::{self, Field, Table};
use crate::cli::text;

/// Its result if it has one, and otherwise its state.
fn state(task: &Task) -> Field {
    task.result.map_or_else(|| task.state.to_string().into(), Field::from)
}

/// `review-7 cancelled (its dependency fix-7 crashed (code 3))`.
pub fn summary(task: &Task) -> String {
    let state = task.result.map_or(task.state.to_string(), |result| result.to_string());
    let reason = task.reason.as_ref().map(|reason| format!(": {reason}"));
    text::escape(&format!("{} {state}{}", task.name, reason.unwrap_or_default()))
}

pub fn tasks(tasks: &[Task]) -> String {
    let now = text::now();
    // Where the room is short, why a task waits or failed matters more than its command.
    let has_reasons = tasks.iter().any(|task| task.reason.is_some());
    let row = |task: &Task| -> [Field; 8] {
        let command = Field::from(text::command(&task.command));
        [
            task.name.as_str().into(),
            Field::from(task.id.to_string()).or_just(""),
            task.queue.as_str().into(),
            state(task),
            (task.priority != 0).then(|| task.priority.to_string()).into(),
            text::relative(task.ended_at.or(task.started_at).unwrap_or(task.queued_at), now).into(),
            if has_reasons { command.or_just("") } else { command },
            task.reason.as_deref().into(),
        ]
    };
    let headings = ["NAME", "TASK", "QUEUE", "STATE", "PRIORITY", "WHEN", "COMMAND", "REASON"];
    Table { headings, rows: tasks.iter().map(row).collect() }.sparing(&["WHEN", "PRIORITY"])
}

/// All about a task that has no run.
pub fn fields(task: &Task) -> String {
    let now = text::now();
    let when = |time| format!("{} ({})", text::clock(time), text::relative(time, now));
    let labels: Vec<_> = task.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    table::fields([
        ("name", task.name.as_str().into()),
        ("task", task.id.to_string().into()),
        ("queue", task.queue.as_str().into()),
        ("state", state(task)),
        ("reason", task.reason.as_deref().into()),
        ("priority", (task.priority != 0).then(|| task.priority.to_string()).into()),
        ("after", task.after.join(", ").into()),
        ("queued", when(task.queued_at).into()),
        ("cancelled", task.ended_at.filter(|_| task.state == TaskState::Cancelled).map(when).into()),
        ("command", text::command(&task.command).into()),
        ("directory", task.cwd.as_ref().map(text::plain).into()),
        ("labels", labels.join(", ").into()),
        ("warnings", task.warnings.join(". ").into()),
    ])
}

/// `4 running, 12 queued, 1 failed`.
pub fn counts(&Queue { running, queued, exited, failed, cancelled, .. }: &Queue) -> String {
    let all =
        [(running, "running"), (queued, "queued"), (exited, "exited"), (failed, "failed"), (cancelled, "cancelled")];
    let some: Vec<_> =
        all.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}")).collect();
    if some.is_empty() { "no tasks".to_owned() } else { some.join(", ") }
}

/// `night (4 slots, paused): 12 queued`.
pub fn queue(queue: &Queue) -> String {
    let slots = queue.parallel.map_or("no limit".to_owned(), |slots| text::count(slots.into(), "slot"));
    format!("{} ({slots}{}): {}", text::escape(&queue.name), if queue.paused { ", paused" } else { "" }, counts(queue))
}

pub fn queues(queues: &[Queue]) -> String {
    let row = |queue: &Queue| -> [Field; 8] {
        let slots = format!("{}/{}", queue.busy, queue.parallel.map_or("any".to_owned(), |slots| slots.to_string()));
        let state = match (queue.paused, queue.is_idle()) {
            (true, _) => "paused",
            (false, true) => "idle",
            (false, false) => "busy",
        };
        let [queued, running, exited, failed, cancelled] =
            [queue.queued, queue.running, queue.exited, queue.failed, queue.cancelled]
                .map(|count| count.to_string().into());
        [queue.name.as_str().into(), state.into(), slots.into(), queued, running, exited, failed, cancelled]
    };
    let headings = ["QUEUE", "STATE", "SLOTS", "QUEUED", "RUNNING", "EXITED", "FAILED", "CANCELLED"];
    Table { headings, rows: queues.iter().map(row).collect() }.to_string()
}
