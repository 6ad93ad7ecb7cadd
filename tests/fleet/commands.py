"""`vigil --host nomad://`, as a user with the least policy."""

import json
import os
import platform
import signal
import subprocess
from typing import Any

from agent import Agent, Terminal
from cluster import PATIENCE, SCRATCH, Cluster, until


def row(cluster: Cluster, name: str, *options: str) -> Any:
    found = [run for run in cluster.json("ps", *options) if run["name"] == name]
    assert len(found) <= 1, found
    return found[0] if found else None


def an_agent_is_launched_listed_read_and_stopped_on_its_node(cluster: Cluster) -> None:
    one, two = Agent(cluster, "one"), Agent(cluster, "two")
    run = one.launch("--node", "n1", "--label", "team=web")
    assert (run["state"], run["node"]) == ("running", "n1"), run
    assert two.launch("--node", "n2")["node"] == "n2"
    assert (row(cluster, "one")["id"], row(cluster, "two")["node"]) == (run["id"], "n2")
    assert [run["name"] for run in cluster.json("ps", "--label", "team=web")] == ["one"]
    assert "NODE" in cluster.vigil("ps")
    assert cluster.vigil("logs", run["id"]) == "hello\n"
    assert "n1" in cluster.refusal("agent_busy", "run", "-d", "--name", "one", "--", "true")
    one.finish(3)
    process = two.process()
    assert cluster.json("stop", "two")["state"] == "stopped" and not process.is_alive()
    # The name is free again at once, on any node.
    assert cluster.vigil("run", "--name", "two", "--node", "n3", "--", "echo", "again") == "again\n"
    assert row(cluster, "two")["node"] == "n3"


def a_prompt_stays_text_and_a_secret_stays_out_of_the_job(cluster: Cluster) -> None:
    prompt = '${node.unique.name} $${x} $$${y} %{ if true } e\u0301 "q" \\n\nsecond line'
    script = 'printf "%s|%s" "$1" "$KEY"; echo oops >&2; exit 7'
    result = cluster.attempt(
        "run", "--name=a/b", "--env", "KEY=s3cret ${x}", "--", "sh", "-c", script, "sh", prompt, OWN="leak"
    )
    assert (result.returncode, result.stdout, result.stderr) == (7, f"{prompt}|s3cret ${{x}}", "oops\n"), result
    job = cluster.api("/v1/job/vigil-agent-a+b")
    assert "s3cret" not in json.dumps(job)
    assert cluster.api("/v1/vars?prefix=vigil/environments") == []
    variables = cluster.attempt("run", "--", "env", OWN="leak").stdout
    assert "PATH=" in variables and "leak" not in variables and "NOMAD" not in variables, variables


def a_foreground_run_is_stopped_by_an_interrupt(cluster: Cluster) -> None:
    agent = Agent(cluster, "interrupted")
    terminal = Terminal(cluster.user, "vigil", "run", "--name", agent.name, "--", *agent.command)
    terminal.expect("hello")
    process = agent.process()
    terminal.type("\x03")
    assert terminal.status() == 128 + signal.SIGTERM and not process.is_alive()


def a_job_that_no_node_takes_is_pending_and_says_why(cluster: Cluster) -> None:
    pending = cluster.json("run", "-d", "--name", "huge", "--env", "A=b", "--memory", "1000G", "--", "true")
    assert pending["state"] == "pending" and "memory" in pending["reason"], pending
    assert row(cluster, "huge")["reason"] == pending["reason"]
    assert "memory" in cluster.refusal("not_running", "send", "huge", "hello")
    cluster.refusal("agent_busy", "run", "-d", "--name", "huge", "--", "true")
    assert cluster.json("stop", "huge")["state"] == "cancelled"
    assert row(cluster, "huge") is None and cluster.api("/v1/vars?prefix=vigil/environments") == []


def a_pending_agent_is_waited_for_until_a_node_takes_it(cluster: Cluster) -> None:
    node = cluster.node("n1").record()["ID"]
    cluster.nomad("node", "eligibility", "-disable", node)
    assert (
        cluster.json("run", "-d", "--name", "later", "--node", "n1", "--", "sh", "-c", "exit 4")["state"] == "pending"
    )
    waiter = subprocess.Popen(["vigil", "wait", "later"], env=os.environ | cluster.user, stdout=subprocess.DEVNULL)
    cluster.nomad("node", "eligibility", "-enable", node)
    assert waiter.wait(PATIENCE) == 4


