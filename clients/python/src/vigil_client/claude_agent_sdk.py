"""Claude Code as a run, for the Claude Agent SDK. It needs the extra `claude-agent-sdk`."""

from __future__ import annotations

import dataclasses
from typing import Unpack

from claude_agent_sdk import ClaudeAgentOptions
from claude_agent_sdk._internal.transport.subprocess_cli import SubprocessCLITransport

from . import _wrap
from ._async import AsyncVigil
from .errors import Invalid


class VigilTransport(SubprocessCLITransport):
    """The SDK's own transport with `vigil wrap` before its command, so every option means what it does without vigil.

    Give the client the same `options`. With `keep`, the agent outlives this program's crash, and the next transport of
    that `name` takes it back in mid-conversation.
    """

    def __init__(
        self,
        options: ClaudeAgentOptions,
        *,
        name: str | None = None,
        keep: bool = False,
        vigil: AsyncVigil | None = None,
        **wrap: Unpack[_wrap.WrapOptions],
    ) -> None:
        if keep and not name:
            raise Invalid("keep needs a name, by which the agent is found again")
        if options.can_use_tool and not options.permission_prompt_tool_name:
            # The SDK does this only for a transport that it makes itself.
            options = dataclasses.replace(options, permission_prompt_tool_name="stdio")
        super().__init__("", options)
        self._wrapper = _wrap.wrapper((vigil or AsyncVigil())._connection, name, keep, wrap)

    def _build_command(self) -> list[str]:
        return [*self._wrapper, "--", *super()._build_command()]
