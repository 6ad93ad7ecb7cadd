"""`spawn` and `take_over`."""

import asyncio
import hashlib
import signal
from subprocess import DEVNULL

from harness import PATIENCE, Case, Held
from vigil_client import Invalid, Superseded


class Spawn(Case):
    async def test_a_child_has_its_directory_environment_streams_and_status(self):
        script = 'cat; pwd; echo "$A,$HOME" >&2; exit 7'
        child = await self.aio.spawn("/bin/sh", "-c", script, cwd=self.dir, env={"A": "a"})
        self.assertEqual(await child.communicate(b"in\n"), (f"in\n{self.dir}\n".encode(), b"a,\n"))
        self.assertEqual((child.returncode, child.run["state"]), (7, "crashed"))
        self.assertRaises(ProcessLookupError, child.kill)

    async def test_its_streams_read_as_asyncios_do(self):
        async def story(child):
            out = child.stdout
            told = [await out.readline(), await out.readexactly(2), await out.readuntil(b"--"), await out.read(1)]
            with self.assertRaises(TimeoutError):
                await asyncio.wait_for(out.readline(), 0.02)
            child.stdin.writelines([b"d\n", b"e\nf"])
            child.stdin.write_eof()
            told += [await out.readline(), [line async for line in out], out.at_eof(), await out.read()]
            with self.assertRaises(asyncio.IncompleteReadError):
                await out.readexactly(1)
            return [*told, await child.wait()]

        command = ["sh", "-c", "printf 'a\\nbb-x--cc'; cat"]
        bare = await asyncio.create_subprocess_exec(*command, stdin=-1, stdout=-1)
        self.assertEqual(await story(await self.aio.spawn(command)), await story(bare))

    async def test_a_signal_ends_the_child_and_what_it_left(self):
        child = await self.aio.spawn(["sh", "-c", "setsid sleep 3600 & echo $!; wait"])
        leftover = Held(await child.stdout.readline())
        child.terminate()
        self.assertEqual(await child.wait(), -signal.SIGTERM)
        self.assertTrue(leftover.has_ended(PATIENCE))

    async def test_writing_to_a_closed_stdin_is_a_broken_pipe(self):
        child = await self.aio.spawn(["sh", "-c", "exec <&-; echo closed; sleep 3600"])
        await child.stdout.readline()
        with self.assertRaises(BrokenPipeError):
            child.stdin.write(b"a" * 100_000)
            await child.stdin.drain()
        self.assertEqual((await child.stop())["state"], "stopped")

    async def test_discarded_output_holds_nothing_back(self):
        child = await self.aio.spawn(["sh", "-c", "cat; seq 200000 >&2"], stdin=DEVNULL, stderr=DEVNULL, log_max="128K")
        self.assertEqual(await child.communicate(), (b"", b""))

    async def test_bytes_pass_both_ways_once_far_past_the_cap_across_the_daemons_death_and_stop(self):
        data, back = hashlib.shake_256(b"seed").digest(3 << 20), b""
        child = await self.aio.spawn(["cat"], log_max="256K")
        child.stdin.write(data)
        child.stdin.close()
        for disturb in self.kill_daemon, self.restart_daemon:
            for _ in range(8):
                back += await child.stdout.readexactly(100_000)
            disturb()
        self.assertTrue(back + await child.stdout.read() == data)

    async def test_a_successor_goes_on_where_its_predecessor_stopped(self):
        first = await self.aio.spawn(["cat"], name="echo")
        first.stdin.write(b"one\ntwo\nthr")
        await first.stdin.drain()
        self.assertEqual(await first.stdout.readline(), b"one\n")
        await first.detach()

        second = await self.aio.take_over("echo")
        self.assertEqual((second.stdin.offset, await second.stdout.readline()), (11, b"two\n"))
        # It comes back for more, and so acknowledges its whole lines, but not the half that it holds.
        with self.assertRaises(TimeoutError):
            await asyncio.wait_for(second.stdout.readline(), 0.05)
        await second.stdout.acknowledge()

        third = await self.aio.take_over("echo", acknowledge="manual")
        second.stdin.write(b"stale")
        with self.assertRaises(Superseded):
            await second.stdin.drain()
        with self.assertRaises(Superseded):
            await second.stdout.acknowledge(11)
        self.assertEqual(await third.communicate(b"ee\n"), (b"three\n", b""))

        late = await self.aio.take_over("echo", stdout_offset=4)
        self.assertEqual((await late.stdout.read(), await late.wait()), (b"two\nthree\n", 0))

    async def test_a_kept_agent_is_launched_once_and_then_taken_back(self):
        async def ask(agent, line):
            agent.stdin.write(line)
            return await agent.stdout.readline()

        command = ["/bin/sh", "-c", 'while read line; do echo "$A $line"; done; exit 4']
        options = {"name": "kept", "env": {"A": "a"}, "labels": {"k": "v=w"}, "keep_for": 3600, "protocol": "bytes"}
        first = await self.aio.spawn_or_take_over(command, **options)
        self.assertEqual(
            (first.taken_over, first.run["labels"], await ask(first, b"1\n")), (False, {"k": "v=w"}, b"a 1\n")
        )
        self.assertEqual(self.vigil.status()["durability"], "process")
        await first.detach()
        second = await self.aio.spawn_or_take_over(command, **options)
        self.assertEqual((second.taken_over, second.run["pid"]), (True, first.run["pid"]))
        self.assertEqual((await second.communicate(b"2\n"), second.returncode), ((b"a 2\n", b""), 4))
        with self.assertRaisesRegex(FileNotFoundError, "no-such-program"):
            await self.aio.spawn_or_take_over("no-such-program", name="missing")
        with self.assertRaises(Invalid):
            await self.aio.spawn_or_take_over("cat", name="a b")

    async def test_a_superseded_driver_reads_no_more_and_a_detached_one_waits_no_more(self):
        first = await self.aio.spawn(["cat"], name="echo", acknowledge="manual")
        first.stdin.write(b"one\n")
        self.assertEqual(await first.stdout.readline(), b"one\n")
        second = await self.aio.take_over("echo", stdout_offset=4)
        second.stdin.write(b"two\n")
        self.assertEqual(await second.stdout.readline(), b"two\n")
        with self.assertRaises(Superseded):
            await first.stdout.readline()
        waiting = asyncio.create_task(second.wait())
        await asyncio.sleep(0)
        await second.detach()
        with self.assertRaisesRegex(RuntimeError, "was detached"):
            await waiting
