/** schemathesis against the OpenAPI file, on a jailed daemon. */

import assert from "node:assert/strict";
import { once } from "node:events";
import { type AddressInfo, connect, createServer } from "node:net";
import { join } from "node:path";
import { given, lineReader, source } from "../support/processes.js";
import { binary, type Scene, scenario } from "../support/scene.js";

async function startJail(scene: Scene) {
  const jail = scene.open(source("tests/agents/fuzz/jail"), binary, scene.vigilHome, scene.cgroup);
  await lineReader(jail.child.stdout)().catch(() => jail.ok());
  return jail;
}

/** schemathesis speaks only TCP. */
async function forward(socket: string) {
  const server = createServer({ noDelay: true }, (client) => {
    const daemon = connect(socket);
    client.on("error", () => daemon.destroy()).pipe(daemon);
    daemon.on("error", () => client.destroy()).pipe(client);
  });
  await once(server.listen(0, "127.0.0.1").unref(), "listening");
  return `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
}

async function fuzz(scene: Scene) {
  const jail = await startJail(scene);
  await assert.rejects(scene.vigil.launch({ command: ["/bin/sh"] }), { code: "launch_failed" });
  const { epoch } = await scene.vigil.status();
  // The generated requests also prune, so the records cannot show this afterwards.
  const launched = scene.event(({ kind, run }) => kind === "run.exited" && run?.name !== "target");

  const url = await forward(join(scene.vigilHome, "vigil.sock"));
  const hooks = source("tests/agents/fuzz/steer.py");
  Object.assign(scene.env, { API_URL: url, SCHEMATHESIS_HOOKS: hooks, PYTHONDONTWRITEBYTECODE: "1" });
  const program = [
    join(given("TEST_PYTHON"), "schemathesis"),
    "--config-file",
    source("tests/agents/fuzz/config.toml"),
  ];
  const report = await scene.start(...program, "run", source("docs/openapi.json"), "--url", url).ok();
  console.log(report.slice(report.lastIndexOf("API Operations:")));

  assert.equal((await scene.vigil.status()).epoch, epoch, "the daemon died");
  assert.ok(await Promise.race([launched, false]), "no generated launch was carried out");
  jail.child.stdin.end();
  await jail.ok();
}

scenario("generated requests get no server error, and every answer fits the OpenAPI file", fuzz, { daemon: false });
