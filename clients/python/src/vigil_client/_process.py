"""A run in the shape of `asyncio.subprocess.Process`."""

from __future__ import annotations

import asyncio
import contextlib
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar, Unpack

from . import _wire
from ._calls import Calls
from ._streams import Reader, Writer
from .errors import NotRunning
from .types import Claim, Run, StopOptions, Stream

T = TypeVar("T")


class Process:
    """Made by `AsyncVigil.spawn` and `AsyncVigil.take_over`. The run goes on when this object or its program is gone."""

    def __init__(self, calls: Calls, run: Run, claim: Claim, automatic: bool) -> None:
        self.run = run
        """The run as it was last seen: when this driver got it, and then when its main process ended."""
        self.pid = run["pid"]
        self.returncode: int | None = None
        self.stdin = Writer(calls, run["id"], claim["writer"], claim["input_bytes"])
        self.stdout = Reader(calls, run["id"], claim["writer"], "stdout", claim["stdout_taken"], automatic)
        self.stderr = Reader(calls, run["id"], claim["writer"], "stderr", claim["stderr_taken"], automatic)
        self._calls, self._automatic = calls, automatic
        self._tasks: list[asyncio.Task[Any]] = []
        self._signalling = asyncio.Lock()
        self._signals: list[asyncio.Task[None]] = []
        self._exit = self._in_background(self._watch())

    def __repr__(self) -> str:
        return f"<Process {self.run['name']} {self.run['id']} returncode={self.returncode}>"

    async def wait(self) -> int:
        """Waits for the main process, and gives its exit code or minus its signal. vigil then ends what it left."""
        while self._signals:
            await asyncio.shield(self._signals.pop(0))
        await asyncio.wait([self._exit])
        if self._exit.cancelled():
            raise RuntimeError(f"{self.run['name']} was detached; take it over again, or use AsyncVigil.wait")
        return self._exit.result()

    async def communicate(self, input: bytes | None = None) -> tuple[bytes, bytes]:
        """Writes `input`, ends stdin, and reads both outputs until no process of the run is left."""

        async def feed() -> None:
            if input:
                self.stdin.write(input)
            self.stdin.close()
            with contextlib.suppress(BrokenPipeError):
                await self.stdin.drain()

        async def read(output: Reader) -> None:
            while await output._fill(output.offset + len(output._buffer)):
                pass

        tasks = [asyncio.create_task(work) for work in (feed(), read(self.stdout), read(self.stderr))]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        await self.wait()
        return await self.stdout.read(), await self.stderr.read()

    def send_signal(self, number: int) -> None:
        """Signals the main process. If that fails, `wait` says so."""
        if self.returncode is not None:
            raise ProcessLookupError(f"{self.run['name']} has ended")

        async def send() -> None:
            async with self._signalling:
                with contextlib.suppress(NotRunning):
                    await self._calls.kill(self.run["id"], number)

        self._signals.append(asyncio.create_task(send()))

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    async def stop(self, **options: Unpack[StopOptions]) -> Run:
        """Ends the whole tree: TERM, the grace, then KILL."""
        return await self._calls.stop(self.run["id"], **options)

    async def detach(self) -> None:
        """Lets go. The run goes on with its stdin open, and `take_over` begins at the first byte that was not read."""
        for task in self._tasks:
            task.cancel()
        self.stdin._abandon()
        for output in (self.stdout, self.stderr):
            await output._abandon()
            if self._automatic:
                await output.acknowledge()

    async def _watch(self) -> int:
        self.run = await self._calls.wait(self.run["id"], until="main")
        self.returncode = _wire.returncode(self.run)
        return self.returncode

    def _discard(self, stream: Stream) -> None:
        (self.stdout if stream == "stdout" else self.stderr)._ended = True

        async def drain() -> None:
            writer = self.stdin._writer
            async for _ in self._calls.output(self.run["id"], stream=stream, follow=True, writer=writer):
                pass

        self._in_background(drain())

    def _in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        # Its failure is for whoever waits, and is no news if nobody does.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        self._tasks.append(task)
        return task
