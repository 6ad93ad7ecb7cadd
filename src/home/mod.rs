//! The directory that holds one vigil's database, sockets and logs.

mod network;

use std::env;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nix::unistd::geteuid;

use crate::api::{Code, Error, Result};
use crate::backoff::unless_fault;
use crate::lifecycle::RunId;
use crate::linux::cgroup::label;

/// The first words of a daemon that finds its home's lock taken. Keepers of every version look for them.
pub const DAEMON_TAKEN: &str = "a daemon is running already";

/// The directory of `--home`, as it was typed. It is no variable, since a run would inherit that.
static CHOSEN: OnceLock<PathBuf> = OnceLock::new();

/// Makes `dir` the home of this whole process.
pub fn choose(dir: &Path) -> Result<()> {
    if dir.as_os_str().is_empty() {
        return Err(Code::Invalid.error("--home is empty; give it a directory"));
    }
    if dir.starts_with("~") {
        return Err(
            Code::Invalid.error(format!("--home {dir:?} starts with ~, which only a shell expands; spell it out"))
        );
    }
    CHOSEN.get_or_init(|| dir.to_owned());
    Ok(())
}

pub fn chosen() -> Option<&'static Path> {
    CHOSEN.get().map(PathBuf::as_path)
}

/// How a shell command for this process's home starts: `program`, and `--home` if that was given.
pub fn command(program: &str) -> Option<String> {
    let dir = chosen().map(std::path::absolute).transpose().ok()?;
    let option = dir.as_deref().map_or(Some(Vec::new()), |dir| Some(vec!["--home", dir.to_str()?]))?;
    shlex::try_join([program].into_iter().chain(option)).ok()
}

/// Where one vigil keeps everything.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Home(PathBuf);

/// An XDG directory. The specification says to ignore a relative one.
fn xdg(variable: &str, below_home: &str) -> Option<PathBuf> {
    let given = env::var_os(variable).map(PathBuf::from).filter(|dir| dir.is_absolute());
    Some(given.or_else(|| Some(env::home_dir()?.join(below_home)))?.join("vigil"))
}

/// The socket is here too, and not in `XDG_RUNTIME_DIR`, which agents filter from their tools' environment.
fn default_dir() -> Option<PathBuf> {
    xdg("XDG_STATE_HOME", ".local/state")
}

impl Home {
    pub fn at(dir: impl Into<PathBuf>) -> Self {
        Self(dir.into())
    }

    /// `--home`, or `VIGIL_HOME`, or the home of the run that this process is in, or the user's own.
    pub fn find() -> Result<Self> {
        match chosen().map(Into::into).or_else(|| env::var_os("VIGIL_HOME")).filter(|dir| !dir.is_empty()) {
            Some(dir) => std::path::absolute(&dir)
                .map(Self)
                .map_err(|error| Code::Invalid.error(format!("cannot resolve the home {dir:?}: {error}"))),
            None => label::enclosing_home()
                .or_else(default_dir)
                .map(Self)
                .ok_or_else(|| Code::Invalid.error("this user has no home directory; set VIGIL_HOME")),
        }
    }

    /// Refuses to leave root's private directories among another user's, as `sudo -E` or `su -m` would have it do.
    /// A home that is named outright may still be made in a directory that is there.
    pub fn check_place(&self) -> Result<()> {
        let nearest =
            self.0.ancestors().enumerate().find_map(|(missing, dir)| Some((missing, dir, dir.metadata().ok()?)));
        let Some((missing @ 1.., dir, found)) = nearest.filter(|_| geteuid().is_root()) else { return Ok(()) };
        let is_shared = found.mode() & libc::S_ISVTX != 0;
        if found.uid() == 0 || is_shared || missing == 1 && default_dir().as_ref() != Some(&self.0) {
            return Ok(());
        }
        Err(Code::Forbidden.error(format!(
            "root would make the home {} in {}, which belongs to uid {}; \
             use root's own HOME, as `sudo -H` does, or set VIGIL_HOME to a directory of root's",
            self.0.display(),
            dir.display(),
            found.uid()
        )))
    }

