"""`run`, beside `subprocess.run`."""

# ruff: noqa: ASYNC220, ASYNC221
import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from harness import PATIENCE, Case, Held
from vigil_client import Invalid, LaunchFailed, TooLarge
from vigil_client._http import Answer


class Run(Case):
    async def test_it_gives_what_subprocess_gives(self):
        os.environ["ODD"] = os.fsdecode(b"caf\xe9")
        os.mkdir(self.dir / "a b")
        self.addCleanup(os.umask, os.umask(0o027))
        cases = [
            (["sh", "-c", "echo out; echo err >&2; exit 3"], {}),
            ("pwd", {}),
            (["pwd"], {"cwd": os.path.relpath(self.dir / "a b")}),
            ('umask; echo "$ODD"', {"shell": True}),
            (["printenv", "A", "HOME"], {"env": {"A": "é\n"}}),
            (["echo", b"\xff", self.dir, "", "$A"], {}),
            (["cat"], {"input": bytes(range(256)) * 2000}),
            (["true"], {"input": b"unread" * 50_000}),
            (["seq", "300000"], {}),
            ("kill -USR1 $$", {"shell": True}),
            ("kill -37 $$", {"shell": True}),
        ]
        for args, options in cases:
            with self.subTest(args=args):
                wanted = subprocess.run(args, capture_output=True, check=False, **options)
                self.assertTrue(repr(self.vigil.run(args, **options)).endswith(repr(wanted).partition("(")[2]))
        self.assertEqual((await self.aio.run(["cat"], input=b"a")).stdout, b"a")
        self.assertEqual(self.vigil.runs(all=True), [])

    def test_it_raises_what_subprocess_raises(self):
        with self.assertRaises(subprocess.CalledProcessError) as raised:
            self.vigil.run("echo no >&2; exit 2", shell=True, check=True)
        self.assertEqual((raised.exception.returncode, raised.exception.stderr), (2, b"no\n"))
        for args, options, kind in [
            (["no-such-program"], {}, FileNotFoundError),
            (["true"], {"cwd": "/no/such"}, FileNotFoundError),
            (["/etc/passwd"], {}, PermissionError),
        ]:
            with self.assertRaises(kind) as raised:
                self.vigil.run(args, **options)
            self.assertIsInstance(raised.exception, LaunchFailed)
        self.assertRaises(ValueError, self.vigil.run, ["echo", "\0"])
        self.assertRaisesRegex(Invalid, "timeuot", self.vigil.run, ["true"], timeuot=1)
        self.assertRaises(TooLarge, self.vigil.run, ["cat"], input=b"a" * (17 << 20))

    def test_a_time_out_ends_the_tree(self):
        with self.assertRaises(subprocess.TimeoutExpired) as raised:
            self.vigil.run("trap '' TERM; setsid sleep 3600 & wait", shell=True, timeout=0.2)
        self.assertEqual((raised.exception.timeout, self.vigil.status()["live_runs"]), (0.2, 0))

    def test_a_cap_keeps_the_end_and_says_how_much_came_before(self):
        done = self.vigil.run(["seq", "12"], output_max=6)
        self.assertEqual((done.stdout, done.stdout_dropped), (b"11\n12\n", 21))

    async def test_cancelling_ends_the_command_and_so_does_the_callers_death(self):
        script = f"setsid sleep 3600 & {self.said.say('$!')}; wait"
        running = asyncio.create_task(self.aio.run(script, shell=True))
        descendant = Held(await asyncio.to_thread(self.said.hear))
        running.cancel()
        await asyncio.wait([running])
        self.assertTrue(descendant.has_ended(PATIENCE))

        program = "import sys, vigil_client; vigil_client.Vigil().run(sys.argv[1], shell=True)"
        with subprocess.Popen([sys.executable, "-c", program, script]) as caller:
            descendant = Held(self.said.hear())
            daemon = Held(self.vigil.status()["daemon_pid"])
            daemon.signal(signal.SIGSTOP)
            caller.kill()
        daemon.kill()
        self.assertTrue(descendant.has_ended(PATIENCE))

    def test_an_answer_that_the_daemons_death_cuts_off_is_asked_for_again(self):
        read, victims = Answer.read, [Held(self.vigil.status()["daemon_pid"])]

        async def read_after_a_kill(answer):
            if victims:
                victims.pop().kill()
            return await read(answer)

        with mock.patch.object(Answer, "read", read_after_a_kill):
            done = self.vigil.run("echo ran >> journal; head -c 3000000 /dev/zero", shell=True, cwd=self.dir)
        self.assertEqual((len(done.stdout), (self.dir / "journal").read_text()), (3_000_000, "ran\n"))

    def test_it_runs_once_across_the_daemons_death_and_restart(self):
        script = f"echo ran >> {self.dir}/journal; {self.said.say('here')}; {self.go.hold}; cat {self.dir}/journal"
        with ThreadPoolExecutor() as pool:
            running = pool.submit(self.vigil.run, script, shell=True)
            self.said.hear()
            self.kill_daemon()
            self.restart_daemon()
            self.go.open()
            self.assertEqual(running.result().stdout, b"ran\n")
