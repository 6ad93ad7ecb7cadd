"""A shell executor for openai-agents that runs each command in a cgroup of its own. It needs the extra `openai-agents`."""

from __future__ import annotations

from typing import Unpack

from agents import ShellCallOutcome, ShellCommandOutput, ShellCommandRequest, ShellResult

from . import _shell
from ._async import AsyncVigil
from .types import CommandOptions


class VigilShell:
    """The `executor` of a `ShellTool`. It is no sandbox.

    `options` are those of `AsyncVigil.run`. `timeout` applies where the model gives none.
    """

    def __init__(self, vigil: AsyncVigil | None = None, **options: Unpack[CommandOptions]) -> None:
        self._vigil = vigil or AsyncVigil()
        self._options: CommandOptions = {"timeout": 120, "output_max": 100_000, **options}

    async def __call__(self, request: ShellCommandRequest) -> ShellResult:
        """Runs the call's commands in order, up to the first that times out."""
        action, options, outputs = request.data.action, self._options.copy(), []
        if action.timeout_ms:
            options["timeout"] = action.timeout_ms / 1000
        for command in action.commands:
            ended = await _shell.execute(self._vigil, command, options)
            outcome = ShellCallOutcome("timeout") if ended.timed_out else ShellCallOutcome("exit", ended.status)
            outputs.append(ShellCommandOutput(ended.stdout, ended.stderr, outcome, command))
            if ended.timed_out:
                break
        return ShellResult(outputs, action.max_output_length)
