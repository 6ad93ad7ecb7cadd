//! `vigil daemon`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::json;
use tokio::io::Interest;
use tokio::time::timeout;

use super::{Context, Outcome, backup, block_on, output, restore, status, table, text};
use crate::api::{Code, Error, Result, Shutdown, Status, Upgrade};
use crate::backoff::Backoff;
use crate::client::Client;
use crate::home::Home;
use crate::linux::cgroup::root;
use crate::linux::pidfd::Pidfd;
use crate::linux::{reactor, socket};
use crate::start::home_root::Owner;
use crate::start::init::{Ending, Init};
use crate::start::{self, hung};

/// How long vigil's processes get to exit, or to come back, once they have agreed to.
pub(super) const HANDOVER: Duration = Duration::from_secs(60);
/// How long a daemon may take to give its status before it counts as hung.
const SILENCE: Duration = Duration::from_secs(10);

/// Start, stop, upgrade, back up or ask about vigil itself
///
/// The first command that needs the daemon starts it, so none of this is needed to begin.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  vigil daemon status\n  vigil daemon upgrade\n  vigil daemon stop --all")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Be the daemon, in the foreground
    #[command(after_help = "Examples:\n  vigil --home /srv/agents daemon run\n  vigil daemon run --init")]
    Run {
        /// Be a container's first process: arrange its cgroups, reap orphans, and on TERM give agents their grace
        #[arg(long)]
        init: bool,
    },
    /// Start the daemon unless it is there, and return once it has recovered
    #[command(after_help = "Examples:\n  vigil daemon start")]
    Start,
    /// Stop the daemon, and leave the agents running
    #[command(after_help = "Examples:\n  vigil daemon stop\n  vigil daemon stop --all")]
    Stop {
        /// End every agent and the keeper too, and remove the cgroups
        #[arg(long)]
        all: bool,
    },
    /// Show the daemon and the keeper; fails if there is no daemon, and starts none
    #[command(after_help = "Examples:\n  vigil daemon status --json | jq .daemon_pid")]
    Status,
    /// Move the daemon and the keeper to this binary, while the agents run on
    #[command(after_help = "Examples:\n  cargo install --locked --path . && vigil daemon upgrade")]
    Upgrade {
        /// Move them to this file instead
        #[arg(long, value_name = "FILE")]
        binary: Option<PathBuf>,
    },
    /// Copy the database to a file, while vigil goes on working
    ///
    /// The copy is of one moment, and only you can read it, since it holds agents' environments. Logs are not in it.
    #[command(after_help = "Examples:\n  vigil daemon backup ~/vigil-backup.db")]
    Backup {
        /// The new file, or an earlier backup to replace
        file: PathBuf,
    },
    /// Put a backup in the database's place, while the agents run on
    ///
    /// Live agents that it lacks are adopted. The database that it replaces is kept as vigil.db.before-restore.
    #[command(after_help = "Examples:\n  vigil daemon restore ~/vigil-backup.db")]
    Restore {
        /// A file that `vigil daemon backup` wrote
        file: PathBuf,
    },
}

#[inline(never)]
pub fn run(args: Args, cx: &Context) -> Outcome {
    match args.action {
        Action::Run { init: true } => be_init(Home::find()?),
        Action::Run { init: false } => crate::daemon::run(Home::find()?).map(|()| status::SUCCESS),
        Action::Start => {
            let client = cx.client()?;
            client.home().map(start::daemon).transpose()?;
            client.home().filter(|_| !cx.json).and_then(Home::network_warning).into_iter().for_each(output::note);
            block_on(async {
                if client.inheritance().await.is_ok_and(|found| found.replaceable) {
                    client.renew().await?;
                }
                show(cx, &client).await
            })
        }
        Action::Stop { all } => block_on(stop(cx, all)),
        Action::Status => block_on(show(cx, &cx.client()?)),
        Action::Upgrade { binary } => block_on(upgrade(cx, binary)),
        Action::Backup { file } => block_on(backup::run(&file, cx)),
        Action::Restore { file } => block_on(restore::run(&file, cx)),
    }
}

