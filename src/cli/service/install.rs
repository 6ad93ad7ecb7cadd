//! `vigil service install` and `uninstall`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use nix::unistd::{User, geteuid};
use serde::Serialize;

use super::units::{self, DAEMON, KEEPER, SOCKET};
use crate::api::{Code, Error, Result, Shutdown, Text};
use crate::cli::{Context, Outcome, output, text};
use crate::config::Config;
use crate::home::Home;
use crate::linux::cgroup::mount::Mount;
use crate::linux::cgroup::root;
use crate::linux::{socket, systemd};
use crate::start;
use crate::start::home_root::Owner;
use crate::start::manager::{self, Manager, NEEDRESTART_FILE, output_of};

const SYSTEM_ACCOUNT: &str = "vigil";
const SYSTEM_CONFIG: &str = "/etc/vigil/config.toml";
const SYSTEM_SOCKET: &str = "/run/vigil/vigil.sock";

/// The files that were written, or removed.
#[derive(Serialize)]
struct Changed {
    units: Vec<Text>,
}

pub async fn install(manager: Manager, cx: &Context) -> Outcome {
    require(manager)?;
    let binary = start::binary()?;
    let home = (manager == Manager::User).then(Home::find).transpose()?;
    let rendered = units::render(manager, &binary, &home.as_ref().map(variables).unwrap_or_default())?;
    match &home {
        Some(home) => vacate(home).await?,
        None => prepare_host(&binary)?,
    }
    let dir = unit_dir(manager)?;
    let units = rendered.iter().map(|(name, text)| write(&dir.join(name), text)).collect::<Result<_>>()?;
    let was_running = manager.systemctl(&["is-active", DAEMON]).is_ok();
    manager.systemctl(&["daemon-reload"])?;
    manager.systemctl(&["enable", "--now", SOCKET, DAEMON])?;
    if was_running {
        manager.systemctl(&["reload", DAEMON])?;
    }
    let lingering = home.as_ref().and_then(|_| manager::lingering_advice());
    let (age, network) =
        (manager.version().and_then(manager::age_warning), home.and_then(|home| home.network_warning()));
    [lingering, age, network].into_iter().flatten().for_each(output::note);
    cx.print(&Changed { units }, || {
        let done = format!("{DAEMON} runs, from the units in {}", text::escape(&dir.to_string_lossy()));
        match manager {
            Manager::User => done,
            Manager::System => format!(
                "{done}\nTo let a user in: usermod -aG {SYSTEM_ACCOUNT} USER\nTo use it: export VIGIL_SOCKET={SYSTEM_SOCKET}"
            ),
        }
    })
}

pub fn uninstall(manager: Manager, stop_agents: bool, cx: &Context) -> Outcome {
    require(manager)?;
    if !stop_agents && cgroup_of_unit(manager)?.is_some_and(|root| root::has_agents(&root)) {
        return Err(Code::AgentLive.error("the service has live agents; stop them first, or give --stop-agents"));
    }
    let is_known = |unit: &str| manager.systemctl(&["cat", unit]).is_ok();
    // The socket goes first, so that no caller starts the others again.
    for unit in [SOCKET, DAEMON, KEEPER].into_iter().filter(|unit| is_known(unit)) {
        manager.systemctl(&["disable", "--now", unit])?;
    }
    let dir = unit_dir(manager)?;
    let written: Vec<_> = units::ALL.iter().map(|unit| dir.join(unit)).filter(|file| file.exists()).collect();
    for file in &written {
        fs::remove_file(file).map_err(|error| failure("remove", file, &error))?;
    }
    if manager == Manager::User {
        fs::remove_file(start::service_link(&Home::find()?)).ok();
    }
    manager.systemctl(&["daemon-reload"])?;
    let changed = Changed { units: written.into_iter().map(Text::from).collect() };
    cx.print(&changed, || format!("{DAEMON} is stopped and disabled; its database and logs are kept"))
}

fn require(manager: Manager) -> Result<()> {
    let root = geteuid().is_root();
    match manager {
        _ if !systemd::is_booted() => Err(Code::Unsupported
            .error("systemd does not run this host; vigil needs no service here, and any command starts it")),
        Manager::System if !root => Err(Code::Forbidden.error("only root can change the system service; use sudo")),
        Manager::User if !manager.is_running() => Err(Manager::explain_absence().unwrap_or_else(|| {
            Code::Unsupported
                .error("no user manager runs for root; give --system, or run `loginctl enable-linger root`")
        })),
        Manager::System | Manager::User => Ok(()),
    }
}

