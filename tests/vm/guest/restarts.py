"""After the host restarts, every state that a client was told is still there, and no record is live."""

import json
import os
import subprocess
import sys
from pathlib import Path

from machine import SERVICES, Caller, assert_fields, start_manager, until

# The vigil that bob's first command starts, in a transient unit.
TRANSIENT = Caller("bob")
# It takes its time over TERM, which shows whether it had its grace.
GRACEFUL = "trap 'sleep 2; echo saved; exit 0' TERM; echo ready; sleep infinity & wait"
# Holds the byte of `vigil.db-shm` that is SQLite's write lock.
LOCKER = "import fcntl, signal, sys; f = open(sys.argv[1], 'r+'); fcntl.lockf(f, fcntl.LOCK_EX, 1, 120); print(); signal.pause()"


def callers() -> list[Caller]:
    start_manager(TRANSIENT.user)
    return [*(service.ready() for service in SERVICES), TRANSIENT]


def end_some(caller: Caller, prefix: str) -> None:
    caller.attempt("vigil", "run", f"--name={prefix}-crashed", "--", "sh", "-c", "exit 3")
    stopped = caller.detach("exec sleep infinity", f"--name={prefix}-stopped", "--restart=always")
    caller.run("vigil", "stop", stopped["id"])


def those_have_not_changed(caller: Caller, prefix: str) -> None:
    assert_fields(caller.json("inspect", f"{prefix}-crashed"), state="crashed", exit_code=3)
    assert_fields(caller.json("inspect", f"{prefix}-stopped"), state="stopped", cause="requested", attempt=1)


def before_reboot() -> None:
    for caller in callers():
        end_some(caller, "reboot")
        caller.await_output(caller.detach(GRACEFUL, "--name=graceful", "--grace=60s"), "ready")
        caller.await_output(caller.detach("trap '' TERM; echo ready; sleep 9999", "--name=deaf", "--grace=1s"), "ready")
        caller.detach("exec sleep infinity", "--name=returning", "--restart=always")


def after_reboot() -> None:
    for socket in "/var/lib/vigil/vigil.sock", "/home/alice/.local/state/vigil/vigil.sock":
        until("the enabled service to start by itself", Path(socket).exists)
    for caller in callers():
        those_have_not_changed(caller, "reboot")
        assert_fields(caller.json("inspect", "graceful"), state="stopped", cause="shutdown", exit_code=0)
        assert caller.run("vigil", "logs", "graceful") == "ready\nsaved\n"
        assert_fields(caller.json("inspect", "deaf"), state="stopped", cause="shutdown", signal="SIGKILL")
        returns_as_a_new_run(caller)
        assert json.loads(caller.run("vigil", "--json", "ps", "--live")) == []


def returns_as_a_new_run(caller: Caller) -> None:
    until("the agent with a restart policy", lambda: caller.json("inspect", "returning")["state"] == "running")
    first, _second = json.loads(caller.run("vigil", "--json", "history", "returning"))
    assert_fields(first, state="stopped", cause="shutdown")
    caller.run("vigil", "stop", "returning")


def before_power_cut() -> None:
    everyone = callers()
    # This is for the package. What vigil is told from here on, it must make durable itself.
    os.sync()
    for caller in everyone:
        caller.detach("exec sleep infinity", "--name=cut-live")
        caller.run("vigil", "item", "start", "cut-live", "--kind=turn")
        end_some(caller, "cut")
        end_in_the_journal(caller)


def heard(caller: Caller) -> Path:
    return Path(f"/var/tmp/heard-{caller.user}")


def end_in_the_journal(caller: Caller) -> None:
    """Locks the database until the power is cut, so that only the journal has this end."""
    caller.detach("exec sleep infinity", "--name=cut-last")
    caller.run("vigil", "item", "start", "cut-last", "--kind=turn")
    locker = subprocess.Popen(
        [sys.executable, "-uc", LOCKER, caller.json("daemon", "status")["home"] + "/vigil.db-shm"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert locker.stdout is not None
    assert locker.stdout.readline()
    caller.run("vigil", "kill", "--signal=KILL", "cut-last")
    caller.attempt("vigil", "wait", "cut-last")
    events = caller.run("vigil", "--json", "events")
    assert_fields(json.loads(events.splitlines()[-1]), kind="run.crashed")
    with heard(caller).open("w") as file:
        file.write(events)
        file.flush()
        os.fsync(file.fileno())


def after_power_cut() -> None:
    for caller in callers():
        assert_fields(caller.json("inspect", "cut-live"), state="lost", cause="reboot", exit_code=None)
        (turn,) = json.loads(caller.run("vigil", "--json", "item", "ls", "cut-live"))
        assert_fields(turn, state="interrupted")
        those_have_not_changed(caller, "cut")
        assert caller.run("vigil", "--json", "events").startswith(heard(caller).read_text())
        assert_fields(caller.json("inspect", "cut-last"), state="crashed", signal="SIGKILL")
        assert json.loads(caller.run("vigil", "--json", "ps", "--live")) == []
