//! The directory that holds one vigil's database, sockets and logs.

use std::env;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::api::{Code, Error, Result};
use crate::lifecycle::RunId;
use crate::linux::cgroup::label;

/// The first words of a daemon that finds its home's lock taken. Keepers of every version look for them.
pub const DAEMON_TAKEN: &str = "a daemon is running already";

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

    /// `VIGIL_HOME`, or the home of the run that this process is in, or the user's own.
    pub fn find() -> Result<Self> {
        match env::var_os("VIGIL_HOME").filter(|dir| !dir.is_empty()) {
            Some(dir) => std::path::absolute(&dir)
                .map(Self)
                .map_err(|error| Code::Invalid.error(format!("cannot resolve VIGIL_HOME {dir:?}: {error}"))),
            None => label::enclosing_home()
                .or_else(default_dir)
                .map(Self)
                .ok_or_else(|| Code::Invalid.error("this user has no home directory; set VIGIL_HOME")),
        }
    }

    /// Makes the directory if it is missing, and keeps it private.
    pub fn create(&self) -> Result<()> {
        let failed = |error: io::Error| self.error("prepare", &error);
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0).map_err(failed)?;
        let found = fs::metadata(&self.0).map_err(failed)?;
        if found.uid() != nix::unistd::geteuid().as_raw() {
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
        let failed = |error: io::Error| self.error("lock", &error);
        let path = self.0.join(format!("{name}.lock"));
        let file = OpenOptions::new().create(true).append(true).mode(0o600).open(path).map_err(failed)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(failed(error)),
        }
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

    /// The directory of the FIFOs that carry detached runs' output.
    pub fn fifos(&self) -> PathBuf {
        self.0.join("fifos")
    }
}
