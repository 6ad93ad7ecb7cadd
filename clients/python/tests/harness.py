"""A vigil of its own for each test: the real binary, on real cgroups.

VIGIL_TEST_BINARY names the binary, VIGIL_TEST_CGROUP a cgroup v2 directory to work below, and VIGIL_TEST_PATIENCE the
seconds after which a test counts as hung.
"""

import asyncio
import contextlib
import os
import select
import signal
import subprocess
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from vigil_client import AsyncVigil, Vigil

TOP = Path(__file__).resolve().parents[3]
BINARY = Path(
    os.environ.get("VIGIL_TEST_BINARY") or Path(os.environ.get("CARGO_TARGET_DIR", TOP / "target"), "debug/vigil")
)
PATIENCE = int(os.environ.get("VIGIL_TEST_PATIENCE", "60"))
SLEEP = ["sleep", "3600"]


def writable_cgroup():
    """The highest cgroup that this user can write, from this process's own upwards."""
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    own = Path(
        next(mount[1] for mount in mounts if mount[2] == "cgroup2")
        + Path("/proc/self/cgroup").read_text().split("0::")[1].strip()
    )
    return [above for above in (own, *own.parents) if os.access(above / "cgroup.procs", os.W_OK)][-1]


class Held:
    """Any process, by its pidfd."""

    def __init__(self, pid):
        self.pidfd = os.pidfd_open(int(pid))

    def __del__(self):
        with contextlib.suppress(AttributeError):
            os.close(self.pidfd)

    def has_ended(self, within=0):
        return bool(select.select([self.pidfd], [], [], within)[0])

    def signal(self, number):
        signal.pidfd_send_signal(self.pidfd, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        assert self.has_ended(PATIENCE)


class Gate:
    """A FIFO by which a test and a command wait for each other."""

    def __init__(self, path):
        os.mkfifo(path)
        self.path, self.fifo = path, open(path, "r+b", buffering=0)  # noqa: SIM115
        self.hold = f"read _ < {path}"

    def say(self, words):
        return f"echo {words} > {self.path}"

    def hear(self):
        assert select.select([self.fifo], [], [], PATIENCE)[0], "nobody wrote"
        return self.fifo.readline().decode().strip()

    def open(self):
        self.fifo.write(b"\n")


def _hung(*_):
    raise AssertionError(f"the test took more than {PATIENCE} seconds")


class Case(unittest.IsolatedAsyncioTestCase):
    """`vigil` and `aio` are clients of a daemon that their first call starts."""

    def setUp(self):
        self.dir = Path(self.enterContext(tempfile.TemporaryDirectory(prefix="vigil-")))
        self.home = self.dir / ".local/state/vigil"
        cgroup = Path(os.environ.get("VIGIL_TEST_CGROUP") or writable_cgroup(), self.dir.name)
        env = {
            "HOME": str(self.dir),
            "PATH": f"{BINARY.resolve().parent}:{os.defpath}",
            "PYTHONPATH": str(TOP / "clients/python/src"),
            "VIGIL_HOME": str(self.home),
            "VIGIL_CGROUP_ROOT": str(cgroup),
            "VIGIL_DURABILITY": "process",
        }
        self.enterContext(mock.patch.dict(os.environ, env, clear=True))
        self.addCleanup(self._clear, cgroup)
        signal.signal(signal.SIGALRM, _hung)
        signal.alarm(PATIENCE)
        self.vigil, self.aio = Vigil(), AsyncVigil()
        self.said, self.go = Gate(self.dir / "said"), Gate(self.dir / "go")
        self.addCleanup(self.said.fifo.close)
        self.addCleanup(self.go.fifo.close)

    async def asyncSetUp(self):
        # The tests block the loop on purpose, of which its debug mode would warn.
        asyncio.get_running_loop().set_debug(False)

    @staticmethod
    def _clear(cgroup):
        signal.alarm(0)
        if not cgroup.exists():
            return
        (cgroup / "cgroup.kill").write_text("1")
        with open(cgroup / "cgroup.events", "rb", buffering=0) as events:
            while b"populated 1" in os.pread(events.fileno(), 256, 0):
                assert select.select([], [], [events], PATIENCE)[2], f"{cgroup} does not empty"
        for directory, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(directory)

    def cli(self, *args):
        return subprocess.run(["vigil", *args], check=True, stdout=subprocess.PIPE, text=True).stdout

    def kill_daemon(self):
        """Returns once another answers."""
        before = self.vigil.status()
        Held(before["daemon_pid"]).kill()
        self.assertNotEqual(self.vigil.status()["epoch"], before["epoch"])

    def restart_daemon(self):
        self.cli("daemon", "stop")
        self.cli("daemon", "start")
