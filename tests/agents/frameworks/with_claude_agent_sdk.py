"""Sends each argument after the first to Claude Code, and prints the results.

The first is `allow`, or `hang` never to answer a request for permission.
"""

import asyncio
import sys
from typing import Any

from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient, PermissionResultAllow, ResultMessage
from vigil_client.claude_agent_sdk import VigilTransport


async def permit(tool: str, _input: dict[str, Any], _context: object) -> PermissionResultAllow:
    print(f"asked about {tool}", flush=True)
    if sys.argv[1] == "hang":
        await asyncio.Event().wait()
    return PermissionResultAllow()


async def main() -> None:
    options = ClaudeAgentOptions(can_use_tool=permit, permission_mode="default")
    transport = VigilTransport(options, name="coder", keep=True, labels={"host": "test"}, grace=1)
    async with ClaudeSDKClient(options, transport) as client:
        for prompt in sys.argv[2:]:
            await client.query(prompt)
            async for message in client.receive_response():
                if isinstance(message, ResultMessage):
                    print(message.result, flush=True)


asyncio.run(main())
