"""Only a guest's wall clock can be stepped."""

import json
import subprocess
import time

from machine import PATH, SYSTEM, assert_fields, until

SECONDS = 10


def a_step_of_the_wall_clock_moves_no_deadline() -> None:
    deadlines_hold("back", -3600)
    deadlines_hold("forward", 3600)


def deadlines_hold(name: str, step: int) -> None:
    caller = SYSTEM.ready()
    deaf = caller.detach("trap '' TERM; echo ready; exec sleep infinity")
    caller.await_output(deaf, "ready")
    started = time.monotonic()
    command = ["vigil", "stop", f"--grace={SECONDS}s", deaf["id"]]
    with subprocess.Popen(command, env={"PATH": PATH} | caller.variables, stdout=subprocess.DEVNULL):
        timed = caller.detach("exec sleep infinity", f"--timeout={SECONDS}s")
        caller.detach("exit 1", f"--name={name}", "--restart=always", f"--backoff={SECONDS}s", "--max-restarts=1")
        until("the stop to begin", lambda: caller.inspect(deaf)["state"] != "running")
        time.clock_settime(time.CLOCK_REALTIME, time.time() + step)

        early = [caller.inspect(deaf)["state"], caller.inspect(timed)["state"], attempts(name)]
        assert early == ["stopping", "running", 1] or time.monotonic() - started >= SECONDS, early
        assert_fields(caller.wait(timed), state="stopped", cause="timeout")
        assert_fields(caller.wait(deaf), state="stopped", signal="SIGKILL")
        until("the restart", lambda: attempts(name) == 2)


def attempts(name: str) -> int:
    return len(json.loads(SYSTEM.caller.run("vigil", "--json", "history", name)))
