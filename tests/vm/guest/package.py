"""The Debian package, and who may use the system service that it starts."""

import pwd
from pathlib import Path

from machine import ROOT, SERVICES, SYSTEM, THROUGH_SOCKET, UNITS, Caller, until


def units_verify(caller: Caller, scope: str) -> None:
    result = caller.attempt("systemd-analyze", f"--{scope}", "--man=no", "verify", *UNITS)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", ""), result


def the_package_has_clean_units_a_manual_and_completions() -> None:
    for service in SERVICES:
        units_verify(service.ready(), service.scope)
        assert service.systemctl("is-active", *UNITS).split() == ["active"] * 3
    for page in "vigil", "vigil-run", "vigil-service-install":
        assert ".SH SYNOPSIS" in ROOT.run("zcat", f"/usr/share/man/man1/{page}.1.gz")
    assert "vigil" in ROOT.run("bash", "-c", ". /usr/share/bash-completion/completions/vigil; complete -p vigil")


def only_those_named_may_connect_and_never_run_as_root() -> None:
    SYSTEM.ready()
    bob, account = Caller("bob", THROUGH_SOCKET), f"{pwd.getpwnam('vigil').pw_uid}\n"
    assert "access" in bob.refusal("forbidden", "run", "-d", "--", "true")
    bob.refusal("forbidden", "ps")
    assert bob.attempt("ls", SYSTEM.home).returncode != 0

    ROOT.run("usermod", "--append", "--groups=vigil", "bob")
    for caller in bob, SYSTEM.caller:
        assert caller.run("vigil", "run", "--", "id", "-u") == account
    assert "vigil_" in bob.run(
        "curl", "-sf", "--unix-socket", THROUGH_SOCKET["VIGIL_SOCKET"], "http://localhost/metrics"
    )
    assert bob.attempt("ls", SYSTEM.home).returncode != 0

    ROOT.run("gpasswd", "--delete", "bob", "vigil")
    bob.refusal("forbidden", "ps")


def purging_the_package_stops_its_agents_and_leaves_nothing() -> None:
    caller, note = SYSTEM.ready(), Path("/var/lib/vigil-agents/farewell")
    run = caller.detach(f"trap 'touch {note}; exit' TERM; echo ready; sleep infinity & wait")
    caller.await_output(run, "ready")
    root = Path(caller.status()["cgroup_root"])
    ROOT.run("dpkg", "--purge", "vigil")
    assert note.exists()
    until("the cgroups to go", lambda: not root.exists())
    left = [SYSTEM.home, SYSTEM.config, Path(THROUGH_SOCKET["VIGIL_SOCKET"]), *Path("/etc/systemd").rglob("vigil*")]
    assert [path for path in left if path.exists() or path.is_symlink()] == []
