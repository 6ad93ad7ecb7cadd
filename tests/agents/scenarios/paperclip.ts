/** The real Paperclip with Claude Code, on both of its engines, with and without `vigil wrap` in its settings. */

import assert from "node:assert/strict";
import { mkdirSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { claude, claudeBinary } from "../support/agents.js";
import { eventually, hostFile, startNode } from "../support/orchestrators.js";
import { childAbove, type Job, kill, workingIn } from "../support/processes.js";
import { binary, type Scene, scenario } from "../support/scene.js";

const PORT = "3100";
const COMMANDS = { cli: claudeBinary, acp: hostFile("node_modules/.bin/claude-agent-acp") };
type Engine = keyof typeof COMMANDS;

async function api(method: string, path: string, body?: object): Promise<{ id: string; status: string }> {
  const request = { method, headers: { "content-type": "application/json" }, body: body && JSON.stringify(body) };
  const response = await fetch(`http://127.0.0.1:${PORT}/api/${path}`, request);
  const text = await response.text();
  assert.ok(response.ok, `${method} ${path}: ${text}`);
  return JSON.parse(text);
}

async function startDatabase(scene: Scene): Promise<Job> {
  const bin = join("/usr/lib/postgresql", readdirSync("/usr/lib/postgresql").at(-1) ?? "", "bin");
  const run = (program: string, args: string) =>
    scene.start("env", "-C", "/", join(bin, program), "-D", data, ...args.split(" "));
  const data = join(scene.home, "database");
  await run("initdb", "--username=paperclip --auth=trust --no-sync --encoding=UTF8").ok();
  const server = run("postgres", `-F -h 127.0.0.1 -k ${scene.home}`);
  await eventually("PostgreSQL is up", () => server.stderr.includes("ready to accept"));
  return server;
}

async function startPaperclip(scene: Scene): Promise<Job> {
  const server = startNode(scene, [hostFile("node_modules/@paperclipai/server/dist/index.js")], {
    DATABASE_URL: "postgres://paperclip@127.0.0.1/postgres",
    PAPERCLIP_HOME: join(scene.home, "paperclip"),
    HOST: "127.0.0.1",
    PORT,
    SERVE_UI: "false",
    PAPERCLIP_MIGRATION_AUTO_APPLY: "true",
    PAPERCLIP_TELEMETRY_DISABLED: "1",
  });
  const isUp = async () => (await api("GET", "health")).status === "ok";
  await eventually("Paperclip is up", isUp, () => server.stdout + server.stderr);
  return server;
}

/** Has a new agent begin a turn, and returns once its shell command runs. */
async function beginRun(scene: Scene, company: string, engine: Engine, wrapped: boolean) {
  const name = `${engine}-${wrapped}-${Date.now()}`;
  const cwd = join(scene.project, name);
  mkdirSync(cwd);
  const wrap = `${binary} wrap --grace=2s --name-from PAPERCLIP_RUN_ID --label-from agent=PAPERCLIP_AGENT_ID --`;
  const command = `${wrapped ? wrap : ""} ${COMMANDS[engine]}`.trim();
  // The setting of the cli engine is a bare path.
  scene.install(name, `#!/bin/sh\nexec ${command} "$@"\n`);
  const adapterConfig = {
    engine,
    ...(engine === "cli" ? { command: join(scene.home, "bin", name) } : { agentCommand: command }),
    cwd,
    graceSec: 2,
    env: Object.fromEntries(Object.entries(scene.env).filter(([name]) => /^(ANTHROPIC|CLAUDE|DISABLE)_/.test(name))),
  };
  const agent = await api("POST", `companies/${company}/agents`, { name, adapterType: "claude_local", adapterConfig });
  await api("PATCH", `agents/${agent.id}`, { adapterConfig: { ...adapterConfig, promptTemplate: "RUN<<gate>>" } });
  const { id } = await api("POST", `agents/${agent.id}/heartbeat/invoke`, {});
  const status = async () => (await api("GET", `heartbeat-runs/${id}`)).status;
  const over = () => eventually("its run is over", async () => /^(?!queued|running).+/.exec(await status())?.[0]);
  const reached = scene.gate.reached();
  const early = async () => {
    while (await Promise.race([reached.then(() => false), new Promise((go) => setTimeout(go, 1000, true))])) {
      assert.match(await status(), /queued|running/, JSON.stringify(await api("GET", `heartbeat-runs/${id}`)));
    }
  };
  await early();
  // Paperclip must not start the work again while the test looks at what is left of it.
  await api("PATCH", `agents/${agent.id}`, { runtimeConfig: { heartbeat: { enabled: false, wakeOnDemand: false } } });
  return { id, agent: agent.id, engine, wrapped, cwd, command: await reached, over };
}

type Begun = Awaited<ReturnType<typeof beginRun>>;

/** Checks that a wrapped run has ended in `state` and left nothing, and prints what became of any run. */
async function report(scene: Scene, fault: string, run: Begun, state: string, inPaperclip = "dead"): Promise<number> {
  let inVigil = "";
  if (run.wrapped) {
    const ended = await scene.vigil.wait(run.id);
    // Over ACP a cancel is a message, and the agent exits by itself at the end of its input.
    const states = run.engine === "acp" && state === "stopped" ? [state, "exited"] : [state];
    assert.ok(states.includes(ended.state), `${run.engine}, ${fault}: ${ended.state}`);
    assert.equal(ended.labels.agent, run.agent);
    await eventually("nothing is left", () => workingIn(run.cwd).length === 0);
    inVigil = `, vigil: ${ended.state} (${ended.cause})`;
  }
  const left = workingIn(run.cwd).length;
  console.log(
    `${fault}, ${run.engine}, ${run.wrapped ? "wrap" : "bare"}: ${left} left, Paperclip: ${inPaperclip}${inVigil}`,
  );
  return left;
}

scenario("Paperclip leaks processes without vigil, and none with it", async (scene) => {
  scene.configure(claude);
  const database = await startDatabase(scene);
  const server = await startPaperclip(scene);
  const company = (await api("POST", "companies", { name: "Test" })).id;
  const setups = (["cli", "acp"] as const).flatMap((engine) => [true, false].map((wrapped) => ({ engine, wrapped })));

  for (const { engine, wrapped } of setups) {
    const killed = await beginRun(scene, company, engine, wrapped);
    await kill(wrapped ? (await scene.vigil.inspect(killed.id)).pid : childAbove(killed.command, server.child.pid));
    const left = await report(scene, "agent killed", killed, "crashed", await killed.over());
    if (engine === "cli") assert.equal(left > 0, !wrapped);

    const cancelled = await beginRun(scene, company, engine, wrapped);
    await api("POST", `heartbeat-runs/${cancelled.id}/cancel`, {});
    await report(scene, "cancelled", cancelled, "stopped", await cancelled.over());
  }

  const orphans: Begun[] = [];
  for (const { engine, wrapped } of setups) orphans.push(await beginRun(scene, company, engine, wrapped));
  await kill(server.child.pid);
  for (const run of orphans) {
    const left = await report(scene, "host killed", run, "stopped");
    if (run.engine === "cli") assert.equal(left > 0, !run.wrapped);
  }

  // Otherwise these would write to the home while it is removed.
  const cwds = readdirSync(scene.project).map((name) => join(scene.project, name));
  await Promise.allSettled(cwds.flatMap(workingIn).map(({ pid }) => kill(pid)));
  database.child.kill("SIGQUIT");
  await eventually("PostgreSQL is down", () => database.child.exitCode !== null);
});
