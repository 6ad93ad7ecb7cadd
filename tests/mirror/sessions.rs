//! What an agent is doing stays true where it fires no hook, and its work stays in its own run.

use crate::common::*;
use crate::stand_in::StandIn;

fn now() -> String {
    format!("{:.3}", jiff::Timestamp::now())
}

fn codex_event(payload: Value) -> Value {
    json!({"type": "event_msg", "payload": payload})
}

#[test]
fn a_session_is_idle_from_its_start_and_a_nested_agent_does_not_take_its_place() {
    let agent = StandIn::launch("claude", &[], &[]);
    let run = agent.vigil.inspect("a");
    assert_eq!(run["activity"], "idle");
    assert_fields(
        &run["session"],
        json!({"agent": "claude", "id": "s", "empty": true, "directory": agent.vigil.dir()}),
    );

    let nested = r#"echo '{"hook_event_name": "SessionStart", "session_id": "inner"}' > inner"#;
    agent.run(&format!("{nested}; sh -c 'vigil hook codex < inner; true'"));
    assert_eq!(agent.vigil.inspect("a")["session"], run["session"]);
    agent.vigil.post("/v1/runs/a/session", json!({"agent": "claude", "id": "--help"})).refused("invalid");
}

#[test]
fn a_codex_turn_that_fails_closes_from_its_transcript_even_while_the_daemon_is_dead() {
    let agent = StandIn::launch("codex", &[], &[]);
    let failure = |turn| codex_event(json!({"type": "task_complete", "turn_id": turn, "error": {"message": "boom"}}));
    agent.prompt("one");
    agent.note(failure("one"));
    agent.becomes("idle");

    agent.prompt("two");
    agent.note(failure("one"));
    let daemon = agent.vigil.daemon();
    daemon.suspend();
    agent.note(codex_event(json!({"type": "turn_aborted", "turn_id": "two"})));
    daemon.kill();
    agent.becomes("idle");
    assert_eq!(agent.outline(), ["turn failed", "turn interrupted"]);
    assert_eq!(crate::items(&agent.vigil, "a")[0]["result"], json!({"error": "boom"}));
}

#[test]
fn esc_or_a_refusal_in_gemini_closes_the_turn_that_was_open_then_and_no_later_one() {
    let agent = StandIn::launch("gemini", &[], &[]);
    let cancelled = || json!({"type": "info", "content": "Request cancelled.", "timestamp": now()});
    agent.prompt("");
    agent.note(cancelled());
    agent.becomes("idle");

    agent.prompt("");
    agent.ask("rm");
    agent.decision();
    let result = json!([{"functionResponse": {"response": {"error": "Reason: User denied execution."}}}]);
    agent.note(json!({"type": "gemini", "toolCalls": [{"status": "cancelled", "timestamp": now(), "result": result}]}));
    agent.becomes("working");
    assert_eq!(agent.outline(), ["turn interrupted", "turn running", "  tool cancelled", "    approval denied"]);
}

#[test]
fn geminis_conversation_is_the_one_that_its_transcript_names() {
    let agent = StandIn::launch("gemini", &[], &[]);
    agent.note(json!({"sessionId": "on disk", "kind": "main"}));
    agent.converse();
    assert_eq!(agent.vigil.inspect("a")["session"]["id"], "on disk");
    assert_eq!(crate::items(&agent.vigil, "a")[0]["session"], "on disk");
}

#[test]
fn an_answer_in_claudes_own_prompt_closes_the_approval_at_once() {
    let agent = StandIn::launch("claude", &[], &[]);
    agent.prompt("one");
    agent.ask("long");
    agent.decision();
    agent.note(json!({"type": "call-started", "toolUseId": "long"}));
    agent.becomes("working");
    agent.ask("bad");
    agent.decision();
    agent.fire("Interrupt", json!({"reason": "permission_denied"}));
    let wanted = ["  tool interrupted", "    approval allowed", "  tool cancelled", "    approval denied"];
    assert_eq!(agent.outline()[1..], wanted);
}

