/** An agent's interactive session, as its user sees it on the screen and as vigil tells it. */

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import type { Run } from "vigil-client";
import { binary, type Scene } from "./scene.js";

type Activity = NonNullable<Run["activity"]>;

const PATIENCE_MS = 90_000;
const ASKS = /Do you want to proceed|Would you like to run|Approval needed|Allow execution/;
const WORKS = /esc to (interrupt|cancel)/i;
const RESTS = /^❯|Ask Codex|Type your message|^ > /m;

function activityOn(screen: string): Activity | undefined {
  if (ASKS.test(screen)) return "waiting";
  if (WORKS.test(screen)) return "working";
  return RESTS.test(screen) ? "idle" : undefined;
}

/** Nothing announces a change of a screen. */
export async function until(wanted: () => Promise<boolean>, otherwise: () => Promise<string>): Promise<void> {
  for (const began = Date.now(); !(await wanted()); await sleep(200)) {
    if (Date.now() - began > PATIENCE_MS) assert.fail(await otherwise());
  }
}

export class Session {
  constructor(
    readonly scene: Scene,
    readonly name: string,
  ) {}

  screen(): Promise<string> {
    return this.scene.start(binary, "capture", this.name).ok();
  }

  run(): Promise<Run> {
    return this.scene.vigil.inspect(this.name);
  }

  async say(prompt: string): Promise<void> {
    await this.scene.cli("send", this.name, prompt, "--wait-ready=5m");
  }

  async press(keys: string): Promise<void> {
    await this.scene.cli("send", this.name, "--raw", keys);
  }

  async #describe(wanted: unknown): Promise<string> {
    const { activity } = await this.run();
    const outline = (await this.scene.outline(this.name)).join("\n");
    return `${this.name} never came to ${wanted}; vigil says ${activity}\n${outline}\n${await this.screen()}`;
  }

  shows(wanted: RegExp): Promise<void> {
    return until(
      async () => wanted.test(await this.screen()),
      () => this.#describe(wanted),
    );
  }

  /** Waits until both the screen and vigil say this, and its items end with these. */
  is(wanted: Activity, ...last: string[]): Promise<void> {
    const agree = async () => {
      const outline = await this.scene.outline(this.name);
      const ends = outline.slice(outline.length - last.length).join() === last.join();
      return ends && (await this.run()).activity === wanted && activityOn(await this.screen()) === wanted;
    };
    return until(agree, () => this.#describe([wanted, ...last]));
  }

  /** Its one open approval. */
  async approval() {
    const [approval, ...others] = await this.scene.vigil.items({ run: this.name, kind: "approval", open: true });
    assert.ok(approval && others.length === 0);
    return approval;
  }
}
