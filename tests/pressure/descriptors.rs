//! A low limit on descriptors.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::common::*;

fn limited(files: u32) -> Vigil {
    let vigil = Vigil::new().with_env("VIGIL_DURABILITY", "process");
    vigil.shell(&format!("ulimit -n {files}; vigil daemon start")).finish().ok();
    vigil
}

/// Launches until that is refused, and gives the runs.
fn fill(vigil: &Vigil, launch: Value) -> Vec<Value> {
    let answers = std::iter::repeat_with(|| vigil.post("/v1/runs", launch.clone()));
    let admitted = answers.map_while(|answer| match answer.status {
        201 => Some(answer.json()),
        _ => {
            assert!(answer.refused("at_capacity").contains("open files"));
            None
        }
    });
    admitted.collect()
}

#[test]
fn with_runs_and_waiters_at_the_limit_runs_still_end_and_new_clients_get_an_answer() {
    let vigil = limited(1024);
    let (go, child) = (vigil.gate(), vigil.gate());
    let leaver = vigil.detach(&[], &format!("sleep 3600 & {}; {}; exit 3", child.say("$!"), go.hold()));
    let left = child.hear_process();
    let stubborn = vigil.stubborn(&["--grace", "10ms"]);
    let runs: Vec<_> = (0..300).map(|_| vigil.launch(json!({"command": ["sleep", "3600"]}))).collect();
    let waiters: Vec<_> =
        (0..150).map(|_| vigil.request("GET", &format!("/v1/runs/{}/wait", runs[0].id())).write().unwrap()).collect();

    go.open();
    left.wait();
    assert_eq!(vigil.await_state(leaver.id(), "crashed")["exit_code"], 3);
    assert_eq!(vigil.json(&["stop", stubborn.id()])["signal"], "SIGKILL");
    vigil.ok(&["kill", runs[0].id()]);
    let statuses: Vec<_> = waiters.into_iter().map(|waiter| Response::read(waiter).unwrap().status).collect();
    assert!(statuses.contains(&200) && statuses.contains(&429), "{statuses:?}");
    assert!(statuses.iter().all(|status| [200, 429].contains(status)), "{statuses:?}");
}

#[test]
fn whatever_is_admitted_survives_each_death_and_an_upgrade() {
    for (files, launch, least) in [
        (4096, json!({}), 1000),
        (256, json!({"interactive": true, "owner": std::process::id()}), 30),
        (256, json!({"tty": true}), 50),
    ] {
        let vigil = limited(files);
        let go = vigil.gate();
        let writer = vigil.detach(&[], &format!("{}; head -c 300000 /dev/zero; exit 7", go.hold()));
        let mut launch = launch;
        launch["command"] = json!(["sleep", "3600"]);
        let runs = fill(&vigil, launch);
        assert!(runs.len() >= least, "{} runs", runs.len());

        vigil.kill_keeper();
        vigil.ok(&["daemon", "upgrade"]);
        vigil.crash_and_recover();
        go.open();
        vigil.cli(&["wait", writer.id()]);
        assert_eq!(vigil.logs(writer.id()).len(), 300_000);
        assert_eq!(vigil.status()["live_runs"], runs.len());
        assert_eq!(vigil.json(&["stop", runs[runs.len() - 1].id()])["state"], "stopped");
    }
}

#[test]
fn what_failed_for_want_of_descriptors_is_done_when_they_return() {
    let vigil = Vigil::started();
    let (go, child) = (vigil.gate(), vigil.gate());
    let leaver = vigil.detach(&[], &format!("sleep 3600 & {}; {}; exit 3", child.say("$!"), go.hold()));
    let (left, main, daemon) = (child.hear_process(), leaver.process(), vigil.daemon());
    let mut events = vigil.follow(vigil.status().number("seq"));
    let late = vigil.stubborn(&["--timeout", "1s", "--grace", "10ms"]);
    let own = getrlimit(Resource::Nofile);
    let limit =
        |current| prlimit(Pid::from_raw(daemon.pid as i32), Resource::Nofile, Rlimit { current, ..own }).unwrap();
    let before = limit(Some(3)).current;

    go.open();
    main.wait();
    events.find(|event| event["kind"] == "run.stopping" && event["run"]["id"] == leaver["id"]).unwrap();
    assert!(left.is_alive(), "the limit did not bite");
    limit(before);
    left.wait();
    assert_eq!(vigil.wait(leaver.id())["exit_code"], 3);
    assert_eq!(vigil.wait(late.id())["cause"], "timeout");
    vigil.await_no_run_cgroups();
    assert!(daemon.is_alive());
}

