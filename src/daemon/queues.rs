//! Work on many tasks, a slice at a time: retrying, cancelling and forgetting them.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::time::Instant;

use tokio::task::yield_now;

use super::commit::Transaction;
use super::runtime::{Runtime, SLICE};
use super::shared::{Daemon, Pace};
use crate::api::{Affected, Result};
use crate::lifecycle::Time;
use crate::rules::tasks::{Standing, TaskRecord};

/// How many of the tasks that a retry leaves are explained.
const REASONS: usize = 10;

/// The numbers of a queue's tasks, oldest first.
pub async fn tasks_of(daemon: &Daemon, queue: &str) -> Result<VecDeque<u64>> {
    daemon.query(|runtime| runtime.queue(queue)).await?;
    let (mut all, mut pace) = (VecDeque::new(), Pace::new());
    loop {
        let after = all.back().copied().unwrap_or(0);
        let more = daemon.peek(|runtime| runtime.commits.store.task_numbers(Some(queue), false, after))?;
        if more.is_empty() {
            return Ok(all);
        }
        all.extend(more);
        pace.step().await;
    }
}

/// Gives `act` each of these tasks, and then those that it adds. A failure leaves the earlier slices done.
async fn for_each(
    daemon: &Daemon,
    mut numbers: VecDeque<u64>,
    mut act: impl FnMut(&mut Transaction<'_>, TaskRecord, &mut VecDeque<u64>) -> Result<()>,
) -> Result<()> {
    while !numbers.is_empty() {
        let slice = |runtime: &mut Runtime| {
            // What a failure dooms is cancelled first, so that `act` finds each task as it is going to stay.
            if runtime.checkpoint_between_steps() || runtime.cancel_doomed()? {
                return Ok(());
            }
            let until = Instant::now() + SLICE;
            runtime.transact(|transaction| {
                while let Some(number) = numbers.pop_front() {
                    let task = transaction.store.task_numbered(number)?;
                    task.map(|task| act(transaction, task, &mut numbers)).transpose()?;
                    if Instant::now() >= until {
                        break;
                    }
                }
                Ok(())
            })
        };
        daemon.command(slice).await?;
        yield_now().await;
    }
    Ok(())
}

/// Queues again those of `numbers` that failed or were cancelled, and all that was cancelled because of them, in any
/// queue. One that someone cancelled comes back only if that is `wanted`.
pub async fn retry(daemon: &Daemon, numbers: VecDeque<u64>, wanted: impl Fn(&TaskRecord) -> bool) -> Result<Affected> {
    // One that fails again before the work is done is not tried a second time.
    let (mut done, mut left) = (HashSet::new(), BTreeMap::new());
    let requeue = |transaction: &mut Transaction<'_>, task: TaskRecord, next: &mut VecDeque<u64>| {
        if !matches!(task.standing, Standing::Failed | Standing::Cancelled) || done.contains(&task.number) {
            return Ok(());
        }
        let requeued = match task.withdrawn && !wanted(&task) {
            true => Err("it was cancelled on request; name it, or add --all".to_owned()),
            false => transaction.requeue(&task)?,
        };
        match requeued {
            Ok(()) => {
                done.insert(task.number);
                left.remove(&task.number);
                next.extend(transaction.store.let_down_by(&task.name)?);
            }
            Err(why) => drop(left.insert(task.number, format!("{}: {why}", task.name))),
        }
        Ok(())
    };
    for_each(daemon, numbers, requeue).await?;
    Ok(Affected {
        tasks: done.len() as u64,
        left: left.len() as u64,
        reasons: left.into_values().take(REASONS).collect(),
    })
}

/// Cancels those of a queue's tasks that wait, and counts them.
pub async fn cancel(daemon: &Daemon, queue: &str, reason: &str) -> Result<u64> {
    let mut count = 0;
    // The newest go first, so that each is cancelled for this reason and not for its dependency's.
    let numbers = tasks_of(daemon, queue).await?.into_iter().rev().collect();
    let cancel = |transaction: &mut Transaction<'_>, task: TaskRecord, _: &mut VecDeque<u64>| {
        if task.standing != Standing::Queued || task.queue != queue {
            return Ok(());
        }
        count += 1;
        transaction.cancel_task(&task, reason.to_owned(), true)
    };
    for_each(daemon, numbers, cancel).await.map(|()| count)
}

/// Forgets those of `numbers` that are finished and `chosen`, and counts them.
pub async fn forget(daemon: &Daemon, numbers: VecDeque<u64>, chosen: impl Fn(&TaskRecord) -> bool) -> Result<u64> {
    let mut count = 0;
    let delete = |transaction: &mut Transaction<'_>, task: TaskRecord, _: &mut VecDeque<u64>| {
        if !task.is_finished() || !chosen(&task) {
            return Ok(());
        }
        count += 1;
        transaction.delete_task(task)
    };
    for_each(daemon, numbers, delete).await?;
    if count > 0 {
        daemon.change(Runtime::erase_soon);
    }
    Ok(count)
}

/// Forgets the tasks that exited by `time`, and the others that ended by `failures`.
pub async fn prune(daemon: &Daemon, time: Option<Time>, failures: Option<Time>) -> Result<u64> {
    let mut count = 0;
    for (standing, cutoff) in [(Standing::Exited, time), (Standing::Failed, failures), (Standing::Cancelled, failures)]
    {
        while let Some(cutoff) = cutoff {
            let old = daemon.peek(|runtime| runtime.commits.store.tasks_ended_by(standing, cutoff))?;
            match forget(daemon, old.into(), |task| task.ended_at <= Some(cutoff)).await? {
                0 => break,
                more => count += more,
            }
        }
    }
    Ok(count)
}
