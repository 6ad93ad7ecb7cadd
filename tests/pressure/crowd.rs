//! With many runs the keeper makes its children another way, which must not show.

use std::fs;

use crate::common::*;

#[test]
fn a_launch_among_many_runs_is_like_any_other() {
    let vigil = Vigil::new().with_env("VIGIL_DURABILITY", "process");
    vigil.start();
    (0..400).for_each(|_| drop(vigil.launch(json!({"command": ["sleep", "3600"]}))));
    let (keeper, main) = (vigil.keeper(), vigil.sleeper(&["--name", "last"]).process());
    let table = |process: &Process| process.status("FDSize").unwrap().parse::<u32>().unwrap();
    assert!(table(&main) < table(&keeper), "it got a copy of the keeper's descriptors");
    let maps = fs::read_to_string(format!("/proc/{}/smaps", keeper.pid)).unwrap();
    assert!(maps.lines().any(|line| line.starts_with("VmFlags:") && line.contains(" dc")), "all memory is copied");
    assert_eq!(main.status("PPid"), Some(keeper.pid.to_string()));
    assert_eq!(cgroup::pids(vigil.inspect("last").cgroup().join("main")), [main.pid]);
    assert_eq!(keeper.descriptors().iter().find(|(number, _)| *number == 0).unwrap().1, "/dev/null");

    let both = vigil.cli(&["run", "--", "sh", "-c", "echo out; echo err >&2; exit 3"]).exits(3);
    assert_eq!((both.out(), both.err()), ("out\n".into(), "err\n".into()));
    vigil.cli(&["run", "--", "no-such-program"]).exits(127);
    let terminal = vigil.detach(&["-t"], "echo here >/dev/tty");
    assert_eq!(vigil.wait(terminal.id())["exit_code"], 0);
    assert!(vigil.ok(&["capture", terminal.id()]).contains("here"));
    let children = format!("/proc/{0}/task/{0}/children", keeper.pid);
    // The daemon and the sleepers.
    until("the keeper to reap the rest", || fs::read_to_string(&children).unwrap().split_whitespace().count() == 402);
}
