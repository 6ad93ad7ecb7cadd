//! The tables of queues and tasks, of how to launch each task, and of what each waits for.

use rusqlite::{Params, Row, params};

use super::agents::Stored;
use super::{Store, document, json};
use crate::api::{Launch, Result, TaskId};
use crate::lifecycle::{Attributes, Time};
use crate::rules::Declared;
use crate::rules::tasks::{Settings, Standing, TaskRecord, Wait};

/// How many tasks one look at a long list gives.
const PAGE: u32 = 512;

/// A row's `record` and `n`. None if the record cannot be read.
fn numbered(row: &Row<'_>) -> rusqlite::Result<Option<TaskRecord>> {
    let number = row.get(1)?;
    Ok(document(row)?.map(|task| TaskRecord { number, ..task }))
}

impl Store {
    pub fn queues(&self) -> Result<Vec<(String, Option<Settings>)>> {
        self.all("SELECT settings, name FROM queues", [], |row| Ok((row.get(1)?, document(row)?)))
    }

    /// None deletes the queue.
    pub fn set_queue(&self, name: &str, settings: Option<&Settings>) -> Result<()> {
        match settings {
            Some(settings) => {
                self.execute("INSERT OR REPLACE INTO queues VALUES (?, ?)", params![name, json(settings)?])
            }
            None => self.execute("DELETE FROM queues WHERE name = ?", [name]),
        }
        .map(drop)
    }

    /// Adds a queued task, and gives its number. It replaces an unreadable row of the same name.
    pub fn insert_task(&self, task: &TaskRecord, key: Option<&str>) -> Result<u64> {
        self.execute(
            "INSERT OR REPLACE INTO tasks (id, name, queue, key, source, standing, record) VALUES (?, ?, ?, ?, ?, 'queued', ?)",
            params![task.id.to_string(), task.name, task.queue, key, task.source, json(task)?],
        )?;
        Ok(self.connection.last_insert_rowid() as u64)
    }

    pub fn update_task(&self, task: &TaskRecord) -> Result<()> {
        let (standing, ended_at): (&str, _) = (task.standing.into(), task.ended_at.map(Time::as_micros));
        let sql = "UPDATE tasks SET standing = ?, ended_at = ?, record = ? WHERE n = ?";
        self.execute(sql, params![standing, ended_at, json(task)?, task.number]).map(drop)
    }

    pub fn delete_task(&self, number: u64) -> Result<()> {
        self.set_waits(number, &[])?;
        self.declare_task(number, None)?;
        self.execute("DELETE FROM tasks WHERE n = ?", [number]).map(drop)
    }

    fn tasks(&self, sql: &str, params: impl Params) -> Result<Vec<TaskRecord>> {
        Ok(self.all(sql, params, numbered)?.into_iter().flatten().collect())
    }

    pub fn task(&self, id: TaskId) -> Result<Option<TaskRecord>> {
        Ok(self.tasks("SELECT record, n FROM tasks WHERE id = ?", [id.to_string()])?.pop())
    }

    /// At most two of the ids in a range.
    pub fn task_ids_within(&self, first: &str, last: &str) -> Result<Vec<String>> {
        self.all("SELECT id FROM tasks WHERE id BETWEEN ? AND ? LIMIT 2", [first, last], |row| row.get(0))
    }

    pub fn task_named(&self, name: &str) -> Result<Option<TaskRecord>> {
        Ok(self.tasks("SELECT record, n FROM tasks WHERE name = ?", [name])?.pop())
    }

    pub fn task_numbered(&self, number: u64) -> Result<Option<TaskRecord>> {
        Ok(self.tasks("SELECT record, n FROM tasks WHERE n = ?", [number])?.pop())
    }

    /// The task that a request with this idempotency key made.
    pub fn task_with_key(&self, key: &str) -> Result<Option<TaskRecord>> {
        Ok(self.tasks("SELECT record, n FROM tasks WHERE key = ?", [key])?.pop())
    }

