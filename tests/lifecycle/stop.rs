//! Stop, kill, pause and resume.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags, mkdirat, openat};
use rustix::pipe::{SpliceFlags, splice};

use crate::common::*;

/// A shell that waits for a child, once `traps` are set.
fn trapping(vigil: &Vigil, traps: &str) -> Value {
    let ready = vigil.gate();
    let run = vigil.detach(&["--grace", "1h"], &format!("{traps}; {}; {}", ready.say("ready"), vigil.gate().hold()));
    ready.hear();
    run
}

#[test]
fn a_stop_sends_term_stores_its_reason_and_changes_nothing_when_repeated() {
    let vigil = Vigil::new();
    let run = vigil.sleeper(&[]);
    vigil.ok(&["stop", run.id(), "--reason", "it's '; DROP TABLE runs; --"]);
    let stopped = vigil.inspect(run.id());
    let reason = "it's '; DROP TABLE runs; --";
    let wanted = json!({"state": "stopped", "cause": "requested", "signal": "SIGTERM", "stop_reason": reason});
    assert_fields(&stopped, wanted);
    vigil.cli(&["wait", run.id()]).exits(143);

    vigil.ok(&["stop", run.id(), "--reason", "again"]);
    vigil.ok(&["kill", run.id()]);
    assert_eq!(vigil.inspect(run.id()), stopped);
    assert_eq!(vigil.run_events(run.id()), ["run.starting", "run.running", "run.stopping", "run.stopped"]);
}

#[test]
fn an_agent_that_exits_from_its_term_handler_is_stopped_with_its_own_code() {
    let vigil = Vigil::new();
    let run = trapping(&vigil, "trap 'echo bye; exit 3' TERM");
    vigil.ok(&["stop", run.id()]);
    assert_fields(&vigil.inspect(run.id()), json!({"state": "stopped", "exit_code": 3, "signal": null}));
    assert_eq!(vigil.logs(run.id()), "bye\n");
}

#[test]
fn the_leaders_exit_does_not_cancel_the_kill() {
    let vigil = Vigil::new();
    let said = vigil.gate();
    let run = vigil.detach(&[], &format!("(trap '' TERM; sleep 3600 & {}; wait) & wait", said.say("$!")));
    let (survivor, began) = (said.hear_process(), Instant::now());
    vigil.ok(&["stop", "--grace", "1s", run.id()]);
    assert!(began.elapsed() >= Duration::from_secs(1), "the grace was cut short");
    assert!(!survivor.is_alive() && !cgroup::populated(run.cgroup()));
    assert_fields(&vigil.inspect(run.id()), json!({"state": "stopped", "signal": "SIGTERM"}));
}

#[test]
fn a_process_in_a_cgroup_deeper_than_any_path_gets_term_and_the_cgroups_are_removed() {
    let vigil = Vigil::new();
    let ready = vigil.gate();
    let deep = format!("trap 'echo termed; exit' TERM; {}; {}", ready.say("$$"), vigil.gate().hold());
    let run = vigil.detach(&["--grace", "1h", "-e", &format!("DEEP={deep}")], "sh -c \"$DEEP\" & wait");
    let pid: u32 = ready.hear().parse().unwrap();

    let mut level: OwnedFd = File::open(run.cgroup().join("main")).unwrap().into();
    for _ in 0..2000 {
        mkdirat(&level, "level", Mode::RWXU).unwrap();
        level = openat(&level, "level", OFlags::CLOEXEC, Mode::empty()).unwrap();
    }
    let procs = openat(level, "cgroup.procs", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty()).unwrap();
    rustix::io::write(procs, pid.to_string().as_bytes()).unwrap();
    let processes = vigil.inspect(run.id())["processes"].clone();
    assert!(processes.as_array().unwrap().iter().any(|process| process["pid"] == pid), "{processes}");

    vigil.ok(&["stop", run.id()]);
    assert_eq!(vigil.logs(run.id()), "termed\n");
    vigil.await_no_run_cgroups();
}

#[test]
fn a_stop_reaches_and_removes_cgroups_that_the_agent_made() {
    let vigil = Vigil::new();
    let (said, heard) = (vigil.gate(), vigil.gate());
    let inner = format!("trap \"{}; exit\" TERM; {}; {}", heard.say("term"), said.say("$$"), vigil.gate().hold());
    let run = vigil.detach(&["--grace", "1h"], &format!("sh -c '{inner}' & wait"));
    let (nested, own) = (said.hear_process(), run.cgroup().join("main/own/deeper"));
    fs::create_dir_all(&own).unwrap();
    fs::write(own.join("cgroup.procs"), nested.pid.to_string()).unwrap();

    vigil.ok(&["stop", run.id()]);
    assert_eq!(heard.hear(), "term");
    assert!(!nested.is_alive());
    vigil.await_no_run_cgroups();
}

