/**
 * The real Paseo with `vigil wrap --keep` in its settings. Its daemon is killed while one agent runs a command and
 * another awaits an approval. That is done once with Paseo as it is, and once with paseo/reconnect.mjs.
 */

import assert from "node:assert/strict";
import { existsSync, mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { type Agent, claude, claudeBinary, codex } from "../support/agents.js";
import { eventually, hostFile, startNode } from "../support/orchestrators.js";
import { hold, type Job, kill, source } from "../support/processes.js";
import { binary, type Scene, scenario } from "../support/scene.js";

let port = 6767;

class Paseo {
  readonly #env: Record<string, string>;
  #daemon?: Job;

  constructor(
    readonly scene: Scene,
    readonly agent: Agent,
  ) {
    const [home, address] = [join(scene.home, "paseo"), `127.0.0.1:${port++}`];
    const off = ["RELAY", "DICTATION", "VOICE_MODE"].map((part) => [`PASEO_${part}_ENABLED`, "false"]);
    this.#env = { PASEO_HOME: home, PASEO_LISTEN: address, PASEO_HOST: address, ...Object.fromEntries(off) };
    const program = agent === claude ? [claudeBinary] : agent.launcher;
    const command = [binary, "wrap", "--keep", "--name-from", "PASEO_AGENT_ID", "--", ...program];
    mkdirSync(home);
    writeFileSync(join(home, "config.json"), JSON.stringify({ agents: { providers: { [agent.name]: { command } } } }));
  }

  async cli(...args: string[]) {
    const job = startNode(this.scene, [hostFile("packages/cli/dist/index.js"), ...args, "--json"], this.#env);
    job.child.stdin.end();
    return JSON.parse(await job.ok());
  }

  async start(...options: string[]): Promise<void> {
    const daemon = startNode(
      this.scene,
      [...options, hostFile("packages/server/dist/server/server/index.js")],
      this.#env,
    );
    this.#daemon = daemon;
    const said = () => daemon.stdout + daemon.stderr;
    await eventually("Paseo is up", () => /listening/i.test(said()), said);
  }

  kill(): Promise<void> {
    return kill(this.#daemon?.child.pid);
  }

  async run(prompt: string, mode: string): Promise<string> {
    const how = ["--provider", this.agent.name, "--mode", mode, "--cwd", this.scene.project];
    return (await this.cli("run", "-d", "--title", "test", ...how, prompt)).agentId;
  }

  async statuses(...ids: string[]): Promise<string> {
    const agents: { id: string; status: string }[] = await this.cli("ls", "--all");
    return ids.map((id) => agents.find((agent) => agent.id === id)?.status).join(" ");
  }

  /** Paseo takes Claude Code's last words after an interrupt for a new turn, which a second stop ends. */
  async stop(id: string): Promise<void> {
    assert.equal((await this.cli("stop", id)).stoppedCount, 1);
    if (this.agent === claude) await this.cli("stop", id);
  }

  showsApproval() {
    return eventually("Paseo shows the approval", async () => (await this.cli("permit", "ls")).length === 1);
  }

  made(file: string) {
    return eventually(`${file} is made`, () => existsSync(join(this.scene.project, file)));
  }

  /** Archiving ends each agent, which was never launched a second time. */
  async archive(...ids: string[]): Promise<void> {
    await eventually("the agents are idle", async () => /^(idle ?)+$/.test(await this.statuses(...ids)));
    for (const id of ids) {
      assert.equal((await this.scene.vigil.inspect(id)).state, "running");
      await this.cli("archive", id);
      const { state, attempt } = await this.scene.vigil.wait(id);
      assert.match(state, /^(exited|stopped)$/);
      assert.equal(attempt, 1);
    }
    await this.kill();
  }
}

async function crash(scene: Scene, agent: Agent, ...restartOptions: string[]) {
  scene.configure(agent);
  const paseo = new Paseo(scene, agent);
  await paseo.start();
  const working = await paseo.run("RUN<<gate>>", agent === claude ? "bypassPermissions" : "full-access");
  const asking = await paseo.run("ASK<<touch allowed>>", agent === claude ? "default" : "auto");
  const command = await hold(await scene.gate.reached());
  await paseo.showsApproval();
  await paseo.kill();
  await paseo.start(...restartOptions);
  await eventually("both show as running", async () => (await paseo.statuses(working, asking)) === "running running");
  for (const id of [working, asking]) assert.equal((await scene.vigil.inspect(id)).state, "running");
  return { paseo, working, asking, command };
}

for (const agent of [claude, codex]) {
  scenario(`unchanged, Paseo gets ${agent.name} back with the next send`, async (scene) => {
    const { paseo, working, asking } = await crash(scene, agent);
    // It has not asked for the agents, so there is nothing that vigil could answer.
    assert.equal((await paseo.cli("stop", working)).stoppedCount, 0);
    assert.deepEqual(await paseo.cli("permit", "ls"), []);

    await paseo.cli("send", "--no-wait", asking, "go on");
    await paseo.showsApproval();
    await paseo.cli("permit", "allow", asking, "--all");
    await paseo.made("allowed");

    await scene.gate.open();
    await paseo.cli("send", "--no-wait", working, "RUN<<touch sent>>");
    await paseo.made("sent");
    await eventually("it is idle", async () => (await paseo.statuses(working)) === "idle");
    await paseo.cli("send", "--no-wait", working, "RUN<<gate>>");
    await scene.gate.reached();
    await paseo.stop(working);
    await paseo.archive(working, asking);
  });

  scenario(`if it reconnects at start-up, Paseo has ${agent.name} as before its crash`, async (scene) => {
    const reconnect = ["--import", source("tests/agents/paseo/reconnect.mjs")];
    const { paseo, working, asking, command } = await crash(scene, agent, ...reconnect);
    await paseo.showsApproval();
    await paseo.cli("permit", "allow", asking, "--all");
    await paseo.made("allowed");

    await paseo.stop(working);
    // Codex ends the turn, and leaves its command running.
    if (agent === codex) await scene.cli("stop", "--turn", working);
    await command.ended;
    await paseo.cli("send", "--no-wait", working, "RUN<<touch sent>>");
    await paseo.made("sent");
    await paseo.archive(working, asking);
  });
}