    /// The names of the queued tasks that a manifest declares.
    pub fn tasks_from(&self, source: &str) -> Result<Vec<String>> {
        self.all("SELECT name FROM tasks WHERE source = ? AND standing = 'queued'", [source], |row| row.get(0))
    }

    /// The names of the tasks that have started and have no result.
    pub fn running_tasks(&self) -> Result<Vec<String>> {
        let sql = "SELECT name FROM tasks INDEXED BY tasks_unfinished WHERE ended_at IS NULL AND standing = 'running'";
        self.all(sql, [], |row| row.get(0))
    }

    /// The numbers of the next few tasks after `after`, oldest first. Only an index is read, so with a `queue` they
    /// include finished ones even if only `unfinished` ones are wanted.
    pub fn task_numbers(&self, queue: Option<&str>, unfinished: bool, after: u64) -> Result<Vec<u64>> {
        let rows = match (queue, unfinished) {
            (Some(_), _) => "INDEXED BY tasks_by_queue WHERE queue = ?1",
            (None, true) => "INDEXED BY tasks_unfinished WHERE ended_at IS NULL",
            (None, false) => "WHERE true",
        };
        let sql = format!("SELECT n FROM tasks {rows} AND n > ?2 ORDER BY n LIMIT ?3");
        self.all(&sql, params![queue, after, PAGE], |row| row.get(0))
    }

    /// Visits the tasks that are queued or running. `visit` may only read.
    pub fn each_unfinished_task(&self, mut visit: impl FnMut(TaskRecord) -> Result<()>) -> Result<()> {
        let sql = "SELECT record, n FROM tasks INDEXED BY tasks_unfinished WHERE ended_at IS NULL";
        let mut statement = self.connection.prepare(sql)?;
        statement.query_map([], numbered)?.try_for_each(|task| task?.map_or(Ok(()), &mut visit))
    }

    /// Visits every task, oldest first. `visit` may change it.
    fn each_task(&self, mut visit: impl FnMut(TaskRecord) -> Result<()>) -> Result<()> {
        let mut numbers = self.task_numbers(None, false, 0)?;
        while let Some(&last) = numbers.last() {
            numbers.iter().try_for_each(|number| self.task_numbered(*number)?.map_or(Ok(()), &mut visit))?;
            numbers = self.task_numbers(None, false, last)?;
        }
        Ok(())
    }

    /// How many finished tasks each queue has in each standing.
    pub fn count_finished_tasks(&self) -> Result<Vec<(String, Standing, u64)>> {
        let sql = "SELECT queue, standing, count(*) FROM tasks WHERE ended_at IS NOT NULL GROUP BY 1, 2";
        let counts = self.all(sql, [], |row| Ok((row.get(0)?, row.get::<_, String>(1)?, row.get(2)?)))?;
        Ok(counts
            .into_iter()
            .filter_map(|(queue, standing, count)| Some((queue, standing.parse().ok()?, count)))
            .collect())
    }

    /// The first few of the tasks that came to `standing` by `cutoff`.
    pub fn tasks_ended_by(&self, standing: Standing, cutoff: Time) -> Result<Vec<u64>> {
        let sql = "SELECT n FROM tasks INDEXED BY tasks_by_end WHERE standing = ? AND ended_at <= ? LIMIT ?";
        self.all(sql, params![<&str>::from(standing), cutoff.as_micros(), PAGE], |row| row.get(0))
    }

    pub fn count_tasks_ended_by(&self, cutoff: Time) -> Result<u64> {
        Ok(self
            .one("SELECT count(*) FROM tasks WHERE ended_at <= ?", [cutoff.as_micros()], |row| row.get(0))?
            .unwrap_or(0))
    }

