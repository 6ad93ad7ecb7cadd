"""Finding the daemon, and reaching it across its deaths and upgrades."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from . import _http, _wire
from ._io import Io
from .errors import DaemonUnreachable, Forbidden, KeeperUnfit, VigilError, _refusal

PATIENCE = 10
"""How many seconds an ordinary request waits for a daemon that was there before."""
SILENCE = 60
"""After how many seconds without a byte a daemon counts as hung, in a request that has nothing to wait for."""


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: Mapping[str, Any] = field(default_factory=dict)
    body: bytes = b""
    headers: Mapping[str, str] = field(default_factory=dict)
    retry: Literal["never", "safe", "follow"] = "safe"
    """What to do when the connection breaks. `never`: fail, as it may have been carried out. `safe`: send it again for
    a while. `follow`: send it again for as long as vigil is there, without undoing somebody's `daemon stop`."""
    waits: bool = False
    """Whether the answer may rightly take any time, as it may with `follow`."""
    launches: bool = False
    """Whether the keeper is to launch something. An idle keeper that would spoil the run is then replaced first."""
    deadline: float | None = None
    """When a wait times out, on the monotonic clock."""
    streams: bool = False
    """Whether the caller reads the body itself. The request is not sent again once the answer has begun."""


class Backoff:
    """The delays between attempts, which double up to a second."""

    def __init__(self, io: Io) -> None:
        self._io, self._delay = io, 0.01

    def reset(self) -> None:
        self._delay = 0.01

    async def pause(self) -> None:
        await self._io.sleep(self._delay)
        self._delay = min(self._delay * 2, 1)


def _enclosing_home() -> str | None:
    """The home of the run that this process is in, which its cgroup root names in an extended attribute."""
    with contextlib.suppress(OSError, ValueError):
        _, _, cgroup = os.fsdecode(Path("/proc/self/cgroup").read_bytes()).partition("0::")
        if "/agents/r_" not in cgroup:
            return None
        for mount in map(str.split, os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines()):
            if "cgroup2" in mount:
                for directory in Path(mount[4], Path(cgroup.split("\n")[0]).relative_to(mount[3])).parents:
                    with contextlib.suppress(OSError):
                        return os.fsdecode(os.getxattr(directory, "user.vigil.home"))
    return None


def _default_home() -> str:
    state = os.environ.get("XDG_STATE_HOME", "")
    return os.path.join(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "vigil")


