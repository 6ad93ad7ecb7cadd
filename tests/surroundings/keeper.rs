//! A keeper that was started from a spoiled shell: it is replaced while it has no run, and reported while it has.

use std::fs;

use crate::common::*;
use crate::is_root;

/// All that the spoiled shells change.
const REPORT: &str = "nice; ulimit -Hc; ulimit -Hn; id -G; cd /proc/self; readlink ns/*; grep -E 'NoNew|CapBnd' status";

/// Commands that put what follows them in a state that cannot be undone, each with a word of the warning about it.
fn spoilers() -> Vec<(&'static str, &'static str)> {
    let mut spoilers = vec![
        ("nice -n 19 setpriv --no-new-privs", "no_new_privs"),
        ("unshare --map-root-user --net", "user namespace"),
    ];
    if is_root() {
        spoilers.extend([
            ("unshare --net", "network namespace"),
            ("unshare --mount --uts", "mount namespace"),
            ("setpriv --bounding-set=-net_raw", "capabilities"),
            ("setpriv --bounding-set=-sys_nice nice -n 19", "nice value 19"),
            ("setpriv --bounding-set=-setgid --groups 4242", "4242"),
            ("setpriv --bounding-set=-sys_resource prlimit --nofile=256", "nofile limit of 256"),
        ]);
    } else {
        spoilers.extend([("nice -n 19", "nice value 19"), ("prlimit --nofile=256", "nofile limit of 256")]);
    }
    spoilers
}

fn inheritance(vigil: &Vigil) -> Value {
    let report = vigil.json(&["doctor"]);
    report["checks"].list().iter().find(|check| check["name"] == "inheritance").unwrap().clone()
}

#[test]
fn an_idle_keeper_that_a_spoiled_command_started_is_replaced_before_a_launch() {
    let vigil = Vigil::new();
    let bare = vigil.shell(REPORT).finish().ok().out();
    for (spoiler, word) in spoilers() {
        vigil.shell(&format!("{spoiler} vigil ps")).finish().ok();
        let (spoiled, check) = (vigil.keeper(), inheritance(&vigil));
        assert!(check["status"] == "warn" && check.text("detail").contains(word), "{spoiler}: {check}");

        let output = vigil.cli(&["run", "--", "sh", "-c", REPORT]).ok();
        assert_eq!((output.out(), output.err()), (bare.clone(), String::new()), "{spoiler}");
        assert!(!spoiled.is_alive());
        assert_eq!(inheritance(&vigil)["status"], "ok");
        vigil.ok(&["daemon", "stop", "--all"]);
    }
}

#[test]
fn every_command_that_launches_replaces_it_and_followers_carry_on() {
    let vigil = Vigil::new();
    fs::write(vigil.path("m.toml"), "[agents.declared]\ncommand = 'true'").unwrap();
    let commands: [&[&str]; 5] = [
        &["run", "-d", "--name", "a", "--", "true"],
        &["start", "a"],
        &["restart", "a"],
        &["apply", "m.toml"],
        &["daemon", "start"],
    ];
    for command in commands {
        let follower = vigil.shell("exec setpriv --no-new-privs vigil events -f").job();
        follower.expect("daemon.started");
        assert_eq!(vigil.keeper().status("NoNewPrivs").unwrap(), "1");
        assert_eq!(vigil.cli(command).ok().err(), "");
        assert_eq!(vigil.keeper().status("NoNewPrivs").unwrap(), "0", "{command:?}");
        follower.expect(vigil.detach(&[], "true").id());
        drop(follower);
        vigil.ok(&["daemon", "stop", "--all"]);
    }
}

#[test]
fn racing_launches_all_get_the_one_new_keeper() {
    let vigil = Vigil::new();
    vigil.shell("setpriv --no-new-privs vigil ps").finish().ok();
    let report = "echo $PPID; grep NoNewPrivs /proc/self/status";
    let outputs = race(8, |_| vigil.cli(&["run", "--", "sh", "-c", report]).ok());
    let wanted = (format!("{}\nNoNewPrivs:\t0\n", vigil.keeper().pid), String::new());
    outputs.iter().for_each(|output| assert_eq!((output.out(), output.err()), wanted));
    assert_eq!(vigil.json(&["ps"]).list().len(), 8);
}

