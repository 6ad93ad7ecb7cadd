//! Processes that vigil did not launch.

use crate::common::*;

#[test]
fn a_tracked_process_is_a_run_without_a_cgroup_and_is_tracked_once() {
    let vigil = Vigil::new();
    let host = vigil.bystander();
    let before = cgroup::of(host.process.pid);
    let run = vigil.track(&host.process, "host");
    let wanted = json!({"state": "running", "pid": host.process.pid, "cgroup": null, "command": ["sleep", "3600"]});
    assert_fields(&run, wanted);
    assert_eq!(run["usage"]["memory_peak_bytes"], Value::Null);
    assert_eq!(cgroup::of(host.process.pid), before);
    assert_eq!(vigil.post("/v1/tracked", json!({"pid": host.process.pid})).expect(200)["id"], run["id"]);

    vigil.refused(&["pause", "host"], "unsupported");
    vigil.refused(&["restart", "host"], "unsupported");
    assert!(host.process.is_alive());
    vigil.crash_and_recover();
    assert_eq!(vigil.inspect("host")["state"], "running");
}

#[test]
fn a_tracked_zombie_has_ended_and_its_status_is_the_true_one() {
    let vigil = Vigil::without_revival();
    for (code, state, daemon_dead) in [(0, "exited", false), (9, "crashed", false), (9, "crashed", true)] {
        let mut host = vigil.shell(&format!("read _; exit {code}")).job();
        let run = vigil.track(&host.process, "host");
        if daemon_dead {
            vigil.kill_daemon();
        }
        host.write("\n");
        host.process.wait();
        vigil.start();
        assert_fields(&vigil.inspect(run.id()), json!({"state": state, "exit_code": code}));
    }
    vigil.refused(&["start", "host"], "unsupported");
}

#[test]
fn a_tracked_process_that_was_reaped_unseen_is_lost() {
    let vigil = Vigil::without_revival();
    let host = vigil.bystander();
    vigil.track(&host.process, "host");
    vigil.kill_daemon();
    drop(host);
    vigil.start();
    assert_fields(&vigil.inspect("host"), json!({"state": "lost", "cause": "status_unavailable", "signal": null}));
}

#[test]
fn stopping_a_tracked_process_signals_it_alone() {
    let vigil = Vigil::new();
    let neighbour = vigil.bystander();
    let host = vigil.shell("trap '' TERM; echo ready; exec sleep 3600").job();
    host.expect("ready");
    vigil.track(&host.process, "host");
    vigil.ok(&["stop", "--grace", "50ms", "host"]);
    assert!(!host.process.is_alive() && neighbour.process.is_alive());
    assert_fields(&vigil.inspect("host"), json!({"state": "stopped", "cause": "requested", "signal": "SIGKILL"}));
}

#[test]
fn a_pid_that_names_no_live_process_cannot_be_tracked() {
    let vigil = Vigil::started();
    let zombie = vigil.bystander();
    zombie.process.kill();
    for pid in [0, u32::MAX, i32::MAX as u32, zombie.process.pid] {
        let answer = vigil.post("/v1/tracked", json!({"pid": pid}));
        assert!(
            [400, 404, 409].contains(&answer.status) && answer.text().contains(&pid.to_string()),
            "{}",
            answer.text()
        );
    }
    assert_eq!(vigil.json(&["ps", "--all"]), json!([]));
}
