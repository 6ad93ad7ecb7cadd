//! Bringing the keeper and the daemon up.

pub mod home_root;
mod keeper;
pub mod manager;
mod program;
mod strays;
mod stub;

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use self::home_root::Owner;
pub use self::keeper::{KeeperSite, keeper, keeper_site};
pub use self::program::binary;
pub use self::stub::{rescue, stub, unit_dir};
use crate::api::{Code, Error, Result};
use crate::diagnostics;
use crate::home::Home;
use crate::linux::cgroup::root;
use crate::linux::{reexec, socket};
use crate::protocol::channel::Channel;
use crate::protocol::keeper::{Notice, Request};

/// How many keepers may leave without an answer. One does so when it was exiting as we connected.
const ATTEMPTS: usize = 5;
/// How long a process that is on its way out may take to leave its cgroup.
const LEAVING: Duration = Duration::from_secs(1);

/// Has a daemon started unless one is there, and returns once it answers requests. Blocks.
pub fn daemon(home: &Home) -> Result<()> {
    if wake_service(home).is_ok() { Ok(()) } else { daemon_from_keeper(home) }
}

/// As [`daemon`], but never through `vigil.socket`, which starts nothing while the host goes down.
pub fn daemon_from_keeper(home: &Home) -> Result<()> {
    for _ in 0..ATTEMPTS {
        match ask_for_daemon(keeper(home)?) {
            Ok(None) => return Ok(()),
            // Another daemon, such as one in the foreground, may have won.
            Ok(Some(_)) if socket::connect(&home.socket()).is_ok() => return Ok(()),
            Ok(Some(reason)) => {
                clear_failed_start(home);
                let reason = reason.trim().trim_start_matches("vigil: ");
                return Err(Code::DaemonUnreachable.error(format!("the daemon cannot start: {reason}")));
            }
            Err(error) => tracing::debug!(%error, "the keeper left without an answer"),
        }
    }
    Err(Code::DaemonUnreachable.error(format!(
        "the keeper keeps exiting as it starts; see {} or `journalctl -t vigil`",
        diagnostics::file(home).display()
    )))
}

/// A keeper that never had a daemon leaves now, and cannot remove the cgroup that it is in.
fn clear_failed_start(home: &Home) {
    let Some(root) = Owner::of(home.dir()).current().filter(|root| !root::has_agents(root)) else { return };
    if root::empties(&root, Duration::from_millis(300)) {
        remove_cgroups(home, &root).ok();
    }
}

/// Gives the reason if the daemon could not start.
fn ask_for_daemon(keeper: UnixStream) -> io::Result<Option<String>> {
    let mut channel = Channel::new(keeper)?;
    // A sandbox's view of the binary is not to become everyone's daemon: the keeper then runs its own.
    let binary = if program::is_confined() { None } else { reexec::own_binary().ok() };
    let fds: Vec<_> = binary.iter().map(AsFd::as_fd).collect();
    channel.send(&Request::StartDaemon { env: program::settings() }, &[], &fds)?;
    loop {
        if let Notice::DaemonStarted { error } = channel.receive_blocking()?.message {
            return Ok(error);
        }
    }
}

/// A link to the socket of `vigil.socket`, in a home that the installed service runs.
pub fn service_link(home: &Home) -> PathBuf {
    home.dir().join("service.sock")
}

/// Has systemd start the daemon, which takes no privilege this way. The first byte of any answer shows that it serves.
fn wake_service(home: &Home) -> io::Result<()> {
    let mut service = socket::connect(&service_link(home))?;
    service.write_all(b"GET /v1/daemon HTTP/1.1\r\nHost: vigil\r\nConnection: close\r\n\r\n")?;
    service.read_exact(&mut [0])?;
    socket::connect(&home.socket()).map(drop)
}

/// Removes the cgroups of a vigil whose processes have all exited, unless another has started meanwhile.
pub fn remove_cgroups(home: &Home, root: &Path) -> Result<()> {
    let _starting = keeper::start_lock(home)?;
    if root::is_unit(root) || home.try_lock(keeper::LOCK)?.is_none() {
        return Ok(());
    }
    // A process's pidfd can fire a moment before its cgroup counts as empty.
    for name in root::PARTS {
        root::empties(&root.join(name), LEAVING);
    }
    let released = Owner::of(home.dir()).release(root);
    released.map_err(|error| failure(format!("remove the cgroup {}", root.display()), &error))
}

/// Delays that double, and add up to about `total`.
fn backoff(total: Duration) -> impl Iterator<Item = Duration> {
    std::iter::successors(Some(Duration::from_millis(1)), |delay| Some(*delay * 2))
        .take_while(move |delay| *delay * 2 <= total)
}

fn failure(action: impl std::fmt::Display, error: &io::Error) -> Error {
    let code = if error.kind() == io::ErrorKind::StorageFull { Code::StorageFull } else { Code::DaemonUnreachable };
    code.error(format!("cannot {action}: {error}"))
}
