//! The hooks of Claude Code, Codex and Gemini CLI. Each event starts a new process, with JSON on its stdin.

mod caller;
mod events;

use std::io::{self, Read};

use serde_json::{Map, Value, json};

pub use self::events::Agent;
use super::acp;
use super::mirror::{self, Fields};
use crate::api::{Code, Result};
use crate::client::Client;
use crate::home;

/// The largest payload that is mirrored.
const PAYLOAD_BYTES: u64 = 64 << 20;
/// The label of every run that `vigil-shell` makes. A hook looks past such a run for its agent.
pub const SHELL_LABEL: &str = "vigil.shell";

/// Records the event on stdin. `client` is called only for an event that vigil mirrors.
pub async fn record(agent: Agent, client: impl FnOnce() -> Result<Client>) -> Result<()> {
    let payload = read_payload()?;
    let hook: Fields = serde_json::from_str(&payload)
        .map_err(|error| Code::Invalid.error(format!("stdin is not a JSON object: {error}")))?;
    let Some(steps) = agent.read(&hook) else {
        return Ok(());
    };
    let client = client()?;
    let run = caller::run(&client, agent).await?;
    if run.labels.contains_key(acp::LABEL) {
        return Ok(());
    }
    let session = hook.text("session_id").filter(|session| !session.is_empty());
    for step in &steps {
        mirror::record(&client, &run.id, session.as_deref(), step).await?;
    }
    Ok(())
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

/// The settings that make `agent` call vigil. The path is absolute, since an agent may give its hooks another `PATH`.
pub fn settings(agent: Agent) -> Result<Value> {
    let binary = std::env::current_exe().ok();
    let quoted = binary.as_deref().and_then(|path| home::command(path.to_str()?));
    let quoted =
        quoted.ok_or_else(|| Code::Unsupported.error("the path of vigil or of its home is unreadable or not UTF-8"))?;
    let entry = json!([{ "hooks": [{ "type": "command", "command": format!("{quoted} hook {agent}") }] }]);
    let hooks: Map<_, _> = agent.events().map(|(event, _)| (event.to_string(), entry.clone())).collect();
    Ok(json!({ "hooks": hooks }))
}
