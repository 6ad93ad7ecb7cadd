"""A Nomad server and its nodes on one machine. Each node is a container whose first process is `vigil daemon run --init`."""

import json
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

SCRATCH = Path.home()
EXAMPLES = Path(__file__).resolve().parents[2] / "driver/examples"
CGROUPS = Path("/sys/fs/cgroup")
SERVER = "198.18.0.1"
# Nomad takes a tmpfs at this place for cgroup v1.
OWN_CGROUPS = f"umount -R {CGROUPS} && mount -t cgroup2 none {CGROUPS}"
# Guards against a hang.
PATIENCE = int(os.environ["VIGIL_TEST_PATIENCE"])

Result = subprocess.CompletedProcess[str]


def until(what: str, found: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + PATIENCE
    while not (value := found()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.25)
    return value


def attempt(*command: str | Path, env: dict[str, str] | None = None, text: str = "") -> Result:
    environment = os.environ | (env or {})
    return subprocess.run(
        command, env=environment, input=text, capture_output=True, text=True, timeout=PATIENCE, check=False, cwd=SCRATCH
    )


def output(result: Result) -> str:
    assert result.returncode == 0, result
    return result.stdout


def shell(script: str) -> str:
    return output(attempt("sh", "-ec", script))


def enter_namespaces() -> None:
    assert os.getppid() == 1, "start this with tests/fleet/run, which gives it namespaces of its own"
    shell(f"{OWN_CGROUPS}; mount -t tmpfs none /run; ip link set lo up")
    shell(f"ip link add br0 type bridge; ip addr add {SERVER}/24 dev br0; ip link set br0 up")


class Process:
    def __init__(self, pid: int) -> None:
        self.pid, self.handle = pid, os.fdopen(os.pidfd_open(pid), "rb", buffering=0)

    def is_alive(self) -> bool:
        return not select.select([self.handle], [], [], 0)[0]

    def send(self, number: int) -> None:
        signal.pidfd_send_signal(self.handle.fileno(), number)

    def end(self, number: int = signal.SIGKILL) -> None:
        self.send(number)
        assert select.select([self.handle], [], [], PATIENCE)[0], f"process {self.pid} lives on"


def processes(cgroup: Path, *words: str) -> list[Process]:
    """Those below `cgroup` whose arguments hold these words, the first of them as the program's name."""
    found = []
    for directory, _, _ in os.walk(cgroup):
        try:
            # A process outside this pid namespace is listed as 0.
            for pid in filter(int, Path(directory, "cgroup.procs").read_text().split()):
                program, *arguments = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
                if Path(program).name == words[0] and set(words[1:]) <= set(arguments):
                    found.append(Process(int(pid)))
        except OSError:
            continue
    return found


def start_in(cgroup: Path, log: Path, *command: str | Path) -> subprocess.Popen[bytes]:
    cgroup.mkdir(exist_ok=True)
    with log.open("a") as file:
        line = ["sh", "-c", 'echo 0 >"$0/cgroup.procs" && exec "$@"', cgroup, *command]
        return subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=file, stderr=file, cwd="/")