#[test]
fn a_spoiled_keeper_that_has_a_run_stays_and_every_launch_says_so() {
    let vigil = Vigil::new();
    let first = vigil.shell("setpriv --no-new-privs vigil --json run -d -- sleep 3600").finish().ok().json();
    assert_eq!(first["warnings"], Value::Null);
    let keeper = vigil.keeper();
    fs::write(vigil.path("m.toml"), "[agents.declared]\ncommand = 'true'\nreplicas = 2").unwrap();
    let commands: [&[&str]; 5] = [
        &["run", "--name", "a", "--", "true"],
        &["start", "a"],
        &["restart", "a"],
        &["run", "-d", "--", "true"],
        &["apply", "m.toml"],
    ];
    for command in commands {
        let said = vigil.cli(command).ok().err();
        assert!(said.starts_with("vigil: warning: ") && said.contains("sudo") && said.lines().count() == 1, "{said}");
    }
    assert!(vigil.launch(json!({"command": ["true"]}))["warnings"][0].as_str().unwrap().contains("no_new_privs"));
    assert!(vigil.ok(&["inspect", "a"]).contains("no_new_privs"));
    assert!(inheritance(&vigil).text("fix").contains("daemon stop --all"));
    assert_eq!(vigil.post("/v1/daemon/retire", json!({})).expect(200)["replaceable"], false);
    assert!(keeper.is_alive() && first.process().is_alive());

    vigil.ok(&["kill", first.id()]);
    until("every run to end", || vigil.json(&["ps", "--live"]).list().is_empty());
    assert_eq!(vigil.cli(&["run", "--", "true"]).ok().err(), "");
    assert!(!keeper.is_alive());
}

#[test]
fn a_keeper_that_was_started_on_purpose_stays() {
    let vigil = Vigil::new();
    vigil.shell("setpriv --no-new-privs vigil daemon start").finish().ok();
    let keeper = vigil.keeper();
    vigil.kill_daemon();
    assert!(vigil.cli(&["run", "--", "true"]).ok().err().contains("no_new_privs"));
    assert!(keeper.is_alive());
}

#[test]
fn a_keeper_that_the_daemon_brought_back_is_still_replaced() {
    let vigil = Vigil::new();
    vigil.shell("setpriv --no-new-privs vigil ps").finish().ok();
    vigil.kill_daemon();
    vigil.kill_keeper();
    assert_eq!(vigil.keeper().status("NoNewPrivs").unwrap(), "1");
    vigil.ok(&["run", "--", "grep", "NoNewPrivs:.0", "/proc/self/status"]);
}

#[test]
fn a_caller_in_a_sandbox_does_not_replace_a_plain_keeper_and_is_told_that_its_run_is_outside() {
    let vigil = Vigil::new();
    vigil.ok(&["ps"]);
    let keeper = vigil.keeper();
    for sandbox in ["unshare --map-root-user --net"].into_iter().chain(is_root().then_some("unshare --net")) {
        let said = vigil.shell(&format!("{sandbox} vigil run -- true; exit")).finish().ok().err();
        assert!(said.contains("outside its caller's") && said.contains("network namespace"), "{said}");
        let restart = format!("{sandbox} vigil restart {}; exit", vigil.sleeper(&[]).id());
        assert_eq!(vigil.shell(&restart).finish().ok().err(), said);
        vigil.shell("vigil kill $(vigil ps -q --live)").finish().ok();
    }
    assert!(keeper.is_alive());
}

#[test]
fn a_first_command_at_a_low_priority_does_not_slow_vigil_itself() {
    let vigil = Vigil::new();
    vigil.shell(&format!("ionice -c 3 taskset -c {} vigil ps", rustix::thread::sched_getcpu())).finish().ok();
    for process in [vigil.keeper(), vigil.daemon()] {
        assert!(!vigil.shell(&format!("ionice -p {}", process.pid)).finish().ok().out().contains("idle"));
        assert_eq!(process.status("Cpus_allowed_list"), Process::open(std::process::id()).status("Cpus_allowed_list"));
    }
}

/// The length of a process's turns on a core, in nanoseconds. It is 0 before Linux 6.12.
#[allow(unsafe_code)]
fn turn(process: &Process) -> u64 {
    // SAFETY: zero is valid for every field, and the call is given the size.
    unsafe {
        let mut now: libc::sched_attr = std::mem::zeroed();
        assert_eq!(libc::syscall(libc::SYS_sched_getattr, process.pid, &raw mut now, size_of_val(&now), 0), 0);
        now.sched_runtime
    }
}

#[test]
fn the_daemon_has_short_turns_and_passes_them_to_no_keeper_or_agent() {
    let (vigil, usual) = (Vigil::started(), turn(&Process::open(std::process::id())));
    vigil.ok(&["daemon", "upgrade"]);
    vigil.kill_keeper();
    let agent = vigil.sleeper(&[]).process();
    assert_eq!([vigil.daemon(), vigil.keeper(), agent].each_ref().map(turn), [usual.min(400_000), usual, usual]);
}
