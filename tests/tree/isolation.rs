//! `--isolate-signals`. On a kernel without Landlock's signal scope, each test asserts the refusal.

use landlock::{CompatLevel, Compatible, Ruleset, RulesetAttr, Scope};

use crate::common::*;

/// What an isolated agent prints, or None where the kernel cannot isolate it.
fn isolated(vigil: &Vigil, script: &str) -> Option<String> {
    let args = ["run", "-d", "--name", "isolated", "--isolate-signals", "--", "sh", "-c", script];
    if Ruleset::default().set_compatibility(CompatLevel::HardRequirement).scope(Scope::Signal).is_err() {
        vigil.refused(&args, "unsupported");
        return None;
    }
    vigil.ok(&args);
    vigil.wait("isolated");
    Some(vigil.logs("isolated"))
}

#[test]
fn an_isolated_agent_can_signal_its_own_children_and_nothing_else() {
    let vigil = Vigil::started();
    let host = vigil.bystander();
    let outside = [Process::open(host.process.pid), vigil.sleeper(&[]).process(), vigil.daemon(), vigil.keeper()];
    let pids = outside.each_ref().map(|process| process.pid.to_string()).join(" ");
    let script = format!("sleep 3600 & for pid in $! {pids}; do kill $pid && echo sent || echo denied; done");
    let printed = isolated(&vigil, &script);
    assert!(printed.is_none_or(|printed| printed == "sent\ndenied\ndenied\ndenied\ndenied\n"));
    assert!(outside.iter().all(Process::is_alive));
}

#[test]
fn a_subagent_of_an_isolated_agent_is_isolated_too() {
    let vigil = Vigil::started();
    let host = vigil.bystander();
    let attempt = format!("sh -c 'kill {} || echo denied'", host.process.pid);
    let printed = isolated(&vigil, &format!("vigil run -- {attempt}; vigil exec -- {attempt}"));
    assert!(printed.is_none_or(|printed| printed == "denied\ndenied\n"));
    assert!(host.process.is_alive());
}

#[test]
fn an_isolated_agent_cannot_launch_or_end_anything_outside_its_tree() {
    let vigil = Vigil::started();
    let sibling = vigil.sleeper(&["--name", "sibling"]).process();
    let attempts =
        ["run -d --no-parent -- true", "run -d --parent sibling -- true", "kill sibling --signal KILL", "stop sibling"];
    let script = attempts.map(|attempt| format!("vigil --json {attempt} 2>&1 | grep -c forbidden")).join("; ");
    if let Some(printed) = isolated(&vigil, &script) {
        assert_eq!(printed, "1\n".repeat(attempts.len()));
    }
    assert!(sibling.is_alive());
}

#[test]
fn an_isolated_agent_answers_no_approval_and_takes_no_other_agents_name_or_items() {
    let vigil = Vigil::started();
    vigil.ok(&["run", "--name", "ended", "--", "true"]);
    vigil.sleeper(&["--name", "sibling"]);
    let [theirs, turn] = ["approval", "turn"].map(|kind| vigil.open_item("sibling", json!({"kind": kind})));
    let attempts = [
        format!("approval allow {}", theirs.id()),
        format!("approval deny {}", theirs.id()),
        format!("item end {}", turn.id()),
        "approval allow $own".into(),
        "item end $own --state allowed".into(),
        "item start sibling --kind tool".into(),
        "run -d --name ended -- true".into(),
        "run -d --name sibling -- true".into(),
        "start ended".into(),
    ];
    let refusals = attempts.each_ref().map(|attempt| format!("vigil --json {attempt} 2>&1 | grep -c forbidden"));
    let allowed = "vigil item end $own && vigil run --name helper -- true && vigil run --name helper -- echo again";
    let script = format!("own=$(vigil approval ask @self); {}; {allowed}", refusals.join("; "));
    if let Some(printed) = isolated(&vigil, &script) {
        assert!(printed.starts_with(&"1\n".repeat(attempts.len())) && printed.ends_with("again\n"), "{printed}");
    }
    assert_eq!(vigil.item_states(&[&theirs, &turn]), ["pending", "running"]);
    assert_eq!(vigil.inspect("ended")["attempt"], 1);
}

#[test]
fn a_subagent_that_is_started_after_its_isolated_parent_has_ended_is_isolated() {
    let vigil = Vigil::started();
    let host = vigil.bystander();
    let script = format!("vigil run --name helper -- sh -c 'kill {} || echo denied'", host.process.pid);
    if isolated(&vigil, &script).is_some() {
        for _ in 0..2 {
            vigil.ok(&["start", "helper"]);
            vigil.wait("helper");
            assert_eq!(vigil.logs("helper"), "denied\n");
        }
    }
    assert!(host.process.is_alive());
}
