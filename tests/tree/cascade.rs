//! What a run's end, stop or pause does to its subagents.

use crate::common::*;

fn below(vigil: &Vigil, parent: &Value, background: bool) -> Value {
    vigil.launch(json!({"command": ["sleep", "3600"], "parent": parent.id(), "background": background}))
}

fn states(vigil: &Vigil) -> Vec<String> {
    vigil.json(&["ps", "--all"]).each("state").into_iter().map(str::to_owned).collect()
}

#[test]
fn a_stop_takes_the_whole_subtree_and_children_end_before_their_parents() {
    let vigil = Vigil::new();
    let (top, other) = (vigil.sleeper(&[]), vigil.sleeper(&[]));
    let (child, background) = (below(&vigil, &top, false), below(&vigil, &top, true));
    let grandchild = below(&vigil, &child, false);
    vigil.ok(&["stop", top.id()]);
    assert!(!cgroup::populated(top.cgroup()));
    for run in [&child, &background, &grandchild] {
        assert_fields(
            &vigil.inspect(run.id()),
            json!({"state": "stopped", "cause": "parent_ended", "signal": "SIGTERM"}),
        );
    }
    assert_eq!(vigil.inspect(other.id())["state"], "running");
    let order = [&grandchild, &child, &top].map(|run| vigil.await_event("run.stopped", run.id()).number("seq"));
    assert!(order.is_sorted(), "{order:?}");
}

#[test]
fn killing_a_subagent_leaves_its_parent_able_to_launch_more() {
    let vigil = Vigil::new();
    let top = vigil.sleeper(&[]);
    let [first, sibling] = [(); 2].map(|()| below(&vigil, &top, false));
    vigil.ok(&["kill", first.id()]);
    below(&vigil, &top, false);
    vigil.json(&["start", first.id()]);
    vigil.let_pass("20ms");
    assert_eq!(vigil.json(&["ps"]).each("state"), ["running"; 4]);
    assert_eq!(vigil.inspect(first.text("name"))["parent"], sibling["parent"]);
}

#[test]
fn a_parent_is_not_terminal_while_a_subagent_takes_its_grace() {
    let vigil = Vigil::new();
    let top = vigil.sleeper(&["--grace", "1h"]);
    let child = vigil.stubborn(&["--parent", top.id(), "--grace", "1h"]);
    top.process().kill();
    assert_eq!(states(&vigil), ["stopping", "stopping"]);
    vigil.crash_and_recover();
    assert_eq!(states(&vigil), ["stopping", "stopping"]);

    child.process().kill();
    assert_fields(&vigil.inspect(top.id()), json!({"state": "crashed", "signal": "SIGKILL"}));
    assert_fields(&vigil.inspect(child.id()), json!({"state": "stopped", "cause": "parent_ended"}));
}

#[test]
fn the_grace_of_a_stop_bounds_the_subagents_too() {
    let vigil = Vigil::new();
    for stop in [&["kill"][..], &["stop", "--grace", "50ms"]] {
        let top = vigil.sleeper(&[]);
        vigil.stubborn(&["--parent", top.id(), "--grace", "1h"]);
        vigil.stubborn(&["--parent", top.id(), "--grace", "1h", "--background"]);
        vigil.ok(&[stop, &[top.id()]].concat());
        assert!(!cgroup::populated(top.cgroup()));
    }
}

