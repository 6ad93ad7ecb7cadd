//! The hooks of Claude Code, Codex and Gemini CLI. Each event starts a new process, with JSON on its stdin.

mod caller;
pub mod decide;
pub(super) mod events;
mod session;

use std::io::{self, Read};

use self::caller::Caller;
use self::decide::{Keys, Question};
pub use self::events::Event;
use super::acp;
use super::agents::{Agent, Decisions};
use super::mirror::{self, Fields, Step};
use crate::api::{Code, Result};
use crate::client::Client;

/// The largest payload that is mirrored.
const PAYLOAD_BYTES: u64 = 64 << 20;
/// The label of every run that `vigil-shell` makes. A hook looks past such a run for its agent.
pub const SHELL_LABEL: &str = "vigil.shell";

/// Records the event on stdin. `client` is called only for an event that vigil mirrors.
/// If the hook `may_decide`, and the event is a question that vigil can answer, this gives it.
pub async fn record(
    agent: Agent,
    may_decide: bool,
    client: impl FnOnce() -> Result<Client>,
) -> Result<Option<Question>> {
    let payload = read_payload()?;
    let hook: Fields = serde_json::from_str(&payload)
        .map_err(|error| Code::Invalid.error(format!("stdin is not a JSON object: {error}")))?;
    let Some(steps) = agent.read(&hook) else {
        return Ok(None);
    };
    let (client, session) = (client()?, (agent.habits().conversation)(&hook).filter(|session| !session.is_empty()));
    let caller = caller::find(&client, agent, session.as_deref()).await?;
    let run = &caller.run;
    if run.labels.contains_key(acp::LABEL) {
        return Ok(None);
    }
    // A first report makes a run idle, so it comes after the turn that it may announce.
    let report = session.as_deref().and_then(|id| session::of(agent, id, &hook, &steps, &caller));
    let (early, late) = if matches!(steps[..], [Step::TurnBegan { .. }]) { (None, report) } else { (report, None) };
    // Without the report, as with an older daemon, the items are still worth having.
    let send = async |report: Option<_>| {
        if let Some(report) = report {
            let _ = client.report_session(&run.id.to_string(), &report).await;
        }
    };
    send(early).await;
    if let (Some((decisions, keys)), [Step::Asked { call, data, .. }]) =
        (may_decide.then(|| answerable(agent, &hook, &caller)).flatten(), &steps[..])
    {
        let approval = mirror::ask(&client, &run.id, session.as_deref(), call, data).await?;
        return Ok(Some(Question { client: client.without_autostart(), approval, decisions, keys }));
    }
    for step in &steps {
        mirror::record(&client, &run.id, session.as_deref(), step).await?;
    }
    send(late).await;
    Ok(None)
}

/// Whether vigil can answer this event, and still leave the user a way to answer in the agent.
fn answerable(agent: Agent, hook: &Fields, caller: &Caller) -> Option<(&'static Decisions, Option<Keys>)> {
    let decisions = agent.habits().decisions.as_ref().filter(|decisions| {
        hook.is("hook_event_name", decisions.event) && (decisions.suffice)(hook, &caller.arguments())
    })?;
    match decisions.instead_of_prompt {
        Some(_) => Some((decisions, Keys::of(caller.process.as_ref()?.pid).ok()?)),
        None => Some((decisions, None)),
    }
}

/// Reads all of stdin, also past the limit, so that the agent's write does not fail.
fn read_payload() -> Result<String> {
    let mut payload = Vec::new();
    let read = io::stdin().take(PAYLOAD_BYTES).read_to_end(&mut payload);
    match read.and_then(|_| io::copy(&mut io::stdin(), &mut io::sink())) {
        Ok(0) => Ok(String::from_utf8_lossy(&payload).into_owned()),
        Ok(_) => Err(Code::TooLarge.error(format!("its JSON is over {} MiB", PAYLOAD_BYTES >> 20))),
        Err(error) => Err(Code::Invalid.error(format!("cannot read stdin: {error}"))),
    }
}
