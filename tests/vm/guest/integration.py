"""The ordinary integration tests, as a user who is not root."""

from machine import UNPACKED, Caller, start_manager

PLACES = {"VIGIL_TEST_BINARY": str(UNPACKED / "vigil"), "VIGIL_TEST_SOURCE": "/test/source"}
ALICE = Caller("alice", PLACES | {"VIGIL_TEST_PATIENCE": "600"})


def passes(name: str) -> None:
    test = f"/test/tests/{name}"
    start_manager(ALICE.user)
    result = ALICE.attempt("systemd-run", "--user", "--scope", "--quiet", test, "--test-threads=2", seconds=3000)
    notable = "\n".join(line for line in result.stdout.splitlines() if " INFO " not in line and "... ok" not in line)
    assert result.returncode == 0, f"{notable[:40000]}{result.stderr[-4000:]}"
    print(result.stdout.strip().splitlines()[-1])
