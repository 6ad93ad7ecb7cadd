//! A process that clears up after a test binary, however that ends.
//!
//! `Drop` does not run in a process that is killed. So the first test that makes anything starts this binary again as
//! a janitor, in a session of its own, where neither Ctrl-C nor a signal to the process group reaches it. The janitor
//! waits for the end of a pipe that only the tests hold, and then removes all that carries their [`prefix`]:
//!
//! - each process that has the prefix in its environment, as every command of a test does;
//! - each cgroup and directory whose name starts with it, and the processes in those cgroups.
//!
//! A test that runs again inside namespaces is given the same prefix and starts no janitor, since one in a pid
//! namespace would die with the test. `cargo test --test chaos killed_tests` checks all of this.

use std::io::{self, BufRead, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, ChildStdin, Command, Stdio};
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, ffi, fs, iter, thread};

use tempfile::TempDir;

use super::{Process, Signal, cgroup, try_eventually};

/// A prefix is this and so many random characters.
const STEM: &str = "vigil-test-";
const RANDOM: usize = 6;
/// Holds the prefix of a test that another process's janitor clears up after.
pub const SHARED_PREFIX: &str = "VIGIL_TEST_PREFIX";
/// Holds the prefix in the janitor itself.
const CLEARS: &str = "VIGIL_TEST_JANITOR";
/// Holds the prefix in a command that has no scratch directory for its `HOME`.
const OWNER: &str = "TEST_OWNER";
/// A process's environment reads as empty while it executes a program, so the janitor looks again after this long.
const SECOND_LOOK: Duration = Duration::from_millis(100);

struct Janitor {
    prefix: String,
    /// Takes the directories to look in, each ended by a NUL. None if the janitor is another process's.
    pipe: Option<ChildStdin>,
}

static JANITOR: LazyLock<Janitor> = LazyLock::new(|| match env::var(SHARED_PREFIX) {
    Ok(prefix) => Janitor { prefix, pipe: None },
    Err(_) => Janitor::start(),
});

impl Janitor {
    #[allow(unsafe_code, clippy::zombie_processes, reason = "it outlives this process")]
    fn start() -> Self {
        let prefix = STEM.chars().chain(iter::repeat_with(fastrand::alphanumeric).take(RANDOM)).collect::<String>();
        let mut command = Command::new("/proc/self/exe");
        command.arg0("test-janitor").env_clear().env(CLEARS, &prefix).current_dir("/");
        // Whoever reads the tests' output is not to wait for the janitor.
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // SAFETY: `setsid` may be called between fork and exec.
        unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        let janitor = Self { prefix, pipe: command.spawn().expect("cannot start the janitor").stdin };
        janitor.look_in(&env::temp_dir());
        janitor
    }

    fn look_in(&self, dir: &Path) {
        if let Some(mut pipe) = self.pipe.as_ref() {
            let dir = std::path::absolute(dir).unwrap();
            pipe.write_all(&[dir.as_os_str().as_bytes(), b"\0"].concat()).expect("the janitor is gone");
        }
    }
}

/// What the names of this test binary's directories and cgroups start with.
pub fn prefix() -> &'static str {
    &JANITOR.prefix
}

/// Has the janitor look in `dir` too, which may be a cgroup. It always looks in the temporary directory.
pub fn look_in(dir: &Path) {
    JANITOR.look_in(dir);
}

/// A directory in `parent` that goes when it is dropped, or else when the test binary ends.
pub fn scratch_in(parent: &Path) -> TempDir {
    look_in(parent);
    tempfile::Builder::new().prefix(prefix()).tempdir_in(parent).unwrap()
}

/// Puts the prefix in the environment of `command`, unless it is there already.
pub(super) fn mark(command: &mut Command) {
    if !command.get_envs().any(|(_, value)| value.is_some_and(|value| mentions(value.as_bytes(), prefix()))) {
        command.env(OWNER, prefix());
    }
}

fn mentions(bytes: &[u8], prefix: &str) -> bool {
    bytes.windows(prefix.len()).any(|window| window == prefix.as_bytes())
}

/// The other processes whose environment is `wanted`. It is given as `/proc` has it, with a NUL after each variable.
///
/// They are opened one at a time: a thousand pidfds would leave the other tests no descriptors.
pub fn processes_with(wanted: impl Fn(&[u8]) -> bool) -> impl Iterator<Item = Process> {
    let matches = move |pid: u32| fs::read(format!("/proc/{pid}/environ")).is_ok_and(|variables| wanted(&variables));
    let pids = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter_map(move |pid| {
        let process = (pid != process::id() && matches(pid)).then(|| Process::try_open(pid))??;
        // Read again with the pidfd open, in case the pid has passed to another process.
        matches(pid).then_some(process)
    })
}

// libtest owns `main`, so the janitor takes over before that runs.
#[allow(unsafe_code)]
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = serve_if_janitor;

extern "C" fn serve_if_janitor() {
    let Ok(prefix) = env::var(CLEARS) else { return };
    assert!(prefix.len() == STEM.len() + RANDOM && prefix.starts_with(STEM), "{prefix:?} may match other processes");
    let named = io::stdin().lock().split(0).map_while(Result::ok);
    let mut dirs: Vec<PathBuf> = named.map(|dir| ffi::OsStr::from_bytes(&dir).into()).collect();
    dirs.sort();
    dirs.dedup();
    let is_clear = || {
        clear(&prefix, &dirs) == 0 && {
            thread::sleep(SECOND_LOOK);
            clear(&prefix, &dirs) == 0
        }
    };
    process::exit(try_eventually(|| is_clear().then_some(())).map_or(1, |()| 0));
}

/// Removes what carries the prefix, and says how much it found. Commands go first, since one may start a vigil.
fn clear(prefix: &str, dirs: &[PathBuf]) -> usize {
    let processes = processes_with(|variables| mentions(variables, prefix));
    let killed = processes.inspect(|process| process.signal(Signal::KILL)).count();
    let entries = dirs.iter().filter_map(|dir| fs::read_dir(dir).ok()).flatten().flatten();
    let own: Vec<_> = entries.filter(|entry| entry.file_name().as_bytes().starts_with(prefix.as_bytes())).collect();
    for path in own.iter().map(fs::DirEntry::path) {
        if path.join("cgroup.kill").exists() {
            cgroup::destroy(&path);
        } else if fs::remove_dir_all(&path).is_err() {
            // A test may have made a directory read-only.
            let _ = Command::new("chmod").args(["-R", "u+rwx"]).arg(&path).status();
        }
    }
    killed + own.len()
}
