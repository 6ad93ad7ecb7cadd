//! Callers that ask for what they may not have.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use rustix::process::{Uid, geteuid};

use crate::common::*;

#[test]
fn init_is_neither_tracked_nor_signalled() {
    in_pid_namespace(|| {
        let vigil = Vigil::started();
        assert!(vigil.refused(&["track", "--pid", "1"], "forbidden").contains("init"));
        assert_eq!(vigil.json(&["ps", "--all"]), json!([]));
    });
}

/// Only root can connect as another user. For anyone else the flood is its own, which the limit on descriptors bounds.
#[test]
fn a_flood_of_connections_from_a_stranger_takes_few_descriptors() {
    let vigil = Vigil::new();
    vigil.shell("ulimit -n 256; vigil daemon start").finish().ok();
    let (daemon, run) = (vigil.daemon(), vigil.sleeper(&[]));
    let (before, is_root) = (daemon.descriptors().len(), geteuid().is_root());
    for path in [vigil.dir(), &vigil.home, &vigil.socket()] {
        fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
    }
    let flood = || {
        is_root.then(|| rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap());
        (0..if is_root { 500 } else { 90 }).map(|_| UnixStream::connect(vigil.socket()).unwrap()).collect::<Vec<_>>()
    };
    let _held = std::thread::scope(|scope| scope.spawn(flood).join().unwrap());
    // The daemon accepts in order, so this is answered after it has dealt with all of them.
    assert_eq!(vigil.json(&["stop", run.id()])["state"], "stopped");
    assert!(daemon.descriptors().len() <= if is_root { before + 8 } else { 256 });
}

#[test]
fn a_caller_in_a_cgroup_deeper_than_a_path_can_name_is_found_in_its_run() {
    let vigil = Vigil::started();
    let script = format!(
        r#"cd {}/agents/r_*/main; for level in $(seq 30); do mkdir {name} && cd -P {name}; done
        echo $$ > cgroup.procs; cd /; vigil --json inspect @self"#,
        quoted(&vigil.root),
        name = "d".repeat(200),
    );
    let run = vigil.launch(json!({"command": ["bash", "-c", script], "env": {"VIGIL_HOME": vigil.home, "PATH": format!("{}:/usr/bin:/bin", binary().parent().unwrap().display())}}));
    assert_eq!(vigil.wait(run.id())["exit_code"], 0, "{:?}", vigil.cli(&["logs", run.id()]));
    assert_eq!(serde_json::from_str::<Value>(&vigil.logs(run.id())).unwrap()["id"], run["id"]);
}
