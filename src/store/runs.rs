//! The table of runs.

use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ToSqlOutput, ValueRef};
use rusqlite::{Params, ToSql, params};

use super::{Store, document, json};
use crate::api::Result;
use crate::lifecycle::{RunId, Time};
use crate::rules::Record;

/// How many ids one look at a long list of runs gives.
const PAGE: u32 = 512;

impl ToSql for RunId {
    fn to_sql(&self) -> rusqlite::Result<ToSqlOutput<'_>> {
        Ok(self.to_string().into())
    }
}

impl FromSql for RunId {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_str()?.parse().map_err(|error: String| FromSqlError::Other(error.into()))
    }
}

/// Only a run that has this is pruned. A hibernated one is all that leads back to its conversation.
fn closed_at(record: &Record) -> Option<i64> {
    record
        .life
        .ended_at()
        .filter(|_| !record.is_open() && !record.remove && !record.life.is_asleep())
        .map(Time::as_micros)
}

impl Store {
    /// Adds a run as its agent's latest, making the agent if it is new. It replaces an unreadable row of the same id.
    pub fn insert_run(&self, record: &Record, key: Option<&str>) -> Result<()> {
        self.execute(
            "INSERT OR REPLACE INTO runs (n, id, name, parent, key, closed_at, record) VALUES (?, ?, ?, ?, ?, ?, ?)",
            params![record.number, record.id, record.name, record.parent, key, closed_at(record), json(record)?],
        )?;
        self.execute(
            "INSERT INTO agents (name, latest, top, archived) VALUES (?1, ?2, ?3, 0)
             ON CONFLICT DO UPDATE SET latest = ?2, top = ?3, archived = 0",
            params![record.name, record.number, record.parent.is_none()],
        )?;
        Ok(())
    }

    pub fn update_run(&self, record: &Record) -> Result<()> {
        // Naming a column rewrites its index, which would add a page to every commit of a live run.
        match closed_at(record) {
            None => self.execute("UPDATE runs SET record = ? WHERE id = ?", params![json(record)?, record.id]),
            closed => self.execute(
                "UPDATE runs SET record = ?, closed_at = ? WHERE id = ?",
                params![json(record)?, closed, record.id],
            ),
        }
        .map(drop)
    }

    fn records(&self, sql: &str, params: impl Params) -> Result<Vec<Record>> {
        let numbered = self.all(sql, params, |row| {
            let number = row.get(1)?;
            Ok(document(row)?.map(|record| Record { number, ..record }))
        })?;
        Ok(numbered.into_iter().flatten().collect())
    }

    pub fn run(&self, id: RunId) -> Result<Option<Record>> {
        Ok(self.records("SELECT record, n FROM runs WHERE id = ?", [id])?.pop())
    }

    pub fn run_numbered(&self, number: u64) -> Result<Option<Record>> {
        Ok(self.records("SELECT record, n FROM runs WHERE n = ?", [number])?.pop())
    }

    /// The number of a run's row, even if its record cannot be read.
    pub fn run_number(&self, id: RunId) -> Result<Option<u64>> {
        self.one("SELECT n FROM runs WHERE id = ?", [id], |row| row.get(0))
    }

    pub fn last_run_number(&self) -> Result<u64> {
        Ok(self.one("SELECT coalesce(max(n), 0) FROM runs", [], |row| row.get(0))?.unwrap_or(0))
    }

    /// Two of the ids from `first` to `last`, or fewer if there are no more.
    pub fn run_ids_within(&self, first: &str, last: &str) -> Result<Vec<String>> {
        self.all("SELECT id FROM runs WHERE id BETWEEN ? AND ? LIMIT 2", [first, last], |row| row.get(0))
    }

    /// The run that a request with this idempotency key made.
    pub fn run_with_key(&self, key: &str) -> Result<Option<RunId>> {
        self.one("SELECT id FROM runs WHERE key = ?", [key], |row| row.get(0))
    }

    /// The runs that a daemon has something to do about, parents before their subagents.
    pub fn open_runs(&self) -> Result<Vec<Record>> {
        self.records("SELECT record, n FROM runs WHERE closed_at IS NULL ORDER BY n", [])
    }

    /// The numbers of those runs, among which are the hibernated ones.
    pub fn open_numbers(&self) -> Result<Vec<u64>> {
        self.all("SELECT n FROM runs WHERE closed_at IS NULL", [], |row| row.get(0))
    }

