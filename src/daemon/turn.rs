//! `stop --turn`: ending what a turn started, and leaving its agent.

use std::collections::HashSet;
use std::io;
use std::time::Duration;

use tokio::io::Interest;
use tokio::time::{Instant, timeout_at};

use super::api::control::stopped;
use super::auth::{Caller, Peer, unreadable};
use super::runtime::Runtime;
use super::shared::{Daemon, Pace, off_thread};
use crate::api::{Code, Item, ItemFilter, ItemKind, ItemState, Result, Run, Signal, Stop};
use crate::lifecycle::{Identity, RunId, Then};
use crate::linux::cgroup::group::Group;
use crate::linux::{clock, process, reactor};
use crate::rules::turn::{Mark, Member, started_between};

/// The point `ago` before now. Only for the present is the order within a tick known.
pub fn mark(ago: Duration) -> Mark {
    let last_pid = ago.is_zero().then(process::last_pid).flatten();
    Mark { tick: Identity::alive_at(0, clock::since_boot().saturating_sub(ago.as_nanos() as u64)).born_by, last_pid }
}

/// What is to be ended.
struct Plan {
    group: Group,
    began: Mark,
    asked: Mark,
    grace: Duration,
    subagents: Vec<RunId>,
    /// The main process, the caller, and the clients that still have to report on subagents.
    spared: HashSet<u32>,
}

/// The open turns, or else the last one if it was cut short: a host cancels a turn first, and then clears up.
fn turns_to_stop(runtime: &Runtime, id: RunId, name: &str) -> Result<Vec<Item>> {
    let turns = |open| ItemFilter { kind: Some(ItemKind::Turn), open, ..ItemFilter::default() };
    let store = &runtime.commits.store;
    let (mut open, mut after) = (Vec::new(), 0);
    loop {
        let numbers = store.item_numbers(Some(id), &turns(true), after)?;
        let Some(last) = numbers.last() else { break };
        after = *last;
        for number in numbers {
            open.extend(store.item_passing(number, &turns(true))?.map(|turn| runtime.commits.current(turn)));
        }
    }
    open.retain(|turn| turn.state.is_open());
    if !open.is_empty() {
        return Ok(open);
    }
    let last = store.last_turn(id)?.map(|turn| runtime.commits.current(turn)).ok_or_else(|| {
        Code::NotFound.error(format!("{name} has reported no turn; it needs hooks, or a protocol that vigil mirrors"))
    })?;
    Ok(Vec::from_iter((last.state != ItemState::Completed).then_some(last)))
}

/// Records the turn's end, and begins to stop its subagents. None if there is nothing to end.
fn begin(runtime: &mut Runtime, id: RunId, stop: &Stop, caller: &Caller) -> Result<Option<Plan>> {
    runtime.commit()?;
    let record = runtime.record(id)?.into_owned();
    if !record.is_live() {
        return Ok(None);
    }
    let group = runtime.runs.group(id).ok_or_else(|| {
        Code::Unsupported.error(format!("{} is only tracked, so its commands are in no cgroup", record.name))
    })?;
    let turns = turns_to_stop(runtime, id, &record.name)?;
    let Some(first) = turns.first() else {
        return Ok(None);
    };
    let noted = runtime.runs.resources(id).and_then(|run| run.turn.clone()).filter(|(turn, _)| *turn == first.id);
    let ago = Duration::from_micros((clock::wall().as_micros() - first.started_at.as_micros()).max(1) as u64);
    let (began, asked) = (noted.map_or_else(|| mark(ago), |(_, began)| began), mark(Duration::ZERO));

    let result =
        stop.reason.as_ref().and_then(|reason| serde_json::json!({ "reason": reason }).to_string().parse().ok());
    for turn in turns.iter().filter(|turn| turn.state.is_open()) {
        runtime.end_item(&turn.id, Some(turn.state.abandoned(turn.kind)), result.clone())?;
    }
    let tree = &runtime.runs.tree;
    let children: Vec<_> = tree.children(id).into_iter().filter_map(|child| tree.live(child)).collect();
    let clients = children.iter().filter_map(|child| child.client);
    let mut spared: HashSet<_> = clients.chain(record.main).map(|process| process.pid).collect();
    if let Peer::Process(pid, _) = caller.peer {
        spared.insert(pid);
    }
    let subagents = children.iter().filter(|child| !child.background && child.life.started.wall >= first.started_at);
    let subagents: Vec<_> = subagents.map(|child| child.id).collect();
    let grace = stop.grace.unwrap_or(record.life.policy.grace);
    let each = Stop { grace: Some(grace), reason: stop.reason.clone(), ..Stop::default() };
    subagents.iter().try_for_each(|child| runtime.stop(*child, &each, Then::Stay))?;
    Ok(Some(Plan { group, began, asked, grace: grace.0, subagents, spared }))
}

