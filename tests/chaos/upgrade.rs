//! `vigil daemon upgrade`, with agents in mid-conversation.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::common::*;

/// Another file with the same program in it. `cp` writes it, since a descriptor that this process
/// had open for writing could pass to another test's child and make the file busy.
pub fn install(vigil: &Vigil, name: &str) -> PathBuf {
    vigil.program("cp").arg(binary()).arg(name).finish().ok();
    vigil.path(name)
}

pub fn runs(process: &Process, binary: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
    identity(Path::new(&format!("/proc/{}/exe", process.pid))) == identity(binary)
}

fn upgrade(vigil: &Vigil, binary: &Path) -> Response {
    vigil.post("/v1/daemon/upgrade", json!({"binary": binary}))
}

#[test]
fn an_attached_terminal_and_its_screen_last_through_an_upgrade() {
    let vigil = Vigil::started();
    let run = vigil.detach(&["-t"], "echo ready; while read -r line; do echo \"heard $line\"; done");
    let terminal = vigil.pty(&["attach", run.id()]);
    terminal.expect_screen("ready");
    vigil.ok(&["daemon", "upgrade"]);
    terminal.send("hello\r");
    terminal.expect_screen("heard hello");
    assert!(vigil.ok(&["capture", run.id()]).starts_with("ready\nhello\nheard hello"));
}

#[test]
fn input_that_waits_for_a_slow_reader_is_delivered_once_after_an_upgrade() {
    let (vigil, bytes) = (Vigil::started(), 1 << 20);
    let (gate, first) = (vigil.gate(), vigil.gate());
    let run = vigil.detach(&["-i"], &format!("read -r _; {}; {}; wc -c", first.say("begun"), gate.hold()));
    let body = [b"\n".to_vec(), vec![b'x'; bytes]].concat();
    let write = vigil.request("POST", &format!("/v1/runs/{}/input?offset=0&close=true", run.id())).body(body);
    std::thread::scope(|scope| {
        scope.spawn(|| write.try_send());
        first.hear();
        vigil.ok(&["daemon", "upgrade"]);
        gate.open();
    });
    write.try_send().unwrap();
    vigil.wait(run.id());
    assert_eq!(vigil.logs(run.id()).trim(), bytes.to_string());
}

#[test]
fn every_cgroup_is_read_and_watched_again_after_an_upgrade() {
    let vigil = Vigil::started();
    let runs: Vec<_> = (0..40).map(|_| vigil.sleeper(&[])).collect();
    let freeze = |value| runs.iter().for_each(|run| fs::write(run.cgroup().join("cgroup.freeze"), value).unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| vigil.ok(&["daemon", "upgrade"]));
        vigil.await_event("run.adopted", runs[0].id());
        freeze("1");
    });
    runs.iter().for_each(|run| drop(vigil.await_state(run.id(), "paused")));
    freeze("0");
    runs.iter().for_each(|run| drop(vigil.await_state(run.id(), "running")));
}

#[test]
fn a_binary_that_cannot_take_over_is_refused_with_the_reason_and_the_old_one_stays() {
    let vigil = Vigil::started();
    let (run, before) = (vigil.sleeper(&[]), vigil.status());
    let text = vigil.path("text");
    fs::write(&text, "no program").unwrap();
    fs::set_permissions(&text, Permissions::from_mode(0o644)).unwrap();
    for (binary, reason) in [
        (vigil.path("missing"), "No such file"),
        (text, "Permission denied"),
        ("/bin/true".into(), "not vigil"),
        ("/bin/false".into(), "not vigil"),
        ("vigil".into(), "absolute"),
    ] {
        let message = upgrade(&vigil, &binary).refused("invalid");
        assert!(message.contains(reason), "{message}");
    }
    assert_fields(&vigil.status(), json!({"epoch": before["epoch"], "keeper_pid": before["keeper_pid"]}));
    assert!(run.process().is_alive() && runs(&vigil.keeper(), &binary()));
}

#[test]
fn a_binary_that_cannot_read_the_database_or_the_configuration_is_refused() {
    let vigil = Vigil::started();
    let (epoch, new) = (vigil.status()["epoch"].clone(), install(&vigil, "new"));
    fs::write(vigil.home.join("config.toml"), "durabilty = 'power'").unwrap();
    assert!(upgrade(&vigil, &new).refused("invalid").contains("durabilty"));
    fs::remove_file(vigil.home.join("config.toml")).unwrap();

    let database = rusqlite::Connection::open(vigil.home.join("vigil.db")).unwrap();
    database.pragma_update(None, "user_version", 1000).unwrap();
    assert!(upgrade(&vigil, &new).refused("invalid").contains("newer"));
    assert_eq!(vigil.status()["epoch"], epoch);
    assert!(runs(&vigil.keeper(), &binary()));
}

#[test]
fn a_binary_refuses_a_keeper_state_from_a_later_format() {
    let vigil = Vigil::new();
    let mut check = vigil.spawn(&["keeper", "--check-state"]);
    check.write(r#"{"format": 1000}"#);
    assert!(check.finish().exits(1).err().contains("format 1000"));
}

#[test]
fn launches_and_revival_go_on_after_a_binary_is_renamed_over_the_running_one_and_sighup_moves_to_it() {
    let vigil = Vigil::new();
    let installed = install(&vigil, "vigil");
    vigil.program(&installed).args(["daemon", "start"]).finish().ok();
    let run = vigil.sleeper(&[]);
    fs::rename(install(&vigil, "new"), &installed).unwrap();

    vigil.kill_daemon();
    let (daemon, keeper) = (vigil.daemon(), vigil.keeper());
    vigil.cli(&["run", "--", "sh", "-c", "exit 3"]).exits(3);
    assert!(!runs(&daemon, &installed) && !runs(&keeper, &installed));

    daemon.signal(Signal::HUP);
    until("both to run the new binary", || runs(&daemon, &installed) && runs(&keeper, &installed));
    assert_fields(&vigil.inspect(run.id()), json!({"state": "running", "pid": run["pid"]}));
}

#[test]
fn upgrades_leak_no_descriptor_to_vigil_or_to_agents() {
    let vigil = Vigil::started();
    vigil.sleeper(&["-i"]);
    vigil.sleeper(&["-t"]);
    let (daemon, keeper) = (vigil.daemon(), vigil.keeper());
    vigil.ok(&["daemon", "upgrade"]);
    let counts = || [daemon.steady_descriptors(), keeper.steady_descriptors()];
    let before = counts();
    for _ in 0..5 {
        vigil.ok(&["daemon", "upgrade"]);
    }
    until("the descriptors to be closed", || counts().iter().zip(before).all(|(now, before)| *now <= before));
    let gate = vigil.gate();
    let agent = vigil.json(&["run", "-d", "--", "cat", gate.path().to_str().unwrap()]).process();
    until("only stdio, the gate and the spare readers", || agent.descriptors().len() == 6);
}
