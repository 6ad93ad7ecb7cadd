//! The routes that answer with a list of any length. It is made and sent a slice at a time.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use http::header::CONTENT_TYPE;
use serde::Serialize;
use utoipa_axum::routes;

use super::extract::{Paged, Ref};
use super::{Routes, Shared};
use crate::api::{
    Code, Error, HistoryFilter, Item, ItemFilter, OfAgent, Page, Process, Result, Run, RunFilter, StateFilter, header,
};
use crate::daemon::auth::Caller;
use crate::daemon::prune::collect;
use crate::daemon::runtime::{Runtime, Snapshot};
use crate::daemon::shared::{Daemon, Pace, off_thread};
use crate::lifecycle::RunId;
use crate::linux::cgroup::group;
use crate::linux::{clock, process};
use crate::protocol::keeper::Request;
use crate::store::Store;

/// One slice looks at this many entries, or fewer if they fill this many bytes.
const SLICE_ENTRIES: usize = 64;
const SLICE_BYTES: usize = 256 << 10;
/// How long reading a run waits for the keeper's counts.
const COUNTING: std::time::Duration = std::time::Duration::from_secs(1);

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_runs))
        .routes(routes!(inspect))
        .routes(routes!(history))
        .routes(routes!(all_history))
        .routes(routes!(list_items))
}

/// What a look at a list's next place finds.
pub(super) enum Next<T> {
    Entry(T),
    Nothing,
    End,
}

impl<T> Next<T> {
    fn filter(self, keep: impl FnOnce(&T) -> bool) -> Self {
        match self {
            Self::Entry(entry) => {
                if keep(&entry) {
                    Self::Entry(entry)
                } else {
                    Self::Nothing
                }
            }
            other => other,
        }
    }
}

/// A JSON array that is being written.
pub(super) struct Array<F> {
    next: F,
    limit: u64,
    count: u64,
    /// What follows the last entry. None once that is written.
    end: Option<&'static str>,
}

impl<T: Serialize, F: FnMut(&Runtime) -> Result<Next<T>> + Send + 'static> Array<F> {
    pub(super) fn new(page: &Page, next: F) -> Self {
        Self { next, limit: page.limit.map_or(u64::MAX, |limit| limit.get().into()), count: 0, end: Some("]") }
    }

    fn slice(&mut self, runtime: &Runtime, mut json: Vec<u8>) -> Result<Vec<u8>> {
        for _ in 0..SLICE_ENTRIES {
            match if self.count < self.limit { (self.next)(runtime)? } else { Next::End } {
                Next::Entry(entry) => {
                    json.extend((self.count > 0).then_some(b','));
                    serde_json::to_writer(&mut json, &entry).map_err(unwritable)?;
                    self.count += 1;
                }
                Next::Nothing => {}
                Next::End => json.extend(self.end.take().unwrap_or_default().bytes()),
            }
            if self.end.is_none() || json.len() >= SLICE_BYTES {
                break;
            }
        }
        Ok(json)
    }

    /// Answers with `start` and the array. A slice is only made when the last has been sent, so a client that stalls
    /// holds no more than that. A failure breaks the body off, so that it is not taken for a whole one.
    pub(super) fn answer(mut self, daemon: Arc<Daemon>, start: Vec<u8>) -> Result<Response> {
        let (first, seq) = daemon.peek(|runtime| (self.slice(runtime, start), runtime.commits.feed.head()));
        let headers = [(CONTENT_TYPE.as_str(), "application/json".to_owned()), (header::SEQ, seq.to_string())];
        if self.end.is_none() {
            return Ok((headers, first?).into_response());
        }
        let rest = stream::try_unfold((self, daemon), |(mut array, daemon)| async move {
            tokio::task::yield_now().await;
            let slice = array.end.map(|_| daemon.peek(|runtime| array.slice(runtime, Vec::new()))).transpose()?;
            Ok::<_, Error>(slice.map(|slice| (slice, (array, daemon))))
        });
        Ok((headers, Body::from_stream(stream::iter([Ok(first?)]).chain(rest))).into_response())
    }
}

