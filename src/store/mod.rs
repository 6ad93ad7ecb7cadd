//! All SQL: the database of agents, runs, items, tasks and events.

mod agents;
pub mod backup;
mod closings;
mod events;
mod items;
mod journal;
mod runs;
mod tasks;

use std::cell::Cell;
use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::hooks::Wal;
use rusqlite::{Connection, ErrorCode, MAIN_DB, OpenFlags, OptionalExtension, Params, Row, ffi};
use rusqlite_migration::{M, Migrations};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use closings::Closing;
pub use events::StoredEvent;
pub use journal::{Entry, Journal};

use crate::api::{Code, Error, Result};
use crate::config::Durability;

/// A released migration never changes. The schema's version is the length of this list.
const MIGRATIONS: &[M<'static>] = &[M::up(include_str!("migrations/1.sql")), M::up(include_str!("migrations/2.sql"))];
const APPLICATION_ID: i64 = 1_986_619_244;
/// How long a commit waits for another program's write lock. Every run waits with it.
const PATIENCE: Duration = Duration::from_millis(500);
/// About twice the write-ahead log that is usual between two checkpoints.
const INHERITED_LOG_BYTES: u64 = 8 << 20;
const PAGE_BYTES: u64 = 4096;

/// The open database.
#[derive(Debug)]
pub struct Store {
    connection: Connection,
    /// The value of `PRAGMA synchronous`.
    synchronous: &'static str,
    /// The length of the write-ahead log after the last commit, and at the last checkpoint.
    log_bytes: Arc<AtomicU64>,
    checkpointed: Cell<u64>,
    /// Whether the log may hold a whole transaction whose commit was reported as failed.
    in_doubt: Cell<bool>,
    patient: Cell<bool>,
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        let (code, advice) = match error.sqlite_error_code() {
            Some(ErrorCode::DiskFull) => (Code::StorageFull, "free some space"),
            Some(ErrorCode::SystemIoFailure) => (Code::StorageFull, "check that its disk has room and works"),
            Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => {
                (Code::StorageFull, "end the program that holds its lock")
            }
            Some(ErrorCode::ReadOnly | ErrorCode::CannotOpen | ErrorCode::PermissionDenied) => {
                (Code::StorageFull, "make the home writable")
            }
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => (
                Code::Internal,
                "it is corrupt, so restore a backup or move it aside; live agents are adopted either way",
            ),
            Some(ErrorCode::OutOfMemory | ErrorCode::FileLockingProtocolFailed) => (Code::StorageFull, "try again"),
            _ => (Code::Internal, "this is a fault in vigil"),
        };
        code.error(format!("the database failed: {error}; {advice}"))
    }
}

/// Names the file in a failure.
pub fn in_file(path: &Path) -> impl Fn(Error) -> Error {
    move |error| error.code.error(format!("{}: {}", path.display(), error.message))
}

impl Store {
    fn on(connection: Connection, synchronous: &'static str) -> Self {
        let (log_bytes, checkpointed, in_doubt) = Default::default();
        Self { connection, synchronous, log_bytes, checkpointed, in_doubt, patient: Cell::new(true) }
    }

    /// A further connection, for a long query on another thread.
    pub fn read_only(path: &Path) -> Result<Self> {
        Ok(Self::on(Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?, "OFF"))
    }

    /// Says why this build could not open the database at `path`, without changing it. A missing one is fine.
    pub fn check(path: &Path) -> Result<()> {
        if !path.exists() {
            return Ok(());
        }
        let read = || -> Result<()> {
            let store = Self::read_only(path)?;
            let number = |sql: &str| store.connection.query_row(sql, [], |row| row.get::<_, i64>(0));
            let (version, known) = (number("PRAGMA user_version")?, MIGRATIONS.len() as i64);
            if version > known {
                let why =
                    format!("the database has format {version}, newer than this vigil's {known}; use a newer vigil");
                return Err(Code::Unsupported.error(why));
            }
            if number("SELECT count(*) FROM sqlite_schema")? > 0 && number("PRAGMA application_id")? != APPLICATION_ID {
                return Err(Code::Unsupported.error("the database is another program's; move it aside"));
            }
            Ok(())
        };
        read().map_err(in_file(path))
    }

