use serde_json::{Value, json};

use super::*;

/// An exchange whose host and agent are the test. It is stored and loaded at each change of host.
#[derive(Default)]
struct Wire(Exchange);

fn parse(bytes: &[u8]) -> Vec<Value> {
    bytes.split_inclusive(|byte| *byte == b'\n').map(|line| serde_json::from_slice(line).unwrap()).collect()
}

impl Wire {
    /// What the agent gets when the host writes `message`.
    fn host(&mut self, message: Value) -> Vec<Value> {
        self.0.apply(&Event::Input(Bytes(format!("{message}\n").into())));
        let sent = parse(&self.0.to_agent.0);
        self.0.apply(&Event::Written(usize::MAX));
        sent
    }

    fn agent(&mut self, message: Value) {
        self.0.apply(&Event::Output(self.0.output_offset, Bytes(format!("{message}\n").into())));
    }

    fn read(&mut self) -> Vec<Value> {
        let mut bytes = Vec::new();
        while let Some(message) = self.0.next().cloned() {
            bytes.extend(message.bytes.0);
            self.0.apply(&Event::Read(message.number));
        }
        parse(&bytes)
    }

    fn wait(&mut self) {
        self.0.patience().inspect(|_| self.0.apply(&Event::Silence));
    }

    fn change_host(&mut self) {
        self.0 = serde_json::from_slice(&serde_json::to_vec(&self.0).unwrap()).unwrap();
        self.0.apply(&Event::NewHost);
    }

    /// A request that reaches the agent unchanged, and its answer.
    fn call(&mut self, request: Value, result: Value) {
        assert_eq!(self.host(request.clone()), std::slice::from_ref(&request));
        self.agent(answer(&request["id"], &result));
        assert_eq!(self.read(), [answer(&request["id"], &result)]);
    }

    fn acp() -> Self {
        let mut wire = Self::default();
        wire.call(acp_hello(0), json!({"protocolVersion": 1}));
        wire.call(request(1, "session/new", json!({"cwd": "/p"})), json!({"sessionId": "s"}));
        wire
    }

    /// The next host, up to where it has its session.
    fn reload(&mut self) {
        self.change_host();
        assert_eq!(self.host(acp_hello(7)), NOTHING);
        assert_eq!(self.host(request(8, "session/new", json!({"cwd": "/p"}))), NOTHING);
        assert_eq!(self.read(), [answer(7, json!({"protocolVersion": 1})), answer(8, json!({"sessionId": "s"}))]);
    }
}

const NOTHING: [Value; 0] = [];

fn request(id: u32, method: &str, params: Value) -> Value {
    json!({"id": id, "method": method, "params": params})
}

fn answer(id: impl Serialize, result: impl Serialize) -> Value {
    json!({"id": id, "result": result})
}

fn acp_hello(id: u32) -> Value {
    request(id, "initialize", json!({"protocolVersion": 1}))
}

fn acp_prompt(id: u32, text: &str) -> Value {
    request(id, "session/prompt", json!({"sessionId": "s", "prompt": [{"text": text}]}))
}

fn user(text: &str, uuid: Option<&str>) -> Value {
    json!({"type": "user", "uuid": uuid, "message": {"content": text}})
}

#[test]
fn a_protocol_is_told_from_the_first_line_and_mcp_is_none_of_them() {
    for (line, protocol) in [
        (user("hi", None), Protocol::Claude),
        (json!({"type": "control_request", "request": {}}), Protocol::Claude),
        (acp_hello(0), Protocol::Acp),
        (request(0, "initialize", json!({"clientInfo": {}})), Protocol::Codex),
        (request(0, "initialize", json!({"clientInfo": {}, "protocolVersion": "2025-06-18"})), Protocol::Bytes),
        (json!([1]), Protocol::Bytes),
    ] {
        let mut wire = Wire::default();
        assert_eq!(wire.host(line.clone()), [line]);
        assert_eq!(wire.0.protocol, Some(protocol));
    }
}

