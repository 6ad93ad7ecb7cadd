//! How a run comes to have a parent or an owner.

use vigil::api::limits;

use crate::common::*;

#[test]
fn a_run_made_inside_a_run_is_its_subagent_even_with_an_emptied_environment() {
    let vigil = Vigil::new();
    let nested = format!("env -i {} run -d --name child -- /bin/sleep 3600; exec sleep 3600", quoted(binary()));
    let parent = vigil.detach(&["--name", "parent"], &nested);
    let child = vigil.await_state("child", "running");
    assert_eq!(child["parent"], parent["id"]);
    assert_eq!(child.cgroup().parent(), Some(parent.cgroup().as_path()));
    assert_eq!(cgroup::pids(child.cgroup()), [child.process().pid]);
}

#[test]
fn nested_foreground_runs_pass_output_and_status_up() {
    let vigil = Vigil::new();
    let nested = "vigil run --name a -- vigil run --name b -- vigil run --name c -- sh -c 'echo deep; exit 5'";
    assert_eq!(vigil.shell(nested).finish().exits(5).out(), "deep\n");
    let all = vigil.json(&["ps", "--all"]);
    assert_eq!(all.each("state"), ["crashed"; 3]);
    assert_eq!([&all[1]["parent"], &all[2]["parent"]], [&all[0]["id"], &all[1]["id"]]);
    assert_eq!(vigil.json(&["ps"]).each("name"), ["a"]);
    vigil.await_no_run_cgroups();
}

#[test]
fn no_parent_makes_a_top_level_run_that_outlives_its_maker() {
    let vigil = Vigil::new();
    vigil.shell("vigil run -- vigil run -d --no-parent --name free -- sleep 3600").finish().ok();
    assert_fields(&vigil.inspect("free"), json!({"parent": null, "state": "running"}));
}

#[test]
fn a_run_of_another_home_is_nobodys_parent() {
    let (outer, inner) = (Vigil::new(), Vigil::started());
    let home = format!("VIGIL_HOME={}", inner.home.display());
    outer.cli(&["run", "--env", &home, "--", "vigil", "run", "-d", "--name", "a", "--", "sleep", "3600"]).ok();
    assert_fields(&inner.inspect("a"), json!({"parent": null, "state": "running"}));
}

#[test]
fn a_launch_below_a_run_that_is_unknown_paused_or_ended_is_refused() {
    let vigil = Vigil::new();
    let below = ["run", "-d", "--parent", "a", "--", "true"];
    vigil.refused(&below, "not_found");
    vigil.stubborn(&["--name", "a", "--grace", "1h"]);
    vigil.ok(&["pause", "a"]);
    vigil.refused(&below, "not_running");
    vigil.refused(&["stop", "a", "--wait", "1ms"], "still_stopping");
    vigil.refused(&below, "not_running");
    vigil.ok(&["kill", "a"]);
    vigil.refused(&below, "not_running");
    assert_eq!(vigil.json(&["ps", "--all"]).each("name"), ["a"]);
}

#[test]
fn a_tree_can_be_as_deep_as_stated_and_no_deeper() {
    let vigil = Vigil::started();
    let below = |parent: &Value| json!({"command": ["sleep", "3600"], "parent": parent.id()});
    let top = vigil.sleeper(&[]);
    let deepest = (0..limits::DEPTH).fold(top.clone(), |parent, _| vigil.launch(below(&parent)));
    assert!(vigil.post("/v1/runs", below(&deepest)).refused("too_large").contains(&limits::DEPTH.to_string()));
    vigil.ok(&["stop", top.id()]);
    assert_eq!(vigil.json(&["ps", "--all"]).each("state"), ["stopped"; limits::DEPTH + 1]);
    vigil.await_no_run_cgroups();
}

#[test]
fn inspect_shows_open_items_and_processes_that_never_went_through_vigil() {
    let vigil = Vigil::new();
    let said = vigil.gate();
    let run = vigil.detach(&["--name", "a"], &format!("sleep 3600 & {}; wait", said.say("$!")));
    let stray = said.hear_process();
    until("the child to execute", || stray.status("Name").unwrap() == "sleep");
    let [closed, open] = ["tool", "turn"].map(|kind| vigil.open_item("a", json!({"kind": kind})));
    vigil.ok(&["item", "end", closed.id()]);

    let shown = vigil.inspect("a");
    assert_eq!(shown["items"].each("id"), [open.id()]);
    let wanted = json!({"pid": stray.pid, "parent_pid": run["pid"], "command": ["sleep", "3600"]});
    assert!(shown["processes"].list().contains(&wanted), "{shown}");
}

#[test]
fn usage_is_given_for_a_run_and_for_its_subtree() {
    let vigil = Vigil::new();
    vigil.sleeper(&["--name", "parent"]);
    let child = vigil.detach(&["--parent", "parent"], "head -c 50000000 /dev/zero | cksum");
    let spent = vigil.wait(child.id())["usage"].number("cpu_usec");
    let live = vigil.inspect("parent");
    vigil.ok(&["stop", "parent"]);
    for parent in [live, vigil.inspect("parent")] {
        let [own, tree] = ["usage", "tree_usage"].map(|of| parent[of].number("cpu_usec"));
        assert!(tree >= spent && own < tree, "{parent}");
    }
}

#[test]
fn a_run_is_stopped_when_its_owner_dies_whether_or_not_the_daemon_is_there() {
    let vigil = Vigil::without_revival();
    let owners = [(); 2].map(|()| vigil.bystander());
    let runs = owners.each_ref().map(|owner| {
        vigil.sleeper(&["--owner", &owner.process.pid.to_string(), "--restart", "always", "--backoff", "1h"])
    });
    vigil.kill_daemon();
    owners[0].process.kill();
    vigil.start();
    let stopped = json!({"cause": "owner_died", "next_restart_at": null});
    assert_fields(&vigil.await_event("run.stopped", runs[0].id())["run"], stopped.clone());
    assert_eq!(vigil.inspect(runs[1].id())["state"], "running");
    owners[1].process.kill();
    assert_fields(&vigil.await_event("run.stopped", runs[1].id())["run"], stopped);
}

#[test]
fn an_owner_that_is_dead_already_launches_nothing() {
    let vigil = Vigil::started();
    let owner = vigil.bystander();
    owner.process.kill();
    let answer = vigil.post("/v1/runs", json!({"command": ["true"], "owner": owner.process.pid}));
    assert!(answer.status >= 400 && answer.text().contains(&owner.process.pid.to_string()), "{}", answer.text());
    assert_eq!(vigil.json(&["ps", "--all"]), json!([]));
}

#[test]
fn a_replacement_has_the_same_parent_and_owner() {
    let vigil = Vigil::started();
    let (parent, owner) = (vigil.sleeper(&[]), vigil.bystander());
    let body = json!({
        "command": ["sleep", "3600"], "name": "a", "parent": parent.id(), "owner": owner.process.pid,
        "restart": "always", "backoff": "1ms",
    });
    vigil.launch(body).process().kill();
    assert_fields(&vigil.await_state("a", "running"), json!({"attempt": 2, "parent": parent.id()}));
    owner.process.kill();
    assert_eq!(vigil.wait("a")["cause"], "owner_died");
}
