//! Deleting history, a slice at a time: `rm`, `prune` and the configured retention.

use std::collections::{HashSet, VecDeque};
use std::fs;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use super::budget::Term;
use super::queues;
use super::runtime::{Runtime, SLICE, Upkeep};
use super::shared::{Daemon, Pace, off_thread};
use crate::api::{Code, Prune, Pruned, Result, Run};
use crate::backoff::Backoff;
use crate::disk::Disk;
use crate::lifecycle::{RunId, Span, Time};
use crate::linux::clock;
use crate::rules::tasks::{Standing, TaskRecord};
use crate::store::Store;

/// How long a deletion waits for logs to be closed. Only a suspended foreground client takes that long.
const CLOSING: Duration = Duration::from_secs(2);
/// The retention looks at ages no more often than this, however many runs come of age meanwhile.
const AGE_STEP: Duration = Duration::from_secs(1);
/// It waits this long after a change, so that it takes no core from the clients that hear of that.
const AFTER_CHANGE: Duration = Duration::from_millis(5);

/// Where history is cut.
#[derive(Clone, Copy, Debug)]
struct Horizon {
    /// Runs that ended, and events that were recorded, by this time go.
    time: Option<Time>,
    /// Tasks that failed or were cancelled by this time go. A count never takes them, since a retry needs them.
    failures: Option<Time>,
    /// A top-level run goes only if it ended by this time too, so that no number of subagents pushes it out.
    top: Option<Time>,
    /// The events up to this one go as well.
    events: u64,
    /// This event and later ones stay. The newest always does, since it holds `seq`.
    kept: u64,
}

impl Horizon {
    fn takes(self, (seq, time): (u64, Time)) -> bool {
        seq < self.kept && (seq <= self.events || Some(time) <= self.time)
    }
}

fn before(age: Span) -> Time {
    Time::from_micros(clock::wall().as_micros().saturating_sub(age.0.as_micros() as i64))
}

/// Deletes the agent of `id` if that is its latest run, and otherwise or with `only` just `id`, with all that was below them.
pub async fn remove(daemon: &Daemon, id: RunId, only: bool) -> Result<Pruned> {
    let (run, number, whole_agent) = daemon
        .command(|runtime| {
            let (run, number) = (runtime.view(id)?, runtime.record(id)?.number);
            let is_latest = runtime.latest_run(&run.name)? == Some(id);
            runtime.cancel_restarts(&if is_latest && !only { runtime.open_runs_of(&run.name) } else { vec![id] })?;
            // The earlier runs keep the agent, but the launch that is stored for it is this run's.
            if is_latest && only && run.attempt > 1 {
                runtime.transact(|transaction| transaction.store.declare(&run.name, None))?;
            }
            Ok((runtime.record(id)?.view(), number, is_latest && !only))
        })
        .await?;
    let mut doomed = vec![id];
    let mut pace = Pace::new();
    if whole_agent {
        let history = collect(daemon, &mut pace, |store, after| store.runs_named(&run.name, after)).await?;
        doomed.extend(history.into_iter().filter(|(earlier, _)| *earlier < number).map(|(_, id)| id).rev());
    }
    let mut seen: HashSet<_> = doomed.iter().copied().collect();
    for next in 0.. {
        let Some(&parent) = doomed.get(next) else { break };
        let below = collect(daemon, &mut pace, |store, after| store.subagents_of(parent, after)).await?;
        doomed.extend(below.into_iter().map(|(_, id)| id).filter(|id| seen.insert(*id)));
    }
    // The run that was named goes last, so a removal that is cut short can be asked for again.
    doomed.reverse();
    let mut total = Pruned::default();
    for runs in doomed.chunks(512) {
        daemon.command(|runtime| runtime.cancel_restarts(runs)).await?;
        commit_making_room(daemon, runs.to_vec()).await?;
        logs_closed(daemon, runs).await;
        delete(daemon, runs, None, Some(&run).filter(|_| runs.ends_with(&[id])), &mut total).await?;
    }
    if let Some(task) = daemon.peek(|runtime| runtime.find_named_task(&run.name))?.filter(|_| whole_agent) {
        total.tasks = queues::forget(daemon, [task.number].into(), |found| found.id == task.id).await?;
    }
    daemon.change(|runtime| if only { runtime.erase_soon() } else { runtime.keep_up(Upkeep::Erase) });
    Ok(total)
}