#[test]
fn a_stop_empties_a_tree_that_keeps_forking() {
    let vigil = Vigil::new();
    let ready = vigil.gate();
    let hop = "hop() { (hop &) ; }; hop";
    let run = vigil.detach(&[], &format!("trap '' TERM; {hop}; {}; while :; do sleep 0 & wait; done", ready.say("on")));
    ready.hear();
    vigil.ok(&["stop", "--grace", "50ms", run.id()]);
    assert!(!cgroup::populated(run.cgroup()));
}

#[test]
fn main_first_lets_the_main_process_end_its_own_children() {
    let vigil = Vigil::new();
    let (child, heard, go) = (vigil.gate(), vigil.gate(), vigil.gate());
    let handler = format!("trap '{}; {}; exit' TERM", heard.say("term"), go.hold());
    let run = vigil.detach(&["--grace", "1h"], &format!("sleep 3600 & {handler}; {}; wait", child.say("$!")));
    let child = child.hear_process();
    let stop = vigil.spawn(&["stop", "--main-first", run.id()]);
    heard.hear();
    vigil.let_pass("50ms");
    assert!(child.is_alive());

    go.open();
    stop.finish().ok();
    assert!(!child.is_alive());
}

#[test]
fn a_stop_that_outlasts_its_wait_names_the_survivors_and_goes_on() {
    let vigil = Vigil::new();
    let run = vigil.stubborn(&["--grace", "1h"]);
    let message = vigil.refused(&["stop", "--wait", "100ms", run.id()], "still_stopping");
    assert!(message.contains(&run["pid"].to_string()), "{message}");
    assert_fields(&vigil.inspect(run.id()), json!({"state": "stopping", "ended_at": null}));

    vigil.ok(&["stop", "--grace", "10ms", run.id()]);
    assert_fields(&vigil.inspect(run.id()), json!({"state": "stopped", "cause": "requested", "signal": "SIGKILL"}));
}

/// A splice from a silent socket holds the lock of its pipe, and the kernel lets no signal end the
/// wait of a process that opens that pipe. Closing the socket frees it, so nothing can stay stuck.
#[test]
fn a_process_that_cannot_be_killed_leaves_its_run_stopping_and_holds_up_nobody() {
    let vigil = Vigil::started();
    let trap = vigil.gate();
    let (silent, source) = UnixStream::pair().unwrap();
    let pipe = File::options().write(true).open(trap.path()).unwrap();
    let holder = thread::spawn(move || splice(source, None, pipe, None, 1, SpliceFlags::empty()));
    let run = vigil.detach(&["--name", "stuck"], &format!("while :; do : > {}; done", quoted(trap.path())));
    let main = run.process();
    until("the agent to be stuck", || {
        let waits_in = fs::read_to_string(format!("/proc/{}/wchan", main.pid)).unwrap();
        main.status("State").unwrap().starts_with('D') && (waits_in.contains("pipe") || waits_in.contains("fifo"))
    });

    let message = vigil.refused(&["stop", "--grace", "10ms", "--wait", "300ms", "stuck"], "still_stopping");
    assert!(message.contains(&main.pid.to_string()), "{message}");
    vigil.crash_and_recover();
    assert_fields(&vigil.inspect("stuck"), json!({"state": "stopping", "ended_at": null}));
    vigil.refused(&["rm", "stuck"], "agent_live");
    vigil.cli(&["run", "--", "true"]).ok();
    assert!(main.is_alive());

    drop(silent);
    holder.join().unwrap().unwrap();
    assert_eq!(vigil.await_event("run.stopped", "stuck")["run"]["cause"], "requested");
}

#[test]
fn a_stop_outlives_its_caller() {
    let vigil = Vigil::new();
    let run = vigil.stubborn(&[]);
    let stop = vigil.spawn(&["stop", "--grace", "500ms", run.id()]);
    vigil.await_event("run.stopping", run.id());
    drop(stop);
    assert_eq!(vigil.await_event("run.stopped", run.id())["run"]["signal"], "SIGKILL");
}

#[test]
fn racing_stops_all_succeed_and_give_one_event() {
    let vigil = Vigil::new();
    let run = vigil.sleeper(&[]);
    for answer in race(12, |_| vigil.post(&format!("/v1/runs/{}/stop", run.id()), json!({}))) {
        assert_eq!(answer.expect(200)["state"], "stopped");
    }
    assert_eq!(vigil.run_events(run.id()), ["run.starting", "run.running", "run.stopping", "run.stopped"]);
}

