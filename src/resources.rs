//! Enforcing the API's limits with cgroup controllers, and what to tell a user whose host cannot.

use std::io::{self, ErrorKind};
use std::path::Path;

use crate::api::Limits;
use crate::linux::cgroup::controllers::{CPUS_MAX, Controllers, cpu_max};
use crate::linux::cgroup::mount::Mount;

/// Says which of `limits` this host cannot enforce, and what to do about it.
pub fn check(offered: Controllers, limits: &Limits) -> Result<(), String> {
    let mut pairs = needed(limits).each().into_iter().zip(offered.each());
    if let Some(((name, _), _)) = pairs.find(|((_, needed), (_, offered))| *needed && !offered) {
        return Err(format!(
            "cannot enforce a {name} limit: vigil's cgroup lacks the {name} controller; {}",
            remedy(name)
        ));
    }
    match limits.cpus {
        Some(cpus) if cpu_max(cpus).is_none() => {
            Err(format!("cannot enforce a limit of {cpus} CPUs; give one from 0.001 to {CPUS_MAX}"))
        }
        _ => Ok(()),
    }
}

/// Sets `limits` on a new cgroup.
pub fn limit(offered: Controllers, dir: &Path, limits: &Limits) -> io::Result<()> {
    write(offered, needed(limits), dir, limits)
}

/// Replaces the limits of a cgroup that may have had others.
pub fn relimit(offered: Controllers, dir: &Path, limits: &Limits) -> io::Result<()> {
    write(offered, offered, dir, limits)
}

fn needed(limits: &Limits) -> Controllers {
    Controllers { memory: limits.memory.is_some(), cpu: limits.cpus.is_some(), pids: limits.pids.is_some() }
}

fn write(offered: Controllers, written: Controllers, dir: &Path, limits: &Limits) -> io::Result<()> {
    let unsupported = |reason| io::Error::new(ErrorKind::Unsupported, reason);
    check(offered, limits).map_err(unsupported)?;
    written.write(dir, (*limits).into()).map_err(|error| match error.kind() {
        ErrorKind::Unsupported => unsupported(format!("{error}; boot with `swapaccount=1`")),
        _ => error,
    })
}

/// What gets the controller called `name` to vigil.
pub fn remedy(name: &str) -> String {
    let Ok(mount) = Mount::find() else {
        return "mount cgroup v2 on /sys/fs/cgroup".into();
    };
    let on_host = Controllers::offered(&mount.point).is_ok_and(|offered| offered.each().contains(&(name, true)));
    if !on_host && mount.hybrid {
        "this host binds it to cgroup v1: boot with `systemd.unified_cgroup_hierarchy=1 cgroup_no_v1=all`".into()
    } else if !on_host {
        format!("boot with `cgroup_enable={name}`, or in a container have the runtime delegate it")
    } else if crate::linux::systemd::is_booted() && !nix::unistd::geteuid().is_root() {
        "run `sudo systemctl edit user@.service`, add `Delegate=cpu memory pids` under [Service], and log in anew"
            .into()
    } else {
        format!(
            "write `+{name}` to cgroup.subtree_control in each cgroup above vigil's, which must hold no process, \
             then run `vigil daemon stop` and `vigil daemon start`"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_limit_whose_controller_is_missing_is_refused() {
        let controllers = Controllers { memory: true, cpu: true, pids: false };
        assert_eq!(check(controllers, &Limits { cpus: Some(2.0), ..Limits::default() }), Ok(()));
        let refusal = check(controllers, &Limits { pids: Some(32), ..Limits::default() }).unwrap_err();
        assert!(refusal.contains("lacks the pids controller"), "{refusal}");
    }
}
