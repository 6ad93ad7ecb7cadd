//! Requests that must be refused with a stable code and a message that names the cause.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use vigil::api::limits;

use crate::common::*;

/// A launch of `true` with more fields.
fn launch_with(fields: Value) -> Value {
    let mut body = json!({"command": ["true"]});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

fn labels(count: usize) -> Value {
    (0..count).map(|index| (format!("key{index}"), "value")).collect()
}

/// Asserts that the refusals left no record, and cost no daemon.
fn assert_untouched(vigil: &Vigil) {
    assert_eq!(vigil.events().iter().map(|event| event.text("kind")).collect::<Vec<_>>(), ["daemon.started"]);
    assert!(cgroup::children(vigil.root.join("agents")).is_empty());
}

#[test]
fn every_verb_names_an_unknown_agent() {
    let vigil = Vigil::started();
    let verbs =
        ["inspect", "history", "wait", "stop", "kill", "pause", "resume", "start", "restart", "archive", "rm", "logs"];
    for verb in verbs {
        for reference in ["nobody", "r_0123456789abcdef"] {
            let output = vigil.cli(&["--json", verb, reference]).exits(if verb == "wait" { 125 } else { 1 });
            assert!(output.refused("not_found").contains(reference), "{output:?}");
        }
    }
    assert_untouched(&vigil);
}

#[test]
fn a_malformed_launch_is_refused_with_its_cause() {
    let vigil = Vigil::started();
    let cases = [
        (json!({"command": []}), "command"),
        (json!({"command": "true"}), "command"),
        (json!({"command": ["a\0b"]}), "NUL"),
        (json!({"command": [{"base64": "!"}]}), "base64"),
        (json!({"comand": ["true"]}), "comand"),
        (json!({"cwd": "relative"}), "cwd"),
        (json!({"cwd": "/a\0b"}), "NUL"),
        (json!({"env": {"A": "a\0b"}}), "NUL"),
        (json!({"env": {"A=B": "c"}}), "env"),
        (json!({"labels": {"a": 1}}), "labels"),
        (json!({"labels": {"": "a"}}), "label"),
        (json!({"name": ""}), "name"),
        (json!({"name": "a b"}), "name"),
        (json!({"name": "-a"}), "name"),
        (json!({"name": "r_0123456789abcdef"}), "run id"),
        (json!({"name": "n".repeat(129)}), "128"),
        (json!({"grace": "soon"}), "soon"),
        (json!({"timeout": "-1s"}), "-1s"),
        (json!({"timeout": "99999999999999999999h"}), "longer"),
        (json!({"memory": "lots"}), "lots"),
        (json!({"cpus": -1}), "cpus"),
        (json!({"restart": "sometimes"}), "sometimes"),
        (json!({"umask": 0o1000}), "umask"),
        (json!({"owner": 0}), "0"),
        (json!({"owner": -1}), "owner"),
        (json!({"tty": true, "tty_size": {"rows": 0, "cols": 0}}), "rows"),
        (json!({"foreground": ["stdin"]}), "descriptor"),
    ];
    let wrong = cases.into_iter().filter_map(|(fields, cause)| {
        let answer = vigil.post("/v1/runs", launch_with(fields.clone()));
        let named = answer.json()["error"]["code"] == "invalid" && answer.text().contains(cause);
        (answer.status != 400 || !named).then(|| format!("{fields} gave {} {}", answer.status, answer.text()))
    });
    assert_eq!(wrong.collect::<Vec<_>>(), [""; 0]);
    assert_untouched(&vigil);
}

#[test]
fn a_body_that_is_not_json_is_refused() {
    let vigil = Vigil::started();
    let nested = "[".repeat(100_000);
    let bodies: [&[u8]; 6] = [b"", b"{", b"null", b"\xff\xfe", br#"{"command": ["true"]} more"#, nested.as_bytes()];
    for body in bodies {
        vigil.request("POST", "/v1/runs").body(body).send().refused("invalid");
    }
    assert_untouched(&vigil);
}

#[test]
fn a_bad_route_query_or_option_has_a_json_error() {
    let vigil = Vigil::new();
    let run = vigil.sleeper(&["--name", "a"]);
    vigil.get("/v1/nothing").refused("not_found");
    vigil.get("/v1/items/nothing").refused("not_found");
    vigil.get("/v1/runs/@self").refused("not_found");
    assert!(vigil.request("PUT", "/v1/runs").send().json()["error"]["code"].is_string());
    assert!(vigil.get("/v1/runs/%FF%00").json()["error"]["code"].is_string());
    let queries = ["runs?live=maybe", "runs?colour=red", "runs/a/wait?until=never", "events?since=x", "items?kind=cat"];
    for query in queries {
        vigil.get(&format!("/v1/{query}")).refused("invalid");
    }
    assert!(vigil.post("/v1/runs/a/kill", json!({"signal": "SIGWHAT"})).refused("invalid").contains("SIGWHAT"));
    assert!(vigil.post("/v1/runs/a/stop", json!({"grase": "1s"})).refused("invalid").contains("grase"));
    for (args, word) in [(["kill", "a", "--signal", "WHAT"], "WHAT"), (["stop", "a", "--grace", "soon"], "soon")] {
        assert!(vigil.cli(&args).exits(2).err().contains(word));
    }
    assert_fields(&vigil.inspect("a"), json!({"id": run["id"], "state": "running"}));
}

#[test]
fn a_launch_at_each_limit_is_taken_and_one_past_it_is_too_large() {
    let vigil = Vigil::started();
    let with = |extra: usize| {
        [
            json!({"labels": labels(limits::LABELS + extra)}),
            json!({"labels": {"k".repeat(limits::KEY_BYTES + extra): "v"}}),
            json!({"labels": {"k": "v".repeat(limits::TITLE_BYTES + extra)}}),
        ]
    };
    let argument = "a".repeat(100_000);
    let command =
        |bytes: usize| json!({"command": ([vec!["true"], vec![argument.as_str(); bytes / 100_000]].concat())});
    for fields in with(1).into_iter().chain([command(limits::COMMAND_BYTES + 100_000)]) {
        vigil.post("/v1/runs", launch_with(fields)).refused("too_large");
    }
    let key = "k".repeat(limits::KEY_BYTES + 1);
    let keyed = vigil.request("POST", "/v1/runs").header("Idempotency-Key", &key);
    keyed.json(&launch_with(json!({}))).send().refused("too_large");
    assert_untouched(&vigil);

    let largest: Value = (0..limits::LABELS).map(|key| (key.to_string(), "v".repeat(limits::TITLE_BYTES))).collect();
    for fields in with(0).into_iter().chain([command(1_000_000), json!({"labels": largest})]) {
        let run = vigil.launch(launch_with(fields));
        assert_eq!(vigil.wait(run.id())["state"], "exited");
    }
}

#[test]
fn an_oversized_request_is_refused_before_its_body_is_sent() {
    let vigil = Vigil::started();
    let mut stream = UnixStream::connect(vigil.socket()).unwrap();
    write!(stream, "POST /v1/runs HTTP/1.1\r\nHost: v\r\nContent-Length: {}\r\n\r\n", limits::REQUEST_BYTES + 1)
        .unwrap();
    Response::read(stream).unwrap().refused("too_large");
}

#[test]
fn garbage_and_half_a_request_hold_up_nobody() {
    let vigil = Vigil::started();
    let send = |bytes: &[u8]| {
        let mut stream = UnixStream::connect(vigil.socket()).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    };
    let _stalled = [send(b""), send(b"GET /v1/ru"), send(b"POST /v1/runs HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")];
    let mut garbage = send(b"\0\xff\x16\x03\x01 not http\r\n\r\n");
    garbage.set_read_timeout(Some(patience())).unwrap();
    garbage.read_to_end(&mut Vec::new()).unwrap();
    assert_untouched(&vigil);
}

#[test]
fn connections_past_the_limit_are_refused_at_once_and_agents_are_still_watched() {
    let hard = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard }).unwrap();
    assert!(hard.is_none_or(|hard| hard > 2 * limits::CONNECTIONS as u64), "this test needs `ulimit -Hn` above 8192");

    let vigil = Vigil::started();
    let run = vigil.sleeper(&[]);
    let mut events = vigil.follow(vigil.status().number("seq"));
    let crowd: Vec<_> = (0..limits::CONNECTIONS).map(|_| UnixStream::connect(vigil.socket()).unwrap()).collect();
    vigil.get("/v1/runs").refused("at_capacity");
    run.process().kill();
    assert_eq!(events.next().unwrap()["kind"], "run.crashed");

    drop(crowd);
    until("room for a connection", || vigil.get("/v1/runs").status == 200);
}