fn be_init(home: Home) -> Outcome {
    let init = Init::begin(home.clone())?;
    output::note(format_args!("ready; the log is {}", crate::diagnostics::file(&home).display()));
    if init.serve() == Ending::Stopped {
        return Ok(status::SUCCESS);
    }
    // Only a daemon can end agents on the record.
    start::daemon(&home)?;
    let shutdown = Shutdown { all: true, host: true };
    block_on(async { super::service::stop_daemon(&home, &shutdown).await.map(|()| status::SUCCESS) })
}

async fn show(cx: &Context, client: &Client) -> Outcome {
    print(cx, &status_unless_hung(client).await.ok_or_else(|| daemon_hangs(client))??)
}

/// The daemon's answer, or none if it takes a connection and then says nothing.
pub(super) async fn status_unless_hung(client: &Client) -> Option<Result<Status>> {
    match client.home() {
        Some(home) if hung::daemon_backlog_is_full(home) => None,
        Some(_) => timeout(SILENCE, client.status()).await.ok(),
        // ssh may have to connect first, and may ask for a password.
        None => timeout(HANDOVER, client.status()).await.ok(),
    }
}

pub(super) fn daemon_hangs(client: &Client) -> Error {
    Code::DaemonUnreachable.error(hung::daemon_advice(client.home()))
}

/// Only the keeper can end itself, and reap the agents.
fn require_keeper(client: &Client) -> Result<()> {
    let hung = client.home().filter(|home| hung::keeper_hangs(home));
    hung.map_or(Ok(()), |home| Err(Code::KeeperUnreachable.error(hung::keeper_advice(home))))
}

/// Returns only once a process that a stop needs has hung. The stop itself lasts as long as the agents' graces.
async fn until_hung(client: &Client, all: bool) -> Result<Status> {
    loop {
        tokio::time::sleep(SILENCE).await;
        status_unless_hung(client).await.ok_or_else(|| daemon_hangs(client))?.ok();
        if all {
            require_keeper(client)?;
        }
    }
}

fn print(cx: &Context, status: &Status) -> Outcome {
    let keeper = match (status.keeper_pid, &status.keeper_version) {
        (Some(pid), Some(version)) => format!("pid {pid}, version {version}"),
        _ => "being replaced, or hung; `vigil doctor` says which".to_owned(),
    };
    let differs = format!("version {}; `vigil daemon upgrade` moves both processes to it", crate::VERSION);
    cx.print(status, || {
        table::fields([
            ("daemon", format!("pid {}, version {}", status.daemon_pid, status.version).into()),
            ("keeper", keeper.into()),
            ("this binary", (status.version != crate::VERSION).then_some(differs).into()),
            ("started", text::relative(status.started_at, text::now()).into()),
            ("live runs", status.live_runs.to_string().into()),
            ("last event", format!("{}:{}", status.epoch, status.seq).into()),
            ("home", text::plain(&status.home).into()),
            ("cgroup root", text::plain(&status.cgroup_root).into()),
            ("durability", status.durability.as_str().into()),
            ("storage error", status.storage_error.as_deref().into()),
            ("keeper error", status.keeper_error.as_deref().into()),
        ])
    })
}

/// The daemon's answer, or the error of there being none. One that holds the home's lock is there, with or without a
/// socket: it is starting, or is about to put its socket back.
async fn status_once_listening(client: &Client) -> Result<Result<Status>> {
    let (deadline, mut backoff) = (Instant::now() + SILENCE, Backoff::default());
    loop {
        let answer = status_unless_hung(client).await.ok_or_else(|| daemon_hangs(client))?;
        let is_absent = answer.as_ref().is_err_and(|error| error.code == Code::DaemonUnreachable);
        match client.home().filter(|home| is_absent && start::has_daemon(home)) {
            None => return Ok(answer),
            Some(_) if Instant::now() > deadline => return Err(daemon_hangs(client)),
            Some(_) => backoff.pause().await,
        }
    }
}