#[test]
fn input_with_no_end_of_line_is_passed_on_as_bytes() {
    let mut wire = Wire::default();
    wire.0.apply(&Event::Input(Bytes(b"{\xff".into())));
    wire.wait();
    assert_eq!(wire.0.to_agent.0, b"{\xff");
}

#[test]
fn an_old_answer_never_reaches_a_new_request_with_the_same_id() {
    let mut wire = Wire::acp();
    wire.host(request(2, "slow", json!({})));
    wire.reload();
    let sent = wire.host(request(2, "other", json!({})));
    let id = &sent[0]["id"];
    assert_ne!(id, 2);
    let cancel = |id: &Value| json!({"method": "$/cancel_request", "params": {"requestId": id}});
    assert_eq!(wire.host(cancel(&json!(2))), [cancel(id)]);
    wire.agent(answer(2, "old"));
    wire.agent(answer(id, "new"));
    assert_eq!(wire.read(), [answer(2, "new")]);
}

#[test]
fn only_the_id_of_a_line_is_changed() {
    let line = br#"{ "params":{"id":1,"n":1.00000000000000000001,"s":"\ud800"} , "id" : 1 ,"method":"m"}"#;
    let dialect::Form::Request(id) = Protocol::Acp.read(line).form else { panic!() };
    let wanted = br#"{ "params":{"id":1,"n":1.00000000000000000001,"s":"\ud800"} , "id" : "x" ,"method":"m"}"#;
    assert_eq!(id.replace(line, "\"x\""), wanted);
}

#[test]
fn an_open_permission_waits_until_the_new_host_has_its_session_and_an_answered_one_is_not_repeated() {
    let (mut wire, ask) = (Wire::acp(), |id| request(id, "session/request_permission", json!({"sessionId": "s"})));
    wire.host(acp_prompt(2, "go"));
    wire.agent(ask(0));
    wire.agent(ask(1));
    wire.read();
    wire.host(answer(0, "yes"));

    wire.change_host();
    wire.host(acp_hello(0));
    wire.wait();
    assert_eq!(wire.read().len(), 1);
    assert_eq!(wire.host(request(1, "session/load", json!({"sessionId": "s"}))), NOTHING);
    assert_eq!(wire.read().len(), 1);
    wire.wait();
    assert_eq!(wire.read(), [ask(1)]);
    assert_eq!(wire.host(answer(1, "yes")), [answer(1, "yes")]);
}

#[test]
fn an_idle_session_is_loaded_by_the_agent_unless_that_fails() {
    let mut wire = Wire::acp();
    wire.change_host();
    wire.host(acp_hello(0));
    wire.read();
    assert_eq!(wire.host(request(1, "session/load", json!({"sessionId": "s"}))).len(), 1);
    let history = json!({"method": "session/update"});
    wire.agent(history.clone());
    wire.agent(json!({"id": 1, "error": {"code": -32601}}));
    assert_eq!(wire.read(), [history, answer(1, json!({"sessionId": "s"}))]);
    assert_eq!(wire.host(request(2, "session/new", json!({"cwd": "/p"}))).len(), 1);
}

#[test]
fn a_prompt_that_is_sent_again_gets_the_first_ones_outcome_at_whatever_point_the_host_died() {
    let done = json!({"stopReason": "end_turn"});
    for steps in 0..3 {
        let mut wire = Wire::acp();
        wire.host(acp_prompt(2, "go"));
        (steps > 0).then(|| wire.agent(answer(2, &done)));
        (steps > 1).then(|| wire.read());
        for id in [3, 4] {
            wire.reload();
            assert_eq!(wire.host(acp_prompt(id, "go")), NOTHING);
        }
        (steps == 0).then(|| wire.agent(answer(2, &done)));
        assert_eq!(wire.read(), [answer(4, &done)]);
        assert_eq!(wire.host(acp_prompt(5, "go")).len(), 1, "the same host means it anew");
    }
}

