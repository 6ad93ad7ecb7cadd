"""Prints, as JSON, all that a parent can see of some commands that it starts with the given prefix."""

import asyncio
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from subprocess import DEVNULL, PIPE, STDOUT

SLEEP = "echo up; exec sleep 3600"
NOISE = bytes(at * at >> 5 & 255 for at in range(1 << 20))


def command(script):
    return [*sys.argv[1:], "sh", "-c", script]


def finished(script, **options):
    options = {"stdout": PIPE, "stderr": PIPE, **options}
    done = subprocess.run(command(script), check=False, **options)
    return done.returncode, hashlib.sha256(done.stdout or b"").hexdigest(), repr(done.stderr)


def signalled(script, number, group=False):
    with subprocess.Popen(command(script), stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True) as child:
        child.stdout.readline()
        # The child is not reaped yet, so its pid is still its own.
        (os.killpg if group else os.kill)(child.pid, number)
        # Both outputs end only when every process that holds them has.
        return repr((child.stdout.read(), child.stderr.read())), child.wait()


def into_a_file():
    with tempfile.TemporaryFile() as file:
        status = subprocess.call(command("echo one; echo two"), stdin=DEVNULL, stdout=file)
        file.seek(0)
        return status, repr(file.read())


def read_after_its_exit():
    with subprocess.Popen(command("seq 5000"), stdout=PIPE) as child:
        return child.wait(), len(child.stdout.read())


def closed_on_both_sides():
    with subprocess.Popen(command("echo up; cat; exit 5"), stdin=PIPE, stdout=PIPE) as child:
        child.stdout.readline()
    return child.returncode


async def with_asyncio():
    child = await asyncio.create_subprocess_exec(*command("read line; echo $line; read _"), stdin=PIPE, stdout=PIPE)
    child.stdin.write(b"hello\n")
    line = await child.stdout.readline()
    child.terminate()
    return repr(line), await child.wait()


seen = {
    "outputs": finished("echo out; echo err >&2; exit 3"),
    "merged": finished("echo err >&2", stderr=STDOUT),
    "binary": finished("exec cat", input=NOISE),
    "environment": finished("pwd; umask; env | sort", cwd="/", umask=0o027, env={**os.environ, "ODD": "a\n=b"}),
    "a status like a signal's": finished("exit 139"),
    **{name: finished(f"ulimit -c 0; kill -{name} $$") for name in ["SEGV", "BUS", "KILL", "PIPE", "TERM", "40"]},
    **{number.name: signalled(SLEEP, number) for number in [signal.SIGTERM, signal.SIGINT, signal.SIGKILL]},
    "handled": signalled("trap 'echo bye; exit 7' TERM; echo up; read _", signal.SIGTERM),
    "group": signalled("sleep 3600 & echo up; wait", signal.SIGTERM, group=True),
    "group killed": signalled("trap '' TERM; sleep 3600 & echo up; wait", signal.SIGKILL, group=True),
    "file": into_a_file(),
    "read late": read_after_its_exit(),
    "closed": closed_on_both_sides(),
    "asyncio": asyncio.run(with_asyncio()),
}
print(json.dumps(seen))
