"""Processes die, are upgraded and lose their network, and no agent runs twice."""

import json
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from agent import Agent, Terminal
from cluster import Cluster, Node, until

ROLES = ("nomad", "driver", "daemon", "keeper")


def an_agent_outlives_each_death_and_each_upgrade(cluster: Cluster) -> None:
    node = cluster.node("n1")
    faults = [(node.kill, role) for role in ROLES] + [(node.upgrade, role) for role in ("vigil", "nomad")]
    for code, (fault, role) in enumerate(faults, 10):
        agent = Agent(cluster, f"survivor{code}")
        run, process = agent.launch("--node", node.name), agent.process()
        fault(role)
        cluster.await_nodes()
        answer = until("its node", lambda name=agent.name: cluster.attempt("--json", "inspect", name).stdout)
        assert process.is_alive() and json.loads(answer)["pid"] == run["pid"]
        if role == "keeper" and tuple(map(int, os.uname().release.split(".")[:2])) < (6, 15):
            cluster.vigil("stop", agent.name)
        else:
            agent.finish(code)


def an_exit_while_nomad_and_the_driver_are_dead_arrives_later(cluster: Cluster) -> None:
    agent, node = Agent(cluster, "unwatched"), cluster.node("n2")
    agent.launch("--node", node.name)
    for process in node.find("nomad") + node.find("driver"):
        process.end()
    agent.tell("exit 21")
    until("its end", lambda: node.vigil("inspect", agent.name)["ended_at"])
    node.start_nomad()
    assert agent.event("Terminated")["ExitCode"] == 21 and agent.starts() == 1
    cluster.await_nodes()


def a_status_reaches_nomad_after_the_nodes_database_is_lost(cluster: Cluster) -> None:
    """The driver's place in the stream of events is then in no history."""
    node, early, late = cluster.node("n3"), Agent(cluster, "before-loss"), Agent(cluster, "after-loss")
    for agent in (early, late):
        agent.launch("--node", node.name)
    [daemon], process = node.find("daemon"), early.process()
    daemon.send(signal.SIGSTOP)
    early.tell("exit 22")
    until("its exit", lambda: not process.is_alive())
    for file in node.home.glob("vigil.db*"):
        file.unlink()
    daemon.end()
    assert early.event("Terminated")["ExitCode"] == 22
    late.tell("exit 23")
    assert late.event("Terminated")["ExitCode"] == 23
    assert early.starts() == late.starts() == 1
    cluster.await_nodes()


def a_node_that_is_cut_off_is_unknown_and_its_failed_agent_is_not_run_again(cluster: Cluster) -> None:
    failing, other = Agent(cluster, "failing"), Agent(cluster, "elsewhere")
    run = failing.launch()
    node = cluster.node(run["node"])
    other.launch("--node", next(each.name for each in cluster.nodes if each is not node))
    events = Terminal(cluster.user | {"VIGIL_NODE_TIMEOUT": "5s"}, "vigil", "events", "-f", "--agent", failing.name)
    top = Terminal(cluster.user | {"VIGIL_NODE_TIMEOUT": "5s"}, "vigil", "top")
    events.expect("run.running")
    top.expect(failing.name)
    node.connect(False)
    try:
        failing.tell("exit 3")
        # A command that had to wait for the silent node would take this long.
        assert cluster.attempt("logs", other.name, VIGIL_NODE_TIMEOUT="1h").stdout == "hello\n"
        for _ in "before Nomad knows", "after":
            listed = cluster.attempt("--json", "ps", VIGIL_NODE_TIMEOUT="5s")
            rows = {each["name"]: each for each in json.loads(listed.stdout)}
            assert [rows["failing"][key] for key in ("state", "node", "id")] == ["unknown", node.name, run["id"]]
            assert rows["elsewhere"]["state"] == "running"
            until("Nomad to notice", lambda: node.record()["Status"] == "disconnected")
        top.expect("unknown")
        assert "unknown" in cluster.refusal("daemon_unreachable", "stop", failing.name)
        assert cluster.attempt("wait", failing.name).returncode == 125
        cluster.refusal("agent_busy", "run", "-d", "--name", failing.name, "--", *failing.command)
    finally:
        node.connect(True)
    events.expect("run.crashed")
    until("its status", lambda: cluster.attempt("wait", failing.name).returncode == 3)
    until("the job's end", lambda: cluster.api(f"/v1/job/{failing.job}")["Status"] == "dead")
    assert failing.starts() == 1
    other.finish(0)
    top.type("q")
    events.type("\x03")
    assert top.status() == 0 and events.status() != 0