impl Plan {
    /// The turn's processes that live now.
    async fn survivors(&self) -> Result<Vec<Identity>> {
        let (group, began, asked) = (Group::at(self.group.dir()), self.began, self.asked);
        let read = move || {
            let mut members = Vec::new();
            for pid in group.own_pids()? {
                members.extend(process::stat(pid)?.map(|stat| Member {
                    pid,
                    parent: stat.ppid as u32,
                    tick: stat.starttime,
                }));
            }
            Ok(started_between(&members, began, asked))
        };
        let found = off_thread(read).await?.map_err(unreadable("the run's processes"))?;
        let doomed = found.into_iter().filter(|member| !self.spared.contains(&member.pid));
        Ok(doomed.map(|member| Identity { pid: member.pid, born_by: member.tick }).collect())
    }

    fn signal(&self, process: Identity, signals: &[Signal]) -> io::Result<()> {
        match process.open()? {
            // The pid may have been reused since it was listed.
            Some(pidfd) if self.group.holds(process.pid)? => {
                signals.iter().try_for_each(|signal| pidfd.signal(*signal))
            }
            _ => Ok(()),
        }
    }

    /// TERM, the grace, then KILL, until none is left. Each round also finds what the last one's processes forked.
    async fn end_processes(&self, daemon: &Daemon) -> Result<()> {
        let (kill_at, mut pace) = (Instant::now() + self.grace, Pace::new());
        let _lease = daemon.peek(|runtime| runtime.descriptors.count(2));
        loop {
            let (survivors, kills) = (self.survivors().await?, Instant::now() >= kill_at);
            if survivors.is_empty() {
                return Ok(());
            }
            let mut refused = Ok(());
            for process in &survivors {
                let sent = self.signal(*process, if kills { &[Signal::KILL] } else { &[Signal::TERM, Signal::CONT] });
                refused = refused
                    .and(sent.map_err(|error| super::refusal(&format!("signal process {}", process.pid), &error)));
                pace.step().await;
            }
            if kills {
                refused?;
                daemon.unless_leaving(all_ended(&survivors)).await??;
            } else {
                daemon.unless_leaving(timeout_at(kill_at, all_ended(&survivors))).await?.unwrap_or(Ok(()))?;
            }
        }
    }
}

/// One at a time, so that a turn with thousands of processes takes no more descriptors than one with a few.
async fn all_ended(processes: &[Identity]) -> Result<()> {
    for process in processes {
        let ended = async {
            if let Some(pidfd) = process.open()? {
                reactor::register(pidfd, Interest::READABLE)?.readable().await?.retain_ready();
            }
            Ok(())
        };
        ended.await.map_err(unreadable("a process of the turn"))?;
    }
    Ok(())
}

/// Gives the run once the turn's processes and subagents are gone.
pub async fn stop(daemon: &Daemon, id: RunId, stop: &Stop, caller: &Caller) -> Result<Run> {
    if let Some(plan) = daemon.command(|runtime| begin(runtime, id, stop, caller)).await? {
        plan.end_processes(daemon).await?;
        for child in plan.subagents {
            match stopped(daemon, child, &Stop::default()).await {
                // One that was launched with `remove` is deleted at its end.
                Err(error) if error.code != Code::NotFound => return Err(error),
                _ => {}
            }
        }
    }
    daemon.query(|runtime| runtime.view(id)).await
}