fn unwritable(error: serde_json::Error) -> Error {
    Code::Internal.error(format!("cannot encode the answer: {error}"))
}

/// The number of the entry that `page` starts after.
pub(super) fn start_of(page: &Page, number_of: impl FnOnce(&str) -> Result<Option<u64>>) -> Result<u64> {
    let Some(after) = &page.after else {
        return Ok(0);
    };
    let why = "`after` must be the id of the last entry of the page before; if that has been deleted since, list again";
    number_of(after)?.ok_or_else(|| Code::CursorExpired.error(why))
}

fn first_run(runtime: &Runtime, page: &Page) -> Result<u64> {
    start_of(page, |id| id.parse().map_or(Ok(None), |id| Ok(runtime.find_record(id)?.map(|run| run.number))))
}

/// A run in a list: as it was when the list began, if it was open then.
#[derive(Default)]
struct Listed {
    open: Option<Snapshot>,
    archived: bool,
}

/// The runs with these numbers that have `labels`. A run that has been deleted meanwhile is left out.
fn runs(
    listed: BTreeMap<u64, Listed>,
    labels: Vec<String>,
) -> impl FnMut(&Runtime) -> Result<Next<Run>> + Send + 'static {
    let mut listed = listed.into_iter();
    move |runtime| {
        let Some((number, Listed { open, archived })) = listed.next() else {
            return Ok(Next::End);
        };
        let run = match open {
            Some(open) => open.record.has_labels(&labels).then(|| runtime.view_of(&open)),
            None => {
                runtime.commits.store.run_numbered(number)?.filter(|run| run.has_labels(&labels)).map(|run| run.view())
            }
        };
        Ok(run.map_or(Next::Nothing, |run| Next::Entry(Run { archived: archived && !run.state.is_live(), ..run })))
    }
}

/// List runs, oldest first.
///
/// These are the live runs, and the latest run of each unarchived top-level agent.
#[utoipa::path(get, path = "/v1/runs", tag = "runs", params(RunFilter, StateFilter, Page), responses((status = 200, description = "The runs", body = Vec<Run>)))]
async fn list_runs(
    State(daemon): Shared,
    Paged((filter, states), page): Paged<(RunFilter, StateFilter)>,
) -> Result<Response> {
    let listed = daemon.query(|runtime| {
        let after = first_run(runtime, &page)?;
        let latest = if filter.live { Vec::new() } else { runtime.commits.store.latest_numbers(filter.all, after)? };
        let mut listed: BTreeMap<_, _> =
            latest.into_iter().map(|(number, archived)| (number, Listed { open: None, archived })).collect();
        for open in runtime.runs.tree.records().filter(|run| run.number > after).map(|run| runtime.snapshot(run)) {
            // A subagent's crash stays in sight for its whole backoff too.
            let backing_off = !filter.live && open.record.parent.is_some() && open.record.life.replacement().is_some();
            let number = open.record.number;
            if open.shows_as_live() || backing_off || listed.contains_key(&number) {
                listed.entry(number).or_default().open = Some(open);
            }
        }
        Ok(listed)
    });
    let mut next = runs(listed.await?, filter.label);
    Array::new(&page, move |runtime: &Runtime| Ok(next(runtime)?.filter(|run| states.admits(run))))
        .answer(daemon, b"[".into())
}

