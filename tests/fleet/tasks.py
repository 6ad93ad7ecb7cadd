"""The driver, as Nomad's own commands and a user's own job files see it. The cluster has one node, and no ACLs or TLS."""

import json
import signal
import time
from typing import Any

from agent import Agent, Terminal
from cluster import EXAMPLES, SCRATCH, Cluster, attempt, until


def nomads_logs_lose_nothing_when_the_driver_dies(cluster: Cluster) -> None:
    agent, node = Agent(cluster, "logged"), cluster.nodes[0]
    agent.submit(task='env { MODE = "fast" }')
    allocation = agent.allocation()["ID"]
    agent.event("Started")
    node.kill("driver")
    node.kill("daemon")
    agent.tell('echo "$MODE"; seq 50000; echo oops >&2')
    agent.finish(5)
    expected = "hello\nfast\n" + "".join(f"{number}\n" for number in range(1, 50001))
    assert cluster.nomad("alloc", "logs", allocation) == expected
    assert cluster.nomad("alloc", "logs", "-stderr", allocation) == "oops\n"


def an_exec_is_a_subagent_with_streams_a_terminal_and_a_status(cluster: Cluster) -> None:
    agent, node = Agent(cluster, "entered"), cluster.nodes[0]
    agent.submit()
    run, allocation = agent.event("Driver")["Details"]["vigil_run"], agent.allocation()["ID"]
    agent.event("Started")
    script, text = "cat; cat /proc/self/cgroup >&2; exit 9", "line\n" * 100_000
    result = attempt(
        "nomad", "alloc", "exec", "-t=false", "-e=none", allocation, "sh", "-c", script, env=cluster.admin, text=text
    )
    assert (result.returncode, result.stdout == text, run in result.stderr) == (9, True, True), result.stderr
    terminal = Terminal(cluster.admin, "nomad", "alloc", "exec", allocation, "sh")
    terminal.type('until [ "$(stty size)" = "40 160" ]; do sleep 0.1; done; echo $((6 * 7))a\r')
    terminal.expect("42a")
    terminal.resize(30, 100)
    terminal.type('until [ "$(stty size)" = "30 100" ]; do sleep 0.1; done; exit 6\r')
    assert terminal.status() == 6
    until("the commands' records to go", lambda: all(each["parent"] != run for each in node.vigil("ps", "--all")))
    agent.finish(0)


def signals_statistics_and_a_stop_reach_the_agent(cluster: Cluster) -> None:
    agent = Agent(cluster, "signalled")
    agent.submit(task='kill_signal = "SIGINT"')
    agent.event("Started")
    allocation, process = agent.allocation()["ID"], agent.process()
    agent.tell(f"trap 'echo usr1' USR1; trap 'exit 12' INT; sleep 1000 & touch {agent.dir}/busy; while :; do :; done")
    until("the loop", (agent.dir / "busy").exists)

    def cpu() -> Any:
        return cluster.api(f"/v1/client/allocation/{allocation}/stats")["ResourceUsage"]["CpuStats"]

    until("its CPU time", lambda: cpu()["Percent"] > 0 and cpu()["TotalTicks"] > 0)
    cluster.nomad("alloc", "signal", "-s", "SIGUSR1", allocation)
    until("the signal", lambda: "usr1" in cluster.vigil("logs", agent.name))
    cluster.nomad("job", "stop", "-detach", agent.job)
    assert agent.event("Terminated")["ExitCode"] == 12 and not process.is_alive()
    assert cluster.json("inspect", agent.name)["ended_at"]


def what_cannot_be_honoured_is_refused_and_launches_nothing(cluster: Cluster) -> None:
    refused: dict[str, tuple[str, dict[str, Any]]] = {
        "user": ('user = "nobody"', {}),
        "timeout": ("", {"timeout": "soon"}),
        "token": ("", {"token": "a b"}),
    }
    if cluster.api(f"/v1/node/{cluster.nodes[0].record()['ID']}")["Attributes"]["driver.vigil.memory"] == "false":
        refused["memory_limit"] = ("", {"memory_limit": True})
    for word, (task, config) in refused.items():
        agent = Agent(cluster, f"refused-{word}")
        agent.submit(task, **config)
        assert word in agent.event("Driver Failure")["DisplayMessage"] and agent.starts() == 0


def vigils_restarts_are_one_task_and_a_time_out_fails_it(cluster: Cluster) -> None:
    agent = Agent(cluster, "restarted")
    agent.submit(restart="on-failure", backoff="10ms")
    agent.tell("exit 1")
    agent.tell("exit 2")
    agent.tell("exit 0")
    assert agent.event("Terminated")["ExitCode"] == 0 and agent.starts() == 3
    assert cluster.nomad("alloc", "logs", agent.allocation()["ID"]) == "hello\n" * 3
    late = Agent(cluster, "late")
    late.tell("trap 'exit 0' TERM")
    late.submit(timeout="1s")
    assert "timeout" in late.event("Terminated")["DisplayMessage"]
    until("its failure", lambda: late.allocation()["ClientStatus"] == "failed")