def drain(cluster: Cluster, node: Node) -> None:
    identity = node.record()["ID"]
    cluster.nomad("node", "drain", "-enable", "-yes", "-detach", "-ignore-system", "-deadline", "2s", identity)
    until("the drain", lambda: not node.record()["Drain"])
    admit(cluster, node, True)


def a_drain_stops_an_agent_and_it_is_not_run_elsewhere(cluster: Cluster) -> None:
    agent = Agent(cluster, "drained")
    node, process = cluster.node(agent.launch()["node"]), agent.process()
    drain(cluster, node)
    until("the job's end", lambda: cluster.api(f"/v1/job/{agent.job}")["Status"] == "dead")
    ended = cluster.json("inspect", agent.name)
    assert (ended["state"], ended["node"], process.is_alive(), agent.starts()) == ("stopped", node.name, False, 1)


def admit(cluster: Cluster, node: Node, takes_work: bool) -> None:
    cluster.nomad("node", "eligibility", "-enable" if takes_work else "-disable", node.record()["ID"])


def hold_back(cluster: Cluster, node: Node, *agents: Agent) -> None:
    """Registers their jobs, which wait until the node takes work again."""
    admit(cluster, node, False)
    for agent in agents:
        told = cluster.json("run", "-d", "--name", agent.name, "--node", node.name, "--", *agent.command)
        assert told["state"] == "pending"


def states(cluster: Cluster, agent: Agent) -> list[str]:
    return [run["state"] for run in cluster.json("ps") if run["name"] == agent.name]


def an_agent_whose_launch_nomad_missed_is_shown_and_keeps_its_name(cluster: Cluster) -> None:
    """Nomad tries a start again when the driver dies in it, but only once."""
    agent, node = Agent(cluster, "missed"), cluster.node("n1")
    hold_back(cluster, node, agent)
    [keeper], [daemon] = node.find("keeper"), node.find("daemon")
    keeper.send(signal.SIGSTOP)
    try:
        admit(cluster, node, True)
        until("the launch to be recorded", lambda: any(run["name"] == agent.name for run in node.vigil("ps")))
        daemon.send(signal.SIGSTOP)
        until("Nomad to give up", lambda: agent.allocation()["ClientStatus"] == "failed" or node.kill("driver"))
    finally:
        daemon.send(signal.SIGCONT)
        keeper.send(signal.SIGCONT)
    process = agent.process()
    cluster.await_nodes()
    assert until("its node", lambda: cluster.attempt("inspect", agent.name).stdout)
    assert states(cluster, agent) == ["running"]
    cluster.refusal("agent_busy", "run", "-d", "--name", agent.name, "--", *agent.command)
    assert cluster.json("stop", agent.name)["state"] == "stopped"
    assert not process.is_alive() and agent.starts() == 1


def an_agent_that_a_drain_takes_back_before_its_launch_is_pending(cluster: Cluster) -> None:
    kept, dropped, node = Agent(cluster, "taken-back"), Agent(cluster, "given-up"), cluster.node("n2")
    hold_back(cluster, node, kept, dropped)
    node.find("nomad")[0].end()
    try:
        admit(cluster, node, True)
        assert kept.allocation() and dropped.allocation()
        cluster.nomad("node", "drain", "-enable", "-yes", "-detach", "-ignore-system", "-force", node.record()["ID"])
        until("the drain", lambda: {each.allocation()["DesiredStatus"] for each in (kept, dropped)} == {"stop"})
    finally:
        node.start_nomad()
    until("their ends", lambda: {each.allocation()["ClientStatus"] for each in (kept, dropped)} == {"complete"})
    until("the node's answer", lambda: states(cluster, kept) == states(cluster, dropped) == ["pending"])
    cluster.refusal("agent_busy", "run", "-d", "--name", kept.name, "--", *kept.command)
    assert cluster.json("stop", dropped.name)["state"] == "cancelled"
    waiter = Terminal(cluster.user, "vigil", "wait", kept.name)
    kept.tell("exit 5")
    until("the drain's end", lambda: not node.record()["Drain"])
    admit(cluster, node, True)
    assert waiter.status() == 5
    assert (kept.starts(), dropped.starts(), states(cluster, dropped)) == (1, 0, [])


def wreak(cluster: Cluster, rng: random.Random, over: threading.Event) -> Counter[str]:
    tally: Counter[str] = Counter()
    deck = [*ROLES, *ROLES, "upgrade vigil", "upgrade nomad", "cut", "drain"]
    while not over.is_set():
        for fault in rng.sample(deck, len(deck)):
            node = rng.choice(cluster.nodes)
            if over.wait(rng.uniform(0.5, 4)):
                break
            if fault == "cut":
                node.connect(False)
                time.sleep(rng.uniform(2, 20))
                node.connect(True)
            elif fault == "drain":
                drain(cluster, node)
            elif fault.startswith("upgrade"):
                until("a daemon and a keeper", lambda node=node: node.vigil("daemon", "start")["keeper_pid"])
                node.upgrade(fault.split()[1])
            else:
                node.kill(fault)
            tally[fault] += 1
    return tally


