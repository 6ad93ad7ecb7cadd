//! A keeper or a daemon that is alive and does not answer. SIGSTOP stands for every kind of hang.

use std::fs;

use crate::common::*;

/// The check called `name` in the report of a `doctor` that fails.
fn failed_check(vigil: &Vigil, name: &str) -> Value {
    let report = vigil.cli(&["--json", "doctor"]).exits(1).json();
    let check = report["checks"].list().iter().find(|check| check["name"] == name).cloned();
    check.filter(|check| check["status"] == "fail").unwrap_or_else(|| panic!("{name} did not fail: {report}"))
}

fn assert_names(message: &str, role: &str, process: &Process) {
    let pid = process.pid;
    let named = message.contains(&format!("the {role}, pid {pid},")) && message.contains(&format!("kill -CONT {pid}"));
    assert!(named, "{message}");
}

/// Stops the keeper and then kills the daemon, so that nothing revives it.
fn hang_keeper_and_kill_daemon(vigil: &Vigil) -> Process {
    let (daemon, keeper) = (vigil.daemon(), vigil.keeper());
    keeper.suspend();
    daemon.kill();
    keeper
}

#[test]
fn a_hung_keeper_is_named_by_doctor_and_by_a_stop_of_everything() {
    let vigil = Vigil::started();
    let (agent, keeper) = (vigil.sleeper(&[]).process(), vigil.keeper());
    keeper.suspend();
    let check = failed_check(&vigil, "keeper");
    assert_names(&format!("{} {}", check.text("detail"), check.text("fix")), "keeper", &keeper);
    assert_names(&vigil.cli(&["daemon", "stop", "--all"]).exits(1).err(), "keeper", &keeper);
    vigil.ok(&["daemon", "status"]);
    assert!(agent.is_alive());

    keeper.signal(Signal::CONT);
    vigil.ok(&["daemon", "stop", "--all"]);
    assert!(!agent.is_alive() && !keeper.is_alive());
}

#[test]
fn a_hung_daemon_is_named_by_doctor_status_and_stop() {
    let vigil = Vigil::started();
    let daemon = vigil.daemon();
    daemon.suspend();
    let commands = [&["daemon", "status"][..], &["daemon", "stop"], &["daemon", "stop", "--all"]];
    let jobs = commands.map(|args| vigil.spawn(args));
    let check = failed_check(&vigil, "daemon");
    assert_names(&format!("{} {}", check.text("detail"), check.text("fix")), "daemon", &daemon);
    for job in jobs {
        assert_names(&job.finish().exits(1).err(), "daemon", &daemon);
    }

    daemon.signal(Signal::CONT);
    assert_eq!(vigil.status()["daemon_pid"], daemon.pid);
}

#[test]
fn past_a_hung_keeper_commands_start_one_daemon_in_its_cgroup_with_a_clean_environment() {
    let vigil = Vigil::started();
    let run = vigil.sleeper(&[]);
    let keeper = hang_keeper_and_kill_daemon(&vigil);
    let listings = [(); 3].map(|()| vigil.command(&["--json", "ps"]).env("API_KEY", "secret").job());
    let daemons = || cgroup::pids(vigil.root.join("daemon"));
    let daemon = eventually("a daemon", || {
        let pid = *daemons().first()?;
        fs::read(format!("/proc/{pid}/cmdline")).ok()?.ends_with(b"daemon\0run\0").then_some(pid)
    });
    let environment = fs::read_to_string(format!("/proc/{daemon}/environ")).unwrap();
    assert!(environment.contains("VIGIL_HOME=") && !environment.contains("API_KEY"), "{environment}");

    keeper.signal(Signal::CONT);
    for listing in listings {
        assert_eq!(listing.finish().ok().json().each("id"), [run.id()]);
    }
    vigil.cli(&["run", "--", "sh", "-c", "exit 3"]).exits(3);
    let serving = vigil.daemon();
    until("one daemon", || daemons() == [serving.pid]);
    // The keeper revives a daemon that it did not start.
    serving.kill();
    assert_eq!(vigil.keeper().pid, keeper.pid);
}

#[test]
fn a_sandboxed_agent_starts_no_daemon_and_is_told_of_the_hung_keeper() {
    let vigil = Vigil::started();
    let (go, done) = (vigil.gate(), vigil.gate());
    let script = format!("{}; setpriv --no-new-privs vigil ps 2> refusal; {}", go.hold(), done.say("$?"));
    vigil.detach(&[], &script);
    let keeper = hang_keeper_and_kill_daemon(&vigil);
    go.open();
    assert_eq!(done.hear(), "1");
    assert_names(&fs::read_to_string(vigil.path("refusal")).unwrap(), "keeper", &keeper);
    assert!(!cgroup::populated(vigil.root.join("daemon")));
}

#[test]
fn with_a_hung_keeper_and_a_killed_daemon_answers_deadlines_and_stops_go_on() {
    let vigil = Vigil::started();
    let go = vigil.gate();
    let talker = vigil.detach(&[], &format!("echo before; {}; echo after; exit 7", go.hold()));
    let (stopped, timed) = (vigil.sleeper(&[]), vigil.sleeper(&["--timeout", "5s"]));
    let processes = [&talker, &stopped, &timed].map(|run| run.process());
    let keeper = hang_keeper_and_kill_daemon(&vigil);

    assert_eq!(vigil.json(&["ps", "--all"]).list().len(), 3);
    go.open();
    vigil.ok(&["stop", stopped.id()]);
    processes.iter().for_each(Process::wait);
    vigil.await_state(timed.id(), "stopped");
    vigil.refused(&["run", "-d", "--", "touch", "ran"], "keeper_unreachable");

    keeper.signal(Signal::CONT);
    assert_fields(&vigil.wait(talker.id()), json!({"state": "crashed", "exit_code": 7}));
    assert_eq!(vigil.logs(talker.id()), "before\nafter\n");
    assert_fields(&vigil.inspect(stopped.id()), json!({"state": "stopped", "cause": "requested", "signal": "SIGTERM"}));
    assert_fields(&vigil.inspect(timed.id()), json!({"cause": "timeout", "signal": "SIGTERM"}));
    assert_eq!(vigil.keeper().pid, keeper.pid);
    vigil.cli(&["run", "--", "true"]).ok();
    until("the zombies to be reaped", || processes.iter().all(Process::is_reaped));
    until("one daemon", || cgroup::pids(vigil.root.join("daemon")).len() == 1);
    assert!(!vigil.path("ran").exists());
    assert_gapless(&vigil.events());
}