async fn stop(cx: &Context, all: bool) -> Outcome {
    let client = cx.client()?;
    if all {
        require_keeper(&client)?;
    }
    // Agents outlive both processes, and only a daemon can end them on the record.
    let used = |home: &Home| {
        let has_processes = Owner::of(home.dir()).known_root().is_some_and(|root| root::is_populated(&root));
        has_processes || home.database().exists() || !socket::is_deserted(&home.keeper_socket())
    };
    // Behind a socket of another's, nothing tells whether agents are left.
    let needs_daemon = all && client.home().is_none_or(used);
    client.home().filter(|_| needs_daemon).map(start::daemon).transpose()?;
    match status_once_listening(&client).await? {
        Err(error) if error.code == Code::DaemonUnreachable && !needs_daemon => {
            return cx.print(&json!({ "stopped": false }), || "no daemon is running");
        }
        answer => answer?,
    };
    let shutdown = Shutdown { all, host: false };
    let last = tokio::select! {
        biased;
        last = client.stop_daemon(&shutdown) => last?,
        hung = until_hung(&client, all) => hung?,
    };
    await_exit("daemon", last.daemon_pid).await?;
    if all {
        if let Some(keeper) = last.keeper_pid {
            await_exit("keeper", keeper).await?;
        }
        client.home().map(|home| start::remove_cgroups(home, last.cgroup_root.as_ref())).transpose()?;
    }
    let left = if all { 0 } else { last.live_runs };
    cx.print(&json!({ "stopped": true, "live_runs": left }), || match left {
        _ if all => "stopped every agent, the daemon and the keeper".to_owned(),
        0 => "stopped the daemon".to_owned(),
        _ => format!("stopped the daemon, and left {} going", text::count(left, "run")),
    })
}

async fn await_exit(role: &str, pid: u32) -> Result<()> {
    let exit = async {
        if let Some(process) = Pidfd::open(pid)? {
            reactor::register(&process, Interest::READABLE)?.readable().await?.retain_ready();
        }
        Ok::<_, std::io::Error>(())
    };
    let Ok(watched) = timeout(HANDOVER, exit).await else {
        return Err(Code::StillStopping.error(format!("the {role}, pid {pid}, agreed to stop and has not exited")));
    };
    watched.map_err(|error| Code::Internal.error(format!("cannot watch the {role}, pid {pid}: {error}")))
}

async fn upgrade(cx: &Context, binary: Option<PathBuf>) -> Outcome {
    let binary = binary.map_or_else(std::env::current_exe, std::path::absolute);
    let binary = binary.map_err(|error| Code::Invalid.error(format!("cannot find the new binary: {error}")))?;
    let client = cx.client()?;
    let before = status_unless_hung(&client).await.ok_or_else(|| daemon_hangs(&client))??;
    match client.upgrade_daemon(&Upgrade { binary: binary.into() }).await {
        Err(error) if error.code != Code::DaemonUnreachable => return Err(error),
        _ => {}
    }
    let late = "the daemon has not come back from its upgrade; agents are unharmed, and `vigil doctor` may say why";
    let after = timeout(HANDOVER, successor(&client, &before)).await;
    print(cx, &after.map_err(|_| Code::DaemonUnreachable.error(late))?)
}

/// The status of the daemon that follows `old`, once that has a keeper.
async fn successor(client: &Client, old: &Status) -> Status {
    let mut backoff = Backoff::default();
    loop {
        match client.status().await {
            Ok(status) if status.epoch != old.epoch && status.keeper_pid.is_some() => return status,
            _ => backoff.pause().await,
        }
    }
}
