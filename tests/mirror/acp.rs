//! `vigil run --acp`, with the test as both the editor and the agent.

use std::fs::File;
use std::io::Write;

use serde_json::{Value, json};

use crate::common::*;
use crate::{items, outline, recording};

/// The agent repeats on its stdout what the test writes to a FIFO, and on its stderr what it is sent.
struct Wire {
    job: Job,
    mouth: File,
    marks: usize,
    vigil: Vigil,
}

impl Wire {
    fn to(vigil: Vigil) -> Self {
        let fifo = vigil.gate();
        let script = format!("cat {} & cat >&2", quoted(fifo.path()));
        let job = vigil.spawn(&["run", "--acp", "--name", "agent", "--", "sh", "-c", &script]);
        Self { job, mouth: File::options().read(true).write(true).open(fifo.path()).unwrap(), marks: 0, vigil }
    }

    fn new() -> Self {
        Self::to(Vigil::started())
    }

    /// Returns once the other side has the line, which shows too that it came unchanged.
    fn say(&mut self, from: &str, line: &str) {
        self.marks += 1;
        let text = format!("{line}\nnot JSON {}\n", self.marks);
        if from == "editor" {
            self.job.write(&text);
            self.job.expect_stderr(&text);
        } else {
            self.mouth.write_all(text.as_bytes()).unwrap();
            self.job.expect(&text);
        }
    }

    fn replay(&mut self, lines: &[Value]) {
        lines.iter().for_each(|line| self.say(line.text("from"), &line["message"].to_string()));
    }

    fn prompt(&mut self, id: u32, session: &str) {
        self.say(
            "editor",
            &json!({"id": id, "method": "session/prompt", "params": {"sessionId": session}}).to_string(),
        );
    }

    fn update(&mut self, session: &str, kind: &str, call: &str, status: &str) {
        let update = json!({"sessionUpdate": kind, "toolCallId": call, "status": status});
        let message = json!({"method": "session/update", "params": {"sessionId": session, "update": update}});
        self.say("agent", &message.to_string());
    }

    fn answer(&mut self, id: u32, reason: &str) {
        self.say("agent", &json!({"id": id, "result": {"stopReason": reason}}).to_string());
    }

    /// The mirror runs behind the bytes.
    #[track_caller]
    fn comes_to(&self, wanted: &[&str]) {
        let mut last = Vec::new();
        until(&format!("the items {wanted:?}"), || {
            let found = outline(&self.vigil, "agent");
            if found != last {
                eprintln!("the items are {found:?}");
                last = found;
            }
            last == wanted
        });
    }
}

const RECORDED: &[&str] = &[
    "turn completed",
    "  tool completed",
    "    approval allowed",
    "turn completed",
    "  tool failed",
    "    approval denied",
];

/// The recording, split after its first permission request.
fn around_permission() -> (Vec<Value>, Vec<Value>) {
    let mut before = recording("gemini-acp");
    let asked = before.iter().position(|line| line["message"]["method"] == "session/request_permission").unwrap();
    let after = before.split_off(asked + 1);
    (before, after)
}

#[test]
fn a_recorded_conversation_is_mirrored_step_by_step() {
    let (mut wire, (before, after)) = (Wire::new(), around_permission());
    wire.replay(&before);
    wire.comes_to(&["turn running", "  tool pending", "    approval pending"]);
    let items = items(&wire.vigil, "agent");
    assert_eq!(json!(items).each("title"), ["RUN<<touch yes>>", "touch yes", "touch yes"]);
    wire.vigil.refused(&["approval", "allow", items[2].id()], "unsupported");

    wire.replay(&after[..1]);
    wire.comes_to(&["turn running", "  tool running", "    approval allowed"]);
    wire.replay(&after[1..]);
    wire.comes_to(RECORDED);
}

#[test]
fn bytes_pass_while_the_daemon_is_dead_and_the_items_catch_up() {
    let (mut wire, (before, after)) = (Wire::to(Vigil::without_revival()), around_permission());
    wire.replay(&before);
    wire.vigil.await_event("item.pending", "agent");
    wire.vigil.kill_daemon();
    wire.replay(&after);
    wire.vigil.start();
    wire.comes_to(RECORDED);
}

