/** The real Claude Agent SDK, through the client's `spawn()`. */

import assert from "node:assert/strict";
import { PassThrough } from "node:stream";
import { type Options, query, type SDKUserMessage } from "@anthropic-ai/claude-agent-sdk";
import { spawn } from "vigil-client";
import { claude } from "../support/agents.js";
import { hold, kill } from "../support/processes.js";
import { type Scene, scenario } from "../support/scene.js";
import { COMPLETED } from "../support/turns.js";

async function converse(scene: Scene, options: Options = {}) {
  await scene.integrate(claude);
  const prompts = new PassThrough({ objectMode: true });
  const conversation = query({
    prompt: prompts,
    options: {
      cwd: scene.project,
      env: scene.env,
      settingSources: ["user"],
      permissionMode: "default",
      allowedTools: ["Bash"],
      spawnClaudeCodeProcess: (command) => scene.vigil.spawn({ ...command, name: "coder", grace: "1s" }),
      ...options,
    },
  });
  return {
    conversation,
    /** The result of one turn. */
    async ask(content: string): Promise<string> {
      prompts.write({ type: "user", message: { role: "user", content }, parent_tool_use_id: null } as SDKUserMessage);
      for (;;) {
        const { value } = await conversation.next();
        assert.ok(value, "the conversation ended");
        if (value.type === "result") return value.subtype === "success" ? value.result : value.subtype;
      }
    },
    async end() {
      prompts.end();
      for await (const _ of conversation);
    },
  };
}

scenario("the exported spawn is a spawnClaudeCodeProcess as it is", async (scene) => {
  process.env.VIGIL_HOME = scene.vigilHome;
  const { ask, end } = await converse(scene, { spawnClaudeCodeProcess: spawn });
  assert.equal(await ask("RUN<<echo hi>>"), "done: hi");
  await end();
  const [run] = await scene.vigil.runs();
  assert.equal((await scene.vigil.wait(run?.id ?? "")).state, "exited");
  assert.deepEqual(await scene.outline(run?.id ?? ""), COMPLETED);
});

scenario("the SDK sees nothing of the daemon's death and upgrade in mid-turn", async (scene) => {
  const { ask, end } = await converse(scene);
  const answer = ask("RUN<<gate>>");
  await scene.gate.reached();
  await scene.killDaemon();
  await scene.upgrade();
  await scene.gate.open();
  assert.equal(await answer, "done: through");
  assert.equal(await ask("RUN<<echo more>>"), "done: more");
  await end();
  assert.equal((await scene.vigil.wait("coder")).state, "exited");
  assert.deepEqual(await scene.outline("coder"), [...COMPLETED, ...COMPLETED]);
});

scenario("the SDK hears of the agent's kill -9, which leaves nothing", async (scene) => {
  const { ask } = await converse(scene);
  const failure = assert.rejects(ask("RUN<<gate>>"), /SIGKILL/);
  await scene.gate.reached();
  await kill((await scene.vigil.inspect("coder")).pid);
  await failure;
  await scene.vigil.wait("coder");
  scene.assertNoProcess();
  assert.deepEqual(await scene.outline("coder"), ["turn interrupted", "  tool interrupted"]);
});

scenario("a server left in the background outlives its turn, stays visible, and ends with the agent", async (scene) => {
  const { ask, end } = await converse(scene);
  await ask("RUN<<nohup gate >/dev/null 2>&1 &>>");
  const pid = await scene.gate.reached();
  const server = await hold(pid);
  const { run } = await scene.event(({ kind }) => kind === "run.lingering");
  assert.equal(await ask("RUN<<echo next>>"), "done: next");
  const { state, processes } = await scene.vigil.inspect(run?.id ?? "");
  assert.deepEqual([state, processes?.map((process) => process.pid)], ["lingering", [pid]]);
  await end();
  await server.ended;
  await scene.vigil.wait("coder");
  scene.assertNoProcess();
});

scenario(
  "a permission request is mirrored, cannot be answered in vigil, and closes as the user said",
  async (scene) => {
    const refusals: unknown[] = [];
    const { ask, end } = await converse(scene, {
      allowedTools: [],
      async canUseTool(_, input) {
        const title = `Bash: ${input.command}`;
        const { item } = await scene.event(({ item }) => item?.kind === "approval" && item.title === title);
        refusals.push(await scene.vigil.allow(item?.id ?? "").catch((error) => error.code));
        return input.command === "touch yes" ? { behavior: "allow" } : { behavior: "deny", message: "no" };
      },
    });
    await ask("RUN<<touch yes>>");
    await ask("RUN<<touch no>>");
    await end();
    assert.deepEqual(refusals, ["unsupported", "unsupported"]);
    assert.deepEqual(await scene.outline("coder"), [
      ...[...COMPLETED, "    approval allowed"],
      ...["turn completed", "  tool cancelled", "    approval denied"],
    ]);
  },
);

scenario("an interrupted turn closes, and the next one starts", async (scene) => {
  const { ask, end, conversation } = await converse(scene);
  const answer = ask("RUN<<gate>>");
  const command = await hold(await scene.gate.reached());
  await conversation.interrupt();
  await answer;
  await command.ended;
  assert.equal(await ask("RUN<<echo next>>"), "done: next");
  await end();
  assert.deepEqual(await scene.outline("coder"), ["turn interrupted", "  tool interrupted", ...COMPLETED]);
});
