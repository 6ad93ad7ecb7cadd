//! A keeper that is short of descriptors.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::common::*;

/// Sets a process's soft limit, which can be raised again.
fn limit(process: &Process, soft: u64) {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    prlimit(Pid::from_raw(process.pid as i32), Resource::Nofile, Rlimit { current: Some(soft), maximum }).unwrap();
}

#[test]
fn with_1024_descriptors_the_keeper_launches_briefs_and_upgrades_with_317_runs_despite_idle_connections() {
    let vigil = Vigil::started();
    let keeper = vigil.keeper();
    limit(&keeper, 1024);
    let _idle: Vec<_> = (0..200).map(|_| UnixStream::connect(vigil.home.join("keeper.sock")).unwrap()).collect();
    let runs: Vec<_> = (0..317).map(|_| vigil.launch(json!({"command": ["sleep", "3600"]}))).collect();

    vigil.crash_and_recover();
    vigil.ok(&["daemon", "upgrade"]);
    assert_eq!(vigil.keeper().pid, keeper.pid);
    for run in [&runs[0], &runs[316]] {
        run.process().kill();
        assert_eq!(vigil.wait(run.id())["signal"], "SIGKILL");
    }
    assert_eq!(vigil.json(&["ps", "--live"]).list().len(), 315);
}

#[test]
fn a_daemon_that_reads_none_of_its_briefing_costs_no_descriptor_and_holds_nothing_up() {
    let vigil = Vigil::without_revival();
    let (keeper, go, done) = (vigil.keeper(), vigil.gate(), vigil.gate());
    vigil.detach(&[], &format!("{}; head -c 5000000 /dev/zero; {}", go.hold(), done.say("$?")));
    (0..300).for_each(|_| drop(vigil.launch(json!({"command": ["sleep", "3600"]}))));
    let before = keeper.descriptors().len();
    vigil.kill_daemon();

    let hello = br#"{"hello":{"protocol":1,"env":{}}}"#;
    let mut stalled = UnixStream::connect(vigil.home.join("keeper.sock")).unwrap();
    stalled.write_all(&[&[hello.len() as u8][..], &[0; 11], hello].concat()).unwrap();
    stalled.read_exact(&mut [0]).unwrap();
    go.open();
    assert_eq!(done.hear(), "0");
    assert!(keeper.descriptors().len() <= before);
}

#[test]
fn output_that_cannot_be_logged_for_a_while_is_kept_even_if_its_run_ends() {
    let vigil = Vigil::started();
    let keeper = vigil.keeper();
    let runs = [&[][..], &["-t"]].map(|options| {
        let go = vigil.gate();
        (vigil.detach(options, &format!("{}; printf kept", go.hold())), go)
    });
    limit(&keeper, 3);
    for (run, go) in &runs {
        go.open();
        vigil.await_event("run.exited", run.id());
    }
    let readers = runs.each_ref().map(|(run, _)| vigil.spawn(&["logs", run.id()]));
    limit(&keeper, 1024);
    for reader in readers {
        assert_eq!(reader.finish().ok().out(), "kept");
    }
}
