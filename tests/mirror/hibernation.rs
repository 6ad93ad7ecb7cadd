//! An idle agent is ended, and brought back in its conversation.

use crate::common::*;
use crate::stand_in::StandIn;

fn arguments(run: &Value) -> Vec<&str> {
    run["command"].list()[2..].iter().map(|word| word.as_str().unwrap()).collect()
}

#[test]
fn a_busy_agent_is_refused_and_an_idle_one_comes_back_as_itself_after_a_reboot_and_a_prune() {
    in_mount_namespace(|| {
        let agent = StandIn::launch("claude", &[], &["--label", "team=web", "--restart", "always"]);
        let vigil = &agent.vigil;
        agent.prompt("one");
        assert!(vigil.refused(&["hibernate", "a"], "agent_busy").contains("a is working"));
        agent.fire("Stop", json!({"background_tasks": [{"id": "server"}]}));
        assert!(vigil.refused(&["hibernate", "a"], "agent_busy").contains("in the background"));
        agent.fire("Stop", json!({"background_tasks": []}));

        let asleep = vigil.json(&["hibernate", "a"]);
        assert_fields(
            &asleep,
            json!({"state": "stopped", "hibernated": true, "activity": null, "next_restart_at": null}),
        );
        assert!(!asleep.cgroup().exists());
        assert_eq!(vigil.json(&["hibernate", "a"]).id(), asleep.id());

        vigil.kill_both();
        assert!(cgroup::destroy(&vigil.root));
        std::fs::write(vigil.path("boot"), "11111111-2222-4333-8444-555555555555\n").unwrap();
        vigil.shell("mount --bind boot /proc/sys/kernel/random/boot_id").finish().ok();
        assert_eq!(vigil.inspect("a")["hibernated"], true);
        assert_eq!(vigil.post("/v1/prune", json!({})).expect(200)["runs"], 0);
        assert_eq!(vigil.json(&["history"]).each("id"), [asleep.id()]);

        let woken = vigil.json(&["start", "--resume", "a"]);
        assert_fields(
            &woken,
            json!({"name": "a", "attempt": 2, "labels": {"team": "web"}, "cwd": asleep["cwd"], "tty": true}),
        );
        assert_eq!(arguments(&woken), ["--resume", "s", "--model", "m"]);
        assert_eq!(vigil.post("/v1/prune", json!({})).expect(200)["runs"], 1);
        assert_eq!(arguments(&vigil.json(&["restart", "a"])), ["--model", "m", "first"]);
        vigil.shell("umount /proc/sys/kernel/random/boot_id").finish().ok();
    });
}

#[test]
fn send_and_attach_wake_a_hibernated_agent_once_and_looking_on_does_not() {
    let agent = StandIn::launch("codex", &[], &[]);
    let vigil = &agent.vigil;
    agent.converse();
    vigil.ok(&["hibernate", "a"]);
    let sent = race(2, |racer| vigil.cli(&["send", "a", &format!("line {racer}")]));
    sent.into_iter().for_each(|output| drop(output.ok()));
    until("both lines are heard", || (0..2).all(|racer| vigil.logs("a").contains(&format!("heard line {racer}"))));
    assert_eq!(vigil.inspect("a")["attempt"], 2);

    // Codex reports nothing until its next prompt, and can be hibernated again before that.
    vigil.ok(&["hibernate", "a"]);
    vigil.pty(&["attach", "a", "--read-only"]).status();
    assert_eq!(vigil.inspect("a")["hibernated"], true);
    let terminal = vigil.pty(&["attach", "a"]);
    terminal.send("typed\n");
    terminal.expect("heard typed");
    assert_eq!(arguments(&vigil.inspect("a")), ["resume", "s", "--model", "m"]);
}

#[test]
fn a_hibernated_task_gives_up_its_slot_and_wakes_outside_its_queue() {
    let agent = StandIn::launch("codex", &[], &["--queue", "q"]);
    let vigil = &agent.vigil;
    agent.converse();
    vigil.detach(&["--name", "next", "--queue", "q"], "exec sleep 3600");
    vigil.ok(&["hibernate", "a"]);
    assert_eq!(vigil.get("/v1/tasks/a/wait").expect(200)["reason"], "it was hibernated");
    vigil.get("/v1/tasks/next/wait?started=true").expect(200);
    vigil.ok(&["send", "a", "wake up"]);
    assert_fields(&vigil.get("/v1/queues/q").expect(200), json!({"busy": 1, "running": 1}));
}

