"""Whatever happens to vigil's units, an agent keeps its pid, its limits, its input and its output."""

import json
from pathlib import Path

from machine import ROOT, SERVICES, Caller, Json, Service, assert_fields, cgroup_of, kill, pids_in, until

LIMITS = {"memory.max": f"{64 << 20}\n", "cpu.max": "50000 100000\n", "pids.max": "32\n"}


class Witness:
    def __init__(self, caller: Caller) -> None:
        options = ["-i", "--memory=64M", "--cpus=0.5", "--pids=32"]
        self.caller, self.said = caller, ""
        self.run = caller.detach("exec python3 -I -S /test/witness.py", *options)
        self.is_untouched_by("its launch")

    def is_untouched_by(self, event: str) -> None:
        self.caller.run("vigil", "send", self.run["id"], event)
        self.said += f"{event}\n"
        self.caller.await_output(self.run, event)
        assert_fields(self.caller.inspect(self.run), state="running", pid=self.run["pid"])
        cgroup = Path(self.run["cgroup"])
        assert cgroup_of(self.run["pid"]) == cgroup / "main", event
        assert {name: (cgroup / name).read_text() for name in LIMITS} == LIMITS, event

    def has_lost_nothing(self) -> None:
        assert_fields(self.caller.json("stop", self.run["id"]), state="stopped", cause="requested")
        logs = self.caller.attempt("vigil", "logs", self.run["id"])
        assert logs.stdout == self.said, logs.stdout
        ticks = logs.stderr.split()
        assert ticks, "the witness counted nothing"
        assert ticks == [str(tick) for tick in range(len(ticks))], ticks


def keeper_is_replaced(caller: Caller) -> None:
    before = caller.status()
    kill(before["keeper_pid"])
    until("another keeper", lambda: caller.status()["keeper_pid"] != before["keeper_pid"])
    assert cgroup_of(caller.status()["keeper_pid"]) == Path(before["cgroup_root"]) / "keeper"
    assert caller.attempt("vigil", "run", "--", "sh", "-c", "exit 7").returncode == 7


def agent_outlives_all_of_vigil(caller: Caller) -> None:
    sleeper, before = caller.detach("exec sleep infinity"), caller.status()
    kill(before["daemon_pid"], before["keeper_pid"], *pids_in(Path(before["cgroup_root"]) / "stub"))
    assert_fields(caller.inspect(sleeper), state="running", pid=sleeper["pid"])
    assert_fields(caller.status(), cgroup_root=before["cgroup_root"])
    keeper_is_replaced(caller)
    assert_fields(caller.json("stop", sleeper["id"]), state="stopped")


def agents_outlive_whatever_happens_to_vigil(service: Service) -> None:
    caller = service.ready()
    witness = Witness(caller)
    for action in ["restart", "vigil.service"], ["reload", "vigil.service"], ["daemon-reload"], ["daemon-reexec"]:
        service.systemctl(*action)
        witness.is_untouched_by(" ".join(action))

    daemon = service.main_pid()
    kill(daemon)
    until("systemd to restart the daemon", lambda: service.main_pid() not in (0, daemon))
    witness.is_untouched_by("kill -9")

    with service.daemon_down():
        assert Path(f"/proc/{witness.run['pid']}/exe").exists()
    witness.is_untouched_by("stop, then start")

    service.systemctl("stop", "vigil.service")
    witness.is_untouched_by("stop, then a call on the socket")
    assert caller.status()["daemon_pid"] == service.main_pid()

    keeper_is_replaced(caller)
    witness.is_untouched_by("the keeper's death")
    witness.has_lost_nothing()

    agent_outlives_all_of_vigil(caller)
    assert caller.status()["daemon_pid"] == service.main_pid()


def await_new_stub(status: Json) -> None:
    (stub,) = pids_in(Path(status["cgroup_root"]) / "stub")
    until("the stub to run the new binary", lambda: Path(f"/proc/{stub}/exe").samefile("/usr/bin/vigil"))


def agents_outlive_a_package_upgrade() -> None:
    witnesses = [Witness(service.ready()) for service in SERVICES]
    before = [service.caller.status() for service in SERVICES]
    old_binary = Path("/usr/bin/vigil").stat().st_ino
    ROOT.run("dpkg", "--install", "/test/new.deb")
    assert Path("/usr/bin/vigil").stat().st_ino != old_binary
    for witness, status in zip(witnesses, before, strict=True):
        for process in "daemon_pid", "keeper_pid":
            assert Path(f"/proc/{status[process]}/exe").samefile("/usr/bin/vigil"), f"{process} runs the old binary"
        await_new_stub(status)
        witness.is_untouched_by("the upgrade")
        witness.has_lost_nothing()


def the_journal_has_structured_fields_and_doctor_is_content(service: Service) -> None:
    caller = service.ready()
    daemon = caller.status()["daemon_pid"]

    def has_fields() -> bool:
        entries = ROOT.run("journalctl", "--output=json", "--identifier=vigil", f"_PID={daemon}").splitlines()
        return any(name.startswith("VIGIL_") for entry in entries for name in json.loads(entry))

    until("a structured entry of the daemon", has_fields)
    assert not (service.home / "vigil.log").exists()
    verdicts = {check["name"]: check["status"] for check in caller.json("doctor")["checks"]}
    assert_fields(verdicts, delegation="ok", memory="ok", cpu="ok", pids="ok", lingering="ok", daemon="ok")
