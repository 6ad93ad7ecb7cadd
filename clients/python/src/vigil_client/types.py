"""The types of the HTTP API, whose fields docs/openapi.json describes. generate.py writes this file.

`…Options` are the optional fields of a request's body, and `…Query` those of its query.
"""

# fmt: off
from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, NotRequired, TypedDict

Argument = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Duration = float | timedelta | str
"""Seconds, or text such as `90s`."""


class Base64(TypedDict):
    base64: str


Text = str | Base64
"""An argument, path or value in an answer. `decode` gives its bytes."""
Activity = Literal["waiting", "working", "idle"]

class Affected(TypedDict):
    left: int
    reasons: list[str]
    tasks: int


class Answer(TypedDict):
    result: NotRequired[Any]


class AnswerOptions(TypedDict, total=False):
    result: Any


class Applied(TypedDict):
    agents: list[ApplyStep]
    dry_run: bool


class Apply(TypedDict):
    agents: list[Launch]
    dry_run: NotRequired[bool]
    manifest: str
    prune: NotRequired[bool]
    queues: NotRequired[dict[str, QueueChanges]]


class ApplyOptions(TypedDict, total=False):
    dry_run: bool
    prune: bool
    queues: Mapping[str, QueueChanges]

ApplyAction = Literal["create", "replace", "relabel", "start", "unchanged", "remove", "undeclared"]

class ApplyStep(TypedDict):
    action: ApplyAction
    changed: list[str]
    error: Error | None
    name: str
    run: str | None
    state: State | None
    task: NotRequired[Task | None]
    warnings: NotRequired[list[str]]


class Cancel(TypedDict):
    reason: NotRequired[str | None]


class CancelOptions(TypedDict, total=False):
    reason: str | None


class Capture(TypedDict):
    text: str

Cause = Literal["exit_code", "signal", "oom", "requested", "timeout", "idle_timeout", "unhealthy", "parent_ended", "owner_died", "shutdown", "launch", "reboot", "status_unavailable"]

class Claim(TypedDict):
    input_bytes: int
    stderr_taken: int
    stdout_taken: int
    writer: int

Code = Literal["not_found", "agent_busy", "agent_live", "not_running", "launch_failed", "item_closed", "approval_expired", "unsupported", "invalid", "too_large", "storage_full", "at_capacity", "still_stopping", "daemon_unreachable", "cursor_expired", "superseded", "forbidden", "keeper_unreachable", "keeper_unfit", "not_ready", "timed_out", "queued", "cancelled", "internal"]

class Command(TypedDict):
    clear_env: NotRequired[bool]
    command: list[Text]
    cpus: NotRequired[float | None]
    cwd: NotRequired[Text | None]
    env: NotRequired[dict[str, Text]]
    env_entries: NotRequired[list[Text]]
    grace: NotRequired[str | None]
    idle_timeout: NotRequired[str | None]
    input: NotRequired[Text | None]
    isolate_signals: NotRequired[bool]
    labels: NotRequired[dict[str, str]]
    memory: NotRequired[int | str | None]
    name: NotRequired[str | None]
    no_parent: NotRequired[bool]
    open_files: NotRequired[Rlimit | None]
    output_max: NotRequired[int | str | None]
    owner: NotRequired[int | None]
    parent: NotRequired[str | None]
    pids: NotRequired[int | None]
    timeout: NotRequired[str | None]
    umask: NotRequired[int | None]
    unset_env: NotRequired[list[Text]]


class CommandOptions(TypedDict, total=False):
    clear_env: bool
    cpus: float | None
    cwd: Argument | None
    env: Mapping[str, Argument]
    env_entries: Sequence[Argument]
    grace: Duration | None
    idle_timeout: Duration | None
    input: Argument | None
    isolate_signals: bool
    labels: Mapping[str, str]
    memory: int | str | None
    name: str | None
    no_parent: bool
    open_files: Rlimit | None
    output_max: int | str | None
    owner: int | None
    parent: str | None
    pids: int | None
    timeout: Duration | None
    umask: int | None
    unset_env: Sequence[Argument]


