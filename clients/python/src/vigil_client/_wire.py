"""Python's values as the API writes them, and back."""

from __future__ import annotations

import base64
import json
import os
import signal
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import quote, urlencode

from .errors import StatusLost
from .types import DURATIONS, Argument, Duration, Run, Text

_LIVE = frozenset(["starting", "running", "paused", "lingering", "stopping"])


def is_live(run: Run) -> bool:
    """Whether the run can still change."""
    return run["state"] in _LIVE


def decode(text: Text) -> bytes:
    """The bytes of an argument, a path or a value in an answer."""
    return text.encode() if isinstance(text, str) else base64.b64decode(text["base64"])


def returncode(run: Run) -> int:
    """As `subprocess` gives it: the exit code, or minus the signal."""
    code, name = run["exit_code"], run["signal"]
    if code is not None:
        return code
    if name is None:
        raise StatusLost(f"{run['name']} is {run['state']} ({run['cause']}), and its main process has no known status")
    base, _, offset = name.partition("+")
    return -(int(name[3:]) if name[3:].isdigit() else signal.Signals[base] + int(offset or 0))


def duration(value: Duration) -> str:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    return seconds if isinstance(seconds, str) else f"{seconds:.6f}s"


def _plain(value: object) -> object:
    if isinstance(value, str | bytes | bytearray | memoryview | os.PathLike):
        data = bytes(value) if isinstance(value, bytearray | memoryview) else os.fsencode(value)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(data).decode()}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, Sequence) else value


def given(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that are set, with their durations as text."""
    return {name: duration(it) if name in DURATIONS else it for name, it in fields.items() if it is not None}


def body(fields: Mapping[str, Any]) -> bytes:
    # An item's data and result are the caller's own JSON.
    plain = {name: it if name in ("data", "result") else _plain(it) for name, it in given(fields).items()}
    return json.dumps(plain, allow_nan=False).encode()


def _parameter(value: Any) -> Any:
    # `launch` takes labels as a mapping, of which a filter would otherwise send only the keys.
    if isinstance(value, Mapping):
        return [f"{key}={it}" for key, it in value.items()]
    return str(value).lower() if isinstance(value, bool) else value


def target(path: str, query: Mapping[str, Any]) -> str:
    pairs = [(name, _parameter(it)) for name, it in given(query).items()]
    return f"{path}?{urlencode(pairs, doseq=True, quote_via=quote)}" if pairs else path


def arguments(command: Argument | Sequence[Argument]) -> list[Argument]:
    """As `subprocess` reads it: a string is a program with no arguments."""
    return [command] if isinstance(command, str | bytes | os.PathLike) else list(command)


def like_subprocess(options: Mapping[str, Any]) -> dict[str, Any]:
    """A launch that has this process's directory, environment and umask, unless `options` gives others."""
    env = os.environ if options.get("env") is None else options["env"]
    entries = [os.fsencode(name) + b"=" + os.fsencode(value) for name, value in env.items()]
    cwd = os.fsencode(options.get("cwd") or ".")
    with open("/proc/self/status", "rb") as status:
        # `os.umask` reads it only by changing it, under every other thread.
        umask = next(int(line.split()[1], 8) for line in status if line.startswith(b"Umask:"))
    return {"umask": umask, **options} | {
        "cwd": cwd if os.path.isabs(cwd) else os.getcwdb() if cwd == b"." else os.path.join(os.getcwdb(), cwd),
        "env": None,
        "env_entries": [*entries, *options.get("env_entries", ())],
        "clear_env": True,
    }
