//! Faults that users of other tools reported, step by step. Each story is also told with the daemon
//! killed before each of its steps.

use std::cell::Cell;

use crate::common::*;

/// Tells `story` once undisturbed, and then with a crash at each place where it calls its second argument.
fn with_each_crash(story: impl Fn(&Vigil, &dyn Fn())) {
    for crash_at in 0.. {
        let (vigil, passed) = (Vigil::without_revival(), Cell::new(0));
        story(&vigil, &|| {
            passed.set(passed.get() + 1);
            if passed.get() == crash_at {
                vigil.crash_and_recover();
            }
        });
        assert_gapless(&vigil.events());
        if crash_at == passed.get() {
            return;
        }
    }
}

fn start_item(vigil: &Vigil, options: &[&str]) -> Value {
    vigil.json(&[&["item", "start", "host"], options].concat())
}

/// Cursor's SDK: a nested agent killed its host in mid-turn, and every later message was refused as busy.
fn host_dies_in_mid_turn(vigil: &Vigil, step: &dyn Fn(), bring_up: impl Fn() -> (Process, Option<Job>)) {
    let (host, _child) = bring_up();
    let (run, turn) = (vigil.inspect("host"), start_item(vigil, &["--kind", "turn"]));
    step();
    vigil.refused(&["item", "start", "host", "--kind", "turn"], "agent_busy");
    host.kill();
    step();
    assert_fields(&vigil.inspect(run.id()), json!({"state": "crashed", "signal": "SIGKILL"}));
    assert_eq!(vigil.item_states(&[&turn]), ["interrupted"]);
    vigil.ok(&["stop", run.id()]);
    let _second = bring_up();
    step();
    let next = start_item(vigil, &["--kind", "turn"]);
    step();
    assert_eq!(vigil.json(&["item", "end", next.id(), "--state", "cancelled"])["state"], "cancelled");
    start_item(vigil, &["--kind", "turn"]);
}

#[test]
fn the_death_of_a_launched_host_closes_its_turn_and_the_next_one_starts() {
    with_each_crash(|vigil, step| {
        host_dies_in_mid_turn(vigil, step, || (vigil.sleeper(&["--name", "host"]).process(), None));
    });
}

#[test]
fn the_death_of_a_tracked_host_closes_its_turn_and_the_next_one_starts() {
    with_each_crash(|vigil, step| {
        host_dies_in_mid_turn(vigil, step, || {
            let host = vigil.bystander();
            (vigil.track(&host.process, "host").process(), Some(host))
        });
    });
}

#[test]
fn a_host_that_its_nested_agent_kills_while_the_daemon_is_dead_is_closed_with_it() {
    let vigil = Vigil::without_revival();
    let go = vigil.gate();
    let nested = format!("{}; kill -9 $0; exec sleep 3600", go.hold());
    let host = vigil
        .detach(&["--name", "host"], &format!("vigil run -d --name nested -- sh -c '{nested}' $$; exec sleep 3600"));
    let (host, nested) = (host.process(), vigil.await_state("nested", "running").process());
    let turn = start_item(&vigil, &["--kind", "turn"]);
    vigil.kill_daemon();
    go.open();
    host.wait();
    vigil.start();

    assert_eq!(vigil.json(&["start", "host"])["attempt"], 2);
    assert!(!nested.is_alive());
    assert_eq!(vigil.item_states(&[&turn]), ["interrupted"]);
    start_item(&vigil, &["--kind", "turn"]);
}

/// T3 Code: the commands of a failed turn showed as running for ever, and could still be approved.
#[test]
fn a_failed_turn_cancels_its_commands_and_expires_their_approvals_but_not_real_background_work() {
    with_each_crash(|vigil, step| {
        vigil.sleeper(&["--name", "host"]);
        let turn = start_item(vigil, &["--kind", "turn"]);
        let commands = [(); 2].map(|()| start_item(vigil, &["--kind", "command", "--in", turn.id(), "--pending"]));
        let approvals =
            commands.each_ref().map(|command| vigil.json(&["approval", "ask", "host", "--in", command.id()]));
        let server = vigil.sleeper(&["--parent", "host", "--background"]);
        let task = json!({"kind": "command", "parent": turn.id(), "background": true, "child": server.id()});
        let task = vigil.open_item("host", task);
        step();

        let before = vigil.status().number("seq");
        vigil.ok(&["item", "end", turn.id(), "--state", "failed"]);
        assert_eq!(vigil.status().number("seq"), before + 6, "five items close, and the run becomes idle");
        step();
        let all = [&turn, &commands[0], &commands[1], &approvals[0], &approvals[1], &task];
        assert_eq!(vigil.item_states(&all), ["failed", "cancelled", "cancelled", "expired", "expired", "running"]);
        vigil.refused(&["approval", "allow", approvals[0].id()], "approval_expired");
        vigil.refused(&["approval", "deny", approvals[1].id()], "approval_expired");
        assert_eq!(vigil.json(&["approval", "ls"]), json!([]));
        assert_eq!(vigil.inspect(server.id())["state"], "running");

        server.process().kill();
        step();
        assert_eq!(vigil.item_states(&[&task]), ["failed"]);
    });
}

/// marvel: sessions with a missing binary or a dead process showed as running.
#[test]
fn a_listing_tells_a_clean_exit_a_crash_and_a_failed_launch_apart() {
    with_each_crash(|vigil, step| {
        vigil.wait(vigil.detach(&[], "exit 0").id());
        vigil.wait(vigil.detach(&["--restart", "on-failure", "--backoff", "1h"], "exit 1").id());
        step();
        vigil.refused(&["run", "-d", "--", "no-such-agent"], "launch_failed");
        vigil.sleeper(&[]).process().kill();
        step();
        assert_eq!(vigil.json(&["ps"]).each("state"), ["exited", "crashed", "error", "crashed"]);
    });
}
