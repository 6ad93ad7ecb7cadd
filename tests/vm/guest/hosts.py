"""Hosts as they are: needrestart, systemd-oomd, cleaners of old files, and a systemd without ExitType=."""

import os
import shutil
from pathlib import Path

from machine import ROOT, SYSTEM, USER, Caller, Json, assert_fields, kill, pids_in, start_manager, until
from survival import Witness, await_new_stub, keeper_is_replaced

EXEMPTION = Path("/etc/needrestart/conf.d/vigil.conf")


def outdated_agent(caller: Caller) -> Json:
    """A run whose program has been replaced, as a package upgrade would do."""
    program = "/usr/local/bin/sleeper"
    ROOT.run("install", "/usr/bin/sleep", program)
    run = caller.json("run", "-d", "--", program, "infinity")
    ROOT.run("install", "/usr/bin/sleep", program)
    return run


def needrestart(*options: str) -> str:
    result = ROOT.attempt("needrestart", "-l", *options)
    return result.stdout + result.stderr


def needrestart_spares_the_unit_of_roots_first_run() -> None:
    run = outdated_agent(ROOT)
    unit = Path(run["cgroup"]).parent.parent.name
    assert f"NEEDRESTART-SVC: {unit}" in needrestart("-b")
    needrestart("-r", "a")
    assert_fields(ROOT.inspect(run), state="running", pid=run["pid"])
    ROOT.run("vigil", "daemon", "stop", "--all")


def needrestart_names_no_unit_with_agents_after_a_package_upgrade() -> None:
    caller = SYSTEM.ready()
    run, witness, before = outdated_agent(caller), Witness(caller), caller.status()
    ROOT.run("dpkg", "--install", "/test/new.deb")
    await_new_stub(before)
    listing = needrestart("-b")
    print(listing)
    assert "NEEDRESTART-VER" in listing, listing
    assert "vigil" not in listing, listing
    needrestart("-r", "a")
    witness.is_untouched_by("needrestart")
    keeper_is_replaced(caller)
    witness.has_lost_nothing()

    # The exemption is what keeps the unit off the list.
    aside = EXEMPTION.rename(EXEMPTION.with_suffix(".aside"))
    try:
        assert "NEEDRESTART-SVC: vigil-keeper.service" in needrestart("-b")
        assert "needrestart" in caller.run("vigil", "doctor")
    finally:
        aside.rename(EXEMPTION)
    assert_fields(caller.json("stop", run["id"]), state="stopped")


def removed_files_of_the_service_come_back() -> None:
    caller = USER.ready()
    witness, before = Witness(caller), caller.status()
    names = {"vigil.sock", "keeper.sock", "service.sock", "daemon.lock", "keeper.lock", "cgroup-root", "vigil.db"}
    for name in names:
        (USER.home / name).unlink()
    shutil.rmtree(USER.home / "fifos")
    until("the files to come back", lambda: names <= set(os.listdir(USER.home)))
    assert_fields(caller.status(), daemon_pid=before["daemon_pid"], keeper_pid=before["keeper_pid"])
    keeper_is_replaced(caller)
    witness.is_untouched_by("a cleaner")
    witness.has_lost_nothing()


def a_backup_of_the_service_is_restored_by_root() -> None:
    caller = SYSTEM.ready()
    witness, ended = Witness(caller), caller.detach("exit 4")
    caller.wait(ended)
    caller.run("vigil", "daemon", "backup", "/root/backup.db")
    caller.run("vigil", "rm", ended["id"])
    caller.run("vigil", "daemon", "restore", "/root/backup.db")
    assert_fields(caller.inspect(ended), exit_code=4)
    assert caller.status()["daemon_pid"] == SYSTEM.main_pid()
    assert {path.lstat().st_uid for path in SYSTEM.home.iterdir()} == {SYSTEM.home.stat().st_uid}
    witness.is_untouched_by("a restore")
    witness.has_lost_nothing()


def a_kill_by_systemd_oomd_has_the_cause_oom() -> None:
    caller, settings = SYSTEM.ready(), Path("/run/systemd/oomd.conf.d/test.conf")
    bystander = caller.detach("exec sleep infinity")
    settings.parent.mkdir(exist_ok=True)
    settings.write_text("[OOM]\nDefaultMemoryPressureDurationSec=2s\n")
    ROOT.run("systemctl", "start", "systemd-oomd.service")
    watch = ["set-property", "--runtime", "vigil-keeper.service"]
    SYSTEM.systemctl(*watch, "ManagedOOMMemoryPressure=kill", "ManagedOOMMemoryPressureLimit=1%")
    try:
        # Past memory.high the kernel stalls a process and never kills it.
        hog = caller.detach("read go; exec python3 -c 'all = [bytes([1]) * 65536 for _ in range(9999)]; input()'", "-i")
        (Path(hog["cgroup"]) / "main/memory.high").write_text("16M")
        caller.run("vigil", "send", hog["id"], "go")
        assert_fields(caller.wait(hog), state="crashed", cause="oom")
        assert hog["id"] in ROOT.run("journalctl", "--unit=systemd-oomd.service")
    finally:
        SYSTEM.systemctl(*watch, "ManagedOOMMemoryPressure=auto")
        ROOT.run("systemctl", "stop", "systemd-oomd.socket", "systemd-oomd.service")
    assert_fields(caller.json("stop", bystander["id"]), state="stopped", cause="requested")


def works_without_exit_type(caller: Caller) -> None:
    run = caller.detach("exec sleep infinity")
    root = Path(caller.status()["cgroup_root"])
    assert root.suffix == ".service", root
    assert "use systemd 250" in caller.run("vigil", "doctor")
    kill(caller.status()["daemon_pid"])
    assert_fields(caller.inspect(run), state="running", pid=run["pid"])
    keeper_is_replaced(caller)
    assert_fields(caller.inspect(run), state="running", pid=run["pid"])
    kill(*pids_in(root / "stub"))
    until("the unit to end", lambda: not root.exists())
    assert_fields(caller.inspect(run), state="stopped", cause="shutdown")


def a_users_first_run_works_without_exit_type() -> None:
    start_manager("bob")
    works_without_exit_type(Caller("bob"))


def the_package_works_without_exit_type() -> None:
    works_without_exit_type(SYSTEM.ready())


OLD_SYSTEMD = [a_users_first_run_works_without_exit_type, the_package_works_without_exit_type]
