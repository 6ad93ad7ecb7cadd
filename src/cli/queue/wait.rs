//! `vigil queue wait`, with its progress and its summary.

use std::convert::Infallible;
use std::io::{self, IsTerminal};
use std::time::Duration;

use tokio::time::sleep;

use super::describe;
use crate::api::{Cursor, Page, Queue, Result, State, Task, TaskFilter};
use crate::cli::{Context, Outcome, output, status, text};
use crate::client::Client;

/// The least time between two drawings of the progress.
const FRAME: Duration = Duration::from_millis(100);
const BAR: u64 = 20;
/// The summary names this many of the tasks that did not exit.
const NAMED: usize = 20;
const ERASE_LINE: &str = "\r\x1b[K";

pub async fn run(name: &str, cx: &Context) -> Outcome {
    let client = cx.client()?;
    let draws = !cx.json && io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    let waited = tokio::select! {
        biased;
        waited = client.wait_for_queue(name) => waited,
        never = show_progress(client.clone().without_autostart(), name), if draws => match never {},
    };
    if draws {
        output::complain(ERASE_LINE);
    }
    let queue = waited?;
    let unwell = queue.failed + queue.cancelled;
    let mut lines = vec![format!("{}: {}", text::escape(name), describe::counts(&queue))];
    if unwell > 0 && !cx.json {
        let tasks =
            client.tasks(&TaskFilter { queue: Some(name.to_owned()), ..Default::default() }, &Page::default()).await?;
        // Failures come before what they have cancelled.
        let is_unwell = |task: &&Task| task.ended_at.is_some() && task.result != Some(State::Exited);
        let (failed, cancelled): (Vec<_>, Vec<_>) = tasks.iter().filter(is_unwell).partition(|it| it.result.is_some());
        let line = |task: &&Task| format!("  {}: {}", task.name, text::escape(&explained(task)));
        lines.extend(failed.iter().chain(&cancelled).take(NAMED).map(line));
        lines.extend((unwell > NAMED as u64).then(|| format!("  and {} more", unwell - NAMED as u64)));
    }
    cx.print(&queue, || lines.join("\n"))?;
    Ok(if unwell == 0 { status::SUCCESS } else { status::FAILURE })
}

fn explained(task: &Task) -> String {
    let reason = task.reason.as_deref().unwrap_or_default();
    if task.result.is_some() { reason.to_owned() } else { format!("cancelled: {reason}") }
}

/// Draws the queue's counts after each event. Whether the daemon is gone for good is the wait's to say.
async fn show_progress(client: Client, name: &str) -> Infallible {
    loop {
        let pause = if draw_until_event(&client, name).await.is_ok() { FRAME } else { 10 * FRAME };
        sleep(pause).await;
    }
}

async fn draw_until_event(client: &Client, name: &str) -> Result<()> {
    let status = client.status().await?;
    let line = progress(&client.queue(name).await?);
    // A line that wraps could not be drawn over.
    let width = rustix::termios::tcgetwinsize(io::stderr()).map_or(0, |size| usize::from(size.ws_col));
    let line: String = line.chars().take(width.checked_sub(1).unwrap_or(usize::MAX)).collect();
    output::complain(format!("{ERASE_LINE}{line}"));
    client.follow(Some(Cursor { epoch: Some(status.epoch), seq: status.seq })).next().await.map(drop)
}

/// `[#####---------------] 10/40 night (4 slots): 4 running, 26 queued, 10 exited`.
fn progress(queue: &Queue) -> String {
    let done = queue.exited + queue.failed + queue.cancelled;
    let all = done + queue.queued + queue.running;
    let filled = (BAR * done).checked_div(all).unwrap_or(BAR);
    let bar = "#".repeat(filled as usize) + &"-".repeat((BAR - filled) as usize);
    format!("[{bar}] {done}/{all} {}", describe::queue(queue))
}
