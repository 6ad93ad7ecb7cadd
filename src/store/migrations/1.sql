-- "vigl", so that another program's database is never taken for ours.
PRAGMA application_id = 1986619244;

CREATE TABLE agents (
    name     TEXT PRIMARY KEY,
    latest   INTEGER NOT NULL, -- runs.n
    top      INTEGER NOT NULL, -- whether that run has no parent
    archived INTEGER NOT NULL,
    source   TEXT              -- the manifest that declares it
) STRICT, WITHOUT ROWID;
CREATE INDEX agents_listed ON agents (latest) WHERE top AND NOT archived;
CREATE INDEX agents_by_source ON agents (source) WHERE source IS NOT NULL;

-- The only place that holds an environment. It is apart so that listing agents never reads it.
CREATE TABLE launches (
    name   TEXT PRIMARY KEY,
    launch TEXT NOT NULL
) STRICT;

CREATE TABLE runs (
    n         INTEGER PRIMARY KEY,
    id        TEXT NOT NULL UNIQUE,
    name      TEXT NOT NULL,
    parent    TEXT,
    key       TEXT,    -- its Idempotency-Key
    closed_at INTEGER, -- microseconds; null while a daemon has something to do about it
    record    TEXT NOT NULL
) STRICT;
CREATE INDEX runs_by_name ON runs (name);
CREATE INDEX runs_by_parent ON runs (parent) WHERE parent IS NOT NULL;
CREATE UNIQUE INDEX runs_by_key ON runs (key) WHERE key IS NOT NULL;
CREATE INDEX runs_by_closing ON runs (closed_at);

CREATE TABLE items (
    n       INTEGER PRIMARY KEY,
    id      TEXT NOT NULL UNIQUE,
    run     TEXT NOT NULL,
    parent  TEXT,
    key     TEXT,
    session TEXT,
    kind    TEXT NOT NULL,
    child   TEXT,
    open    INTEGER NOT NULL,
    expires INTEGER, -- nanoseconds on the monotonic clock of its run's boot
    item    TEXT NOT NULL
) STRICT;
CREATE UNIQUE INDEX items_by_key ON items (run, key);
CREATE INDEX items_open ON items (run, kind) WHERE open;
CREATE INDEX items_open_by_parent ON items (parent) WHERE open AND parent IS NOT NULL;
CREATE INDEX items_open_by_child ON items (child) WHERE open AND child IS NOT NULL;

CREATE TABLE events (
    seq   INTEGER PRIMARY KEY,
    epoch TEXT NOT NULL,
    time  INTEGER NOT NULL,
    event TEXT NOT NULL
) STRICT;

CREATE TABLE epochs (
    first_seq INTEGER PRIMARY KEY,
    epoch     TEXT NOT NULL UNIQUE
) STRICT;
