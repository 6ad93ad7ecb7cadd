//! A disk that is full, or that fails.

use std::fs::{self, File};
use std::io::Write;

use rusqlite::Connection;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::common::*;

/// Runs `test` on a vigil whose home is a file system of 8 MiB.
fn on_small_disk(test: impl FnOnce(&Vigil)) {
    in_mount_namespace(|| {
        let vigil = Vigil::new().with_env("VIGIL_NO_AUTOSTART", "1");
        vigil.shell("mkdir home && mount -t tmpfs -o size=8m,mode=700 disk home").finish().ok();
        vigil.start();
        test(&vigil);
        vigil.shell("umount --lazy home").finish().ok();
    });
}

/// Takes every free block, as another program might.
///
/// The daemon is stopped meanwhile. If it saw the disk filling, it would take a checkpoint, and have room in its log.
fn fill(vigil: &Vigil) {
    let daemon = vigil.daemon();
    daemon.suspend();
    let mut ballast = File::options().create(true).append(true).open(vigil.home.join("ballast")).unwrap();
    while ballast.write_all(&[1; 4096]).is_ok() {}
    daemon.signal(Signal::CONT);
}

/// An agent whose record is too large for any room that is left in the database's files.
fn bulky(vigil: &Vigil, mut launch: Value) -> Value {
    launch["labels"] = (0..16).map(|key| (key.to_string(), "x".repeat(4000))).collect();
    vigil.launch(launch)
}

#[test]
fn stops_that_a_full_disk_could_not_record_outlive_the_daemon() {
    on_small_disk(|vigil| {
        let restarting =
            |name, command| json!({"name": name, "command": command, "restart": "on-failure", "backoff": "1h"});
        let live = bulky(vigil, restarting("live", json!(["sleep", "3600"]))).process();
        bulky(vigil, restarting("backing-off", json!(["false"])));
        vigil.wait("backing-off");
        vigil.await_state("live", "running");
        fill(vigil);
        vigil.refused(&["stop", "live", "--reason", "enough"], "storage_full");
        vigil.refused(&["stop", "backing-off"], "storage_full");
        live.wait();

        vigil.kill_daemon();
        fs::remove_file(vigil.home.join("ballast")).unwrap();
        vigil.start();
        let stopped =
            json!({"state": "stopped", "cause": "requested", "stop_reason": "enough", "next_restart_at": null});
        assert_fields(&vigil.inspect("live"), stopped);
        assert_fields(&vigil.inspect("backing-off"), json!({"state": "crashed", "next_restart_at": null}));
        vigil.await_no_run_cgroups();
    });
}

#[test]
fn a_time_out_that_could_not_be_recorded_outlives_the_daemon() {
    let vigil = Vigil::without_revival();
    let (run, other) = (vigil.sleeper(&["--timeout", "2s"]), Connection::open(vigil.home.join("vigil.db")).unwrap());
    let main = run.process();
    other.execute_batch("BEGIN IMMEDIATE").unwrap();
    main.wait();
    vigil.kill_daemon();
    drop(other);
    vigil.start();
    assert_fields(&vigil.inspect(run.id()), json!({"state": "stopped", "cause": "timeout"}));
}

#[test]
fn rm_and_prune_free_a_disk_on_which_an_end_cannot_be_recorded() {
    on_small_disk(|vigil| {
        for free in [&["rm", "noisy"][..], &["prune"]] {
            let done = vigil.gate();
            let script = format!("head -c 3000000 /dev/zero; {}; exec sleep 3600", done.say("done"));
            let main = bulky(vigil, json!({"name": "noisy", "command": ["sh", "-c", script]})).process();
            done.hear();
            assert_eq!(vigil.logs("noisy").len(), 3_000_000);
            fill(vigil);
            vigil.refused(&["kill", "noisy"], "storage_full");
            main.wait();
            vigil.ok(free);
            vigil.refused(&["inspect", "noisy"], "not_found");
            fs::remove_file(vigil.home.join("ballast")).unwrap();
        }
    });
}