    /// Makes the directory if it is missing, and keeps it private.
    pub fn create(&self) -> Result<()> {
        self.check_place()?;
        let failed = |error: io::Error| self.error("prepare", &error);
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0).map_err(failed)?;
        let found = fs::metadata(&self.0).map_err(failed)?;
        if found.uid() != geteuid().as_raw() {
            let (dir, uid) = (self.0.display(), found.uid());
            return Err(
                Code::Forbidden.error(format!("the home {dir} belongs to uid {uid}; set VIGIL_HOME to one of yours"))
            );
        }
        if found.mode() & 0o077 != 0 {
            fs::set_permissions(&self.0, Permissions::from_mode(found.mode() & 0o700)).map_err(failed)?;
        }
        Ok(())
    }

    /// Takes the lock called `name`, which lasts as long as the file stays open. None means that another process has it.
    pub fn try_lock(&self, name: &str) -> Result<Option<File>> {
        let file = self.open_lock(name)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(self.error("lock", &error)),
        }
    }

    pub fn lock_path(&self, name: &str) -> PathBuf {
        self.0.join(format!("{name}.lock"))
    }

    pub fn open_lock(&self, name: &str) -> Result<File> {
        let opened = OpenOptions::new().create(true).append(true).mode(0o600).open(self.lock_path(name));
        opened.map_err(|error| self.error("lock", &error))
    }

    /// Takes a lock anew if the file that is `held` has lost its name, since it then keeps nobody out.
    pub fn keep_lock(&self, name: &str, held: &mut OwnedFd) -> Result<()> {
        let identity = |found: rustix::fs::Stat| (found.st_dev, found.st_ino);
        let named = unless_fault(rustix::fs::stat(self.lock_path(name)).map(identity).map_err(Into::into));
        let is_kept = named.and_then(|named| Ok(named == Some(identity(rustix::fs::fstat(&held)?))));
        if !is_kept.map_err(|error| self.error("lock", &error))? {
            let taken = || Code::AgentBusy.error(format!("another {name} has taken the home {}", self.0.display()));
            *held = self.try_lock(name)?.ok_or_else(taken)?.into();
        }
        Ok(())
    }

    fn error(&self, verb: &str, error: &io::Error) -> Error {
        let code = match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::ReadOnlyFilesystem => {
                Code::StorageFull
            }
            _ => Code::Invalid,
        };
        code.error(format!("cannot {verb} the home {}: {error}", self.0.display()))
    }

    pub fn dir(&self) -> &Path {
        &self.0
    }

    pub fn database(&self) -> PathBuf {
        self.0.join("vigil.db")
    }

    pub fn socket(&self) -> PathBuf {
        self.0.join("vigil.sock")
    }

    pub fn keeper_socket(&self) -> PathBuf {
        self.0.join("keeper.sock")
    }

    /// `VIGIL_CONFIG`, or `config.toml`: in the XDG configuration directory for the user's own home, and in any other home itself.
    pub fn config(&self) -> PathBuf {
        if let Some(file) = env::var_os("VIGIL_CONFIG").filter(|file| !file.is_empty()) {
            return file.into();
        }
        let inside = self.0.join("config.toml");
        let own = default_dir().is_some_and(|dir| dir == self.0) && !inside.exists();
        xdg("XDG_CONFIG_HOME", ".config").filter(|_| own).map_or(inside, |dir| dir.join("config.toml"))
    }

    /// The directory of every run's logs.
    pub fn all_logs(&self) -> PathBuf {
        self.0.join("logs")
    }

    /// A run's logs. The directory is made at the first output.
    pub fn logs(&self, run: RunId) -> PathBuf {
        self.all_logs().join(run.to_string())
    }

    /// The directory of each `[[notify]]` rule's place among the events.
    pub fn bookmarks(&self) -> PathBuf {
        self.0.join("notify")
    }

    /// What the commands of those rules write to their standard error.
    pub fn notify_log(&self) -> PathBuf {
        self.0.join("notify.log")
    }

    /// The directory of the FIFOs that carry detached runs' output.
    pub fn fifos(&self) -> PathBuf {
        self.0.join("fifos")
    }
}
