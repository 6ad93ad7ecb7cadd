"""The asyncio client."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from subprocess import DEVNULL, PIPE
from typing import Literal, Unpack

from . import _wire, _wrap
from ._calls import Calls
from ._process import Process
from .errors import Invalid
from .types import Argument, Claim, LaunchOptions

Acknowledge = Literal["auto", "manual"]


class AsyncVigil(Calls):
    """A client of one vigil daemon. Cancelling a call ends the call, and no run but that of `run`."""

    async def spawn(
        self,
        program: Argument | Sequence[Argument],
        *args: Argument,
        stdin: int = PIPE,
        stdout: int = PIPE,
        stderr: int = PIPE,
        acknowledge: Acknowledge = "auto",
        **options: Unpack[LaunchOptions],
    ) -> Process:
        """As `asyncio.create_subprocess_exec`, but the child outlives this program, and nothing outlives the child.

        `cwd` and `env` default to this process's. Each stream is `PIPE` or `DEVNULL`. Output that nobody reads holds
        the run back at the log cap, unless `lossless` is false.
        """
        if not {stdin, stdout, stderr} <= {PIPE, DEVNULL}:
            raise Invalid("stdin, stdout and stderr can only be PIPE or DEVNULL")
        fields = {"lossless": True, "interactive": stdin == PIPE, **_wire.like_subprocess(options)}
        run = await self._launch("/v1/runs", {**fields, "command": [*_wire.arguments(program), *args]}, None)
        first = Claim(writer=0, input_bytes=0, stdout_taken=0, stderr_taken=0)
        process = Process(self, run, first, acknowledge == "auto")
        if stdout == DEVNULL:
            process._discard("stdout")
        if stderr == DEVNULL:
            process._discard("stderr")
        return process

    async def take_over(
        self,
        ref: str,
        *,
        acknowledge: Acknowledge = "auto",
        stdout_offset: int | None = None,
        stderr_offset: int | None = None,
    ) -> Process:
        """Takes up a run's streams where its last driver left them, which then gets `Superseded`.

        Give an offset if you stored it yourself. The default is the first byte that was not acknowledged.
        """
        run = await self.inspect(ref)
        claim = await self.claim(run["id"])
        if stdout_offset is not None:
            claim["stdout_taken"] = stdout_offset
        if stderr_offset is not None:
            claim["stderr_taken"] = stderr_offset
        return Process(self, run, claim, acknowledge == "auto")

    async def spawn_or_take_over(
        self,
        program: Argument | Sequence[Argument],
        *args: Argument,
        name: str,
        cwd: Argument | None = None,
        env: Mapping[str, str] | None = None,
        **options: Unpack[_wrap.WrapOptions],
    ) -> _wrap.KeptProcess:
        """Takes back the agent that is kept under `name`, or launches it. Either way, begin its protocol afresh."""
        # Otherwise `wrap` would start vigil, with the agent's environment in place of this program's.
        await self.status()
        words = _wrap.wrapper(self._connection, name, True, options)
        return await _wrap.keep(words, [*_wire.arguments(program), *args], cwd, env)
