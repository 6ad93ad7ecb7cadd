//! The parts of hook payloads that the agents have in common. Each agent's own file says which events it has.

use serde_json::Value;

use crate::adapters::mirror::{Call, Fields, ItemEnd, Step, brief};
use crate::api::ItemState::{Allowed, Completed, Failed};

/// An event's name, and what its payload says.
pub type Event = (&'static str, fn(&Fields) -> Vec<Step>);

fn turn_id(hook: &Fields) -> Option<String> {
    hook.text("turn_id").or_else(|| hook.text("prompt_id"))
}

/// A subagent's own prompts and stops carry its parent's session, and say nothing of its parent's turn.
fn on_main_thread(hook: &Fields, step: Step) -> Vec<Step> {
    if hook.text("agent_id").is_some() { Vec::new() } else { vec![step] }
}

pub fn prompt(hook: &Fields) -> Vec<Step> {
    on_main_thread(hook, Step::TurnBegan { id: turn_id(hook), prompt: hook.text("prompt").unwrap_or_default() })
}

pub fn end_turn(hook: &Fields, end: ItemEnd) -> Vec<Step> {
    on_main_thread(hook, Step::TurnEnded { id: turn_id(hook), end })
}

fn last_message(hook: &Fields) -> ItemEnd {
    ItemEnd::with(Completed, "message", hook.value("last_assistant_message"))
}

pub fn stop(hook: &Fields) -> Vec<Step> {
    end_turn(hook, last_message(hook))
}

pub fn call(hook: &Fields) -> Call {
    let tool = hook.text("tool_name");
    let input = brief(hook.value("tool_input"));
    let fields = ["command", "file_path", "path", "pattern", "url", "query", "description"];
    let subject = fields.iter().find_map(|field| input[field].as_str());
    let title = tool.as_deref().into_iter().chain(subject).collect::<Vec<_>>().join(": ");
    Call { id: hook.text("tool_use_id"), tool, title, input, subagent: hook.text("agent_id") }
}

pub fn before_tool(hook: &Fields) -> Vec<Step> {
    vec![Step::ToolOpened { call: call(hook), pending: false }]
}

pub fn permission_request(hook: &Fields) -> Vec<Step> {
    vec![Step::Asked { id: None, call: call(hook), data: Value::Null }]
}

/// The call ran, so whoever was asked allowed it.
pub fn ran(hook: &Fields, end: ItemEnd) -> Step {
    Step::ToolEnded { call: call(hook), end, verdict: Some(Allowed) }
}

pub fn after_tool(hook: &Fields) -> Vec<Step> {
    let error = hook.object("tool_response").value("error");
    vec![ran(hook, if error.is_null() { Completed.into() } else { ItemEnd::with(Failed, "error", error) })]
}

pub fn subagent_start(hook: &Fields) -> Vec<Step> {
    let title = hook.text("agent_type").unwrap_or_default();
    Vec::from_iter(hook.text("agent_id").map(|id| Step::SubagentBegan { id, title, background: false }))
}

pub fn subagent_stop(hook: &Fields) -> Vec<Step> {
    Vec::from_iter(hook.text("agent_id").map(|id| Step::SubagentEnded { id, end: last_message(hook) }))
}
