"""An agent that keeps its own journal, and what a test asks of Nomad about it."""

import json
import os
import pty
import select
import subprocess
import termios
import time
from typing import Any

from cluster import PATIENCE, Cluster, Process, processes, until

# It notes each start, and then obeys what it is told.
SCRIPT = 'echo started >>"$0/journal"; echo hello; while read -r order; do eval "$order"; done <>"$0/orders"'


class Agent:
    def __init__(self, cluster: Cluster, name: str) -> None:
        self.cluster, self.name, self.dir = cluster, name, cluster.dir / "agents" / name
        self.job, self.command = f"vigil-agent-{name}", ["sh", "-c", SCRIPT, str(self.dir)]
        self.dir.mkdir(parents=True)
        os.mkfifo(self.dir / "orders")
        self.orders = os.fdopen(os.open(self.dir / "orders", os.O_RDWR), "wb", buffering=0)

    def launch(self, *options: str) -> Any:
        run = self.cluster.json("run", "-d", "--name", self.name, *options, "--", *self.command)
        until(f"{self.name} to start", self.starts)
        return run

    def submit(self, task: str = "", **config: object) -> None:
        """As a job file of the user's own."""
        self.job = self.name
        settings = {"command": self.command, "name": self.name, "memory_limit": False} | config
        lines = "\n".join(f"{key} = {json.dumps(value)}" for key, value in settings.items())
        policies = 'restart {\n attempts = 0\n mode = "fail"\n}\nreschedule {\n attempts = 0\n unlimited = false\n}'
        body = f'task "work" {{\n driver = "vigil"\n {task}\n config {{\n{lines}\n}}\n}}'
        text = f'job "{self.job}" {{\n type = "batch"\n group "work" {{\n{policies}\n{body}\n}}\n}}'
        self.cluster.nomad("job", "run", "-detach", "-", text=text)

    def tell(self, order: str) -> None:
        self.orders.write(f"{order}\n".encode())

    def starts(self) -> int:
        journal = self.dir / "journal"
        return len(journal.read_text().split()) if journal.exists() else 0

    def process(self) -> Process:
        found: list[Process] = until("the agent", lambda: processes(self.cluster.cgroup, "sh", str(self.dir)))
        return found[0]

    def allocation(self) -> Any:
        return until("an allocation", lambda: self.cluster.allocations(self.job))[0]

    def event(self, kind: str) -> Any:
        """Waits for an event of its first allocation."""

        def found() -> Any:
            states = (self.allocation()["TaskStates"] or {}).values()
            return next((event for state in states for event in state["Events"] if event["Type"] == kind), None)

        return until(f"the event {kind} of {self.name}", found)

    def finish(self, code: int) -> None:
        """Its true status must reach both Nomad and the user, from its only start."""
        self.tell(f"exit {code}")
        assert self.event("Terminated")["ExitCode"] == code, self.allocation()
        until("its status", lambda: self.cluster.attempt("wait", self.name).returncode == code)
        assert self.starts() == 1


class Terminal:
    """A command on a terminal, as a person has it."""

    def __init__(self, variables: dict[str, str], *command: str) -> None:
        self.master, slave = pty.openpty()
        self.shown = ""
        self.resize(40, 160)
        environment = os.environ | variables | {"TERM": "xterm-256color"}
        line = ["setsid", "--ctty", *command]
        self.child = subprocess.Popen(line, stdin=slave, stdout=slave, stderr=slave, env=environment)
        os.close(slave)

    def resize(self, rows: int, cols: int) -> None:
        termios.tcsetwinsize(self.master, (rows, cols))

    def type(self, keys: str) -> None:
        os.write(self.master, keys.encode())

    def expect(self, *texts: str) -> None:
        """Waits for these in what was written since the last wait."""
        deadline = time.monotonic() + PATIENCE
        while not all(text in self.shown for text in texts):
            is_ready = select.select([self.master], [], [], max(0, deadline - time.monotonic()))[0]
            assert is_ready, f"never saw {texts} in {self.shown[-2000:]!r}"
            try:
                self.shown += os.read(self.master, 65536).decode(errors="replace")
            except OSError as error:
                raise AssertionError(f"it ended before {texts}: {self.shown[-2000:]!r}") from error
        self.shown = ""

    def status(self) -> int:
        code = self.child.wait(PATIENCE)
        os.close(self.master)
        return code