/// List the runs of every agent, oldest first.
///
/// Earlier attempts, subagents and archived agents are among them.
#[utoipa::path(get, path = "/v1/history", tag = "runs", params(HistoryFilter, Page), responses((status = 200, description = "The runs", body = Vec<Run>)))]
async fn all_history(State(daemon): Shared, Paged(filter, page): Paged<HistoryFilter>) -> Result<Response> {
    let open_runs = |runtime: &Runtime| -> Vec<_> {
        let listed = |run| Listed { open: Some(runtime.snapshot(run)), archived: false };
        runtime.runs.tree.records().map(|run| (run.number, listed(run))).collect()
    };
    // The open runs are taken before the closed ones are read and again after, so none that closes meanwhile is missed.
    let (after, open) = daemon.query(|runtime| Ok((first_run(runtime, &page)?, open_runs(runtime)))).await?;
    let mut listed: BTreeMap<_, _> = open.into_iter().map(|(number, _)| (number, Listed::default())).collect();
    listed.extend(
        daemon
            .peek(|runtime| runtime.commits.store.open_numbers())?
            .into_iter()
            .map(|number| (number, Listed::default())),
    );
    let (now, mut pace) = (clock::wall(), Pace::new());
    let mut last = Some((filter.since.map_or(i64::MIN, |since| since.time(now).as_micros()), 0));
    while let Some(place) = last {
        let closed = daemon.peek(|runtime| runtime.commits.store.closed_after(place))?;
        listed.extend(closed.iter().map(|(_, number)| (*number, Listed::default())));
        last = closed.last().copied();
        pace.step().await;
    }
    listed.extend(daemon.peek(open_runs));
    let mut next = runs(listed.split_off(&(after + 1)), Vec::new());
    let wanted = move |runtime: &Runtime| match next(runtime)?.filter(|run| filter.admits(run, now)) {
        Next::Entry(run) if !run.state.is_live() => {
            Ok(Next::Entry(Run { archived: runtime.commits.store.is_archived(&run.name)?, ..run }))
        }
        other => Ok(other),
    };
    Array::new(&page, wanted).answer(daemon, b"[".into())
}

/// List an agent's runs, oldest first.
#[utoipa::path(get, path = "/v1/runs/{ref}/history", tag = "runs", params(Ref), responses((status = 200, description = "Its runs", body = Vec<Run>)))]
async fn history(State(daemon): Shared, target: Ref) -> Result<Response> {
    let name_of = |runtime: &Runtime| match runtime.find_task(target.text())? {
        // A task that has no run may have had some before it was queued again.
        Some(task) if task.run.is_none() => Ok(task.name),
        _ => Ok(runtime.record(target.find(runtime)?)?.name.clone()),
    };
    let name = daemon.query(name_of).await?;
    let numbers = collect(&daemon, &mut Pace::new(), |store, after| store.runs_named(&name, after)).await?;
    let listed = daemon.peek(|runtime| {
        let archived = runtime.commits.store.is_archived(&name)?;
        let open = |id| runtime.runs.tree.node(id).map(|node| runtime.snapshot(&node.record));
        Ok::<_, Error>(numbers.into_iter().map(|(number, id)| (number, Listed { open: open(id), archived })).collect())
    })?;
    Array::new(&Page::default(), runs(listed, Vec::new())).answer(daemon, b"[".into())
}

/// The items of `run`, or of all runs, that come after the number `after` and pass `filter`.
fn items(
    run: Option<RunId>,
    filter: ItemFilter,
    mut after: u64,
) -> impl FnMut(&Runtime) -> Result<Next<Item>> + Send + 'static {
    let (mut numbers, mut more) = (Vec::new().into_iter(), true);
    move |runtime| {
        let store = &runtime.commits.store;
        if more && numbers.len() == 0 {
            numbers = store.item_numbers(run, &filter, after)?.into_iter();
            more = numbers.len() == Store::ITEM_PAGE;
        }
        let Some(number) = numbers.next() else {
            return Ok(Next::End);
        };
        after = number;
        let item = store.item_passing(number, &filter)?.map(|item| runtime.commits.current(item));
        // The number of a deleted item can have gone to another.
        let wanted = |item: &Item| run.is_none_or(|run| item.run == run) && (!filter.open || item.state.is_open());
        Ok(item.filter(wanted).map_or(Next::Nothing, Next::Entry))
    }
}

