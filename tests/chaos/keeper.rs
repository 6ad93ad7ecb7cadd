//! The keeper under strain.

use std::fs;

use rustix::fs::{CWD, Mode, mkfifoat};

use crate::common::*;

#[test]
fn no_signal_but_kill_ends_the_keeper() {
    let vigil = Vigil::started();
    let (keeper, gate) = (vigil.keeper(), vigil.gate());
    let run = vigil.detach(&[], &format!("{}; echo bye; exit 5", gate.hold()));
    for signal in [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::TSTP] {
        keeper.signal(signal);
    }
    gate.open();
    assert_eq!(vigil.wait(run.id())["exit_code"], 5);
    assert_eq!(vigil.logs(run.id()), "bye\n");
    assert!(keeper.is_alive());
}

#[test]
fn a_zombie_keeps_its_status_for_the_next_daemon_while_orphans_behind_it_are_reaped() {
    let vigil = Vigil::without_revival();
    let (hold, said) = (vigil.gate(), vigil.gate());
    let ended = vigil.sleeper(&[]);
    vigil.detach(&[], &format!("(sleep 3600 & {}); {}", said.say("$!"), hold.hold()));
    let (zombie, orphan, keeper) = (ended.process(), said.hear_process(), vigil.keeper());
    until("the keeper to adopt the orphan", || orphan.status("PPid") == Some(keeper.pid.to_string()));
    vigil.kill_daemon();

    zombie.kill();
    orphan.kill();
    until("the orphan to be reaped", || orphan.is_reaped());
    assert!(!zombie.is_reaped());

    vigil.start();
    assert_eq!(vigil.inspect(ended.id())["signal"], "SIGKILL");
    until("the zombie to be reaped", || zombie.is_reaped());
}

#[test]
fn a_daemon_that_is_gone_before_its_greeting_is_read_is_revived() {
    let vigil = Vigil::started();
    let (_run, keeper) = (vigil.sleeper(&[]), vigil.keeper());
    vigil.ok(&["daemon", "stop"]);
    until("the daemon to leave", || !cgroup::populated(vigil.root.join("daemon")));
    keeper.suspend();
    let daemon = vigil.spawn(&["daemon", "run"]);
    until("it to wait for the keeper", || daemon.process.status("State").is_some_and(|state| state.starts_with('S')));
    daemon.process.kill();
    daemon.finish();
    keeper.signal(Signal::CONT);
    until("another daemon", || vigil.request("GET", "/v1/daemon").try_send().is_ok());
}

#[test]
fn a_start_that_lost_the_lock_to_a_daemon_that_has_died_since_is_tried_again() {
    let vigil = Vigil::started();
    let (_run, keeper) = (vigil.sleeper(&[]), vigil.keeper());
    let (daemons, lock) = (vigil.root.join("daemon"), vigil.home.join("daemon.lock"));
    vigil.ok(&["daemon", "stop"]);
    until("the daemon to leave", || !cgroup::populated(&daemons));
    // A FIFO in the lock's place holds the next daemon back until the race is set up.
    fs::remove_file(&lock).unwrap();
    mkfifoat(CWD, &lock, Mode::RUSR | Mode::WUSR).unwrap();
    let start = vigil.spawn(&["daemon", "start"]);
    until("the next daemon", || !cgroup::pids(&daemons).is_empty());
    let loser = Process::open(cgroup::pids(&daemons)[0]);
    keeper.suspend();
    loser.suspend();

    fs::remove_file(&lock).unwrap();
    let winner = fs::File::create(&lock).unwrap();
    winner.lock().unwrap();
    loser.signal(Signal::CONT);
    loser.wait();
    winner.unlock().unwrap();
    keeper.signal(Signal::CONT);
    let started = start.finish();
    assert!(started.status.success(), "{}", started.err());
}

