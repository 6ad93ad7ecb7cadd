/** Records what the real agents tell their hooks and their editor, for the Rust tests to replay. */

import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { PassThrough } from "node:stream";
import { type Agent, claude, codex, gemini } from "./agents.js";
import { edit } from "./editor.js";
import { source } from "./processes.js";
import { type Scene, scenario } from "./scene.js";

function save(scene: Scene, name: string, text: string) {
  const stable = text.replaceAll(scene.home, "/home/user").replaceAll(scene.home.replaceAll("/", "-"), "-home-user");
  writeFileSync(source(`tests/agents/fixtures/${name}.jsonl`), stable);
}

function hooks(agent: Agent, name: string, args: string[], meanwhile?: (scene: Scene, log: string) => Promise<void>) {
  const record = async (scene: Scene) => {
    const log = join(scene.home, "hooks.jsonl");
    scene.install("record", `#!/bin/sh\nprintf '%s\\n' "$(cat)" >> ${log}\n`);
    const settings = await scene.cli("hook", agent.name, "--print-config");
    scene.configure(agent, JSON.parse(settings.replace(/"command": "[^"]*"/g, '"command": "record"')));
    await Promise.all([scene.start(...agent.launcher, ...args).ok(), meanwhile?.(scene, log)]);
    save(scene, `${agent.name}-${name}`, readFileSync(log, "utf8"));
  };
  scenario(`${agent.name} ${name}`, record, { daemon: false });
}

for (const agent of [claude, codex, gemini]) hooks(agent, "turn", agent.turn("RUN<<echo hi>>"));
hooks(claude, "failure", claude.turn("RUN<<exit 3>>"));
hooks(claude, "subagent", claude.turn("DELEGATE<<echo hi>>"));
hooks(claude, "denied", ["-p", "RUN<<touch file>>", "--permission-mode", "default"]);
hooks(claude, "background", claude.turn("DISPATCH<<gate>>"), async (scene, log) => {
  await scene.gate.reached();
  await scene.start("bash", "-c", `grep -q '"Stop"' <(tail -n +1 -f ${log} 2>&-)`).ok();
  await scene.gate.open();
});

async function acp(scene: Scene) {
  scene.configure(gemini);
  const { child } = scene.open(...gemini.launcher, "--acp");
  const [stdin, stdout, lines] = [new PassThrough(), child.stdout.pipe(new PassThrough()), [] as string[]];
  stdin.pipe(child.stdin);
  for (const [from, input] of Object.entries({ editor: stdin, agent: child.stdout })) {
    createInterface({ input }).on("line", (line) => lines.push(`{"from":"${from}","message":${line}}\n`));
  }
  await edit(
    { stdin, stdout },
    scene.project,
    async ({ toolCall }) => (toolCall.title === "touch yes" ? "allow_once" : "reject_once"),
    async (prompt) => [await prompt("RUN<<touch yes>>"), await prompt("RUN<<touch no>>")],
  );
  save(scene, "gemini-acp", lines.join(""));
}
scenario("gemini acp", acp, { daemon: false });
