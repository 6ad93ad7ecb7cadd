/** Records what real programs draw through two resizes, for the comparison with tmux to replay. */

import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { request } from "node:http";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { agents } from "./agents.js";
import { interactive, launch, shows } from "./interfaces.js";
import { source } from "./processes.js";
import { type Scene, scenario } from "./scene.js";

/** How long a program gets to draw before its screen counts as a step. */
const DRAWING_MS = 2000;

/** An action is text to send, keys to type, or a size. */
type Action = { send: string; until: RegExp } | { keys: string } | { rows: number; cols: number };

async function act(scene: Scene, action: Action) {
  if ("send" in action) {
    await scene.cli("send", "pair", action.send);
    await shows(scene, action.until);
  } else if ("keys" in action) {
    await scene.cli("send", "pair", "--raw", action.keys);
  } else {
    const path = `/v1/runs/pair/attach?rows=${action.rows}&cols=${action.cols}`;
    const headers = { connection: "upgrade", upgrade: "vigil-terminal" };
    const attach = request({ socketPath: join(scene.vigilHome, "vigil.sock"), method: "POST", path, headers });
    const [, socket] = await once(attach.end(), "upgrade");
    await sleep(DRAWING_MS);
    socket.destroy();
  }
}

/** Each line is a size, or the output up to the next action. */
async function record(scene: Scene, name: string, command: string[], actions: Action[]) {
  await launch(scene, command);
  await scene.cli("send", "pair", "--raw", "", "--wait-ready=5m");
  const steps: unknown[] = [{ rows: 24, cols: 80 }];
  let recorded = 0;
  for (const action of [{ keys: "" }, ...actions]) {
    await act(scene, action);
    await sleep(DRAWING_MS);
    // The stand-in is as long as the scratch home, so that nothing moves.
    const log = (await scene.cli("logs", "pair")).replaceAll(scene.home, "/home/user/agents");
    steps.push(...("rows" in action ? [action] : []), log.slice(recorded));
    recorded = log.length;
  }
  writeFileSync(source(`tests/tmux/recordings/${name}.jsonl`), steps.map((it) => `${JSON.stringify(it)}\n`).join(""));
}

const [NARROW, WIDE] = [
  { rows: 18, cols: 52 },
  { rows: 30, cols: 110 },
];

for (const agent of agents) {
  scenario(`screen of ${agent.name}`, async (scene) => {
    scene.configure(agent);
    await record(scene, agent.name, interactive(scene, agent), [
      { send: "Say something about 世界, in a line that is long enough to wrap in a narrow window.", until: /\bok\b/ },
      NARROW,
      { send: "RUN<<seq 38 42>>", until: /\b41\b/ },
      WIDE,
      { keys: "unsent" },
    ]);
  });
}

const TEXT = Array.from({ length: 200 }, (_, line) => `${line}\t${"fn naïve(世界) { x } ".repeat(line % 7)}\n`).join(
  "",
);
const PROGRAMS: Record<string, [string[], string, string]> = {
  less: [["less", "text.rs"], " /naïve\rkkk", "Gbq"],
  vim: [["vim", "--clean", "-n", "text.rs"], "\x06ddOnew line\x1b:vsplit\r\x05\x05\x19", ":set number\rGx:qa!\r"],
  htop: [["htop", "--pid=1"], "t\x1bOB", "h q"],
};

for (const [name, [command, first, last]] of Object.entries(PROGRAMS)) {
  scenario(`screen of ${name}`, async (scene) => {
    writeFileSync(join(scene.project, "text.rs"), TEXT);
    const shell = ["sh", "-c", 'echo before; "$@"; echo after; exec cat', "sh", ...command];
    await record(scene, name, shell, [{ keys: first }, NARROW, { keys: first }, WIDE, { keys: last }]);
  });
}
