//! Asking a systemd manager for things, through its own commands.

use std::env;
use std::fmt::Write;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::unistd::{User, geteuid};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, memfd_create};

use super::home_root::Owner;
use super::{failure, program};
use crate::api::{Code, Error, Result};
use crate::home::Home;
use crate::linux::pidfd::Pidfd;
use crate::linux::systemd;

/// How long systemd may take to answer a question, and to carry out a job. Stopping the keeper's unit may take 5 min.
const QUESTION: Duration = Duration::from_secs(20);
const JOB: Duration = Duration::from_secs(7 * 60);

/// The settings that a transient unit shares with `vigil-keeper.service`, which says why each is there.
pub const KEEPER_SETTINGS: [&str; 8] = [
    "Type=notify",
    "Delegate=yes",
    "ExitType=cgroup",
    "OOMPolicy=continue",
    "SuccessExitStatus=SIGKILL SIGABRT SIGSEGV SIGBUS",
    "TasksMax=infinity",
    "KillMode=mixed",
    "TimeoutStopSec=5min",
];

/// The first systemd that has `ExitType=`. An earlier one ignores it in a file, and refuses it in a transient unit.
const EXIT_TYPE_SINCE: u32 = 250;
/// Keeps needrestart from the units that hold agents.
pub const NEEDRESTART_FILE: &str = "/etc/needrestart/conf.d/vigil.conf";

/// One of systemd's service managers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manager {
    System,
    User,
}

impl Manager {
    /// The manager that would give this user a unit, if it runs.
    pub fn running() -> Option<Self> {
        let manager = if geteuid().is_root() { Self::System } else { Self::User };
        manager.is_running().then_some(manager)
    }

    pub fn is_running(self) -> bool {
        systemd::is_booted() && (self == Self::System || runtime_dir().join("systemd/private").exists())
    }

    /// On a systemd host, what gives a user who has no manager one.
    pub fn explain_absence() -> Option<Error> {
        (systemd::is_booted() && !geteuid().is_root()).then(|| {
            let user = user_name();
            Code::Unsupported.error(format!(
                "vigil needs a cgroup from systemd, but no user manager runs for {user}; \
                 log in as {user}, or run `sudo loginctl enable-linger {user}`"
            ))
        })
    }

    fn command(self, tool: &str) -> Command {
        // The caller's PATH may be empty, or lead to anything.
        let mut command = Command::new(tool);
        command.env_clear().env("PATH", "/usr/bin:/bin:/run/current-system/sw/bin").stdin(Stdio::null());
        if self == Self::User {
            let places = ["HOME", "XDG_CONFIG_HOME"].into_iter().filter_map(|name| Some((name, env::var_os(name)?)));
            command.arg("--user").env("XDG_RUNTIME_DIR", runtime_dir()).envs(places);
        }
        command
    }

    /// Runs `systemctl`, and gives what it printed.
    pub fn systemctl(self, arguments: &[&str]) -> Result<String> {
        let limit = if matches!(arguments, ["show" | "cat" | "is-active" | "--version", ..]) { QUESTION } else { JOB };
        output_within(limit, self.command("systemctl").args(arguments))
    }

    pub fn version(self) -> Option<u32> {
        self.systemctl(&["--version"]).ok()?.split_whitespace().nth(1)?.parse().ok()
    }

    /// Starts the stub in a delegated unit that lasts as long as anything is in it. Returns once it listens.
    pub(super) fn start_transient(self, home: &Home) -> Result<()> {
        let binary = program::binary()?;
        let exec = |verb| format!("{} service {verb}", quote(&binary));
        let mut command = self.command("systemd-run");
        // The last unit of this home may still be on its way out, so the name is a new one.
        command.arg(format!("--unit=vigil-{}-{:04x}", Owner::of(home.dir()).tag(), crate::random::bits() as u16));
        command.args(["--quiet", "--collect", "--description=vigil's agents", "--working-directory=/"]);
        let is_old = self.version().is_some_and(|version| version < EXIT_TYPE_SINCE);
        let known = KEEPER_SETTINGS.into_iter().filter(|setting| !(is_old && setting.starts_with("ExitType=")));
        // needrestart passes over a unit that refuses to be stopped by hand. A shutdown still stops it.
        let guard = (self == Self::System && needrestart_is_untold()).then_some("RefuseManualStop=yes");
        command.args(known.chain(guard).map(|setting| format!("--property={setting}")));
        command.arg(format!("--property=ExecReload={}", exec("rescue")));
        command.arg(format!("--property=ExecStop={}", exec("shutdown")));
        for assignment in program::assignments(home) {
            command.arg("--setenv").arg(assignment);
        }
        output_of(command.arg(&binary).args(["keeper", "--stub"])).map(drop)
    }