class CursorAt(TypedDict):
    cursor: str

Descriptor = Literal["stdin", "stdout", "stderr", "controlling", "stdout_source", "stderr_source", "stdout_copy", "stderr_copy", "input", "pidfd"]

class EndItem(TypedDict):
    result: NotRequired[Any]
    state: NotRequired[ItemState | None]


class EndItemOptions(TypedDict, total=False):
    result: Any
    state: ItemState | None


class Error(TypedDict):
    code: Code
    message: str
    run: NotRequired[str | None]


class ErrorBody(TypedDict):
    error: Error


class Event(TypedDict):
    epoch: str
    item: NotRequired[Item | None]
    kind: str
    queue: NotRequired[Queue | None]
    run: NotRequired[Run | None]
    seq: int
    task: NotRequired[Task | None]
    time: str


class Finished(TypedDict):
    activity: Activity | None
    activity_since: str | None
    archived: bool
    attempt: int
    background: bool
    cause: Cause | None
    cgroup: Text | None
    command: list[Text]
    cwd: Text | None
    dropped_bytes: int | None
    ended_at: str | None
    errno: int | None
    error: str | None
    error_step: str | None
    exit_code: int | None
    health: Health | None
    hibernated: bool
    id: str
    input_bytes: int
    items: NotRequired[list[Item] | None]
    labels: dict[str, str]
    left_behind: list[LeftBehind]
    limits: Limits
    name: str
    next_restart_at: str | None
    node: NotRequired[str | None]
    oom_kills: int
    parent: str | None
    pid: int | None
    processes: NotRequired[list[Process] | None]
    queue: NotRequired[str | None]
    restart: Restart
    restart_gave_up: str | None
    restart_waits: str | None
    session: NotRequired[Session | None]
    signal: str | None
    started_at: str
    state: State
    stop_reason: str | None
    suspended: bool | None
    task: NotRequired[str | None]
    tracked: bool
    tree_usage: Usage
    tty: bool
    unrecorded: NotRequired[bool]
    usage: Usage
    warnings: NotRequired[list[str]]
    stderr: Text
    stderr_dropped: int
    stdout: Text
    stdout_dropped: int

Health = Literal["unknown", "healthy", "unhealthy"]

class Hibernate(TypedDict):
    grace: NotRequired[str | None]


class HibernateOptions(TypedDict, total=False):
    grace: Duration | None


class Inheritance(TypedDict):
    replaceable: bool
    warnings: list[str]


class Item(TypedDict):
    background: bool
    child: str | None
    data: Any
    ended_at: str | None
    expires_at: str | None
    id: str
    key: str | None
    kind: ItemKind
    mirrored: bool
    parent: str | None
    result: Any
    run: str
    session: str | None
    started_at: str
    state: ItemState
    title: str | None

ItemKind = Literal["turn", "command", "tool", "subagent", "approval"]
ItemState = Literal["pending", "running", "completed", "failed", "cancelled", "interrupted", "allowed", "denied", "expired"]

class Kill(TypedDict):
    signal: NotRequired[str | None]


class KillOptions(TypedDict, total=False):
    signal: str | None


class LabelChanges(TypedDict):
    set: NotRequired[dict[str, str]]
    unset: NotRequired[list[str]]


class LabelChangesOptions(TypedDict, total=False):
    set: Mapping[str, str]
    unset: Sequence[str]


