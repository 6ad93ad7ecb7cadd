//! Telling vigil which conversation a run's agent is in.

use super::caller::Caller;
use crate::adapters::agents::Agent;
use crate::adapters::mirror::{Fields, Step};
use crate::api::{Session, Text};
use crate::linux::process::describe;

/// What to report after this hook, if anything.
pub fn of(agent: Agent, id: &str, hook: &Fields, steps: &[Step], caller: &Caller) -> Option<Session> {
    let (known, pid) = (caller.run.session.as_ref(), caller.process.as_ref().map(|process| process.pid));
    // An agent that another one launched is in the same run, but its conversation is not the run's.
    let is_nested =
        known.and_then(|known| known.pid).is_some_and(|first| Some(first) != pid && describe(first).is_some());
    if is_nested || hook.text("agent_id").is_some() || steps.contains(&Step::SessionEnded) {
        return None;
    }
    let same = known.filter(|known| known.id == id);
    let path = |name| hook.text(name).filter(|path| path.starts_with('/')).map(Text::from);
    let is_start = hook.is("hook_event_name", "SessionStart");
    let listed = steps.iter().find_map(|step| if let Step::StillWorking(ids) = step { Some(ids) } else { None });
    let session = Session {
        // The agent's directory follows its commands' `cd`, and it files a conversation under the first.
        directory: same.and_then(|same| same.directory.clone()).or_else(|| path("cwd")),
        transcript: path("transcript_path"),
        pid,
        empty: is_start && same.map_or(hook.is("source", "startup") || hook.is("source", "clear"), |same| same.empty),
        background: listed.map_or(same.is_some_and(|same| same.background), |ids| !ids.is_empty()),
        // At a start there is nothing to lose, or the agent has just loaded it.
        unsaved: !is_start && (agent.habits().is_unsaved)(hook),
        ..Session::new(agent.to_string(), id)
    };
    // The report also has the daemon read the transcript, where a refusal stands before the hook that it causes.
    let ends_turn = steps.iter().any(|step| matches!(step, Step::TurnEnded { .. }));
    (known != Some(&session) || ends_turn && caller.run.activity == Some(crate::api::Activity::Waiting))
        .then_some(session)
}
