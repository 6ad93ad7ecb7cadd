//! What the messages of Codex's app-server mean. A thread is a session.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::acp::Side;
use super::mirror::{Call, Fields, ItemEnd, Step, brief};
use crate::api::ItemState::{self, Allowed, Cancelled, Completed, Denied, Expired, Failed, Interrupted};
use crate::api::limits;

/// Follows both directions of one connection.
#[derive(Debug, Default)]
pub struct Conversation {
    /// For each thread, the prompt whose turn has not begun yet.
    prompts: HashMap<String, String>,
    /// The thread of each open approval, by its request's id.
    approvals: HashMap<String, String>,
}

impl Conversation {
    /// What one line says, each step with its session.
    pub fn read(&mut self, from: Side, line: &[u8]) -> Vec<(String, Step)> {
        let message: Fields = serde_json::from_slice(line).unwrap_or_default();
        let said = match (message.text("method"), from) {
            (Some(method), _) => self.request(from, &method, &message),
            (None, Side::Editor) => self.close_approval(&message.value("id"), verdict(&message.object("result"))),
            (None, Side::Agent) => None,
        };
        said.into_iter().collect()
    }

    fn request(&mut self, from: Side, method: &str, message: &Fields) -> Option<(String, Step)> {
        let params = message.object("params");
        let (thread, turn, item) = (params.text("threadId")?, params.object("turn"), params.object("item"));
        let step = match (from, method) {
            (Side::Editor, "turn/start") if self.prompts.len() < limits::OPEN_ITEMS => {
                let texts: Vec<_> = params.objects("input").iter().filter_map(|part| part.text("text")).collect();
                self.prompts.insert(thread, texts.join("\n"));
                return None;
            }
            (Side::Editor, _) => return None,
            (_, "turn/started") => {
                Step::TurnBegan { id: turn.text("id"), prompt: self.prompts.remove(&thread).unwrap_or_default() }
            }
            (_, "turn/completed") => {
                let end = ItemEnd::with(outcome(&turn), "error", turn.value("error"));
                Step::TurnEnded { id: turn.text("id"), end }
            }
            (_, "item/started") => Step::ToolOpened { call: call(&item)?, pending: false },
            (_, "item/completed") => {
                let end = ItemEnd::with(outcome(&item), "exit_code", item.value("exitCode"));
                Step::ToolEnded { call: call(&item)?, end, verdict: None }
            }
            (_, "serverRequest/resolved") => return self.close_approval(&params.value("requestId"), Expired.into()),
            (_, "thread/closed") => Step::SessionEnded,
            _ if asks_the_user(method) && message.has("id") && self.approvals.len() < limits::OPEN_ITEMS => {
                let id = approval_id(&message.value("id"));
                self.approvals.insert(id.clone(), thread.clone()).is_none().then_some(())?;
                let title = ["command", "reason", "message"].into_iter().find_map(|name| params.text(name));
                let call = Call { id: params.text("itemId"), title: title.unwrap_or_default(), ..Call::default() };
                Step::Asked {
                    id: Some(id),
                    call,
                    data: json!({ "method": method, "params": brief(message.value("params")) }),
                }
            }
            _ => return None,
        };
        Some((thread, step))
    }

    fn close_approval(&mut self, request: &Value, end: ItemEnd) -> Option<(String, Step)> {
        let (id, thread) = self.approvals.remove_entry(&approval_id(request))?;
        Some((thread, Step::Answered { id, end }))
    }
}

fn asks_the_user(method: &str) -> bool {
    method.ends_with("/requestApproval")
        || matches!(method, "item/tool/requestUserInput" | "mcpServer/elicitation/request")
}

/// Codex numbers its requests for as long as it runs.
fn approval_id(request: &Value) -> String {
    format!("codex-approval-{request}")
}

fn verdict(result: &Fields) -> ItemEnd {
    let decision = if result.has("action") { result.value("action") } else { result.value("decision") };
    let grants = |name| result.value(name).as_object().is_some_and(|given| given.values().any(|one| !one.is_null()));
    let blocks_host = decision["applyNetworkPolicyAmendment"]["network_policy_amendment"]["action"] == "deny";
    let state = match decision.as_str() {
        Some("accept" | "acceptForSession") => Allowed,
        Some("decline" | "cancel") => Denied,
        _ if blocks_host => Denied,
        _ if decision.is_object() || grants("permissions") || grants("answers") => Allowed,
        _ if result.has("permissions") || result.has("answers") => Denied,
        _ => Expired,
    };
    ItemEnd::with(state, "decision", decision)
}

fn outcome(of: &Fields) -> ItemState {
    match of.text("status").as_deref() {
        Some("failed") => Failed,
        Some("interrupted") => Interrupted,
        Some("declined") => Cancelled,
        _ => Completed,
    }
}

/// None for an item that is only talk.
fn call(item: &Fields) -> Option<Call> {
    let kind = item.text("type")?;
    let (title, input) = match kind.as_str() {
        "commandExecution" => {
            (item.text("command"), json!({ "command": item.value("command"), "cwd": item.value("cwd") }))
        }
        "fileChange" => {
            let paths: Vec<_> = item.objects("changes").iter().filter_map(|change| change.text("path")).collect();
            (Some(paths.join(" ")), json!({ "paths": paths }))
        }
        "mcpToolCall" | "dynamicToolCall" => (item.text("tool"), item.value("arguments")),
        "collabAgentToolCall" => (item.text("tool"), json!({ "prompt": item.value("prompt") })),
        "webSearch" => (item.text("query"), json!({ "query": item.value("query") })),
        _ => return None,
    };
    let (id, title) = (Some(item.text("id")?), title.unwrap_or_default());
    Some(Call { id, tool: Some(kind), title, input: brief(input), subagent: None })
}
