"""As mortal-host.ts, for Codex's app-server, with OpenAI's own SDK: mortal_host.py FATE COMMAND..."""

import json
import os
import select
import signal
import subprocess
import sys
import threading
from pathlib import Path

from openai_codex.client import CodexClient, CodexConfig

fate = json.loads(sys.argv[1])


def noted(kind):
    return [line.split()[1] for line in Path("journal").read_text().splitlines() if line.startswith(kind)]


def append(path, data):
    with open(path, "ab") as file:
        file.write(data)


class Streams:
    """Both pipes of the child. The lock lets no death come between a read and its record."""

    def __init__(self, child):
        self.input, self.output = child.stdin, child.stdout
        self.lock, self.steps, self.unread = threading.Lock(), 0, b""

    def step(self):
        self.steps += 1
        if self.steps == fate["step"]:
            (os.killpg if fate["group"] else os.kill)(os.getpid(), signal.SIGKILL)

    def readline(self):
        while b"\n" not in self.unread:
            select.select([self.output], [], [])
            with self.lock:
                data = os.read(self.output.fileno(), 1 << 16)
                if not data:
                    return ""
                append(fate["heard"], data)
                self.step()
            self.unread += data
        line, self.unread = self.unread.split(b"\n", 1)
        return line.decode() + "\n"

    def write(self, text):
        with self.lock:
            torn = fate["torn"] and self.steps + 1 == fate["step"]
            self.input.write(text[: len(text) // 2] if torn else text)
            self.input.flush()
            self.step()

    def flush(self):
        pass

    def close(self):
        self.input.close()


class Child(subprocess.Popen):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.stdin = self.stdout = Streams(self)


subprocess.Popen = Child
config = CodexConfig(launch_args_override=tuple(sys.argv[2:]))
with CodexClient(config, approval_handler=lambda *_: {"decision": "accept"}) as codex:
    codex.initialize()
    settings = {"cwd": os.getcwd(), "approvalPolicy": "on-request", "sandbox": "read-only"}
    if noted("session"):
        thread = codex.thread_resume(noted("session")[0], settings).thread.id
    else:
        thread = codex.thread_start(settings).thread.id
        append("journal", f"session {thread}\n".encode())
    while True:
        turn = codex.turn_start(thread, f"ASK<<echo {len(noted('answered')) + 1} | tee -a ran>>").turn
        append("journal", f"answered {codex.wait_for_turn_completed(turn.id).turn.status.value}\n".encode())
        if not fate["step"]:
            break
