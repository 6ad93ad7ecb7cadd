//! What the messages of the Agent Client Protocol, version 1, mean.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::adapters::mirror::{Call, Fields, ItemEnd, Step, brief};
use crate::api::ItemState::{Allowed, Completed, Denied, Expired, Failed, Interrupted};
use crate::api::limits;

/// Who wrote a message. Each side numbers its own requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Editor,
    Agent,
}

/// A request whose answer matters.
#[derive(Debug)]
enum Awaited {
    Prompt {
        turn: String,
    },
    /// `options` maps each option's id to its kind.
    Permission {
        approval: String,
        options: HashMap<String, String>,
    },
    /// Until it is answered, the agent replays the session's past.
    Load,
    Close,
}

/// Follows both directions of one connection.
#[derive(Debug, Default)]
pub struct Conversation {
    /// By who will answer and the request's id: its session, and what it is.
    awaited: HashMap<(Side, String), (String, Awaited)>,
    /// Makes ids for turns and approvals, since a request's id may be used again.
    requests: u64,
}

impl Conversation {
    /// Makes the next ids from the numbers after this one.
    pub fn count_from(&mut self, number: u64) {
        self.requests = number;
    }

    /// What one line says, each step with its session.
    pub fn read(&mut self, from: Side, line: &[u8]) -> Vec<(String, Step)> {
        let messages = serde_json::from_slice::<Fields>(line).map(|message| vec![message]);
        let mut steps = Vec::new();
        for message in messages.or_else(|_| serde_json::from_slice(line)).unwrap_or_default() {
            let said = match message.text("method") {
                Some(method) => self.request(from, &method, &message),
                None => self.response(from, &message),
            };
            if let Some((session, said)) = said {
                steps.extend(said.into_iter().map(|step| (session.clone(), step)));
            }
        }
        steps
    }

    fn request(&mut self, from: Side, method: &str, message: &Fields) -> Option<(String, Vec<Step>)> {
        let params = message.object("params");
        let session = params.text("sessionId")?;
        let (answerer, awaited, steps) = match (from, method) {
            (Side::Agent, "session/update") => {
                let steps = tool_update(&params.object("update")).filter(|_| !self.is_loading(&session))?;
                return Some((session, steps));
            }
            (Side::Editor, "session/prompt") => {
                let turn = self.next_id("turn");
                let texts: Vec<_> = params.objects("prompt").iter().filter_map(|block| block.text("text")).collect();
                let step = Step::TurnBegan { id: Some(turn.clone()), prompt: texts.join("\n") };
                (Side::Agent, Awaited::Prompt { turn }, vec![step])
            }
            (Side::Agent, "session/request_permission") => {
                let (awaited, steps) = permission(self.next_id("approval"), &params);
                (Side::Editor, awaited, steps)
            }
            (Side::Editor, "session/load") => (Side::Agent, Awaited::Load, Vec::new()),
            (Side::Editor, "session/close") => (Side::Agent, Awaited::Close, Vec::new()),
            _ => return None,
        };
        if !message.has("id") || self.awaited.len() >= limits::OPEN_ITEMS {
            return None;
        }
        self.awaited.insert((answerer, message.value("id").to_string()), (session.clone(), awaited));
        Some((session, steps))
    }

    fn response(&mut self, from: Side, message: &Fields) -> Option<(String, Vec<Step>)> {
        let (session, awaited) = self.awaited.remove(&(from, message.value("id").to_string()))?;
        let (result, error) = (message.object("result"), message.value("error"));
        let step = match awaited {
            Awaited::Prompt { turn } => Step::TurnEnded { id: Some(turn), end: turn_end(&result, error) },
            Awaited::Permission { approval, options } => {
                let outcome = result.object("outcome");
                let state = match outcome.text("optionId").and_then(|id| options.get(&id)).map(String::as_str) {
                    Some("allow_once" | "allow_always") => Allowed,
                    Some("reject_once" | "reject_always") => Denied,
                    _ => Expired,
                };
                Step::Answered { id: approval, end: ItemEnd::with(state, "option", outcome.value("optionId")) }
            }
            Awaited::Close if error.is_null() => Step::SessionEnded,
            Awaited::Close | Awaited::Load => return None,
        };
        Some((session, vec![step]))
    }

    fn is_loading(&self, session: &str) -> bool {
        self.awaited.values().any(|(of, awaited)| of == session && matches!(awaited, Awaited::Load))
    }

    fn next_id(&mut self, kind: &str) -> String {
        self.requests += 1;
        format!("acp-{kind}-{}", self.requests)
    }
}

fn turn_end(result: &Fields, error: Value) -> ItemEnd {
    if !error.is_null() {
        return ItemEnd::with(Failed, "error", error);
    }
    let state = match result.text("stopReason").as_deref() {
        Some("cancelled") => Interrupted,
        Some("refusal") => Failed,
        _ => Completed,
    };
    ItemEnd::with(state, "stop_reason", result.value("stopReason"))
}

fn call(tool: &Fields) -> Option<Call> {
    Some(Call {
        id: Some(tool.text("toolCallId")?),
        tool: tool.text("kind"),
        title: tool.text("title").unwrap_or_default(),
        input: brief(tool.value("rawInput")),
        subagent: None,
    })
}

fn tool_update(update: &Fields) -> Option<Vec<Step>> {
    let (call, status) = (call(update)?, update.text("status"));
    let pending = matches!(status.as_deref(), None | Some("pending"));
    let opened = match update.text("sessionUpdate")?.as_str() {
        "tool_call" => Some(Step::ToolOpened { call: call.clone(), pending }),
        "tool_call_update" => None,
        _ => return None,
    };
    let changed = match status.as_deref() {
        Some("in_progress") => Some(Step::ToolBegan(call)),
        Some("completed") => Some(Step::ToolEnded { call, end: Completed.into(), verdict: None }),
        Some("failed") => Some(Step::ToolEnded { call, end: Failed.into(), verdict: None }),
        _ => None,
    };
    Some(opened.into_iter().chain(changed).collect())
}

/// An agent may ask about a call that it has not announced.
fn permission(approval: String, params: &Fields) -> (Awaited, Vec<Step>) {
    let call = call(&params.object("toolCall"));
    let opened = call.clone().map(|call| Step::ToolOpened { call, pending: true });
    let data = json!({ "options": brief(params.value("options")) });
    let asked = Step::Asked { id: Some(approval.clone()), call: call.unwrap_or_default(), data };
    let options = params.objects("options");
    let options = options.iter().filter_map(|option| option.text("optionId").zip(option.text("kind"))).collect();
    (Awaited::Permission { approval, options }, opened.into_iter().chain([asked]).collect())
}
