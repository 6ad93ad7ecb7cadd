"""Limits are enforced by real controllers. The guest has swap, which must be no way around them."""

import json
import time
from pathlib import Path

from machine import Caller, Json, Service, assert_fields, cgroup_of, until

MIB = 1 << 20
HOG = "dd if=/dev/zero of=/dev/null bs=200M count=1"


def figure(file: Path, key: str) -> int:
    return int(dict(line.split() for line in file.read_text().splitlines())[key])


def events_of(caller: Caller, run: Json) -> list[str]:
    events = map(json.loads, caller.run("vigil", "--json", "events").splitlines())
    return [event["kind"] for event in events if (event.get("run") or {}).get("id") == run["id"]]


def a_memory_limit_ends_only_the_agent_that_passes_it(service: Service) -> None:
    caller = service.ready()
    assert "nvme" in Path("/proc/swaps").read_text()
    sleeper = caller.detach("exec sleep infinity", "--memory=32M")

    hog = caller.wait(caller.detach(f"exec {HOG}", "--memory=32M"))
    assert_fields(hog, state="crashed", cause="oom", signal="SIGKILL")
    assert 16 * MIB < hog["usage"]["memory_peak_bytes"] <= 33 * MIB, hog
    assert hog["usage"]["cpu_usec"] > 0, hog
    heading, row = caller.run("vigil", "history", hog["name"]).splitlines()
    peak = row[heading.index("PEAK") : heading.index("RESULT")].strip()
    assert abs(float(peak.removesuffix("MiB")) - hog["usage"]["memory_peak_bytes"] / MIB) <= 1, row

    parent = caller.detach(f"{HOG}; echo survived; exec sleep infinity", "--memory=32M")
    caller.await_output(parent, "survived")
    until("run.oom", lambda: "run.oom" in events_of(caller, parent))
    assert_fields(caller.inspect(parent), state="running")

    killed = caller.wait(caller.detach("kill -9 $$", "--memory=32M"))
    assert_fields(killed, state="crashed", cause="signal", signal="SIGKILL")
    assert_fields(caller.inspect(sleeper), state="running", pid=sleeper["pid"])
    caller.run("vigil", "stop", sleeper["id"], parent["id"])


def an_oom_kill_is_found_after_the_daemon_was_down(service: Service) -> None:
    caller, gate = service.ready(), Path(f"/tmp/oom-gate-{service.scope}")
    hog = caller.detach(f"until [ -e {gate} ]; do sleep 0.3; done; exec {HOG}", "--memory=32M")
    with service.daemon_down():
        gate.touch()
        until("the kill", lambda: figure(Path(hog["cgroup"]) / "cgroup.events", "populated") == 0)
    ended = caller.inspect(hog)
    assert_fields(ended, state="crashed", cause="oom")
    assert ended["usage"]["memory_peak_bytes"] > 16 * MIB, ended


def the_total_and_the_defaults_hold_and_spare_vigil(service: Service) -> None:
    caller = service.ready()
    with service.configured("[total]\nmemory = '100M'\n[defaults]\nmemory = '64M'\n[capacity]\nlabels = { one = 1 }"):
        before = caller.status()
        agents = Path(before["cgroup_root"]) / "agents"
        # dd holds its buffer for as long as nothing reads the pipe.
        hold = "dd if=/dev/zero bs=40M count=1 | { head -c1 >/dev/null; echo held; exec sleep infinity; }"
        holders = []
        for _ in range(2):
            holders.append(caller.detach(hold))
            caller.await_output(holders[-1], "held")
        assert (Path(holders[0]["cgroup"]) / "memory.max").read_text() == f"{64 * MIB}\n"
        kills = figure(agents / "memory.events", "oom_kill")
        holders.append(caller.detach(hold, "--label=one=a"))
        until("a kill by the total", lambda: figure(agents / "memory.events", "oom_kill") > kills)
        assert figure(agents / "memory.events.local", "oom") > 0
        assert int((agents / "memory.current").read_text()) <= 100 * MIB

        caller.refusal("at_capacity", "run", "-d", "--label=one=a", "--", "true")
        for process in "daemon_pid", "keeper_pid":
            assert caller.status()[process] == before[process]
            assert not cgroup_of(before[process]).is_relative_to(agents)
        caller.run("vigil", "stop", *(holder["id"] for holder in holders))
    assert (agents / "memory.max").read_text() == "max\n"


def the_total_is_tried_again_by_each_launch(service: Service) -> None:
    caller = service.ready()
    limit = Path(caller.status()["cgroup_root"]) / "agents/pids.max"
    limit.chmod(0o444)
    with service.configured("[total]\npids = 500"):
        caller.refusal("unsupported", "run", "-d", "--", "true")
        limit.chmod(0o644)
        caller.run("vigil", "run", "--", "true")
        assert limit.read_text() == "500\n"


def pid_and_cpu_limits_hold_for_subagents_too(service: Service) -> None:
    caller = service.ready()
    forks = "for (1..200) { my $pid = fork; next unless defined $pid; $pid ? $made++ : sleep }"
    forker = f"vigil exec --name=forker -- perl -le '$| = 1; {forks}; print qq(made $made); sleep'"
    run = caller.detach(f"{forker}; exec sleep infinity", "--pids=32")
    caller.await_output(run, "made")
    assert 20 < int(caller.run("vigil", "logs", run["id"]).split()[1]) < 32
    assert (Path(run["cgroup"]) / "pids.current").read_text() == "32\n"
    assert caller.inspect(run)["tree_usage"]["pids_denied"] > 160, caller.inspect(run)
    subagent = Path(caller.json("kill", "forker")["cgroup"])
    until("the subagent's cgroup to go", lambda: not subagent.exists())
    usage = caller.json("stop", run["id"])["tree_usage"]
    assert usage["pids_denied"] > 160, usage
    assert usage["pids_peak"] == 32, usage
    until("the cgroup to go", lambda: not Path(run["cgroup"]).exists())

    spinner = caller.detach("exec vigil exec -- sh -c 'echo spinning; while :; do :; done'", "--cpus=0.2")
    caller.await_output(spinner, "spinning")
    stat = Path(spinner["cgroup"]) / "cpu.stat"
    started, used, throttled = time.monotonic(), figure(stat, "usage_usec"), figure(stat, "nr_throttled")
    until("thirty throttled periods", lambda: figure(stat, "nr_throttled") > throttled + 30)
    share = (figure(stat, "usage_usec") - used) / 1e6 / (time.monotonic() - started)
    assert share < 0.3, share
    caller.run("vigil", "kill", spinner["id"])


def the_log_cap_holds_with_the_daemon_down(service: Service) -> None:
    caller, gate = service.ready(), Path(f"/tmp/log-gate-{service.scope}")
    script = f"until [ -e {gate} ]; do sleep 0.3; done; yes | head -c 20M"
    run = caller.detach(script, "--log-max=1M")
    with service.daemon_down():
        gate.touch()
        until("all the output", lambda: figure(Path(run["cgroup"]) / "cgroup.events", "populated") == 0)
        stored = sum(file.stat().st_size for file in (service.home / "logs" / run["id"]).iterdir())
    assert 0 < stored < 2 * MIB, stored
    assert_fields(caller.wait(run), state="exited")
    assert "dropped" in caller.attempt("vigil", "logs", run["id"]).stderr
