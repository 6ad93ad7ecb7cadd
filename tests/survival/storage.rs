//! A disk or a database that cannot be used. No agent is killed and no file replaced.

use std::fs::{self, File};
use std::io::Write;

use rusqlite::Connection;

use crate::common::*;

/// A vigil whose home is a small file system of its own, which needs a mount namespace.
struct OnDisk(Vigil);

impl OnDisk {
    fn new() -> Self {
        let vigil = Vigil::new();
        vigil.shell("mkdir home && mount -t tmpfs -o size=8m,mode=700 disk home").finish().ok();
        vigil.start();
        Self(vigil)
    }

    /// Takes every free block, and launches until the room inside the database's own files is gone too.
    fn fill(&self) {
        let mut ballast = File::options().create(true).append(true).open(self.0.home.join("ballast")).unwrap();
        let refusal = eventually("a refused launch", || {
            while ballast.write_all(&[1; 4096]).is_ok() {}
            let answer = self.0.post("/v1/runs", json!({"command": ["true"], "labels": {"pad": "x".repeat(4000)}}));
            (answer.status != 201).then_some(answer)
        });
        assert!(refusal.refused("storage_full").contains("full"));
    }

    fn make_room(&self) {
        fs::remove_file(self.0.home.join("ballast")).unwrap();
    }
}

impl Drop for OnDisk {
    fn drop(&mut self) {
        self.0.shell("umount --lazy home").finish();
    }
}

/// An agent whose record is too large for any room that is left in the database's files.
fn bulky(vigil: &Vigil, name: &str) -> Value {
    let labels: Value = (0..16).map(|key| (key.to_string(), "x".repeat(4000))).collect();
    vigil.launch(json!({"command": ["sleep", "3600"], "name": name, "labels": labels}))
}

#[test]
fn on_a_full_disk_launches_are_refused_stops_act_and_records_catch_up() {
    in_mount_namespace(|| {
        let disk = OnDisk::new();
        let vigil = &disk.0;
        let [dying, stopped, spared] = ["dying", "stopped", "spared"].map(|name| bulky(vigil, name).process());
        let turn = vigil.open_item("dying", json!({"kind": "turn"}));
        let daemon = vigil.daemon();
        disk.fill();

        let command = json!({"command": ["touch", vigil.path("ran"), "--", "x".repeat(100_000)], "name": "refused"});
        vigil.post("/v1/runs", command).refused("storage_full");
        vigil.refused(&["stop", "stopped"], "storage_full");
        stopped.wait();
        dying.kill();
        assert_fields(&vigil.inspect("dying"), json!({"state": "stopping", "unrecorded": true}));
        assert!(vigil.status()["storage_error"].is_string());
        assert!(!dying.is_reaped(), "the status was given up before it was stored");

        disk.make_room();
        assert_eq!(vigil.await_event("run.crashed", "dying")["run"]["signal"], "SIGKILL");
        assert_eq!(vigil.await_event("run.stopped", "stopped")["run"]["cause"], "requested");
        assert_eq!(vigil.item_states(&[&turn]), ["interrupted"]);
        assert_eq!(vigil.status()["storage_error"], Value::Null);
        vigil.refused(&["inspect", "refused"], "not_found");
        assert!(spared.is_alive() && daemon.is_alive() && !vigil.path("ran").exists());
        assert_gapless(&vigil.events());
        vigil.cli(&["run", "--", "true"]).ok();
    });
}

#[test]
fn a_daemon_that_dies_on_a_full_disk_loses_no_status() {
    in_mount_namespace(|| {
        let disk = OnDisk::new();
        let vigil = &disk.0;
        let [dying, spared] = ["dying", "spared"].map(|name| bulky(vigil, name).process());
        disk.fill();
        dying.kill();
        vigil.kill_daemon();
        let listed = vigil.cli(&["--json", "ps"]);
        assert!(listed.status.success() || listed.err().contains("full"), "{listed:?}");

        disk.make_room();
        vigil.start();
        assert_eq!(vigil.await_event("run.crashed", "dying")["run"]["signal"], "SIGKILL");
        assert!(spared.is_alive());
        assert_gapless(&vigil.events());
    });
}

#[test]
fn an_agent_that_fills_the_disk_with_output_is_not_held_or_killed() {
    in_mount_namespace(|| {
        let disk = OnDisk::new();
        let vigil = &disk.0;
        let (done, go) = (vigil.gate(), vigil.gate());
        let script = format!("head -c 20000000 /dev/zero; {}; {}", done.say("$?"), go.hold());
        let run = vigil.detach(&["--log-max", "1G"], &script);
        assert_eq!(done.hear(), "0");
        until("the loss to be shown", || vigil.inspect(run.id())["dropped_bytes"].as_u64() > Some(0));
        vigil.shell("mount --options-mode ignore -o remount,size=64m home").finish().ok();
        go.open();
        vigil.await_event("run.exited", run.id());
    });
}

