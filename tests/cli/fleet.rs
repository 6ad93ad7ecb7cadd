//! Choosing among many agents, and acting on several.

use std::fs;

use crate::common::*;

#[test]
fn ps_chooses_by_state_and_by_activity() {
    let v = Vigil::started();
    v.wait(v.detach(&["--name", "broken"], "exit 3").id());
    for (name, kind) in [("asking", "approval"), ("busy", "turn")] {
        v.sleeper(&["--name", name]);
        v.ok(&["item", "start", name, "--kind", kind]);
    }
    v.ok(&["pause", "busy"]);
    for (options, expected) in [
        (&["--state", "crashed,paused"][..], &["broken", "busy"][..]),
        (&["--state", "crashed", "--state", "running"], &["broken", "asking"]),
        (&["--activity", "waiting,idle"], &["asking"]),
        (&["--activity", "working", "--state", "running"], &[]),
    ] {
        assert_eq!(v.json(&[&["ps"], options].concat()).each("name"), expected, "{options:?}");
    }
    assert_eq!(v.get("/v1/runs?state=running,paused&limit=1").expect(200).each("name"), ["asking"]);
    assert!(v.cli(&["ps", "--state", "waiting"]).exits(2).err().contains("an activity, not a state"));
}

#[test]
fn stop_by_label_ends_the_live_and_cancels_the_pending_and_touches_no_other() {
    let v = Vigil::started();
    let web = |name| ["--name", name, "--label", "team=web"];
    v.sleeper(&web("live"));
    v.sleeper(&[&web("below")[..], &["--parent", "live"]].concat());
    v.sleeper(&["--name", "other", "--label", "team=core"]);
    v.wait(v.detach(&web("done"), "true").id());
    v.wait(v.detach(&[&web("looping")[..], &["--restart", "always", "--backoff", "1h"]].concat(), "exit 1").id());
    assert_eq!(v.json(&["stop", "-l", "team=web"]).each("name"), ["live", "looping"]);
    assert_eq!(v.json(&["ps", "--live"]).each("name"), ["other"]);
    assert_eq!(v.inspect("looping")["next_restart_at"], Value::Null);
    assert_eq!(v.json(&["stop", "-l", "team=web"]), json!([]));
    assert!(v.cli(&["stop", "-l", "team=wbe"]).ok().err().contains("no agent is labelled team=wbe"));
    for wrong in [&["stop"][..], &["stop", "-l", ""], &["stop", "other", "-l", "team"]] {
        v.cli(wrong).exits(2);
    }
    assert_eq!(v.json(&["stop", "-l", "team=core"]).each("name"), ["other"]);
}

#[test]
fn a_wait_for_several_tells_of_each_as_it_comes_and_gives_the_first_failure_in_their_order() {
    let v = Vigil::started();
    let gate = v.gate();
    v.detach(&["--name", "slow", "--label", "batch=1"], &format!("{}; exit 5", gate.hold()));
    v.detach(&["--name", "good", "--label", "batch=1"], "true");
    v.detach(&["--name", "bad"], "exit 6");
    let waiting = v.spawn(&["wait", "good", "slow", "typo", "bad"]);
    waiting.expect("bad crashed (code 6)");
    waiting.expect_stderr("typo");
    gate.open();
    assert!(waiting.finish().exits(5).out().ends_with("slow crashed (code 5)\n"));
    assert_eq!(v.cli(&["--json", "wait", "bad", "good"]).exits(6).json().each("name"), ["bad", "good"]);
    assert_eq!(v.cli(&["--json", "wait", "-l", "batch=1"]).exits(5).json().each("name"), ["slow", "good"]);
    v.cli(&["wait", "good", "typo"]).exits(125);
    v.cli(&["wait", "-l", "batch=2"]).exits(125);
}

#[test]
fn a_final_wait_follows_restarts_through_a_crash_and_the_deletion_of_earlier_runs() {
    let v = Vigil::started();
    let (said, held) = (v.gate(), v.gate());
    let script = format!("{}; {}; echo >> tries; [ $(wc -l < tries) = 3 ]", said.say("up"), held.hold());
    let first = v.detach(&["--name", "a", "--restart", "on-failure", "--backoff", "1ms"], &script);
    let waiting = v.spawn(&["--json", "wait", "--final", "a"]);
    said.hear();
    held.open();
    said.hear();
    assert_eq!(v.get(&format!("/v1/runs/{}/wait", first.id())).expect(200)["state"], "crashed");
    v.ok(&["rm", first.id()]);
    v.crash_and_recover();
    held.open();
    said.hear();
    held.open();
    assert_fields(&waiting.finish().ok().json(), json!({"attempt": 3, "state": "exited"}));

    v.wait(v.detach(&["--name", "b", "--restart", "always", "--backoff", "1h"], "exit 9").id());
    let waiting = v.spawn(&["wait", "--final", "b"]);
    v.ok(&["stop", "b"]);
    waiting.finish().exits(9);
}

