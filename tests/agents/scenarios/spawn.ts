/** The TypeScript client's `spawn()` and `takeOver()`. */

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { once } from "node:events";
import { buffer, text } from "node:stream/consumers";
import { hold, lineReader } from "../support/processes.js";
import { scenario } from "../support/scene.js";

/** Bytes that are not text and do not repeat. */
const noise = (outputLength: number) => createHash("shake256", { outputLength }).update("seed").digest();

scenario("a child has its directory, environment, streams, events and status", async ({ vigil, project }) => {
  const script = 'cat; pwd; echo "$A,$HOME" >&2; exit 7';
  const child = vigil.spawn("/bin/sh", ["-c", script], { cwd: project, env: { A: "a", HOME: undefined } });
  const events: string[] = [];
  for (const name of ["spawn", "exit", "close"] as const) child.on(name, () => events.push(name));
  child.stdin.end("in\n");
  const seen = await Promise.all([text(child.stdout), text(child.stderr), once(child, "close")]);
  assert.deepEqual(seen, [`in\n${project}\n`, "a,\n", [7, null]]);
  assert.deepEqual(events, ["spawn", "exit", "close"]);
  assert.deepEqual([child.exitCode, child.pid, child.kill()], [7, (await child.run).pid, false]);
});

scenario("a child closes although nothing reads it, and its output can be read afterwards", async ({ vigil }) => {
  const child = vigil.spawn("sh", ["-c", "cat; echo late"], { stdio: ["ignore", "pipe", "ignore"] });
  assert.deepEqual(await once(child, "close"), [0, null]);
  assert.equal(await text(child.stdout), "late\n");
});

scenario("a launch that fails is one error event, and the streams end", async ({ vigil }) => {
  const child = vigil.spawn("no-such-program");
  child.stdin.write("unheard");
  const [[error], output] = await Promise.all([once(child, "error"), text(child.stdout)]);
  assert.deepEqual([error.code, output], ["launch_failed", ""]);
});

scenario("kill, abort and timeout each end the child, and what it left behind", async ({ vigil }) => {
  const killed = vigil.spawn("sh", ["-c", "setsid sleep 3600 & echo $!; wait"]);
  const leftover = await hold(Number(await lineReader(killed.stdout)()));
  assert.equal(killed.kill("SIGKILL"), true);
  assert.deepEqual(await once(killed, "close"), [null, "SIGKILL"]);
  await leftover.ended;

  const aborted = vigil.spawn("sleep", ["3600"], { signal: AbortSignal.abort() });
  assert.equal((await once(aborted, "error"))[0].name, "AbortError");
  assert.equal((await vigil.wait((await aborted.run).id)).signal, "SIGTERM");

  const late = vigil.spawn("sleep", ["3600"], { timeout: 50, name: "late" });
  await once(late, "close");
  assert.equal((await vigil.inspect("late")).cause, "timeout");
});

scenario("bytes pass both ways exactly once, far past the log cap, across kills and an upgrade", async (scene) => {
  const [bytes, chunks] = [noise(6 << 20), [] as Buffer[]];
  const child = scene.vigil.spawn("cat", { log_max: "256K" });
  child.stdin.end(bytes);
  const disturbances = [() => scene.killDaemon(), () => scene.upgrade(), () => scene.killDaemon()];
  let length = 0;
  for await (const chunk of child.stdout) {
    chunks.push(chunk);
    length += chunk.length;
    if (length > (4 - disturbances.length) << 20) await disturbances.shift()?.();
  }
  assert.equal(disturbances.length, 0);
  assert.ok(Buffer.concat(chunks).equals(bytes), `${length} bytes came back, and differ`);
});

scenario("a successor goes on where its predecessor stopped, whose writes are then refused", async ({ vigil }) => {
  const first = vigil.spawn("cat", { name: "echo", acknowledge: "manual" });
  first.stdin.write("one\ntwo\n");
  const next = lineReader(first.stdout);
  assert.deepEqual([await next(), await next()], ["one", "two"]);
  await first.stdout.acknowledge("one\n".length);

  const second = await vigil.takeOver("echo");
  assert.deepEqual([second.stdin.offset, second.stdout.start], [8, 4]);
  first.stdin.write("stale\n");
  assert.equal((await once(first.stdin, "error"))[0].code, "superseded");
  first.detach();
  second.stdin.end("three\n");
  assert.equal(await text(second.stdout), "two\nthree\n");
});

scenario(
  "output that is written while no driver is there waits for the next, also after the run's end",
  async ({ vigil }) => {
    const count = 400_000;
    let child = vigil.spawn("seq", [String(count)], { name: "counter", log_max: "256K" });
    let seen = Buffer.alloc(0);
    for (let drivers = 0; drivers < 3; drivers++) {
      const chunks = child.stdout[Symbol.asyncIterator]();
      const [first, second] = [(await chunks.next()).value, (await chunks.next()).value];
      seen = Buffer.concat([seen, first, second]);
      child.detach();
      child = await vigil.takeOver("counter");
      // The last chunk was given, but its reader never came back for more.
      assert.equal(child.stdout.start, seen.length - second.length);
      seen = seen.subarray(0, child.stdout.start);
    }
    const [rest] = await Promise.all([buffer(child.stdout), once(child, "close")]);
    seen = Buffer.concat([seen, rest]);
    assert.ok(String(seen) === Array.from({ length: count }, (_, index) => `${index + 1}\n`).join(""));

    const late = await vigil.takeOver("counter");
    assert.deepEqual([late.stdout.start, await once(late, "close")], [seen.length, [0, null]]);
  },
);
