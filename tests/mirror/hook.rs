//! What each hook event does to a run's items.

use serde_json::{Value, json};

use crate::common::*;
use crate::{items, outline, recording};

/// A run that fires a hook for each file that it is told of.
struct Agent {
    job: Job,
    fired: usize,
    vigil: Vigil,
}

impl Agent {
    fn new(dialect: &str) -> Self {
        let vigil = Vigil::started().with_env("VIGIL_HOOK_TIMEOUT", "60s");
        let script = format!("while read file; do vigil hook {dialect} < $file 2>&1; echo \"$file gave $?\"; done");
        Self { job: vigil.spawn(&["run", "--name", "agent", "--", "sh", "-c", &script]), fired: 0, vigil }
    }

    /// Each hook must succeed and print nothing.
    fn fire_text(&mut self, payload: &str) {
        self.fired += 1;
        std::fs::write(self.vigil.path(&self.fired.to_string()), payload).unwrap();
        self.job.write(format!("{}\n", self.fired));
        let printed = self.job.expect(&format!("{} gave 0\n", self.fired));
        assert_eq!(printed.lines().count(), self.fired, "{printed}");
    }

    fn replay(&mut self, payloads: &[Value]) {
        payloads.iter().for_each(|payload| self.fire_text(&payload.to_string()));
    }

    /// Replays a recording up to and with the first `event`, and returns the rest.
    fn replay_through(&mut self, name: &str, event: &str) -> Vec<Value> {
        let mut payloads = recording(name);
        let rest = payloads.split_off(payloads.iter().position(|hook| hook["hook_event_name"] == event).unwrap() + 1);
        self.replay(&payloads);
        rest
    }

    /// Fires `event` in the session of the first turn, unless `fields` names another.
    fn fire(&mut self, event: &str, mut fields: Value) {
        fields["hook_event_name"] = event.into();
        if fields["session_id"].is_null() {
            let first = if self.fired > 0 { self.items().into_iter().next() } else { None };
            fields["session_id"] = first.map_or("s".into(), |item| item["session"].clone());
        }
        self.fire_text(&fields.to_string());
    }

    fn items(&self) -> Vec<Value> {
        items(&self.vigil, "agent")
    }

    fn outline(&self) -> Vec<String> {
        outline(&self.vigil, "agent")
    }
}

#[test]
fn a_recorded_turn_of_each_agent_opens_and_closes_a_turn_and_a_tool() {
    for (dialect, before, tool) in [
        ("claude", "PreToolUse", "Bash"),
        ("codex", "PreToolUse", "Bash"),
        ("gemini", "BeforeTool", "run_shell_command"),
    ] {
        let mut agent = Agent::new(dialect);
        let rest = agent.replay_through(&format!("{dialect}-turn"), before);
        assert_eq!(agent.outline(), ["turn running", "  tool running"]);
        agent.replay(&rest);
        assert_eq!(agent.outline(), ["turn completed", "  tool completed"]);

        let (items, after) = (agent.items(), &rest[0]);
        assert_fields(&items[0], json!({"title": "RUN<<echo hi>>", "session": after["session_id"]}));
        assert_fields(&items[1], json!({"title": format!("{tool}: echo hi"), "key": after["tool_use_id"]}));
        assert_eq!(items[1]["data"]["input"], json!({"command": "echo hi"}));
    }
}

#[test]
fn a_failed_call_fails_its_item_and_keeps_the_error() {
    let mut agent = Agent::new("claude");
    agent.replay(&recording("claude-failure"));
    assert_eq!(agent.outline(), ["turn completed", "  tool failed"]);
    assert_eq!(agent.items()[1]["result"], json!({"error": "Exit code 3"}));
}

#[test]
fn a_mirrored_approval_cannot_be_answered_and_closes_as_its_user_said() {
    let mut agent = Agent::new("claude");
    let rest = agent.replay_through("claude-denied", "PermissionRequest");
    assert_eq!(agent.outline(), ["turn running", "  tool running", "    approval pending"]);
    agent.vigil.refused(&["approval", "allow", agent.items()[2].id()], "unsupported");
    agent.vigil.refused(&["approval", "deny", agent.items()[2].id()], "unsupported");
    agent.replay(&rest);
    assert_eq!(agent.outline(), ["turn completed", "  tool cancelled", "    approval denied"]);
}

