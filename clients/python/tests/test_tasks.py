"""Tasks and queues."""

import asyncio

import vigil_client as vc
from harness import Case


class Tasks(Case):
    async def test_tasks_wait_are_cancelled_and_retried_and_a_wait_for_one_outlasts_the_daemon(self):
        vigil = self.vigil
        self.assertEqual(vigil.set_queue("night", paused=True, parallel=2)["parallel"], 2)
        first = vigil.enqueue(["true"], name="a", queue="night", idempotency_key="k", timeout=60)
        self.assertEqual(vigil.enqueue(["true"], name="a", queue="night", idempotency_key="k", timeout=60), first)
        vigil.enqueue(["true"], name="b", queue="night", after=["a"], labels={"l": "v"})
        self.assertRaises(vc.KeyReused, vigil.enqueue, ["false"], idempotency_key="k")
        self.assertRaises(vc.Invalid, vigil.launch, ["true"], queue="night")
        self.assertRaises(vc.Queued, vigil.inspect, "a")
        self.assertRaises(vc.TimedOut, vigil.wait_task, "a", started=True, timeout=0)
        self.assertEqual(vigil.cancel_task("a", reason="no")["state"], "cancelled")
        self.assertEqual(vigil.wait_task("b")["state"], "cancelled")
        self.assertRaises(vc.Cancelled, vigil.wait, "b")
        changes = [vigil.retry_task("a"), vigil.cancel_queue("night"), vigil.retry_queue("night", all=True)]
        self.assertEqual([change["tasks"] for change in changes], [2, 2, 2])
        self.assertEqual([task["name"] for task in vigil.tasks(state="queued", label=["l=v"])], ["b"])

        waits = asyncio.gather(self.aio.wait("b"), self.aio.wait_queue("night"))
        await asyncio.to_thread(self.kill_daemon)
        vigil.set_queue("night", paused=False)
        run, queue = await waits
        self.assertEqual((run["state"], queue["exited"]), ("exited", 2))
        kinds = [event["kind"] for event in vigil.events(label=["l"], kind=["task"], follow=False)]
        self.assertEqual(kinds[-3:], ["task.queued", "task.started", "task.exited"])
        self.assertEqual((vigil.clear_queue("night")["tasks"], vigil.queue("night")["exited"]), (2, 0))
        vigil.remove_queue("night")
        self.assertNotIn("night", [queue["name"] for queue in vigil.queues()])