#[test]
fn the_same_words_are_a_new_prompt_once_their_outcome_was_noted_and_the_same_id_never_is() {
    for (first, second, runs) in [(None, None, 1), (Some("a"), Some("b"), 1), (Some("a"), Some("a"), 0)] {
        let mut wire = Wire::default();
        wire.host(user("go on", first));
        wire.agent(json!({"type": "result"}));
        wire.read();
        wire.wait();
        wire.change_host();
        assert_eq!(wire.host(user("go on", second)).len(), runs);
        assert_eq!(wire.read().len(), 1 - runs);
    }
}

#[test]
fn claudes_withdrawn_request_is_not_delivered_again_and_a_handshake_in_flight_is_shared() {
    let control =
        |id: &str, subtype: &str| json!({"type": "control_request", "request_id": id, "request": {"subtype": subtype}});
    let reply = |id: &str| json!({"type": "control_response", "response": {"subtype": "success", "request_id": id}});
    let mut wire = Wire::default();
    wire.host(control("old", "initialize"));
    wire.agent(control("kept", "can_use_tool"));
    wire.agent(control("withdrawn", "can_use_tool"));
    wire.agent(json!({"type": "control_cancel_request", "request_id": "withdrawn"}));
    wire.read();
    wire.change_host();
    assert_eq!(wire.host(control("new", "initialize")), NOTHING);
    wire.agent(reply("old"));
    assert_eq!(wire.read(), [reply("new")]);
    wire.wait();
    assert_eq!(wire.read(), [control("kept", "can_use_tool")]);
}

#[test]
fn codexs_new_host_is_told_of_the_running_turn_and_asked_once() {
    let (mut wire, thread) = (Wire::default(), json!({"threadId": "t"}));
    let notice = |method: &str| json!({"method": method, "params": thread});
    let (hello, ask) =
        (request(1, "initialize", json!({"clientInfo": {}})), request(0, "x/requestApproval", thread.clone()));
    let prompt = request(3, "turn/start", json!({"threadId": "t", "input": "go"}));
    wire.call(hello.clone(), json!("hi"));
    wire.host(json!({"method": "initialized"}));
    wire.call(prompt.clone(), json!("turn"));
    wire.agent(notice("turn/started"));
    wire.agent(ask.clone());
    wire.read();

    wire.change_host();
    assert_eq!([wire.host(hello), wire.host(json!({"method": "initialized"}))], [NOTHING, NOTHING]);
    assert_eq!(wire.read(), [answer(1, "hi")]);
    wire.call(request(2, "thread/resume", thread.clone()), json!({}));
    wire.agent(ask.clone());
    assert_eq!(wire.host(prompt), NOTHING);
    assert_eq!(wire.read(), [answer(3, "turn"), notice("turn/started"), ask]);

    wire.host(answer(0, "accept"));
    wire.agent(notice("turn/completed"));
    wire.read();
    wire.change_host();
    wire.wait();
    assert_eq!(wire.read(), NOTHING);
}

#[test]
fn no_line_is_torn_in_either_direction() {
    let (mut wire, long) = (Wire::acp(), json!({"method": "session/update", "params": "long"}));
    wire.0.apply(&Event::Input(Bytes(br#"{"id":2,"method":"session/pro"#.into())));
    wire.agent(long.clone());
    wire.0.apply(&Event::ReadPart(wire.0.next().unwrap().number, 10));
    wire.reload();
    assert_eq!(wire.host(acp_prompt(2, "go")), [acp_prompt(2, "go")]);
    assert_eq!(wire.read(), [long]);
}

#[test]
fn in_acps_second_version_a_prompt_is_open_until_the_agent_is_idle() {
    let update = |state| json!({"sessionUpdate": "state_update", "state": state});
    let state = |state| json!({"method": "session/update", "params": {"sessionId": "s", "update": update(state)}});
    let mut wire = Wire::acp();
    wire.call(acp_prompt(2, "go"), json!({}));
    wire.agent(state("running"));
    wire.read();
    wire.wait();
    wire.reload();
    assert_eq!(wire.0.context().len(), 3);
    assert_eq!(wire.host(acp_prompt(3, "go")), NOTHING);
    wire.agent(state("idle"));
    assert_eq!(wire.0.context().len(), 2);
    assert_eq!(wire.read(), [answer(3, json!({})), state("running"), state("idle")]);
}