class Launch(TypedDict):
    acp: NotRequired[bool]
    activity_timeout: NotRequired[str | None]
    after: NotRequired[list[str]]
    background: NotRequired[bool]
    backoff: NotRequired[str | None]
    clear_env: NotRequired[bool]
    command: list[Text]
    cpus: NotRequired[float | None]
    cwd: NotRequired[Text | None]
    env: NotRequired[dict[str, Text]]
    env_entries: NotRequired[list[Text]]
    foreground: NotRequired[list[Descriptor] | None]
    grace: NotRequired[str | None]
    healthy_after: NotRequired[str | None]
    heartbeat: NotRequired[str | None]
    hibernate_after: NotRequired[str | None]
    idle_timeout: NotRequired[str | None]
    in_place: NotRequired[bool]
    interactive: NotRequired[bool]
    isolate_signals: NotRequired[bool]
    keep: NotRequired[str | None]
    labels: NotRequired[dict[str, str]]
    leftovers: NotRequired[Leftovers]
    log_max: NotRequired[int | str | None]
    lossless: NotRequired[bool]
    max_backoff: NotRequired[str | None]
    max_restarts: NotRequired[int | None]
    memory: NotRequired[int | str | None]
    name: NotRequired[str | None]
    no_parent: NotRequired[bool]
    open_files: NotRequired[Rlimit | None]
    owner: NotRequired[int | None]
    parent: NotRequired[str | None]
    pids: NotRequired[int | None]
    priority: NotRequired[int | None]
    queue: NotRequired[str | None]
    remove: NotRequired[bool]
    restart: NotRequired[Restart]
    resume: NotRequired[Session | None]
    scrollback: NotRequired[int | None]
    timeout: NotRequired[str | None]
    tty: NotRequired[bool]
    tty_size: NotRequired[TtySize | None]
    umask: NotRequired[int | None]
    unset_env: NotRequired[list[Text]]
    wrap: NotRequired[bool]


class LaunchOptions(TypedDict, total=False):
    activity_timeout: Duration | None
    background: bool
    backoff: Duration | None
    clear_env: bool
    cpus: float | None
    cwd: Argument | None
    env: Mapping[str, Argument]
    env_entries: Sequence[Argument]
    grace: Duration | None
    healthy_after: Duration | None
    heartbeat: Duration | None
    hibernate_after: Duration | None
    idle_timeout: Duration | None
    interactive: bool
    isolate_signals: bool
    labels: Mapping[str, str]
    leftovers: Leftovers
    log_max: int | str | None
    lossless: bool
    max_backoff: Duration | None
    max_restarts: int | None
    memory: int | str | None
    name: str | None
    no_parent: bool
    open_files: Rlimit | None
    owner: int | None
    parent: str | None
    pids: int | None
    remove: bool
    restart: Restart
    resume: Session | None
    scrollback: int | None
    timeout: Duration | None
    tty: bool
    tty_size: TtySize | None
    umask: int | None
    unset_env: Sequence[Argument]


class LaunchFailure(TypedDict):
    errno: NotRequired[int | None]
    message: str
    step: str


class LeftBehind(TypedDict):
    command: list[Text]
    pid: int

Leftovers = Literal["stop", "keep"]

class Limits(TypedDict):
    cpus: float | None
    memory: int | str | None
    pids: int | None


class OpenItem(TypedDict):
    background: NotRequired[bool]
    child: NotRequired[str | None]
    data: NotRequired[Any]
    key: NotRequired[str | None]
    kind: ItemKind
    mirrored: NotRequired[bool]
    parent: NotRequired[str | None]
    pending: NotRequired[bool]
    session: NotRequired[str | None]
    supersede: NotRequired[bool]
    timeout: NotRequired[str | None]
    title: NotRequired[str | None]


class OpenItemOptions(TypedDict, total=False):
    background: bool
    child: str | None
    data: Any
    key: str | None
    mirrored: bool
    parent: str | None
    pending: bool
    session: str | None
    supersede: bool
    timeout: Duration | None
    title: str | None


class Process(TypedDict):
    command: list[Text]
    parent_pid: int
    pid: int


class Prune(TypedDict):
    dry_run: NotRequired[bool]
    keep: NotRequired[int | None]
    older_than: NotRequired[str | None]


class PruneOptions(TypedDict, total=False):
    dry_run: bool
    keep: int | None
    older_than: Duration | None


class Pruned(TypedDict):
    agents: int
    events: int
    runs: int
    tasks: NotRequired[int]


class Queue(TypedDict):
    busy: int
    cancelled: int
    exited: int
    failed: int
    max_queued: int
    name: str
    parallel: int | None
    paused: bool
    queued: int
    running: int