class Connection:
    def __init__(
        self,
        io: Io,
        home: str | os.PathLike[str] | None,
        socket: str | os.PathLike[str] | None,
        autostart: bool | None,
        binary: str | os.PathLike[str],
    ) -> None:
        socket = socket or (None if home else os.environ.get("VIGIL_SOCKET"))
        found = home or os.environ.get("VIGIL_HOME") or _enclosing_home() or _default_home()
        self.io = io
        self.home = None if socket else os.path.abspath(found)
        self.socket = os.path.abspath(socket or os.path.join(found, "vigil.sock"))
        self.autostart = not socket and (
            os.environ.get("VIGIL_NO_AUTOSTART") != "1" if autostart is None else autostart
        )
        self._binary = os.fspath(binary)
        self._reached = False

    def binary(self) -> str:
        """The path of `vigil`, which then depends on no child's `PATH` or directory."""
        if found := shutil.which(self._binary):
            return os.path.abspath(found)
        raise DaemonUnreachable(f"cannot find the program {self._binary}; put it on the PATH, or give it as `binary`")

    async def json(self, request: Request) -> Any:
        _, body = await self.send(request)
        return json.loads(body) if body else None

    async def send(self, request: Request) -> tuple[_http.Answer, bytes]:
        """A successful answer and its body. With `streams`, the answer is still to be read and closed instead."""
        if request.launches and self.autostart:
            try:
                return await self._insist(replace(request, headers={**request.headers, "Vigil-Renew": "1"}))
            except KeeperUnfit:
                await self._start()
        return await self._insist(request)

    async def _insist(self, request: Request) -> tuple[_http.Answer, bytes]:
        backoff, give_up, sent = Backoff(self.io), None, False
        while True:
            try:
                return await self._attempt(request)
            except DaemonUnreachable as leaving:
                error: Exception = leaving
            except VigilError:
                raise
            except OSError as failure:
                error = failure
            if isinstance(error, DaemonUnreachable | ConnectionResetError):
                if request.retry == "never":
                    raise self.unreachable(error) from error
                # The daemon that broke this connection may have served it for long, so the patience begins anew.
                give_up = None if request.waits else give_up
                request, sent = replace(request, headers={"Vigil-Repeat": "1", **request.headers}), True
                self._reached = True
            else:
                # Only a request that has begun follows: a new one may start the daemon that somebody stopped.
                await self._await_daemon(error, request.retry == "follow" and (sent or not request.launches))
            now = time.monotonic()
            give_up = give_up or now + PATIENCE
            if now > (give_up if request.retry != "follow" else request.deadline or now):
                raise self.unreachable(error) from error
            await backoff.pause()

    async def _attempt(self, request: Request) -> tuple[_http.Answer, bytes]:
        query, silence = request.query, None if request.waits or request.retry == "follow" else float(SILENCE)
        if request.deadline is not None:
            left = max(request.deadline - time.monotonic(), 0)
            query, silence = {**query, "timeout": left}, left + PATIENCE
        line = f"{request.method} {_wire.target(request.path, query)}"
        answer = await _http.exchange(self.io, self.socket, line, dict(request.headers), request.body, silence)
        self._reached = True
        if request.streams and answer.status < 300:
            return answer, b""
        with contextlib.closing(answer):
            body = await answer.read_all()
        if answer.status < 300:
            return answer, body
        try:
            refusal = _refusal(json.loads(body))
        except (ValueError, LookupError, TypeError):
            refusal = VigilError(f"{self.socket} answered {answer.status}, and not as vigil does: {body[:200]!r}")
        raise refusal

    async def _await_daemon(self, error: Exception, follows: bool) -> None:
        """Returns if a request that failed like this should be sent again, having started a daemon where that helps."""
        if isinstance(error, PermissionError):
            raise Forbidden(f"cannot use {self.socket}: it is another user's, or a sandbox forbids it") from error
        if isinstance(error, FileNotFoundError) and follows and self._reached:
            # A daemon that stops on purpose removes its socket. With the keeper gone too, nothing is left to follow.
            try:
                if self.home:
                    _http.connect(os.path.join(self.home, "keeper.sock")).close()
            except (FileNotFoundError, ConnectionRefusedError):
                raise DaemonUnreachable("vigil was shut down; `vigil daemon start` starts it") from error
            except OSError:
                pass
        elif isinstance(error, FileNotFoundError | ConnectionRefusedError) and self.autostart:
            await self._start()
        elif not isinstance(error, BlockingIOError) and not (
            isinstance(error, FileNotFoundError | ConnectionRefusedError) and self._reached
        ):
            raise self.unreachable(error) from error

    async def _start(self) -> None:
        env = {
            **os.environ,
            "VIGIL_HOME": self.home or "",
            "VIGIL_HOST": "",
            "VIGIL_SOCKET": "",
            "VIGIL_ON_DEMAND": "1",
        }

        def start() -> str | None:
            try:
                command = [self.binary(), "daemon", "start"]
                done = subprocess.run(
                    command, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=False, timeout=SILENCE
                )
            except (OSError, subprocess.TimeoutExpired, DaemonUnreachable) as error:
                return str(error)
            return done.stderr.decode(errors="replace").strip() if done.returncode else None

        # One that was there before may be on its way back by itself.
        if (why := await self.io.block(start)) is not None and not self._reached:
            raise self.unreachable(f"`vigil daemon start` failed: {why}")

    def unreachable(self, why: object) -> DaemonUnreachable:
        reason = str(why) or "it is silent"
        return DaemonUnreachable(f"no daemon answered on {self.socket} ({reason}); see `vigil doctor`")
