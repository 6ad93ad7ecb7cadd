//! Whether an agent may be put to sleep, and the launch that wakes it.

use super::tree::Tree;
use super::{Origin, Record};
use crate::adapters::agents;
use crate::api::{Code, Launch, Result, Session};
use crate::lifecycle::State;

pub fn no_conversation(name: &str) -> String {
    format!("{name} has reported no conversation to resume; it needs the hooks of `vigil setup`, and a first prompt")
}

fn conversation(record: &Record) -> Result<&Session> {
    record.session.as_deref().ok_or_else(|| Code::Unsupported.error(no_conversation(&record.name)))
}

/// Says why the run could not be brought back.
pub fn check_resumable(record: &Record) -> Result<()> {
    let why = match record {
        Record { origin: Origin::Tracked, .. } => "vigil did not launch it",
        Record { remove: true, .. } => "--rm deletes it when it ends",
        Record { origin, streams, wrapped, .. }
            if *wrapped || *origin != Origin::Detached && streams.terminal.is_none() =>
        {
            "its streams are its caller's"
        }
        Record { session: Some(session), name, .. } if session.unsaved => {
            return Err(Code::Unsupported.error(format!(
                "{name} could not be resumed, since its transcript is missing or damaged; `vigil stop` ends it for good"
            )));
        }
        _ => return agents::resumed(&record.command, conversation(record)?).map(drop),
    };
    Err(Code::Unsupported.error(format!("{} could not be resumed, since {why}; use `vigil run -d -t`", record.name)))
}

/// Says what the run, or one below it, is still busy with.
pub fn check_idle(tree: &Tree, record: &Record) -> Result<()> {
    let open: usize = tree.subtree(record.id).iter().filter_map(|id| tree.node(*id)).map(|run| run.items.count()).sum();
    let name = &record.name;
    let why = match record.doing().map(|doing| doing.activity) {
        Some(activity) if activity != crate::api::Activity::Idle => {
            format!("{name} is {activity}; `vigil wait {name} --activity idle` returns when it is done")
        }
        _ if open > 0 => format!("{name} has {open} open item(s); see `vigil item ls`"),
        _ if record.session.as_ref().is_some_and(|session| session.background) => {
            format!("{name} has work in the background; to end that too, use `vigil stop`, and later `start --resume`")
        }
        _ => return Ok(()),
    };
    Err(Code::AgentBusy.error(why))
}

/// Says why the run cannot be hibernated now.
pub fn check(tree: &Tree, record: &Record) -> Result<()> {
    if !matches!(record.life.state(), State::Running | State::Paused) || record.life.main_has_ended() {
        return Err(record.not_running("it cannot be hibernated"));
    }
    check_idle(tree, record).and_then(|()| check_resumable(record))
}

/// Makes `launch` continue the conversation of `last`.
pub fn resume(launch: &mut Launch, last: &Record) -> Result<()> {
    // The process and its work in the background are gone, and the transcript is reported anew.
    let session = Session { pid: None, background: false, transcript: None, ..conversation(last)?.clone() };
    agents::resumed(&launch.command, &session)?;
    launch.resume = Some(session);
    Ok(())
}
