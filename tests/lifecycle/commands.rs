//! `POST /v1/commands`.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use crate::common::*;

fn command(vigil: &Vigil, script: &str, mut fields: Value) -> Request {
    fields["command"] = json!(["sh", "-c", script]);
    vigil.request("POST", "/v1/commands").json(&fields)
}

fn records(vigil: &Vigil) -> Value {
    vigil.get("/v1/runs?all=true").json()
}

#[test]
fn a_command_gives_its_status_and_output_and_leaves_nothing() {
    let vigil = Vigil::started();
    let (said, go) = (vigil.gate(), vigil.gate());
    let script = format!("sleep 3600 & {}; {}; cat; echo \"$A\" >&2; exit 3", said.say("$!"), go.hold());
    let asked = command(&vigil, &script, json!({"input": "\"in\"\n", "env": {"A": "é"}})).write().unwrap();
    let leftover = said.hear_process();
    go.open();
    let answer = Response::read(asked).unwrap();
    let wanted =
        json!({"state": "crashed", "exit_code": 3, "stdout": "\"in\"\n", "stderr": "é\n", "stdout_dropped": 0});
    assert_fields(&answer.expect(200), wanted);
    serde_json::from_slice::<vigil::api::Finished>(&answer.body).unwrap();
    assert!(!leftover.is_alive());
    assert_eq!(records(&vigil), json!([]));
}

#[test]
fn output_of_any_size_and_encoding_comes_back_whole_or_from_its_end() {
    let vigil = Vigil::started();
    let run = |script: &str, fields| command(&vigil, script, fields).send().expect(200);
    let text = "a€\n😀".repeat(40_000);
    assert!(run("cat", json!({"input": text}))["stdout"] == text);
    let bytes: Vec<_> = (0..300_001_u32).map(|n| (n % 251) as u8).collect();
    let binary = json!({"base64": STANDARD.encode(&bytes)});
    assert!(run("cat", json!({"input": binary}))["stdout"] == binary);

    assert_fields(&run("printf a€€", json!({"output_max": 5})), json!({"stdout": "€", "stdout_dropped": 4}));
    assert_fields(&run("echo a", json!({"output_max": 0})), json!({"stdout": "", "stdout_dropped": 2}));
    assert_eq!(run("printf 'a\\342'", json!({}))["stdout"], json!({"base64": "YeI="}));
    let flood = run("seq 300000 >&2", json!({"output_max": "100K"}));
    let all: String = (1..=300_000).map(|n| format!("{n}\n")).collect();
    assert!(flood["stderr"] == all[all.len() - 102_400..] && flood["stderr_dropped"] == all.len() - 102_400);
    assert_eq!(run("exit 0", json!({"input": text}))["state"], "exited");
}

#[test]
fn a_time_out_a_failed_launch_and_bad_input_each_say_so() {
    let vigil = Vigil::started();
    let late = command(&vigil, "sleep 3600", json!({"timeout": "50ms"})).send().expect(200);
    assert_fields(&late, json!({"state": "stopped", "cause": "timeout"}));
    let missing = vigil.post("/v1/commands", json!({"command": ["/no/such"]}));
    missing.refused("launch_failed");
    assert_fields(&missing.json()["run"], json!({"error_step": "exec", "errno": libc::ENOENT}));
    command(&vigil, "true", json!({"restart": "always"})).send().refused("invalid");
    vigil.post("/v1/commands", json!({"command": []})).refused("invalid");
    assert_eq!(records(&vigil), json!([]));
}

#[test]
fn hanging_up_ends_the_command() {
    let vigil = Vigil::started();
    let said = vigil.gate();
    let asked = command(&vigil, &format!("setsid sleep 3600 & {}; wait", said.say("$!")), json!({})).write().unwrap();
    let descendant = said.hear_process();
    drop(asked);
    descendant.wait();
    until("its deletion", || records(&vigil) == json!([]));
}

#[test]
fn a_command_is_run_once_across_the_daemons_death_and_its_stop() {
    let vigil = Vigil::started();
    let (said, go) = (vigil.gate(), vigil.gate());
    let script = format!("read line; {}; {}; echo $line $$; cat", said.say("$$"), go.hold());
    let request = command(&vigil, &script, json!({"input": "one\ntwo\n"})).header("Idempotency-Key", "k");
    let _first = request.write().unwrap();
    let pid = said.hear();
    vigil.crash_and_recover();
    let _second = request.write().unwrap();
    vigil.ok(&["daemon", "stop"]);
    vigil.start();
    let third = request.write().unwrap();
    go.open();
    let answer = Response::read(third).unwrap();
    assert_eq!(answer.expect(200)["stdout"], format!("one {pid}\ntwo\n"));
    assert_eq!(answer.header("vigil-replay"), Some("same"));
    assert_eq!(records(&vigil), json!([]));
    request.header("Vigil-Repeat", "answered").send().refused("not_found");
}