#[test]
fn one_unknown_name_does_not_keep_the_others_from_being_stopped() {
    let vigil = Vigil::new();
    let runs = [vigil.sleeper(&["--name", "a"]), vigil.sleeper(&["--name", "b"])];
    assert!(vigil.cli(&["stop", "a", "nobody", "b"]).exits(1).err().contains("nobody"));
    runs.iter().for_each(|run| assert_eq!(vigil.inspect(run.id())["state"], "stopped"));
}

#[test]
fn kill_is_a_stop_without_grace_and_a_death_by_kill_signal_is_a_crash() {
    let vigil = Vigil::new();
    let run = vigil.stubborn(&["--grace", "1h"]);
    vigil.ok(&["kill", run.id()]);
    assert_fields(&vigil.inspect(run.id()), json!({"state": "stopped", "cause": "requested", "signal": "SIGKILL"}));

    let run = vigil.sleeper(&[]);
    vigil.ok(&["kill", run.id(), "--signal", "TERM"]);
    assert_fields(&vigil.wait(run.id()), json!({"state": "crashed", "cause": "signal", "signal": "SIGTERM"}));
    vigil.refused(&["kill", run.id(), "--signal", "TERM"], "not_running");
}

#[test]
fn kill_signal_reaches_the_main_process_alone() {
    let vigil = Vigil::new();
    let (child, heard) = (vigil.gate(), vigil.gate());
    let script = format!("sleep 3600 & trap '{}' USR1; {}; wait; wait", heard.say("usr1"), child.say("$!"));
    let run = vigil.detach(&[], &script);
    let child = child.hear_process();
    vigil.ok(&["kill", run.id(), "--signal", "SIGUSR1"]);
    assert_eq!(heard.hear(), "usr1");
    assert_eq!(vigil.inspect(run.id())["state"], "running");
    assert!(child.is_alive());
}

#[test]
fn a_paused_run_is_frozen_when_the_command_returns_and_goes_on_after_resume() {
    let vigil = Vigil::new();
    let go = vigil.gate();
    let run = vigil.detach(&[], &format!("{}; exit 4", go.hold()));
    vigil.ok(&["pause", run.id()]);
    assert!(cgroup::frozen(run.cgroup()));
    vigil.ok(&["pause", run.id()]);
    go.open();
    vigil.let_pass("50ms");
    assert_eq!(vigil.inspect(run.id())["state"], "paused");

    vigil.ok(&["resume", run.id()]);
    vigil.cli(&["wait", run.id()]).exits(4);
    assert_eq!(vigil.run_events(run.id()), ["run.starting", "run.running", "run.paused", "run.running", "run.crashed"]);
    vigil.refused(&["pause", run.id()], "not_running");
    vigil.refused(&["resume", run.id()], "not_running");
}

#[test]
fn a_frozen_or_suspended_agent_still_runs_its_term_handler() {
    let vigil = Vigil::new();
    let [frozen, suspended] = [(); 2].map(|()| trapping(&vigil, "trap 'exit 3' TERM"));
    vigil.ok(&["pause", frozen.id()]);
    suspended.process().suspend();
    for run in [frozen, suspended] {
        vigil.ok(&["stop", run.id()]);
        assert_fields(&vigil.inspect(run.id()), json!({"state": "stopped", "exit_code": 3}));
    }
}

#[test]
fn a_paused_run_whose_main_process_is_killed_ends_with_its_leftovers() {
    let vigil = Vigil::new();
    let child = vigil.gate();
    let run = vigil.detach(&["--grace", "1h"], &format!("sleep 3600 & {}; wait", child.say("$!")));
    let child = child.hear_process();
    vigil.ok(&["pause", run.id()]);
    run.process().kill();
    assert_fields(&vigil.wait(run.id()), json!({"state": "crashed", "signal": "SIGKILL"}));
    assert!(!child.is_alive());
}

#[test]
fn a_pause_that_a_resume_overtakes_is_answered_and_the_record_follows_the_kernel() {
    let vigil = Vigil::new();
    let run = vigil.sleeper(&[]);
    for _ in 0..20 {
        let daemon = vigil.daemon();
        daemon.suspend();
        let verbs = ["pause", "resume"].map(|verb| vigil.request("POST", &format!("/v1/runs/{}/{verb}", run.id())));
        let sent = verbs.map(|request| request.write().unwrap());
        daemon.signal(Signal::CONT);
        sent.into_iter().for_each(|connection| assert!(Response::read(connection).unwrap().status < 500));
        assert_eq!(vigil.inspect(run.id())["state"] == "paused", cgroup::frozen(run.cgroup()));
    }
}