#[test]
fn items_cannot_take_the_room_that_the_end_of_their_run_needs() {
    on_small_disk(|vigil| {
        vigil.sleeper(&["--name", "a"]);
        let open = || vigil.post("/v1/runs/a/items", json!({"kind": "tool", "data": "x".repeat(20_000)}));
        let refusal = std::iter::repeat_with(open).find(|answer| answer.status != 201).unwrap();
        assert!(refusal.refused("storage_full").contains("kept for records"));
        assert_eq!(vigil.json(&["stop", "a"])["state"], "stopped");
        assert_eq!(vigil.json(&["item", "ls", "a"]).each("state").iter().find(|state| **state != "interrupted"), None);
        vigil.ok(&["prune"]);
        vigil.ok(&["run", "--", "true"]);
    });
}

#[test]
fn a_launch_that_was_refused_because_its_sync_failed_never_runs() {
    let vigil = Vigil::without_revival();
    vigil.ok(&["run", "--", "true"]);
    vigil.kill_daemon();
    let failing = std::thread::scope(|scope| {
        let start = || {
            let (rules, fail) = ([(libc::SYS_fdatasync, Vec::new())].into(), SeccompAction::Errno(libc::EIO as u32));
            let filter =
                SeccompFilter::new(rules, SeccompAction::Allow, fail, std::env::consts::ARCH.try_into().unwrap());
            seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
            vigil.spawn(&["daemon", "run"])
        };
        scope.spawn(start).join().unwrap()
    });
    assert_eq!(vigil.daemon().pid, failing.process.pid);
    let launch = json!({"name": "refused", "command": ["touch", vigil.path("ran")]});
    vigil.post("/v1/runs", launch).refused("storage_full");
    failing.process.kill();

    vigil.start();
    vigil.refused(&["inspect", "refused"], "not_found");
    assert!(!vigil.path("ran").exists());
    assert_gapless(&vigil.events());
}

#[test]
fn the_environment_of_an_agent_that_retention_deletes_is_in_no_file() {
    let vigil = Vigil::new().with_config("[retention]\nmax_runs = 1");
    let holds_secret =
        |name: &str| fs::read(vigil.home.join(name)).unwrap().windows(14).any(|bytes| bytes == b"a-secret-value");
    let go = vigil.gate();
    vigil.detach(&["--name", "old", "--env", "TOKEN=a-secret-value"], &go.hold());
    assert!(holds_secret("vigil.db-wal") || holds_secret("vigil.db"));
    go.open();
    vigil.wait("old");
    vigil.ok(&["run", "--", "true"]);
    until("the agent's deletion", || vigil.get("/v1/runs/old").status == 404);
    until("the secret to be gone", || !holds_secret("vigil.db-wal") && !holds_secret("vigil.db"));
}

#[test]
fn stopping_everything_on_a_full_disk_says_so_and_brings_nothing_back() {
    on_small_disk(|vigil| {
        let main = bulky(vigil, json!({"name": "a", "command": ["sleep", "3600"], "restart": "on-failure"})).process();
        fill(vigil);
        assert!(vigil.refused(&["daemon", "stop", "--all"], "storage_full").contains("not recorded"));
        assert!(!main.is_alive());
        vigil.kill_daemon();
        fs::remove_file(vigil.home.join("ballast")).unwrap();
        vigil.start();
        assert_fields(&vigil.inspect("a"), json!({"attempt": 1, "state": "stopped", "next_restart_at": null}));
    });
}

#[test]
fn a_cascade_that_the_disk_has_no_room_for_keeps_neither_rm_nor_restart_waiting() {
    on_small_disk(|vigil| {
        let [_, spared] = ["a", "spared"].map(|name| vigil.sleeper(&["--name", name]).process());
        let items = [(); 8].map(|()| vigil.open_item("a", json!({"kind": "tool", "data": "x".repeat(150_000)})));
        vigil.ok(&["prune", "--keep", "100"]);
        fill(vigil);
        let ballast = File::options().write(true).open(vigil.home.join("ballast")).unwrap();
        ballast.set_len(ballast.metadata().unwrap().len() - 700_000).unwrap();

        vigil.ok(&["kill", "a"]);
        assert_eq!(vigil.item_states(&items.each_ref()), ["interrupted"; 8]);
        vigil.refused(&["restart", "spared"], "storage_full");
        assert!(spared.is_alive());
        vigil.ok(&["rm", "a"]);
        assert_gapless(&vigil.events());
    });
}
