"""The calls, their errors, and finding the daemon."""

import asyncio
import inspect
import os
import signal
import sys
import typing
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import vigil_client as vc
from harness import SLEEP, Case, Held


class Calls(Case):
    def test_a_run_is_launched_found_paused_restarted_stopped_and_removed(self):
        vigil, name = self.vigil, "team/a:1"
        run = vigil.launch(SLEEP, name=name, labels={"role": "x&y=z é"}, grace=timedelta(seconds=1))
        vigil.launch(SLEEP)
        self.assertEqual([found["id"] for found in vigil.runs(label=["role=x&y=z é"], live=True)], [run["id"]])
        self.assertEqual([len(vigil.runs(label={"role": value})) for value in ("x&y=z é", "other")], [1, 0])
        self.assertEqual([vigil.pause(name)["state"], vigil.resume(name)["state"]], ["paused", "running"])
        self.assertRaises(TimeoutError, vigil.wait, name, timeout=0.01)
        self.assertEqual(vigil.restart(name)["attempt"], 2)
        self.assertEqual(vigil.stop(name, reason="enough", grace=0.5)["stop_reason"], "enough")
        self.assertTrue(vc.is_live(vigil.start(name, env={"A": "1"})))
        vigil.kill(name, signal.SIGUSR1)
        self.assertEqual(vigil.wait(name, timeout=3600)["signal"], "SIGUSR1")
        self.assertEqual(len(vigil.history(name)), 3)
        self.assertTrue(vigil.archive(name)["archived"])
        self.assertEqual([vigil.remove(name)["runs"], vigil.prune(dry_run=True)["runs"]], [3, 0])

    def test_labels_change_and_a_wait_follows_restarts(self):
        vigil, cursor = self.vigil, self.vigil.cursor()
        command = ["sh", "-c", f"{self.go.hold}; exit 1"]
        vigil.launch(command, name="a", labels={"x": "1", "y": "2"}, restart="on-failure", backoff=0.01, max_restarts=1)
        self.assertEqual(vigil.relabel("a", set={"z": "3"}, unset=["x"])["labels"], {"y": "2", "z": "3"})
        self.go.open()
        self.go.open()
        self.assertEqual(vigil.wait("a", until="final")["attempt"], 2)
        self.assertEqual(len(vigil.all_history(label=["z=3"], state="crashed", since="1h")), 2)
        self.assertEqual(len(list(vigil.events(since=cursor, kind=["run.relabelled"], follow=False))), 1)
        self.assertEqual(vigil.prune(keep=5)["runs"], 0)

    def test_stopping_a_turn_ends_its_commands_and_leaves_the_agent(self):
        script = f"{self.go.hold}; sleep 3600 & {self.said.say('$!')}; read _"
        run = self.vigil.launch(["sh", "-c", script], interactive=True)
        turn = self.vigil.open_item(run["id"], "turn")
        self.go.open()
        command = Held(self.said.hear())
        self.assertEqual(self.vigil.stop(run["id"], turn=True)["state"], "running")
        self.assertEqual((command.has_ended(), self.vigil.item(turn["id"])["state"]), (True, "interrupted"))

    def test_an_idle_agent_is_hibernated_and_resumed(self):
        (self.dir / "gemini").write_text("sleep 3600")
        self.vigil.launch(["sh", "gemini"], name="a", hibernate_after=3600)
        self.assertEqual(self.vigil.report_session("a", "gemini", "s")["activity"], "idle")
        self.assertEqual(len(self.vigil.runs(activity="idle")), 1)
        self.assertTrue(self.vigil.hibernate("a", grace=1)["hibernated"])
        self.assertEqual(self.vigil.start("a", resume=True)["command"][-2:], ["--resume", "s"])

    def test_failures_have_their_classes(self):
        self.assertRaises(vc.NotFound, self.vigil.inspect, "no/../body")
        first = self.vigil.launch(SLEEP, name="busy", idempotency_key="k")
        self.assertRaises(vc.AgentBusy, self.vigil.launch, SLEEP, name="busy")
        self.assertEqual(self.vigil.launch(SLEEP, name="busy", idempotency_key="k")["id"], first["id"])
        self.assertRaises(vc.KeyReused, self.vigil.launch, ["true"], idempotency_key="k")
        self.assertRaises(vc.Invalid, self.vigil.launch, SLEEP, idempotency_key="k\r\nVigil-Renew: 1")
        self.assertRaises(vc.CursorExpired, next, self.vigil.events(since="1000000"))
        with self.assertRaises(FileNotFoundError) as raised:
            self.vigil.launch(["no-such-program"])
        self.assertEqual(self.vigil.inspect(raised.exception.run)["state"], "error")
        elsewhere = self.dir / "elsewhere"
        for client in (
            vc.Vigil(elsewhere, autostart=False),
            vc.Vigil(elsewhere, binary="/none"),
            vc.Vigil(socket=elsewhere),
        ):
            self.assertRaises(vc.DaemonUnreachable, client.status)

    def test_a_hung_daemon_is_an_error_and_not_a_hang(self):
        Held(self.vigil.status()["daemon_pid"]).signal(signal.SIGSTOP)
        with mock.patch("vigil_client._connection.SILENCE", 0.05):
            self.assertRaises(vc.DaemonUnreachable, self.vigil.status)

    def test_every_code_has_a_class_and_both_clients_have_every_call(self):
        self.assertLessEqual(set(typing.get_args(vc.types.Code)) - {"internal"}, set(vc.VigilError._by_code))
        calls = [{name for name in dir(kind) if name[0] != "_"} for kind in (vc.AsyncVigil, vc.Vigil)]
        self.assertEqual(calls[0] ^ calls[1], {"spawn", "take_over", "spawn_or_take_over"})
        self.assertFalse(inspect.iscoroutinefunction(vc.Vigil.run))

    async def test_an_approvals_answer_reaches_whoever_waits_across_the_daemons_death(self):
        vigil, run = self.aio, await self.aio.launch(SLEEP)
        tool = await vigil.open_item(run["id"], "tool", pending=True, data={"timeout": 1, "none": None})
        self.assertEqual(tool["data"], {"timeout": 1, "none": None})
        yes, no, late = [await vigil.open_item(run["id"], "approval", parent=tool["id"], key=key) for key in "ynl"]
        answered = asyncio.create_task(vigil.wait_item(yes["id"]))
        with self.assertRaises(vc.TimedOut):
            await vigil.wait_item(no["id"], timeout=0.01)
        self.assertEqual((await vigil.wait(run["id"], activity="waiting"))["activity"], "waiting")
        self.kill_daemon()
        await vigil.allow(yes["id"], result={"by": "me"})
        self.assertEqual((await answered)["result"], {"by": "me"})
        self.assertEqual((await vigil.deny(no["id"]))["state"], "denied")
        self.assertEqual((await vigil.begin_item(tool["id"]))["state"], "running")
        await vigil.end_item(tool["id"], state="failed")
        self.assertEqual(await vigil.items(run=run["id"], open=True), [])
        with self.assertRaises(vc.ApprovalExpired):
            await vigil.allow(late["id"])

    def test_events_have_no_gap_or_repeat_across_a_kill_and_a_stop_and_end_with_vigil(self):
        cursor, seen = self.vigil.snapshot().cursor, []
        with ThreadPoolExecutor() as pool:
            events = vc.Vigil().events(since=cursor, label=["mine"], kind=["run.exited"])
            for number, disturb in enumerate([self.kill_daemon, self.restart_daemon, self.kill_daemon]):
                self.vigil.launch(["true"])
                self.vigil.launch(["true"], name=f"n{number}", labels={"mine": ""})
                seen.append(pool.submit(next, events).result()["run"]["name"])
                disturb()
            self.assertEqual(seen, ["n0", "n1", "n2"])
            self.assertEqual(len(list(self.vigil.events(since=cursor, kind=["daemon"], follow=False))), 3)
            last = pool.submit(next, events)
            self.cli("daemon", "stop", "--all")
            self.assertRaises(vc.DaemonUnreachable, last.result)

    def test_output_that_the_cap_dropped_is_an_error_and_never_a_silent_gap(self):
        run = self.vigil.launch(["sh", "-c", f"echo; {self.go.hold}; head -c 9999999 /dev/zero"], log_max="256K")
        follower = self.vigil.output(run["id"], follow=True)
        self.assertEqual(next(follower), b"\n")
        self.go.open()
        self.vigil.wait(run["id"])
        with self.assertRaises(vc.OutputGap):
            list(follower)
        with self.assertRaises(vc.OutputGap) as raised:
            list(self.vigil.output(run["id"], offset=0))
        end = raised.exception.end
        self.assertEqual(len(b"".join(self.vigil.output(run["id"], offset=end))), 10_000_000 - end)

    def test_a_terminal_is_typed_into_and_read(self):
        run = self.vigil.launch(["sh", "-c", "read line; echo got $line"], tty=True)
        self.vigil.send(run["id"], "é")
        self.vigil.wait(run["id"])
        self.assertEqual(self.vigil.capture(run["id"]).split(), ["é", "got", "é"])

    def test_inside_a_run_the_client_finds_that_runs_home(self):
        program = "import vigil_client; print(vigil_client.Vigil(autostart=False).status()['home'])"
        done = self.vigil.run(
            [sys.executable, "-c", program], env={"HOME": "/", "PYTHONPATH": os.environ["PYTHONPATH"]}
        )
        self.assertEqual(done.stdout, f"{self.home}\n".encode(), done.stderr)