/// Deletes a task that no longer waits, and its agent.
pub async fn remove_task(daemon: &Daemon, task: TaskRecord) -> Result<Pruned> {
    let name = &task.name;
    if task.standing == Standing::Queued {
        return Err(Code::Queued.error(format!("{name} is queued; cancel it first, with `vigil queue cancel {name}`")));
    }
    if let Some(id) = daemon.peek(|runtime| runtime.latest_run(name))? {
        return remove(daemon, id, false).await;
    }
    let tasks = queues::forget(daemon, [task.number].into(), |found| found.id == task.id).await?;
    daemon.change(|runtime| runtime.keep_up(Upkeep::Erase));
    Ok(Pruned { tasks, ..Pruned::default() })
}

/// All the runs of a list that the store gives in pages, with their numbers.
pub async fn collect(
    daemon: &Daemon,
    pace: &mut Pace,
    page: impl Fn(&Store, u64) -> Result<Vec<(u64, RunId)>>,
) -> Result<Vec<(u64, RunId)>> {
    let mut all: Vec<(u64, RunId)> = Vec::new();
    loop {
        pace.step().await;
        let more = daemon.peek(|runtime| page(&runtime.commits.store, all.last().map_or(0, |(number, _)| *number)))?;
        if more.is_empty() {
            return Ok(all);
        }
        all.extend(more);
    }
}

/// A prune keeps what either of its limits would keep.
pub async fn prune(daemon: &Daemon, prune: &Prune) -> Result<Pruned> {
    let find_horizon = |runtime: &Runtime| {
        let by_age = prune.older_than.map_or(Time::from_micros(i64::MAX), before);
        let time = match prune.keep {
            Some(keep) => runtime.commits.store.closing_time(keep)?.map(|time| time.min(by_age)),
            None => Some(by_age),
        };
        Ok(Horizon { time, top: time, failures: time, events: 0, kept: runtime.commits.feed.head() })
    };
    let horizon = daemon.query(find_horizon).await?;
    if prune.dry_run {
        let (path, _lease) = daemon.peek(|runtime| {
            Ok::<_, crate::api::Error>((runtime.home.database(), runtime.descriptors.lease(3, Term::Short)?))
        })?;
        return off_thread(move || count_behind(&Store::read_only(&path)?, horizon)).await?;
    }
    commit_making_room(daemon, daemon.peek(|runtime| ended_by(runtime, horizon))).await?;
    let total = delete_behind(daemon, daemon.peek(find_horizon)?).await?;
    daemon.change(|runtime| runtime.keep_up(Upkeep::Erase));
    Ok(total)
}

fn count_behind(store: &Store, horizon: Horizon) -> Result<Pruned> {
    let Some(time) = horizon.time else {
        return Ok(Pruned::default());
    };
    let (runs, agents) = store.count_closed_by(time)?;
    let kept = store.first_event_after(time)?.map_or(horizon.kept, |(seq, _)| seq.min(horizon.kept));
    let tasks = store.count_tasks_ended_by(time)?;
    Ok(Pruned { runs, agents, tasks, events: kept.saturating_sub(store.event_range()?.0 + 1) })
}

/// The runs behind the horizon that the daemon still has in memory, whether or not their end is committed.
fn ended_by(runtime: &Runtime, horizon: Horizon) -> Vec<RunId> {
    let closed = runtime.runs.tree.records().filter(|record| !record.is_open());
    closed.filter(|record| record.life.ended_at() <= horizon.time).map(|record| record.id).collect()
}

/// Commits what is pending. On a full disk that takes the room of the logs of `runs`, which are to go anyway.
async fn commit_making_room(daemon: &Daemon, runs: Vec<RunId>) -> Result<()> {
    let is_full = |runtime: &Runtime| Disk::of(runtime.home.dir()).is_ok_and(|disk| disk.room_for_logs() == 0);
    if daemon.change(Runtime::commit).is_err() && daemon.peek(is_full) {
        remove_logs(daemon, &runs).await?;
    }
    daemon.change(Runtime::commit).or_else(|error| if runs.is_empty() { Ok(()) } else { Err(error) })
}

