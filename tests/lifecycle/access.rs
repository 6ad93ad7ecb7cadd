//! Who can reach a home.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::thread;

use rustix::process::{Uid, geteuid};

use crate::common::*;

#[test]
fn the_home_is_private_even_if_it_was_not_before() {
    let vigil = Vigil::new();
    fs::create_dir(&vigil.home).unwrap();
    fs::set_permissions(&vigil.home, Permissions::from_mode(0o755)).unwrap();
    vigil.shell("umask 0; vigil run -- echo hi").finish().ok();
    assert_eq!(fs::metadata(&vigil.home).unwrap().mode() & 0o777, 0o700);
    for socket in ["vigil.sock", "keeper.sock"] {
        assert_eq!(fs::metadata(vigil.home.join(socket)).unwrap().mode() & 0o077, 0, "{socket}");
    }
}

/// Only root can make a connection as another user. Anyone else checks the rule from the other side.
#[test]
fn another_user_is_refused_whatever_the_files_modes_allow() {
    let mut vigil = Vigil::started();
    if !geteuid().is_root() {
        vigil.home = "/".into();
        assert!(vigil.refused(&["daemon", "start"], "forbidden").contains("uid 0"));
        return;
    }
    for path in [vigil.dir(), &vigil.home, &vigil.socket()] {
        fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
    }
    let as_nobody = || {
        rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
        UnixStream::connect(vigil.socket()).expect("the modes allow a connection");
        vigil.post("/v1/runs", json!({"command": ["true"]}))
    };
    thread::scope(|scope| scope.spawn(as_nobody).join().unwrap()).refused("forbidden");
    assert_eq!(vigil.json(&["ps", "--all"]), json!([]));
}
