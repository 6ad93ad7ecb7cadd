"""Runs inside the guest: every scenario in order, or those that the kernel's command line names."""

import subprocess
import sys
import termios
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import clock
import first_run
import hosts
import integration
import limits
import nomad
import package
import queues
import restarts
import survival
from machine import SERVICES, Service

Ending = Literal["reboot", "power-cut"]
Step = Callable[[], None] | Ending


def for_each_service(*scenarios: Callable[[Service], None]) -> dict[str, list[Step]]:
    return {f"{each.__name__}.{service.scope}": [partial(each, service)] for service in SERVICES for each in scenarios}


def once(*scenarios: Callable[[], None]) -> dict[str, list[Step]]:
    return {scenario.__name__: [scenario] for scenario in scenarios}


# Those that need a host with nothing installed come first, and the removal of the package last.
SCENARIOS: dict[str, list[Step]] = {
    **once(
        first_run.a_user_without_a_manager_is_told_how_to_get_one,
        first_run.without_systemd_the_command_in_the_refusal_delegates_a_tree,
        first_run.the_first_run_from_an_ssh_login_just_works,
        first_run.the_first_run_of_root_gets_a_unit_that_goes_with_it,
        hosts.needrestart_spares_the_unit_of_roots_first_run,
        first_run.install_and_uninstall_work_for_a_user_from_an_awkward_path,
        first_run.install_and_uninstall_work_for_the_system,
        package.the_package_has_clean_units_a_manual_and_completions,
        package.only_those_named_may_connect_and_never_run_as_root,
    ),
    **for_each_service(
        survival.agents_outlive_whatever_happens_to_vigil,
        survival.the_journal_has_structured_fields_and_doctor_is_content,
        limits.a_memory_limit_ends_only_the_agent_that_passes_it,
        limits.an_oom_kill_is_found_after_the_daemon_was_down,
        limits.the_total_and_the_defaults_hold_and_spare_vigil,
        limits.the_total_is_tried_again_by_each_launch,
        limits.pid_and_cpu_limits_hold_for_subagents_too,
        limits.the_log_cap_holds_with_the_daemon_down,
    ),
    **once(clock.a_step_of_the_wall_clock_moves_no_deadline, survival.agents_outlive_a_package_upgrade),
    **once(
        hosts.needrestart_names_no_unit_with_agents_after_a_package_upgrade,
        hosts.removed_files_of_the_service_come_back,
        hosts.a_backup_of_the_service_is_restored_by_root,
        hosts.a_kill_by_systemd_oomd_has_the_cause_oom,
    ),
    "reboot": [restarts.before_reboot, "reboot", restarts.after_reboot],
    "power_cut": [restarts.before_power_cut, "power-cut", restarts.after_power_cut],
    "queue_reboot": [partial(queues.before, "rebooted"), "reboot", partial(queues.after, "rebooted", "stopped")],
    "queue_power_cut": [partial(queues.before, "outage"), "power-cut", partial(queues.after, "outage", "lost")],
    **once(package.purging_the_package_stops_its_agents_and_leaves_nothing),
}

# Words that stand for several starts of scenarios' names.
GROUPS = {
    "first_run": ("a_user_without", "without_systemd", "the_first_run", "install_and_uninstall"),
    "units": ("the_package", "only_those_named", "agents_outlive_whatever", "the_journal"),
    "hosts": ("needrestart", "removed_files", "a_backup", "a_kill_by"),
    "limits": ("a_memory_limit", "an_oom_kill", "the_total", "pid_and_cpu", "the_log_cap"),
}


def selected(starts: tuple[str, ...]) -> list[tuple[str, Step]]:
    if starts[0].startswith("integration:"):
        return [(starts[0], partial(integration.passes, starts[0].partition(":")[2]))]
    if starts == ("nomad",):
        return [(scenario.__name__, scenario) for scenario in nomad.SCENARIOS]
    if starts == ("old_systemd",):
        return [(scenario.__name__, scenario) for scenario in hosts.OLD_SYSTEMD]
    starts = tuple(start for word in starts for start in GROUPS.get(word, (word,)))
    unknown = [start for start in starts if not any(name.startswith(start) for name in SCENARIOS)]
    assert not unknown, f"no scenario starts with {unknown}; there are {list(SCENARIOS)}"
    return [(name, step) for name, steps in SCENARIOS.items() if name.startswith(starts) for step in steps]


def passes(name: str, step: Callable[[], None]) -> bool:
    started, since = time.monotonic(), f"@{int(time.time())}"
    try:
        step()
    except Exception:  # noqa: BLE001 - any failure is this scenario's, and the next one still runs
        print(f"FAILED {name}\n{traceback.format_exc()}")
        subprocess.run(f"journalctl --no-hostname --since {since} | tail -n 40; ps -eH", shell=True, check=False)
        return False
    print(f"ok {name} ({time.monotonic() - started:.0f} s)")
    return True


def tell_host(word: str, step: int, failures: int) -> None:
    termios.tcdrain(sys.stdout)
    Path("/dev/ttyS2").write_text(f"{word} {step} {failures}\n")


def main() -> None:
    options = dict(word.partition("=")[::2] for word in Path("/proc/cmdline").read_text().split())
    steps, failures = selected(tuple(options["vm.scenarios"].split(","))), 0
    for number in range(int(options["vm.step"]), len(steps)):
        name, step = steps[number]
        if isinstance(step, str):
            tell_host(step, number + 1, failures)
            if step == "reboot":
                subprocess.run(["systemctl", "reboot"], check=False)
            return
        failures += not passes(name, step)
    tell_host("done", len(steps), failures)


if __name__ == "__main__":
    main()
