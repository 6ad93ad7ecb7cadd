//! What the record says once a run is over.

use crate::common::*;

#[test]
fn the_processes_that_outlive_the_main_one_are_named_for_good() {
    let v = Vigil::started();
    let (said, held) = (v.gate(), v.gate());
    let run = v.detach(&["--name", "a"], &format!("setsid sleep 3600 & {}; {}", said.say("$!"), held.hold()));
    let child = said.hear_process();
    until("its exec", || child.status("Name").as_deref() == Some("sleep"));
    assert_eq!(run["left_behind"], json!([]));
    held.open();
    let expected = json!([{"pid": child.pid, "command": ["sleep", "3600"]}]);
    assert_eq!(v.wait("a")["left_behind"], expected);
    assert_eq!(v.await_event("run.exited", "a")["run"]["left_behind"], expected);
    v.crash_and_recover();
    assert_eq!(v.inspect("a")["left_behind"], expected);
    assert!(v.ok(&["inspect", "a"]).contains("LEFT BEHIND"));
    assert!([&["ps"][..], &["history"]].iter().all(|verb| v.ok(verb).contains("left sleep behind")));
}

#[test]
fn a_crowd_of_leftovers_with_long_commands_is_cut_and_those_that_die_in_a_stop_are_none() {
    let v = Vigil::started();
    let held = v.gate();
    let script = format!("for i in $(seq 40); do {} & done; : {}", held.hold(), "漢".repeat(10_000));
    let left = &v.wait(v.detach(&[], &script).id())["left_behind"];
    assert_eq!(left.list().len(), 32);
    let kept = left[0]["command"][2].as_str().unwrap();
    assert!(script.starts_with(kept) && (500..512).contains(&kept.len()), "{kept}");

    let said = v.gate();
    v.detach(&["--name", "tree"], &format!("sleep 3600 & sleep 3600 & {}; wait", said.say("up")));
    said.hear();
    assert_eq!(v.json(&["stop", "tree"])["left_behind"], json!([]));
}

#[test]
fn a_restart_says_why_it_waits_once_and_goes_on_when_the_obstacle_is_gone() {
    let v = Vigil::new().with_config("[capacity]\nlabels = { gpu = 1 }");
    let (first, second) = (v.gate(), v.gate());
    let options = ["--name", "a", "--label", "gpu=0", "--restart", "on-failure", "--backoff", "1ms"];
    v.sleeper(&["--name", "rival"]);
    let script = format!(
        "[ -e again ] && exit; touch again; vigil run -d --background -- sh -c '{}'; {}; exit 1",
        second.hold(),
        first.hold()
    );
    let run = v.detach(&options, &script);
    first.open();
    let reason = |event: Value| event["run"].text("restart_waits").to_owned();
    assert!(reason(v.await_event("run.restart_waiting", "a")).contains("background subagent"));
    v.ok(&["label", "rival", "gpu=0"]);
    second.open();
    v.await_event_where("the cap", |event| {
        event["run"]["restart_waits"].as_str().is_some_and(|why| why.contains("gpu=0"))
    });
    v.crash_and_recover();
    assert!(v.ok(&["ps"]).contains("waits: the live runs labelled gpu=0 are at the cap of 1"));
    v.ok(&["label", "rival", "--unset", "gpu"]);
    assert_fields(
        &v.json(&["wait", "--final", "a"]),
        json!({"attempt": 2, "state": "exited", "restart_gave_up": null}),
    );
    assert_eq!(v.run_events(run.id()).iter().filter(|kind| *kind == "run.restart_waiting").count(), 2);
    assert_fields(&v.inspect(run.id()), json!({"restart_waits": null, "restart_gave_up": null}));
}

