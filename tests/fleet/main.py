"""Runs the scenarios, inside the namespaces that `tests/fleet/run` makes."""

import sys
import time
import traceback
from collections.abc import Callable

import commands
import faults
import tasks
from bench import bench
from cluster import Cluster, enter_namespaces

Scenario = Callable[[Cluster], None]


def passes(scenario: Scenario, cluster: Cluster) -> bool:
    started = time.monotonic()
    try:
        scenario(cluster)
    except Exception:  # noqa: BLE001 - any failure is this scenario's, and the next one still runs
        print(f"FAILED {scenario.__name__}\n{traceback.format_exc()}{cluster.complaints()}")
        return False
    print(f"ok {scenario.__name__} ({time.monotonic() - started:.0f} s)")
    return True


def main(words: list[str]) -> int:
    enter_namespaces()
    clusters: list[tuple[str, int, bool, list[Scenario]]] = [
        ("bench", 1, False, [bench] if words == ["bench"] else []),
        ("plain", 1, False, [*tasks.SCENARIOS]),
        ("secure", 3, True, [*commands.SCENARIOS, *faults.SCENARIOS]),
    ]
    results = []
    for name, size, secure, scenarios in clusters:
        wanted = [
            each
            for each in scenarios
            if not words or any(word in f"{each.__module__}.{each.__name__}" for word in words)
        ]
        if wanted:
            cluster = Cluster(name, size, secure)
            results += [passes(scenario, cluster) for scenario in wanted]
            cluster.destroy()
    print(f"{results.count(True)} passed, {results.count(False)} failed")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
