//! Putting back what was removed from the home while the daemon runs: its socket, its lock and its database.
//!
//! The keeper is told to see to its own. Directories of logs and FIFOs are made again by whatever next needs them.

use std::fs::DirBuilder;
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::runtime::Runtime;
use super::server::Server;
use super::shared::Daemon;
use super::{failed, upgrade};
use crate::api::{Code, Result};
use crate::backoff::Backoff;
use crate::home::Home;
use crate::linux::cgroup::root;
use crate::linux::socket;
use crate::start;
use crate::start::home_root::Owner;
use crate::store::backup::{self, Draft};

/// Lets an `rm -r` finish. It would fail on a directory in which a file had come back.
const SETTLE: Duration = Duration::from_millis(100);

pub async fn look_after(daemon: Arc<Daemon>, server: Arc<Server>) {
    tokio::select! {
        biased;
        // A daemon that leaves removes its socket on purpose.
        () = daemon.left() => {}
        () = watch(&daemon, &server) => {}
    }
}

/// Returns once the home is no longer this daemon's.
async fn watch(daemon: &Daemon, server: &Arc<Server>) {
    let (home, removals) = daemon.peek(|runtime| (runtime.home.clone(), runtime.watch.removals.clone()));
    let mut is_whole = daemon.change(|runtime| runtime.watch.home(home.dir())).is_ok() && home.socket().exists();
    let mut backoff = Backoff::between(SETTLE, Duration::from_secs(30));
    loop {
        if is_whole {
            removals.notified().await;
            backoff.reset();
        }
        backoff.pause().await;
        if is_reset(daemon, &home) {
            return tracing::info!("the home was deleted, and the next command starts afresh");
        }
        match mend(daemon, server, &home).await {
            Ok(()) => is_whole = true,
            Err(error) if error.code == Code::AgentBusy => return tracing::error!("{error}"),
            Err(error) => {
                tracing::warn!(%error, "cannot look after the home's files, and will try again");
                is_whole = false;
            }
        }
    }
}

/// Deleting the whole home of an idle vigil is how a user starts over. A service has no next command to replace it.
fn is_reset(daemon: &Daemon, home: &Home) -> bool {
    let status = daemon.peek(Runtime::status);
    status.live_runs == 0
        && is_missing(&home.database())
        && Owner::of(home.dir()).has_forgotten(status.cgroup_root.as_ref())
        && std::env::var_os(start::KEEPER_UNIT).is_none()
}

fn is_missing(file: &Path) -> bool {
    matches!(file.try_exists(), Ok(false))
}

async fn mend(daemon: &Daemon, server: &Arc<Server>, home: &Home) -> Result<()> {
    // What is above the home is not vigil's to put back.
    match DirBuilder::new().mode(0o700).create(home.dir()) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(failed("make the home")(error)),
        _ => {}
    }
    let watched = daemon.change(|runtime| runtime.watch.home(home.dir()));
    home.keep_lock("daemon", &mut daemon.lock_and_socket.lock())?;
    root::nudge(daemon.peek(Runtime::status).cgroup_root.as_ref(), root::KEEPER);
    if is_missing(&home.socket()) {
        tracing::warn!("vigil.sock was removed; listening on a new one");
        let listener = socket::listen(&home.socket()).and_then(|listener| server.listen(&listener).map(|()| listener));
        let listener = listener.inspect_err(|_| drop(std::fs::remove_file(home.socket())));
        *daemon.lock_and_socket.listener() = listener.map_err(failed("listen on vigil.sock"))?;
    }
    let database = home.database();
    let has_lost = backup::files_of(&database).any(|file| is_missing(&file));
    if has_lost || daemon.peek(|runtime| runtime.commits.journal.was_removed()) {
        tracing::warn!("a file of the database was removed; writing it out again");
        // SQLite goes on with the files that it has open, so nothing is lost yet. Only a new start opens new ones.
        match upgrade::start_over(daemon, |runtime| if has_lost { write_out(runtime) } else { Ok(()) }).await? {}
    }
    watched.map_err(failed("watch the home"))
}

fn write_out(runtime: &Runtime) -> Result<()> {
    let draft = Draft::of(&runtime.home.database())?;
    runtime.commits.store.copy_into(&draft)?;
    draft.publish()
}
