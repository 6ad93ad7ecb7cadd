//! Changing labels.

use std::fs;

use crate::common::*;

#[test]
fn labels_change_with_one_event_and_outlast_a_crash_and_a_restart() {
    let v = Vigil::started();
    let first = v.sleeper(&["--name", "a", "--label", "team=web", "--label", "old=1"]);
    let (changes, labels) =
        (json!({"set": {"team": "core", "new": ""}, "unset": ["old", "absent"]}), json!({"team": "core", "new": ""}));
    for _ in 0..2 {
        assert_fields(
            &v.post("/v1/runs/a/labels", changes.clone()).expect(200),
            json!({"labels": labels, "pid": first["pid"]}),
        );
    }
    assert_eq!(v.run_events(first.id()), ["run.starting", "run.running", "run.relabelled"]);
    v.crash_and_recover();
    assert_eq!(v.json(&["ps", "-l", "team=core"]).each("name"), ["a"]);
    assert_eq!(v.json(&["restart", "a"])["labels"], labels);

    assert_eq!(v.ok(&["label", first.id(), "reviewed=yes", "--unset", "new"]), "reviewed=yes\nteam=core\n");
    assert_eq!(v.inspect(first.id())["labels"]["reviewed"], "yes");
    assert_eq!(v.json(&["restart", "a"])["labels"], labels);
}

#[test]
fn labels_past_a_limit_or_a_cap_are_refused_and_change_nothing() {
    let v = Vigil::new().with_config("[capacity]\nruns = 2\nlabels = { repo = 1 }");
    v.sleeper(&["--name", "a", "--label", "repo=x"]);
    v.sleeper(&["--name", "b", "--label", "repo=y"]);
    v.refused(&["label", "b", "repo=x"], "at_capacity");
    v.refused(&["label", "b", "=x"], "invalid");
    v.refused(&["label", "b", "vigil.manifest=x"], "invalid");
    v.refused(&["label", "b", &format!("note={}", "x".repeat(5000))], "too_large");
    assert_eq!(v.ok(&["label", "b", "repo=y", "note=fine"]), "note=fine\nrepo=y\n");
}

#[test]
fn a_manifest_whose_labels_alone_have_changed_touches_no_process() {
    let v = Vigil::started();
    let apply = |labels: &str, options: &[&str]| {
        let agents = "[agents.busy]\ncommand = ['sleep', '3600']\n[agents.done]\ncommand = ['true']";
        fs::write(v.path("team.toml"), format!("[defaults]\nlabels = {{ {labels} }}\n{agents}")).unwrap();
        v.json(&[&["apply", "team.toml"], options].concat())["agents"].clone()
    };
    let before = apply("team = 'web', old = 1", &[]);
    v.wait("done");
    assert_eq!(apply("team = 'core'", &["--dry-run"]).each("action"), ["relabel"; 2]);
    assert_eq!(v.inspect("busy")["labels"]["team"], "web");
    let after = apply("team = 'core'", &[]);
    assert_eq!((after.each("run"), after.each("state")), (before.each("run"), vec!["running", "exited"]));
    assert_eq!(after[0]["changed"], json!(["labels.old", "labels.team"]));
    assert_eq!(v.json(&["ps", "-l", "team=core"]).each("name"), ["busy", "done"]);
    assert_eq!(v.json(&["ps", "-l", "old"]), json!([]));
    assert_eq!(apply("team = 'core'", &[]).each("action"), ["unchanged"; 2]);
    v.ok(&["kill", "busy"]);
    assert_eq!(apply("team = 'ops'", &[]).each("action"), ["start", "relabel"]);
}
