//! Manifests whose agents wait.

use super::*;

/// Applies `manifest`, and gives its steps' actions.
#[track_caller]
fn apply(vigil: &Vigil, manifest: &str) -> String {
    fs::write(vigil.path("agents.toml"), manifest).unwrap();
    vigil.json(&["apply", "agents.toml", "--prune"])["agents"].each("action").join(" ")
}

#[test]
fn a_manifest_orders_its_agents_and_a_corrected_one_brings_back_what_was_cancelled() {
    let vigil = Vigil::started();
    let manifest = |build: &str| {
        format!(
            "[queues.q]\nparallel = 3\n[defaults]\nqueue = 'q'\nafter = 'build'\n\
             [agents.build]\ncommand = 'echo build >> ran; {build}'\n\
             [agents.announce]\ncommand = 'echo announce >> ran'\nafter = ['test']\n\
             [agents.test]\ncommand = 'echo test >> ran'\nreplicas = 2\n"
        )
    };
    assert_eq!(apply(&vigil, &manifest("false")), "create create create create");
    assert_eq!((finish(&vigil, "q"), states(&vigil)), (1, "started cancelled cancelled cancelled".into()));
    assert_eq!(apply(&vigil, &manifest("false")), "unchanged unchanged unchanged unchanged");
    assert_eq!(apply(&vigil, &manifest("true")), "unchanged replace unchanged unchanged");
    assert_eq!((finish(&vigil, "q"), ran(&vigil)), (0, "build build test test announce".into()));
    assert_eq!(vigil.json(&["queue", "status", "q"])["parallel"], 3);
}

#[test]
fn replicas_past_the_capacity_wait_and_can_be_changed_or_removed_meanwhile() {
    let vigil = Vigil::new().with_config("[capacity]\nruns = 1\n");
    let go = vigil.gate();
    let manifest = |word: &str, replicas: u8| {
        format!("[agents.w]\ncommand = '''{}; echo {word}$VIGIL_REPLICA >> ran'''\nreplicas = {replicas}\n", go.hold())
    };
    assert_eq!(apply(&vigil, &manifest("old", 4)), "create create create create");
    assert_eq!(states(&vigil), "queued queued queued");
    assert_eq!(apply(&vigil, &manifest("old", 4)), "unchanged unchanged unchanged unchanged");
    assert_eq!(apply(&vigil, &manifest("new", 3)), "replace replace replace remove");
    (0..3).for_each(|_| go.open());
    vigil.cli(&["queue", "wait", "unlimited"]);
    let mut words: Vec<_> = ran(&vigil).split(' ').map(String::from).collect();
    words.sort();
    assert_eq!(words, ["new1", "new2", "new3"]);
}

#[test]
fn a_cycle_or_an_unknown_dependency_changes_nothing() {
    let vigil = Vigil::started();
    for (after, code, words) in [("a", "invalid", "cycle: a after b after a"), ("typo", "not_found", "\"typo\"")] {
        let agents = format!("[agents.a]\nafter = 'b'\n[agents.b]\nafter = '{after}'\n[agents.c]\n");
        fs::write(vigil.path("agents.toml"), format!("[defaults]\ncommand = 'true'\n{agents}")).unwrap();
        assert!(vigil.refused(&["apply", "agents.toml"], code).contains(words));
        assert_eq!((vigil.json(&["ps"]), states(&vigil)), (json!([]), String::new()));
    }
}
