"""One request and its answer, in as much of HTTP/1.1 as the daemon speaks."""

from __future__ import annotations

import contextlib
import socket

from ._io import Io


class Answer:
    """An answer that is being read. Each has a connection of its own, so none meets one that a dead daemon left."""

    def __init__(self, io: Io, connection: socket.socket, silence: float | None) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self._io, self._connection, self._silence = io, connection, silence
        self._buffer = b""
        self._left = 0  # of this chunk, or of the body
        self._chunked = False

    def close(self) -> None:
        self._connection.close()

    async def read(self) -> bytes:
        """The next part of the body, or nothing at its end. A body that was cut off raises `ConnectionError`."""
        while self._left == 0 and self._chunked:
            if size := await self._line():
                self._left = int(size, 16)
                self._chunked = self._left > 0
        if self._left == 0:
            return b""
        if not self._buffer:
            await self._fill()
        part, self._buffer = self._buffer[: self._left], self._buffer[self._left :]
        self._left -= len(part)
        return part

    async def read_all(self) -> bytes:
        parts = []
        while part := await self.read():
            parts.append(part)
        return b"".join(parts)

    async def _read_head(self) -> None:
        first = await self._line()
        if not (first.startswith("HTTP/1.") and first[9:12].isdigit()):
            raise OSError(f"it answered {first[:80]!r}, which is not HTTP")
        self.status = int(first[9:12])
        while line := await self._line():
            name, _, value = line.partition(":")
            self.headers[name.lower()] = value.strip()
        self._left = int(self.headers.get("content-length", 0))
        self._chunked = self.headers.get("transfer-encoding") == "chunked"

    async def _line(self) -> str:
        while b"\r\n" not in self._buffer:
            await self._fill()
        line, _, self._buffer = self._buffer.partition(b"\r\n")
        return line.decode("latin-1")

    async def _fill(self) -> None:
        if not (data := await self._io.receive(self._connection, self._silence)):
            raise ConnectionResetError("the connection was closed before the answer's end")
        self._buffer += data


def connect(path: str) -> socket.socket:
    """Never waits: a unix socket connects at once, or raises `BlockingIOError` while its queue is full."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        connection.connect(path)
    except BaseException:
        connection.close()
        raise
    return connection


async def exchange(io: Io, path: str, line: str, headers: dict[str, str], body: bytes, silence: float | None) -> Answer:
    """Sends a request, whose `line` is its method and target, and reads the answer's head."""
    fields = {"Host": "vigil", "Connection": "close", "Content-Length": str(len(body))} | headers
    head = f"{line} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in fields.items()) + "\r\n"
    connection = connect(path)
    try:
        # The daemon may refuse a request, and close, before it has read all of it.
        with contextlib.suppress(ConnectionError):
            await io.send(connection, head.encode() + body, silence)
        answer = Answer(io, connection, silence)
        await answer._read_head()
    except BaseException:
        connection.close()
        raise
    return answer