#[test]
fn a_read_only_home_is_refused_clearly_and_no_agent_is_touched() {
    in_mount_namespace(|| {
        let vigil = Vigil::without_revival();
        let main = vigil.sleeper(&["--name", "a"]).process();
        vigil.kill_daemon();
        vigil.shell("mount --bind home home && mount -o remount,bind,ro home").finish().ok();
        let refusal = vigil.cli(&["daemon", "start"]);
        vigil.shell("umount --lazy home").finish().ok();
        assert!(refusal.exits(1).err().to_lowercase().contains("read-only"));

        vigil.start();
        assert_fields(&vigil.inspect("a"), json!({"state": "running", "pid": main.pid}));
    });
}

#[test]
fn while_another_program_locks_the_database_nothing_is_lost() {
    let vigil = Vigil::started();
    let [dying, stopped, spared] =
        ["dying", "stopped", "spared"].map(|name| vigil.sleeper(&["--name", name]).process());
    let other = Connection::open(vigil.home.join("vigil.db")).unwrap();
    other.execute_batch("BEGIN IMMEDIATE").unwrap();

    assert!(vigil.refused(&["run", "-d", "--", "true"], "storage_full").contains("locked"));
    dying.kill();
    vigil.refused(&["kill", "stopped"], "storage_full");
    stopped.wait();
    assert_eq!(vigil.json(&["ps"]).each("state"), ["stopping", "stopping", "running"]);
    assert!(!vigil.events().iter().any(|event| event["kind"] == "run.crashed"), "an event was told before its commit");

    drop(other);
    vigil.await_event("run.crashed", "dying");
    vigil.await_event("run.stopped", "stopped");
    assert!(spared.is_alive());
    assert_eq!(vigil.json(&["ps", "--all"]).list().len(), 3);
}

/// Spoils the database of a vigil with one live agent, and returns the refusal to start on it.
fn refusal_after(spoil: impl FnOnce(&std::path::Path)) -> String {
    let vigil = Vigil::new();
    let main = vigil.sleeper(&["--name", "a"]).process();
    vigil.ok(&["daemon", "stop"]);
    let database = vigil.home.join("vigil.db");
    Connection::open(&database).unwrap().execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
    let good = fs::read(&database).unwrap();
    spoil(&database);
    let spoiled = fs::read(&database).unwrap();

    let refusal = vigil.cli(&["ps"]).exits(1).err();
    assert!(refusal.contains("vigil.db"), "{refusal}");
    assert!(fs::read(&database).unwrap() == spoiled, "the database was changed");
    assert!(main.is_alive());

    fs::write(&database, good).unwrap();
    assert_fields(&vigil.inspect("a"), json!({"state": "running", "pid": main.pid}));
    refusal
}

#[test]
fn a_file_that_is_no_database_is_refused_and_kept() {
    refusal_after(|database| fs::write(database, "not a database\n".repeat(1000)).unwrap());
}

#[test]
fn a_database_with_damaged_pages_is_refused_and_kept() {
    refusal_after(|database| {
        let mut bytes = fs::read(database).unwrap();
        bytes[4096..].fill(0x5a);
        fs::write(database, bytes).unwrap();
    });
}

#[test]
fn a_database_from_a_later_version_is_refused_and_kept() {
    let later =
        |database: &std::path::Path| Connection::open(database).unwrap().execute_batch("PRAGMA user_version = 999");
    let refusal = refusal_after(|database| later(database).unwrap());
    assert!(refusal.contains("newer") || refusal.contains("later"), "{refusal}");
}

#[test]
fn daemons_that_die_young_do_not_let_the_write_ahead_log_grow() {
    let vigil = Vigil::started();
    let env: Value = (0..8).map(|number| (format!("V{number}"), "x".repeat(100_000))).collect();
    for _ in 0..8 {
        (0..3).for_each(|_| drop(vigil.launch(json!({"command": ["true"], "env": env}))));
        vigil.crash_and_recover();
    }
    let bytes = fs::metadata(vigil.home.join("vigil.db-wal")).unwrap().len();
    assert!(bytes < 12 << 20, "the log has {bytes} bytes");
    assert_eq!(vigil.json(&["ps"]).list().len(), 24);
}
