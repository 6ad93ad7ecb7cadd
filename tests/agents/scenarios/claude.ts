import assert from "node:assert/strict";
import { claude } from "../support/agents.js";
import { cgroupOf } from "../support/processes.js";
import { scenario } from "../support/scene.js";
import { supervised, testTurns } from "../support/turns.js";

testTurns(claude);

scenario("claude: a shell command has its own run and cgroup, and its own status", async (scene) => {
  await scene.integrate(claude);
  const job = supervised(scene, claude, "RUN<<gate; exit 3>>");
  const cgroup = cgroupOf(await scene.gate.reached(job));
  const agent = await scene.vigil.inspect("coder");
  const command = (await scene.vigil.runs({ live: true })).find((run) => cgroup.endsWith(`/${run.id}/main`));
  assert.ok(command);
  assert.equal(command.parent, agent.id);
  assert.match(command.command.join(" "), /gate; exit 3/);

  await scene.gate.open();
  assert.match(await job.ok(), /Exit code 3/);
  const { state, exit_code } = await scene.vigil.inspect(command.id);
  assert.deepEqual([state, exit_code], ["crashed", 3]);
  assert.deepEqual(await scene.outline("coder"), ["turn completed", "  tool failed"]);
});

scenario("claude: an in-process subagent is an item that holds its own tool calls", async (scene) => {
  await scene.integrate(claude);
  await supervised(scene, claude, "DELEGATE<<echo hi>>").ok();
  const outline = ["turn completed", "  tool completed", "  subagent completed", "    tool completed"];
  assert.deepEqual(await scene.outline("coder"), outline);
});
