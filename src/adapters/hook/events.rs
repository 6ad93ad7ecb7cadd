//! What each agent's hook events mean.

use serde_json::Value;

use crate::adapters::mirror::{Call, Fields, ItemEnd, Step, brief};
use crate::api::ItemState::{Allowed, Cancelled, Completed, Denied, Failed, Interrupted};

/// A coding agent that has hooks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Agent {
    Claude,
    Codex,
    Gemini,
}

/// An event's name, and what its payload says.
pub type Event = (&'static str, fn(&Fields) -> Vec<Step>);

const EVERY_AGENT: &[Event] = &[("SessionStart", |_| Vec::new()), ("SessionEnd", |_| vec![Step::SessionEnded])];

const CLAUDE_AND_CODEX: &[Event] = &[
    ("UserPromptSubmit", prompt),
    ("PreToolUse", before_tool),
    ("PermissionRequest", |hook| vec![Step::Asked { id: None, call: call(hook), data: Value::Null }]),
    ("PostToolUse", after_tool),
    ("SubagentStart", subagent_start),
    ("SubagentStop", subagent_stop),
    ("Stop", stop),
    ("Interrupt", |hook| end_turn(hook, Interrupted.into())),
];

const CLAUDE: &[Event] = &[
    ("PostToolUseFailure", tool_failure),
    ("PermissionDenied", |hook| vec![refused(hook)]),
    // A call that its user refused has no hook of its own. It is the one still open when its batch ends.
    ("PostToolBatch", |hook| {
        hook.objects("tool_calls").iter().filter(|call| call.has("tool_use_id")).map(refused).collect()
    }),
    ("StopFailure", |hook| end_turn(hook, ItemEnd::with(Failed, "error", hook.value("error")))),
];

const GEMINI: &[Event] = &[
    ("BeforeAgent", prompt),
    ("BeforeTool", before_tool),
    ("Notification", notification),
    ("AfterTool", after_tool),
    ("AfterAgent", |hook| end_turn(hook, ItemEnd::with(Completed, "message", hook.value("prompt_response")))),
];

impl Agent {
    /// The events that vigil listens to.
    pub fn events(self) -> impl Iterator<Item = &'static Event> {
        let groups: &[&[Event]] = match self {
            Self::Claude => &[EVERY_AGENT, CLAUDE_AND_CODEX, CLAUDE],
            Self::Codex => &[EVERY_AGENT, CLAUDE_AND_CODEX],
            Self::Gemini => &[EVERY_AGENT, GEMINI],
        };
        groups.iter().copied().flatten()
    }

    /// What a payload says, or None if its event is not one of them.
    pub fn read(self, hook: &Fields) -> Option<Vec<Step>> {
        let name = hook.text("hook_event_name")?;
        self.events().find(|(event, _)| *event == name).map(|(_, steps)| steps(hook))
    }
}

fn turn_id(hook: &Fields) -> Option<String> {
    hook.text("turn_id").or_else(|| hook.text("prompt_id"))
}

/// A subagent's own prompts and stops carry its parent's session, and say nothing of its parent's turn.
fn on_main_thread(hook: &Fields, step: Step) -> Vec<Step> {
    if hook.text("agent_id").is_some() { Vec::new() } else { vec![step] }
}

fn prompt(hook: &Fields) -> Vec<Step> {
    on_main_thread(hook, Step::TurnBegan { id: turn_id(hook), prompt: hook.text("prompt").unwrap_or_default() })
}

fn end_turn(hook: &Fields, end: ItemEnd) -> Vec<Step> {
    on_main_thread(hook, Step::TurnEnded { id: turn_id(hook), end })
}

fn last_message(hook: &Fields) -> ItemEnd {
    ItemEnd::with(Completed, "message", hook.value("last_assistant_message"))
}

fn stop(hook: &Fields) -> Vec<Step> {
    let mut steps = end_turn(hook, last_message(hook));
    // A subagent that was killed fires no SubagentStop. It only goes missing from this list.
    if let Some(tasks) = hook.get::<Vec<Fields>>("background_tasks") {
        steps.push(Step::StillWorking(tasks.iter().filter_map(|task| task.text("id")).collect()));
    }
    steps
}

fn call(hook: &Fields) -> Call {
    let tool = hook.text("tool_name");
    let input = brief(hook.value("tool_input"));
    let fields = ["command", "file_path", "path", "pattern", "url", "query", "description"];
    let subject = fields.iter().find_map(|field| input[field].as_str());
    let title = tool.as_deref().into_iter().chain(subject).collect::<Vec<_>>().join(": ");
    Call { id: hook.text("tool_use_id"), tool, title, input, subagent: hook.text("agent_id") }
}

fn before_tool(hook: &Fields) -> Vec<Step> {
    vec![Step::ToolOpened { call: call(hook), pending: false }]
}

/// The call ran, so whoever was asked allowed it.
fn ran(hook: &Fields, end: ItemEnd) -> Step {
    Step::ToolEnded { call: call(hook), end, verdict: Some(Allowed) }
}

fn refused(hook: &Fields) -> Step {
    Step::ToolEnded {
        call: call(hook),
        end: ItemEnd::with(Cancelled, "reason", hook.value("reason")),
        verdict: Some(Denied),
    }
}

fn after_tool(hook: &Fields) -> Vec<Step> {
    let response = hook.object("tool_response");
    let error = response.value("error");
    let end = if error.is_null() { Completed.into() } else { ItemEnd::with(Failed, "error", error) };
    let launched = response.text("agentId").filter(|_| response.is("status", "async_launched")).map(|id| {
        let title = hook.object("tool_input").text("subagent_type").unwrap_or_default();
        Step::SubagentBegan { id, title, background: true }
    });
    launched.into_iter().chain([ran(hook, end)]).collect()
}

fn tool_failure(hook: &Fields) -> Vec<Step> {
    let state = if hook.get("is_interrupt") == Some(true) { Interrupted } else { Failed };
    vec![ran(hook, ItemEnd::with(state, "error", hook.value("error")))]
}

fn subagent_start(hook: &Fields) -> Vec<Step> {
    let title = hook.text("agent_type").unwrap_or_default();
    Vec::from_iter(hook.text("agent_id").map(|id| Step::SubagentBegan { id, title, background: false }))
}

fn subagent_stop(hook: &Fields) -> Vec<Step> {
    Vec::from_iter(hook.text("agent_id").map(|id| Step::SubagentEnded { id, end: last_message(hook) }))
}

fn notification(hook: &Fields) -> Vec<Step> {
    if !hook.is("notification_type", "ToolPermission") {
        return Vec::new();
    }
    let call = Call { title: hook.text("message").unwrap_or_default(), ..Call::default() };
    vec![Step::Asked { id: None, call, data: brief(hook.value("details")) }]
}
