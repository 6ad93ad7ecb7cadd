//! Vigil's own two processes: how they start, idle and stop.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use crate::common::*;

#[test]
fn sixteen_racing_first_commands_start_one_daemon_and_one_keeper() {
    let vigil = Vigil::new();
    race(16, |index| vigil.cli(&["run", "--", "sh", "-c", &format!("exit {index}")]).exits(index as i32));
    assert_eq!(cgroup::pids(vigil.root.join("daemon")), [vigil.daemon().pid]);
    assert_eq!(cgroup::pids(vigil.root.join("keeper")), [vigil.keeper().pid]);
    assert_eq!(vigil.json(&["ps"]).list().len(), 16);
    assert_eq!(vigil.events().iter().filter(|event| event["kind"] == "daemon.started").count(), 1);
}

#[test]
fn daemon_and_keeper_inherit_nothing_from_the_first_command() {
    let vigil = Vigil::new();
    fs::create_dir(vigil.path("project")).unwrap();
    let first = vigil.shell("cd project; exec 7>held; API_KEY=hunter2 vigil ps");
    let mut terminal = Pty::start(&first, 24, 80);
    assert!(terminal.status().success());
    terminal.drain();

    for process in [vigil.daemon(), vigil.keeper()] {
        let proc = |file: &str| format!("/proc/{}/{file}", process.pid);
        assert!(!fs::read_to_string(proc("environ")).unwrap().contains("hunter2"));
        assert!(!fs::read_link(proc("cwd")).unwrap().ends_with("project"));
        let held = process.descriptors();
        assert!(!held.iter().any(|(_, to)| to.ends_with("/held") || to.starts_with("/dev/pts/")), "{held:?}");
        let stat = procfs::process::Process::new(process.pid as i32).unwrap().stat().unwrap();
        assert_eq!(stat.tty_nr, 0);
        assert_ne!(stat.session, terminal.process().pid as i32);
    }
}

#[test]
fn vigil_raises_its_own_descriptor_limit() {
    let vigil = Vigil::new();
    vigil.shell("ulimit -Sn 64; vigil daemon start").finish().ok();
    for _ in 0..64 {
        vigil.launch(json!({"command": ["sleep", "3600"]}));
    }
}

/// How often any thread of these processes has left a CPU.
fn context_switches(processes: &[Process]) -> u64 {
    let threads = |process: &Process| procfs::process::Process::new(process.pid as i32).unwrap().tasks().unwrap();
    let statuses = processes.iter().flat_map(threads).filter_map(|thread| thread.ok()?.status().ok());
    statuses.map(|status| status.voluntary_ctxt_switches.unwrap() + status.nonvoluntary_ctxt_switches.unwrap()).sum()
}

#[test]
fn neither_process_wakes_while_twenty_agents_sleep() {
    let vigil = Vigil::started();
    let kinds: [&[&str]; 5] =
        [&[], &["-i"], &["-t"], &["--timeout", "1h"], &["--idle-timeout", "1h", "--restart", "always"]];
    let runs: Vec<_> = kinds.repeat(4).into_iter().map(|options| vigil.sleeper(options)).collect();
    let _follower = vigil.follow(0);
    let _waiter = vigil.request("GET", &format!("/v1/runs/{}/wait", runs[0].id())).write().unwrap();
    let both = [vigil.daemon(), vigil.keeper()];

    // The last request may still be winding down in the first window. A timer would show in every one.
    until("five seconds without a wake-up", || {
        let before = context_switches(&both);
        (0..50).all(|_| {
            sleep(Duration::from_millis(100));
            context_switches(&both) == before
        })
    });
}

#[test]
fn status_and_no_autostart_start_nothing() {
    let vigil = Vigil::new();
    vigil.refused(&["daemon", "status"], "daemon_unreachable");
    vigil.command(&["--json", "ps"]).env("VIGIL_NO_AUTOSTART", "1").finish().refused("daemon_unreachable");
    assert!(!vigil.root.exists());

    vigil.start();
    let status = vigil.json(&["daemon", "status"]);
    assert_fields(&status, json!({"version": env!("CARGO_PKG_VERSION"), "cgroup_root": vigil.root}));
    vigil.start();
    assert_fields(&vigil.status(), json!({"daemon_pid": status["daemon_pid"], "keeper_pid": status["keeper_pid"]}));
}