def chaos_runs_no_agent_twice(cluster: Cluster) -> None:
    seed, launches = int(os.environ["VIGIL_FLEET_SEED"]), int(os.environ["VIGIL_FLEET_LAUNCHES"])
    rng, over, journals = random.Random(seed), threading.Event(), cluster.dir / "journals"
    journals.mkdir()
    plans = {f"chaos{number}": (rng.choice([0, 0, 1, 7]), rng.choice([0, 1, 4, 12])) for number in range(launches)}

    def launch(name: str) -> str | None:
        """Gives what the user was told, unless the launch was confirmed."""
        script = f"echo started >>{journals}/{name}; sleep {plans[name][1]}; exit {plans[name][0]}"
        result = cluster.attempt(
            "--json", "run", "-d", "--name", name, "--", "sh", "-c", script, VIGIL_NODE_TIMEOUT="5s"
        )
        if result.returncode != 0:
            return result.stderr.strip() or f"status {result.returncode}"
        run = json.loads(result.stdout)
        return None if run["id"] else f"it is {run['state']}"

    with ThreadPoolExecutor(5) as pool:
        faults = pool.submit(wreak, cluster, rng, over)
        try:
            doubts = dict(zip(plans, pool.map(launch, plans), strict=True))
        finally:
            over.set()
        tally = faults.result()
    cluster.await_nodes()
    until(
        "every job's end",
        lambda: all(job["Status"] == "dead" for job in cluster.api("/v1/jobs?prefix=vigil-agent-chaos")),
    )
    until("every run's end", lambda: not any(node.vigil("ps", "--live") for node in cluster.nodes))

    starts = {file.name: len(file.read_text().split()) for file in Path(journals).iterdir()}
    assert [name for name, count in starts.items() if count > 1] == [], "these ran twice"
    runs = [run for node in cluster.nodes for run in node.vigil("ps", "--all") if run["name"] in plans]
    by_name = {run["name"]: run for run in runs}
    assert len(by_name) == len(runs) and all(run["attempt"] == 1 for run in runs), "an agent has two runs"
    confirmed = {name for name, doubt in doubts.items() if doubt is None}
    assert set(starts) | confirmed <= set(by_name)
    allocations = [each for each in cluster.api("/v1/allocations") if each["JobID"].startswith("vigil-agent-chaos")]
    for run in runs:
        if run["state"] in ("exited", "crashed"):
            assert run["exit_code"] == plans[run["name"]][0] and run["name"] in starts, run
    for allocation in allocations:
        run = by_name.get(allocation["JobID"].removeprefix("vigil-agent-"))
        for event in (allocation["TaskStates"] or {}).get("agent", {}).get("Events") or []:
            if event["Type"] == "Terminated" and run and run["exit_code"] is not None:
                assert event["ExitCode"] == run["exit_code"], f"Nomad has a wrong status: {allocation}"
    refused = sum("not made twice" in json.dumps(allocation) for allocation in allocations)
    print(f"seed {seed}: {launches} launches, {len(starts)} started, {len(confirmed)} confirmed, 0 twice")
    print(f"the claim refused {refused} second launches; {dict(Counter(run['state'] for run in runs))}; {dict(tally)}")
    listed = {row["name"]: row for row in cluster.json("ps", "--all")}
    assert {each["JobID"].removeprefix("vigil-agent-") for each in allocations} <= listed.keys(), "an agent vanished"
    for name in sorted(plans.keys() - starts.keys()):
        row = listed.get(name)
        end = f"{row['state']}, {row.get('cause') or row.get('reason')}" if row else "no job"
        print(f"{name} never started ({end}); its launch said: {doubts[name] or 'confirmed'}")
    assert len(starts) > launches / 2, "too few were launched to prove anything"


SCENARIOS = [
    an_agent_outlives_each_death_and_each_upgrade,
    an_exit_while_nomad_and_the_driver_are_dead_arrives_later,
    a_status_reaches_nomad_after_the_nodes_database_is_lost,
    a_node_that_is_cut_off_is_unknown_and_its_failed_agent_is_not_run_again,
    a_drain_stops_an_agent_and_it_is_not_run_elsewhere,
    an_agent_whose_launch_nomad_missed_is_shown_and_keeps_its_name,
    an_agent_that_a_drain_takes_back_before_its_launch_is_pending,
    chaos_runs_no_agent_twice,
]