#[test]
fn a_background_subagent_outlives_its_parent_until_it_really_exits() {
    let vigil = Vigil::new();
    let (child, go) = (vigil.gate(), vigil.gate());
    let script = format!("trap '' TERM; sleep 3600 & {}; {}", child.say("$!"), go.hold());
    let top = vigil.detach(&["--name", "top", "--grace", "10ms"], &script);
    let (leftover, background) = (child.hear_process(), below(&vigil, &top, true));
    let tree = vigil.spawn(&["wait", "--tree", "top"]);
    go.open();
    vigil.cli(&["wait", "top"]).ok();
    assert!(!leftover.is_alive());

    vigil.crash_and_recover();
    assert_eq!(vigil.json(&["ps"]).each("state"), ["exited", "running"]);
    vigil.refused(&["rm", "top"], "agent_live");
    vigil.refused(&["archive", "top"], "agent_live");
    below(&vigil, &background, false);
    assert!(tree.process.is_alive());

    background.process().kill();
    tree.finish().ok();
    vigil.await_event("run.drained", top.id());
    assert_eq!(states(&vigil), ["exited", "crashed", "stopped"]);
    vigil.await_no_run_cgroups();
    vigil.ok(&["rm", "top"]);
}

#[test]
fn a_background_grandchild_outlives_an_ancestors_own_end() {
    let vigil = Vigil::new();
    let top = vigil.sleeper(&[]);
    let middle = below(&vigil, &top, false);
    let background = below(&vigil, &middle, true);
    middle.process().kill();
    top.process().kill();
    assert_eq!(states(&vigil), ["crashed", "crashed", "running"]);
    vigil.refused(&["rm", top.id()], "agent_live");
    assert!(vigil.json(&["ps"]).each("id").contains(&background.id()));

    background.process().kill();
    vigil.await_event("run.drained", top.id());
    vigil.await_no_run_cgroups();
}

#[test]
fn an_agent_can_start_again_beside_the_background_work_of_its_last_run() {
    let vigil = Vigil::new();
    let first = vigil.sleeper(&["--name", "a"]);
    let background = below(&vigil, &first, true);
    first.process().kill();
    vigil.ok(&["start", "a"]);
    vigil.ok(&["stop", "a"]);
    assert!(vigil.json(&["ps"]).each("id").contains(&background.id()));
    vigil.refused(&["rm", "a"], "agent_live");
}

#[test]
fn launches_that_race_their_parents_end_are_refused_or_stopped_and_never_leaked() {
    let vigil = Vigil::started();
    for round in 0..9 {
        let top = vigil.sleeper(&[]);
        let body = json!({"command": ["sleep", "3600"], "parent": top.id()});
        race(5, |index| match (index, round % 3) {
            (0, 0) => below(&vigil, &top, false).process().is_alive().then(|| top.process().kill()).unwrap(),
            (0, verb) => {
                below(&vigil, &top, false);
                vigil.post(&format!("/v1/runs/{}/{}", top.id(), ["stop", "kill"][verb - 1]), json!({})).expect(200);
            }
            _ => until("a refusal", || vigil.post("/v1/runs", body.clone()).json()["error"]["code"] == "not_running"),
        });
        vigil.wait(top.id());
        assert!(!cgroup::populated(vigil.root.join("agents")));
        assert_eq!(vigil.json(&["ps", "--live"]), json!([]));
    }
    vigil.await_no_run_cgroups();
}

#[test]
fn a_subagents_pending_restart_ends_with_its_parent() {
    let vigil = Vigil::new();
    let top = vigil.sleeper(&[]);
    let policy = ["--parent", top.id(), "--restart", "always", "--backoff", "1h"];
    let (waiting, live) = (vigil.sleeper(&policy), vigil.sleeper(&policy));
    waiting.process().kill();
    assert!(vigil.inspect(waiting.id())["next_restart_at"].is_string());
    top.process().kill();
    vigil.wait(top.id());
    for run in [waiting, live] {
        assert_eq!(vigil.inspect(run.id())["next_restart_at"], Value::Null);
    }
}

#[test]
fn pause_and_resume_cover_the_subtree() {
    let vigil = Vigil::new();
    let top = vigil.sleeper(&[]);
    let (child, background) = (below(&vigil, &top, false), below(&vigil, &top, true));
    vigil.ok(&["pause", top.id()]);
    assert_eq!(states(&vigil), ["paused"; 3]);
    assert!(cgroup::frozen(child.cgroup()) && cgroup::frozen(background.cgroup()));
    vigil.refused(&["resume", child.id()], "not_running");
    vigil.crash_and_recover();
    vigil.ok(&["resume", top.id()]);
    assert_eq!(states(&vigil), ["running"; 3]);
    assert!(!cgroup::frozen(child.cgroup()) && !cgroup::frozen(background.cgroup()));
}