def bad_input_is_named_and_launches_nothing(cluster: Cluster) -> None:
    before = len(cluster.api("/v1/jobs"))
    assert "n9" in cluster.refusal("not_found", "run", "-d", "--node", "n9", "--", "true")
    assert "owner" in cluster.refusal("unsupported", "run", "-d", "--owner", "1", "--", "true")
    assert "absolute" in cluster.refusal("invalid", "run", "-d", "--cwd", "here", "--", "true")
    cluster.refusal("invalid", "run", "-d", "--name", "a b", "--", "true")
    cluster.refusal("too_large", "run", "-d", "--env", "A=" + "x" * 70_000, "--", "true")
    cluster.refusal("not_found", "logs", "nobody")
    cluster.refusal("unsupported", "prune")
    cluster.refusal("unsupported", "daemon", "stop")
    wrong = "00000000-0000-0000-0000-000000000000"
    assert wrong not in cluster.refusal("forbidden", "ps", NOMAD_TOKEN=wrong)
    assert "refused" in cluster.refusal("daemon_unreachable", "ps", VIGIL_HOST="nomad://127.0.0.1:1")
    assert len(cluster.api("/v1/jobs")) == before
    assert "No such file" in cluster.refusal("launch_failed", "run", "-d", "--", "no-such-program")
    assert cluster.attempt("run", "--", "no-such-program").returncode == 127


def one_view_has_every_nodes_events_and_approvals(cluster: Cluster) -> None:
    events = Terminal(cluster.user, "vigil", "--json", "events", "-f", "--kind", "item")
    top = Terminal(cluster.user, "vigil", "top")
    agents = [Agent(cluster, f"asker{number}") for number in (1, 2)]
    for agent in agents:
        agent.launch("--node", f"n{agent.name[-1]}")
        agent.tell(f"vigil approval ask --title {agent.name}-may --wait; exit")
    events.expect("asker1-may", "asker2-may", '"node":"n1"', '"node":"n2"')
    top.expect("asker1", "asker2", "NODE")
    assert row(cluster, "asker2")["activity"] == "waiting"
    first, second = cluster.json("approval", "ls")
    cluster.vigil("approval", "allow", first["id"])
    cluster.vigil("approval", "deny", second["id"])
    assert [cluster.attempt("wait", agent.name).returncode for agent in agents] == [0, 1]
    top.type("q")
    events.type("\x03")
    assert (top.status(), events.status()) == (0, -signal.SIGINT)
    assert {json.loads(line)["node"] for line in cluster.vigil("--json", "events").splitlines()} == {"n1", "n2", "n3"}


def claude_code_finishes_a_turn_on_a_node_attached_from_outside(cluster: Cluster) -> None:
    home, node = cluster.dir / "claude", cluster.node("n2")
    home.mkdir()
    trusted = {str(home): {"hasTrustDialogAccepted": True}}
    state = {"hasCompletedOnboarding": True, "customApiKeyResponses": {"approved": ["unused"]}, "projects": trusted}
    (home / ".claude.json").write_text(json.dumps(state))
    (SCRATCH / "model.js").replace(home / "model.mjs")
    serve = f'import("{home}/model.mjs").then((model) => model.startModel()).then(({{ url }}) => console.log(url))'
    cluster.vigil("run", "-d", "--name", "model", "--node", node.name, "--", "node", "-e", serve)
    url = until("the model", lambda: cluster.vigil("logs", "model").strip())
    variables = [f"HOME={home}", f"ANTHROPIC_BASE_URL={url}", "ANTHROPIC_API_KEY=unused", "SHELL=/bin/bash"]
    variables += ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1", "DISABLE_AUTOUPDATER=1", "DISABLE_TELEMETRY=1"]
    architecture = {"x86_64": "x64", "aarch64": "arm64"}[platform.machine()]
    claude = f"{os.environ['TEST_PACKAGES']}/@anthropic-ai/claude-code-linux-{architecture}/claude"
    options = ["--name", "pair", "--node", node.name, "--cwd", str(home), *(f"--env={each}" for each in variables)]
    cluster.vigil("run", "-d", "-t", *options, "--", claude, "--permission-mode", "default", "--allowedTools", "Bash")
    terminal = Terminal(cluster.user, "vigil", "attach", "pair")
    cluster.vigil("send", "pair", "--wait-ready", "2m", "RUN<<echo $((6 * 700))>>")
    terminal.expect("done:", "4200")
    terminal.type("typed-from-outside")
    until("the keys", lambda: "typed-from-outside" in cluster.vigil("capture", "pair"))
    terminal.type("\x1d")
    terminal.expect("detached")
    assert terminal.status() == 0
    cluster.vigil("stop", "pair", "model")


SCENARIOS = [
    an_agent_is_launched_listed_read_and_stopped_on_its_node,
    a_prompt_stays_text_and_a_secret_stays_out_of_the_job,
    a_foreground_run_is_stopped_by_an_interrupt,
    a_job_that_no_node_takes_is_pending_and_says_why,
    a_pending_agent_is_waited_for_until_a_node_takes_it,
    bad_input_is_named_and_launches_nothing,
    one_view_has_every_nodes_events_and_approvals,
    claude_code_finishes_a_turn_on_a_node_attached_from_outside,
]
