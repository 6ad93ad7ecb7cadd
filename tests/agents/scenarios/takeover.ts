/** `wrap --keep` between each real SDK and its real agent, with the host killed at seeded points. */

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { claude, claudeBinary, codex, gemini } from "../support/agents.js";
import type { Fate } from "../support/mortal-host.js";
import { given, source } from "../support/processes.js";
import { binary, scenario } from "../support/scene.js";

const KILLS = Number(process.env.TEST_KILLS || 100);
const SEED = Number(process.env.TEST_SEED || 1);
const nodeHost = [process.execPath, fileURLToPath(new URL("../support/mortal-host.js", import.meta.url))];
const pythonHost = [join(given("TEST_PYTHON"), "python"), source("tests/agents/support/mortal_host.py")];

/** `steps` is about the reads and writes of a start and one whole turn. */
const pairs = [
  { agent: claude, host: [...nodeHost, "claude"], command: [claudeBinary], steps: 12, success: "success" },
  { agent: codex, host: pythonHost, command: [...codex.launcher, "app-server"], steps: 24, success: "completed" },
  { agent: gemini, host: [...nodeHost, "acp"], command: [...gemini.launcher, "--acp"], steps: 16, success: "end_turn" },
];

const wholeLines = (text: string) => text.split("\n").slice(0, -1);

for (const { agent, host, command, steps, success } of pairs) {
  scenario(`${agent.name} holds one conversation while its host is killed ${KILLS} times`, async (scene) => {
    scene.configure(agent);
    const file = (name: string) => join(scene.project, name);
    const read = (name: string) => wholeLines(readFileSync(file(name), "utf8"));
    let state = SEED;
    const below = (bound: number) => {
      state = (state * 48271) % 0x7fffffff;
      return state % bound;
    };
    const heard = new Set<string>();
    writeFileSync(file("journal"), "");

    for (let life = 0; life <= KILLS; life++) {
      const step = life < KILLS ? 1 + below(steps) : 0;
      const fate: Fate = { step, group: below(3) === 0, torn: below(2) === 0, heard: file("heard") };
      writeFileSync(fate.heard, "");
      const [program = "", ...args] = [...host, JSON.stringify(fate), binary, "wrap", "--keep", "--name=coder", "--"];
      const env = { ...scene.env, PYTHONPATH: given("TEST_CODEX_SDK") };
      const child = spawn(program, [...args, ...command], { cwd: scene.project, env, detached: true });
      let said = "";
      child.stderr.on("data", (bytes) => {
        said += bytes;
      });
      const hung = setTimeout(() => child.kill("SIGTERM"), 120_000);
      const [code, signal] = await once(child, "exit");
      clearTimeout(hung);
      const story = `life ${life}, ${JSON.stringify(fate)}: ${said}\n${read("heard").join("\n").slice(-6000)}`;
      assert.equal(code ?? signal, step ? "SIGKILL" : 0, story);
      for (const line of read("heard")) heard.add(JSON.stringify(JSON.parse(line)));
    }

    const answers = read("journal").filter((line) => line.startsWith("answered"));
    assert.deepEqual(new Set(answers), new Set([`answered ${success}`]));
    assert.deepEqual(
      read("ran"),
      answers.map((_, index) => String(index + 1)),
      "each prompt ran once",
    );
    assert.ok(new Set(read("journal").filter((line) => line.startsWith("session"))).size <= 1, "one session");
    const run = await scene.vigil.wait("coder");
    assert.equal(run.attempt, 1);
    assert.match(run.state, /^(exited|stopped)$/);

    // An answer belongs to the host that asked. All else that the agent said before its last prompt has reached one.
    const said = wholeLines(await scene.cli("logs", "coder")).map((line) => JSON.parse(line));
    const isAnswer = (message: { type?: string; method?: string }) =>
      message.type === "control_response" || !(message.type ?? message.method);
    // The answer to a resumption quotes that prompt too, and can come after its turn, where the last host stops reading.
    const last = said.findLastIndex(
      (message) => !isAnswer(message) && JSON.stringify(message).includes(`echo ${answers.length} | tee`),
    );
    const lost = said.slice(0, last).filter((message) => !isAnswer(message) && !heard.has(JSON.stringify(message)));
    assert.deepEqual(lost, []);
    assert.ok(last > answers.length && answers.length > KILLS / 20, "the conversation made progress");
    scene.assertNoProcess();
    console.log(`${agent.name}: ${answers.length} prompts, ${said.length} messages, ${KILLS} kills`);
  });
}
