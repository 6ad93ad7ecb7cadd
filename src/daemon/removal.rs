//! Runs that were launched with `remove`. Each is deleted once it has ended and nobody waits for an answer about it.
//!
//! The database counts such a run as open for as long as it has it, so a new daemon finishes what the last could not.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::io::Interest;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::runtime::Runtime;
use super::shared::Daemon;
use super::{failed, prune};
use crate::api::{Code, Pruned, Result};
use crate::backoff::Backoff;
use crate::lifecycle::RunId;
use crate::linux::reactor;

/// How long a new daemon keeps such runs for its predecessor's clients. One that repeated its launch after the run
/// and its idempotency key had gone would run the command twice.
const RECONNECTING: Duration = Duration::from_secs(10);
/// How long a request to delete one waits for the other requests about it.
const LAST_ANSWERS: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Removals {
    holds: HashMap<RunId, watch::Sender<()>>,
    /// Those that no task attends yet.
    new: Vec<RunId>,
    added: Arc<Notify>,
    /// The runs that are kept for the last daemon's clients, and until when.
    kept: HashMap<RunId, Hold>,
    kept_until: Option<Instant>,
}

/// Keeps a run from being deleted at its end, until it is dropped.
#[derive(Clone)]
pub struct Hold(#[expect(dead_code)] Option<watch::Receiver<()>>);

impl Removals {
    pub fn add(&mut self, id: RunId) {
        self.holds.insert(id, watch::Sender::new(()));
        self.new.push(id);
        self.added.notify_one();
    }

    /// Whether this daemon still has every such run that its predecessor left.
    pub fn keeps_all(&self) -> bool {
        self.kept_until.is_some_and(|until| Instant::now() < until)
    }

    /// The run's client has come back and been answered.
    pub fn stop_keeping(&mut self, id: RunId) {
        self.kept.remove(&id);
    }

    pub fn hold(&self, id: RunId) -> Hold {
        Hold(self.holds.get(&id).map(watch::Sender::subscribe))
    }
}

/// Gives each such run a task. Call it before any request is served.
pub fn attend(daemon: &Arc<Daemon>) {
    let spawn_new = |daemon: &Arc<Daemon>| {
        let new = daemon.change(|runtime| std::mem::take(&mut runtime.runs.removals.new));
        new.iter().for_each(|id| drop(tokio::spawn(remove_in_time(daemon.clone(), *id))));
        new
    };
    let (daemon, recovered) = (daemon.clone(), spawn_new(daemon));
    let added = daemon.change(|runtime| {
        let removals = &mut runtime.runs.removals;
        removals.kept = recovered.iter().map(|id| (*id, removals.hold(*id))).collect();
        removals.kept_until = Some(Instant::now() + RECONNECTING);
        removals.added.clone()
    });
    if !recovered.is_empty() {
        let daemon = daemon.clone();
        tokio::spawn(async move {
            sleep(RECONNECTING).await;
            daemon.change(|runtime| runtime.runs.removals.kept.clear());
        });
    }
    tokio::spawn(async move {
        loop {
            added.notified().await;
            spawn_new(&daemon);
        }
    });
}

async fn remove_in_time(daemon: Arc<Daemon>, id: RunId) {
    let mut backoff = Backoff::between(Duration::from_millis(100), Duration::from_secs(30));
    while let Err(error) = remove_once_over(&daemon, id).await {
        match error.code {
            Code::DaemonUnreachable => return,
            Code::NotFound => break,
            _ => tracing::warn!(run = %id, %error, "cannot delete it, and will try again"),
        }
        backoff.pause().await;
    }
    daemon.change(|runtime| runtime.runs.removals.holds.remove(&id));
}

async fn remove_once_over(daemon: &Daemon, id: RunId) -> Result<Pruned> {
    let is_over = |runtime: &Runtime| {
        runtime.runs.tree.get(id).is_none_or(|run| !run.is_open() && runtime.is_recorded(id) && !runtime.is_held(id))
    };
    daemon.until(id, |runtime| Ok(is_over(runtime).then_some(()))).await?;
    // A foreground client asks about its run until it exits.
    if let Some(client) = daemon.peek(|runtime| runtime.record(id).map(|record| record.client))? {
        let _lease = daemon.peek(|runtime| runtime.descriptors.count(1));
        let watched =
            client.open().and_then(|pidfd| pidfd.map(|pidfd| reactor::register(pidfd, Interest::READABLE)).transpose());
        if let Some(client) = watched.map_err(failed("watch its client"))? {
            client.readable().await.map_err(failed("watch its client"))?.retain_ready();
        }
    }
    released(daemon, id).await;
    prune::remove(daemon, id, true).await
}

/// Deletes one run now, unless it was launched with `remove` and other requests still hold it.
pub async fn remove_only(daemon: &Daemon, id: RunId) -> Result<Pruned> {
    daemon.peek(|runtime| runtime.record(id)?.check_ended())?;
    let held = |_| Code::AgentBusy.error(format!("run {id} is still being read, and is deleted after that"));
    timeout(LAST_ANSWERS, released(daemon, id)).await.map_err(held)?;
    prune::remove(daemon, id, true).await
}

async fn released(daemon: &Daemon, id: RunId) {
    if let Some(holds) = daemon.peek(|runtime| runtime.runs.removals.holds.get(&id).cloned()) {
        holds.closed().await;
    }
}
