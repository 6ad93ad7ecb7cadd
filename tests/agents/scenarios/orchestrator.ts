/** examples/orchestrator, with the real Claude Code. */

import assert from "node:assert/strict";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { claude } from "../support/agents.js";
import { kill } from "../support/processes.js";
import { scenario } from "../support/scene.js";
import { COMPLETED } from "../support/turns.js";

scenario("an orchestrator that is killed twice in mid-conversation restarts and finishes it", async (scene) => {
  await scene.integrate(claude);
  scene.install("claude", `#!/bin/sh\nexec ${claude.launcher.join(" ")} "$@"\n`);
  const prompts = ["RUN<<echo one>>", "RUN<<gate>>", "RUN<<gate; echo three>>", "RUN<<echo four>>"];
  const program = fileURLToPath(new URL("../orchestrator.js", import.meta.url));
  const start = () => scene.start(process.execPath, program, "chat", join(scene.home, "journal.json"), ...prompts);

  // The first answer that it misses arrives while no orchestrator runs.
  const first = start();
  await scene.gate.reached(first);
  await kill(first.child.pid);
  await scene.gate.open();
  await scene.event(({ item }) => item?.title === prompts[1] && item?.state === "completed");

  // The second is still being worked on when the next orchestrator takes over.
  const second = start();
  await scene.gate.reached(second);
  await kill(second.child.pid);
  const third = start();
  await new Promise((resolve) => third.child.stderr.once("data", resolve));
  await scene.gate.open();

  assert.equal(await third.ok(), "done: one\ndone: through\ndone: through\nthree\ndone: four\n");
  assert.equal((await scene.vigil.wait("chat")).state, "exited");
  assert.equal((await scene.vigil.history("chat")).length, 1);
  assert.deepEqual(
    await scene.outline("chat"),
    prompts.flatMap(() => COMPLETED),
  );
});
