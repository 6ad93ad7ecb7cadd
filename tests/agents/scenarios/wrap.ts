/** `vigil wrap` against the bare command, as Node's `child_process` and Python's `subprocess` see them. */

import assert from "node:assert/strict";
import { type ChildProcessWithoutNullStreams as Child, execFile, spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { join } from "node:path";
import { buffer } from "node:stream/consumers";
import { given, source } from "../support/processes.js";
import { binary, type Scene, scenario } from "../support/scene.js";

const WRAPPERS = [
  [binary, "wrap", "--"],
  [binary, "wrap", "--keep", "--name=kept", "--"],
];

type Act = (child: Child) => unknown;
const up = (child: Child) => once(child.stdout, "readable");
const signal =
  (name: NodeJS.Signals, group = false): Act =>
  async (child) => {
    await up(child);
    assert.ok(child.pid && child.pid > 1);
    // The child is not reaped yet, so its pid is still its own.
    process.kill(group ? -child.pid : child.pid, name);
  };
const noise = Buffer.from(Array.from({ length: 1 << 20 }, (_, at) => (at * at) >> 5));
const SLEEP = "echo up; exec sleep 3600";

const cases: [script: string, act?: Act][] = [
  ["echo out; echo err >&2; printf 'no newline'"],
  ["exit 3"],
  ["exit 137"],
  ["ulimit -c 0; kill -SEGV $$"],
  ["ulimit -c 0; kill -ABRT $$"],
  ["kill -KILL $$"],
  ["kill -PIPE $$"],
  ["pwd; umask; env | grep -v ^_= | sort"],
  ["exec cat", (child) => child.stdin.end(noise)],
  ["wc -c; echo after the end", (child) => child.stdin.end("{ not json")],
  [SLEEP, signal("SIGTERM")],
  [SLEEP, signal("SIGINT")],
  [SLEEP, signal("SIGHUP")],
  [SLEEP, signal("SIGKILL")],
  [SLEEP, signal("SIGUSR2")],
  ["trap 'echo bye; exit 7' TERM; echo up; read _", signal("SIGTERM")],
  ["sleep 3600 & echo up; wait", signal("SIGTERM", true)],
  ["trap '' TERM; sleep 3600 & echo up; wait", signal("SIGKILL", true)],
  [
    "trap 'echo interrupted' INT; echo up; read _; read line; echo $line",
    async (child) => {
      await up(child);
      child.stdout.read();
      child.kill("SIGINT");
      await up(child);
      child.stdin.write("goes on\n");
    },
  ],
];

/** All that a parent can see of each case. */
async function observe(scene: Scene, prefix: string[]) {
  const options = { cwd: scene.project, env: scene.env };
  const command = (script: string): [string, string[]] => {
    const [program = "", ...args] = [...prefix, "sh", "-c", script];
    return [program, args];
  };
  const seen: unknown[] = [];
  for (const [script, act] of cases) {
    const child = spawn(...command(script), { ...options, detached: true });
    const [closed, stderr] = [once(child, "close"), buffer(child.stderr)];
    await act?.(child);
    const stdout = await buffer(child.stdout);
    seen.push({ script, ended: await closed, stdout: stdout.toString("latin1"), stderr: String(await stderr) });
    child.stdin.destroy();
  }

  const abort = new AbortController();
  const aborted = new Promise((resolve) => {
    const child = execFile(...command(SLEEP), { ...options, signal: abort.signal }, () => {});
    child.stdout?.once("data", () => abort.abort());
    child.on("close", (...ended) => resolve(ended));
  });
  seen.push(await aborted);
  const { status, stdout } = spawnSync(...command("tr a-z A-Z; exit 4"), { ...options, input: "abc" });
  return [...seen, status, String(stdout)];
}

scenario("Node's child_process cannot tell wrap from the command", async (scene) => {
  const bare = await observe(scene, []);
  for (const prefix of WRAPPERS) assert.deepEqual(await observe(scene, prefix), bare, prefix.join(" "));
});

scenario("Python's subprocess cannot tell wrap from the command", async (scene) => {
  const python = [join(given("TEST_PYTHON"), "python"), source("tests/agents/support/observe.py")];
  const observe = async (prefix: string[]) => JSON.parse(await scene.start(...python, ...prefix).ok());
  const bare = await observe([]);
  for (const prefix of WRAPPERS) assert.deepEqual(await observe(prefix), bare, prefix.join(" "));
});
