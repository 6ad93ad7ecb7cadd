//! Telling a hung keeper or daemon from a missing one, and saying what to do about it.

use std::io::{self, ErrorKind};
use std::time::Instant;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

use super::home_root::Owner;
use super::waiting::{self, SILENCE};
use crate::home::Home;
use crate::lifecycle::RunId;
use crate::linux::cgroup::{group, root};
use crate::protocol::channel::Channel;
use crate::protocol::keeper::{Notice, Request};

/// Sends a request that every version of the keeper answers at once, and gives the first notice that
/// comes. None means that the keeper stayed silent for [`SILENCE`].
pub(super) fn ping(keeper: &mut Channel) -> io::Result<Option<Notice>> {
    keeper.send(&Request::Sync { call: 0, run: RunId(0) }, &[], &[])?;
    Ok(keeper.receive_by(Instant::now() + SILENCE)?.map(|frame| frame.message))
}

/// Whether something listens on `keeper.sock` and does not answer. Blocks for up to twice [`SILENCE`].
pub fn keeper_hangs(home: &Home) -> bool {
    match waiting::connect(&home.keeper_socket()).and_then(Channel::new) {
        Ok(mut keeper) => matches!(ping(&mut keeper), Ok(None)),
        Err(error) => error.kind() == ErrorKind::WouldBlock,
    }
}

/// Whether the daemon has left so many connections unaccepted that one more would block.
pub fn daemon_backlog_is_full(home: &Home) -> bool {
    waiting::connect(&home.socket()).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

/// Names the hung keeper, with the remedy after a semicolon.
pub fn keeper_advice(home: &Home) -> String {
    // The socket's credentials are those of whoever started the keeper, so only the cgroup can say.
    advice("keeper", pid_in(home, root::KEEPER), "agents go on, and it is replaced")
}

/// Names the hung daemon, with the remedy after a semicolon.
pub fn daemon_advice(home: Option<&Home>) -> String {
    // A daemon in the foreground is outside the cgroup. It made the socket, unless systemd did.
    let listener = |home: &Home| {
        let credentials = getsockopt(&waiting::connect(&home.socket()).ok()?, PeerCredentials).ok()?;
        let pid = u32::try_from(credentials.pid()).ok()?;
        std::fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "vigil\n").then_some(pid)
    };
    let pid = home.and_then(|home| listener(home).or_else(|| pid_in(home, root::DAEMON)));
    advice("daemon", pid, "nothing is lost, and it is replaced")
}

fn pid_in(home: &Home, part: &str) -> Option<u32> {
    let cgroup = Owner::of(home.dir()).current()?.join(part);
    // Any other process there is its child.
    group::pids_below(&cgroup).ok()?.into_iter().filter(|pid| *pid > 0).min()
}

fn advice(role: &str, pid: Option<u32>, after_kill: &str) -> String {
    let (named, pid) = pid.map_or((String::new(), "PID".into()), |pid| (format!(", pid {pid},"), pid.to_string()));
    format!(
        "the {role}{named} does not answer; if it is stopped, run `kill -CONT {pid}`, \
         and otherwise `kill -KILL {pid}`: {after_kill}"
    )
}
