"""A model's shell command, for the frameworks' back ends. What goes wrong with the command is told to the model."""

from __future__ import annotations

from subprocess import TimeoutExpired
from typing import NamedTuple

from ._calls import Calls
from .errors import Invalid, LaunchFailed, TooLarge
from .types import CommandOptions


class Outcome(NamedTuple):
    stdout: str
    stderr: str
    status: int
    """As a shell gives it: 128 and the number for a signal, and 124 for a time-out."""
    timed_out: bool = False
    truncated: bool = False


def _text(data: bytes | None, dropped: int = 0) -> str:
    note = f"[the first {dropped} bytes are left out]\n" if dropped else ""
    return note + (data or b"").decode(errors="replace")


async def execute(calls: Calls, script: str, options: CommandOptions) -> Outcome:
    try:
        done = await calls.run(script, shell=True, **options)
    except TimeoutExpired as late:
        return Outcome(_text(late.stdout), _text(late.stderr), 124, timed_out=True)
    except (LaunchFailed, Invalid, TooLarge) as error:
        return Outcome("", f"the command was not run: {error}", 126)
    stdout, stderr = _text(done.stdout, done.stdout_dropped), _text(done.stderr, done.stderr_dropped)
    if done.run["cause"] == "oom":
        stderr += "\n[killed: it ran out of memory]"
    status = done.returncode if done.returncode >= 0 else 128 - done.returncode
    return Outcome(stdout, stderr, status, truncated=bool(done.stdout_dropped or done.stderr_dropped))