#[test]
fn a_wake_that_cannot_launch_leaves_the_agent_hibernated() {
    let directory = tempfile::tempdir().unwrap();
    let agent = StandIn::launch("codex", &[], &["--cwd", directory.path().to_str().unwrap()]);
    let vigil = &agent.vigil;
    agent.converse();
    vigil.ok(&["hibernate", "a"]);
    std::fs::remove_dir(&directory).unwrap();
    vigil.refused(&["send", "a", "early"], "launch_failed");
    vigil.post("/v1/prune", json!({})).expect(200);
    assert_fields(&vigil.inspect("a"), json!({"state": "error", "hibernated": true}));

    std::fs::create_dir(&directory).unwrap();
    vigil.ok(&["send", "a", "wake up"]);
    assert_eq!(arguments(&vigil.inspect("a")), ["resume", "s", "--model", "m"]);
    assert_eq!(vigil.json(&["stop", "a"])["hibernated"], false);
    assert_eq!(vigil.post("/v1/prune", json!({})).expect(200)["runs"], 2);
}

#[test]
fn only_idle_time_counts_towards_hibernate_after() {
    let vigil = Vigil::started();
    std::fs::write(vigil.path("gemini"), "sleep 3600").unwrap();
    vigil.ok(&["run", "-d", "--name", "a", "--hibernate-after", "100ms", "--", "sh", "gemini"]);
    vigil.let_pass("150ms");
    let turn = vigil.open_item("a", json!({"kind": "turn"}));
    vigil.post("/v1/runs/a/session", json!({"agent": "gemini", "id": "s"})).expect(200);
    vigil.let_pass("150ms");
    vigil.crash_and_recover();
    assert_eq!(vigil.inspect("a")["activity"], "working");
    vigil.ok(&["item", "end", turn.id()]);
    assert_fields(&vigil.wait("a"), json!({"state": "stopped", "cause": "idle_timeout", "hibernated": true}));
    assert_eq!(arguments(&vigil.json(&["start", "--resume", "a"])), ["--resume", "s"]);
}

#[test]
fn a_gemini_whose_transcript_is_gone_or_lacks_its_first_line_is_not_hibernated() {
    let agent = StandIn::launch("gemini", &[], &[]);
    let vigil = &agent.vigil;
    let is_refused = || {
        agent.converse();
        assert_eq!(vigil.inspect("a")["session"]["unsaved"], true);
        assert!(vigil.refused(&["hibernate", "a"], "unsupported").contains("transcript is missing or damaged"));
    };
    assert_eq!(vigil.inspect("a")["session"]["unsaved"], Value::Null);
    is_refused();
    agent.note(json!({"id": "m", "type": "user", "content": "hello"}));
    is_refused();

    std::fs::remove_file(vigil.path("not/yet/there.jsonl")).unwrap();
    agent.note(json!({"sessionId": "s", "kind": "main"}));
    agent.converse();
    assert_eq!(vigil.json(&["hibernate", "a"])["hibernated"], true);
}

#[test]
fn hibernate_after_spares_an_unsaved_conversation() {
    let vigil = Vigil::started();
    std::fs::write(vigil.path("gemini"), "sleep 3600").unwrap();
    vigil.ok(&["run", "-d", "--name", "a", "--hibernate-after", "100ms", "--", "sh", "gemini"]);
    vigil.post("/v1/runs/a/session", json!({"agent": "gemini", "id": "s", "unsaved": true})).expect(200);
    vigil.let_pass("150ms");
    vigil.crash_and_recover();
    vigil.let_pass("150ms");
    assert_eq!(vigil.inspect("a")["state"], "running");
    vigil.post("/v1/runs/a/session", json!({"agent": "gemini", "id": "s"})).expect(200);
    assert_eq!(vigil.wait("a")["hibernated"], true);
}

#[test]
fn an_agent_that_could_not_be_brought_back_is_not_hibernated() {
    let vigil = Vigil::new();
    vigil.sleeper(&["--name", "a"]);
    assert!(vigil.refused(&["hibernate", "a"], "unsupported").contains("vigil setup"));
    vigil.post("/v1/runs/a/session", json!({"agent": "claude", "id": "s"})).expect(200);
    assert!(vigil.refused(&["hibernate", "a"], "unsupported").contains("does not plainly run claude"));
    assert_eq!(vigil.inspect("a")["state"], "running");
    vigil.ok(&["stop", "a"]);
    vigil.refused(&["hibernate", "a"], "not_running");
    vigil.refused(&["start", "--resume", "a"], "unsupported");
    assert!(vigil.cli(&["run", "--hibernate-after", "1m", "--", "true"]).err().contains("add -d"));
}
