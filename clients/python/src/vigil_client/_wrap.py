"""Agents that are taken back in mid-conversation. `vigil wrap --keep` knows their protocols; this only starts it."""

from __future__ import annotations

import asyncio
import errno
import json
import os
from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

from . import _wire
from ._connection import Connection
from ._streams import LINE_BYTES
from .errors import _launch_failed, _refusal
from .types import Argument, Duration, Run


class WrapOptions(TypedDict, total=False):
    """The options of `vigil wrap`."""

    labels: Mapping[str, str]
    keep_for: Duration
    protocol: Literal["auto", "claude", "codex", "acp", "bytes"]
    grace: Duration
    timeout: Duration
    idle_timeout: Duration
    activity_timeout: Duration
    memory: int | str
    cpus: float
    pids: int
    log_max: int | str
    isolate_signals: bool
    parent: str


def wrapper(connection: Connection, name: str | None, keep: bool, options: WrapOptions) -> list[str]:
    """The command line of `vigil wrap`, up to its `--`. It finds the daemon whatever its environment is."""
    if connection.home is None:
        words = ["/usr/bin/env", f"VIGIL_SOCKET={connection.socket}", connection.binary()]
    else:
        words = [] if connection.autostart else ["/usr/bin/env", "VIGIL_NO_AUTOSTART=1"]
        words += [connection.binary(), f"--home={connection.home}"]
    words += ["--host=", "wrap"]
    fields = _wire.given({**options, "name": name, "keep": keep})
    words += [f"--label={key}={value}" for key, value in fields.pop("labels", {}).items()]
    for field, value in fields.items():
        flag = "--" + field.replace("_", "-")
        if value is not False:
            words.append(flag if value is True else f"{flag}={_wire.duration(value) if field == 'keep_for' else value}")
    return words


class KeptProcess(asyncio.subprocess.Process):
    """asyncio's own process object, whose streams and status are the agent's. `pid` is that of `vigil wrap`."""

    run: Run
    """The run, as it was when this driver got it."""
    taken_over: bool
    """Whether it was there already."""
    stdin: asyncio.StreamWriter
    stdout: asyncio.StreamReader
    stderr: asyncio.StreamReader
    _pipes: asyncio.SubprocessTransport

    async def detach(self) -> None:
        """Lets go, and leaves the agent for the next `spawn_or_take_over`."""
        # Closing stdout alone says so. Closing stdin would end the agent.
        if stdout := self._pipes.get_pipe_transport(1):
            stdout.close()
        await self.wait()


async def keep(
    words: Sequence[str], command: Sequence[Argument], cwd: Argument | None, env: Mapping[str, str] | None
) -> KeptProcess:
    loop, report = asyncio.get_running_loop(), asyncio.StreamReader(LINE_BYTES)
    ours, theirs = os.pipe()
    with os.fdopen(ours, "rb", buffering=0) as pipe:
        try:
            pipes, protocol = await loop.subprocess_exec(
                lambda: asyncio.subprocess.SubprocessStreamProtocol(LINE_BYTES, loop),
                *words,
                f"--report-fd={theirs}",
                "--json",
                "--",
                *map(os.fsencode, command),
                cwd=cwd,
                env=env,
                pass_fds=[theirs],
            )
        finally:
            os.close(theirs)
        process = KeptProcess(pipes, protocol, loop)
        process._pipes = pipes
        reading, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(report), pipe)
        try:
            line = await report.readline()
        except asyncio.CancelledError:
            await process.detach()
            raise
        finally:
            reading.close()
    if not line:
        _, why = await process.communicate()
        number = {126: errno.EACCES, 127: errno.ENOENT}.get(process.returncode or 0)
        try:
            body = json.loads(why)
        except ValueError:
            raise _launch_failed(why.decode(errors="replace").strip(), None, number) from None
        raise _refusal({**body, "run": {"errno": number}})
    told = json.loads(line)
    process.run, process.taken_over = told["run"], told["taken_over"]
    return process
