//! What on a systemd host could end the unit that holds the agents.

use std::path::Path;

use super::{Check, Verdict};
use crate::linux::systemd;
use crate::start::manager::{self, Manager};

/// `root` is the cgroup that vigil owns, or that of the manager which would give it one.
pub fn checks(root: &Path) -> Vec<Check> {
    let Some(version) = systemd::is_booted().then(|| Manager::System.version()).flatten() else { return Vec::new() };
    let mut checks = vec![match manager::age_warning(version) {
        Some(warning) => Check::from_message("systemd", Verdict::Warn, &warning),
        None => Check::ok("systemd", format!("version {version}")),
    }];
    if root.ends_with("system.slice/vigil-keeper.service") && manager::needrestart_is_untold() {
        let detail = "after a package upgrade it may restart vigil-keeper.service, which ends every agent";
        checks.push(Check::warn("needrestart", detail, "run `sudo vigil service install --system` again"));
    }
    checks
}
