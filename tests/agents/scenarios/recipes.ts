/** The code of docs/integrations.md, as it stands there. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { given, source } from "../support/processes.js";
import { scenario } from "../support/scene.js";

function recipe(heading: string): string {
  const section = readFileSync(source("docs/integrations.md"), "utf8").split(`\n### ${heading}\n`)[1];
  return /```\w+\n(.*?)```/s.exec(section ?? "")?.[1] ?? assert.fail(`no code under ${heading}`);
}

scenario("the curl recipe launches a run, writes to it, reads it and waits for it", async (scene) => {
  assert.match(await scene.start("bash", "-ec", recipe("curl")).ok(), /hello\n.*"state": ?"exited"/s);
});

scenario("the Python recipe prints a command's end, and leaves nothing", async (scene) => {
  scene.env.PYTHONPATH = source("clients/python/src");
  assert.equal(await scene.start(join(given("TEST_PYTHON"), "python"), "-c", recipe("Python")).ok(), "3 b'hello\\n'\n");
  scene.assertNoProcess();
});
