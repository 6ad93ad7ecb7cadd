"""What the scenarios do to the guest: running commands as its users, and handling the two services."""

import json
import os
import pwd
import select
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# The binaries as they are in the package, for the scenarios that have not installed it.
UNPACKED = Path("/test/unpacked/usr/bin")
PATH = f"/usr/sbin:/usr/bin:/sbin:/bin:{UNPACKED}"
UNITS = ["vigil-keeper.service", "vigil.service", "vigil.socket"]
# Guards against a hang.
PATIENCE = 180

Json = dict[str, Any]
Result = subprocess.CompletedProcess[str]


def until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)


def assert_fields(found: Json, **expected: object) -> None:
    assert {key: found[key] for key in expected} == expected, f"expected {expected} in {found}"


def cgroup_of(pid: int) -> Path:
    return Path("/sys/fs/cgroup" + Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::"))


def pids_in(cgroup: Path) -> list[int]:
    return [int(pid) for pid in (cgroup / "cgroup.procs").read_text().split()]


def kill(*pids: int) -> None:
    """Kills the processes so that none sees another die, and waits until they have."""
    handles = [os.pidfd_open(pid) for pid in pids]
    for number in signal.SIGSTOP, signal.SIGKILL:
        for handle in handles:
            signal.pidfd_send_signal(handle, number)
    for handle in handles:
        assert select.select([handle], [], [], PATIENCE)[0], "a killed process lives on"
        os.close(handle)


@dataclass(frozen=True)
class Caller:
    """A user who runs commands, with no login session."""

    user: str
    variables: dict[str, str] = field(default_factory=dict)

    def attempt(self, *command: str | Path, seconds: int = PATIENCE) -> Result:
        account = pwd.getpwnam(self.user)
        own = {"PATH": PATH, "HOME": account.pw_dir, "XDG_RUNTIME_DIR": f"/run/user/{account.pw_uid}"}
        return subprocess.run(
            command,
            user=account.pw_uid,
            group=account.pw_gid,
            extra_groups=os.getgrouplist(self.user, account.pw_gid),
            env=own | self.variables,
            cwd="/",
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
            check=False,
        )

    def run(self, *command: str | Path) -> str:
        result = self.attempt(*command)
        assert result.returncode == 0, result
        return result.stdout

    def json(self, *arguments: str) -> Json:
        document: Json = json.loads(self.run("vigil", "--json", *arguments))
        return document

    def refusal(self, code: str, *arguments: str) -> str:
        result = self.attempt("vigil", "--json", *arguments)
        assert result.returncode != 0, result
        error = json.loads(result.stderr)["error"]
        assert_fields(error, code=code)
        return str(error["message"])

    def detach(self, script: str, *options: str) -> Json:
        return self.json("run", "-d", *options, "--", "sh", "-c", script)

    def inspect(self, run: Json) -> Json:
        return self.json("inspect", run["id"])

    def wait(self, run: Json) -> Json:
        ended: Json = json.loads(self.attempt("vigil", "--json", "wait", run["id"]).stdout)
        return ended

    def await_output(self, run: Json, text: str) -> None:
        until(f"{text!r} from {run['name']}", lambda: text in self.run("vigil", "logs", run["id"]))

    def status(self) -> Json:
        """Once a daemon answers and has a live keeper. It starts neither."""
        found: Json = {}

        def is_whole() -> bool:
            result = self.attempt("vigil", "--json", "daemon", "status")
            found.update(json.loads(result.stdout) if result.returncode == 0 else {"keeper_pid": None})
            return Path(f"/proc/{found['keeper_pid']}/exe").exists()

        until("a daemon and a keeper", is_whole)
        return found


ROOT = Caller("root")


def start_manager(user: str) -> None:
    ROOT.run("loginctl", "enable-linger", user)
    ROOT.run("systemctl", "start", f"user@{pwd.getpwnam(user).pw_uid}.service")


@dataclass(frozen=True)
class Service:
    """The package's units in one manager, and who uses them."""

    scope: str
    caller: Caller
    home: Path
    config: Path

    def systemctl(self, *arguments: str) -> str:
        return self.caller.run("systemctl", f"--{self.scope}", *arguments).strip()

    def main_pid(self, unit: str = "vigil.service") -> int:
        return int(self.systemctl("show", "--value", "--property=MainPID", unit))

    def ready(self) -> Caller:
        """Installs and starts what is missing, so that any scenario can run alone."""
        if not Path("/usr/bin/vigil").exists():
            ROOT.run("dpkg", "--install", "/test/old.deb")
        if self.scope == "user" and not Path("/run/user/1000/vigil/vigil.sock").exists():
            start_manager(self.caller.user)
            self.systemctl("enable", "--now", "vigil.service")
        return self.caller

    @contextmanager
    def configured(self, settings: str) -> Iterator[None]:
        before = self.config.read_text() if self.config.exists() else ""
        self.caller.run("mkdir", "-p", self.config.parent)
        try:
            self.config.write_text(f"{before}\n{settings}")
            self.systemctl("reload", "vigil.service")
            yield
        finally:
            self.config.write_text(before)
            self.systemctl("reload", "vigil.service")

    @contextmanager
    def daemon_down(self) -> Iterator[None]:
        self.systemctl("stop", "vigil.service")
        try:
            yield
            assert self.main_pid() == 0, "the daemon came back by itself"
        finally:
            self.systemctl("start", "vigil.service")


THROUGH_SOCKET = {"VIGIL_SOCKET": "/run/vigil/vigil.sock"}
SYSTEM = Service("system", Caller("root", THROUGH_SOCKET), Path("/var/lib/vigil"), Path("/etc/vigil/config.toml"))
USER = Service(
    "user", Caller("alice"), Path("/home/alice/.local/state/vigil"), Path("/home/alice/.config/vigil/config.toml")
)
SERVICES = [SYSTEM, USER]
