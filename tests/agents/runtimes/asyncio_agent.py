"""An agent on the Python ACP SDK. It answers each prompt with 50 updates that repeat it."""

import asyncio

import acp
from acp.schema import AgentMessageChunk, TextContentBlock


class Repeater:
    def on_connect(self, client):
        self.client = client

    async def initialize(self, protocol_version, **_):
        return acp.InitializeResponse(protocol_version=protocol_version)

    async def new_session(self, **_):
        return acp.NewSessionResponse(session_id="only")

    async def prompt(self, session_id, prompt, **_):
        for number in range(50):
            content = TextContentBlock(text=f"{number} {prompt[0].text}")
            await self.client.session_update(session_id, AgentMessageChunk(content=content))
        return acp.PromptResponse(stop_reason="end_turn")


asyncio.run(acp.run_agent(Repeater()))
