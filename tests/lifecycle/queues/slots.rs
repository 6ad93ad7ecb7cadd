//! Which task starts, and when.

use super::*;

#[test]
fn tasks_start_by_priority_and_then_by_arrival_and_not_while_their_queue_is_paused() {
    let vigil = Vigil::started();
    vigil.ok(&["queue", "pause", "q"]);
    let first = add(&vigil, "a", &[], "");
    assert_fields(&first, json!({"queue": "q", "state": "queued", "run": null, "reason": "its queue is paused"}));
    for (name, priority) in [("low", "-1"), ("b", "0"), ("high", "5")] {
        add(&vigil, name, &["--priority", priority], "");
    }
    assert_eq!(vigil.json(&["ps"]), json!([]));
    vigil.crash_and_recover();
    assert_eq!(states(&vigil), "queued queued queued queued");
    vigil.ok(&["queue", "resume", "q"]);
    assert_eq!(vigil.ok(&["queue", "wait", "q"]), "q: 4 exited\n");
    assert_eq!(ran(&vigil), "high a b low");
    assert_fields(&vigil.inspect(first.id()), json!({"name": "a", "task": first["id"], "queue": "q"}));

    let own = vigil.events().into_iter().filter(|event| event["task"]["id"] == first["id"]);
    assert_eq!(Value::from_iter(own).each("kind"), ["task.queued", "task.started", "task.exited"]);
    assert!(vigil.get("/metrics").text().contains("vigil_tasks{state=\"exited\"} 4"));
}

#[test]
fn a_slot_is_free_only_when_the_cgroup_is_empty_also_across_the_daemons_death() {
    let vigil = Vigil::without_revival();
    let said = vigil.gate();
    vigil.ok(&["queue", "set", "q", "--parallel", "2"]);
    add(&vigil, "lingers", &["--leftovers", "keep"], &format!("sleep 3600 & {}", said.say("$!")));
    let leftover = said.hear_process();
    add(&vigil, "delegates", &[], "vigil run -d --background --name helper -- sleep 3600");
    vigil.await_state("lingers", "lingering");
    vigil.await_state("delegates", "exited");
    ["c", "d"].iter().for_each(|name| drop(add(&vigil, name, &[], "exec sleep 3600")));
    assert_eq!(task(&vigil, "c")["reason"], "it waits for a slot (2 of 2 in use)");

    vigil.crash_and_recover();
    assert_eq!(states(&vigil), "started started queued queued");
    vigil.ok(&["stop", "helper"]);
    vigil.await_event("run.running", "c");
    assert_eq!(task(&vigil, "d")["state"], "queued");
    vigil.kill_daemon();
    leftover.kill();
    vigil.start();
    vigil.await_event("run.running", "d");
}

#[test]
fn tasks_obey_the_caps_and_one_that_has_no_room_holds_up_no_other() {
    let vigil = Vigil::new().with_config("[capacity]\nruns = 2\nlabels = { team = 1 }\n");
    vigil.ok(&["queue", "set", "q", "--parallel", "9"]);
    vigil.sleeper(&["--name", "red", "--label", "team=red"]);
    for (name, team) in [("a", "team=red"), ("b", "team=blue"), ("c", "team=green")] {
        add(&vigil, name, &["--label", team], "exec sleep 3600");
    }
    assert_eq!(states(&vigil), "queued started queued");
    assert!(task(&vigil, "c").text("reason").contains("the cap of 2"));
    vigil.ok(&["stop", "b"]);
    assert_eq!(states(&vigil), "queued started started");
    vigil.ok(&["stop", "red"]);
    assert_eq!(states(&vigil), "started started started");
}

#[test]
fn a_task_has_its_callers_directory_and_secret_environment_and_its_time_out_starts_with_it() {
    let vigil = Vigil::started();
    vigil.ok(&["queue", "pause", "q"]);
    let adds = "mkdir here && cd here && export SECRET=$(echo hunter)2
        vigil run -d --queue q --name kept --timeout 1h -- sh -c 'echo $SECRET ${PWD##*/}'
        vigil run -d --queue q --name slow --timeout 200ms -- sleep 3600
        vigil run -d --queue q --name never -- true && vigil queue cancel never";
    vigil.shell(adds).finish().ok();
    vigil.let_pass("200ms");
    let shown = [vigil.json(&["queue", "ls"]), vigil.inspect("kept"), vigil.events().into()];
    assert!(!Value::from_iter(shown).to_string().contains("hunter2"));
    vigil.ok(&["queue", "resume", "q"]);
    assert_eq!(finish(&vigil, "q"), 1);
    assert_eq!(vigil.logs("kept"), "hunter2 here\n");
    let slow = vigil.inspect("slow");
    assert!(slow["cause"] == "timeout" && lasted(&slow).as_millis() >= 200, "{slow}");

    vigil.ok(&["rm", "kept", "slow", "never"]);
    assert_eq!(vigil.json(&["queue", "ls"]), json!([]));
    assert_eq!(vigil.shell("grep -rl hunter2 home").finish().out(), "");
}

