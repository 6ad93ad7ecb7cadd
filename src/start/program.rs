//! The binary and the environment that vigil's long-lived processes start with.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::api::Text;
use crate::home::Home;
use crate::lifecycle::LaunchFailure;
use crate::linux::cgroup::{group, mount};
use crate::linux::spawn::Own;

/// The variables that are passed on, because a launch through the API gets them by default.
const PASSED: [&str; 3] = ["HOME", "USER", "PATH"];
/// These say where a command is sent, or which home and root it has, and a running keeper has its own.
const NOT_PASSED: [&str; 5] = ["VIGIL_HOST", "VIGIL_SOCKET", "VIGIL_HOME", "VIGIL_CGROUP_ROOT", ON_DEMAND];
/// Marks a keeper, and its daemons, that some command started because it needed one. Nobody chose their surroundings.
pub const ON_DEMAND: &str = "VIGIL_ON_DEMAND";

static STARTS_ON_DEMAND: AtomicBool = AtomicBool::new(false);

/// Gives the mark to any keeper that this process starts from now on.
pub fn on_demand() {
    STARTS_ON_DEMAND.store(true, Ordering::Relaxed);
}

pub fn was_on_demand() -> bool {
    STARTS_ON_DEMAND.load(Ordering::Relaxed) || env::var_os(ON_DEMAND).is_some_and(|value| value == "1")
}

/// The path of this binary, for systemd to run.
pub fn binary() -> crate::api::Result<PathBuf> {
    env::current_exe()
        .and_then(fs::canonicalize)
        .map_err(|error| super::failure("find the path of this binary", &error))
}

/// Whether this is an agent's process that may be in a sandbox, which no long-lived process must inherit.
pub fn is_confined() -> bool {
    rustix::thread::no_new_privs().unwrap_or(true)
        && mount::membership("self").is_ok_and(|own| group::runs_in(&own).next().is_some())
}

fn variables() -> impl Iterator<Item = (String, OsString)> {
    env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)))
}

/// The caller's `VIGIL_*` variables.
pub fn settings() -> BTreeMap<String, Text> {
    let wanted = variables().filter(|(name, _)| name.starts_with("VIGIL_") && !NOT_PASSED.contains(&name.as_str()));
    let anchored = wanted.map(|(name, value)| match std::path::absolute(&value) {
        Ok(path) if name == "VIGIL_CONFIG" => (name, path.into()),
        _ => (name, value.into()),
    });
    anchored.collect()
}

/// A keeper's whole environment, as `NAME=VALUE`. The rest of the caller's often holds API keys.
pub fn assignments(home: &Home) -> Vec<OsString> {
    let is_place = |name: &str| name.starts_with("XDG_") && (name.ends_with("_HOME") || name.ends_with("_DIR"));
    variables()
        .filter(|(name, value)| !value.is_empty() && (PASSED.contains(&name.as_str()) || is_place(name)))
        .chain(settings().into_iter().map(|(name, value)| (name, value.0)))
        .chain([("VIGIL_HOME".into(), home.dir().into())])
        .chain(was_on_demand().then(|| (ON_DEMAND.into(), "1".into())))
        .map(|(name, value)| OsString::from_iter([name.into(), "=".into(), value]))
        .collect()
}

/// One start of this binary, for one home.
pub struct Start<'a> {
    pub home: &'a Home,
    pub binary: OwnedFd,
    pub args: &'a [&'a OsStr],
    pub cgroup: PathBuf,
    /// The keeper's socket and lock, which become descriptors 0 and 3.
    pub claim: Option<(BorrowedFd<'a>, BorrowedFd<'a>)>,
}

impl Start<'_> {
    /// Hands the process's description to one of `spawn`'s functions.
    pub fn with<T>(&self, spawn: fn(&Own<'_>) -> Result<T, LaunchFailure>) -> io::Result<T> {
        let null = fs::File::options().read(true).write(true).open("/dev/null")?;
        let fds = match self.claim {
            Some((listener, lock)) => vec![listener, null.as_fd(), null.as_fd(), lock],
            None => vec![null.as_fd(); 3],
        };
        let env = assignments(self.home);
        let process = Own {
            binary: self.binary.as_fd(),
            args: [&[OsStr::new("vigil")], self.args].concat(),
            env: env.iter().map(OsString::as_os_str).collect(),
            cgroup: Some(&self.cgroup),
            fds: &fds,
        };
        spawn(&process).map_err(|failure| io::Error::other(failure.message))
    }
}
