/**
 * A host that sends numbered prompts through a real SDK, and kills itself at a given step. It knows nothing of vigil:
 * at each start it greets, opens its session, and sends the first prompt to which its journal has no answer.
 *
 *     node mortal-host.js claude|acp FATE COMMAND...
 */

import { spawn } from "node:child_process";
import { appendFileSync, readFileSync } from "node:fs";
import { PassThrough, Readable, Writable } from "node:stream";
import type { NewSessionResponse, PromptResponse } from "@agentclientprotocol/sdk";

export interface Fate {
  /** It dies at this read or write. With 0 it finishes one prompt, and closes the agent. */
  step: number;
  /** Its child dies with it. */
  group: boolean;
  /** It dies in the middle of a write. */
  torn: boolean;
  /** The file for all that it reads. */
  heard: string;
}

const [protocol, written = "", program = "", ...args] = process.argv.slice(2);
const fate: Fate = JSON.parse(written);
const noted = (kind: string) => [...readFileSync("journal", "utf8").matchAll(new RegExp(`^${kind} (.*)`, "gm"))];
const note = (line: string) => appendFileSync("journal", `${line}\n`);
const nextPrompt = () => `ASK<<echo ${noted("answered").length + 1} | tee -a ran>>`;
const die = () => process.kill(fate.group ? -process.pid : process.pid, "SIGKILL");
let steps = 0;

function launch(more: string[], env = process.env) {
  const child = spawn(program, [...args, ...more], { env, stdio: ["pipe", "pipe", "inherit"] });
  const [real, stdout] = [child.stdin, new PassThrough()];
  child.stdout.on("end", () => stdout.end());
  child.stdout.on("data", (bytes) => {
    appendFileSync(fate.heard, bytes);
    if (++steps === fate.step) die();
    stdout.write(bytes);
  });
  const stdin = new Writable({
    write(bytes, _, done) {
      const isLast = ++steps === fate.step;
      real.write(isLast && fate.torn ? bytes.subarray(0, bytes.length >> 1) : bytes, isLast ? die : done);
    },
    final: (done) => real.end(done),
  });
  return Object.assign(child, { stdin, stdout });
}

async function withClaude() {
  const { query } = await import("@anthropic-ai/claude-agent-sdk");
  const prompt = new PassThrough({ objectMode: true });
  const ask = () => prompt.write({ type: "user", message: { role: "user", content: nextPrompt() } });
  ask();
  const conversation = query({
    prompt,
    options: {
      permissionMode: "default",
      canUseTool: async (_, updatedInput) => ({ behavior: "allow", updatedInput }),
      spawnClaudeCodeProcess: ({ args, env }) => launch(args, env),
    },
  });
  for await (const message of conversation) {
    if (message.type !== "result") continue;
    note(`answered ${message.subtype}`);
    if (fate.step) ask();
    else prompt.end();
  }
}

async function withAcp() {
  const acp = await import("@agentclientprotocol/sdk");
  const { client, agent: to } = acp.methods;
  const agent = launch([]);
  await acp
    .client({ name: "mortal-host" })
    .onNotification(client.session.update, () => {})
    .onRequest(client.session.requestPermission, async ({ params }) => {
      const optionId = params.options.find(({ kind }) => kind === "allow_once")?.optionId ?? "";
      return { outcome: { outcome: "selected", optionId } };
    })
    .connectWith(acp.ndJsonStream(Writable.toWeb(agent.stdin), Readable.toWeb(agent.stdout)), async (peer) => {
      await peer.request(to.initialize, { protocolVersion: 1 });
      // Some hosts load their session, and some ask for a new one at each start.
      const known = fate.step % 2 ? noted("session")[0]?.[1] : undefined;
      const place = { cwd: process.cwd(), mcpServers: [] };
      const { sessionId }: NewSessionResponse = known
        ? { sessionId: known }
        : await peer.request(to.session.new, place);
      if (known) await peer.request(to.session.load, { ...place, sessionId });
      else note(`session ${sessionId}`);
      do {
        const answer: PromptResponse = await peer.request(to.session.prompt, {
          sessionId,
          prompt: [{ type: "text", text: nextPrompt() }],
        });
        note(`answered ${answer.stopReason}`);
      } while (fate.step);
    });
  agent.stdin.end();
}

await (protocol === "claude" ? withClaude() : withAcp());
