"""Gives each argument to a deep agent, by turns through `invoke` and `ainvoke`, and prints the answers as JSON."""

import asyncio
import json
import sys
from typing import Any

from deepagents import create_deep_agent
from vigil_client.deepagents import VigilBackend

backend = VigilBackend(".", inherit_env=True, timeout=3600, max_output_bytes=1000, options={"labels": {"a": "b"}})
agent = create_deep_agent("anthropic:claude-sonnet-4-5", backend=backend)
for number, prompt in enumerate(sys.argv[1:]):
    asked: Any = {"messages": [{"role": "user", "content": prompt}]}
    state = asyncio.run(agent.ainvoke(asked)) if number % 2 else agent.invoke(asked)
    print(json.dumps(state["messages"][-1].text), flush=True)