#[test]
fn the_start_of_an_id_is_enough_unless_it_is_ambiguous_or_a_name() {
    let v = Vigil::started();
    // Of seventeen ids, two have the same first digit.
    let mut ids: Vec<_> = (0..17).map(|_| v.launch(json!({"command": ["true"]})).id().to_owned()).collect();
    ids.sort();
    let shared = &ids.windows(2).find(|pair| pair[0][..3] == pair[1][..3]).unwrap()[0][..3];
    assert!(v.refused(&["inspect", shared], "invalid").contains("ambiguous"));
    assert_eq!(v.wait(&ids[0][..12]).id(), ids[0]);
    let start = &ids[1][..12];
    assert_eq!(v.cli(&["--json", "events", "--agent", start, "--kind", "run.starting"]).json()["run"].id(), ids[1]);
    let named = v.sleeper(&["--name", start]);
    assert_eq!(v.inspect(start).id(), named.id());
    for nothing in ["r_", "r_%", "r_00000000000000000", &ids[0][2..12]] {
        v.refused(&["inspect", nothing], "not_found");
    }
    let approval = v.json(&["approval", "ask", start]);
    assert_eq!(v.json(&["approval", "allow", &approval.id()[..8]]).id(), approval.id());
}

#[test]
fn events_begin_now_or_at_a_time() {
    let v = Vigil::started();
    v.wait(v.detach(&["--name", "old"], "true").id());
    let between = jiff::Timestamp::now().to_string();
    v.wait(v.detach(&["--name", "new"], "true").id());
    let names = |since: &str| {
        let events = v.cli(&["--json", "events", "--since", since, "--kind", "run.starting"]).ok().json_lines();
        events.iter().map(|event| event["run"].text("name").to_owned()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(
        ["0", "1h", "2001-02-03", &between, "now", "2999-01-01"].map(names),
        ["old new", "old new", "old new", "new", "", ""]
    );
    assert!(v.cli(&["events", "--since", "soon"]).exits(2).err().contains("SEQ"));

    let served = |since: &str| v.request("GET", &format!("/v1/events?follow=false&since={since}")).events().count();
    assert_eq!(["1h", &between, "now"].map(served), [7, 3, 0]);
    let now = v.get("/v1/events/cursor?since=now").expect(200);
    v.crash_and_recover();
    assert_eq!(v.cli(&["--json", "events", "--since", now.text("cursor")]).json()["kind"], "daemon.started");
}

#[test]
fn a_kind_or_an_agent_that_no_event_can_have_gets_a_warning() {
    let v = Vigil::started();
    v.wait(v.detach(&["--name", "a"], "exit 1").id());
    let warning = |options: &[&str]| v.cli(&[&["events"], options].concat()).ok().err();
    assert!(warning(&["--kind", "run.crashd"]).contains("did you mean run.crashed?"));
    assert!(warning(&["--json", "--kind", "run.exited,crashed"]).contains("did you mean run.crashed?"));
    assert!(warning(&["--kind", "items"]).contains("did you mean item?"));
    assert!(warning(&["--agent", "b"]).contains("no agent or run \"b\""));
    assert_eq!(warning(&["--agent", "a", "--kind", "run", "--kind", "item.allowed,run.relabelled"]), "");
}

#[test]
fn at_80_columns_each_table_fits_and_ps_still_says_who_waits_and_on_which_branch() {
    let v = Vigil::started();
    let dir = v.path("a-long-way/down/to/the-worktree");
    fs::create_dir_all(dir.join(".git")).unwrap();
    fs::write(dir.join(".git/HEAD"), "ref: refs/heads/fix-login\n").unwrap();
    let run = v.sleeper(&["--name", "login", "--cwd", dir.to_str().unwrap()]);
    v.ok(&[
        "approval",
        "ask",
        "login",
        "--session",
        &"s".repeat(36),
        "--title",
        "Bash: npm publish",
        "--timeout",
        "1h",
    ]);
    let shown = |args: &[&str]| {
        let table = String::from_utf8(Pty::start(v.command(args).env("NO_COLOR", "1"), 24, 80).drain()).unwrap();
        assert!(table.lines().all(|line| line.chars().count() <= 80), "{table}");
        table
    };
    let table = shown(&["ps"]);
    assert!(["login", "running", "waiting", "fix-login"].iter().all(|word| table.contains(word)), "{table}");
    assert!(v.ok(&["ps"]).contains("fix-login  ~/a-long-way/down/to/the-worktree"));
    let top = v.pty(&["top", "--search", "fix-login"]);
    top.expect_screen("Allow (y/n)? Bash: npm publish");

    let options = ["--name", &"n".repeat(128), "--restart", "always", "--backoff", "1h", "--heartbeat", "1h"];
    v.wait(v.detach(&options, "kill -SEGV $$").id());
    assert!(shown(&["ps"]).contains("SIGSEGV") && shown(&["history"]).contains(&run.id()[..10]));
    assert!(shown(&["approval", "ls"]).contains("Bash: npm"));
}
