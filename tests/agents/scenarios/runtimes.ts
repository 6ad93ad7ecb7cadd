/** Three event loops talk over their standard streams, while vigil is killed under them. */

import assert from "node:assert/strict";
import { join } from "node:path";
import type { Readable, Writable } from "node:stream";
import { fileURLToPath } from "node:url";
import { given, hold, lineReader, source } from "../support/processes.js";
import { binary, type Scene, scenario } from "../support/scene.js";

const RUNTIMES = {
  "Python's asyncio with the ACP SDK": [
    join(given("TEST_PYTHON"), "python"),
    source("tests/agents/runtimes/asyncio_agent.py"),
  ],
  Node: [process.execPath, fileURLToPath(new URL("../support/repeater.js", import.meta.url))],
  tokio: [given("TEST_TOKIO_AGENT")],
};

const TURNS = 6;
/** A turn's 50 updates are several times what a pipe holds, so the agent meets a full one. */
const PADDING = "é".repeat(1500);

/** Holds a conversation. `interrupt` is called in the middle of an answer. */
async function converse(write: (line: string) => unknown, output: Readable, interrupt: () => Promise<void>) {
  const next = lineReader(output);
  let id = 0;
  const ask = (method: string, params: object) =>
    write(`${JSON.stringify({ jsonrpc: "2.0", id: ++id, method, params })}\n`);
  const answered = async () => {
    const answer = JSON.parse(await next());
    assert.deepEqual([answer.id, answer.error], [id, undefined]);
  };
  await ask("initialize", { protocolVersion: 1 });
  await answered();
  await ask("session/new", { cwd: "/", mcpServers: [] });
  await answered();
  for (let turn = 0; turn < TURNS; turn++) {
    const text = `${turn} ${PADDING}`;
    await ask("session/prompt", { sessionId: "only", prompt: [{ type: "text", text }] });
    for (let number = 0; number < 50; number++) {
      assert.equal(JSON.parse(await next()).params.update.content.text, `${number} ${text}`);
      if (turn === TURNS / 2 && number === 0) await interrupt();
    }
    await answered();
  }
}

const writeTo = (input: Writable) => (line: string) => input.write(line);

async function assertEndedWell(scene: Scene) {
  const { state, attempt } = await scene.vigil.wait("agent");
  assert.deepEqual([state, attempt], ["exited", 1]);
  assert.equal((await scene.cli("logs", "agent")).split("\n").length - 1, 2 + TURNS * 51);
}

for (const [name, command] of Object.entries(RUNTIMES)) {
  scenario(`${name} talks in the foreground while the daemon is killed`, async (scene) => {
    const job = scene.open(binary, "run", "--name=agent", "--", ...command);
    await converse(writeTo(job.child.stdin), job.child.stdout, () => scene.killDaemon());
    job.child.stdin.end();
    await job.ok();
    await assertEndedWell(scene);
  });

  for (const victim of ["daemon_pid", "keeper_pid"] as const) {
    scenario(`${name} talks detached while the ${victim.slice(0, -4)} is killed`, async (scene) => {
      await scene.cli("run", "-d", "-i", "--name=agent", "--", ...command);
      const follower = scene.start(binary, "logs", "-f", "agent");
      const process = await hold((await scene.vigil.status())[victim]);
      const send = (line: string) => scene.cli("send", "--raw", "agent", line);
      await converse(send, follower.child.stdout, async () => {
        await process.kill();
        await scene.cli("run", "--", "true");
      });
      await scene.cli("send", "--close", "agent");
      await follower.ok();
      assert.equal(follower.stderr, "");
      await assertEndedWell(scene);
    });
  }
}
