//! Where the database and the kernel disagree, the kernel is right.

use std::fs;

use crate::common::*;

const DATABASE: [&str; 3] = ["vigil.db", "vigil.db-wal", "vigil.db-shm"];

fn delete_database(vigil: &Vigil) {
    DATABASE.iter().for_each(|file| drop(fs::remove_file(vigil.home.join(file))));
}

/// Both processes are held still meanwhile, as a line that either logged would make `vigil.log` again.
fn delete_home(vigil: &Vigil) {
    let both = [vigil.daemon(), vigil.keeper()];
    both.iter().for_each(Process::suspend);
    fs::remove_dir_all(&vigil.home).unwrap();
    both.iter().for_each(|process| process.signal(Signal::CONT));
}

fn back_up(vigil: &Vigil) {
    let database = rusqlite::Connection::open(vigil.home.join(DATABASE[0])).unwrap();
    database.execute("VACUUM INTO ?1", [vigil.path("backup").to_str()]).unwrap();
}

fn restore(vigil: &Vigil) {
    vigil.ok(&["daemon", "stop"]);
    delete_database(vigil);
    fs::copy(vigil.path("backup"), vigil.home.join(DATABASE[0])).unwrap();
    vigil.start();
}

#[test]
fn after_the_database_is_deleted_live_runs_are_adopted_from_their_cgroups() {
    let vigil = Vigil::without_revival();
    let go = vigil.gate();
    let parent = vigil.detach(&["--name", "a", "--label", "team=x"], &format!("echo on; {}; exit 7", go.hold()));
    let child = vigil.sleeper(&["--name", "b", "--parent", "a"]);
    let paused = vigil.sleeper(&["--name", "c"]);
    vigil.ok(&["pause", "c"]);
    vigil.kill_daemon();
    delete_database(&vigil);
    vigil.start();

    for (before, state) in [(&parent, "running"), (&child, "running"), (&paused, "paused")] {
        let after = vigil.inspect(before.text("name"));
        for field in ["id", "pid", "parent", "command", "labels", "cgroup", "started_at"] {
            assert_eq!(after[field], before[field], "{field}");
        }
        assert_eq!(after["state"], state);
        vigil.await_event("run.adopted", before.id());
    }
    go.open();
    vigil.cli(&["wait", "a"]).exits(7);
    assert_eq!(vigil.logs("a"), "on\n");
    assert_fields(&vigil.inspect("b"), json!({"state": "stopped", "cause": "parent_ended"}));
}

#[test]
fn runs_are_adopted_with_neither_a_database_nor_a_keeper() {
    let vigil = Vigil::started();
    let long = "x".repeat(100_000);
    let runs = [vigil.sleeper(&[]), vigil.detach(&[], &format!("exec sleep 3600 # {long}"))];
    vigil.kill_both();
    delete_database(&vigil);
    assert_eq!(vigil.json(&["ps", "--live"]).each("name"), runs.each_ref().map(|run| run.text("name")));
    for run in runs {
        let main = run.process();
        vigil.ok(&["stop", run.id()]);
        assert!(!main.is_alive());
    }
}

#[test]
fn a_restored_database_is_brought_up_to_the_kernels_truth() {
    let vigil = Vigil::without_revival();
    let old = vigil.sleeper(&["--name", "a"]);
    back_up(&vigil);
    vigil.ok(&["stop", "a"]);
    let (replacement, newcomer) = (vigil.json(&["start", "a"]), vigil.sleeper(&["--name", "b"]));
    let status = vigil.status();
    restore(&vigil);

    assert_fields(&vigil.inspect(old.id()), json!({"state": "lost", "cause": "status_unavailable"}));
    for run in [replacement, newcomer] {
        assert_fields(
            &vigil.inspect(run.text("name")),
            json!({"id": run["id"], "pid": run["pid"], "state": "running"}),
        );
    }
    vigil.refused(&["start", "a"], "agent_busy");

    // The numbers are used again for other events, so only the epoch shows that the cursor is stale.
    while vigil.status().number("seq") <= status.number("seq") {
        vigil.cli(&["run", "--", "true"]).ok();
    }
    vigil.refused(&["events", "--since", &format!("{}:{}", status.text("epoch"), status["seq"])], "cursor_expired");
    assert_gapless(&vigil.events());
}

