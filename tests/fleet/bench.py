"""The driver beside Nomad's raw_exec, on one node in one run. It prints figures, and asserts no speed."""

import os
import random
import signal
import statistics
import time
from pathlib import Path

from agent import Terminal
from cluster import CGROUPS, Cluster, Node, Process, processes, until

AGENTS = 100
# The median of one round is uncertain by as much as the drivers differ.
ROUNDS = 5
LISTS = 20
CONFIGS = {
    "vigil": 'command = ["sleep", "1001"]\n memory_limit = false',
    "raw_exec": 'command = "/bin/sleep"\n args = ["1002"]',
}
ARGUMENTS = {"vigil": "1001", "raw_exec": "1002"}


def mebibytes(found: list[Process], kind: str = "Pss:") -> float:
    lines = [line for process in found for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()]
    return sum(int(line.split()[1]) for line in lines if line.startswith(kind)) / 1024


def overhead(node: Node, driver: str) -> float:
    """All that the driver runs, but for Nomad's client and the agents."""
    if driver == "raw_exec":
        return mebibytes(processes(node.cgroup, "nomad", "executor"))
    return mebibytes(node.find("driver") + node.find("daemon") + node.find("keeper"))


def view_costs(cluster: Cluster) -> None:
    """What one node costs the machine that lists or follows the fleet."""
    cluster.vigil("ps")
    seconds, before = [], os.times()
    for _ in range(LISTS):
        started = time.monotonic()
        assert len(cluster.json("ps")) == AGENTS
        seconds.append(time.monotonic() - started)
    after = os.times()
    cpu = (after.children_user + after.children_system - before.children_user - before.children_system) / LISTS
    print(f"ps of one node: p50 {statistics.median(seconds) * 1000:.0f} ms, {cpu * 1000:.0f} ms of the caller's CPU")
    events = Terminal(cluster.user, "vigil", "events", "-f", "--since", "1h")
    events.expect("run.running")
    tunnels = processes(CGROUPS, "nomad", "alloc", "exec")
    assert tunnels
    print(f"events -f: {len(tunnels)} tunnels, with {mebibytes(tunnels, 'Anonymous:'):.1f} MiB of their own")
    events.type("\x03")
    events.status()


def start(cluster: Cluster, driver: str, job: str) -> None:
    policies = 'restart {\n attempts = 0\n mode = "fail"\n}\nreschedule {\n attempts = 0\n unlimited = false\n}'
    task = f'task "work" {{\n driver = "{driver}"\n logs {{ disabled = true }}\n config {{\n{CONFIGS[driver]}\n}}\n}}'
    group = f'group "work" {{\n count = {AGENTS}\n ephemeral_disk {{ size = 110 }}\n{policies}\n{task}\n}}'
    cluster.nomad("job", "run", "-detach", "-", text=f'job "{job}" {{\n type = "batch"\n{group}\n}}')
    until(job, lambda: [each["ClientStatus"] for each in cluster.allocations(job)] == ["running"] * AGENTS)


def kill_all(node: Node, order: random.Random) -> dict[str, int]:
    """Gives the time of each allocation's kill."""
    victims = [each for driver in CONFIGS for each in processes(node.cgroup, "sleep", ARGUMENTS[driver])]
    killed: dict[str, int] = {}
    for process in order.sample(victims, len(victims)):
        variables = dict(
            entry.partition("=")[::2] for entry in Path(f"/proc/{process.pid}/environ").read_text().split("\0")
        )
        killed[variables["NOMAD_ALLOC_ID"]] = time.time_ns()
        process.send(signal.SIGKILL)
        # Any other work here would take one of the cores from what is measured.
        time.sleep(0.25)
    return killed


def delays(cluster: Cluster, job: str, killed: dict[str, int]) -> list[float]:
    """From each kill to Nomad's event, in milliseconds."""
    until("their ends", lambda: cluster.api(f"/v1/job/{job}")["Status"] == "dead")
    events = [
        (each["ID"], event) for each in cluster.allocations(job) for event in each["TaskStates"]["work"]["Events"]
    ]
    times = [(event["Time"] - killed[key]) / 1e6 for key, event in events if event["Type"] == "Terminated"]
    assert len(times) == AGENTS, times
    return times


def bench(cluster: Cluster) -> None:
    node, order = cluster.nodes[0], random.Random(1)
    print(f"an idle node: {overhead(node, 'vigil'):.1f} MiB for vigil and the driver")
    times: dict[str, list[float]] = {driver: [] for driver in CONFIGS}
    for number in range(ROUNDS):
        for driver in CONFIGS:
            start(cluster, driver, f"{driver}-{number}")
        if number == 0:
            for driver in CONFIGS:
                total = overhead(node, driver)
                print(f"{driver}: {total:.1f} MiB with {AGENTS} agents, {total / AGENTS:.2f} MiB each")
            print(f"Nomad's client, with both: {mebibytes(node.find('nomad')):.0f} MiB")
            view_costs(cluster)
        killed = kill_all(node, order)
        for driver in CONFIGS:
            times[driver] += delays(cluster, f"{driver}-{number}", killed)
    for driver, samples in times.items():
        cuts = statistics.quantiles(samples, n=100)
        print(f"{driver}: from a kill to Nomad's event, p50 {cuts[49]:.2f} ms, p99 {cuts[98]:.2f} ms")
