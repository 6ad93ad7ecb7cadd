"""Hooks for schemathesis, which lead its requests to things that exist and keep them from waiting for ever.

Safety does not depend on these. It comes from the jail that the daemon runs in.
"""

import itertools
import os
from typing import Any
from urllib.parse import quote

import requests
import schemathesis

API = os.environ["API_URL"]
calls = itertools.count()


def post(path: str, body: object = None) -> Any:
    return requests.post(f"{API}/v1/{path}", json=body, timeout=60).json()


def live_run(tty: bool = False) -> Any:
    """A run that waits for input. An earlier request may have ended, paused or claimed the last one."""
    post("runs/target/kill")
    return post("runs", {"command": ["cat"], "name": "target", "interactive": True, "tty": tty})


def make_launchable(launch: object) -> None:
    """Leaves whatever is wrong with a launch as it is, so that it must still be refused."""
    if not isinstance(launch, dict):
        return
    command = launch.get("command")
    if isinstance(command, list) and command and all(isinstance(word, str) for word in command):
        launch["command"] = ["/bin/cat"]
    if launch.get("restart") in ("always", "on-failure") and launch.get("max_restarts") is None:
        launch["max_restarts"] = 1


def thin_out(launch: dict[str, Any], number: int) -> dict[str, Any]:
    """One field at a time, since among many generated ones some are always refused."""
    return dict(list(launch.items())[number % max(len(launch), 1) :][:1]) | {"command": ["/bin/cat"]}


def aim(case: schemathesis.Case[Any], number: int) -> None:
    if "ref" in case.path_parameters:
        case.path_parameters["ref"] = live_run(tty=number % 4 == 0)["id"]
    elif "id" in case.path_parameters:
        item = {"kind": "approval" if number % 4 == 0 else "tool", "pending": True}
        case.path_parameters["id"] = post(f"runs/{live_run()['id']}/items", item)["id"]


def end_waiting(case: schemathesis.Case[Any]) -> None:
    if case.path == "/v1/events" and str(case.query.get("follow", True)).lower() in ("true", "none", "[]"):
        case.query["follow"] = "false"
    if case.path.endswith("/wait") or (case.method.upper() == "GET" and "follow" in case.query):
        if "ref" in case.path_parameters:
            post(f"runs/{quote(str(case.path_parameters['ref']), safe='%')}/kill")
        if "id" in case.path_parameters:
            post(f"items/{quote(str(case.path_parameters['id']), safe='%')}/end")


@schemathesis.hook
def before_call(_context: schemathesis.HookContext, case: schemathesis.Case[Any], _kwargs: dict[str, Any]) -> None:
    number = next(calls)
    if number % 2 == 0:
        aim(case, number)
    end_waiting(case)
    if isinstance(body := case.body, dict):
        if case.path == "/v1/runs" and number % 3 and case.meta and case.meta.generation.mode.is_positive:
            case.body = body = thin_out(body, number)
        agents = body.get("agents")
        for launch in agents if isinstance(agents, list) else [body]:
            make_launchable(launch)
        # A low pid is the jail's own init, which no signal ends.
        if type(body.get("pid")) is int and 0 < body["pid"] < 10_000:
            body["pid"] = live_run()["pid"]