async fn delete_behind(daemon: &Daemon, horizon: Horizon) -> Result<Pruned> {
    logs_closed(daemon, &daemon.peek(|runtime| ended_by(runtime, horizon))).await;
    let mut total = Pruned::default();
    loop {
        let runs: Vec<_> = daemon.peek(|runtime| {
            let closed = horizon
                .time
                .map(|time| runtime.commits.store.closed_by(time, horizon.top))
                .transpose()?
                .unwrap_or_default();
            // A log that is still being written would come back with no record.
            Ok::<_, crate::api::Error>(
                closed.into_iter().map(|(id, _)| id).filter(|id| !runtime.is_held(*id)).collect(),
            )
        })?;
        delete(daemon, &runs, Some(horizon).filter(|_| runs.is_empty()), None, &mut total).await?;
        if runs.is_empty() {
            return Ok(Pruned { tasks: queues::prune(daemon, horizon.time, horizon.failures).await?, ..total });
        }
    }
}

/// Waits a little for the keeper to close the logs of `runs`.
async fn logs_closed(daemon: &Daemon, runs: &[RunId]) {
    let closed = async {
        for &id in runs {
            let _ = daemon.until(id, |runtime| Ok((!runtime.is_held(id)).then_some(()))).await;
        }
    };
    let _ = timeout(CLOSING, closed).await;
}

async fn remove_logs(daemon: &Daemon, runs: &[RunId]) -> Result<()> {
    let dirs: Vec<_> = daemon.peek(|runtime| runs.iter().map(|id| runtime.home.logs(*id)).collect());
    let remove = |dir: &std::path::PathBuf| match fs::remove_dir_all(dir) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(Code::StorageFull.error(format!("cannot delete {}: {error}", dir.display())))
        }
        _ => Ok(()),
    };
    if dirs.is_empty() { Ok(()) } else { off_thread(move || dirs.iter().try_for_each(remove)).await? }
}

/// Deletes `runs` and then the events behind `horizon`, and adds them to `total`. `removed` is announced if its agent goes.
async fn delete(
    daemon: &Daemon,
    runs: &[RunId],
    horizon: Option<Horizon>,
    removed: Option<&Run>,
    total: &mut Pruned,
) -> Result<()> {
    // Logs go first: on a full disk that makes the room for the commit.
    remove_logs(daemon, runs).await?;
    let (mut runs, mut slice) = (runs.iter().copied().collect(), SLICE);
    loop {
        match daemon.command(|runtime| delete_some(runtime, &mut runs, horizon, removed, slice, total)).await {
            Ok(true) => yield_now().await,
            Ok(false) => return Ok(()),
            // Deleted rows are overwritten, which takes room in the write-ahead log. One at a time takes the least.
            Err(error) if error.code == Code::StorageFull && !slice.is_zero() => slice = Duration::ZERO,
            Err(error) => return Err(error),
        }
    }
}