#[test]
fn a_subagent_of_a_paused_run_can_be_stopped_and_its_parent_stays_frozen() {
    let vigil = Vigil::new();
    let top = vigil.sleeper(&[]);
    let child = below(&vigil, &top, false);
    vigil.ok(&["pause", top.id()]);
    vigil.ok(&["stop", "--grace", "50ms", child.id()]);
    assert_eq!(states(&vigil), ["paused", "stopped"]);
    until("the parent to be frozen", || cgroup::frozen(top.cgroup()));
}

#[test]
fn background_work_is_recorded_as_frozen_exactly_while_it_is() {
    let vigil = Vigil::new();
    let top = vigil.sleeper(&[]);
    let background = below(&vigil, &top, true);
    vigil.ok(&["pause", top.id()]);
    top.process().kill();
    vigil.wait(top.id());
    assert_eq!(vigil.inspect(background.id())["state"] == "paused", cgroup::frozen(background.cgroup()));
    vigil.ok(&["resume", background.id()]);
    assert!(!cgroup::frozen(background.cgroup()));
}

#[test]
fn subagents_of_a_tracked_process_end_with_it() {
    let vigil = Vigil::new();
    let host = vigil.bystander();
    let top = vigil.track(&host.process, "host");
    let child = below(&vigil, &top, false);
    vigil.crash_and_recover();
    host.process.kill();
    vigil.wait("host");
    assert_fields(&vigil.inspect(child.id()), json!({"parent": top.id(), "state": "stopped", "cause": "parent_ended"}));
    vigil.await_no_run_cgroups();
}

#[test]
fn a_lingering_run_ends_with_its_last_process_though_background_work_began_since() {
    let vigil = Vigil::new();
    let child = vigil.gate();
    let top = vigil.detach(&["--leftovers", "keep"], &format!("sleep 3600 & {}", child.say("$!")));
    let leftover = child.hear_process();
    vigil.await_state(top.id(), "lingering");
    vigil.let_pass("50ms");
    below(&vigil, &top, true);
    vigil.let_pass("50ms");
    leftover.kill();
    vigil.await_event("run.exited", top.id());
}

/// Many agents take a second TERM as an order to quit at once.
#[test]
fn a_stop_gives_a_nested_command_one_term_though_its_wrapper_gets_one_too() {
    let vigil = Vigil::new();
    for wrapper in ["run", "exec"] {
        let (ready, heard) = (vigil.gate(), vigil.gate());
        let traps = format!("trap \"{}\" TERM; trap \"{}\" USR1", heard.say("term"), heard.say("usr1"));
        let inner = format!("{traps}; {}; while :; do {}; done", ready.say("$$"), vigil.gate().hold());
        let top = vigil.detach(&["--grace", "1h"], &format!("exec vigil {wrapper} --grace 1h -- sh -c '{inner}'"));
        let nested = ready.hear_process();
        vigil.refused(&["stop", "--wait", "200ms", top.id()], "still_stopping");
        assert_eq!(heard.hear(), "term");
        vigil.let_pass("200ms");
        nested.signal(Signal::USR1);
        assert_eq!(heard.hear(), "usr1", "vigil {wrapper}");
        vigil.ok(&["kill", top.id()]);
    }
}

#[test]
fn stop_if_idle_spares_a_tree_with_a_subagent_in_mid_turn() {
    let vigil = Vigil::new();
    let top = vigil.sleeper(&[]);
    vigil.open_item(below(&vigil, &top, false).id(), json!({"kind": "turn"}));
    vigil.refused(&["stop", "--if-idle", top.id()], "agent_busy");
}