#[test]
fn the_last_turn_is_completed_although_the_editor_leaves_at_once() {
    let mut wire = Wire::new();
    wire.prompt(1, "s");
    wire.comes_to(&["turn running"]);
    wire.answer(1, "end_turn");
    drop(wire.job.stdin());
    assert!(wire.job.status().success());
    assert_eq!(outline(&wire.vigil, "agent"), ["turn completed"]);
}

#[test]
fn a_cancelled_turn_is_interrupted_and_an_error_fails_it() {
    let (mut wire, (before, _)) = (Wire::new(), around_permission());
    wire.replay(&before);
    wire.say("editor", r#"{"id": 0, "result": {"outcome": {"outcome": "cancelled"}}}"#);
    wire.answer(2, "cancelled");
    wire.prompt(2, "s");
    wire.say("agent", r#"[{"id": 2, "error": {"code": -32603, "message": "in a batch"}}]"#);
    wire.comes_to(&["turn interrupted", "  tool cancelled", "    approval expired", "turn failed"]);
}

#[test]
fn sessions_are_kept_apart_although_they_use_the_same_call_ids() {
    let mut wire = Wire::new();
    for (id, session) in [(1, "a"), (2, "b")] {
        wire.prompt(id, session);
        wire.update(session, "tool_call", "call", "pending");
    }
    wire.update("a", "tool_call_update", "call", "in_progress");
    wire.update("b", "tool_call_update", "call", "completed");
    wire.answer(2, "end_turn");
    wire.comes_to(&["turn running", "  tool running", "turn completed", "  tool completed"]);
}

#[test]
fn the_past_that_a_loaded_session_replays_is_not_mirrored() {
    let mut wire = Wire::new();
    wire.say("editor", r#"{"id": 1, "method": "session/load", "params": {"sessionId": "s"}}"#);
    wire.update("s", "tool_call", "old", "in_progress");
    wire.say("agent", r#"{"id": 1, "result": {}}"#);
    wire.prompt(2, "s");
    wire.update("s", "tool_call", "new", "completed");
    wire.comes_to(&["turn running", "  tool completed"]);
}

#[test]
fn a_line_past_the_limit_or_not_text_passes_unchanged_and_unmirrored() {
    let vigil = Vigil::started();
    let prompt = |text: &str| {
        let params = json!({"sessionId": "s", "prompt": [{"type": "text", "text": text}]});
        format!("{}\r\n", json!({"id": 1, "method": "session/prompt", "params": params})).into_bytes()
    };
    let sent = [prompt(&"x".repeat(9 << 20)), b"\xff\0{\n\n".to_vec(), prompt("small"), b"{\"no end".to_vec()].concat();
    std::fs::write(vigil.path("sent"), &sent).unwrap();
    let mut job = vigil.shell("(cat sent; read _) | vigil run --acp --name agent -- cat > got").job();
    let turn = vigil.await_event("item.running", "agent");
    job.write("\n");
    job.finish().ok();
    assert!(std::fs::read(vigil.path("got")).unwrap() == sent);
    assert_eq!((turn["item"].text("title"), items(&vigil, "agent").len()), ("small", 1));
}

#[test]
fn a_turn_of_version_2_lasts_until_the_agent_is_idle() {
    let state = |state: &str| {
        let update = json!({"sessionUpdate": "state_update", "state": state, "stopReason": "cancelled"});
        json!({"method": "session/update", "params": {"sessionId": "s", "update": update}})
    };
    let mut wire = Wire::new();
    wire.say("editor", r#"{"id": 0, "method": "initialize", "params": {"protocolVersion": 2}}"#);
    wire.say("agent", r#"{"id": 0, "result": {"protocolVersion": 2}}"#);
    wire.prompt(1, "s");
    let accepted = json!({"id": 1, "result": {"messageId": "m"}});
    [state("idle"), accepted, state("running")].iter().for_each(|line| wire.say("agent", &line.to_string()));
    wire.prompt(2, "s");
    ["in_progress", "completed"].iter().for_each(|status| wire.update("s", "tool_call_update", "call", status));
    wire.comes_to(&["turn running", "  tool completed"]);
    [state("idle"), state("running")].iter().for_each(|line| wire.say("agent", &line.to_string()));
    wire.comes_to(&["turn interrupted", "  tool completed", "turn running"]);
}
