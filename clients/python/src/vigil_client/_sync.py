"""The blocking client."""

from __future__ import annotations

import functools
import os
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import Any, Concatenate, ParamSpec, TypeVar

from ._calls import Calls
from ._io import finish

P = ParamSpec("P")
T = TypeVar("T")


def _call(method: Callable[Concatenate[Calls, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Vigil, P], T]:
    @functools.wraps(method)
    def call(self: Vigil, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(self._calls, *args, **kwargs))

    return call


def _stream(
    method: Callable[Concatenate[Calls, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Vigil, P], Generator[T, None, None]]:
    @functools.wraps(method)
    def stream(self: Vigil, /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        items = method(self._calls, *args, **kwargs)
        try:
            while True:
                yield finish(items.__anext__())
        except StopAsyncIteration:
            return
        finally:
            finish(items.aclose())

    return stream


class Vigil:
    """A client of one vigil daemon, which threads may share. A `ref` is an agent's name, a run's id, or `@self`."""

    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        *,
        socket: str | os.PathLike[str] | None = None,
        autostart: bool | None = None,
        binary: str | os.PathLike[str] = "vigil",
    ) -> None:
        self._calls = Calls(home, socket=socket, autostart=autostart, binary=binary)._blocking()

    __init__.__doc__ = Calls.__init__.__doc__

    status = _call(Calls.status)
    run = _call(Calls.run)
    launch = _call(Calls.launch)
    start = _call(Calls.start)
    restart = _call(Calls.restart)
    track = _call(Calls.track)
    runs = _call(Calls.runs)
    snapshot = _call(Calls.snapshot)
    inspect = _call(Calls.inspect)
    history = _call(Calls.history)
    all_history = _call(Calls.all_history)
    cursor = _call(Calls.cursor)
    wait = _call(Calls.wait)
    stop = _call(Calls.stop)
    hibernate = _call(Calls.hibernate)
    report_session = _call(Calls.report_session)
    kill = _call(Calls.kill)
    pause = _call(Calls.pause)
    resume = _call(Calls.resume)
    archive = _call(Calls.archive)
    relabel = _call(Calls.relabel)
    heartbeat = _call(Calls.heartbeat)
    remove = _call(Calls.remove)
    prune = _call(Calls.prune)
    enqueue = _call(Calls.enqueue)
    tasks = _call(Calls.tasks)
    task = _call(Calls.task)
    wait_task = _call(Calls.wait_task)
    cancel_task = _call(Calls.cancel_task)
    retry_task = _call(Calls.retry_task)
    queues = _call(Calls.queues)
    queue = _call(Calls.queue)
    set_queue = _call(Calls.set_queue)
    wait_queue = _call(Calls.wait_queue)
    retry_queue = _call(Calls.retry_queue)
    cancel_queue = _call(Calls.cancel_queue)
    clear_queue = _call(Calls.clear_queue)
    remove_queue = _call(Calls.remove_queue)
    open_item = _call(Calls.open_item)
    begin_item = _call(Calls.begin_item)
    end_item = _call(Calls.end_item)
    allow = _call(Calls.allow)
    deny = _call(Calls.deny)
    item = _call(Calls.item)
    items = _call(Calls.items)
    wait_item = _call(Calls.wait_item)
    send = _call(Calls.send)
    capture = _call(Calls.capture)
    claim = _call(Calls.claim)
    write = _call(Calls.write)
    taken = _call(Calls.taken)
    output = _stream(Calls.output)
    events = _stream(Calls.events)
