import assert from "node:assert/strict";
import { availableParallelism } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { agents } from "../support/agents.js";
import { interactive, launch, shows } from "../support/interfaces.js";
import { type Scene, scenario } from "../support/scene.js";

const PROMPTS = ["first prompt", "two\nlines", `long ${"word ".repeat(300)}end`, "RUN<<echo $((6 * 7))>>"];

/** Sends each prompt as soon as the last turn has ended. Each must make one turn, of that text. */
async function converse(scene: Scene, ...firstOptions: string[]) {
  let ended = 0;
  for (const [index, prompt] of PROMPTS.entries()) {
    await scene.cli("send", "pair", prompt, ...(index === 0 ? firstOptions : []));
    const end = scene.event(({ seq, item }) => seq > ended && item?.kind === "turn" && item.state === "completed");
    const stuck = sleep(120_000, undefined, { ref: false });
    ended = (await Promise.race([end, stuck]))?.seq ?? assert.fail(await scene.cli("capture", "pair"));
  }
  await shows(scene, /\b42\b/);
  const turns = (await scene.vigil.items({ run: "pair" })).filter(({ kind }) => kind === "turn");
  // Claude Code puts a long paste in a tag.
  const start = (text: string | null) => text?.replace(/^\s*<[^>]*>\s*/, "").split(/\s/)[0];
  assert.deepEqual(
    turns.map(({ title }) => start(title)),
    PROMPTS.map(start),
  );
  const log = await scene.cli("logs", "pair", "--plain");
  assert.match(log, /\b42\b/);
  assert.ok(!log.includes("\x1b"));
}

for (const agent of agents) {
  scenario(`${agent.name}: what is sent right after its launch is submitted once`, async (scene) => {
    await scene.integrate(agent);
    await launch(scene, interactive(scene, agent));
    await converse(scene);
  });

  scenario(`${agent.name}: what is sent on a loaded machine is submitted once`, async (scene) => {
    await scene.integrate(agent);
    for (let hog = 0; hog < 2 * availableParallelism(); hog++) {
      await scene.cli("run", "-d", "--", "sh", "-c", "while :; do :; done");
    }
    await launch(scene, interactive(scene, agent));
    await converse(scene, "--wait-ready=5m");
  });
}
