//! Asking a systemd manager for things, through its own commands.

use std::env;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::unistd::{User, geteuid};

use super::home_root::Owner;
use super::{failure, program};
use crate::api::{Code, Error, Result};
use crate::home::Home;
use crate::linux::systemd;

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
        output_of(self.command("systemctl").args(arguments))
    }

    /// Starts the stub in a delegated unit that lasts as long as anything is in it. Returns once it listens.
    pub(super) fn start_transient(self, home: &Home) -> Result<()> {
        let binary = program::binary()?;
        let exec = |verb| format!("{} service {verb}", quote(&binary));
        let mut command = self.command("systemd-run");
        // The last unit of this home may still be on its way out, so the name is a new one.
        command.arg(format!("--unit=vigil-{}-{:04x}", Owner::of(home.dir()).tag(), crate::random::bits() as u16));
        command.args(["--quiet", "--collect", "--description=vigil's agents", "--working-directory=/"]);
        command.args(KEEPER_SETTINGS.map(|setting| format!("--property={setting}")));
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
    let tool = command.get_program().to_string_lossy().into_owned();
    let output = command.output().map_err(|error| failure(format!("run {tool}"), &error))?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    Err(Code::Unsupported.error(format!("{tool} failed: {}", String::from_utf8_lossy(&output.stderr).trim())))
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
