//! Being a container's first process: it arranges the cgroups, keeps vigil up, and reaps orphans.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use nix::sys::signal::{SigSet, Signal};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{WaitOptions, wait};

use super::home_root::{self, Owner};
use crate::api::{Code, Result};
use crate::backoff::Backoff;
use crate::home::Home;
use crate::linux::cgroup::controllers::Controllers;
use crate::linux::cgroup::root;
use crate::linux::pidfd::Pidfd;
use crate::linux::signals;

/// Below the container's cgroup: its own processes, and vigil's root.
const OTHERS: &str = "init";
const ROOT: &str = "vigil";
/// How long the command that stopped vigil has to say so, before the container's end kills it.
const LEAVING: Duration = Duration::from_secs(2);

/// Why the container is to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It got TERM or INT, and the agents are still there.
    Told,
    /// Somebody stopped vigil.
    Stopped,
}

pub struct Init {
    home: Home,
    signals: SigSet,
}

/// A cgroup that holds a process cannot pass controllers down, so the container's processes move aside.
fn make_room(own: &Path, others: &Path) -> io::Result<()> {
    fs::create_dir_all(others)?;
    // A process of another pid namespace is listed as 0, and is not this container's.
    for pid in fs::read_to_string(own.join("cgroup.procs"))?.lines().filter(|pid| *pid != "0") {
        match fs::write(others.join("cgroup.procs"), pid) {
            Err(error) if error.raw_os_error() != Some(libc::ESRCH) => return Err(error),
            _ => {}
        }
    }
    Controllers::offered(own)?.pass_down(own)
}

impl Init {
    /// Returns once the daemon takes requests.
    pub fn begin(home: Home) -> Result<Self> {
        if std::process::id() != 1 {
            let advice = "make it the entry point, or `exec` it from there, and leave out Docker's own --init";
            return Err(Code::Invalid.error(format!("--init is for a container's first process; {advice}")));
        }
        // The first process gets only the signals that it handles or blocks.
        let signals = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT]);
        signals::keep_zombies();
        signals.thread_block().map_err(|error| super::failure("block signals", &error.into()))?;
        let own = home_root::find_mount()?.own_dir;
        if !root::is_writable(&own) {
            return Err(home_root::no_access(&own));
        }
        make_room(&own, &own.join(OTHERS)).map_err(|error| {
            Code::Unsupported.error(format!(
                "cannot arrange the cgroup {}: {error}; give the container one of its own",
                own.display()
            ))
        })?;
        home.create()?;
        // Left to itself, vigil would take the highest cgroup that it can, which may be the host's.
        Owner::of(home.dir()).claim(&home_root::given()?.unwrap_or_else(|| own.join(ROOT)))?;
        super::daemon(&home)?;
        Ok(Self { home, signals })
    }

    /// Reaps, and starts vigil again whenever both of its processes have died. Either brings back the other.
    pub fn serve(&self) -> Ending {
        let mut backoff = Backoff::between(Duration::from_millis(100), Duration::from_secs(2));
        loop {
            while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
            let has_keeper = matches!(self.home.try_lock(super::keeper::LOCK), Ok(None));
            if !has_keeper && !super::has_daemon(&self.home) {
                // A daemon that stops on purpose removes its socket.
                if !self.home.socket().exists() && !self.has_agents() {
                    let_others_leave();
                    return Ending::Stopped;
                }
                if let Err(error) = super::daemon(&self.home) {
                    eprintln!("vigil: {error}");
                    std::thread::sleep(backoff.failed());
                    // It is blocked, so this only ends the wait below, after any TERM that came first.
                    nix::sys::signal::raise(Signal::SIGCHLD).ok();
                }
            }
            if let Ok(Signal::SIGTERM | Signal::SIGINT) = self.signals.wait() {
                return Ending::Told;
            }
        }
    }

    fn has_agents(&self) -> bool {
        Owner::of(self.home.dir()).current().is_some_and(|root| root::has_agents(&root))
    }
}

fn let_others_leave() {
    let (entries, since) = (fs::read_dir("/proc").into_iter().flatten().flatten(), Instant::now());
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(|pid| *pid > 1);
    for process in pids.filter_map(|pid| Pidfd::open(pid).ok()?) {
        let left = LEAVING.saturating_sub(since.elapsed()).try_into().unwrap_or_default();
        poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&left)).ok();
    }
}
