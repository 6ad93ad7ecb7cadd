//! The kernel's features and limits. Features are tried, since distributions and sandboxes add and remove them.

use std::process::{self, Command, Stdio};

use super::Check;
use crate::api::Status;
use crate::linux::cgroup::root;
use crate::linux::pidfd::Pidfd;
use crate::linux::{self, isolate};

/// Room for about a thousand runs, each with its pidfd, its streams and its logs.
const DESCRIPTORS: u64 = 8192;
/// The same for watches, of which a run takes two and other programs take many.
const WATCHES: u64 = 8192;

pub fn checks(running: Option<&Status>) -> Vec<Check> {
    vec![pidfd(), clone3(), exit_status(), landlock(), inotify(), descriptors(running)]
}

fn pidfd() -> Check {
    match Pidfd::open(process::id()) {
        Ok(Some(_)) => Check::ok("pidfd", "the kernel reports exits"),
        refused => Check::fail(
            "pidfd",
            format!("pidfd_open fails: {}", refused.err().unwrap_or(std::io::ErrorKind::NotFound.into())),
            "use Linux 5.14 or later, and allow the pidfd calls in any seccomp profile",
        ),
    }
}

fn clone3() -> Check {
    if root::can_clone_into() {
        Check::ok("clone3", "agents are born in their cgroups")
    } else {
        let detail = "it is refused, so each agent is moved into its cgroup, which is slower";
        Check::warn("clone3", detail, "allow clone3 in the seccomp profile")
    }
}

fn exit_status() -> Check {
    let kept = || {
        let mut child = Command::new("/proc/self/exe").arg("--version").stdout(Stdio::null()).spawn().ok()?;
        let pidfd = Pidfd::open(child.id());
        child.wait().ok()?;
        pidfd.ok()??.kept_exit().ok()?
    };
    match kept() {
        Some(_) => Check::ok("exit status", "the kernel keeps it after a process is reaped"),
        None => Check::warn(
            "exit status",
            "a tracked process, or an agent whose keeper was killed, may end as `lost`",
            "use Linux 6.15 or later",
        ),
    }
}

fn landlock() -> Check {
    if isolate::supported().unwrap_or(false) {
        Check::ok("landlock", "--isolate-signals works")
    } else {
        Check::warn(
            "landlock",
            "--isolate-signals is refused",
            "use Linux 6.12 or later, with `landlock` in its lsm= list",
        )
    }
}

fn inotify() -> Check {
    let raise = |name, value| format!("run `sudo sysctl fs.inotify.{name}={value}`, and keep that in /etc/sysctl.d/");
    if let Err(error) = inotify::Inotify::init() {
        return Check::fail("inotify", format!("no instance is left: {error}"), raise("max_user_instances", 1024));
    }
    let watches = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches").ok();
    match watches.and_then(|text| text.trim().parse::<u64>().ok()) {
        Some(most) if most < WATCHES => {
            Check::warn("inotify", format!("only {most} watches"), raise("max_user_watches", 65536))
        }
        Some(most) => Check::ok("inotify", format!("up to {most} watches")),
        None => Check::ok("inotify", "an instance is free"),
    }
}

/// vigil raises its own soft limit, so the hard one counts.
fn descriptors(running: Option<&Status>) -> Check {
    let of_daemon = running.and_then(|status| linux::process::open_files(status.daemon_pid));
    let most = of_daemon.or_else(|| linux::process::open_files(process::id())).map_or(u64::MAX, |limit| limit.hard);
    if most >= DESCRIPTORS {
        return Check::ok("descriptors", format!("up to {most}"));
    }
    let fix = "raise the hard limit where vigil starts: `ulimit -Hn 524288` as root, or LimitNOFILE= in a unit";
    Check::warn("descriptors", format!("only {most}, and each live run takes several"), fix)
}
