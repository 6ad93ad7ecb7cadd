/** The agents' interactive interfaces, on a terminal that vigil holds. */

import { appendFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import type { Agent } from "./agents.js";
import { binary, type Scene } from "./scene.js";

/** Answers the questions of a first start, as a user who has used the agent in this project has, and gives its command. */
export function interactive(scene: Scene, agent: Agent): string[] {
  switch (agent.name) {
    case "claude": {
      const projects = { [scene.project]: { hasTrustDialogAccepted: true } };
      const state = { hasCompletedOnboarding: true, customApiKeyResponses: { approved: ["unused"] }, projects };
      writeFileSync(join(scene.home, ".claude.json"), JSON.stringify(state));
      return [...agent.launcher, "--permission-mode", "default", "--allowedTools", "Bash"];
    }
    case "codex":
      appendFileSync(
        join(scene.home, ".codex/config.toml"),
        `[projects."${scene.project}"]\ntrust_level = "trusted"\n`,
      );
      return [...agent.launcher, "--no-daemon", "--dangerously-bypass-hook-trust", "--sandbox=danger-full-access"];
    case "gemini":
      return [...agent.launcher, "--yolo"];
  }
}

/** Launches a command on a terminal, as the agent `pair`. */
export async function launch(scene: Scene, command: string[]): Promise<void> {
  await scene.cli("run", "-d", "-t", "--name=pair", "--env=LANG=C.UTF-8", "--", ...command);
}

/** Waits until the screen of `pair` shows this. Nothing announces that. */
export async function shows(scene: Scene, wanted: RegExp): Promise<void> {
  let screen = "";
  for (const began = Date.now(); !wanted.test(screen); await sleep(200)) {
    if (Date.now() - began > 120_000) throw new Error(`the screen never showed ${wanted}:\n${screen}`);
    screen = await scene.start(binary, "capture", "pair", "--history=999").ok();
  }
}