    /// Has a new stub started in the unit whose cgroup is `root`.
    pub(super) fn rescue(root: &Path) -> Result<()> {
        let unit = root.file_name().unwrap_or_default().to_string_lossy();
        let manager = if is_users(root) { Self::User } else { Self::System };
        manager.systemctl(&["--no-ask-password", "reload", &unit]).map(drop).map_err(|error| {
            let command = if is_users(root) { "systemctl --user" } else { "sudo systemctl" };
            Code::DaemonUnreachable
                .error(format!("{unit} has agents but no keeper ({error}); run `{command} reload {unit}`"))
        })
    }
}

/// Whether `cgroup` is below this user's manager.
fn is_users(cgroup: &Path) -> bool {
    let manager = format!("user@{}.service", geteuid());
    cgroup.iter().any(|part| part == manager.as_str())
}

/// Runs `command`, and fails with its own complaint.
pub fn output_of(command: &mut Command) -> Result<String> {
    output_within(JOB, command)
}

fn output_within(limit: Duration, command: &mut Command) -> Result<String> {
    let tool = command.get_program().to_string_lossy().into_owned();
    match run_within(limit, command).map_err(|error| failure(format!("run {tool}"), &error))? {
        (true, output) => Ok(output),
        (false, complaint) => Err(Code::Unsupported.error(format!("{tool} failed: {}", complaint.trim()))),
    }
}

/// Whether `command` succeeded, with its stdout if so and its stderr if not. It is killed after `limit`.
fn run_within(limit: Duration, command: &mut Command) -> io::Result<(bool, String)> {
    let file = || memfd_create("vigil-output", MemfdFlags::CLOEXEC).map(File::from);
    let (stdout, stderr) = (file()?, file()?);
    let mut child = command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?).spawn()?;
    let ended = Pidfd::open(child.id()).and_then(|pidfd| {
        let (Some(pidfd), limit) = (pidfd, limit.try_into().ok()) else { return Ok(()) };
        match rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], limit.as_ref()))? {
            0 => Err(io::Error::new(io::ErrorKind::TimedOut, "it hangs; see `systemctl list-jobs`")),
            _ => Ok(()),
        }
    });
    if ended.is_err() {
        child.kill()?;
    }
    let succeeded = child.wait()?.success();
    ended?;
    let (mut file, mut bytes) = (if succeeded { stdout } else { stderr }, Vec::new());
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok((succeeded, String::from_utf8_lossy(&bytes).into_owned()))
}

/// One word of a unit's setting, whatever bytes it has. In a unit file, `%` must be doubled too.
pub fn quote(word: impl AsRef<std::ffi::OsStr>) -> String {
    let mut quoted = String::from('"');
    for byte in word.as_ref().as_bytes() {
        match byte {
            b'"' | b'\\' | ..b' ' | 0x7f.. => write!(quoted, "\\x{byte:02x}").unwrap_or_default(),
            _ => quoted.push(char::from(*byte)),
        }
    }
    quoted + "\""
}

/// Where the user's manager listens, also after `su` or in an emptied environment.
pub fn runtime_dir() -> PathBuf {
    let usual = PathBuf::from(format!("/run/user/{}", geteuid()));
    env::var_os("XDG_RUNTIME_DIR").filter(|_| !usual.join("systemd").exists()).map_or(usual, PathBuf::from)
}

fn user_name() -> String {
    User::from_uid(geteuid()).ok().flatten().map_or_else(|| geteuid().to_string(), |user| user.name)
}

/// What to tell a user whose manager stops, with all that is in it, at their last logout.
pub fn lingering_advice() -> Option<String> {
    let user = user_name();
    (!Path::new("/var/lib/systemd/linger").join(&user).exists())
        .then(|| format!("lingering is off, so agents end when {user} logs out; run `loginctl enable-linger {user}`"))
}

/// What to tell the user of a systemd that ends a unit with its main process.
pub fn age_warning(version: u32) -> Option<String> {
    (version < EXIT_TYPE_SINCE).then(|| {
        format!(
            "under systemd {version}, killing the process `vigil keeper --stub` stops every agent; \
             leave that process alone, or use systemd {EXIT_TYPE_SINCE} or later"
        )
    })
}

/// Whether needrestart is installed, and has not been told to leave the agents' units alone.
pub fn needrestart_is_untold() -> bool {
    Path::new("/usr/sbin/needrestart").exists() && !Path::new(NEEDRESTART_FILE).exists()
}

/// A warning for a run in `cgroup`, if a logout would end it.
pub fn logout_warning(cgroup: &Path) -> Option<String> {
    is_users(cgroup).then(lingering_advice).flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_word_cannot_end_its_quotes_or_its_line() {
        assert_eq!(quote("/a b/\"c\"\\\né"), r#""/a b/\x22c\x22\x5c\x0a\xc3\xa9""#);
    }
}
