"""A back end for deepagents that runs each command in a cgroup of its own. It needs the extra `deepagents`."""

from __future__ import annotations

import os
from pathlib import Path

from deepagents.backends import DEFAULT_EXECUTE_TIMEOUT, LocalShellBackend
from deepagents.backends.protocol import ExecuteResponse

from . import _shell
from ._async import AsyncVigil
from ._calls import Calls
from ._io import finish
from .types import CommandOptions


class VigilBackend(LocalShellBackend):
    """Takes the place and the arguments of `LocalShellBackend`. Like that, it is no sandbox.

    `options` are more fields of each command, such as `memory`, `pids` and `labels`.
    """

    def __init__(
        self,
        root_dir: str | Path | None = None,
        *,
        virtual_mode: bool = True,
        timeout: int = DEFAULT_EXECUTE_TIMEOUT,
        max_output_bytes: int = 100_000,
        env: dict[str, str] | None = None,
        inherit_env: bool = False,
        vigil: AsyncVigil | None = None,
        options: CommandOptions | None = None,
    ) -> None:
        super().__init__(root_dir, virtual_mode=virtual_mode, timeout=timeout)
        self._vigil = vigil or AsyncVigil()
        self._command_options: CommandOptions = {
            "cwd": self.cwd,
            "env": {**(os.environ if inherit_env else {}), **(env or {})},
            "timeout": timeout,
            "output_max": max_output_bytes,
            **(options or CommandOptions()),
        }

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return finish(self._execute(self._vigil._blocking(), command, timeout))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return await self._execute(self._vigil, command, timeout)

    async def _execute(self, calls: Calls, command: str, timeout: int | None) -> ExecuteResponse:
        options = self._command_options.copy()
        if timeout is not None:
            options["timeout"] = timeout
        # One pipe keeps the two outputs in their order. On the same line, the shell's line numbers stay true.
        outcome = await _shell.execute(calls, f"exec 2>&1; {command}", options)
        output = outcome.stdout + outcome.stderr
        if outcome.timed_out:
            output += f"\n[timed out after {options['timeout']} seconds, and ended with all that it had started]"
        return ExecuteResponse(output or "<no output>", outcome.status, outcome.truncated)
