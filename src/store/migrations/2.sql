CREATE TABLE queues (
    name     TEXT PRIMARY KEY,
    settings TEXT NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TABLE tasks (
    n        INTEGER PRIMARY KEY,
    id       TEXT NOT NULL UNIQUE,
    name     TEXT NOT NULL UNIQUE,
    queue    TEXT NOT NULL,
    key      TEXT,    -- its Idempotency-Key
    source   TEXT,    -- the manifest that declares it
    standing TEXT NOT NULL,
    ended_at INTEGER, -- microseconds; null while it is queued or running
    record   TEXT NOT NULL
) STRICT;
CREATE INDEX tasks_by_queue ON tasks (queue);
CREATE UNIQUE INDEX tasks_by_key ON tasks (key) WHERE key IS NOT NULL;
CREATE INDEX tasks_by_source ON tasks (source) WHERE source IS NOT NULL;
CREATE INDEX tasks_unfinished ON tasks (n) WHERE ended_at IS NULL;
CREATE INDEX tasks_by_end ON tasks (standing, ended_at) WHERE ended_at IS NOT NULL;

-- The environment of a task that is queued or can be retried. Like `launches`, it is read only to launch.
CREATE TABLE task_launches (
    task   INTEGER PRIMARY KEY, -- tasks.n
    launch TEXT NOT NULL
) STRICT;

-- The dependencies that have not exited.
CREATE TABLE waits (
    name    TEXT NOT NULL,
    task    INTEGER NOT NULL, -- tasks.n
    failure TEXT,             -- why it never will
    PRIMARY KEY (name, task)
) STRICT, WITHOUT ROWID;
CREATE INDEX waits_by_task ON waits (task);
