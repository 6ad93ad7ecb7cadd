//! The home, what is in it, and vigil's own processes.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, eaccess, geteuid};

use super::{Check, Verdict};
use crate::api::{Code, Result, Size, Status};
use crate::config::Config;
use crate::disk::Disk;
use crate::home::Home;
use crate::start::hung;
use crate::store::Store;

/// Less free space than this holds no more than a few runs' logs.
const ROOM: Size = Size(64 << 20);

/// `asked` is none if the daemon hangs.
pub fn checks(home: Option<&Home>, asked: Option<&Result<Status>>) -> Vec<Check> {
    let mut checks = Vec::new();
    if let Some(home) = home {
        checks.extend([directory(home), settings(home), database(home)]);
        checks.extend(notifications(home));
    }
    let hung_keeper = home.filter(|home| hung::keeper_hangs(home));
    checks.push(match asked {
        Some(asked) => daemon(asked, home.is_some(), hung_keeper.is_some()),
        None => Check::from_message("daemon", Verdict::Fail, &hung::daemon_advice(home)),
    });
    checks.extend(hung_keeper.map(|home| Check::from_message("keeper", Verdict::Fail, &hung::keeper_advice(home))));
    checks
}

fn directory(home: &Home) -> Check {
    let (dir, elsewhere) = (home.dir(), "set VIGIL_HOME to a directory of your own");
    let nearest = dir.ancestors().find(|above| above.exists()).unwrap_or(dir);
    let is_anothers = dir.metadata().is_ok_and(|found| found.uid() != geteuid().as_raw());
    if is_anothers || !nearest.is_dir() || eaccess(nearest, AccessFlags::W_OK).is_err() {
        return Check::fail("home", format!("{} is not this user's to write", dir.display()), elsewhere);
    }
    if let Err(error) = home.check_place() {
        return Check::from_message("home", Verdict::Fail, &error.message);
    }
    if let Some(warning) = home.network_warning() {
        return Check::from_message("home", Verdict::Warn, &warning);
    }
    match Disk::of(nearest) {
        Ok(disk) if disk.free < ROOM.0 => {
            let effect = if disk.room_for_logs() == 0 { ", and output is being dropped" } else { "" };
            let detail = format!("{} has less than {ROOM} free{effect}", dir.display());
            Check::warn("home", detail, "free some space, for example with `vigil prune`")
        }
        _ => Check::ok("home", dir.display().to_string()),
    }
}

fn settings(home: &Home) -> Check {
    let file = home.config();
    match Config::load(home) {
        Ok(_) if file.exists() => Check::ok("config", file.display().to_string()),
        Ok(_) => Check::ok("config", format!("the defaults, as there is no {}", file.display())),
        Err(error) => Check::from_message("config", Verdict::Fail, &error.message),
    }
}

/// None if there is no rule. The daemon's `PATH` is that of whoever started it, so this one's stands in for it.
fn notifications(home: &Home) -> Option<Check> {
    let rules = Config::load(home).ok().map(|config| config.notify).filter(|rules| !rules.is_empty())?;
    let path = std::env::var_os("PATH").unwrap_or_default();
    // Joining an absolute program leaves it as it is.
    let is_in = |dir: PathBuf, program: &Path| {
        dir.join(program).is_file() && eaccess(&dir.join(program), AccessFlags::X_OK).is_ok()
    };
    let mut programs = rules.iter().map(|rule| Path::new(&rule.command[0].0));
    Some(match programs.find(|program| !std::env::split_paths(&path).any(|dir| is_in(dir, program))) {
        Some(missing) => {
            let detail = format!("{} is not a program that can be run", missing.display());
            Check::warn("notify", detail, "install it, or give its whole path in [[notify]]")
        }
        None => Check::ok("notify", crate::cli::text::count(rules.len() as u64, "rule")),
    })
}

fn database(home: &Home) -> Check {
    match Store::verify(&home.database()) {
        Ok(()) if home.database().exists() => Check::ok("database", "intact"),
        Ok(()) => Check::ok("database", "none yet"),
        Err(error) => Check::from_message("database", Verdict::Fail, &error.message),
    }
}

fn daemon(asked: &Result<Status>, can_start: bool, keeper_hangs: bool) -> Check {
    let status = match asked {
        Ok(status) => status,
        Err(error) if error.code == Code::DaemonUnreachable && can_start => return Check::ok("daemon", "not running"),
        Err(error) => return Check::from_message("daemon", Verdict::Fail, &error.message),
    };
    match (&status.storage_error, &status.keeper_version) {
        (Some(reason), _) => Check::from_message("daemon", Verdict::Fail, reason),
        (None, None) if !keeper_hangs => {
            Check::fail("daemon", "it has no keeper", "see why in the home's vigil.log or `journalctl -t vigil`")
        }
        (None, Some(keeper)) if [keeper, &status.version] != [crate::VERSION; 2] => Check::warn(
            "daemon",
            format!("it is {} and its keeper {keeper}, but this binary is {}", status.version, crate::VERSION),
            "run `vigil daemon upgrade`",
        ),
        (None, _) => Check::ok("daemon", format!("pid {}, live runs: {}", status.daemon_pid, status.live_runs)),
    }
}