#[test]
fn daemon_stop_leaves_agents_running_and_is_not_undone_by_the_keeper() {
    let vigil = Vigil::new();
    let run = vigil.sleeper(&[]);
    let (daemon, keeper) = (vigil.daemon(), vigil.keeper());
    vigil.ok(&["daemon", "stop"]);
    assert!(!daemon.is_alive() && keeper.is_alive());
    until("the keeper to reap the daemon", || daemon.is_reaped());
    vigil.refused(&["daemon", "status"], "daemon_unreachable");
    assert!(!cgroup::populated(vigil.root.join("daemon")));

    assert_fields(&vigil.inspect(run.id()), json!({"state": "running", "pid": run["pid"]}));
    assert_eq!(vigil.keeper().pid, keeper.pid);
}

#[test]
fn daemon_stop_all_ends_what_vigil_launched_and_removes_the_cgroups() {
    let vigil = Vigil::new();
    let bystander = vigil.bystander();
    vigil.track(&bystander.process, "tracked");
    let runs = [vigil.sleeper(&[]), vigil.stubborn(&["--grace", "100ms", "--restart", "always"])];
    let processes = [runs[0].process(), runs[1].process(), vigil.daemon(), vigil.keeper()];
    vigil.ok(&["daemon", "stop", "--all"]);
    assert!(!processes.iter().any(Process::is_alive));
    assert!(!vigil.root.exists());
    assert!(bystander.process.is_alive());

    for run in runs {
        let wanted = json!({"id": run["id"], "state": "stopped", "cause": "shutdown", "next_restart_at": null});
        assert_fields(&vigil.inspect(run.text("name")), wanted);
    }
    assert_eq!(vigil.inspect("tracked")["state"], "running");
}

#[test]
fn daemon_run_stays_in_the_foreground_refuses_a_second_and_ends_on_term() {
    let vigil = Vigil::new().with_env("VIGIL_NO_AUTOSTART", "1");
    let daemon = vigil.spawn(&["daemon", "run"]);
    assert_eq!(vigil.daemon().pid, daemon.process.pid);
    let main = vigil.sleeper(&[]).process();
    assert!(vigil.cli(&["daemon", "run"]).exits(1).err().contains("already"));
    assert_eq!(vigil.daemon().pid, daemon.process.pid);

    daemon.process.signal(Signal::TERM);
    daemon.finish().ok();
    assert!(main.is_alive());
}

#[test]
fn two_homes_do_not_touch_each_other() {
    let (one, other) = (Vigil::new(), Vigil::new());
    let (_, kept) = (one.sleeper(&["--name", "same"]), other.sleeper(&["--name", "same"]));
    one.ok(&["daemon", "stop", "--all"]);
    assert_fields(&other.inspect("same"), json!({"id": kept["id"], "state": "running"}));

    let mut trespasser = one.command(&["daemon", "start"]);
    let refusal = trespasser.env("VIGIL_CGROUP_ROOT", &other.root).finish().exits(1).err();
    assert!(refusal.contains(other.home.to_str().unwrap()), "{refusal}");
    assert!(kept.process().is_alive());
}

#[test]
fn a_home_may_have_a_longer_path_than_a_socket_address() {
    let mut vigil = Vigil::new();
    vigil.home = vigil.path(&"long dir/".repeat(20));
    vigil.cli(&["run", "--", "sh", "-c", "exit 3"]).exits(3);
}

#[test]
fn a_cgroup_root_that_is_no_cgroup_is_refused_by_name() {
    let vigil = Vigil::new();
    let plain = vigil.path("plain");
    let refusal = vigil.command(&["ps"]).env("VIGIL_CGROUP_ROOT", &plain).finish().exits(1).err();
    assert!(refusal.contains(plain.to_str().unwrap()) && refusal.contains("cgroup"), "{refusal}");
}
