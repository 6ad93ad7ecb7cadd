//! Files of the home that are removed while vigil runs.

use std::fs;

use crate::common::*;

const CLAIMS: [&str; 5] = ["vigil.sock", "keeper.sock", "daemon.lock", "keeper.lock", "cgroup-root"];

fn remove(vigil: &Vigil, names: &[&str]) {
    names.iter().for_each(|name| fs::remove_file(vigil.home.join(name)).unwrap());
}

fn await_files(vigil: &Vigil, names: &[&str]) {
    until(&format!("{names:?} to come back"), || names.iter().all(|name| vigil.home.join(name).exists()));
}

#[test]
fn sockets_and_locks_come_back_unasked_and_no_client_notices() {
    let vigil = Vigil::started();
    let run = vigil.detach(&["-i"], "read line; exit 7");
    let (before, mut follower) = (vigil.status(), vigil.follow(0));
    for names in CLAIMS.chunks(1).chain([&CLAIMS[..]]) {
        remove(&vigil, names);
        await_files(&vigil, names);
        assert_fields(&vigil.status(), json!({"epoch": before["epoch"], "keeper_pid": before["keeper_pid"]}));
    }
    for lock in ["daemon.lock", "keeper.lock"] {
        assert!(fs::File::open(vigil.home.join(lock)).unwrap().try_lock().is_err(), "{lock}");
    }
    vigil.ok(&["run", "--", "true"]);
    assert!(follower.any(|event| event["kind"] == "run.exited"));

    vigil.ok(&["daemon", "upgrade"]);
    vigil.crash_and_recover();
    vigil.ok(&["send", run.id(), "go"]);
    assert_fields(&vigil.wait(run.id()), json!({"exit_code": 7}));
}

#[test]
fn a_stop_right_after_the_removal_stops_what_it_says() {
    for names in [&CLAIMS[..1], &CLAIMS[..]] {
        let vigil = Vigil::started();
        let (agent, daemon, keeper) = (vigil.sleeper(&[]).process(), vigil.daemon(), vigil.keeper());
        remove(&vigil, names);
        assert_fields(&vigil.json(&["daemon", "stop"]), json!({"stopped": true, "live_runs": 1}));
        assert!(!daemon.is_alive());

        // With no daemon to notice, the command has the keeper listen again.
        vigil.shell("rm -f home/*.sock home/*.lock home/vigil.db* home/cgroup-root").finish().ok();
        assert_fields(&vigil.json(&["daemon", "stop", "--all"]), json!({"stopped": true}));
        assert!(!agent.is_alive() && !keeper.is_alive() && !vigil.root.exists());
    }
}

#[test]
fn stopping_everything_behind_a_dead_socket_is_no_success() {
    let vigil = Vigil::new().with_env("VIGIL_SOCKET", "no.sock");
    vigil.refused(&["daemon", "stop", "--all"], "daemon_unreachable");
}

#[test]
fn each_file_of_the_database_comes_back_with_all_that_was_committed() {
    let vigil = Vigil::started();
    let files = ["vigil.db", "vigil.db-wal", "vigil.db-shm", "vigil.journal"];
    let run = vigil.sleeper(&[]);
    for (round, names) in files.chunks(1).chain([&files[..]]).enumerate() {
        await_files(&vigil, &files);
        let epoch = vigil.status()["epoch"].clone();
        remove(&vigil, names);
        vigil.cli(&["run", "--name", &format!("r{round}"), "--", "sh", "-c", "exit 3"]).exits(3);
        until("the database to be opened again", || vigil.status()["epoch"] != epoch);
        vigil.crash_and_recover();
        assert_eq!(vigil.json(&["ps"]).list().len(), round + 2, "{names:?}");
    }
    assert_fields(&vigil.inspect(run.id()), json!({"state": "running", "pid": run["pid"]}));
    assert_gapless(&vigil.events());
}

#[test]
fn output_outlives_the_removal_of_its_fifos_and_logs_and_the_death_of_both_processes() {
    let vigil = Vigil::without_revival();
    let (go, written) = (vigil.gate(), vigil.gate());
    let script = format!("{}; echo out; echo err >&2; {}; exec sleep 3600", go.hold(), written.say("done"));
    let run = vigil.detach(&[], &script);
    vigil.shell("rm -rf home/fifos home/logs").finish().ok();
    vigil.kill_both();
    go.open();
    written.hear();
    vigil.start();
    let logs = vigil.cli(&["logs", run.id()]).ok();
    assert_eq!((logs.out().as_str(), logs.err().as_str()), ("out\n", "err\n"));
    let next = vigil.detach(&[], "echo next");
    vigil.wait(next.id());
    assert_eq!(vigil.logs(next.id()), "next\n");
}

#[test]
fn a_stub_gives_its_next_keeper_the_new_socket_and_lock() {
    let vigil = Vigil::new();
    let _stub = crate::stub::stub(&vigil);
    let run = vigil.sleeper(&[]);
    remove(&vigil, &CLAIMS);
    await_files(&vigil, &CLAIMS);
    vigil.kill_keeper();
    vigil.ok(&["run", "--", "true"]);
    assert!(fs::File::open(vigil.home.join("keeper.lock")).unwrap().try_lock().is_err());
    assert_fields(&vigil.inspect(run.id()), json!({"state": "running", "pid": run["pid"]}));
}
