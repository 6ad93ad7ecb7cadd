"""One method for each route, for both clients."""

from __future__ import annotations

import contextlib
import copy
import json
import os
import re
import subprocess
import time
import uuid
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, NamedTuple, Unpack, cast
from urllib.parse import quote

from . import _wire
from . import types as t
from ._connection import Backoff, Connection, Request
from ._io import Asyncio, Blocking
from .errors import Invalid, KeyReused, LaunchFailed, NotFound, OutputGap, Queued, _launch_failed

ALL_OUTPUT = 1 << 30
"""The cap on each output of a `run` that gives none."""


class Snapshot(NamedTuple):
    runs: list[t.Run]
    cursor: str
    """From here `events` gives every later change."""


class Completed(subprocess.CompletedProcess[bytes]):
    """What `subprocess.run` gives, and more."""

    def __init__(self, args: Any, run: t.Finished) -> None:
        stdout, stderr = _wire.decode(run["stdout"]), _wire.decode(run["stderr"])
        super().__init__(args, _wire.returncode(run), stdout, stderr)
        self.run: t.Run = run
        """The ended run, with its `cause` and `usage`."""
        self.stdout_dropped, self.stderr_dropped = run["stdout_dropped"], run["stderr_dropped"]


def _run_path(ref: str, rest: str = "") -> str:
    return f"/v1/runs/{quote(ref, safe='')}{rest}"


def _item_path(item: str, rest: str = "") -> str:
    return f"/v1/items/{quote(item, safe='')}{rest}"


def _task_path(ref: str, rest: str = "") -> str:
    return f"/v1/tasks/{quote(ref, safe='')}{rest}"


def _queue_path(name: str, rest: str = "") -> str:
    return f"/v1/queues/{quote(name, safe='')}{rest}"


def _once(key: str | None) -> dict[str, str]:
    if key is not None and (not key.isprintable() or key != key.strip()):
        raise Invalid(f"the idempotency key {key!r} has a control character, or a space at an end")
    return {"Idempotency-Key": str(uuid.uuid4()) if key is None else key}


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout


