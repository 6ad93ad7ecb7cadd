/** The Python client's extras in their real frameworks, from its wheel in an environment of its own. */

import assert from "node:assert/strict";
import { join } from "node:path";
import { claude } from "../support/agents.js";
import { cgroupOf, given, hold, type Job, kill, lineReader, source } from "../support/processes.js";
import { type Scene, scenario } from "../support/scene.js";
import { wholeReplies } from "../support/whole-replies.js";

/** Isolated, so that nothing of the checkout can be imported. */
const start = (scene: Scene, framework: string, ...args: string[]): Job =>
  scene.start(
    join(given("TEST_FRAMEWORKS"), "bin/python"),
    "-I",
    source(`tests/agents/frameworks/with_${framework}.py`),
    ...args,
  );

async function configure(scene: Scene): Promise<void> {
  scene.configure(claude);
  const url = await wholeReplies(scene.env.ANTHROPIC_BASE_URL ?? "");
  const openAi = { OPENAI_BASE_URL: `${url}/v1`, OPENAI_API_KEY: "unused", OPENAI_AGENTS_DISABLE_TRACING: "1" };
  Object.assign(scene.env, { ANTHROPIC_BASE_URL: url, ...openAi });
}

const EXPECTED = {
  deepagents: [/through\nerr\n.*exit code 3/s, /timed out after 1 seconds/, /first 587895 bytes.*\n100000\n/s],
  openai_agents: [/"through\\n".*"err\\n".*"exit_code":3/, /"type":"timeout"/, /first 587895 bytes.*\\n100000\\n/],
};

for (const [framework, expected] of Object.entries(EXPECTED)) {
  scenario(`${framework}: each call has a cgroup, a time-out and a cap, and leaves nothing`, async (scene) => {
    await configure(scene);
    const commands = ["setsid sleep 3600 & gate; echo err >&2; exit 3", "sleep 3600 | sleep 3600", "seq 100000"];
    const host = start(scene, framework, ...commands.map((command) => `RUN<<${command}>>`));
    const command = await scene.gate.reached(host);
    const [run] = await scene.vigil.runs({ label: ["a=b"] });
    assert.ok(cgroupOf(command).includes(`/${run?.id}/`));
    await scene.killDaemon();
    await scene.gate.open();

    const answers: string[] = (await host.ok())
      .trim()
      .split("\n")
      .map((line) => JSON.parse(line));
    for (const [turn, pattern] of expected.entries()) assert.match(answers[turn] ?? "", pattern);
    scene.assertNoProcess();
    assert.deepEqual(await scene.vigil.runs({ all: true }), []);
  });

  scenario(`${framework}: the host's kill -9 ends its tool call`, async (scene) => {
    await configure(scene);
    const host = start(scene, framework, "RUN<<setsid gate>>");
    const command = await hold(await scene.gate.reached(host));
    await kill(host.child.pid);
    await command.ended;
  });
}

scenario(
  "claude_agent_sdk: a killed host's successor gets the open permission and the turn's result",
  async (scene) => {
    scene.configure(claude);
    const host = (answer: string, ...more: string[]) =>
      start(scene, "claude_agent_sdk", answer, "RUN<<gate>>", ...more);
    const first = host("hang");
    assert.equal(await lineReader(first.child.stdout)(), "asked about Bash");
    await kill(first.child.pid);

    const second = host("allow");
    await scene.gate.reached(second);
    await kill(second.child.pid);

    const third = host("allow", "RUN<<setsid sleep 3600 & echo more>>");
    await scene.gate.open();
    assert.match(await third.ok(), /^done: through\n.*done: more\n$/s);
    assert.equal((await scene.vigil.wait("coder")).labels.host, "test");
    assert.equal((await scene.vigil.history("coder")).length, 1);
    scene.assertNoProcess();
  },
);
