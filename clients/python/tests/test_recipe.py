"""The manual's recipe by which a host corrects its own records, as it stands there."""

import re
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

from harness import PATIENCE, SLEEP, TOP, Case, Held
from vigil_client import DaemonUnreachable


class Records(dict):
    def __init__(self, **statuses):
        super().__init__(statuses)
        self.changes = Queue()

    def __setitem__(self, name, status):
        if self.get(name) != status:
            self.changes.put((name, status))
        super().__setitem__(name, status)


class Recipe(Case):
    def test_a_host_that_was_away_learns_the_truth_and_keeps_it(self):
        section = (TOP / "docs/integrations.md").read_text().split("### Correcting a host's records")[1]
        recipe = {}
        exec(re.search("```python\n(.*?)```", section, re.DOTALL)[1], recipe)  # noqa: S102
        mine = {"host": "myhost"}
        runs = {name: self.vigil.launch(SLEEP, name=name, labels=mine) for name in ("alive", "dead", "orphan")}
        self.vigil.launch(SLEEP, name="foreign")
        Held(runs["dead"]["pid"]).kill()
        self.vigil.archive("dead")
        records = Records(alive="starting", dead="running", unlaunched="starting", pruned="exited")

        cursor = recipe["correct"](records)
        self.assertEqual(records, {"alive": "running", "dead": "crashed", "unlaunched": "gone", "pruned": "exited"})
        self.assertEqual({run["name"] for run in self.vigil.runs(live=True)}, {"alive", "foreign"})

        # The cursor has expired by the time that the host follows it.
        self.vigil.stop("foreign")
        self.vigil.pause("alive")
        self.vigil.prune(older_than=0)
        records.changes = Queue()
        with ThreadPoolExecutor() as pool:
            following = pool.submit(recipe["follow"], records, cursor)
            try:
                self.assertEqual(records.changes.get(timeout=PATIENCE), ("alive", "paused"))
                self.kill_daemon()
                Held(runs["alive"]["pid"]).kill()
                while records["alive"] != "crashed":
                    records.changes.get(timeout=PATIENCE)
            finally:
                self.cli("daemon", "stop", "--all")
            self.assertRaises(DaemonUnreachable, following.result)