class QueueChanges(TypedDict):
    max_queued: NotRequired[int | None]
    parallel: NotRequired[int | None]
    paused: NotRequired[bool | None]


class QueueChangesOptions(TypedDict, total=False):
    max_queued: int | None
    parallel: int | None
    paused: bool | None


class Relaunch(TypedDict):
    env: NotRequired[dict[str, Text]]
    grace: NotRequired[str | None]
    if_idle: NotRequired[bool]
    main_first: NotRequired[bool]
    reason: NotRequired[str | None]
    unset_env: NotRequired[list[Text]]
    wait: NotRequired[str | None]


class RelaunchOptions(TypedDict, total=False):
    env: Mapping[str, Argument]
    grace: Duration | None
    if_idle: bool
    main_first: bool
    reason: str | None
    unset_env: Sequence[Argument]
    wait: Duration | None


class Requeue(TypedDict):
    all: NotRequired[bool]


class RequeueOptions(TypedDict, total=False):
    all: bool

Restart = Literal["never", "on-failure", "always"]

class Rlimit(TypedDict):
    hard: int
    soft: int


class Run(TypedDict):
    activity: Activity | None
    activity_since: str | None
    archived: bool
    attempt: int
    background: bool
    cause: Cause | None
    cgroup: Text | None
    command: list[Text]
    cwd: Text | None
    dropped_bytes: int | None
    ended_at: str | None
    errno: int | None
    error: str | None
    error_step: str | None
    exit_code: int | None
    health: Health | None
    hibernated: bool
    id: str
    input_bytes: int
    items: NotRequired[list[Item] | None]
    labels: dict[str, str]
    left_behind: list[LeftBehind]
    limits: Limits
    name: str
    next_restart_at: str | None
    node: NotRequired[str | None]
    oom_kills: int
    parent: str | None
    pid: int | None
    processes: NotRequired[list[Process] | None]
    queue: NotRequired[str | None]
    restart: Restart
    restart_gave_up: str | None
    restart_waits: str | None
    session: NotRequired[Session | None]
    signal: str | None
    started_at: str
    state: State
    stop_reason: str | None
    suspended: bool | None
    task: NotRequired[str | None]
    tracked: bool
    tree_usage: Usage
    tty: bool
    unrecorded: NotRequired[bool]
    usage: Usage
    warnings: NotRequired[list[str]]


class SendText(TypedDict):
    text: Text
    wait_ready: NotRequired[str | None]
    writer: NotRequired[int | None]


class SendTextOptions(TypedDict, total=False):
    wait_ready: Duration | None
    writer: int | None


class Session(TypedDict):
    agent: str
    background: NotRequired[bool]
    directory: NotRequired[Text | None]
    empty: NotRequired[bool]
    id: str
    pid: NotRequired[int | None]
    transcript: NotRequired[Text | None]
    unsaved: NotRequired[bool]


class SessionOptions(TypedDict, total=False):
    background: bool
    directory: Argument | None
    empty: bool
    pid: int | None
    transcript: Argument | None
    unsaved: bool


class Shutdown(TypedDict):
    all: NotRequired[bool]
    host: NotRequired[bool]


class ShutdownOptions(TypedDict, total=False):
    all: bool
    host: bool


class Start(TypedDict):
    env: NotRequired[dict[str, Text]]
    resume: NotRequired[bool]
    unset_env: NotRequired[list[Text]]


class StartOptions(TypedDict, total=False):
    env: Mapping[str, Argument]
    resume: bool
    unset_env: Sequence[Argument]

State = Literal["starting", "running", "paused", "lingering", "stopping", "exited", "crashed", "stopped", "error", "lost"]

class Status(TypedDict):
    cgroup_root: Text
    daemon_pid: int
    durability: str
    epoch: str
    home: Text
    keeper_error: NotRequired[str | None]
    keeper_pid: int | None
    keeper_version: str | None
    live_runs: int
    seq: int
    started_at: str
    storage_error: str | None
    version: str