#[test]
fn codexs_title_tells_an_approved_command_and_its_transcript_a_refused_one() {
    let agent = StandIn::launch("codex", &[], &[]);
    let answer = |id| {
        agent.ask(id);
        agent.decision();
        agent.run(r"printf '\033]0;[ ! ] Action Required | app\007\033]0;⠋ app\007'");
    };
    agent.run("echo ready");
    agent.prompt("one");
    answer("long");
    agent.becomes("working");

    agent.note(codex_event(json!({"type": "item_completed", "item": {"id": "bad", "status": "declined"}})));
    agent.ask("bad");
    agent.decision();
    agent.fire("Interrupt", json!({}));
    let wanted = ["  tool interrupted", "    approval allowed", "  tool cancelled", "    approval denied"];
    assert_eq!(agent.outline()[1..], wanted);
}

#[test]
fn the_activity_time_out_spares_a_long_tool_call_and_ends_a_silent_turn() {
    let vigil = Vigil::started();
    // On a busy machine the deadline can come before the first report.
    let run = eventually("a run that took its call in time", || {
        let run = vigil.sleeper(&["--activity-timeout", "300ms"]);
        let call = vigil.post(&format!("/v1/runs/{}/items", run.id()), json!({"kind": "tool"}));
        (call.status == 201).then(|| call.json())
    });
    vigil.let_pass("400ms");
    assert_eq!(vigil.inspect(run.text("run"))["state"], "running");
    vigil.open_item(run.text("run"), json!({"kind": "turn"}));
    vigil.ok(&["item", "end", run.id()]);
    assert_fields(
        &vigil.wait(run.text("run")),
        json!({"state": "stopped", "cause": "idle_timeout", "hibernated": false}),
    );
}

#[test]
fn codex_is_kept_from_its_shared_server_and_what_cannot_be_kept_in_a_run_is_warned_of() {
    let vigil = Vigil::new();
    for name in ["codex", "claude"] {
        std::fs::write(vigil.path(name), "echo \"[${CODEX_EXEC_SERVER_URL-unset}]\"").unwrap();
    }
    assert_eq!(vigil.ok(&["run", "--", "sh", "codex"]).trim(), "[]");
    assert_eq!(vigil.ok(&["run", "-e", "CODEX_EXEC_SERVER_URL=mine", "--", "sh", "codex"]).trim(), "[mine]");
    assert_eq!(vigil.ok(&["run", "--", "sh", "codex", "exec", "go"]).trim(), "[unset]");
    let warned = vigil.cli(&["run", "-d", "--", "sh", "claude", "--bg", "go"]).ok().err();
    assert!(warned.contains("vigil run -d -t -- claude"), "{warned}");
}

#[test]
fn only_claudes_commands_are_runs_and_they_never_push_a_top_level_run_out() {
    let vigil = Vigil::new().with_config("[retention]\nmax_runs = 2");
    let wrapped = quoted("source /dev/null && eval 'echo \"a b\"' < /dev/null && pwd -P >| /dev/null");
    let helpers = "CLAUDE_PROJECT_DIR=/ vigil-shell 'echo status'; vigil-shell 'vigil hook claude || true' < /dev/null";
    vigil.ok(&["run", "--name", "older", "--", "true"]);
    let printed = vigil.ok(&["run", "--name", "a", "--", "sh", "-c", &format!("vigil-shell {wrapped}; {helpers}")]);
    assert_eq!(printed.trim(), "a b\nstatus");
    let launched = vigil.events().into_iter().filter(|event| event["kind"] == "run.starting");
    let below: Vec<_> = launched.filter(|event| event["run"]["parent"].is_string()).collect();
    assert!(matches!(&below[..], [only] if only["run"]["command"][2] == "echo \"a b\""), "{below:?}");

    vigil.detach(&["--name", "busy"], "for n in 1 2 3 4; do vigil-shell true; done; sleep 3600");
    until("only the newest commands are left", || {
        let runs = vigil.json(&["ps", "--all"]);
        runs.list().iter().filter(|run| run["parent"] == vigil.inspect("busy")["id"]).count() == 2
            && vigil.get(&format!("/v1/runs/{}", below[0]["run"].id())).status == 404
    });
    assert_eq!(vigil.json(&["ps"]).each("name")[..3], ["older", "a", "busy"]);
}