    /// The next few of an agent's runs after the number `after`, oldest first.
    pub fn runs_named(&self, name: &str, after: u64) -> Result<Vec<(u64, RunId)>> {
        let sql = "SELECT n, id FROM runs WHERE name = ? AND n > ? ORDER BY n LIMIT ?";
        self.all(sql, params![name, after, PAGE], |row| Ok((row.get(0)?, row.get(1)?)))
    }

    /// The same for a run's subagents.
    pub fn subagents_of(&self, parent: RunId, after: u64) -> Result<Vec<(u64, RunId)>> {
        let sql = "SELECT n, id FROM runs WHERE parent = ? AND n > ? ORDER BY n LIMIT ?";
        self.all(sql, params![parent, after, PAGE], |row| Ok((row.get(0)?, row.get(1)?)))
    }

    /// When the newest closed run ended, after passing over `skip` newer ones.
    pub fn closing_time(&self, skip: u32) -> Result<Option<Time>> {
        let sql = "SELECT closed_at FROM runs WHERE closed_at IS NOT NULL ORDER BY closed_at DESC LIMIT 1 OFFSET ?";
        self.one(sql, [skip], |row| row.get(0).map(Time::from_micros))
    }

    /// The next few closed runs after `(end, number)`, in that order, each with those two. The end is in microseconds.
    pub fn closed_after(&self, (end, number): (i64, u64)) -> Result<Vec<(i64, u64)>> {
        let sql = "SELECT closed_at, n FROM runs WHERE closed_at >= ?1 AND (closed_at > ?1 OR n > ?2) ORDER BY closed_at, n LIMIT ?3";
        self.all(sql, params![end, number, PAGE], |row| Ok((row.get(0)?, row.get(1)?)))
    }

    /// The same among the top-level runs.
    pub fn top_closing_time(&self, skip: u32) -> Result<Option<Time>> {
        let sql = "SELECT closed_at FROM runs WHERE closed_at IS NOT NULL AND +parent IS NULL
                   ORDER BY closed_at DESC LIMIT 1 OFFSET ?";
        self.one(sql, [skip], |row| row.get(0).map(Time::from_micros))
    }

    /// The first few of the closed runs that ended by `cutoff`, oldest first, each with its end.
    /// A top-level run must also have ended by `top`.
    pub fn closed_by(&self, cutoff: Time, top: Option<Time>) -> Result<Vec<(RunId, Time)>> {
        let sql = "SELECT id, closed_at FROM runs WHERE closed_at <= ? AND (+parent IS NOT NULL OR +closed_at <= ?)
                   ORDER BY closed_at LIMIT ?";
        self.all(sql, params![cutoff.as_micros(), top.map(Time::as_micros), PAGE], |row| {
            Ok((row.get(0)?, Time::from_micros(row.get(1)?)))
        })
    }

    /// How many closed runs ended by `cutoff`, and how many agents have no other.
    pub fn count_closed_by(&self, cutoff: Time) -> Result<(u64, u64)> {
        let sql = "SELECT (SELECT count(*) FROM runs WHERE closed_at <= ?1),
                          (SELECT count(*) FROM agents WHERE NOT EXISTS
                              (SELECT 1 FROM runs WHERE runs.name = agents.name AND (closed_at IS NULL OR closed_at > ?1)))";
        Ok(self.one(sql, [cutoff.as_micros()], |row| Ok((row.get(0)?, row.get(1)?)))?.unwrap_or_default())
    }

    /// Deletes a run whose items are gone, and counts what went: the run, and its agent if that has no other.
    pub fn delete_run(&self, id: RunId) -> Result<(u64, u64)> {
        let Some(name) =
            self.one("DELETE FROM runs WHERE id = ? RETURNING name", [id], |row| row.get::<_, String>(0))?
        else {
            return Ok((0, 0));
        };
        let sql = "UPDATE agents SET (latest, top) = (SELECT n, parent IS NULL FROM runs WHERE name = ?1 ORDER BY n DESC LIMIT 1)
                   WHERE name = ?1 AND EXISTS (SELECT 1 FROM runs WHERE name = ?1)";
        if self.execute(sql, [&name])? > 0 {
            return Ok((1, 0));
        }
        self.execute("DELETE FROM launches WHERE name = ?", [&name])?;
        self.execute("DELETE FROM agents WHERE name = ?", [&name])?;
        Ok((1, 1))
    }
}