fn unit_dir(manager: Manager) -> Result<PathBuf> {
    if manager == Manager::System {
        return Ok("/etc/systemd/system".into());
    }
    // The manager's own idea of the directory counts, and this shell's XDG_CONFIG_HOME may be another.
    let account = User::from_uid(geteuid()).ok().flatten().map(|user| user.dir.join(".config/systemd/user"));
    let searched = manager.systemctl(&["show", "--value", "--property=UnitPath"])?;
    let control = shlex::split(&searched).unwrap_or_default().into_iter().find(|dir| dir.ends_with("/user.control"));
    control
        .map(|dir| Path::new(&dir).with_extension(""))
        .or(account)
        .ok_or_else(|| Code::Invalid.error("this user has no home directory for units"))
}

/// What makes a user's service see the home, the settings and the programs that this shell sees.
fn variables(home: &Home) -> Vec<OsString> {
    let config = std::path::absolute(home.config()).unwrap_or_else(|_| home.config());
    let path = env::var_os("PATH").filter(|path| !path.is_empty());
    [("VIGIL_HOME=", Some(home.dir().into())), ("VIGIL_CONFIG=", Some(config.into())), ("PATH=", path)]
        .into_iter()
        .filter_map(|(name, value)| Some(OsString::from_iter([name.into(), value?])))
        .collect()
}

/// The cgroup of the keeper's unit, while that runs.
fn cgroup_of_unit(manager: Manager) -> Result<Option<PathBuf>> {
    let shown = manager.systemctl(&["show", "--value", "--property=ControlGroup", KEEPER])?;
    Ok(shown.trim_end().strip_prefix('/').and_then(|path| Some(Mount::find().ok()?.point.join(path))))
}

/// Ends a vigil that a command started in `home`. Agents cannot move into the service, so it must have none.
async fn vacate(home: &Home) -> Result<()> {
    Config::load(home)?;
    let (current, service) = (Owner::of(home.dir()).current(), cgroup_of_unit(Manager::User)?);
    if service.is_some() {
        let other = || Code::AgentBusy.error("the service runs for another home; run `vigil service uninstall` first");
        return (current == service).then_some(()).ok_or_else(other);
    }
    let Some(root) = current else { return Ok(()) };
    if root::has_agents(&root) {
        return Err(Code::AgentLive
            .error("live agents cannot move into the service; let them end, or run `vigil daemon stop --all`"));
    }
    if socket::connect(&home.keeper_socket()).is_ok() {
        start::daemon_from_keeper(home)?;
        super::stop_daemon(home, &Shutdown { all: true, host: true }).await?;
    }
    start::remove_cgroups(home, &root)
}

/// Makes the service's account, its settings and its exemption from needrestart, unless they exist.
fn prepare_host(binary: &Path) -> Result<()> {
    output_of(Command::new("systemd-sysusers").args(["--inline", units::ACCOUNT.trim_end()]))?;
    let account = User::from_name(SYSTEM_ACCOUNT).ok().flatten().filter(|account| !account.uid.is_root());
    let account = account.ok_or_else(|| Code::Invalid.error("the account `vigil` must exist, and must not be root"))?;
    output_of(Command::new(binary).arg("--version").uid(account.uid.as_raw()).gid(account.gid.as_raw())).map_err(|_| {
        Code::Forbidden.error(format!(
            "the user {SYSTEM_ACCOUNT} cannot execute {}; copy vigil and vigil-shell to /usr/local/bin, and install from there",
            binary.display()
        ))
    })?;
    if !Path::new(SYSTEM_CONFIG).exists() {
        write(SYSTEM_CONFIG.as_ref(), units::CONFIG)?;
    }
    // Also where needrestart is missing, since it may come later.
    if !Path::new(NEEDRESTART_FILE).exists() {
        write(NEEDRESTART_FILE.as_ref(), units::NEEDRESTART)?;
    }
    Ok(())
}

/// Whatever the caller's umask, the service's account must be able to read the file.
fn write(file: &Path, text: &str) -> Result<Text> {
    let umask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let written = file.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(file, text));
    rustix::process::umask(umask);
    written.map(|()| file.to_owned().into()).map_err(|error| failure("write", file, &error))
}

fn failure(verb: &str, file: &Path, error: &io::Error) -> Error {
    Code::Invalid.error(format!("cannot {verb} {}: {error}", file.display()))
}