#[test]
fn at_its_descriptor_limit_the_keeper_refuses_launches_and_goes_on_serving() {
    let vigil = Vigil::started();
    let (keeper, gate) = (vigil.keeper(), vigil.gate());
    let talker = vigil.detach(&[], &format!("{}; echo still here", gate.hold()));
    let limit = rustix::process::Rlimit { current: Some(100), maximum: Some(100) };
    let pid = rustix::process::Pid::from_raw(keeper.pid as i32);
    rustix::process::prlimit(pid, rustix::process::Resource::Nofile, limit).unwrap();

    let launch = || vigil.post("/v1/runs", json!({"command": ["sleep", "3600"]}));
    let refused = (0..100).map(|_| launch()).find(|answer| answer.status != 201).unwrap();
    assert!(refused.refused("launch_failed").contains("too many open files"));

    vigil.crash_and_recover();
    gate.open();
    vigil.wait(talker.id());
    assert_eq!(vigil.logs(talker.id()), "still here\n");
    for run in vigil.json(&["ps", "--live"]).list() {
        vigil.ok(&["kill", run.id()]);
    }
    until("room for a launch", || launch().status == 201);
    assert!(keeper.is_alive());
}

#[test]
fn a_program_is_found_and_started_by_the_rules_of_execvp() {
    let vigil = Vigil::started();
    let setup = "mkdir a b; echo 'echo wrong' > a/tool; echo 'echo \"script $1\"' > b/tool; chmod +x b/tool";
    vigil.shell(setup).finish().ok();
    let launch = |path: &str| {
        vigil.post("/v1/runs", json!({"command": ["tool", "x"], "cwd": vigil.dir(), "env": {"PATH": path}}))
    };
    let run = launch("/nowhere:a:b").expect(201);
    vigil.wait(run.id());
    assert_eq!(vigil.logs(run.id()), "script x\n");
    assert!(launch("a:/nowhere").refused("launch_failed").contains("Permission denied"));
    assert!(launch("/nowhere:/etc/passwd").refused("launch_failed").contains("No such file"));
}

/// Binds this thread, and every process that it starts, as a container's seccomp filter does.
fn refuse_clone3_and_close_range() {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
    let calls = [libc::SYS_clone3, libc::SYS_close_range].map(|call| (call, Vec::new())).into();
    let (refusal, arch) = (SeccompAction::Errno(libc::ENOSYS as u32), std::env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, refusal, arch).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

#[test]
fn launches_work_where_seccomp_refuses_clone3() {
    let vigil = Vigil::new();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            refuse_clone3_and_close_range();
            vigil.start();
        });
    });
    assert_eq!(vigil.keeper().status("Seccomp").unwrap(), "2");
    let run = vigil.sleeper(&[]);
    let agent = run.process();
    assert_eq!(cgroup::of(agent.pid).unwrap(), run.cgroup().join("main"));
    until("only stdio and its spare readers", || agent.descriptors().len() == 5);
    let script = "vigil exec --name inner -- cat /proc/self/cgroup; exit 4";
    let output = vigil.cli(&["run", "--", "sh", "-c", script]).exits(4).out();
    assert!(output.contains(&format!("{}/main", vigil.inspect("inner").id())), "{output}");
}

#[test]
fn a_first_start_that_fails_says_why_and_leaves_no_process() {
    let vigil = Vigil::new().with_config("");
    fs::write(
        vigil.home.join("vigil.db"),
        "This is not a database, though it is long enough to have a header.".repeat(9),
    )
    .unwrap();
    assert!(vigil.cli(&["daemon", "start"]).exits(1).err().contains("vigil.db"));
    until("the keeper to leave", || !cgroup::populated(&vigil.root));
}

#[test]
fn garbage_on_the_keepers_socket_ends_only_that_connection() {
    use std::io::{Read, Write};
    let vigil = Vigil::started();
    let keeper = vigil.keeper();
    let connect = || std::os::unix::net::UnixStream::connect(vigil.home.join("keeper.sock")).unwrap();
    let (mut stalled, mut rude) = (connect(), connect());
    stalled.write_all(b"\x10\0").unwrap();
    rude.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert_eq!(rude.read(&mut [0]).unwrap_or(0), 0);
    vigil.cli(&["run", "--", "sh", "-c", "exit 3"]).exits(3);
    assert!(keeper.is_alive());
}