#[test]
fn a_log_that_cannot_be_opened_for_want_of_descriptors_is_a_refusal() {
    let vigil = Vigil::started();
    let run = vigil.detach(&[], "echo hello");
    vigil.wait(run.id());
    let mut connection = UnixStream::connect(vigil.socket()).unwrap();
    write!(connection, "HEAD /v1/status HTTP/1.1\r\nHost: vigil\r\n\r\n").unwrap();
    BufReader::new(&connection).lines().find(|line| line.as_ref().unwrap().is_empty()).unwrap().unwrap();

    let none = Rlimit { current: Some(3), ..getrlimit(Resource::Nofile) };
    let daemon = Pid::from_raw(vigil.daemon().pid as i32);
    let before = prlimit(daemon, Resource::Nofile, none).unwrap();
    write!(
        connection,
        "GET /v1/runs/{}/output?stream=stdout HTTP/1.1\r\nHost: vigil\r\nConnection: close\r\n\r\n",
        run.id()
    )
    .unwrap();
    let answer = Response::read(connection).unwrap();
    prlimit(daemon, Resource::Nofile, before).unwrap();
    assert!(answer.refused("at_capacity").contains("cannot use the log"), "{}", answer.text());
}

#[test]
fn a_write_with_an_offset_outlasts_a_keeper_that_loses_its_connection() {
    let vigil = Vigil::started();
    let (begun, go, size) = (vigil.gate(), vigil.gate(), 60_000);
    let run = vigil.detach(&["-i"], &format!("head -c 1 >/dev/null; {}; {}; wc -c", begun.say("begun"), go.hold()));
    let input = |query: &str| vigil.request("POST", &format!("/v1/runs/{}/input?{query}", run.id()));
    input("offset=0").body(vec![b'x'; size]).send().expect(200);
    begun.hear();
    let blocked = input(&format!("offset={size}&close=true")).body(vec![b'x'; size]).write().unwrap();
    let keeper = vigil.keeper();
    let limit = |limit| prlimit(Pid::from_raw(keeper.pid as i32), Resource::Nofile, limit).unwrap();

    // The keeper cannot receive this launch's descriptors, and hangs up.
    let before = limit(Rlimit { current: Some(3), ..getrlimit(Resource::Nofile) });
    let launch = vigil.spawn(&["run", "-d", "--", "true"]);
    let log = || std::fs::read_to_string(vigil.home.join("vigil.log")).unwrap();
    eventually("the connection to be lost", || log().contains("the keeper is gone").then_some(()));
    limit(before);
    launch.finish();

    go.open();
    assert_eq!(Response::read(blocked).unwrap().expect(200)["input_bytes"], 2 * size);
    vigil.wait(run.id());
    assert_eq!(vigil.logs(run.id()), format!("{}\n", 2 * size - 1));
    assert!(keeper.is_alive());
}

#[test]
fn a_launch_waits_for_the_descriptors_of_runs_that_have_just_ended() {
    let (vigil, launch) = (limited(200), json!({"command": ["sleep", "3600"]}));
    let (runs, keeper) = (fill(&vigil, launch.clone()), vigil.keeper());
    // They stay open until the keeper has closed the runs' logs.
    keeper.suspend();
    for run in &runs[..4] {
        vigil.post(&format!("/v1/runs/{}/stop", run.id()), json!({})).expect(200);
    }
    let asked = vigil.request("POST", "/v1/runs").json(&launch).write().unwrap();
    // Each answer takes the daemon a turn of its loop, in which it also gets on with the launch.
    (0..5).for_each(|_| drop(vigil.get("/v1/items").expect(200)));
    keeper.signal(Signal::CONT);
    Response::read(asked).unwrap().expect(201);
}