/// The same for each of `runs` in turn.
fn items_of_each(
    runs: Vec<(u64, RunId)>,
    filter: ItemFilter,
    after: u64,
) -> impl FnMut(&Runtime) -> Result<Next<Item>> + Send + 'static {
    let mut lists = runs.into_iter().map(move |(_, run)| items(Some(run), filter.clone(), after)).peekable();
    move |runtime| match lists.peek_mut().map(|next| next(runtime)).transpose()? {
        Some(Next::End) => Ok(lists.next().map_or(Next::End, |_| Next::Nothing)),
        found => Ok(found.unwrap_or(Next::End)),
    }
}

/// List items, oldest first.
#[utoipa::path(get, path = "/v1/items", tag = "items", params(ItemFilter, OfAgent, Page), responses((status = 200, description = "The items", body = Vec<Item>)))]
async fn list_items(
    State(daemon): Shared,
    caller: Caller,
    Paged((filter, OfAgent { agent }), page): Paged<(ItemFilter, OfAgent)>,
) -> Result<Response> {
    let (run, after) = daemon
        .query(|runtime| {
            let run = filter.run.as_deref().map(|run| runtime.resolve(run, &caller)).transpose()?;
            Ok((run, start_of(&page, |id| Ok(runtime.commits.store.locate_item(id)?.map(|(number, _)| number)))?))
        })
        .await?;
    let Some(agent) = agent else {
        return Array::new(&page, items(run, filter, after)).answer(daemon, b"[".into());
    };
    if run.is_some() {
        return Err(Code::Invalid.error("give `run` or `agent`, and not both"));
    }
    let name = daemon.peek(|runtime| runtime.record(runtime.resolve(&agent, &caller)?).map(|run| run.name.clone()))?;
    let attempts = collect(&daemon, &mut Pace::new(), |store, after| store.runs_named(&name, after)).await?;
    Array::new(&page, items_of_each(attempts, filter, after)).answer(daemon, b"[".into())
}

/// Read one run, with its open items and its processes.
#[utoipa::path(get, path = "/v1/runs/{ref}", tag = "runs", params(Ref), responses((status = 200, description = "The run", body = Run)))]
async fn inspect(State(daemon): Shared, target: Ref) -> Result<Response> {
    let (id, has_streams) = daemon
        .query(|runtime| target.find(runtime).map(|id| (id, runtime.link.holdings.streams(id).next().is_some())))
        .await?;
    // The keeper has the newest counts of input and output. Without it the rest of the answer is still true.
    if has_streams {
        let _ = tokio::time::timeout(COUNTING, daemon.ask(id, |call| Request::Sync { call, run: id }, &[], Vec::new()))
            .await;
    }
    let processes = processes_of(&daemon, id).await?;
    let run = daemon.query(|runtime| {
        let record = runtime.record(id)?;
        let dropped_bytes = Some(crate::logs::dropped_bytes(&runtime.home.logs(id), &record.streams.progress));
        let processes = Some(if record.is_live() || record.draining { processes } else { Vec::new() });
        Ok(Run { dropped_bytes, processes, ..runtime.view(id)? })
    });
    // The items are the object's last field.
    let mut start = serde_json::to_vec(&run.await?).map_err(unwritable)?;
    start.pop();
    start.extend(br#","items":["#);
    let open = items(Some(id), ItemFilter { open: true, ..ItemFilter::default() }, 0);
    Array { end: Some("]}"), ..Array::new(&Page::default(), open) }.answer(daemon, start)
}

/// They are read on another thread: there may be thousands, and reading a process's arguments waits for its memory.
async fn processes_of(daemon: &Daemon, id: RunId) -> Result<Vec<Process>> {
    let (group, main) =
        daemon.peek(|runtime| (runtime.runs.group(id), runtime.runs.tree.live(id).and_then(|run| run.main)));
    if group.is_none() && main.is_none() {
        return Ok(Vec::new());
    }
    let read = move || {
        let mut pids =
            group.map_or(Ok(main.iter().map(|main| main.pid).collect()), |group| group::pids_below(group.dir()))?;
        pids.sort_unstable();
        Ok(pids.into_iter().filter_map(process::describe).map(Process::from).collect())
    };
    off_thread(read).await?.map_err(crate::daemon::auth::unreadable("the run's processes"))
}