class Node:
    def __init__(self, cluster: "Cluster", number: int) -> None:
        self.cluster, self.name, self.address = cluster, f"n{number}", f"198.18.0.1{number}"
        self.dir, self.cgroup = cluster.dir / self.name, cluster.cgroup / self.name
        self.home, self.driver_file = self.dir / "vigil", self.dir / "plugins/vigil-driver"
        self.link = f"{cluster.dir.name}{number}"
        self.driver_file.parent.mkdir(parents=True)
        os.link(SCRATCH / "bin/vigil-driver", self.driver_file)
        first = f"{OWN_CGROUPS} && VIGIL_DURABILITY=process exec vigil --home {self.home} daemon run --init"
        start_in(self.cgroup, self.dir / "init.log", "unshare", "-nmCpf", "--mount-proc", "sh", "-c", first)
        until(f"{self.name}'s vigil", lambda: "ready" in (self.dir / "init.log").read_text())
        self.init = processes(self.cgroup, "vigil", "--init")[0]
        shell(f"ip link add {self.link} type veth peer name eth0 netns {self.init.pid}")
        shell(f"ip link set {self.link} master br0 up")
        network = f"ip link set lo up; ip addr add {self.address}/24 dev eth0; ip link set eth0 up"
        output(attempt(*self.inside("sh", "-ec", network)))

    def inside(self, *command: str | Path) -> list[str | Path]:
        enter = ["nsenter", "-t", str(self.init.pid), "-n", "-m", "-C", "-p"]
        return ["sh", "-c", 'echo 0 >"$0/cgroup.procs" && exec "$@"', self.cgroup / "init", *enter, *command]

    def vigil(self, *arguments: str) -> Any:
        return json.loads(output(attempt(*self.inside("vigil", "--home", self.home, "--json", *arguments))))

    def start_nomad(self) -> None:
        command = self.inside("env", *self.cluster.node_variables, "nomad", "agent", "-config", self.dir / "nomad.hcl")
        start_in(self.cgroup / "init", self.dir / "nomad.log", *command)

    def find(self, role: str) -> list[Process]:
        if role in ("daemon", "keeper"):
            return processes(self.cgroup / "vigil" / role, "vigil")
        if role == "driver":
            copiers = {copier.pid for copier in processes(self.cgroup, "vigil-driver", "copy-logs")}
            return [driver for driver in processes(self.cgroup, "vigil-driver") if driver.pid not in copiers]
        return processes(self.cgroup, "nomad", "agent")

    def kill(self, role: str, number: int = signal.SIGKILL) -> None:
        """Nomad's client is started again here. The others are brought back by vigil or by Nomad."""
        for process in until(f"{self.name}'s {role}", lambda: self.find(role)):
            process.end(number)
        if role == "nomad":
            self.start_nomad()

    def upgrade(self, role: str) -> None:
        """Moves vigil, or Nomad and the driver, to new files of the same build."""
        copy = self.dir / f"copy-{time.monotonic_ns()}"
        # A child that another thread forks would hold the file open for writing, and it could not be executed.
        output(attempt("cp", SCRATCH / ("bin/vigil" if role == "vigil" else "bin/vigil-driver"), copy))
        if role == "vigil":
            self.vigil("daemon", "upgrade", "--binary", str(copy))
            copy.unlink()
        else:
            copy.replace(self.driver_file)
            self.kill("nomad", signal.SIGTERM)

    def connect(self, is_connected: bool) -> None:
        shell(f"ip link set {self.link} {'up' if is_connected else 'down'}")

    def record(self) -> Any:
        return next((node for node in self.cluster.api("/v1/nodes") if node["Name"] == self.name), None)

    def is_ready(self) -> bool:
        record = self.record()
        return bool(record and record["Status"] == "ready" and record["Drivers"].get("vigil", {}).get("Healthy"))


