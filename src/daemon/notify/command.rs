//! Running one notification's command. All of it blocks, so it has a thread of its own.

use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};

use super::bookmark::{self, Bookmark};
use super::{Notice, Setting};
use crate::api::{Cursor, Signal};
use crate::backoff::insist;
use crate::config::notify::Rule;
use crate::home::Home;
use crate::lifecycle::Mono;
use crate::linux::cgroup::group::{self, Events, Group};
use crate::linux::pidfd::Pidfd;
use crate::linux::{child, clock};

/// What systemd and an upgrade tell the daemon, and a program that it starts would take for its own.
const DAEMONS_OWN: [&str; 5] = ["NOTIFY_SOCKET", "LISTEN_", "WATCHDOG_", "JOURNAL_STREAM", "_VIGIL_"];
/// The size at which the log is begun anew.
const LOG_MAX: u64 = 1 << 20;
/// How long killed processes may take to leave their cgroup.
const DYING: Duration = Duration::from_secs(5);

/// A command that has been executed.
pub struct Running {
    child: Child,
    cgroup: Option<PathBuf>,
    deadline: Instant,
}

/// Where it can, the command gets a cgroup of its own, and so outlives the daemon. Its process then moves the bookmark
/// itself, just before its `exec`. Until then it holds the bookmark's lock, so the next daemon cannot read the old
/// place: whenever this one dies or is upgraded, the command is neither lost nor repeated.
pub fn start(setting: &Setting, rule: &Rule, notice: &Notice, bookmark: &Bookmark) -> io::Result<Running> {
    let mut command = describe(&setting.home, rule, notice)?;
    // Its name tells a later daemon the deadline.
    let name = format!("{}-{:016x}", (clock::mono() + rule.timeout).0, crate::random::bits());
    let cgroup = setting.cgroups.as_ref().map(|all| all.join(name));
    let mut spawn = || {
        let Some(dir) = &cgroup else { return command.spawn() };
        fs::create_dir_all(dir)?;
        let (procs, mark) = (OpenOptions::new().write(true).open(dir.join("cgroup.procs"))?, bookmark.open().ok());
        child::write_before_exec(&mut command, procs, b"0".to_vec(), true);
        let place = bookmark::encode(&Cursor { epoch: Some(setting.epoch.clone()), seq: notice.seq });
        if let Some(file) = mark.as_ref().and_then(|file| file.try_clone().ok()) {
            // A bookmark that cannot be written is no reason to keep silent.
            child::write_before_exec(&mut command, file, place, false);
        }
        command.spawn().inspect(|_| _ = mark.map(|file| bookmark.sync(&file)))
    };
    let child = spawn().inspect_err(|_| _ = cgroup.as_deref().map(group::remove_tree))?;
    Ok(Running { child, cgroup, deadline: Instant::now() + rule.timeout })
}

/// Nothing that an agent wrote is in its arguments or its variables. A name has only characters that no shell acts on.
fn describe(home: &Home, rule: &Rule, notice: &Notice) -> io::Result<Command> {
    // A file and not a pipe: it is whole from the start, whether or not the daemon lives or the command reads.
    let mut event = File::from(memfd_create("vigil-event", MemfdFlags::CLOEXEC)?);
    event.write_all(&notice.json).and_then(|()| event.write_all(b"\n")).and_then(|()| event.rewind())?;
    let mut command = Command::new(&rule.command[0].0);
    command.args(rule.command[1..].iter().map(|argument| &argument.0));
    let is_daemons = |name: &OsStr| DAEMONS_OWN.iter().any(|own| name.as_encoded_bytes().starts_with(own.as_bytes()));
    for (name, _) in std::env::vars_os().filter(|(name, _)| is_daemons(name)) {
        command.env_remove(name);
    }
    command.env("VIGIL_HOME", home.dir()).env("VIGIL_NO_AUTOSTART", "1");
    command.env("VIGIL_NOTIFY_ON", notice.occasion.to_string());
    command.env("VIGIL_NOTIFY_NAME", &notice.name).env("VIGIL_NOTIFY_RUN", notice.run.to_string());
    command.current_dir(std::env::home_dir().filter(|dir| dir.is_dir()).unwrap_or("/".into())).process_group(0);
    command.stdin(event).stdout(Stdio::null()).stderr(open_log(home).map_or(Stdio::null(), Stdio::from));
    Ok(command)
}

fn open_log(home: &Home) -> io::Result<File> {
    let path = home.notify_log();
    if path.metadata().is_ok_and(|log| log.len() >= LOG_MAX) {
        fs::rename(&path, path.with_extension("log.1"))?;
    }
    OpenOptions::new().create(true).append(true).mode(0o600).open(path)
}

impl Running {
    /// Waits for the command and for what it started, and ends them at the deadline. An error says how it failed.
    pub fn finish(mut self) -> Result<(), String> {
        let in_time = insist(|| self.ends_in_time()).unwrap_or(false);
        if !in_time {
            // It is not reaped yet, so its pid is still its own.
            insist(|| Pidfd::open(self.child.id())?.map_or(Ok(()), |pidfd| pidfd.signal(Signal::KILL))).ok();
        }
        let status = self.child.wait();
        self.cgroup.inspect(|dir| clear(dir, self.deadline.saturating_duration_since(Instant::now())));
        match status {
            Ok(status) if status.success() => Ok(()),
            _ if !in_time => Err("it passed its timeout, and was killed".into()),
            Ok(status) => Err(status.to_string()),
            Err(error) => Err(error.to_string()),
        }
    }

    fn ends_in_time(&self) -> io::Result<bool> {
        let Some(pidfd) = Pidfd::open(self.child.id())? else { return Ok(true) };
        let left = Timespec::try_from(self.deadline.saturating_duration_since(Instant::now())).unwrap_or_default();
        Ok(poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&left))? > 0)
    }
}

/// Gives the processes in `dir` this long to end, kills the rest, and removes it.
pub fn clear(dir: &Path, patience: Duration) {
    let cleared = insist(|| Events::await_empty(dir, patience)).and_then(|events| {
        if events.populated {
            insist(|| Group::kill(dir).and_then(|()| Events::await_empty(dir, DYING)))?;
        }
        insist(|| group::remove_tree(dir))
    });
    if let Err(error) = cleared {
        tracing::warn!(%error, "cannot remove the cgroup {}", dir.display());
    }
}

/// As [`clear`], for a command that an earlier daemon started. After an upgrade it is still this process's child.
pub fn clear_inherited(dir: &Path) {
    let deadline = dir.file_name().and_then(|name| name.to_str()?.split_once('-')?.0.parse().ok());
    let pids = group::pids_below(dir).unwrap_or_default();
    let members: Vec<_> = pids.into_iter().take(4).filter_map(|pid| Pidfd::open(pid).ok()?).collect();
    clear(dir, Mono(deadline.unwrap_or(0)).since(clock::mono()));
    members.iter().for_each(|member| _ = member.reap_child());
}