#[test]
fn a_restored_pending_restart_does_not_duplicate_the_run_that_it_became() {
    let vigil = Vigil::without_revival();
    vigil.sleeper(&["--name", "a", "--restart", "always", "--backoff", "1s"]).process().kill();
    vigil.wait("a");
    back_up(&vigil);
    let second = vigil.await_state("a", "running");
    restore(&vigil);
    vigil.let_pass("50ms");
    assert_eq!(vigil.json(&["ps", "--live"]).each("id"), [second.id()]);
    assert_eq!(cgroup::pids(vigil.root.join("agents")), [second.process().pid]);
}

/// The kernel lists cgroups in no order, so several agents make it all but certain that both orders occur.
#[test]
fn of_two_adopted_runs_of_one_agent_the_newer_has_the_name() {
    let vigil = Vigil::without_revival();
    let names = ["a", "b", "c", "d", "e", "f", "g", "h"];
    let newer = names.map(|name| {
        let older = vigil.sleeper(&["--name", name]);
        vigil.sleeper(&["--parent", name, "--background"]);
        older.process().kill();
        vigil.json(&["start", name])
    });
    vigil.kill_daemon();
    delete_database(&vigil);
    vigil.start();
    newer.iter().for_each(|run| assert_eq!(vigil.inspect(run.text("name"))["id"], run["id"]));
}

#[test]
fn an_unreadable_record_harms_no_other_and_its_live_run_is_adopted() {
    let vigil = Vigil::new();
    vigil.cli(&["run", "--name", "ended", "--", "true"]).ok();
    let runs = ["damaged", "whole"].map(|name| vigil.sleeper(&["--name", name]));
    vigil.ok(&["daemon", "stop"]);
    let database = rusqlite::Connection::open(vigil.home.join(DATABASE[0])).unwrap();
    database.execute("UPDATE runs SET record = '{' WHERE name != 'whole'", []).unwrap();
    drop(database);

    assert_eq!(vigil.json(&["ps", "--live"]).each("id"), runs.each_ref().map(Fields::id));
    vigil.ok(&["stop", "damaged"]);
    vigil.cli(&["run", "--name", "ended", "--", "true"]).ok();
}

#[test]
fn a_home_that_was_deleted_under_a_live_agent_comes_back_with_the_same_vigil_and_its_history() {
    let vigil = Vigil::new();
    vigil.cli(&["run", "--name", "ended", "--", "false"]).exits(1);
    vigil.detach(&["--name", "a", "-i"], "read line; echo $line; exit 7");
    let before = vigil.status();
    delete_home(&vigil);
    assert_fields(&vigil.inspect("ended"), json!({"exit_code": 1}));
    until("the database", || vigil.home.join(DATABASE[0]).exists());
    assert_fields(&vigil.status(), json!({"daemon_pid": before["daemon_pid"], "keeper_pid": before["keeper_pid"]}));

    vigil.crash_and_recover();
    vigil.ok(&["send", "a", "still here"]);
    assert_fields(&vigil.wait("a"), json!({"exit_code": 7}));
    assert_eq!(vigil.logs("a"), "still here\n");
    assert_fields(&vigil.inspect("ended"), json!({"exit_code": 1}));
}

#[test]
fn a_home_that_was_deleted_with_no_agent_alive_starts_afresh_and_leaves_no_old_process() {
    let vigil = Vigil::started();
    let old = [vigil.daemon(), vigil.keeper()];
    delete_home(&vigil);
    vigil.cli(&["run", "--", "true"]).ok();
    old.iter().for_each(Process::wait);
}

#[test]
fn a_populated_cgroup_without_a_label_is_neither_killed_nor_hidden() {
    let vigil = Vigil::without_revival();
    let run = vigil.sleeper(&[]);
    let main = run.process();
    vigil.kill_daemon();
    delete_database(&vigil);
    rustix::fs::setxattr(run.cgroup(), "user.vigil.run", b"\xff damaged", rustix::fs::XattrFlags::empty()).unwrap();
    vigil.start();
    assert_eq!(vigil.json(&["ps", "--live"]).each("id"), [run.id()]);
    assert!(main.is_alive());
    vigil.ok(&["stop", run.id()]);
    assert!(!main.is_alive());
}

#[test]
fn a_record_whose_cgroup_is_gone_is_closed() {
    let vigil = Vigil::started();
    let run = vigil.sleeper(&[]);
    vigil.kill_both();
    assert!(cgroup::destroy(&vigil.root));
    let closed = vigil.inspect(run.id());
    assert!(closed["state"] == "lost" || closed["signal"] == "SIGKILL", "{closed}");
    assert!(closed["ended_at"].is_string());
}