class Cluster:
    """With `secure`, it has ACLs and mutual TLS, and each token has only the policy of the examples."""

    def __init__(self, name: str, size: int, secure: bool) -> None:
        self.dir, self.cgroup, self.secure = SCRATCH / name, CGROUPS / name, secure
        self.dir.mkdir()
        self.cgroup.mkdir()
        self.admin = {"NOMAD_ADDR": f"{'https' if secure else 'http'}://{SERVER}:4646"}
        self.user = {"VIGIL_HOST": f"nomad://{SERVER}", "VIGIL_NODE_TIMEOUT": "20s"}
        self.node_variables = [] if secure else [f"NOMAD_ADDR={self.admin['NOMAD_ADDR']}"]
        if secure:
            self.make_certificates(size)
        server = (
            'server {\n enabled = true\n bootstrap_expect = 1\n min_heartbeat_ttl = "3s"\n heartbeat_grace = "5s"\n}'
        )
        (self.dir / "server.hcl").write_text(self.settings("server", SERVER) + server)
        start_in(self.cgroup / "server", self.dir / "server.log", "nomad", "agent", "-config", self.dir / "server.hcl")
        until(
            "a leader",
            lambda: (
                SERVER in attempt("nomad", "operator", "api", "-X", "GET", "/v1/status/leader", env=self.admin).stdout
            ),
        )
        if secure:
            self.make_tokens()
        self.nodes = [Node(self, number) for number in range(1, size + 1)]
        for node in self.nodes:
            self.configure(node)
            node.start_nomad()
        self.await_nodes()

    def make_certificates(self, size: int) -> None:
        addresses = " ".join(f"-additional-ipaddress {SERVER}{number or ''}" for number in range(size + 1))
        shell(f"cd {self.dir}; nomad tls ca create")
        shell(f"cd {self.dir}; for role in server client cli; do nomad tls cert create -$role {addresses}; done")
        files = {"CACERT": "nomad-agent-ca", "CLIENT_CERT": "global-cli-nomad", "CLIENT_KEY": "global-cli-nomad-key"}
        for variables in self.admin, self.user:
            variables.update({f"NOMAD_{name}": f"{self.dir}/{file}.pem" for name, file in files.items()})

    def make_tokens(self) -> None:
        bootstrap = until(
            "the ACL system", lambda: attempt("nomad", "acl", "bootstrap", "-json", env=self.admin).stdout
        )
        self.admin["NOMAD_TOKEN"] = json.loads(bootstrap)["SecretID"]
        tokens = {}
        for role in "driver", "user":
            self.nomad("acl", "policy", "apply", role, EXAMPLES / f"{role}.policy.hcl")
            tokens[role] = json.loads(self.nomad("acl", "token", "create", "-json", f"-policy={role}"))["SecretID"]
        (self.dir / "driver.token").write_text(f"{tokens['driver']}\r\n")
        self.user["NOMAD_TOKEN"] = tokens["user"]

    def settings(self, name: str, address: str) -> str:
        role = "server" if name == "server" else "client"
        common = f"""
            name = "{name}"
            data_dir = "{self.dir}/{name}/data"
            bind_addr = "{address}"
            disable_update_check = true
            consul {{
              auto_advertise = false
              server_auto_join = false
              client_auto_join = false
            }}
            """
        secured = f"""
            acl {{ enabled = true }}
            tls {{
              http = true
              rpc = true
              verify_server_hostname = true
              verify_https_client = true
              ca_file = "{self.dir}/nomad-agent-ca.pem"
              cert_file = "{self.dir}/global-{role}-nomad.pem"
              key_file = "{self.dir}/global-{role}-nomad-key.pem"
            }}
            """
        return common + secured * self.secure

    def configure(self, node: Node) -> None:
        secured = f"""
            address = "https://{node.address}:4646"
            token_file = "{self.dir}/driver.token"
            ca_file = "{self.dir}/nomad-agent-ca.pem"
            cert_file = "{self.dir}/global-client-nomad.pem"
            key_file = "{self.dir}/global-client-nomad-key.pem"
            """
        client = f"""
            plugin_dir = "{node.driver_file.parent}"
            plugin "vigil-driver" {{
              config {{
                socket = "{node.home}/vigil.sock"
                {secured * self.secure}
              }}
            }}
            telemetry {{ publish_allocation_metrics = {json.dumps(self.dir.name == "plain")} }}
            plugin "raw_exec" {{
              config {{ enabled = true }}
            }}
            client {{
              enabled = true
              servers = ["{SERVER}"]
              network_interface = "eth0"
              cpu_total_compute = 40000
              memory_total_mb = 100000
              gc_max_allocs = 10000
              gc_disk_usage_threshold = 100
              options = {{
                "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
                "driver.allowlist" = "vigil,raw_exec"
              }}
            }}
            """
        (node.dir / "nomad.hcl").write_text(self.settings(node.name, node.address) + client)

    def await_nodes(self) -> None:
        for node in self.nodes:
            until(f"{node.name} to be ready", node.is_ready)

    def nomad(self, *arguments: str | Path, text: str = "") -> str:
        return output(attempt("nomad", *arguments, env=self.admin, text=text))

    def api(self, path: str) -> Any:
        return json.loads(self.nomad("operator", "api", "-X", "GET", path))

    def allocations(self, job: str) -> list[Any]:
        return sorted(self.api(f"/v1/job/{job}/allocations"), key=lambda allocation: allocation["CreateIndex"])

    def attempt(self, *arguments: str, **variables: str) -> Result:
        """`vigil` on a user's own machine."""
        return attempt("vigil", *arguments, env=self.user | variables)

    def vigil(self, *arguments: str) -> str:
        return output(self.attempt(*arguments))

    def json(self, *arguments: str) -> Any:
        return json.loads(self.vigil("--json", *arguments))

    def refusal(self, code: str, *arguments: str, **variables: str) -> str:
        result = self.attempt("--json", *arguments, **variables)
        assert result.returncode != 0, result
        error = json.loads(result.stderr)["error"]
        assert error["code"] == code, error
        return str(error["message"])

    def node(self, name: str) -> Node:
        return next(node for node in self.nodes if node.name == name)

    def complaints(self) -> str:
        logs = sorted(self.dir.glob("**/*.log"))
        lines = [(log, line) for log in logs for line in log.read_text(errors="replace").splitlines()[-200:]]
        serious = [f"{log.relative_to(self.dir)}: {line[:300]}" for log, line in lines if "error" in line.lower()]
        return "\n".join(serious[-20:])

    def destroy(self) -> None:
        (self.cgroup / "cgroup.kill").write_text("1")
        until("the cluster to end", lambda: "populated 0" in (self.cgroup / "cgroup.events").read_text())
