/** The real ACP SDK as the editor, and Gemini CLI as the agent. Its hooks are set up too, and must stand back. */

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { join } from "node:path";
import { gemini } from "../support/agents.js";
import { edit } from "../support/editor.js";
import { kill } from "../support/processes.js";
import { binary, type Scene, scenario } from "../support/scene.js";

async function startAgent(scene: Scene) {
  await scene.integrate(gemini);
  return scene.open(binary, "run", "--acp", "--name=coder", "--grace=1s", "--", ...gemini.launcher, "--acp");
}

const pendingApproval = async (scene: Scene) =>
  (await scene.event(({ item }) => item?.kind === "approval")).item?.id ?? "";

scenario("prompts, tool calls and permissions are mirrored, across the daemon's death and upgrade", async (scene) => {
  const job = await startAgent(scene);
  const answers = await edit(
    job.child,
    scene.project,
    async ({ toolCall }) => {
      if (toolCall.title !== "touch yes") return "reject_once";
      await pendingApproval(scene);
      await scene.killDaemon();
      await scene.upgrade();
      return "allow_once";
    },
    async (prompt) => [await prompt("RUN<<touch yes>>"), await prompt("RUN<<touch no>>")],
  );
  assert.deepEqual(
    answers.map(({ stopReason }) => stopReason),
    ["end_turn", "end_turn"],
  );
  assert.deepEqual([existsSync(join(scene.project, "yes")), existsSync(join(scene.project, "no"))], [true, false]);
  await scene.event(({ item }) => item?.title === "RUN<<touch no>>" && item.ended_at);
  assert.deepEqual(await scene.outline("coder"), [
    ...["turn completed", "  tool completed", "    approval allowed"],
    ...["turn completed", "  tool failed", "    approval denied"],
  ]);
  await scene.vigil.stop("coder");
});

scenario("when the agent is killed while a permission is pending, the approval expires", async (scene) => {
  const job = await startAgent(scene);
  const unanswered = () => new Promise<never>(() => {});
  const failure = assert.rejects(edit(job.child, scene.project, unanswered, (prompt) => prompt("RUN<<touch file>>")));
  const approval = await pendingApproval(scene);
  await assert.rejects(scene.vigil.allow(approval), { code: "unsupported" });

  await kill((await scene.vigil.inspect("coder")).pid);
  await failure;
  assert.equal(await job.closed, 137);
  assert.deepEqual(await scene.outline("coder"), ["turn interrupted", "  tool cancelled", "    approval expired"]);
  await assert.rejects(scene.vigil.allow(approval), { code: "approval_expired" });
  scene.assertNoProcess();
});
