//! `vigil service`: installing the systemd units, and the steps that those units run.

mod install;
mod units;

use rustix::event::{PollFd, PollFlags, poll};

use super::{Context, Outcome, status};
use crate::api::{Code, Result, Shutdown};
use crate::client::Client;
use crate::home::Home;
use crate::linux::cgroup::root;
use crate::linux::pidfd::Pidfd;
use crate::start::home_root::Owner;
use crate::start::{self, manager::Manager};

/// Install or remove the systemd service
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  vigil service install\n  sudo vigil service install --system")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Write, enable and start the units; if they run already, move them to this binary
    Install(Scope),
    /// Stop, disable and remove the units, and keep the database and the logs
    Uninstall {
        #[command(flatten)]
        scope: Scope,
        /// Stop the agents that are alive, instead of refusing
        #[arg(long)]
        stop_agents: bool,
    },
    /// The keeper unit's `ExecStop=`.
    #[command(hide = true)]
    Shutdown,
    /// The keeper unit's `ExecReload=`.
    #[command(hide = true)]
    Rescue,
    /// The daemon unit's `ExecStartPre=`.
    #[command(hide = true)]
    TakeOver,
}

#[derive(Debug, clap::Args)]
struct Scope {
    /// The service of the whole host, which runs agents as the user `vigil`, and not your own
    #[arg(long)]
    system: bool,
}

impl Scope {
    fn manager(&self) -> Manager {
        if self.system { Manager::System } else { Manager::User }
    }
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let step = match args.action {
        Action::Install(scope) => return install::install(scope.manager(), cx).await,
        Action::Uninstall { scope, stop_agents } => return install::uninstall(scope.manager(), stop_agents, cx),
        Action::Shutdown => shut_down(&Home::find()?).await,
        Action::Rescue => start::rescue(&Home::find()?),
        Action::TakeOver => take_over(&Home::find()?).await,
    };
    step.map(|()| status::SUCCESS)
}

/// Ends every agent of this unit in order. `vigil.service` has stopped by now, so the keeper starts a daemon for it.
async fn shut_down(home: &Home) -> Result<()> {
    // systemd also runs this after the unit has ended by itself, when the home may be in a new one.
    let unit = start::unit_dir()?;
    let in_use = root::has_agents(&unit) || root::is_populated(&unit.join(root::KEEPER));
    if !in_use || Owner::of(home.dir()).current().is_some_and(|current| current != unit) {
        return Ok(());
    }
    start::rescue(home)?;
    start::daemon_from_keeper(home)?;
    stop_daemon(home, &Shutdown { all: true, host: true }).await
}

async fn take_over(home: &Home) -> Result<()> {
    match stop_daemon(home, &Shutdown::default()).await {
        Err(error) if error.code == Code::DaemonUnreachable => Ok(()),
        result => result,
    }
}

/// Returns once the processes that `shutdown` ends have exited.
pub(super) async fn stop_daemon(home: &Home, shutdown: &Shutdown) -> Result<()> {
    let failed = |error: std::io::Error| Code::Internal.error(format!("cannot wait for vigil to exit: {error}"));
    let client = Client::at_socket(home.socket());
    let status = client.status().await?;
    let pids = [Some(status.daemon_pid), status.keeper_pid.filter(|_| shutdown.all)];
    let leaving: Vec<_> = pids.into_iter().flatten().map(Pidfd::open).collect::<Result<_, _>>().map_err(failed)?;
    client.stop_daemon(shutdown).await?;
    for process in leaving.iter().flatten() {
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(process, PollFlags::IN)], None))
            .map_err(|errno| failed(errno.into()))?;
    }
    Ok(())
}