    /// None once a task has no use for it, or its run has had it deleted.
    pub fn task_launch(&self, task: &TaskRecord) -> Result<Option<Declared>> {
        let stored: Option<Stored<Launch, Attributes>> =
            self.documents("SELECT launch FROM task_launches WHERE task = ?", [task.number])?.pop();
        Ok(stored.map(|Stored { launch, attributes }| Declared { launch, source: task.source.clone(), attributes }))
    }

    pub fn declare_task(&self, number: u64, declared: Option<&Declared>) -> Result<()> {
        match declared {
            Some(Declared { launch, attributes, .. }) => {
                let stored = json(&Stored { launch, attributes })?;
                self.execute("INSERT OR REPLACE INTO task_launches VALUES (?, ?)", params![number, stored])
            }
            None => self.execute("DELETE FROM task_launches WHERE task = ?", [number]),
        }
        .map(drop)
    }

    /// Keeps its agent's launch for a retry, which may come after the agent has been pruned.
    pub fn keep_launch_for(&self, task: &TaskRecord) -> Result<()> {
        let sql = "INSERT OR IGNORE INTO task_launches SELECT ?, launch FROM launches WHERE name = ?";
        self.execute(sql, params![task.number, task.name]).map(drop)
    }

    pub fn waits_of(&self, number: u64) -> Result<Vec<Wait>> {
        let sql = "SELECT name, failure FROM waits INDEXED BY waits_by_task WHERE task = ?";
        self.all(sql, [number], |row| Ok(Wait { name: row.get(0)?, failure: row.get(1)? }))
    }

    pub fn set_waits(&self, number: u64, waits: &[Wait]) -> Result<()> {
        self.execute("DELETE FROM waits WHERE task = ?", [number])?;
        waits.iter().try_for_each(|Wait { name, failure }| {
            self.execute("INSERT INTO waits VALUES (?, ?, ?)", params![name, number, failure]).map(drop)
        })
    }

    /// Gives an agent's result to all that still wait for it.
    pub fn settle_waits(&self, Wait { name, failure }: &Wait) -> Result<()> {
        match failure {
            Some(_) => {
                self.execute("UPDATE waits SET failure = ? WHERE name = ? AND failure IS NULL", params![failure, name])
            }
            None => self.execute("DELETE FROM waits WHERE name = ? AND failure IS NULL", [name]),
        }
        .map(drop)
    }

    /// The tasks for which the agent `name` has failed, oldest first.
    pub fn let_down_by(&self, name: &str) -> Result<Vec<u64>> {
        self.all("SELECT task FROM waits WHERE name = ? AND failure IS NOT NULL ORDER BY task", [name], |row| {
            row.get(0)
        })
    }

    /// Makes sure that a backup starts no task a second time. Each becomes what it is in `newer`, the database that
    /// the backup replaces. One that is queued and that `newer` cannot vouch for is cancelled. Gives their count.
    pub fn catch_up_tasks(&self, newer: Option<&Self>, now: Time) -> Result<u64> {
        let read = |id| {
            let (newer, task) = newer.and_then(|newer| Some((newer, newer.task(id).ok()??)))?;
            Some((newer.waits_of(task.number).ok()?, newer.task_launch(&task).ok()?, task))
        };
        let mut cancelled = 0;
        self.transact(|| {
            self.each_task(|old| match read(old.id) {
                Some((waits, declared, task)) => {
                    // A run that is adopted from its cgroup has no launch but the one that the backup holds.
                    if task.standing != Standing::Running {
                        self.declare_task(old.number, declared.as_ref())?;
                    }
                    self.set_waits(old.number, &waits)?;
                    self.update_task(&TaskRecord { number: old.number, ..task })
                }
                None if old.standing == Standing::Queued => {
                    cancelled += 1;
                    let reason = "it is from a backup, and may have run since that was made".into();
                    self.update_task(&old.cancelled(reason, None, now))
                }
                None => Ok(()),
            })
        })?;
        Ok(cancelled)
    }
}
