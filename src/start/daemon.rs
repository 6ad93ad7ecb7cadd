//! Having a daemon started: by systemd, by the keeper, or from here while the keeper hangs.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use super::home_root::Owner;
use super::waiting::{self, SILENCE, tries};
use super::{hung, keeper, program, remove_cgroups, service_link};
use crate::api::{Code, Result};
use crate::diagnostics;
use crate::home::Home;
use crate::linux::cgroup::root;
use crate::linux::{reexec, spawn};
use crate::protocol::channel::Channel;
use crate::protocol::keeper::{Notice, Request};

/// How many keepers may leave without a word, and how many daemons that were started from here may exit.
const ATTEMPTS: usize = 5;
/// How long a daemon may take to recover and answer.
const RECOVERY: Duration = Duration::from_secs(120);
/// How long a daemon that was started from here may take to listen.
const LISTENING: Duration = Duration::from_secs(30);

/// How long a command that cannot start a daemon itself waits for a silent keeper, which may only be slow.
const SILENT_KEEPER: Duration = Duration::from_secs(10);

/// What came of asking a keeper for a daemon.
enum Answer {
    Started,
    Failed(String),
    /// The keeper gave no sign of life.
    Hung,
    /// The keeper answers, and its daemon was not ready by the deadline.
    Late,
    /// The keeper answered and then closed the connection, as it does near its descriptor limit.
    Dismissed,
}

/// Has a daemon started unless one is there, and returns once it takes requests. Blocks.
pub fn daemon(home: &Home) -> Result<()> {
    if wake_service(home).is_ok() { Ok(()) } else { daemon_from_keeper(home) }
}

/// As [`daemon`], but never through `vigil.socket`, which starts nothing while the host goes down.
pub fn daemon_from_keeper(home: &Home) -> Result<()> {
    let (since, mut silent_exits) = (Instant::now(), 0);
    for () in tries(RECOVERY) {
        let answer = match keeper(home) {
            Ok(keeper) => ask(keeper, since + RECOVERY),
            Err(_) if hung::keeper_hangs(home) => Ok(Answer::Hung),
            Err(error) => return Err(error),
        };
        match answer {
            Ok(Answer::Started) => return Ok(()),
            // Another daemon, such as one in the foreground, may have won.
            Ok(Answer::Failed(_) | Answer::Hung | Answer::Dismissed) if is_listening(home) => return Ok(()),
            Ok(Answer::Failed(reason)) => {
                clear_failed_start(home);
                let reason = reason.trim().trim_start_matches("vigil: ");
                return Err(Code::DaemonUnreachable.error(format!("the daemon cannot start: {reason}")));
            }
            Ok(Answer::Hung) => match without_keeper(home) {
                Err(_) if since.elapsed() < SILENT_KEEPER => {}
                result => return result,
            },
            Ok(Answer::Late | Answer::Dismissed) => {}
            // This happens when the keeper was exiting as we connected.
            Err(error) => {
                tracing::debug!(%error, "the keeper left without an answer");
                silent_exits += 1;
            }
        }
        if silent_exits == ATTEMPTS {
            let message = format!("the keeper keeps exiting as it starts; {}", see_log(home));
            return Err(Code::DaemonUnreachable.error(message));
        }
    }
    Err(Code::DaemonUnreachable.error(hung::daemon_advice(Some(home))))
}

fn see_log(home: &Home) -> String {
    format!("see {} or `journalctl -t vigil`", diagnostics::file(home).display())
}

fn is_listening(home: &Home) -> bool {
    waiting::connect(&home.socket()).is_ok()
}

/// A keeper that never had a daemon leaves now, and cannot remove the cgroup that it is in.
fn clear_failed_start(home: &Home) {
    let Some(root) = Owner::of(home.dir()).current().filter(|root| !root::has_agents(root)) else { return };
    if root::empties(&root, Duration::from_millis(300)) {
        remove_cgroups(home, &root).ok();
    }
}

fn ask(keeper: UnixStream, deadline: Instant) -> io::Result<Answer> {
    let mut keeper = Channel::new(keeper)?;
    // A request that was left with a hung keeper would start a daemon whenever that went on, wanted or not.
    if hung::ping(&mut keeper)?.is_none() {
        return Ok(Answer::Hung);
    }
    Ok(await_start(&mut keeper, deadline).unwrap_or(Answer::Dismissed))
}

fn await_start(keeper: &mut Channel, deadline: Instant) -> io::Result<Answer> {
    // A sandboxed caller's binary must not become everyone's daemon. Given none, the keeper runs its own.
    let binary = if program::is_confined() { None } else { reexec::own_binary().ok() };
    let fds: Vec<_> = binary.iter().map(AsFd::as_fd).collect();
    keeper.send(&Request::StartDaemon { env: program::settings() }, &[], &fds)?;
    while Instant::now() < deadline {
        let notice = match keeper.receive_by(Instant::now() + SILENCE / 2)? {
            Some(frame) => Some(frame.message),
            None => hung::ping(keeper)?,
        };
        match notice {
            Some(Notice::DaemonStarted { error }) => return Ok(error.map_or(Answer::Started, Answer::Failed)),
            Some(_) => {}
            None => return Ok(Answer::Hung),
        }
    }
    Ok(Answer::Late)
}

/// Starts the daemon as the keeper would. If the keeper goes on and starts one too, the later of the two
/// finds the daemon's lock taken and exits.
fn without_keeper(home: &Home) -> Result<()> {
    let refusal = |why: &dyn std::fmt::Display| {
        Code::DaemonUnreachable.error(format!("no daemon runs ({why}), and {}", hung::keeper_advice(home)))
    };
    if program::is_confined() {
        return Err(refusal(&"a sandboxed agent cannot start one"));
    }
    let root = Owner::of(home.dir()).current().ok_or_else(|| refusal(&"the home's cgroup is not known"))?;
    if root::is_unit(&root) && service_link(home).exists() {
        return Err(refusal(&"systemd has not started it"));
    }
    let _starting = keeper::start_lock(home).map_err(|error| refusal(&error.message))?;
    let mut starts = 0;
    for () in tries(LISTENING) {
        if is_listening(home) {
            return Ok(());
        }
        if !root::is_populated(&root.join(root::DAEMON)) {
            if starts == ATTEMPTS {
                break;
            }
            starts += 1;
            spawn_daemon(home, &root).map_err(|error| refusal(&error))?;
        }
    }
    Err(refusal(&format_args!("it does not start: {}", see_log(home))))
}

fn spawn_daemon(home: &Home, root: &Path) -> io::Result<()> {
    let (binary, cgroup) = (reexec::own_binary()?, root::fresh(root, root::DAEMON)?);
    let args = ["daemon".as_ref(), "run".as_ref()];
    program::Start { home, binary, args: &args, cgroup, claim: None }.with(spawn::own_detached)
}

/// Has systemd start the daemon, which takes no privilege this way. The first byte of any answer shows that it serves.
fn wake_service(home: &Home) -> io::Result<()> {
    let mut service = waiting::connect(&service_link(home))?;
    service.set_read_timeout(Some(RECOVERY))?;
    service.write_all(b"GET /v1/daemon HTTP/1.1\r\nHost: vigil\r\nConnection: close\r\n\r\n")?;
    service.read_exact(&mut [0])?;
    waiting::connect(&home.socket()).map(drop)
}
