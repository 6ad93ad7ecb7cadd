/** What must hold for every agent. */

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { isLive } from "vigil-client";
import type { Agent } from "./agents.js";
import { childAbove, kill, workingIn } from "./processes.js";
import { binary, type Scene, scenario } from "./scene.js";

export const COMPLETED = ["turn completed", "  tool completed"];
const INTERRUPTED = ["turn interrupted", "  tool interrupted"];
/** Codex's own child dies with it, and a shell becomes its only command. With two, the first is a grandchild. */
const TWO_COMMANDS = "RUN<<gate && true>>";

/** One turn as the agent `coder`, in the foreground. */
export function supervised(scene: Scene, agent: Agent, prompt: string) {
  return scene.start(binary, "run", "--name=coder", "--grace=1s", "--", ...agent.launcher, ...agent.turn(prompt));
}

async function assertNextTurnStarts(scene: Scene, agent: Agent) {
  assert.match(await supervised(scene, agent, "RUN<<echo again>>").ok(), /done: .*again/s);
  assert.deepEqual(await scene.outline("coder"), COMPLETED);
}

export function testTurns(agent: Agent): void {
  scenario(`${agent.name}: a turn with a shell call shows as a turn and a tool item`, async (scene) => {
    await scene.integrate(agent);
    const job = supervised(scene, agent, "RUN<<gate>>");
    await scene.gate.reached(job);
    assert.deepEqual(await scene.outline("coder"), ["turn running", "  tool running"]);
    const [turn, tool] = await scene.vigil.items({ run: "coder" });
    assert.equal(turn?.title, "RUN<<gate>>");
    assert.match(tool?.title ?? "", /: gate$/);

    await scene.gate.open();
    assert.match(await job.ok(), /done: .*through/s);
    assert.deepEqual(await scene.outline("coder"), COMPLETED);
    assert.equal((await scene.vigil.inspect("coder")).state, "exited");
    scene.assertNoProcess();
  });

  for (const victim of ["the agent", "its npm launcher"]) {
    const pick = (command: number, launcher?: number | null) =>
      victim === "the agent" ? childAbove(command, launcher) : launcher;

    scenario(`${agent.name}: kill -9 of ${victim} in mid-command leaves no process and no open item`, async (scene) => {
      await scene.integrate(agent);
      const job = supervised(scene, agent, TWO_COMMANDS);
      const command = await scene.gate.reached(job);
      await kill(pick(command, (await scene.vigil.inspect("coder")).pid));
      await job.closed;

      scene.assertNoProcess();
      assert.deepEqual((await scene.vigil.runs({ all: true })).filter(isLive), []);
      assert.deepEqual(await scene.vigil.items({ open: true }), []);
      const run = await scene.vigil.inspect("coder");
      assert.equal(run.state, "crashed");
      assert.equal(existsSync(String(run.cgroup)), false);
      // An agent that outlives its launcher gets TERM, and may close its own items on the way out.
      if (victim === "the agent") assert.deepEqual(await scene.outline("coder"), INTERRUPTED);
      await assertNextTurnStarts(scene, agent);
    });

    const leak = async (scene: Scene) => {
      scene.configure(agent);
      const job = scene.start(...agent.launcher, ...agent.turn(TWO_COMMANDS));
      const command = await scene.gate.reached(job);
      const launcherGone = new Promise((resolve) => job.child.on("exit", resolve));
      await kill(pick(command, job.child.pid));
      await launcherGone;
      assert.ok(workingIn(scene.project).some(({ pid }) => pid === command));
      await scene.gate.open();
      await job.closed;
    };
    scenario(`${agent.name}: without vigil, kill -9 of ${victim} leaks its command`, leak, { daemon: false });
  }

  scenario(`${agent.name}: killing and upgrading the daemon in mid-turn changes nothing`, async (scene) => {
    await scene.integrate(agent);
    const job = supervised(scene, agent, "RUN<<gate>>");
    await scene.gate.reached(job);
    const before = await scene.vigil.inspect("coder");
    await scene.killDaemon();
    await scene.upgrade();
    assert.deepEqual(await scene.outline("coder"), ["turn running", "  tool running"]);

    await scene.gate.open();
    assert.match(await job.ok(), /done: .*through/s);
    assert.doesNotMatch(job.stdout + job.stderr, /vigil:/);
    assert.deepEqual(await scene.outline("coder"), COMPLETED);
    const after = await scene.vigil.inspect("coder");
    assert.deepEqual([after.id, after.pid, after.state], [before.id, before.pid, "exited"]);
    assert.equal(await scene.cli("logs", "coder"), job.stdout);
  });

  const tracked = async (scene: Scene) => {
    await scene.integrate(agent);
    const job = scene.start(...agent.launcher, ...agent.turn(TWO_COMMANDS));
    const pid = childAbove(await scene.gate.reached(job), job.child.pid);
    const runs = await scene.vigil.runs();
    assert.deepEqual(
      runs.map((run) => [run.name, run.pid, run.tracked]),
      [[`${agent.name}-${pid}`, pid, true]],
    );
    await kill(pid);
    assert.deepEqual(await scene.outline(`${agent.name}-${pid}`), INTERRUPTED);
    await scene.gate.open();
  };
  scenario(`${agent.name}: started outside vigil, it is tracked from its first hook`, tracked, { daemon: false });
}
