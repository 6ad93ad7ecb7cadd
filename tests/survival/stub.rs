//! The stub, in a cgroup that is named like one of vigil's units. `tests/vm` has it under systemd itself.

use std::fs;

use crate::common::*;

/// Starts a stub, and through its keeper a daemon.
pub fn stub(vigil: &Vigil) -> Job {
    let unit = vigil.root.join("vigil-test.service");
    fs::create_dir_all(&unit).unwrap();
    let enter = format!("echo $$ >{}/cgroup.procs && exec vigil keeper --stub", quoted(&unit));
    let stub = vigil.shell(&enter).env("VIGIL_LOG_TO", "file").job();
    until("the stub's keeper", || cgroup::populated(unit.join("keeper")));
    vigil.start();
    stub
}

#[test]
fn the_stub_follows_each_upgrade_and_still_replaces_its_keeper() {
    let vigil = Vigil::new();
    let stub = stub(&vigil);
    let (run, keeper) = (vigil.sleeper(&[]), vigil.keeper());
    let binary_of = |pid: u32| fs::read_link(format!("/proc/{pid}/exe")).ok();
    fs::copy(binary(), vigil.path("copy")).unwrap();
    for next in [vigil.path("copy"), binary(), vigil.path("copy")] {
        vigil.ok(&["daemon", "upgrade", "--binary", next.to_str().unwrap()]);
        until("the stub to follow", || binary_of(stub.process.pid).as_ref() == Some(&next));
        assert_eq!(vigil.keeper().pid, keeper.pid);
    }

    keeper.kill();
    assert_eq!(binary_of(vigil.keeper().pid), Some(vigil.path("copy")));
    assert_fields(&vigil.inspect(run.id()), json!({"state": "running", "pid": run["pid"]}));
    vigil.ok(&["daemon", "stop", "--all"]);
    stub.finish().ok();
}
