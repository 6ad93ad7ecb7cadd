//! The harness of the integration tests. It drives the real binary on real cgroups.
//!
//! Declare it as `pub mod common;`, which keeps the helpers that one test binary does not use from
//! counting as dead code.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `VIGIL_TEST_BINARY` | The `vigil` to test, with `vigil-shell` beside it. The default is the one that cargo built. |
//! | `VIGIL_TEST_SOURCE` | The checkout that holds fixtures and docs. The default is the one that was built. |
//! | `VIGIL_TEST_CGROUP` | The cgroup v2 directory in which each test makes its root. The default is discovered. |
//! | `VIGIL_TEST_PATIENCE` | The seconds after which a wait counts as a hang. The default is 60. |

pub mod cgroup;
mod checks;
mod gate;
mod http;
pub mod janitor;
mod job;
mod json;
mod namespace;
mod process;
mod pty;
mod vigil;

use std::env;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

pub use checks::{assert_gapless, between, lasted, race};
pub use gate::Gate;
pub use http::{Body, Events, Request, Response};
pub use job::{Job, Output, Run};
pub use json::{Fields, assert_fields};
pub use namespace::{in_mount_namespace, in_pid_namespace, in_pid_namespace_at_length};
pub use process::{Process, kernel_keeps_statuses};
pub use pty::Pty;
pub use rustix::process::Signal;
pub use serde_json::{Value, json};
pub use vigil::Vigil;

/// The binary under test.
pub fn binary() -> PathBuf {
    env::var_os("VIGIL_TEST_BINARY").map_or_else(|| env!("CARGO_BIN_EXE_vigil").into(), PathBuf::from)
}

/// A file of the checkout, such as a fixture.
pub fn source(path: impl AsRef<Path>) -> PathBuf {
    env::var_os("VIGIL_TEST_SOURCE").map_or_else(|| env!("CARGO_MANIFEST_DIR").into(), PathBuf::from).join(path)
}

/// How long any wait may last. It guards against hangs, and says nothing about speed.
pub fn patience() -> Duration {
    let seconds = env::var("VIGIL_TEST_PATIENCE").map_or(60, |text| text.parse().expect("VIGIL_TEST_PATIENCE"));
    Duration::from_secs(seconds)
}

/// Asks `found` until it gives something. This is for conditions that nothing announces.
#[track_caller]
pub fn eventually<T>(what: &str, found: impl FnMut() -> Option<T>) -> T {
    match try_eventually(found) {
        Some(value) => value,
        None => panic!("gave up waiting for {what}"),
    }
}

/// Waits until `holds` is true.
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

/// As [`eventually`], but None means that it gave up.
pub fn try_eventually<T>(mut found: impl FnMut() -> Option<T>) -> Option<T> {
    let (deadline, mut pause) = (Instant::now() + patience(), Duration::from_millis(1));
    loop {
        let (asked, value) = (Instant::now(), found());
        if value.is_some() || Instant::now() > deadline {
            return value;
        }
        // On one slow core, asking must leave time for what is awaited.
        sleep(pause.max(asked.elapsed().min(pause * 10)));
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}

/// Whether `fd` became readable within `limit`.
fn readable(fd: impl std::os::fd::AsFd, limit: Duration) -> bool {
    use rustix::event::{PollFd, PollFlags, poll};
    let limit = limit.try_into().unwrap();
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&limit))).unwrap() > 0
}

/// `path` as one word of a shell command.
pub fn quoted(path: impl AsRef<Path>) -> String {
    shlex::try_quote(path.as_ref().to_str().unwrap()).unwrap().into_owned()
}