class Stop(TypedDict):
    grace: NotRequired[str | None]
    if_idle: NotRequired[bool]
    main_first: NotRequired[bool]
    reason: NotRequired[str | None]
    turn: NotRequired[bool]
    wait: NotRequired[str | None]


class StopOptions(TypedDict, total=False):
    grace: Duration | None
    if_idle: bool
    main_first: bool
    reason: str | None
    turn: bool
    wait: Duration | None

Stream = Literal["stdout", "stderr"]

class Taken(TypedDict):
    offset: int
    stream: NotRequired[Stream]
    writer: NotRequired[int | None]


class TakenOptions(TypedDict, total=False):
    stream: Stream
    writer: int | None


class Task(TypedDict):
    after: list[str]
    command: list[Text]
    cwd: Text | None
    ended_at: str | None
    id: str
    labels: dict[str, str]
    name: str
    priority: int
    queue: str
    queued_at: str
    reason: str | None
    result: State | None
    run: str | None
    started_at: str | None
    state: TaskState
    warnings: NotRequired[list[str]]

TaskState = Literal["queued", "started", "cancelled"]

class Track(TypedDict):
    labels: NotRequired[dict[str, str]]
    name: NotRequired[str | None]
    pid: int


class TrackOptions(TypedDict, total=False):
    labels: Mapping[str, str]
    name: str | None


class TtySize(TypedDict):
    cols: int
    rows: int


class Upgrade(TypedDict):
    binary: Text


class Usage(TypedDict):
    cpu_usec: int | None
    memory_bytes: int | None
    memory_peak_bytes: int | None
    pids_denied: int | None
    pids_peak: int | None


class Written(TypedDict):
    input_bytes: int


class EnqueueOptions(LaunchOptions, total=False):
    after: Sequence[str]
    priority: int | None
    queue: str | None


class EventsQuery(TypedDict, total=False):
    since: str
    follow: bool
    run: Sequence[str]
    label: Sequence[str]
    kind: Sequence[str]


class CursorQuery(TypedDict, total=False):
    since: str


class AllHistoryQuery(TypedDict, total=False):
    since: str
    until: str
    state: str
    label: Sequence[str]
    top_level: bool
    limit: int
    after: str


class ListItemsQuery(TypedDict, total=False):
    run: str
    kind: ItemKind
    key: str
    session: str
    open: bool
    agent: str
    limit: int
    after: str


class ListRunsQuery(TypedDict, total=False):
    live: bool
    all: bool
    label: Sequence[str]
    state: str
    activity: str
    limit: int
    after: str


class RemoveQuery(TypedDict, total=False):
    only: bool


class AttachQuery(TypedDict, total=False):
    rows: int
    cols: int
    read_only: bool
    history: int


class CaptureQuery(TypedDict, total=False):
    formatted: bool
    history: int


class WriteInputQuery(TypedDict, total=False):
    offset: int
    close: bool
    writer: int
    wait_ready: str


class ReadLogsQuery(TypedDict, total=False):
    tail: int
    tail_bytes: int
    since: str
    follow: bool
    stdout_offset: int
    stderr_offset: int
    plain: bool
    sizes: bool


class ReadOutputQuery(TypedDict, total=False):
    stream: Literal["stdout", "stderr"]
    offset: int
    follow: bool
    peek: bool
    writer: int


class CloseOutputQuery(TypedDict, total=False):
    stream: Literal["stdout", "stderr"]


class WaitQuery(TypedDict, total=False):
    until: Literal["main", "end", "tree", "final", "suspended"]
    activity: str


class ListTasksQuery(TypedDict, total=False):
    queue: str
    state: Literal["queued", "started", "cancelled"]
    label: Sequence[str]
    limit: int
    after: str


class WaitForTaskQuery(TypedDict, total=False):
    started: bool


DURATIONS = frozenset(["activity_timeout", "backoff", "grace", "healthy_after", "heartbeat", "hibernate_after", "idle_timeout", "max_backoff", "older_than", "timeout", "wait", "wait_ready"])
