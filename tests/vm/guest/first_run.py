"""A host on which nothing is installed: the first command, and `vigil service install`."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from machine import ROOT, THROUGH_SOCKET, UNITS, UNPACKED, Caller, assert_fields, start_manager, until
from package import units_verify
from survival import Witness, agent_outlives_all_of_vigil, keeper_is_replaced

BOB = Caller("bob")
SSH = ["ssh", "-oStrictHostKeyChecking=no", "-oLogLevel=error", "-oKexAlgorithms=curve25519-sha256", "bob@127.0.0.1"]


def a_user_without_a_manager_is_told_how_to_get_one() -> None:
    assert "sudo loginctl enable-linger bob" in BOB.refusal("unsupported", "run", "-d", "--", "true")
    doctor = BOB.attempt("vigil", "doctor")
    assert doctor.returncode == 1, doctor
    assert "sudo loginctl enable-linger bob" in doctor.stdout, doctor


def without_systemd_the_command_in_the_refusal_delegates_a_tree() -> None:
    # The shell stays root's, in place of sudo, and runs only vigil as bob.
    script = f"""set -e; mount -t tmpfs none /run/systemd; sudo() {{ "$@"; }}
        as_bob() {{ HOME=/home/bob setpriv --reuid=bob --regid=bob --clear-groups {UNPACKED}/vigil "$@"; }}
        eval "$(as_bob daemon start 2>&1 | cut -d'`' -f2)" >/dev/null
        as_bob run -- cat /proc/self/cgroup; as_bob daemon stop --all >&2
        mount -o remount,bind,ro /sys/fs/cgroup; vigil daemon start 2>&1 || true"""
    placed, refusal = ROOT.run("unshare", "--mount", "sh", "-c", script).splitlines()
    assert placed.startswith("0::/user-1001/vigil-"), placed
    assert "mount -o remount,rw /sys/fs/cgroup" in refusal, refusal


@contextmanager
def logged_in() -> Iterator[None]:
    """Keeps one ssh session of bob's open."""
    ROOT.run("ssh-keygen", "-q", "-ted25519", "-N", "", "-f/root/.ssh/id_ed25519")
    BOB.run("mkdir", "-m700", "/home/bob/.ssh")
    shutil.copy("/root/.ssh/id_ed25519.pub", "/home/bob/.ssh/authorized_keys")
    Path("/run/sshd").mkdir(exist_ok=True)
    ROOT.run("systemctl", "start", "ssh.service")
    with subprocess.Popen([*SSH, "echo in; cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as session:
        assert session.stdout is not None
        assert session.stdout.readline() == b"in\n"
        yield


def the_first_run_from_an_ssh_login_just_works() -> None:
    with logged_in():
        first = ROOT.attempt(*SSH, f"{UNPACKED}/vigil run --memory 64M -- sh -c 'echo hello; exit 3'")
        assert (first.returncode, first.stdout, first.stderr) == (3, "hello\n", ""), first
        niced = ROOT.attempt(*SSH, f"nice -n 5 prlimit --core=1024 {UNPACKED}/vigil run -- sh -c 'nice; ulimit -Hc'")
        assert (niced.stdout, niced.stderr) == ("5\n2\n", ""), niced
        detached = ROOT.attempt(*SSH, f"{UNPACKED}/vigil run -d --name sleeper -- sleep infinity")
        assert "loginctl enable-linger bob" in detached.stderr, detached
        root = Path(BOB.status()["cgroup_root"])
        assert "user@1001.service" in root.parts, root

        witness = Witness(BOB)
        keeper_is_replaced(BOB)
        witness.is_untouched_by("the keeper's death")
        witness.has_lost_nothing()
        agent_outlives_all_of_vigil(BOB)
        assert_fields(BOB.json("inspect", "sleeper"), state="running")
    until("the logout to end bob's manager", lambda: not Path("/run/user/1001").exists())
    start_manager("bob")
    assert_fields(BOB.json("inspect", "sleeper"), state="stopped", cause="shutdown")
    assert BOB.attempt("vigil", "run", "-d", "--", "true").stderr == ""
    BOB.run("vigil", "daemon", "stop", "--all")


def the_first_run_of_root_gets_a_unit_that_goes_with_it() -> None:
    racers = ROOT.run("sh", "-c", "for each in 1 2 3 4; do vigil --json run -d -- sleep infinity & done; wait")
    (agents,) = {Path(json.loads(line)["cgroup"]).parent for line in racers.splitlines()}
    assert len(racers.splitlines()) == 4, racers
    assert agents.parent.parent.name == "system.slice", agents
    ROOT.run("vigil", "daemon", "stop", "--all")
    # At once, while the old unit may still be on its way out.
    again = ROOT.detach("exec sleep infinity")
    until("the old unit to go", lambda: not agents.parent.exists())
    assert_fields(ROOT.inspect(again), state="running")
    ROOT.run("vigil", "daemon", "stop", "--all")
    until("every unit to go", lambda: not ROOT.run("systemctl", "list-units", "--all", "--no-legend", "vigil*"))


def installs_and_uninstalls(owner: Caller, user: Caller, binary: Path, scope: str) -> None:
    flags = ["--system"] if scope == "system" else []
    written = json.loads(owner.run(binary, "--json", "service", "install", *flags))["units"]
    assert [Path(file).name for file in written] == UNITS
    units_verify(owner, scope)
    assert owner.run("systemctl", f"--{scope}", "is-enabled", *UNITS[1:]).split() == ["enabled"] * 2
    run, status = user.detach("exec sleep infinity"), user.status()
    assert Path(status["cgroup_root"]).name == "vigil-keeper.service", status
    assert Path(f"/proc/{status['daemon_pid']}/exe").samefile(binary)

    owner.run(binary, "service", "install", *flags)
    assert_fields(user.inspect(run), state="running", pid=run["pid"])
    owner.refusal("agent_live", "service", "uninstall", *flags)
    owner.run(binary, "service", "uninstall", "--stop-agents", *flags)
    assert not any(Path(path).exists() for path in [*written, status["cgroup_root"], f"/proc/{run['pid']}/exe"])
    assert (Path(status["home"]) / "vigil.db").exists()


def install_and_uninstall_work_for_a_user_from_an_awkward_path() -> None:
    home = '/home/bob/my "%h" $HOME é'
    bob, binary = Caller("bob", {"VIGIL_HOME": home}), Path("/home/bob/100% $of bin/vigil")
    bob.run("install", "-D", UNPACKED / "vigil", binary)
    ROOT.run("loginctl", "disable-linger", "bob")
    ROOT.run("systemctl", "start", "user@1001.service")
    earlier = json.loads(bob.run(binary, "--json", "run", "-d", "--", "sleep", "infinity"))
    bob.refusal("agent_live", "service", "install")
    bob.run("vigil", "stop", earlier["id"])
    assert "loginctl enable-linger bob" in bob.attempt(binary, "service", "install").stderr
    assert_fields(bob.status(), home=home)
    installs_and_uninstalls(bob, bob, binary, "user")
    assert_fields(bob.inspect(earlier), state="stopped")
    bob.run("vigil", "daemon", "stop", "--all")


def install_and_uninstall_work_for_the_system() -> None:
    BOB.refusal("forbidden", "service", "install", "--system")
    ROOT.run("install", "-D", UNPACKED / "vigil", "/root/bin/vigil")
    assert "cannot execute" in ROOT.attempt("/root/bin/vigil", "service", "install", "--system").stderr
    try:
        installs_and_uninstalls(ROOT, Caller("root", THROUGH_SOCKET), UNPACKED / "vigil", "system")
        exemption = "etc/needrestart/conf.d/vigil.conf"
        assert Path("/", exemption).read_text() == Path("/test/unpacked", exemption).read_text()
        Path("/", exemption).unlink()
    finally:
        shutil.rmtree("/etc/vigil")
