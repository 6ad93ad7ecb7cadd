/** The real MCP SDK as the client, and the reference server under npx. */

import assert from "node:assert/strict";
import { symlinkSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { installed } from "../support/agents.js";
import { kill, lineReader, workingIn } from "../support/processes.js";
import { binary, type Scene, scenario } from "../support/scene.js";

/** Starts a client with `prefix` before its server's command, and kills it once the server has answered. */
async function killClient(scene: Scene, ...prefix: string[]) {
  symlinkSync(installed("@modelcontextprotocol/server-everything", "../.."), join(scene.project, "node_modules"));
  const program = fileURLToPath(new URL("../support/mcp-client.js", import.meta.url));
  const client = scene.start(process.execPath, program, ...prefix, "npx", "--offline", "mcp-server-everything");
  assert.match(await lineReader(client.child.stdout)(), /Echo: hi/);
  const tree = workingIn(scene.project).filter(({ pid }) => pid !== client.child.pid);
  assert.ok(tree.some(({ command }) => command.startsWith("npm exec")));
  await kill(client.child.pid);
}

scenario("a server's whole tree ends when its client is killed", async (scene) => {
  await killClient(scene, binary, "run", "--name=everything", "--");
  const { state, cause } = await scene.vigil.wait("everything");
  assert.deepEqual([state, cause], ["stopped", "owner_died"]);
  const left = workingIn(scene.project).filter(({ command }) => !command.startsWith(binary));
  assert.deepEqual(left, []);
});

const leak = async (scene: Scene) => {
  await killClient(scene);
  assert.ok(workingIn(scene.project).some(({ command }) => /^node .*mcp-server-everything/.test(command)));
};
scenario("without vigil, a busy server outlives its client", leak, { daemon: false });
