//! As much of each protocol as a change of host needs: which lines are requests, answers, handshakes and prompts.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::adapters::mirror::Fields;

/// What an agent and its host speak on stdin and stdout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    /// Claude Code's stream-json.
    Claude,
    /// Codex's app-server.
    Codex,
    /// The Agent Client Protocol.
    Acp,
    /// Anything else.
    Bytes,
}

/// A request's id, and where in its line it stands.
#[derive(Debug)]
pub struct Id {
    /// As JSON.
    pub text: String,
    at: Range<usize>,
}

impl Id {
    fn find(line: &[u8], fields: &Fields<'_>, name: &str) -> Option<Self> {
        // The field borrows from the line, so its address says where it is.
        let raw = fields.get::<&RawValue>(name)?.get();
        let start = raw.as_ptr().addr() - line.as_ptr().addr();
        let value = serde_json::from_str::<Value>(raw).ok().filter(|value| !value.is_null())?;
        Some(Self { text: value.to_string(), at: start..start + raw.len() })
    }

    /// Its line with another id, and every other byte as it was.
    pub fn replace(&self, line: &[u8], id: &str) -> Vec<u8> {
        match id == self.text {
            true => line.to_vec(),
            false => [&line[..self.at.start], id.as_bytes(), &line[self.at.end..]].concat(),
        }
    }
}

#[derive(Debug, Default)]
pub enum Form {
    Request(Id),
    Answer {
        id: Id,
        failed: bool,
    },
    /// Whoever made this request no longer needs an answer.
    Withdrawal(Id),
    /// It needs no answer, or is not understood.
    #[default]
    Notice,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    Handshake,
    /// The notice that completes a handshake.
    Ready,
    NewSession {
        cwd: Option<String>,
    },
    ResumeSession,
    CloseSession,
    /// `id` is the host's own for the message, if it gives one.
    Prompt {
        id: Option<String>,
        content: String,
    },
    TurnBegan,
    /// `prompts` are the ids of those that it answers, if the agent says.
    TurnEnded {
        prompts: Option<Vec<String>>,
    },
    #[default]
    Other,
}

#[derive(Debug, Default)]
pub struct Message {
    pub form: Form,
    pub purpose: Purpose,
    pub session: Option<String>,
}

impl Protocol {
    /// Tells the protocol from the first line that a host writes.
    pub fn of_first_line(line: &[u8]) -> Self {
        let message: Fields = serde_json::from_slice(line).unwrap_or_default();
        let (greets, params) = (message.is("method", "initialize"), message.object("params"));
        let is_claudes = |kind, body| message.is("type", kind) && message.has(body);
        match params.value("protocolVersion") {
            _ if is_claudes("control_request", "request") || is_claudes("user", "message") => Self::Claude,
            Value::Number(_) if greets => Self::Acp,
            // MCP has a `clientInfo` too, and a date for its version.
            Value::Null if greets && params.has("clientInfo") => Self::Codex,
            _ => Self::Bytes,
        }
    }

    pub fn read(self, line: &[u8]) -> Message {
        let message: Fields = serde_json::from_slice(line).unwrap_or_default();
        match self {
            Self::Claude => stream_json(line, &message),
            Self::Codex | Self::Acp => json_rpc(line, &message),
            Self::Bytes => Message::default(),
        }
    }
}

fn prompt(id: Option<String>, fields: &Fields<'_>, content: &str) -> Purpose {
    // Parsing evens out spaces and escapes. What cannot be parsed is compared as it was written.
    let written = || fields.get::<&RawValue>(content).map(|raw| raw.get().to_owned()).unwrap_or_default();
    Purpose::Prompt { id, content: fields.get::<Value>(content).map_or_else(written, |value| value.to_string()) }
}

fn stream_json(line: &[u8], message: &Fields<'_>) -> Message {
    let id = |fields: &Fields<'_>| Id::find(line, fields, "request_id");
    let (form, purpose) = match message.text("type").as_deref() {
        Some("control_request") => {
            let greets = message.object("request").is("subtype", "initialize");
            (id(message).map(Form::Request), if greets { Purpose::Handshake } else { Purpose::Other })
        }
        Some("control_response") => {
            let response = message.object("response");
            (id(&response).map(|id| Form::Answer { id, failed: response.is("subtype", "error") }), Purpose::Other)
        }
        Some("control_cancel_request") => (id(message).map(Form::Withdrawal), Purpose::Other),
        Some("user") => (None, prompt(message.text("uuid"), &message.object("message"), "content")),
        Some("result") => (None, Purpose::TurnEnded { prompts: message.get("user_message_uuids") }),
        _ => (None, Purpose::Other),
    };
    Message { form: form.unwrap_or_default(), purpose, session: None }
}

/// Codex and ACP have no method in common but `initialize`, so one table serves both.
fn json_rpc(line: &[u8], message: &Fields<'_>) -> Message {
    let id = Id::find(line, message, "id");
    let Some(method) = message.text("method") else {
        let result = message.object("result");
        return Message {
            form: id.map(|id| Form::Answer { id, failed: !message.value("error").is_null() }).unwrap_or_default(),
            // In ACP's version 1 a prompt is answered at its turn's end. Elsewhere the answer only accepts it.
            purpose: if result.has("stopReason") { Purpose::TurnEnded { prompts: None } } else { Purpose::Other },
            session: result.text("sessionId").or_else(|| result.object("thread").text("id")),
        };
    };
    let params = message.object("params");
    let form = match method.as_str() {
        "$/cancel_request" | "serverRequest/resolved" => Id::find(line, &params, "requestId").map(Form::Withdrawal),
        _ => id.map(Form::Request),
    };
    let purpose = match method.as_str() {
        "initialize" => Purpose::Handshake,
        "initialized" => Purpose::Ready,
        "session/new" | "thread/start" => Purpose::NewSession { cwd: params.text("cwd") },
        "session/load" | "session/resume" | "thread/resume" => Purpose::ResumeSession,
        "session/close" | "session/delete" | "thread/archive" | "thread/unsubscribe" => Purpose::CloseSession,
        "session/prompt" => prompt(params.text("messageId"), &params, "prompt"),
        "turn/start" => prompt(params.text("clientUserMessageId"), &params, "input"),
        "turn/started" => Purpose::TurnBegan,
        "turn/completed" => Purpose::TurnEnded { prompts: None },
        "session/update" => match params.object("update") {
            update if !update.is("sessionUpdate", "state_update") => Purpose::Other,
            update if update.is("state", "idle") => Purpose::TurnEnded { prompts: None },
            update if update.is("state", "running") => Purpose::TurnBegan,
            _ => Purpose::Other,
        },
        _ => Purpose::Other,
    };
    let session = params.text("sessionId").or_else(|| params.text("threadId"));
    Message { form: form.unwrap_or_default(), purpose, session }
}