class Calls:
    """A `ref` is an agent's name, a run's id, or `@self`."""

    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        *,
        socket: str | os.PathLike[str] | None = None,
        autostart: bool | None = None,
        binary: str | os.PathLike[str] = "vigil",
    ) -> None:
        """Nothing is connected or started before the first call, and nothing needs closing.

        `home` is the daemon's, by default the one that the `vigil` command would use. `socket` is one to use instead,
        whose daemon is never started. A missing daemon is started with `binary`, unless `autostart` is false or
        `VIGIL_NO_AUTOSTART` is 1.
        """
        self._connection = Connection(Asyncio(), home, socket, autostart, binary)

    def _blocking(self) -> Calls:
        """The same client, for `finish` to run."""
        twin = copy.copy(self)
        twin._connection = copy.copy(self._connection)
        twin._connection.io = Blocking()
        return twin

    async def _get(self, path: str, query: Mapping[str, Any] | None = None, **more: Any) -> Any:
        return await self._connection.json(Request("GET", path, query or {}, **more))

    async def _post(self, path: str, fields: Mapping[str, Any] | None = None, **more: Any) -> Any:
        return await self._connection.json(Request("POST", path, body=_wire.body(fields or {}), **more))

    async def _pinned(self, ref: str, rest: str) -> str:
        """A name may mean a later run by the time that a request is repeated."""
        try:
            return _run_path(ref if re.fullmatch("r_[0-9a-f]{16}", ref) else (await self.inspect(ref))["id"], rest)
        except Queued:
            return _run_path((await self.task(ref))["id"], rest)

    async def _launch(self, path: str, fields: Mapping[str, Any], key: str | None) -> Any:
        if path == "/v1/runs" and fields.keys() & {"queue", "after", "priority"}:
            raise Invalid("queue, after and priority make a task and not a run; use enqueue")
        request = Request("POST", path, body=_wire.body(fields), headers=_once(key), launches=True, waits=True)
        try:
            answer, body = await self._connection.send(request)
        except LaunchFailed as error:
            with contextlib.suppress(NotFound):
                if error.run:
                    raise _launch_failed(str(error), error.run, (await self.inspect(error.run))["errno"]) from None
            raise
        made = json.loads(body)
        if key is not None and answer.headers.get("vigil-replay") == "different":
            raise KeyReused(f"the idempotency key {key!r} is that of {made['id']}, which a different request made")
        return made

    async def _command(self, body: bytes) -> Any:
        headers = _once(None)
        while True:
            request = Request("POST", "/v1/commands", {}, body, headers, "follow", launches=True, streams=True)
            answer, _ = await self._connection.send(request)
            received = bytearray()
            with contextlib.closing(answer):
                try:
                    while part := await answer.read():
                        received += part
                except ConnectionError:
                    # The daemon deletes the run only once its JSON is whole. Until then the next one has it too.
                    with contextlib.suppress(ValueError):
                        return json.loads(received)
                    headers["Vigil-Repeat"] = "answered"
                    await self._connection.io.sleep(0.1)
                else:
                    return json.loads(received)

    async def status(self) -> t.Status:
        return cast(t.Status, await self._get("/v1/daemon"))

    async def run(
        self,
        args: t.Argument | Sequence[t.Argument],
        *,
        check: bool = False,
        shell: bool = False,
        capture_output: bool = True,
        **options: Unpack[t.CommandOptions],
    ) -> Completed:
        """As `subprocess.run` with captured bytes, in a cgroup of its own. No process or record of it is left.

        `cwd` and `env` default to this process's, and stdin is `input` or empty. With `output_max`, only that much of
        the end of each output is kept. Interrupting or cancelling the call ends the command.
        """
        if not capture_output:
            raise Invalid("run always captures the output; use spawn to stream it")
        command = (["/bin/sh", "-c"] if shell else []) + _wire.arguments(args)
        fields = {
            "grace": 0,
            "output_max": ALL_OUTPUT,
            **_wire.like_subprocess(_wire.given(options)),
            "command": command,
        }
        finished = await self._command(_wire.body(fields))
        done = Completed(args, finished)
        if (cause := done.run["cause"]) in ("timeout", "idle_timeout"):
            raise subprocess.TimeoutExpired(command, cast(Any, options)[cause], done.stdout, done.stderr)
        if options.get("output_max") is None and (dropped := done.stdout_dropped or done.stderr_dropped):
            raise OutputGap(done.run["name"], 0, dropped)
        if check:
            done.check_returncode()
        return done

    async def launch(
        self, command: Sequence[t.Argument], *, idempotency_key: str | None = None, **options: Unpack[t.LaunchOptions]
    ) -> t.Run:
        """Launches a detached run, exactly once, and returns when it has been executed."""
        fields = {**options, "command": _wire.arguments(command)}
        return cast(t.Run, await self._launch("/v1/runs", fields, idempotency_key))

    async def start(self, ref: str, *, idempotency_key: str | None = None, **options: Unpack[t.StartOptions]) -> t.Run:
        """A new run of an ended agent: with `resume=True`, in its last conversation."""
        return cast(t.Run, await self._launch(_run_path(ref, "/start"), options, idempotency_key))

    async def restart(self, ref: str, **options: Unpack[t.RelaunchOptions]) -> t.Run:
        path = _run_path(ref, "/restart")
        return cast(t.Run, await self._post(path, options, retry="never", waits=True, launches=True))

    async def track(self, pid: int, **options: Unpack[t.TrackOptions]) -> t.Run:
        """Records a process that vigil did not launch."""
        return cast(t.Run, await self._post("/v1/tracked", {**options, "pid": pid}))

    async def runs(self, **query: Unpack[t.ListRunsQuery]) -> list[t.Run]:
        return (await self.snapshot(**query)).runs

    async def snapshot(self, **query: Unpack[t.ListRunsQuery]) -> Snapshot:
        """The runs, and the cursor from which `events` gives every later change."""
        answer, body = await self._connection.send(Request("GET", "/v1/runs", query))
        return Snapshot(json.loads(body), f"{answer.headers['vigil-epoch']}:{answer.headers['vigil-seq']}")

    async def inspect(self, ref: str) -> t.Run:
        return cast(t.Run, await self._get(_run_path(ref)))

    async def history(self, ref: str) -> list[t.Run]:
        return cast(list[t.Run], await self._get(_run_path(ref, "/history")))

    async def all_history(self, **query: Unpack[t.AllHistoryQuery]) -> list[t.Run]:
        """The runs of every agent."""
        return cast(list[t.Run], await self._get("/v1/history", query))

    async def cursor(self, since: str = "now") -> str:
        """The cursor of the events after a time, or after a duration ago such as `1h`."""
        return cast(str, (await self._get("/v1/events/cursor", {"since": since}))["cursor"])

    async def wait(self, ref: str, *, timeout: float | None = None, **query: Unpack[t.WaitQuery]) -> t.Run:
        """The run once it has ended, or has come to what `query` says. After `timeout` seconds it raises `TimedOut`."""
        deadline = _deadline(timeout)
        path = _run_path(ref, "/wait") if query.get("until") == "final" else await self._pinned(ref, "/wait")
        return cast(t.Run, await self._get(path, query, retry="follow", deadline=deadline))

    async def stop(self, ref: str, **options: Unpack[t.StopOptions]) -> t.Run:
        """Ends the run's whole tree, and returns when it is empty. With `turn`, ends only what its open turn started."""
        # By the time of a repeat, another turn may be open.
        retry = "never" if options.get("turn") else "safe"
        return cast(t.Run, await self._post(await self._pinned(ref, "/stop"), options, retry=retry, waits=True))

    async def hibernate(self, ref: str, **options: Unpack[t.HibernateOptions]) -> t.Run:
        """Ends an idle agent's processes, and keeps its conversation for `start` with `resume`."""
        return cast(t.Run, await self._post(await self._pinned(ref, "/hibernate"), options, waits=True))

    async def report_session(self, ref: str, agent: str, session: str, **options: Unpack[t.SessionOptions]) -> t.Run:
        """Says which conversation the run's agent is in, as its hooks would."""
        return cast(t.Run, await self._post(_run_path(ref, "/session"), {**options, "agent": agent, "id": session}))

    async def kill(self, ref: str, signal: int | str | None = None) -> t.Run:
        """Signals the main process. Without a signal, stops the run with no grace."""
        fields = {"signal": str(int(signal)) if isinstance(signal, int) else signal}
        return cast(t.Run, await self._post(_run_path(ref, "/kill"), fields, retry="never", waits=signal is None))

    async def pause(self, ref: str) -> t.Run:
        return cast(t.Run, await self._post(_run_path(ref, "/pause")))

    async def resume(self, ref: str) -> t.Run:
        return cast(t.Run, await self._post(_run_path(ref, "/resume")))

    async def archive(self, ref: str) -> t.Run:
        return cast(t.Run, await self._post(_run_path(ref, "/archive")))

    async def relabel(self, ref: str, **changes: Unpack[t.LabelChangesOptions]) -> t.Run:
        """Labels that it does not name stay, and the agent's next runs keep them all."""
        return cast(t.Run, await self._post(_run_path(ref, "/labels"), changes))

    async def heartbeat(self, ref: str = "@self") -> t.Run:
        return cast(t.Run, await self._post(_run_path(ref, "/heartbeat")))

    async def remove(self, ref: str) -> t.Pruned:
        return cast(t.Pruned, await self._connection.json(Request("DELETE", _run_path(ref), retry="never", waits=True)))

    async def prune(self, **options: Unpack[t.PruneOptions]) -> t.Pruned:
        return cast(t.Pruned, await self._post("/v1/prune", options, retry="never", waits=True))

    async def enqueue(
        self, command: Sequence[t.Argument], *, idempotency_key: str | None = None, **options: Unpack[t.EnqueueOptions]
    ) -> t.Task:
        """Adds a task, exactly once: a launch that waits for a slot in its `queue`, and for what it is `after`."""
        fields = {**options, "command": _wire.arguments(command)}
        return cast(t.Task, await self._launch("/v1/tasks", fields, idempotency_key))

    async def tasks(self, **query: Unpack[t.ListTasksQuery]) -> list[t.Task]:
        return cast(list[t.Task], await self._get("/v1/tasks", query))

    async def task(self, ref: str) -> t.Task:
        return cast(t.Task, await self._get(_task_path(ref)))

    async def wait_task(self, ref: str, *, started: bool = False, timeout: float | None = None) -> t.Task:
        """The task, once it is cancelled or has its result. With `started`, its start is enough."""
        deadline, path = _deadline(timeout), _task_path((await self.task(ref))["id"], "/wait")
        return cast(t.Task, await self._get(path, {"started": started}, retry="follow", deadline=deadline))

    async def cancel_task(self, ref: str, **options: Unpack[t.CancelOptions]) -> t.Task:
        path = _task_path((await self.task(ref))["id"], "/cancel")
        return cast(t.Task, await self._post(path, options, waits=True))

    async def retry_task(self, ref: str) -> t.Affected:
        """Queues it again, with what was cancelled for its sake."""
        return cast(t.Affected, await self._post(_task_path(ref, "/retry"), retry="never", waits=True))

    async def queues(self) -> list[t.Queue]:
        return cast(list[t.Queue], await self._get("/v1/queues"))

    async def queue(self, name: str) -> t.Queue:
        return cast(t.Queue, await self._get(_queue_path(name)))

    async def set_queue(self, name: str, **changes: Unpack[t.QueueChangesOptions]) -> t.Queue:
        return cast(t.Queue, await self._post(_queue_path(name), changes))

    async def wait_queue(self, name: str, *, timeout: float | None = None) -> t.Queue:
        """The queue, once nothing of it is queued or live."""
        return cast(t.Queue, await self._get(_queue_path(name, "/wait"), retry="follow", deadline=_deadline(timeout)))

    async def retry_queue(self, name: str, **options: Unpack[t.RequeueOptions]) -> t.Affected:
        return cast(t.Affected, await self._post(_queue_path(name, "/retry"), options, retry="never", waits=True))

    async def cancel_queue(self, name: str, **options: Unpack[t.CancelOptions]) -> t.Affected:
        return cast(t.Affected, await self._post(_queue_path(name, "/cancel"), options, waits=True))

    async def clear_queue(self, name: str) -> t.Affected:
        """Forgets its finished tasks."""
        return cast(t.Affected, await self._post(_queue_path(name, "/clear"), waits=True))

    async def remove_queue(self, name: str) -> t.Affected:
        request = Request("DELETE", _queue_path(name), retry="never", waits=True)
        return cast(t.Affected, await self._connection.json(request))

    async def open_item(self, ref: str, kind: t.ItemKind, **options: Unpack[t.OpenItemOptions]) -> t.Item:
        """With a `key`, this is repeated if the daemon dies meanwhile."""
        retry = "safe" if options.get("key") else "never"
        return cast(t.Item, await self._post(_run_path(ref, "/items"), {**options, "kind": kind}, retry=retry))

    async def begin_item(self, item: str) -> t.Item:
        return cast(t.Item, await self._post(_item_path(item, "/begin")))

    async def end_item(self, item: str, **options: Unpack[t.EndItemOptions]) -> t.Item:
        return cast(t.Item, await self._post(_item_path(item, "/end"), options))

    async def allow(self, item: str, **options: Unpack[t.AnswerOptions]) -> t.Item:
        return cast(t.Item, await self._post(_item_path(item, "/allow"), options, retry="never"))

    async def deny(self, item: str, **options: Unpack[t.AnswerOptions]) -> t.Item:
        return cast(t.Item, await self._post(_item_path(item, "/deny"), options, retry="never"))

    async def item(self, item: str) -> t.Item:
        return cast(t.Item, await self._get(_item_path(item)))

    async def items(self, **query: Unpack[t.ListItemsQuery]) -> list[t.Item]:
        return cast(list[t.Item], await self._get("/v1/items", query))

    async def wait_item(self, item: str, *, timeout: float | None = None) -> t.Item:
        """The item, once it has closed."""
        return cast(t.Item, await self._get(_item_path(item, "/wait"), retry="follow", deadline=_deadline(timeout)))

    async def send(self, ref: str, text: str | bytes, **options: Unpack[t.SendTextOptions]) -> t.Written:
        """Submits lines to a run, as a person would."""
        fields = {**options, "text": text}
        return cast(t.Written, await self._post(_run_path(ref, "/send"), fields, retry="never", waits=True))

    async def capture(self, ref: str, **query: Unpack[t.CaptureQuery]) -> str:
        """What a run's terminal shows."""
        return cast(str, (await self._get(_run_path(ref, "/capture"), query))["text"])

    async def claim(self, ref: str) -> t.Claim:
        """Makes this caller the run's only driver."""
        return cast(t.Claim, await self._post(_run_path(ref, "/claim")))

    async def write(self, ref: str, data: bytes, **query: Unpack[t.WriteInputQuery]) -> t.Written:
        """With an `offset`, the bytes are written exactly once, whatever becomes of the daemon."""
        if query.get("offset") is None:
            request = Request("POST", _run_path(ref, "/input"), query, data, retry="never", waits=True)
        else:
            request = Request("POST", await self._pinned(ref, "/input"), query, data, retry="follow")
        return cast(t.Written, await self._connection.json(request))

    async def taken(self, ref: str, offset: int, **options: Unpack[t.TakenOptions]) -> None:
        """Lets a lossless run's log drop what is before `offset`."""
        await self._post(await self._pinned(ref, "/output/taken"), {**options, "offset": offset}, retry="follow")

    async def output(self, ref: str, **query: Unpack[t.ReadOutputQuery]) -> AsyncGenerator[bytes, None]:
        """A run's output with no gap or repeat, or else `OutputGap`."""
        path, offset, end = await self._pinned(ref, "/output"), query.get("offset"), None
        backoff, follows = Backoff(self._connection.io), query.get("follow", False)
        while True:
            asked = {**query, "offset": offset}
            request = Request("GET", path, asked, retry="follow" if follows else "safe", streams=True)
            answer, _ = await self._connection.send(request)
            with contextlib.closing(answer), contextlib.suppress(ConnectionError, TimeoutError):
                first = int(answer.headers["vigil-offset"])
                if offset is not None and first > offset:
                    raise OutputGap(ref, offset, first)
                offset, end = first, end or int(answer.headers["vigil-length"])
                while chunk := await answer.read():
                    offset += len(chunk)
                    backoff.reset()
                    yield chunk
                if follows or offset >= end:
                    return
            await backoff.pause()

    async def events(self, **query: Unpack[t.EventsQuery]) -> AsyncGenerator[t.Event, None]:
        """Events in order, with no gap or repeat, across the daemon's deaths, restarts and upgrades."""
        backoff, follows, since = Backoff(self._connection.io), query.get("follow") is not False, query.get("since")
        while True:
            asked = {**query, "since": since}
            request = Request("GET", "/v1/events", asked, retry="follow" if follows else "safe", streams=True)
            answer, _ = await self._connection.send(request)
            with contextlib.closing(answer), contextlib.suppress(ConnectionError, TimeoutError):
                rest = b""
                while chunk := await answer.read():
                    *frames, rest = (rest + chunk).split(b"\n\n")
                    for frame in frames:
                        place, _, data = frame.partition(b"\ndata:")
                        since = place.removeprefix(b"id:").strip().decode()
                        backoff.reset()
                        if data:
                            yield json.loads(data)
                if not follows:
                    return
            await backoff.pause()
