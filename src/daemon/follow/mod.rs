//! Following an agent where it fires no hook: its transcript during a turn, and its title during an approval.
//!
//! Nothing here is stored. A sign closes only what it is about, so a new daemon simply reads the last part again.

mod changes;
mod titles;
mod transcript;

use std::collections::HashSet;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use self::changes::{Changes, Watched};
use self::titles::Titles;
use super::refusal;
use super::runtime::Runtime;
use super::shared::{Daemon, off_thread};
use crate::adapters::agents::Agent;
use crate::adapters::mirror::{Sign, Which};
use crate::api::{Activity, Code, ItemState, Result, Session};
use crate::backoff::Backoff;
use crate::lifecycle::RunId;
use crate::rules::activity::Doing;

/// A title goes back to "working" after a refusal too. The transcript has this long to say that it was one.
const REFUSAL_LAG: Duration = Duration::from_millis(500);
/// How long a report waits for its transcript, which may be on a disk that hangs.
const READING: Duration = Duration::from_secs(1);

/// The runs that have a task here, and the inotify instance that those share. A daemon with no agent has none.
#[derive(Default)]
pub struct Followers {
    runs: HashSet<RunId>,
    changes: Option<Arc<Changes>>,
}

/// A run's turn or approval, and the conversation that it is in.
#[derive(Clone, PartialEq)]
struct Busy {
    doing: Doing,
    agent: Agent,
    session: Session,
}

/// None while there is nothing to follow. An error means that there never will be.
fn busy(runtime: &Runtime, id: RunId) -> Result<Option<Busy>> {
    let record = runtime.runs.tree.get(id).filter(|record| record.can_act());
    let record = record.ok_or_else(|| Code::NotRunning.error("the run has ended"))?;
    let doing = record.doing().filter(|doing| doing.activity != Activity::Idle);
    Ok(doing.zip(record.session.as_deref()).and_then(|(doing, session)| {
        Some(Busy { doing, agent: session.agent.parse().ok()?, session: session.clone() })
    }))
}

/// Follows every run that an earlier daemon left in a conversation.
pub fn attend(daemon: &Arc<Daemon>) {
    let ids: Vec<_> = daemon.peek(|runtime| {
        runtime.runs.tree.live_records().filter(|record| record.session.is_some()).map(|record| record.id).collect()
    });
    ids.into_iter().for_each(|id| begin(daemon, id));
}

/// Follows a run until it ends, unless that is done already.
pub fn begin(daemon: &Arc<Daemon>, id: RunId) {
    if !daemon.change(|runtime| runtime.runs.followers.runs.insert(id)) {
        return;
    }
    let daemon = daemon.clone();
    tokio::spawn(async move {
        let mut backoff = Backoff::between(Duration::from_millis(100), Duration::from_secs(30));
        while let Ok(now) = daemon.until(id, |runtime| busy(runtime, id)).await {
            let changed = daemon.until(id, |runtime| Ok((busy(runtime, id)?.as_ref() != Some(&now)).then_some(())));
            let following = async {
                loop {
                    let Err(error) = follow(&daemon, id, &now).await;
                    tracing::warn!(run = %id, %error, "cannot follow its agent, and will try again");
                    backoff.pause().await;
                }
            };
            tokio::select! {
                biased;
                changed = changed => if changed.is_err() { break },
                () = following => {}
            }
        }
        daemon.change(|runtime| runtime.runs.followers.runs.remove(&id));
    });
}

/// Takes in what the transcript says of an open approval by now.
pub async fn catch_up(daemon: &Daemon, id: RunId) {
    let now = daemon.peek(|runtime| busy(runtime, id)).ok().flatten();
    if let Some(now) = now.filter(|now| now.doing.activity == Activity::Waiting) {
        // The task that follows the run meets the same failure, and reports it.
        let _ = tokio::time::timeout(READING, read_transcript(daemon, id, &now, None)).await;
    }
}

/// Acts on the lines from `offset` on, or on the last ones, and gives the offset of the next.
async fn read_transcript(daemon: &Daemon, id: RunId, now: &Busy, offset: Option<u64>) -> Result<Option<u64>> {
    let Some(path) = now.session.transcript.clone() else {
        return Ok(None);
    };
    let meaning = now.agent.habits().transcript;
    let (signs, offset) = off_thread(move || transcript::read(path.as_ref(), offset, meaning))
        .await?
        .map_err(|error| refusal("read its transcript", &error))?;
    daemon.command(|runtime| runtime.follow_signs(id, &now.session.id, &signs)).await?;
    Ok(Some(offset))
}

async fn watch(daemon: &Daemon, path: Option<&Path>) -> Result<Option<Watched>> {
    let Some(path) = path else {
        return Ok(None);
    };
    let failed = |error: io::Error| refusal(&format!("watch {}", path.display()), &error);
    let changes = daemon.change(|runtime| match &mut runtime.runs.followers.changes {
        Some(changes) => Ok(changes.clone()),
        none => Changes::start().map(|changes| none.insert(changes).clone()),
    });
    let (changes, path) = (changes.map_err(failed)?, path.to_owned());
    off_thread(move || changes.watch(&path)).await?.map(Some).map_err(failed)
}

/// Returns only if something fails.
async fn follow(daemon: &Daemon, id: RunId, now: &Busy) -> Result<std::convert::Infallible> {
    let path = now.session.transcript.as_ref().map(AsRef::<Path>::as_ref);
    let logs = daemon.peek(|runtime| runtime.home.logs(id));
    let meaning = now.agent.habits().title.filter(|_| now.doing.activity == Activity::Waiting && logs.exists());
    let mut titles = meaning.map(|meaning| Titles::since(logs.clone(), now.doing.since, meaning));
    let mut output = watch(daemon, titles.is_some().then_some(&logs)).await?;
    let (mut lines, mut offset, mut settled_at) = (None, None, None);
    loop {
        // The file may not have been there, or may have been replaced. Changes from here on are not missed.
        if lines.as_ref().is_none_or(Watched::is_stale) {
            (lines, offset) = (watch(daemon, path).await?, None);
        }
        offset = read_transcript(daemon, id, now, offset).await?;
        loop {
            let resumed = titles.as_mut().map(Titles::resumed_at).transpose();
            let resumed = resumed.map_err(|error| refusal("read its output", &error))?.flatten();
            settled_at = resumed.map(|_| settled_at.unwrap_or_else(|| Instant::now() + REFUSAL_LAG));
            tokio::select! {
                biased;
                () = Watched::changed(lines.as_mut()) => break,
                () = sleep_until(settled_at.unwrap_or_else(Instant::now)), if settled_at.is_some() => {
                    let allowed = Vec::from_iter(resumed.map(|at| Sign::Answered(Which::OpenAt(at), ItemState::Allowed)));
                    offset = read_transcript(daemon, id, now, offset).await?;
                    daemon.command(|runtime| runtime.follow_signs(id, &now.session.id, &allowed)).await?;
                    titles.iter_mut().for_each(Titles::forget);
                }
                () = Watched::changed(output.as_mut()) => tokio::task::yield_now().await,
            }
        }
    }
}
