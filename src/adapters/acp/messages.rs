//! What the messages of the Agent Client Protocol mean, in version 1 and in the draft of version 2.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use crate::adapters::mirror::{Call, Fields, ItemEnd, Step, brief};
use crate::api::ItemState::{Allowed, Cancelled, Completed, Denied, Expired, Failed, Interrupted};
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
    Initialize,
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
    /// What the agent answered to `initialize`. Until then it is taken to be 1.
    version: Option<u64>,
    /// In version 2 a prompt is answered as soon as it is accepted. These sessions have not been idle since.
    working: HashSet<String>,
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
            // A later version may give the same messages another meaning, as version 2 did.
            if let Some((session, said)) = said.filter(|_| self.version <= Some(2)) {
                steps.extend(said.into_iter().map(|step| (session.clone(), step)));
            }
        }
        steps
    }

    fn request(&mut self, from: Side, method: &str, message: &Fields) -> Option<(String, Vec<Step>)> {
        let params = message.object("params");
        let session = params.text("sessionId").or_else(|| (method == "initialize").then(String::new))?;
        let (answerer, awaited, steps) = match (from, method) {
            (Side::Editor, "initialize") => (Side::Agent, Awaited::Initialize, Vec::new()),
            (Side::Agent, "session/update") if self.is_loading(&session) => return None,
            (Side::Agent, "session/update") => {
                let update = params.object("update");
                let steps = self.state_update(&session, &update).or_else(|| tool_update(&update, self.is_draft()))?;
                return Some((session, steps));
            }
            // It adds to the work that is under way.
            (Side::Editor, "session/prompt") if self.working.contains(&session) => return None,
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
            (Side::Editor, "session/resume") if params.has("replayFrom") => (Side::Agent, Awaited::Load, Vec::new()),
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
            Awaited::Initialize => {
                self.version = result.get("protocolVersion").or(self.version);
                return None;
            }
            Awaited::Prompt { .. } if error.is_null() && !result.has("stopReason") && self.is_draft() => {
                self.begin_work(&session);
                return None;
            }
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
            Awaited::Close if error.is_null() => {
                self.working.remove(&session);
                Step::SessionEnded
            }
            Awaited::Close | Awaited::Load => return None,
        };
        Some((session, vec![step]))
    }

    fn is_draft(&self) -> bool {
        self.version == Some(2)
    }

    /// Says whether the session was idle until now.
    fn begin_work(&mut self, session: &str) -> bool {
        self.working.len() < limits::OPEN_ITEMS && self.working.insert(session.to_owned())
    }

    /// In version 2 the agent says when a turn ends, and may begin one by itself.
    fn state_update(&mut self, session: &str, update: &Fields) -> Option<Vec<Step>> {
        let state = update.text("state").filter(|_| self.is_draft() && update.is("sessionUpdate", "state_update"))?;
        let is_prompt = |(of, awaited): &(String, Awaited)| of == session && matches!(awaited, Awaited::Prompt { .. });
        match state.as_str() {
            "running" if self.begin_work(session) && !self.awaited.values().any(is_prompt) => {
                Some(vec![Step::TurnBegan { id: Some(self.next_id("turn")), prompt: String::new() }])
            }
            "idle" if self.working.remove(session) => {
                self.awaited.retain(|_, awaited| !is_prompt(awaited));
                Some(vec![Step::TurnEnded { id: None, end: turn_end(update, Value::Null) }])
            }
            _ => None,
        }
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
        Some("refusal" | "error") => Failed,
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

/// With `upserts`, as in version 2, a call has no announcement but its first update.
fn tool_update(update: &Fields, upserts: bool) -> Option<Vec<Step>> {
    let (call, status) = (call(update)?, update.text("status"));
    let pending = matches!(status.as_deref(), None | Some("pending"));
    let opened = match update.text("sessionUpdate")?.as_str() {
        "tool_call" => Some(Step::ToolOpened { call: call.clone(), pending }),
        "tool_call_update" => upserts.then(|| Step::ToolOpened { call: call.clone(), pending }),
        _ => return None,
    };
    let changed = match status.as_deref() {
        Some("in_progress") => Some(Step::ToolBegan(call)),
        Some("completed") => Some(Step::ToolEnded { call, end: Completed.into(), verdict: None }),
        Some("failed") => Some(Step::ToolEnded { call, end: Failed.into(), verdict: None }),
        Some("cancelled") => Some(Step::ToolEnded { call, end: Cancelled.into(), verdict: None }),
        _ => None,
    };
    Some(opened.into_iter().chain(changed).collect())
}

/// An agent may ask about a call that it has not announced.
fn permission(approval: String, params: &Fields) -> (Awaited, Vec<Step>) {
    let subject = params.object("subject");
    let call = call(&params.object("toolCall")).or_else(|| call(&subject.object("toolCall")));
    let opened = call.clone().map(|call| Step::ToolOpened { call, pending: true });
    let data = json!({ "options": brief(params.value("options")) });
    let call = call.unwrap_or_else(|| Call { id: subject.text("toolCallId"), ..Call::default() });
    let call = Call { title: params.text("title").unwrap_or(call.title), ..call };
    let asked = Step::Asked { id: Some(approval.clone()), call, data };
    let options = params.objects("options");
    let options = options.iter().filter_map(|option| option.text("optionId").zip(option.text("kind"))).collect();
    (Awaited::Permission { approval, options }, opened.into_iter().chain([asked]).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_after_2_is_not_mirrored() {
        for (version, steps) in [(1, 1), (2, 1), (3, 0)] {
            let mut conversation = Conversation::default();
            conversation.read(Side::Editor, br#"{"id": 0, "method": "initialize"}"#);
            conversation
                .read(Side::Agent, json!({"id": 0, "result": {"protocolVersion": version}}).to_string().as_bytes());
            let prompt = br#"{"id": 1, "method": "session/prompt", "params": {"sessionId": "s"}}"#;
            assert_eq!(conversation.read(Side::Editor, prompt).len(), steps);
        }
    }
}