#[test]
fn bad_input_is_named_and_loses_no_other_task() {
    let vigil = Vigil::started();
    let refused = |options: &[&str], code| vigil.refused(&[&["run", "-d"], options, &["--", "true"]].concat(), code);
    vigil.ok(&["queue", "set", "q", "--max-queued", "2"]);
    vigil.ok(&["queue", "pause", "q"]);
    fs::create_dir(vigil.path("gone")).unwrap();
    add(&vigil, "homeless", &["--cwd", "gone"], "");
    add(&vigil, "fine", &[], "");
    assert!(refused(&["--queue", "q"], "too_large").contains("limit of 2"));
    assert!(refused(&["--after", "nobody"], "not_found").contains("\"nobody\""));
    assert!(refused(&["--name", "me", "--after", "me"], "invalid").contains("cycle"));
    assert!(refused(&["--queue", "a b"], "invalid").contains("the queue"));
    assert!(refused(&["--queue", "r", "--parent", "x"], "invalid").contains("top-level"));
    assert!(refused(&["--name", "fine"], "agent_busy").contains("queued"));
    refused(&["--name", "fine", "--queue", "r"], "agent_busy");
    vigil.sleeper(&["--name", "live"]);
    refused(&["--name", "live", "--queue", "r"], "agent_busy");
    vigil.refused(&["queue", "set", "q", "--parallel", "0"], "invalid");
    ["wait", "resume", "retry"].iter().for_each(|verb| drop(vigil.refused(&["queue", verb, "r"], "not_found")));
    vigil.cli(&["run", "--queue", "q", "--", "true"]).exits(2);

    fs::remove_dir(vigil.path("gone")).unwrap();
    vigil.ok(&["queue", "resume", "q"]);
    let summary = vigil.cli(&["queue", "wait", "q"]).exits(1).out();
    assert!(summary.starts_with("q: 1 exited, 1 failed\n  homeless: ") && summary.contains("/gone"), "{summary}");
    assert_eq!(ran(&vigil), "fine");
}

#[test]
fn either_route_adds_a_task_once_for_each_key() {
    let vigil = Vigil::started();
    let send = |path| {
        let launch = json!({"command": ["true"], "queue": "a/b", "labels": {"k": "v"}});
        vigil.request("POST", path).header("Idempotency-Key", "k").json(&launch).send()
    };
    let first = send("/v1/runs").expect(202);
    assert_eq!(vigil.get(&format!("/v1/tasks/{}/wait", first.id())).expect(200)["result"], "exited");
    assert_eq!(send("/v1/tasks").expect(201).id(), first.id());
    let second = vigil.post("/v1/tasks", json!({"command": ["true"]})).expect(201);
    assert_eq!(second["queue"], "unlimited");
    let listed = |query: &str| vigil.get(&format!("/v1/tasks?{query}")).expect(200).each("id").join(" ");
    for query in ["limit=1", "queue=a%2Fb", "label=k%3Dv&state=started"] {
        assert_eq!(listed(query), first.id());
    }
    assert_eq!(listed(&format!("after={}", first.id())), second.id());
}

#[test]
fn a_shutdown_starts_nothing_and_the_next_vigil_goes_on_with_the_queue() {
    let vigil = Vigil::started();
    let began = vigil.gate();
    add(&vigil, "cut", &[], &format!("{}; exec sleep 3600", began.say("began")));
    add(&vigil, "review", &["--after", "cut"], "");
    add(&vigil, "next", &[], "");
    began.hear();
    vigil.ok(&["daemon", "stop", "--all"]);
    assert_eq!(ran(&vigil), "cut");
    assert_eq!((finish(&vigil, "q"), ran(&vigil)), (1, "cut next".into()));
    assert_eq!(task(&vigil, "review")["reason"], "its dependency cut was stopped (shutdown)");
}

#[test]
fn a_task_that_cannot_be_recorded_as_started_waits_until_it_can() {
    let vigil = Vigil::started();
    let go = vigil.gate();
    add(&vigil, "a", &[], &go.hold());
    add(&vigil, "b", &[], "");
    let first = vigil.await_state("a", "running").process();
    let lock = rusqlite::Connection::open(vigil.home.join("vigil.db")).unwrap();
    lock.execute_batch("BEGIN IMMEDIATE").unwrap();
    go.open();
    first.wait();
    assert!(task(&vigil, "b").text("reason").contains("database"));
    assert_fields(&vigil.get("/v1/queues/q").expect(200), json!({"running": 1, "exited": 0, "queued": 1}));
    drop(lock);
    assert_eq!((finish(&vigil, "q"), ran(&vigil)), (0, "a b".into()));
}
