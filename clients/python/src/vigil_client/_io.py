"""The two ways to wait. All other code is written once, as coroutines over one of these.

A coroutine over `Blocking` never suspends, so `finish` runs it with no event loop and no thread.
"""

from __future__ import annotations

import asyncio
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
READ_BYTES = 256 << 10


class Io(Protocol):
    """`silence` is in seconds. After that long with no progress the call raises `TimeoutError`."""

    async def send(self, connection: socket.socket, data: bytes, silence: float | None) -> None: ...
    async def receive(self, connection: socket.socket, silence: float | None) -> bytes: ...
    async def sleep(self, seconds: float) -> None: ...
    async def block(self, work: Callable[[], T]) -> T: ...


class Blocking:
    async def send(self, connection: socket.socket, data: bytes, silence: float | None) -> None:
        connection.settimeout(silence)
        connection.sendall(data, socket.MSG_NOSIGNAL)

    async def receive(self, connection: socket.socket, silence: float | None) -> bytes:
        connection.settimeout(silence)
        return connection.recv(READ_BYTES)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def block(self, work: Callable[[], T]) -> T:
        return work()


class Asyncio:
    async def send(self, connection: socket.socket, data: bytes, silence: float | None) -> None:
        async with asyncio.timeout(silence):
            await asyncio.get_running_loop().sock_sendall(connection, data)

    async def receive(self, connection: socket.socket, silence: float | None) -> bytes:
        # A socket that always has data would otherwise keep every other task from running.
        await asyncio.sleep(0)
        async with asyncio.timeout(silence):
            return await asyncio.get_running_loop().sock_recv(connection, READ_BYTES)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def block(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise AssertionError("a blocking call suspended")
