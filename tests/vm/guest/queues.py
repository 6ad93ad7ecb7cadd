"""A queue through a reboot and through a power cut. Its tasks write one journal, which alone says what ran."""

import json
from functools import partial
from pathlib import Path

from machine import SERVICES, Caller, assert_fields, until

# Each task's dependency. The two slots are held by `held-1` and `held-2` when the guest goes down.
TASKS = {"early": None, "held-1": None, "held-2": None, "review": "held-1", "late": "early", "last": "late"}


def directory(caller: Caller, queue: str) -> Path:
    return Path(f"/var/tmp/{queue}-{caller.user}")


def journal(caller: Caller, queue: str) -> list[str]:
    return (directory(caller, queue) / "journal").read_text().splitlines()


def has_lines(caller: Caller, queue: str, count: int) -> bool:
    return len(journal(caller, queue)) >= count


def before(queue: str) -> None:
    for service in SERVICES:
        caller = service.ready()
        place = directory(caller, queue)
        # The system service runs its tasks as its own account.
        caller.run("sh", "-c", f"umask 0 && mkdir {place} && touch {place}/journal {place}/hold && sync")
        caller.run("vigil", "queue", "set", queue, "--parallel=2")
        for name, after in TASKS.items():
            begin, end = (f"echo {word} {name} >> journal; sync journal" for word in ("begin", "end"))
            hold = f"if test -e hold; then {begin}; exec sleep infinity; fi; " if name.startswith("held") else ""
            options = [f"--queue={queue}", f"--name={queue}-{name}", f"--cwd={place}"]
            options += [f"--after={queue}-{after}"] if after else []
            caller.detach(f"{hold}{begin}; {end}", *options)
        until("both slots to be held", partial(has_lines, caller, queue, 4))
        assert_fields(caller.json("queue", "status", queue), exited=1, running=2, queued=3)
        caller.run("sh", "-c", f"rm {place}/hold && sync {place} {place}/journal")


def check(lines: list[str]) -> list[str]:
    """Gives the tasks that began, once it has found each after its dependency and no more than two at a time."""
    live: set[str] = set()
    ended = {"early"}
    for word, name in (line.split() for line in lines):
        if word == "begin":
            assert TASKS[name] in {None, *ended} and len(live) < 2, lines
            live.add(name)
        else:
            live.remove(name)
            ended.add(name)
    return sorted(line.removeprefix("begin ") for line in lines if line.startswith("begin"))


def after(queue: str, result: str) -> None:
    for service in SERVICES:
        caller = service.ready()
        # Nothing is asked of vigil yet: the queue has to go on by itself.
        until("the queue to go on", partial(has_lines, caller, queue, 8))
        assert caller.attempt("vigil", "queue", "wait", queue).returncode == 1
        assert check(journal(caller, queue)[4:]) == ["last", "late"]
        tasks = json.loads(caller.run("vigil", "--json", "queue", "ls", queue))
        assert [task["result"] for task in tasks] == ["exited", result, result, None, "exited", "exited"], tasks
        assert tasks[3]["state"] == "cancelled" and f"{queue}-held-1" in tasks[3]["reason"], tasks

        caller.run("vigil", "queue", "retry", queue)
        caller.run("vigil", "queue", "wait", queue)
        assert check(journal(caller, queue)[8:]) == ["held-1", "held-2", "review"]