#[test]
fn a_restart_says_why_it_gave_up_unless_someone_stopped_it() {
    let v = Vigil::started();
    v.detach(&["--name", "capped", "--restart", "always", "--backoff", "1ms", "--max-restarts", "2"], "exit 4");
    let last = v.cli(&["--json", "wait", "--final", "capped"]).exits(4).json();
    assert_fields(&last, json!({"attempt": 3, "restart_gave_up": "it reached its limit of 2 restarts in a row"}));
    assert_eq!(v.ok(&["history", "capped"]).matches("restart gave up: it reached").count(), 1);
    assert!(v.ok(&["inspect", "capped"]).contains("always, gave up: it reached"));

    let owner = v.sleeper(&[]);
    let pid = owner["pid"].to_string();
    for (name, more) in [("owned", &["--owner", &pid][..]), ("stopped", &[])] {
        v.wait(v.detach(&[&["--name", name, "--restart", "always", "--backoff", "1h"], more].concat(), "exit 1").id());
    }
    owner.process().kill();
    assert_eq!(v.await_event("run.restart_cancelled", "owned")["run"]["restart_gave_up"], "its owner died");
    assert_fields(&v.json(&["stop", "stopped"]), json!({"restart_gave_up": null, "next_restart_at": null}));
}

#[test]
fn a_subagents_restart_waits_for_its_paused_parent_and_gives_up_with_it() {
    let v = Vigil::started();
    v.sleeper(&["--name", "lead"]);
    let helper = v.sleeper(&["--name", "helper", "--parent", "lead", "--restart", "always", "--backoff", "1ms"]);
    v.ok(&["pause", "lead"]);
    helper.process().kill();
    assert_eq!(
        v.await_event("run.restart_waiting", "helper")["run"]["restart_waits"],
        "lead, which is above it, is paused"
    );
    v.ok(&["stop", "lead"]);
    assert_fields(
        &v.inspect("helper"),
        json!({"attempt": 1, "restart_waits": null, "restart_gave_up": "its parent ended"}),
    );
}

#[test]
fn history_lists_every_agents_runs_by_time_with_what_they_used() {
    let v = Vigil::started();
    v.sleeper(&["--name", "long", "--label", "team=web"]);
    v.wait(v.detach(&["--name", "a"], "exit 1").id());
    let between = jiff::Timestamp::now().to_string();
    v.wait(v.detach(&["--name", "sub", "--parent", "long"], "true").id());
    v.wait(v.detach(&["--name", "a", "--label", "team=web"], "true").id());
    v.ok(&["archive", "a"]);
    let all = v.json(&["history"]);
    assert_eq!(all.each("name"), ["long", "a", "sub", "a"]);
    assert_eq!(all[1]["archived"], true);
    for (options, expected) in [
        (&["--since", &between][..], &["long", "sub", "a"][..]),
        (&["--since", "1h", "--until", &between], &["long", "a"]),
        (&["--since", "now"], &["long"]),
        (&["--state", "crashed,running"], &["long", "a"]),
        (&["--top-level", "-n", "2"], &["a", "a"]),
        (&["-l", "team=web", "-l", "team"], &["long", "a"]),
        (&["a", "--since", &between], &["a"]),
    ] {
        assert_eq!(v.json(&[&["history"], options].concat()).each("name"), expected, "{options:?}");
    }
    let page = v.get(&format!("/v1/history?limit=2&after={}", all[0].id())).expect(200);
    assert_eq!(page.each("id"), all.each("id")[1..3]);
    assert!(v.get("/v1/history?since=soon").refused("invalid").contains("no time or duration"));
    let table = v.ok(&["history"]);
    let cpu = table.find("CPU").unwrap();
    assert!(table.lines().skip(1).all(|row| row[cpu..].starts_with(|c: char| c.is_ascii_digit())), "{table}");
}

#[test]
fn the_items_of_earlier_attempts_are_listed_under_their_agents_name() {
    let v = Vigil::started();
    for (name, title) in [("a", "first"), ("b", "other"), ("a", ""), ("a", "third")] {
        v.sleeper(&["--name", name]);
        if !title.is_empty() {
            v.ok(&["item", "start", name, "--kind", "turn", "--title", title]);
        }
        v.ok(&["kill", name]);
    }
    assert_eq!(v.json(&["item", "ls", "a"]).each("title"), ["third"]);
    let all = v.json(&["item", "ls", "a", "--all"]);
    assert_eq!(all.each("title"), ["first", "third"]);
    assert_eq!(v.get(&format!("/v1/items?agent=a&after={}", all[0].id())).expect(200).each("title"), ["third"]);
    let table = v.ok(&["item", "ls"]);
    assert_eq!(
        table.lines().skip(1).map(|row| row.split_whitespace().nth(1).unwrap()).collect::<Vec<_>>(),
        ["a#1", "b", "a"]
    );
}
