//! `vigil item` and `vigil approval`.

use crate::common::*;

#[test]
fn an_item_is_opened_begun_listed_and_ended_by_the_id_that_was_printed() {
    let v = Vigil::started();
    v.sleeper(&["--name", "a"]);
    let turn = v.ok(&["item", "start", "a", "--kind", "turn", "--session", "s", "--title", "- fix it"]);
    let tool = v.ok(&["item", "start", "a", "--kind", "tool", "--in", turn.trim(), "--pending", "--key", "k"]);
    v.refused(&["approval", "wait", turn.trim()], "invalid");
    assert_eq!(v.ok(&["item", "begin", tool.trim()]), "running\n");
    assert!(v.ok(&["item", "ls", "a"]).contains(&format!("\n└─ {}", tool.trim())));
    assert_eq!(v.ok(&["item", "end", turn.trim(), "--state", "failed"]), "failed\n");
    assert_fields(&v.json(&["item", "ls", "a", "--key", "k"])[0], json!({"state": "interrupted"}));
    assert_eq!(v.json(&["item", "ls", "--open"]), json!([]));
}

#[test]
fn data_comes_from_an_argument_a_file_or_stdin_and_keeps_every_digit() {
    let v = Vigil::started();
    v.sleeper(&["--name", "a"]);
    let data = r#"{"n":123456789012345678901234567890}"#;
    std::fs::write(v.path("data.json"), data).unwrap();
    for given in [&format!("'{data}'"), "@data.json", "@- < data.json"] {
        let item = v.shell(&format!("vigil --json item start a --kind tool --data {given}")).finish().ok().out();
        assert!(item.contains(data), "{item}");
    }
    for (given, code) in [("{oops", "invalid"), ("@missing", "invalid"), ("@/dev/zero", "too_large")] {
        assert!(v.refused(&["item", "start", "a", "--kind", "tool", "--data", given], code).contains("--data"));
    }
}

#[test]
fn an_agent_that_asks_goes_on_only_when_it_is_allowed() {
    let v = Vigil::started();
    for (answer, printed) in [("allow", "allowed\nwent on\n"), ("deny", "denied\n")] {
        let run = v.detach(&["--name", answer], "vigil approval ask --title 'Push?' --wait && echo went on");
        let asked = v.await_event("item.pending", run.id());
        let waiting = v.ok(&["approval", "ls"]);
        assert!(waiting.lines().count() == 2 && waiting.contains(answer) && waiting.contains("Push?"), "{waiting}");
        v.ok(&["approval", answer, asked["item"].id()]);
        v.wait(run.id());
        assert_eq!(v.logs(run.id()), printed);
    }
}

#[test]
fn an_approval_that_times_out_fails_its_asker_and_refuses_a_late_answer() {
    let v = Vigil::started();
    v.sleeper(&["--name", "a"]);
    let asked = v.cli(&["--json", "approval", "ask", "a", "--wait", "--timeout", "50ms"]).exits(1);
    assert!(asked.err().contains("approval_expired"));
    assert_fields(&asked.json(), json!({"state": "expired"}));
    v.refused(&["approval", "allow", asked.json().id()], "approval_expired");
}

#[test]
fn an_asker_gets_its_answer_across_the_death_of_the_daemon() {
    let v = Vigil::without_revival();
    let run = v.sleeper(&[]);
    let asker = v.spawn(&["--json", "approval", "ask", run.id(), "--key", "k", "--wait"]);
    let asked = v.await_event("item.pending", run.id());
    v.crash_and_recover();
    v.ok(&["approval", "allow", asked["item"].id(), "--result", r#"{"scope": "once"}"#]);
    assert_fields(&asker.finish().ok().json(), json!({"state": "allowed", "result": {"scope": "once"}}));
}