/// Deletes rows for about `slice` in one transaction, and says whether more may be left.
fn delete_some(
    runtime: &mut Runtime,
    runs: &mut VecDeque<RunId>,
    horizon: Option<Horizon>,
    removed: Option<&Run>,
    slice: Duration,
    total: &mut Pruned,
) -> Result<bool> {
    if slice.is_zero() {
        runtime.keep_up(Upkeep::Erase);
    } else if runtime.checkpoint_between_steps() {
        return Ok(true);
    }
    // A large cascade's items may be among those that are to go. If there is no room to write it out, deleting makes
    // some, and its events then lack the items that went.
    if !runtime.commits.backlog().is_empty() && runtime.write_backlog().is_ok() {
        return Ok(true);
    }
    let unwritten = runtime.commits.backlog().first_seq().map_or(u64::MAX, |first| first - 1);
    let needed = unwritten.min(runtime.commits.feed.first_unnotified());
    let horizon = horizon.map(|horizon| Horizon { kept: horizon.kept.min(needed), ..horizon });
    let next_event = |store: &Store| -> Result<_> {
        Ok(store.oldest_event()?.filter(|event| horizon.is_some_and(|cut| cut.takes(*event))))
    };
    if runs.is_empty() && next_event(&runtime.commits.store)?.is_none() {
        return Ok(false);
    }
    let (until, mut sum, mut done) = (Instant::now() + slice, total.clone(), 0);
    runtime.transact(|transaction| {
        let store = transaction.store;
        loop {
            match runs.get(done) {
                Some(id) if store.delete_an_item(*id)? => {}
                Some(id) => {
                    let (deleted, agents) = store.delete_run(*id)?;
                    (sum.runs, sum.agents, done) = (sum.runs + deleted, sum.agents + agents, done + 1);
                    if let Some(run) = removed.filter(|run| run.id == *id && agents > 0) {
                        transaction.event("agent.removed".into(), Some(run.clone()), None)?;
                    }
                }
                None => match next_event(store)? {
                    Some((seq, _)) => store.delete_event(seq).map(|()| sum.events += 1)?,
                    None => return Ok(()),
                },
            }
            if Instant::now() >= until {
                return Ok(());
            }
        }
    })?;
    runs.drain(..done).for_each(|id| runtime.forget_deleted(id));
    if sum.agents > total.agents {
        runtime.erase_soon();
    }
    *total = sum;
    Ok(true)
}

/// Deletes what either limit of `[retention]` would, for as long as the daemon runs.
pub async fn enforce_retention(daemon: Arc<Daemon>) {
    let (limits, mut events) =
        daemon.peek(|runtime| (runtime.config.retention.clone(), runtime.commits.feed.subscribe()));
    // Finding the cut costs a step for each run that is kept, so with a high limit it is looked for less often.
    let step = [limits.max_runs, limits.max_events].into_iter().flatten().min().map(|lowest| u64::from(lowest / 100));
    let mut backoff = Backoff::between(Duration::from_millis(100), Duration::from_secs(30));
    while step.is_some() || limits.max_age.is_some() {
        sleep(AFTER_CHANGE).await;
        let seen = *events.borrow();
        let pruned = async {
            let horizon = daemon.query(|runtime| {
                let by_count =
                    limits.max_runs.map(|keep| runtime.commits.store.closing_time(keep)).transpose()?.flatten();
                let kept = runtime.commits.feed.head();
                let events = limits.max_events.map_or(0, |keep| kept.saturating_sub(keep.into()));
                let top = by_count.and(limits.max_runs).map(|keep| runtime.commits.store.top_closing_time(keep));
                let (top, by_age) = (top.transpose()?.flatten(), limits.max_age.map(before));
                Ok(Horizon { time: by_count.max(by_age), top: top.max(by_age), failures: by_age, events, kept })
            });
            delete_behind(&daemon, horizon.await?).await?;
            daemon.peek(oldest_history)
        };
        let oldest = match pruned.await {
            Ok(oldest) => oldest,
            Err(error) => {
                tracing::warn!(%error, "cannot prune, and will try again");
                backoff.pause().await;
                continue;
            }
        };
        backoff.reset();
        let of_age =
            oldest.zip(limits.max_age).map(|(oldest, age)| (oldest + age.0).as_micros() - clock::wall().as_micros());
        // With an age limit and nothing that can age, the next event starts the clock.
        let step = if limits.max_age.is_some() && of_age.is_none() { Some(0) } else { step };
        tokio::select! {
            _ = events.wait_for(|seq| step.is_some_and(|step| *seq > seen + step)) => {}
            () = sleep(Duration::from_micros(of_age.unwrap_or(0).max(0) as u64).max(AGE_STEP)), if of_age.is_some() => {}
        }
    }
}

/// When the oldest run or event that could be pruned was made.
fn oldest_history(runtime: &Runtime) -> Result<Option<Time>> {
    let store = &runtime.commits.store;
    let ever = Time::from_micros(i64::MAX);
    let run = store.closed_by(ever, Some(ever))?.first().map(|(_, time)| *time);
    let event = store.oldest_event()?.filter(|(seq, _)| *seq < runtime.commits.feed.head());
    Ok(run.into_iter().chain(event.map(|(_, time)| time)).min())
}
