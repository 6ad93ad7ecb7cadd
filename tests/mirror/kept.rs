//! The protocols under `vigil wrap`, with the test as the agent and as each of its hosts.

use std::fs::File;
use std::io::Write;

use crate::common::*;
use crate::outline;

/// The agent repeats on its stdout what the test writes to a FIFO, and on its stderr what it is sent.
struct Wire {
    host: Job,
    mouth: File,
    command: String,
    vigil: Vigil,
}

impl Wire {
    fn new(options: &str) -> Self {
        let vigil = Vigil::started();
        let fifo = vigil.gate();
        let command =
            format!("vigil wrap --name=agent {options} -- sh -c \"cat {} & cat >&2\"; :", quoted(fifo.path()));
        let mouth = File::options().read(true).write(true).open(fifo.path()).unwrap();
        Self { host: vigil.shell(&command).job(), mouth, command, vigil }
    }

    fn replace_host(&mut self) {
        self.host.process.kill();
        // Its outputs end when its `vigil wrap` has left.
        std::mem::replace(&mut self.host, self.vigil.shell("true").job()).finish();
        self.host = self.vigil.shell(&self.command).job();
    }

    fn write(&mut self, message: Value) {
        self.host.write(format!("{message}\n"));
    }

    #[track_caller]
    fn host_says(&mut self, message: Value) {
        self.write(message.clone());
        self.host.expect_stderr(&format!("{message}\n"));
    }

    #[track_caller]
    fn agent_says(&mut self, message: Value) {
        writeln!(self.mouth, "{message}").unwrap();
        self.hears(&message);
    }

    #[track_caller]
    fn hears(&self, message: &Value) {
        self.host.expect(&format!("{message}\n"));
    }

    /// The mirror runs behind the bytes.
    #[track_caller]
    fn comes_to(&self, wanted: &[&str]) {
        let found = try_eventually(|| (outline(&self.vigil, "agent") == wanted).then_some(()));
        assert!(found.is_some(), "{:?}", outline(&self.vigil, "agent"));
    }
}

fn request(id: u32, method: &str, params: Value) -> Value {
    json!({"id": id, "method": method, "params": params})
}

fn codex(method: &str, what: &str, id: &str, status: &str) -> Value {
    json!({"method": method, "params": {"threadId": "t", what: {"id": id, "type": "commandExecution", "status": status}}})
}

#[test]
fn codexs_app_server_is_mirrored_with_and_without_a_change_of_host() {
    for options in ["--protocol=codex", "--keep"] {
        let mut wire = Wire::new(options);
        let hello = request(1, "initialize", json!({"clientInfo": {}}));
        wire.host_says(hello.clone());
        wire.agent_says(json!({"id": 1, "result": "hello"}));
        wire.host_says(request(2, "turn/start", json!({"threadId": "t", "input": [{"text": "fix it"}]})));
        wire.agent_says(codex("turn/started", "turn", "u", "inProgress"));
        wire.agent_says(codex("item/started", "item", "c", "inProgress"));
        let ask = request(0, "item/commandExecution/requestApproval", json!({"threadId": "t", "itemId": "c"}));
        wire.agent_says(ask.clone());
        wire.comes_to(&["turn running", "  tool running", "    approval pending"]);
        assert_eq!(crate::items(&wire.vigil, "agent")[0]["title"], "fix it");
        if options == "--keep" {
            wire.replace_host();
            wire.write(hello);
            wire.hears(&json!({"id": 1, "result": "hello"}));
            wire.write(request(2, "turn/start", json!({"threadId": "t", "input": [{"text": "fix it"}]})));
            wire.hears(&ask);
        }
        wire.host_says(json!({"id": 0, "result": {"decision": "decline"}}));
        wire.agent_says(codex("item/completed", "item", "c", "declined"));
        wire.agent_says(codex("turn/completed", "turn", "u", "completed"));
        wire.comes_to(&["turn completed", "  tool cancelled", "    approval denied"]);
        assert_eq!(wire.vigil.cli(&["logs", "agent"]).err().matches("fix it").count(), 1);
    }
}

#[test]
fn an_acp_turn_and_its_approval_are_closed_by_a_later_host() {
    let mut wire = Wire::new("--keep");
    let (hello, prompt) =
        (request(0, "initialize", json!({"protocolVersion": 1})), json!({"sessionId": "s", "prompt": []}));
    wire.host_says(hello.clone());
    wire.agent_says(json!({"id": 0, "result": {}}));
    wire.host_says(request(1, "session/prompt", prompt.clone()));
    let options = json!([{"optionId": "y", "kind": "allow_once"}]);
    let ask = request(0, "session/request_permission", json!({"sessionId": "s", "options": options}));
    wire.agent_says(ask.clone());
    wire.comes_to(&["turn running", "  approval pending"]);

    wire.replace_host();
    wire.write(hello);
    wire.write(request(5, "session/prompt", prompt));
    wire.hears(&ask);
    wire.host_says(json!({"id": 0, "result": {"outcome": {"outcome": "selected", "optionId": "y"}}}));
    writeln!(wire.mouth, "{}", json!({"id": 1, "result": {"stopReason": "end_turn"}})).unwrap();
    wire.hears(&json!({"id": 5, "result": {"stopReason": "end_turn"}}));
    wire.comes_to(&["turn completed", "  approval allowed"]);
    assert_eq!(wire.vigil.inspect("agent")["labels"], json!({"vigil.acp": "1"}), "hooks stand back");
}

#[test]
fn a_permission_that_claude_code_awaits_is_delivered_again() {
    let mut wire = Wire::new("--keep");
    wire.host_says(json!({"type": "user", "message": {"content": "go"}}));
    let ask = json!({"type": "control_request", "request_id": "r", "request": {"subtype": "can_use_tool"}});
    wire.agent_says(ask.clone());
    wire.replace_host();
    wire.hears(&ask);
}
