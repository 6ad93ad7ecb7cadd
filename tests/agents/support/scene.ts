/** What one test works in: a scratch home, a project, a mock model and a vigil of its own. */

import assert from "node:assert/strict";
import { copyFileSync, existsSync, mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { after, test } from "node:test";
import { type Event, type Item, Vigil } from "vigil-client";
import type { Agent } from "./agents.js";
import { type Model, startModel } from "./model.js";
import { Gate, given, Job, kill, workingIn } from "./processes.js";

/** Only a guard against hangs. */
const PATIENCE_MS = 600_000;

export const binary = given("TEST_BINARY");

export class Scene {
  readonly home = mkdtempSync("/tmp/vigil-");
  readonly project = join(this.home, "project");
  /** Where vigil's home is by default, so that it is found from a filtered environment too. */
  readonly vigilHome = join(this.home, ".local/state/vigil");
  readonly cgroup = join(given("TEST_CGROUP"), basename(this.home));
  readonly vigil = new Vigil({ home: this.vigilHome, autostart: false });
  readonly env: Record<string, string> = {
    HOME: this.home,
    PATH: `${this.home}/bin:${given("PATH")}`,
    SHELL: "/bin/bash",
    TMPDIR: this.home,
    VIGIL_CGROUP_ROOT: this.cgroup,
    VIGIL_DURABILITY: "process",
    VIGIL_HOOK_TIMEOUT: "50s",
  };
  /** The command `gate` stops at this. */
  readonly gate = new Gate(join(this.home, "gate"));

  constructor(readonly model: Model) {
    mkdirSync(this.project);
    mkdirSync(join(this.home, "bin"));
    this.install("gate", this.gate.script);
  }

  /** Puts a script on the `PATH`. */
  install(name: string, script: string): void {
    writeFileSync(join(this.home, "bin", name), script, { mode: 0o755 });
  }

  /** Sets the agent up with these settings. */
  configure(agent: Agent, settings: object = {}): void {
    Object.assign(this.env, agent.configure(this.home, this.model.url, settings));
  }

  /** Sets the agent up as the integrations page says. */
  async integrate(agent: Agent, ...options: string[]): Promise<void> {
    this.configure(agent);
    await this.cli("setup", agent.name, ...options);
    if (agent.name === "claude") this.env.CLAUDE_CODE_SHELL_PREFIX = join(dirname(binary), "vigil-shell");
  }

  /** Starts a command in the project, with its stdin open. */
  open(...command: string[]): Job {
    return new Job(command, this.project, this.env);
  }

  /** The same with an empty stdin. */
  start(...command: string[]): Job {
    const job = this.open(...command);
    job.child.stdin.end();
    return job;
  }

  cli(...args: string[]): Promise<string> {
    return this.start(binary, ...args).ok();
  }

  /** The first event, past or future, that is `wanted`. */
  async event(wanted: (event: Event) => unknown): Promise<Event> {
    for await (const event of this.vigil.events()) if (wanted(event)) return event;
    assert.fail("the events ended");
  }

  /** A run's items, as `kind state`, each indented below the one that holds it. */
  async outline(run: string): Promise<string[]> {
    const items = await this.vigil.items({ run });
    const below = (parent: Item["parent"], indent: string): string[] =>
      items
        .filter((item) => item.parent === parent)
        .flatMap((item) => [`${indent}${item.kind} ${item.state}`, ...below(item.id, `${indent}  `)]);
    return below(null, "");
  }

  /** Kills the daemon, and returns once another answers. */
  async killDaemon(): Promise<void> {
    const before = await this.vigil.status();
    await kill(before.daemon_pid);
    assert.notEqual((await this.vigil.status()).epoch, before.epoch);
  }

  /** Moves the daemon and the keeper to a copy of the binary. */
  async upgrade(): Promise<void> {
    const [before, copy] = [await this.vigil.status(), join(mkdtempSync(join(this.home, "new-")), "vigil")];
    copyFileSync(binary, copy);
    await this.start(copy, "daemon", "upgrade").ok();
    assert.notEqual((await this.vigil.status()).epoch, before.epoch);
  }

  assertNoProcess(): void {
    assert.deepEqual(workingIn(this.project), []);
  }

  /** Whatever else is left ends with the pid namespace. */
  close(): void {
    this.gate.close();
    if (existsSync(this.cgroup)) writeFileSync(join(this.cgroup, "cgroup.kill"), "1");
  }
}

const homes: string[] = [];

/** A test with a scene whose daemon runs, unless `daemon` is false. */
export function scenario(name: string, body: (scene: Scene) => Promise<void>, { daemon = true } = {}): void {
  test(name, { timeout: PATIENCE_MS }, async (context) => {
    const model = await startModel();
    const scene = new Scene(model);
    homes.push(scene.home);
    context.after(() => {
      model.close();
      scene.close();
    });
    try {
      if (daemon) await scene.cli("daemon", "start");
      await body(scene);
    } catch (error) {
      const log = join(scene.vigilHome, "vigil.log");
      if (existsSync(log)) context.diagnostic(readFileSync(log, "utf8").slice(-4000));
      throw error;
    }
  });
}

// A failed test may leave a child or a stream that would keep Node alive.
after(() => {
  for (const home of homes) rmSync(home, { recursive: true, force: true, maxRetries: 5 });
  setTimeout(() => process.exit(), 5000).unref();
});
