//! Agents: their names, histories and listing, and how they are put away.

use std::fs;

use crate::common::*;

#[test]
fn a_name_means_its_latest_run_and_history_keeps_the_rest() {
    let vigil = Vigil::started();
    let first = vigil.detach(&["--name", "a", "--env", "WORD=kept"], "echo $WORD; exit 1");
    vigil.wait("a");
    let second = vigil.json(&["start", "a"]);
    assert_fields(&vigil.wait("a"), json!({"id": second["id"], "attempt": 2, "command": first["command"]}));
    assert_eq!(vigil.logs("a"), "kept\n");
    let third = vigil.detach(&["--name", "a"], "exit 0");
    vigil.wait("a");

    let history = vigil.json(&["history", first.id()]);
    assert_eq!(history.each("id"), [first.id(), second.id(), third.id()]);
    assert_eq!(history.each("state"), ["crashed", "crashed", "exited"]);
    assert_ne!(first["cgroup"], second["cgroup"]);
    assert_eq!(vigil.json(&["ps"]).each("id"), [third.id()]);
}

#[test]
fn of_racing_launches_with_one_name_exactly_one_wins() {
    let vigil = Vigil::started();
    let body = json!({"command": ["sleep", "3600"], "name": "only"});
    let (won, lost): (Vec<_>, Vec<_>) =
        race(16, |_| vigil.post("/v1/runs", body.clone())).into_iter().partition(|answer| answer.status == 201);
    assert_eq!(won.len(), 1);
    lost.iter().for_each(|answer| assert!(answer.refused("agent_busy").contains("only")));
    assert_eq!(cgroup::pids(vigil.root.join("agents")).len(), 1);
    vigil.refused(&["start", "only"], "agent_busy");

    vigil.ok(&["kill", "only"]);
    let starts = race(16, |_| vigil.post("/v1/runs/only/start", json!({})).status);
    assert_eq!(starts.iter().filter(|status| **status == 201).count(), 1, "{starts:?}");
}

#[test]
fn a_name_whose_process_was_seen_dead_is_never_busy() {
    let vigil = Vigil::started();
    for attempt in 1..=50 {
        let run = vigil.launch(json!({"command": ["sleep", "3600"], "name": "a"}));
        assert_eq!(run["attempt"], attempt);
        run.process().kill();
    }
}

#[test]
fn a_start_waits_for_the_leftovers_of_a_dead_main_process() {
    let vigil = Vigil::new();
    let child = vigil.gate();
    let script = format!("trap '' TERM; sleep 3600 & {}; wait", child.say("$!"));
    let first = vigil.detach(&["--name", "a", "--grace", "500ms"], &script);
    let leftover = child.hear_process();
    first.process().kill();
    assert_eq!(vigil.json(&["start", "a"])["attempt"], 2);
    assert!(!leftover.is_alive());
}

#[test]
fn a_name_never_becomes_a_path() {
    let vigil = Vigil::new();
    for name in ["a/../../../escape", "team/x:1.2_3-4", "cgroup.procs", "0", &"n".repeat(128)] {
        let run = vigil.detach(&["--name", name], "echo mine");
        assert_eq!(vigil.wait(name)["id"], run["id"]);
        assert_eq!(vigil.logs(name), "mine\n");
        assert_eq!(vigil.get(&format!("/v1/runs/{}", name.replace('/', "%2F"))).expect(200)["name"], name);
        assert_eq!(run.cgroup(), vigil.root.join("agents").join(run.id()));
    }
    assert_eq!(vigil.shell("find . -name 'escape*'").finish().ok().out(), "");
}

#[test]
fn ps_filters_by_life_label_and_archive() {
    let vigil = Vigil::new();
    vigil.sleeper(&["--name", "live", "--label", "team=a", "--label", "note=x=y&z %"]);
    for name in ["ended", "hidden"] {
        vigil.cli(&["run", "--name", name, "--label", "team=b", "--", "true"]).ok();
    }
    vigil.ok(&["archive", "hidden"]);
    let cases: [(&[&str], &[&str]); 7] = [
        (&[], &["live", "ended"]),
        (&["--live"], &["live"]),
        (&["--all"], &["live", "ended", "hidden"]),
        (&["--label", "team=b"], &["ended"]),
        (&["--all", "--label", "team=b"], &["ended", "hidden"]),
        (&["--label", "note=x=y&z %"], &["live"]),
        (&["--label", "team=b", "--label", "note=x=y&z %"], &[]),
    ];
    for (options, names) in cases {
        assert_eq!(vigil.json(&[&["ps"], options].concat()).each("name"), names, "{options:?}");
    }
}

#[test]
fn an_archived_agent_comes_back_with_its_next_run() {
    let vigil = Vigil::new();
    vigil.sleeper(&["--name", "a"]);
    vigil.refused(&["archive", "a"], "agent_live");
    vigil.ok(&["stop", "a"]);
    vigil.ok(&["archive", "a"]);
    vigil.ok(&["archive", "a"]);
    assert_eq!(vigil.inspect("a")["archived"], true);
    assert_eq!(vigil.events().iter().filter(|event| event["kind"] == "agent.archived").count(), 1);

    assert_eq!(vigil.json(&["start", "a"])["archived"], false);
    assert_eq!(vigil.json(&["ps"]).each("name"), ["a"]);
}

#[test]
fn rm_deletes_an_agent_with_its_logs_and_leaves_no_gap_in_the_events() {
    let vigil = Vigil::new();
    vigil.cli(&["run", "--name", "a", "--", "echo", "one"]).ok();
    let second = vigil.stubborn(&["--name", "a"]);
    vigil.refused(&["rm", "a"], "agent_live");
    vigil.ok(&["kill", "a"]);
    vigil.ok(&["rm", "a"]);

    for reference in ["a", second.id()] {
        vigil.refused(&["inspect", reference], "not_found");
    }
    until("the logs to be deleted", || fs::read_dir(vigil.home.join("logs")).unwrap().next().is_none());
    assert_eq!(vigil.sleeper(&["--name", "a"])["attempt"], 1);
    assert_gapless(&vigil.events());
}

#[test]
fn live_runs_past_a_cap_are_refused_until_one_ends() {
    let vigil = Vigil::new().with_config("[capacity]\nruns = 4\nlabels = { team = 1 }\n");
    let first = vigil.sleeper(&["--label", "team=a"]);
    vigil.sleeper(&["--label", "team=b"]);
    let message = vigil.refused(&["run", "-d", "--label", "team=a", "--", "true"], "at_capacity");
    assert!(message.contains("team"), "{message}");

    let mut statuses = race(8, |_| vigil.post("/v1/runs", json!({"command": ["sleep", "3600"]})).status);
    statuses.sort();
    assert_eq!(statuses, [201, 201, 429, 429, 429, 429, 429, 429]);
    assert_eq!(vigil.json(&["ps", "--all"]).list().len(), 4);

    vigil.crash_and_recover();
    vigil.refused(&["run", "-d", "--", "true"], "at_capacity");
    first.process().kill();
    vigil.launch(json!({"command": ["sleep", "3600"], "labels": {"team": "a"}}));
}