#[test]
fn an_approval_finds_its_call_among_parallel_ones_by_its_input() {
    let mut agent = Agent::new("codex");
    let call = |id: &str| json!({"tool_name": "Bash", "tool_input": {"command": id}, "tool_use_id": id});
    agent.fire("UserPromptSubmit", json!({}));
    ["a", "b", "c"].into_iter().for_each(|id| agent.fire("PreToolUse", call(id)));
    agent.fire("PermissionRequest", json!({"tool_name": "Bash", "tool_input": {"command": "b"}}));
    agent.fire("PostToolUse", call("b"));
    let wanted = ["turn running", "  tool running", "  tool completed", "    approval allowed", "  tool running"];
    assert_eq!(agent.outline(), wanted);
}

#[test]
fn calls_without_ids_are_told_apart_by_their_input() {
    let mut agent = Agent::new("gemini");
    let call = |path: &str| json!({"tool_name": "read_file", "tool_input": {"file_path": path}});
    agent.fire("BeforeAgent", json!({}));
    agent.fire("BeforeTool", call("a"));
    agent.fire("BeforeTool", call("b"));
    agent.fire("Notification", json!({"notification_type": "ToolPermission", "message": "May I?"}));
    let mut failed = call("a");
    failed["tool_response"] = json!({"error": {"message": "no such file"}});
    agent.fire("AfterTool", failed);
    assert_eq!(agent.outline(), ["turn running", "  tool failed", "  tool running", "    approval pending"]);
}

#[test]
fn a_new_prompt_interrupts_only_its_own_sessions_turn_and_a_late_stop_does_not_end_it() {
    let mut agent = Agent::new("claude");
    let rest = agent.replay_through("claude-denied", "PermissionRequest");
    agent.fire("UserPromptSubmit", json!({"session_id": "other"}));
    agent.fire("UserPromptSubmit", json!({"prompt_id": "second"}));
    agent.replay(&rest[..rest.len() - 1]);
    let wanted = ["turn interrupted", "  tool interrupted", "    approval expired", "turn running", "turn running"];
    assert_eq!(agent.outline(), wanted);

    agent.replay(&rest[rest.len() - 1..]);
    assert_eq!(agent.outline()[3..], ["turn running", "turn interrupted"]);
}

#[test]
fn a_hook_that_fires_twice_counts_once() {
    let mut agent = Agent::new("claude");
    for payload in recording("claude-subagent") {
        agent.replay(&[payload.clone(), payload]);
    }
    assert_eq!(agent.outline(), ["turn completed", "  tool completed", "  subagent completed", "    tool completed"]);
}

#[test]
fn a_subagent_whose_stop_never_fires_closes_with_its_turn() {
    let mut agent = Agent::new("claude");
    agent.replay_through("claude-subagent", "SubagentStart");
    agent.fire("UserPromptSubmit", json!({"agent_id": "its own prompt"}));
    agent.fire("StopFailure", json!({"error": "rate_limit"}));
    assert_eq!(agent.outline(), ["turn failed", "  tool interrupted", "  subagent interrupted"]);
}

#[test]
fn a_background_subagent_outlives_its_turn_until_it_stops_or_goes_missing() {
    for (killed, state) in [(false, "completed"), (true, "interrupted")] {
        let mut agent = Agent::new("claude");
        let mut rest = agent.replay_through("claude-background", "Stop");
        assert_eq!(agent.outline(), ["turn completed", "  tool completed", "  subagent running", "    tool running"]);
        rest.retain(|hook| hook["hook_event_name"] != "SessionEnd" && (!killed || hook["agent_id"].is_null()));
        agent.replay(&rest);
        let wanted = [format!("  subagent {state}"), format!("    tool {state}"), "turn completed".into()];
        assert_eq!(agent.outline()[2..], wanted);
    }
}

#[test]
fn work_outside_any_turn_closes_at_the_next_stop() {
    let mut agent = Agent::new("claude");
    agent.fire("PreToolUse", json!({"tool_name": "Bash", "tool_use_id": "a"}));
    agent.fire("Stop", json!({}));
    assert_eq!(agent.outline(), ["tool interrupted"]);
}

#[test]
fn unknown_events_and_odd_or_huge_fields_cost_nothing() {
    let mut agent = Agent::new("claude");
    agent.fire("Teleport", json!({"prompt": "no turn"}));
    agent.fire("UserPromptSubmit", json!({"prompt": "x".repeat(3 << 20), "prompt_id": 7, "novel": [{}]}));
    agent.fire("PreToolUse", json!({"tool_name": null, "tool_use_id": "y".repeat(1000), "tool_input": "text"}));
    agent.fire("PostToolUse", json!({"tool_use_id": "y".repeat(1000), "tool_response": 1}));
    agent.fire_text(r#"{"hook_event_name": "Stop", "session_id": "s", "last_assistant_message": "cut \ud83d"}"#);
    assert_eq!(agent.outline(), ["turn completed", "  tool completed"]);
}
