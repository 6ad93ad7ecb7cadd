"""A run's stdin and outputs, in the shape of asyncio's streams."""

from __future__ import annotations

import asyncio
import contextlib
import errno
from collections.abc import AsyncGenerator, Iterable
from typing import Self

from ._calls import Calls
from .errors import NotRunning, VigilError
from .types import Stream

WRITE_BYTES = 1 << 20
"""The most in one request."""
LINE_BYTES = 16 << 20
"""The longest line. The log keeps a line until it is whole, so this is well below half of its default cap."""


class Writer:
    """As `asyncio.StreamWriter`. Each byte is written once, whatever becomes of the daemon."""

    def __init__(self, calls: Calls, run: str, writer: int, offset: int) -> None:
        self.offset = offset
        """How many bytes the run has been given, by this driver and all before it."""
        self._calls, self._run, self._writer = calls, run, writer
        self._buffer = bytearray()
        self._closing = False
        self._sending: asyncio.Task[None] | None = None
        self._error: Exception | None = None

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if self._closing:
            raise RuntimeError("cannot write after the input was closed")
        if not self._error:
            self._buffer += data
            self._wake()

    def writelines(self, lines: Iterable[bytes]) -> None:
        self.write(b"".join(lines))

    async def drain(self) -> None:
        """Waits until all is written. Raises `BrokenPipeError` if the run takes no more, or `Superseded`."""
        if self._sending:
            await asyncio.wait([self._sending])
        if self._error:
            raise self._error

    def close(self) -> None:
        """Ends the run's input, after what has been written."""
        if not self._closing:
            self._closing = True
            self._wake()

    write_eof = close
    wait_closed = drain

    def can_write_eof(self) -> bool:
        return True

    def is_closing(self) -> bool:
        return self._closing or self._error is not None

    def _wake(self) -> None:
        if not self._error and (self._sending is None or self._sending.done()):
            self._sending = asyncio.create_task(self._send())

    async def _send(self) -> None:
        try:
            while data := bytes(self._buffer[:WRITE_BYTES]):
                await self._calls.write(self._run, data, offset=self.offset, writer=self._writer)
                self.offset += len(data)
                del self._buffer[: len(data)]
            if self._closing:
                with contextlib.suppress(NotRunning):
                    await self._calls.write(self._run, b"", offset=self.offset, writer=self._writer, close=True)
        except NotRunning as error:
            self._error = BrokenPipeError(errno.EPIPE, str(error))
        except VigilError as error:
            self._error = error

    def _abandon(self) -> None:
        self._error = self._error or ConnectionAbortedError("the process was detached")
        if self._sending:
            self._sending.cancel()


class Reader:
    """As `asyncio.StreamReader`. Nothing is read ahead, and a cancelled read loses nothing."""

    def __init__(self, calls: Calls, run: str, writer: int, stream: Stream, offset: int, automatic: bool) -> None:
        self.offset = offset
        """The offset in the stream of the next byte that a read gives."""
        self._calls, self._run, self._writer, self._automatic = calls, run, writer, automatic
        self._stream: Stream = stream
        self._acknowledged = offset
        self._buffer = bytearray()
        self._chunks: AsyncGenerator[bytes, None] | None = None
        self._ended = False

    async def acknowledge(self, offset: int | None = None) -> None:
        """Says that what is before `offset`, by default all that was read, is dealt with. A successor begins there."""
        offset = self.offset if offset is None else offset
        if offset > self._acknowledged:
            await self._calls.taken(self._run, offset, stream=self._stream, writer=self._writer)
            self._acknowledged = offset

    def at_eof(self) -> bool:
        return self._ended and not self._buffer

    async def read(self, n: int = -1) -> bytes:
        if n < 0:
            # What waits here is acknowledged too, or a run with more output than its cap would never end.
            while await self._fill(self.offset + len(self._buffer)):
                pass
            return self._take(len(self._buffer))
        if n > 0 and not self._buffer:
            await self._fill()
        return self._take(n)

    async def readexactly(self, n: int) -> bytes:
        while len(self._buffer) < n:
            if not await self._fill(self.offset + len(self._buffer) if n > LINE_BYTES else None):
                raise asyncio.IncompleteReadError(self._take(n), n)
        return self._take(n)

    async def readuntil(self, separator: bytes = b"\n") -> bytes:
        searched = 0
        while (found := self._buffer.find(separator, searched)) < 0:
            searched = max(len(self._buffer) - len(separator) + 1, 0)
            if searched > LINE_BYTES:
                raise asyncio.LimitOverrunError(f"no separator came within {LINE_BYTES} bytes", searched)
            if not await self._fill():
                raise asyncio.IncompleteReadError(self._take(len(self._buffer)), None)
        return self._take(found + len(separator))

    async def readline(self) -> bytes:
        try:
            return await self.readuntil()
        except asyncio.IncompleteReadError as end:
            return end.partial

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if line := await self.readline():
            return line
        raise StopAsyncIteration

    def _take(self, n: int) -> bytes:
        data = bytes(self._buffer[:n])
        del self._buffer[:n]
        self.offset += len(data)
        return data

    async def _fill(self, dealt_with: int | None = None) -> bool:
        """Adds to the buffer, unless the stream has ended. Coming back for more acknowledges what was read before."""
        if self._ended:
            return False
        if self._automatic:
            await self.acknowledge(dealt_with)
        offset = self.offset + len(self._buffer)
        chunks = self._chunks or self._calls.output(
            self._run, stream=self._stream, offset=offset, follow=True, peek=True, writer=self._writer
        )
        # A generator does not outlive an exception, a cancellation included, so the next read begins another.
        self._chunks = None
        chunk = await anext(chunks, b"")
        self._chunks, self._ended = chunks, not chunk
        self._buffer += chunk
        return bool(chunk)

    async def _abandon(self) -> None:
        self._ended = True
        if self._chunks:
            await self._chunks.aclose()
