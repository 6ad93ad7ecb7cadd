/** examples/orchestrator, with the real Claude Code. */

import assert from "node:assert/strict";
import { once } from "node:events";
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

scenario("an orchestrator that vigil itself restarts takes its agent back, and no prompt runs twice", async (scene) => {
  await scene.integrate(claude);
  scene.install("claude", `#!/bin/sh\nexec ${claude.launcher.join(" ")} "$@"\n`);
  const program = fileURLToPath(new URL("../orchestrator.js", import.meta.url));
  const command = [process.execPath, program, "chat", join(scene.home, "journal.json"), "RUN<<gate>>"];
  await scene.cli("run", "-d", "--name=host", "--restart=on-failure", "--backoff=10ms", "--", ...command);
  await scene.gate.reached();
  await kill((await scene.vigil.inspect("host")).pid);
  await scene.event(({ kind, run }) => kind === "run.running" && run?.name === "host" && run.attempt === 2);
  await scene.gate.open();

  assert.equal((await scene.vigil.wait("host")).state, "exited");
  assert.equal(await scene.cli("logs", "host"), "done: through\n");
  assert.equal((await scene.vigil.history("chat")).length, 1);
  assert.deepEqual(await scene.outline("chat"), COMPLETED);
});

scenario("the SDK's host gets Claude Code back through spawnOrTakeOver, with its open permission", async (scene) => {
  scene.configure(claude);
  const program = `
    const { query } = await import("${import.meta.resolve("@anthropic-ai/claude-agent-sdk")}");
    const { spawnOrTakeOver } = await import("${import.meta.resolve("vigil-client")}");
    const canUseTool = async (tool, updatedInput) => {
      console.log(tool);
      return process.argv[1] === "allow" ? { behavior: "allow", updatedInput } : new Promise(() => {});
    };
    const spawnClaudeCodeProcess = (command) => spawnOrTakeOver({ ...command, name: "coder" });
    const options = { canUseTool, spawnClaudeCodeProcess, permissionMode: "default" };
    for await (const { type, result } of query({ prompt: "RUN<<gate>>", options })) {
      if (type === "result") console.log(result);
    }`;
  const host = (answer: string) => scene.start(process.execPath, "--input-type=module", "--eval", program, answer);
  const first = host("hang");
  await once(first.child.stdout, "data");
  await kill(first.child.pid);
  const second = host("allow");
  await scene.gate.reached(second);
  await scene.gate.open();
  assert.equal(await second.ok(), "Bash\ndone: through\n");
  assert.equal((await scene.vigil.history("coder")).length, 1);
});
