//! Tasks in a database that is put back.

use std::fs;

use crate::common::*;

/// A backup is made with four tasks queued. Since then `a` has exited, and `b` is live until the gate opens.
fn after_a_backup() -> (Vigil, Gate) {
    let vigil = Vigil::without_revival();
    let (go, began) = (vigil.gate(), vigil.gate());
    vigil.ok(&["queue", "pause", "q"]);
    let held = format!("{}; {}", began.say("began"), go.hold());
    for (name, after, script) in [("a", None, ""), ("b", None, &*held), ("c", Some("a"), ""), ("d", Some("b"), "")] {
        let options =
            ["--queue", "q", "--name", name].into_iter().chain(after.into_iter().flat_map(|it| ["--after", it]));
        vigil.detach(&options.collect::<Vec<_>>(), &format!("echo {name} >> ran; {script}"));
    }
    vigil.ok(&["daemon", "backup", "backup.db"]);
    vigil.ok(&["queue", "resume", "q"]);
    began.hear();
    // A run that has ended is adopted too, for as long as its cgroup is there.
    until("the first run to be let go", || cgroup::children(vigil.root.join("agents")).len() == 1);
    (vigil, go)
}

#[test]
fn a_restored_backup_runs_only_the_tasks_that_have_not_run_since() {
    let (vigil, go) = after_a_backup();
    assert_eq!(vigil.json(&["daemon", "restore", "backup.db"])["cancelled_tasks"], 0);
    let queue = vigil.json(&["queue", "resume", "q"]);
    assert_fields(&queue, json!({"exited": 1, "running": 1, "busy": 1, "queued": 2}));
    go.open();
    assert_eq!(vigil.ok(&["queue", "wait", "q"]), "q: 4 exited\n");
    assert_eq!(fs::read_to_string(vigil.path("ran")).unwrap(), "a\nb\nc\nd\n");
}

#[test]
fn without_the_newer_database_a_backups_tasks_wait_for_someone_to_retry_them() {
    let (vigil, go) = after_a_backup();
    vigil.kill_daemon();
    vigil.shell("rm home/vigil.db*; echo spoiled > home/vigil.db").finish().ok();
    assert_eq!(vigil.json(&["daemon", "restore", "backup.db"])["cancelled_tasks"], 4);
    vigil.ok(&["queue", "resume", "q"]);
    go.open();
    assert!(vigil.cli(&["queue", "wait", "q"]).exits(1).out().contains("a: cancelled: it is from a backup"));
    // The one that was live is known by its cgroup.
    assert_eq!(vigil.json(&["queue", "ls"]).each("state"), ["cancelled", "started", "cancelled", "cancelled"]);
    vigil.ok(&["queue", "retry", "d"]);
    vigil.ok(&["wait", "d"]);
    assert_eq!(fs::read_to_string(vigil.path("ran")).unwrap(), "a\nb\nd\n");
}
