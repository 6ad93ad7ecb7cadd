//! How a run's own end is recorded, and what becomes of what it leaves.

use std::fs;

use crate::common::*;

#[test]
fn a_signal_and_an_exit_code_are_stored_apart() {
    let vigil = Vigil::new();
    let cases = [
        ("exit 0", 0, json!({"state": "exited", "cause": "exit_code", "exit_code": 0, "signal": null})),
        ("exit 137", 137, json!({"state": "crashed", "cause": "exit_code", "exit_code": 137, "signal": null})),
        ("exit 255", 255, json!({"state": "crashed", "cause": "exit_code", "exit_code": 255, "signal": null})),
        ("kill -9 $$", 137, json!({"state": "crashed", "cause": "signal", "exit_code": null, "signal": "SIGKILL"})),
        ("ulimit -c 0; kill -SEGV $$", 139, json!({"state": "crashed", "exit_code": null, "signal": "SIGSEGV"})),
        ("kill -40 $$", 168, json!({"state": "crashed", "cause": "signal", "exit_code": null})),
    ];
    for (script, status, wanted) in cases {
        let run = vigil.detach(&[], script);
        let ended = vigil.cli(&["--json", "wait", run.id()]).exits(status).json();
        assert_fields(&ended, wanted);
        assert_fields(&ended, json!({"pid": run["pid"], "cgroup": run["cgroup"]}));
        assert!(ended.time("ended_at") >= ended.time("started_at"));
    }
}

#[test]
fn an_exit_is_announced_without_anyone_asking() {
    let vigil = Vigil::new();
    let run = vigil.sleeper(&[]);
    let mut events = vigil.follow(vigil.status().number("seq"));
    run.process().signal(Signal::KILL);
    let event = events.next().unwrap();
    assert_eq!(event["kind"], "run.crashed");
    assert_fields(&event["run"], json!({"id": run["id"], "state": "crashed", "signal": "SIGKILL"}));
}

#[test]
fn every_answer_reflects_an_exit_that_a_pidfd_showed_before_the_request() {
    let vigil = Vigil::started();
    for _ in 0..100 {
        let run = vigil.launch(json!({"command": ["sleep", "3600"]}));
        run.process().kill();
        assert_eq!(vigil.get(&format!("/v1/runs/{}", run.id())).json()["state"], "crashed");
    }
}

#[test]
fn a_lone_process_is_never_shown_as_lingering_or_stopping() {
    let vigil = Vigil::started();
    for leftovers in ["stop", "keep"].repeat(100) {
        let run = vigil.launch(json!({"command": ["true"], "leftovers": leftovers}));
        vigil.get(&format!("/v1/runs/{}/wait", run.id())).expect(200);
    }
    let events = vigil.events();
    assert_gapless(&events);
    let kinds: Vec<_> = events.iter().skip(1).map(|event| event.text("kind")).collect();
    assert_eq!(kinds, ["run.starting", "run.running", "run.exited"].repeat(200));
}

#[test]
fn all_output_can_be_read_as_soon_as_the_end_is_told() {
    let vigil = Vigil::started();
    for _ in 0..20 {
        let run = vigil.launch(json!({"command": ["head", "-c", "200000", "/dev/zero"]}));
        vigil.get(&format!("/v1/runs/{}/wait", run.id())).expect(200);
        assert_eq!(vigil.get(&format!("/v1/runs/{}/output", run.id())).body.len(), 200_000);
    }
}

#[test]
fn a_leftover_in_another_session_is_ended_and_delays_nothing() {
    let vigil = Vigil::new();
    let output = vigil.cli(&["run", "--name", "a", "--", "sh", "-c", "setsid sleep 3600 & echo hi"]).ok();
    assert_eq!(output.out(), "hi\n");
    let run = vigil.inspect("a");
    assert_fields(&run, json!({"state": "exited", "exit_code": 0}));
    assert!(!cgroup::populated(run.cgroup()));
}

#[test]
fn a_leftover_that_ignores_term_keeps_the_run_stopping_until_it_is_killed() {
    let vigil = Vigil::new();
    let (child, go) = (vigil.gate(), vigil.gate());
    let script = format!("trap '' TERM; sleep 3600 & {}; {}; exit 5", child.say("$!"), go.hold());
    let run = vigil.detach(&["--grace", "1h"], &script);
    let leftover = child.hear_process();
    go.open();
    vigil.await_state(run.id(), "stopping");
    vigil.refused(&["rm", run.id()], "agent_live");
    assert!(leftover.is_alive());

    vigil.ok(&["kill", run.id()]);
    assert!(!leftover.is_alive());
    assert_fields(&vigil.inspect(run.id()), json!({"state": "crashed", "cause": "exit_code", "exit_code": 5}));
}