#[test]
fn after_a_reboot_runs_are_lost_and_only_agents_with_a_policy_return() {
    in_mount_namespace(|| {
        let vigil = Vigil::started();
        let policy = |name| vigil.sleeper(&["--name", name, "--restart", "always", "--backoff", "10ms"]);
        let (plain, returning, stopped) = (vigil.sleeper(&["--name", "plain"]), policy("returning"), policy("stopped"));
        vigil.ok(&["stop", "stopped"]);
        let stopping = vigil.stubborn(&["--name", "stopping", "--restart", "always", "--backoff", "10ms"]);
        vigil.refused(&["stop", "stopping", "--grace", "1h", "--wait", "1ms"], "still_stopping");
        let approval = vigil.open_item("plain", json!({"kind": "approval"}));
        let bystander = vigil.bystander();
        let tracked = vigil.track(&bystander.process, "tracked");
        let owned = vigil.sleeper(&["--restart", "always", "--owner", &bystander.process.pid.to_string()]);

        vigil.kill_both();
        assert!(cgroup::destroy(&vigil.root));
        fs::write(vigil.path("boot"), "11111111-2222-4333-8444-555555555555\n").unwrap();
        vigil.shell("mount --bind boot /proc/sys/kernel/random/boot_id").finish().ok();

        for run in [&plain, &returning, &tracked] {
            assert_fields(&vigil.inspect(run.id()), json!({"state": "lost", "cause": "reboot", "signal": null}));
        }
        assert_eq!(vigil.item_states(&[&approval]), ["expired"]);
        assert_eq!(vigil.await_state("returning", "running")["attempt"], 2);
        vigil.let_pass("50ms");
        for run in [plain, stopped, stopping, owned] {
            assert_fields(&vigil.inspect(run.text("name")), json!({"id": run["id"], "next_restart_at": null}));
        }
        vigil.ok(&["kill", "tracked"]);
        assert!(bystander.process.is_alive());
        vigil.shell("umount /proc/sys/kernel/random/boot_id").finish().ok();
    });
}

/// A new process with the pid of `dead`, and a later start time.
fn reuse_pid(vigil: &Vigil, dead: &Process) -> Job {
    until("the pid to be free", || dead.is_reaped());
    // Start times count in hundredths of a second.
    std::thread::sleep(std::time::Duration::from_millis(20));
    eventually("the pid to be given out again", || {
        fs::write("/proc/sys/kernel/ns_last_pid", (dead.pid - 1).to_string()).unwrap();
        Some(vigil.bystander()).filter(|job| job.process.pid == dead.pid)
    })
}

#[test]
fn a_process_that_got_a_stored_pid_gets_no_signal_and_keeps_nothing_alive() {
    in_pid_namespace(|| {
        let vigil = Vigil::started();
        let (tracked, owner) = (vigil.bystander(), vigil.bystander());
        vigil.track(&tracked.process, "tracked");
        vigil.sleeper(&["--name", "owned", "--owner", &owner.process.pid.to_string()]);
        let stopping = vigil.stubborn(&["--name", "stopping"]);
        vigil.refused(&["stop", "stopping", "--grace", "1h", "--wait", "1ms"], "still_stopping");
        let launched = vigil.sleeper(&["--name", "launched"]);
        let dead = [tracked.process.pid, owner.process.pid].map(Process::open);
        let dead: Vec<_> = dead.into_iter().chain([stopping.process(), launched.process()]).collect();

        vigil.kill_both();
        dead.iter().for_each(Process::kill);
        drop((tracked, owner));
        let heirs: Vec<_> = dead.iter().map(|process| reuse_pid(&vigil, process)).collect();

        for name in ["tracked", "stopping", "launched"] {
            assert!(vigil.inspect(name)["ended_at"].is_string(), "{name}");
            vigil.refused(&["kill", name, "--signal", "KILL"], "not_running");
            vigil.ok(&["kill", name]);
        }
        assert_eq!(vigil.wait("owned")["cause"], "owner_died");
        assert!(heirs.iter().all(|heir| heir.process.is_alive()));
        assert_eq!(vigil.track(&heirs[0].process, "tracked")["attempt"], 2);
    });
}