def an_exit_that_the_driver_sees_first_waits_for_vigils_word(cluster: Cluster) -> None:
    agent, node = Agent(cluster, "early"), cluster.nodes[0]
    agent.submit()
    agent.event("Started")
    [driver], [daemon], process = node.find("driver"), node.find("daemon"), agent.process()

    def pidfds() -> str:
        return attempt("grep", "-rhs", "^Pid:", f"/proc/{driver.pid}/fdinfo").stdout

    watch = f"Pid:\t{process.pid}\n"
    until("the driver to watch it", lambda: watch in pidfds())
    daemon.send(signal.SIGSTOP)
    try:
        agent.tell("exit 14")
        until("the driver to see its exit", lambda: watch not in pidfds())
    finally:
        resumed = time.time_ns()
        daemon.send(signal.SIGCONT)
    told = agent.event("Terminated")
    assert told["ExitCode"] == 14 and told["Time"] > resumed


def nomad_killed_inside_a_start_makes_no_second_agent(cluster: Cluster) -> None:
    node = cluster.nodes[0]
    for name, config in ("claimed", {"token": "once"}), ("unclaimed", {}):
        agent, keeper = Agent(cluster, name), node.find("keeper")[0]
        keeper.send(signal.SIGSTOP)
        agent.submit(**config)
        until("the launch to be recorded", lambda name=name: any(run["name"] == name for run in node.vigil("ps")))
        node.find("nomad")[0].end()
        keeper.send(signal.SIGCONT)
        until("the launch", agent.starts)
        node.start_nomad()
        cluster.await_nodes()
        agent.event("Started")
        agent.finish(8)


def the_example_job_runs_each_dispatch_once(cluster: Cluster) -> None:
    (SCRATCH / "bin/claude").write_text("#!/bin/sh\nexec cat\n")
    (SCRATCH / "bin/claude").chmod(0o755)
    # A host without the memory controller would refuse the example's limit.
    example = (EXAMPLES / "review.nomad.hcl").read_text().replace("timeout =", "memory_limit = false\ntimeout =")
    cluster.nomad("job", "run", "-", text=example)
    dispatched = cluster.nomad("job", "dispatch", "-detach", "review", "-", text="fix ${this}\n")
    job = dispatched.split()[4]
    allocation = until(
        "its end", lambda: [each for each in cluster.allocations(job) if each["ClientStatus"] == "complete"]
    )
    assert cluster.nomad("alloc", "logs", allocation[0]["ID"]) == "fix ${this}\n"
    assert cluster.api(f"/v1/var/vigil/claims/{job}")["Items"]["node"] == "n1"


def a_claim_outlasts_its_run_and_is_pruned_with_its_job(cluster: Cluster) -> None:
    kept, gone, node = Agent(cluster, "kept"), Agent(cluster, "gone"), cluster.nodes[0]
    for agent in kept, gone:
        agent.submit(token=agent.name)
        agent.finish(0)
    cluster.nomad("job", "stop", "-purge", "-detach", gone.job)
    settings = node.dir / "nomad.hcl"
    settings.write_text(settings.read_text().replace("socket =", 'prune_every = "2s"\nsocket ='))
    node.kill("nomad", signal.SIGTERM)

    def claims() -> str:
        return json.dumps(cluster.api("/v1/vars?prefix=vigil/claims"))

    until("the pruning", lambda: "claims/gone" not in claims())
    assert "claims/kept" in claims()
    cluster.await_nodes()
    node.vigil("rm", kept.name)
    kept.submit(token=kept.name, timeout="1h")
    refusal = until(
        "a refusal", lambda: [each for each in cluster.allocations(kept.job) if each["ClientStatus"] == "failed"]
    )
    assert "not made twice" in json.dumps(refusal) and kept.starts() == 1


SCENARIOS = [
    nomads_logs_lose_nothing_when_the_driver_dies,
    an_exec_is_a_subagent_with_streams_a_terminal_and_a_status,
    signals_statistics_and_a_stop_reach_the_agent,
    what_cannot_be_honoured_is_refused_and_launches_nothing,
    vigils_restarts_are_one_task_and_a_time_out_fails_it,
    an_exit_that_the_driver_sees_first_waits_for_vigils_word,
    nomad_killed_inside_a_start_makes_no_second_agent,
    the_example_job_runs_each_dispatch_once,
    a_claim_outlasts_its_run_and_is_pruned_with_its_job,
]
