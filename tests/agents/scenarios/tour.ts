/** The commands of docs/first-ten-minutes.md, as they stand there. */

import assert from "node:assert/strict";
import { readFileSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { claude, claudeBinary } from "../support/agents.js";
import { interactive } from "../support/interfaces.js";
import { source } from "../support/processes.js";
import { scenario } from "../support/scene.js";
import { until } from "../support/sessions.js";

const page = readFileSync(source("docs/first-ten-minutes.md"), "utf8");
const blocks = [...page.matchAll(/```sh\n(.*?)```/gs)].map(([, commands]) => commands ?? "");

scenario(
  "the first ten minutes go as the page says",
  async (scene) => {
    scene.configure(claude);
    interactive(scene, claude);
    symlinkSync(claudeBinary, join(scene.home, "bin/claude"));
    const shell = (commands = "") => scene.start("bash", "-ec", commands).ok();
    await shell("git init -q && git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m first");
    const [setUp, launch, ready, see, answer, hibernate, tidy, ...rest] = blocks;
    assert.deepEqual(rest, []);

    assert.match(await shell(setUp), /^ok +claude +reports to vigil, which can answer/m);
    await shell(launch);
    await shell(ready);
    assert.match(await shell(see), /^login .*running +waiting .*login/m);
    assert.match(await shell(answer), /Bash: touch notes\.txt.*notes\.txt\n$/s);
    assert.match(await shell(hibernate), /^login .*stopped +hibernated/m);
    const remembers = (body: string) => body.includes("Which file did you") && body.includes("touch notes.txt");
    await until(
      async () => scene.model.requests.some(remembers),
      () => scene.cli("capture", "login"),
    );
    await shell(tidy);
    assert.deepEqual(await scene.vigil.runs({ live: true }), []);
  },
  { daemon: false },
);
