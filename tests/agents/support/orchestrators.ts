/** What the scenarios of real orchestrators share. Neither tells a test when something happens, so these ask. */

import assert from "node:assert/strict";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { given, Job } from "./processes.js";
import type { Scene } from "./scene.js";

/** A file of the orchestrator's installation. */
export const hostFile = (path: string) => join(given("TEST_HOST"), path);

/** Starts a Node program of the orchestrator, outside the project. */
export function startNode(scene: Scene, args: string[], env: Record<string, string>): Job {
  const PATH = `${given("TEST_NODE_24")}:${scene.env.PATH}`;
  const NODE_COMPILE_CACHE = join(scene.home, "compiled");
  return new Job([join(given("TEST_NODE_24"), "node"), ...args], scene.home, {
    ...scene.env,
    PATH,
    NODE_COMPILE_CACHE,
    ...env,
  });
}

/** Asks until the answer is something. A failure counts as not yet. */
export async function eventually<T>(
  what: string,
  ask: () => T | Promise<T>,
  detail = () => "",
): Promise<NonNullable<T>> {
  let last: unknown;
  for (const began = Date.now(); Date.now() - began < 180_000; await setTimeout(250)) {
    try {
      const answer = await ask();
      if (answer) return answer;
    } catch (error) {
      last = error;
    }
  }
  assert.fail(`gave up waiting until ${what}: ${last}\n${detail().slice(-4000)}`);
}
