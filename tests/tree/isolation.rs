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