    /// As [`Self::check`], and reads every page for damage.
    pub fn verify(path: &Path) -> Result<()> {
        Self::check(path)?;
        let read = || -> Result<()> {
            let Self { connection, .. } = Self::read_only(path)?;
            match connection.query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0))?.as_str() {
                "ok" => Ok(()),
                damage => Err(Code::Internal.error(format!("the database is corrupt: {damage}"))),
            }
        };
        if path.exists() { read().map_err(in_file(path)) } else { Ok(()) }
    }

    /// Opens the database, making or migrating it as needed.
    pub fn open(path: &Path, durability: Durability) -> Result<Self> {
        Self::check(path)?;
        Self::connect(path, durability).map_err(in_file(path))
    }

    fn connect(path: &Path, durability: Durability) -> Result<Self> {
        // SQLite would make it readable by all, and gives its journal the same mode.
        let created = OpenOptions::new().create(true).append(true).mode(0o600).open(path);
        drop(created.map_err(|error| Code::StorageFull.error(format!("the database cannot be written: {error}")))?);
        let mut connection = Connection::open(path)?;
        connection.set_prepared_statement_cache_capacity(64);
        // Otherwise SQLite plans some cached statements again for each value that is bound.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
        // In WAL mode NORMAL syncs at checkpoints only: a power cut may lose commits, but never corrupts.
        let synchronous = if durability == Durability::Power { "FULL" } else { "NORMAL" };
        // Checkpoints are taken off the exit path, and a deleted environment is overwritten.
        connection.execute_batch(&format!(
            "PRAGMA synchronous = {synchronous}; PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 0;
             PRAGMA journal_size_limit = 16777216; PRAGMA secure_delete = ON; PRAGMA cache_size = -1024;"
        ))?;
        Migrations::from_slice(MIGRATIONS).to_latest(&mut connection).map_err(|error| match error {
            rusqlite_migration::Error::RusqliteError { err, .. } => err.into(),
            error => Code::Internal.error(format!("the database cannot be migrated: {error}")),
        })?;
        // Where SQLite fails to open one of its files for writing, it silently opens it for reading, and for good.
        if connection.is_readonly(MAIN_DB)? {
            return Err(Code::StorageFull.error("the database could be opened for reading only"));
        }
        connection.busy_timeout(Duration::ZERO)?;
        match connection.execute_batch("BEGIN IMMEDIATE; ROLLBACK") {
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::ReadOnly) => return Err(error.into()),
            _ => connection.busy_timeout(PATIENCE)?,
        }
        let mut store = Self::on(connection, synchronous);
        let log_bytes = store.log_bytes.clone();
        store.connection.wal_hook(Some(move |_: &mut Wal, pages: i32| {
            log_bytes.store(pages.unsigned_abs() as u64 * PAGE_BYTES, Ordering::Relaxed);
            Ok(())
        }))?;
        // Daemons that each die before their first checkpoint would let the log grow for ever, and every start reads it.
        if std::fs::metadata(path.with_extension("db-wal")).is_ok_and(|log| log.len() > INHERITED_LOG_BYTES) {
            let _ = store.checkpoint(true);
        }
        Ok(store)
    }

    /// Commits all that `write` does, or none of it.
    pub fn transact<T>(&self, write: impl FnOnce() -> Result<T>) -> Result<T> {
        self.roll_back()?;
        self.execute("BEGIN IMMEDIATE", [])?;
        let result = write().and_then(|value| self.commit().map(|()| value));
        // If this fails too, it is repeated before the next transaction.
        let _ = self.roll_back();
        result
    }

    fn commit(&self) -> Result<()> {
        let committed = self.connection.prepare_cached("COMMIT")?.execute([]);
        // These mean that the transaction's last page was not written. After any other failure, as of the sync, it was.
        let unwritten = [ffi::SQLITE_FULL, ffi::SQLITE_IOERR_WRITE];
        match committed.as_ref().map_err(rusqlite::Error::sqlite_error) {
            Ok(_) => self.in_doubt.set(false),
            Err(Some(error)) if unwritten.contains(&error.extended_code) => {}
            Err(_) => self.in_doubt.set(true),
        }
        Ok(committed.map(drop)?)
    }

    /// Undoes a transaction that failed. SQLite leaves one that it could not sync in the write-ahead log, where
    /// the next daemon would find it committed. Any later transaction overwrites it, so this makes an empty one.
    fn roll_back(&self) -> Result<()> {
        if !self.connection.is_autocommit() {
            self.execute("ROLLBACK", [])?;
        }
        if self.in_doubt.get() {
            self.connection.pragma_update(None, "synchronous", "OFF")?;
            let overwritten = self.connection.pragma_update(None, "application_id", APPLICATION_ID);
            self.connection.pragma_update(None, "synchronous", self.synchronous)?;
            overwritten?;
            self.in_doubt.set(false);
        }
        Ok(())
    }

    /// Whether a transaction that failed could still take effect, if this process died now.
    pub fn is_in_doubt(&self) -> bool {
        self.in_doubt.get()
    }

    /// Whether a commit waits for a lock. Once one has failed, waiting again would only slow every answer.
    pub fn set_patient(&self, patient: bool) {
        self.patient.set(patient);
        let _ = self.connection.busy_timeout(if patient { PATIENCE } else { Duration::ZERO });
    }

    /// What has been added to the write-ahead log since the last checkpoint.
    pub fn bytes_to_checkpoint(&self) -> u64 {
        let length = self.log_bytes.load(Ordering::Relaxed);
        // The log starts again from its beginning after a checkpoint that no reader held up.
        if length < self.checkpointed.get() {
            self.checkpointed.set(0);
        }
        length - self.checkpointed.get()
    }

    /// Moves the write-ahead log into the database. With `erase` the log is emptied, and deleted rows with it.
    pub fn checkpoint(&self, erase: bool) -> Result<()> {
        let sql = if erase { "PRAGMA wal_checkpoint(TRUNCATE)" } else { "PRAGMA wal_checkpoint(PASSIVE)" };
        self.checkpointed.set(self.log_bytes.load(Ordering::Relaxed));
        let _ = self.connection.busy_timeout(Duration::ZERO);
        let moved =
            self.one(sql, [], |row| Ok((row.get::<_, bool>(0)?, row.get::<_, i64>(1)? == row.get::<_, i64>(2)?)));
        self.set_patient(self.patient.get());
        match moved? {
            Some((true, _)) => Err(Code::StorageFull.error("another program is using the database")),
            Some((false, true)) => {
                self.log_bytes.store(0, Ordering::Relaxed);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// The room inside the file that deleted rows have left.
    pub fn free_bytes(&self) -> Result<u64> {
        Ok(self.one("PRAGMA freelist_count", [], |row| row.get::<_, u64>(0))?.unwrap_or(0) * PAGE_BYTES)
    }

    fn execute(&self, sql: &str, params: impl Params) -> Result<usize> {
        Ok(self.connection.prepare_cached(sql)?.execute(params)?)
    }

    fn one<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnOnce(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Option<T>> {
        Ok(self.connection.prepare_cached(sql)?.query_row(params, read).optional()?)
    }

    fn all<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        Ok(self.connection.prepare_cached(sql)?.query_map(params, read)?.collect::<rusqlite::Result<_>>()?)
    }

    /// The JSON documents in the first column. One that cannot be read is logged and left out, so that it harms no other.
    fn documents<T: DeserializeOwned>(&self, sql: &str, params: impl Params) -> Result<Vec<T>> {
        Ok(self.all(sql, params, document)?.into_iter().flatten().collect())
    }
}

fn document<T: DeserializeOwned>(row: &Row<'_>) -> rusqlite::Result<Option<T>> {
    let parsed = serde_json::from_slice(row.get_ref(0)?.as_bytes()?);
    Ok(parsed.inspect_err(|error| tracing::error!(%error, "a stored row cannot be read, and is passed over")).ok())
}

fn json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| Code::Internal.error(format!("cannot encode a row: {error}")))
}
