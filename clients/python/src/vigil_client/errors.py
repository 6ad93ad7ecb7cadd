"""One exception for each of the API's error codes."""

from __future__ import annotations

import errno
from typing import Any, ClassVar


class VigilError(Exception):
    """A refusal by the daemon, or a failure to reach it. A code that this version does not know has this class."""

    _by_code: ClassVar[dict[str, type[VigilError]]] = {}
    code: str = "internal"

    def __init_subclass__(cls, code: str | None = None) -> None:
        if code:
            cls.code = code
            cls._by_code[code] = cls


class AgentBusy(VigilError, code="agent_busy"):
    """The name, or the session's turn, is held by something that is really alive."""


class AgentLive(VigilError, code="agent_live"):
    """The run still has processes."""


class ApprovalExpired(VigilError, code="approval_expired"):
    """The approval can no longer be answered."""


class AtCapacity(VigilError, code="at_capacity"):
    """A cap is reached. Nothing was changed, so the call can be made again later."""


class Cancelled(VigilError, code="cancelled"):
    """The name or id is that of a task which was cancelled, and so has no run."""


class CursorExpired(VigilError, code="cursor_expired"):
    """The cursor was pruned, or is not in this history. Take a new snapshot."""


class DaemonUnreachable(VigilError, code="daemon_unreachable"):
    """No daemon answered. This says nothing about any run."""


class Forbidden(VigilError, code="forbidden"):
    """The caller may not do this."""


class Invalid(VigilError, ValueError, code="invalid"):
    """The request is malformed."""


class ItemClosed(VigilError, code="item_closed"):
    """The item is closed already."""


class KeeperUnfit(VigilError, code="keeper_unfit"):
    """The keeper would spoil the run. A client that may start vigil replaces it, and never raises this."""


class KeeperUnreachable(VigilError, code="keeper_unreachable"):
    """The keeper does not answer, and this call needs it."""


class NotFound(VigilError, code="not_found"):
    """No such agent, run, item, task or process."""


class NotReady(VigilError, code="not_ready"):
    """The program on the terminal did not take input in the time given."""


class NotRunning(VigilError, code="not_running"):
    """The run's state does not allow this."""


class Queued(VigilError, code="queued"):
    """The name or id is that of a task which waits, and so has no run."""


class StillStopping(VigilError, code="still_stopping"):
    """Processes outlived the time given to the stop."""


class StorageFull(VigilError, code="storage_full"):
    """The database cannot be written."""


class Superseded(VigilError, code="superseded"):
    """Another driver has taken the run over."""


class TimedOut(VigilError, TimeoutError, code="timed_out"):
    """A wait reached its time-out. That ended only the wait."""


class TooLarge(VigilError, code="too_large"):
    """The request is past a stated limit."""


class Unsupported(VigilError, code="unsupported"):
    """This host, run or version cannot do that."""


class LaunchFailed(VigilError, OSError, code="launch_failed"):
    """The command was never executed. `errno` says why, where that is known."""

    run: str | None = None
    """The id of the run that recorded it."""


class ProgramNotFound(LaunchFailed, FileNotFoundError):
    """The program, or its directory, does not exist."""


class NotExecutable(LaunchFailed, PermissionError):
    """The program may not be executed, or its directory not entered."""


class KeyReused(VigilError, code="key_reused"):
    """The idempotency key belongs to a different request, so nothing was launched."""


class StatusLost(VigilError, code="status_lost"):
    """The process is gone, and its status with it."""


class OutputGap(VigilError, code="output_gap"):
    """The bytes from `start` to `end` were dropped before they were read."""

    def __init__(self, run: str, start: int, end: int) -> None:
        super().__init__(run, start, end)
        self.run, self.start, self.end = run, start, end

    def __str__(self) -> str:
        return f"bytes {self.start} to {self.end} of {self.run} were dropped at its cap"


def _launch_failed(message: str, run: str | None, number: int | None) -> LaunchFailed:
    kinds: dict[int | None, type[LaunchFailed]] = {errno.ENOENT: ProgramNotFound, errno.EACCES: NotExecutable}
    error = kinds.get(number, LaunchFailed)(message)
    error.run = run
    if number is not None:
        error.errno, error.strerror = number, message
    return error


def _refusal(body: Any) -> VigilError:
    """The exception for the JSON of a failed request."""
    code, message = body["error"]["code"], body["error"]["message"]
    if code == LaunchFailed.code:
        return _launch_failed(message, body["error"].get("run"), body.get("run", {}).get("errno"))
    error = VigilError._by_code.get(code, VigilError)(message)
    error.code = code
    return error
