//! `daemon backup` and `daemon restore`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::common::*;

/// Does `act` while commands keep launching runs, each of which starts a daemon if it finds none, as a hook does.
fn while_busy<T>(vigil: &Vigil, act: impl FnOnce() -> T) -> T {
    let over = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !over.load(Ordering::Relaxed) {
                    vigil.cli(&["run", "-d", "--", "true"]);
                }
            });
        }
        let done = std::panic::catch_unwind(std::panic::AssertUnwindSafe(act));
        over.store(true, Ordering::Relaxed);
        done.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn files(dir: &std::path::Path) -> Vec<String> {
    fs::read_dir(dir).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn a_backup_of_a_busy_vigil_is_restored_while_agents_live_and_commands_keep_coming() {
    let vigil = Vigil::started();
    let go = vigil.gate();
    vigil.cli(&["run", "--name", "before", "--", "sh", "-c", "exit 4"]).exits(4);
    let early = vigil.detach(&["--name", "early"], &format!("{}; exit 7", go.hold()));
    let waiter = vigil.spawn(&["wait", "early"]);
    let backup = while_busy(&vigil, || vigil.json(&["daemon", "backup", "file:it's?.db"]));
    let file = fs::metadata(backup.text("file")).unwrap();
    assert_eq!((file.mode() & 0o777, file.len()), (0o600, backup.number("bytes")));

    vigil.ok(&["rm", "before"]);
    vigil.ok(&["run", "--name", "after", "--", "true"]);
    let late = vigil.sleeper(&["--name", "late"]);
    let restored = while_busy(&vigil, || vigil.json(&["daemon", "restore", "file:it's?.db"]));
    assert_fields(&vigil.inspect("before"), json!({"exit_code": 4}));
    vigil.refused(&["inspect", "after"], "not_found");
    for run in [&early, &late] {
        assert_fields(&vigil.inspect(run.text("name")), json!({"state": "running", "pid": run["pid"]}));
    }
    assert_gapless(&vigil.events());

    vigil.ok(&["daemon", "restore", restored.text("previous")]);
    assert_fields(&vigil.inspect("after"), json!({"state": "exited"}));
    go.open();
    waiter.finish().exits(7);
    assert!(!files(&vigil.home).iter().chain(&files(vigil.dir())).any(|name| name.contains("partial")));
}

#[test]
fn a_launch_that_the_backup_caught_half_way_is_not_carried_out_again() {
    let vigil = Vigil::started();
    let keeper = vigil.keeper();
    keeper.suspend();
    let launch = vigil.spawn(&["run", "-d", "--name", "once", "--", "sh", "-c", "echo ran >>count"]);
    vigil.await_state("once", "starting");
    vigil.ok(&["daemon", "backup", "backup.db"]);
    keeper.signal(Signal::CONT);
    launch.finish();
    vigil.wait("once");
    vigil.await_no_run_cgroups();
    let count = fs::read(vigil.path("count")).ok();

    vigil.ok(&["daemon", "restore", "backup.db"]);
    assert!(matches!(vigil.wait("once").text("state"), "lost" | "error"));
    assert_eq!(fs::read(vigil.path("count")).ok(), count);
}

#[test]
fn what_is_no_whole_backup_is_refused_and_the_daemon_does_not_notice() {
    let (vigil, other) = (Vigil::started(), Vigil::new());
    let epoch = vigil.status()["epoch"].clone();
    vigil.ok(&["daemon", "backup", "good"]);
    let good = fs::read(vigil.path("good")).unwrap();
    let mut newer = good.clone();
    newer[63] = 99;
    for (name, bytes) in [("empty", &[][..]), ("text", b"hello\n"), ("cut", &good[..good.len() / 2]), ("newer", &newer)]
    {
        fs::write(vigil.path(name), bytes).unwrap();
    }
    other.sleeper(&[]);
    other.ok(&["daemon", "backup", vigil.path("others").to_str().unwrap()]);
    let refusals = [("empty", "invalid"), ("text", "invalid"), ("cut", "invalid"), ("newer", "unsupported")];
    let places = [("missing", "not_found"), (".", "invalid"), ("home/vigil.db", "invalid"), ("others", "agent_live")];
    for (name, code) in refusals.into_iter().chain(places) {
        let refusal = vigil.refused(&["daemon", "restore", name], code);
        assert!(refusal.contains(name) && !refusal.contains("partial"), "{refusal}");
    }
    assert_eq!(vigil.status()["epoch"], epoch);
    assert!(!files(&vigil.home).iter().any(|name| name.contains("partial") || name.contains("restore")));
}

#[test]
fn a_backup_replaces_an_earlier_one_and_nothing_else() {
    let vigil = Vigil::new();
    vigil.refused(&["daemon", "backup", "copy"], "not_found");
    vigil.start();
    let first = vigil.json(&["daemon", "backup", "copy"]);
    vigil.ok(&["run", "--", "true"]);
    vigil.ok(&["daemon", "stop"]);
    assert!(vigil.json(&["daemon", "backup", "copy"]).number("seq") > first.number("seq"));
    assert!(!vigil.socket().exists());

    fs::write(vigil.path("notes"), "mine").unwrap();
    std::os::unix::fs::symlink("home/vigil.db", vigil.path("link")).unwrap();
    for name in ["notes", "link", "home/vigil.db", "home/vigil.db-wal", "home", "new/", "-", "/dev/null"] {
        vigil.refused(&["daemon", "backup", name], "invalid");
    }
    vigil.refused(&["daemon", "backup", "no/such/dir"], "not_found");
    assert_eq!(fs::read(vigil.path("notes")).unwrap(), b"mine");
}

#[test]
fn a_corrupt_database_is_replaced_by_a_copy_with_a_write_ahead_log_or_from_a_pipe() {
    let vigil = Vigil::without_revival();
    let run = vigil.sleeper(&["--name", "a"]);
    vigil.ok(&["run", "--name", "ended", "--", "true"]);
    vigil.ok(&["daemon", "backup", "backup"]);
    vigil.kill_daemon();
    vigil.shell("cp home/vigil.db copy && cp home/vigil.db-wal copy-wal").finish().ok();
    for restore in ["vigil daemon restore copy", "cat backup | vigil daemon restore /dev/stdin"] {
        vigil.shell("rm -f home/vigil.db-*; echo damaged-beyond-repair >home/vigil.db").finish().ok();
        vigil.cli(&["daemon", "start"]).exits(1);
        vigil.shell(restore).finish().ok();
        assert_fields(&vigil.inspect("a"), json!({"state": "running", "pid": run["pid"]}));
        assert_fields(&vigil.inspect("ended"), json!({"state": "exited"}));
        assert_eq!(fs::read(vigil.home.join("vigil.db.before-restore")).unwrap(), b"damaged-beyond-repair\n");
        vigil.ok(&["daemon", "stop"]);
    }
}
