"""Gives each argument to an agent with a shell tool, and prints the answers as JSON."""

import json
import sys

from agents import Agent, Runner, ShellTool
from vigil_client.openai_agents import VigilShell

agent = Agent("coder", tools=[ShellTool(VigilShell(timeout=3600, output_max=1000, labels={"a": "b"}))])
for prompt in sys.argv[1:]:
    print(json.dumps(Runner.run_sync(agent, prompt).final_output), flush=True)