fn lingering(vigil: &Vigil, code: u8) -> (Value, Process) {
    let child = vigil.gate();
    let run = vigil.detach(&["--leftovers", "keep"], &format!("sleep 3600 & {}; exit {code}", child.say("$!")));
    (vigil.await_state(run.id(), "lingering"), child.hear_process())
}

#[test]
fn a_lingering_run_ends_with_its_last_process_and_keeps_the_main_result() {
    let vigil = Vigil::new();
    let (run, leftover) = lingering(&vigil, 6);
    assert_fields(&run, json!({"exit_code": 6, "ended_at": null}));
    vigil.refused(&["archive", run.id()], "agent_live");
    vigil.refused(&["start", run.id()], "agent_busy");

    leftover.signal(Signal::KILL);
    assert_fields(&vigil.await_event("run.crashed", run.id())["run"], json!({"exit_code": 6, "signal": null}));
    until("the orphan to be reaped", || leftover.is_reaped());
}

#[test]
fn stopping_a_lingering_run_keeps_the_main_result() {
    let vigil = Vigil::new();
    let (run, leftover) = lingering(&vigil, 0);
    vigil.ok(&["stop", run.id()]);
    assert!(!leftover.is_alive());
    assert_fields(&vigil.inspect(run.id()), json!({"state": "exited", "cause": "exit_code", "exit_code": 0}));
}

#[test]
fn a_main_process_that_left_its_cgroup_is_still_running_and_can_be_stopped() {
    let vigil = Vigil::new();
    for stop in [&["stop", "--grace", "100ms"][..], &["kill"]] {
        let run = vigil.stubborn(&[]);
        let (main, elsewhere) = (run.process(), vigil.root.join("elsewhere"));
        fs::create_dir_all(&elsewhere).unwrap();
        fs::write(elsewhere.join("cgroup.procs"), main.pid.to_string()).unwrap();
        assert!(!cgroup::populated(run.cgroup()));
        vigil.let_pass("50ms");
        assert_eq!(vigil.inspect(run.id())["state"], "running");

        vigil.ok(&[stop, &[run.id()]].concat());
        assert!(!main.is_alive());
        assert_fields(&vigil.inspect(run.id()), json!({"state": "stopped", "signal": "SIGKILL"}));
    }
}

#[test]
fn three_hundred_runs_with_orphans_leave_no_zombie_cgroup_or_descriptor() {
    let vigil = Vigil::started();
    let once = || {
        let run = vigil.launch(json!({"command": ["sh", "-c", "echo a; true & exit"]}));
        assert_eq!(vigil.get(&format!("/v1/runs/{}/wait", run.id())).json()["state"], "exited");
    };
    once();
    let (daemon, keeper) = (vigil.daemon(), vigil.keeper());
    let before = [&daemon, &keeper].map(|process| process.descriptors().len());
    race(4, |_| (0..75).for_each(|_| once()));

    vigil.await_no_run_cgroups();
    let children = format!("/proc/{0}/task/{0}/children", keeper.pid);
    until("the daemon to be the keeper's only child", || {
        fs::read_to_string(&children).unwrap().trim() == daemon.pid.to_string()
    });
    for (process, before) in [&daemon, &keeper].into_iter().zip(before) {
        until("descriptors to be closed", || process.descriptors().len() <= before);
    }
    until("the FIFOs to be removed", || fs::read_dir(vigil.home.join("fifos")).unwrap().next().is_none());
}

#[test]
fn cpu_time_is_kept_after_the_end_and_a_figure_the_host_lacks_is_null() {
    let vigil = Vigil::new();
    let go = vigil.gate();
    let run = vigil.detach(&[], &format!("{}; head -c 20000000 /dev/zero | cksum", go.hold()));
    let has_peak = run.cgroup().join("main/memory.peak").exists();
    go.open();
    let usage = &vigil.wait(run.id())["usage"];
    assert!(usage.number("cpu_usec") > 0);
    assert_eq!(usage["memory_peak_bytes"].as_u64().map(|bytes| bytes > 0), has_peak.then_some(true), "{usage}");
    vigil.crash_and_recover();
    assert_eq!(&vigil.inspect(run.id())["usage"], usage);
}
