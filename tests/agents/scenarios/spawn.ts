/** The TypeScript client's `spawn()` and `takeOver()`. */

import assert from "node:assert/strict";
import { spawn as bare } from "node:child_process";
import { createHash } from "node:crypto";
import { once } from "node:events";
import { buffer, text } from "node:stream/consumers";
import { pathToFileURL } from "node:url";
import type { VigilProcess } from "vigil-client";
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

scenario("options and broken streams mean what they do in child_process", async ({ vigil, project }) => {
  type Spawn = (command: string, args: string[], options: object) => VigilProcess;
  const ending = async (child: VigilProcess) => [
    ...(await Promise.all([text(child.stdout), once(child, "close")])),
    child.killed,
  ];
  const stories: ((spawn: Spawn) => Promise<unknown>)[] = [
    (spawn) => ending(spawn("echo $0", ["a  b", "|", "cat"], { shell: true, windowsHide: true, detached: true })),
    (spawn) => ending(spawn("echo $0; pwd", [], { shell: "/bin/bash", cwd: pathToFileURL(project) })),
    (spawn) => ending(spawn("echo", ["a"], { stdio: [null, "overlapped", 2], env: null, uid: undefined })),
    (spawn) => ending(spawn("sleep", ["3600"], { timeout: 50 })),
    (spawn) => ending(spawn("sleep", ["3600"], { timeout: 50, killSignal: "SIGKILL" })),
    (spawn) => ending(spawn("sleep", ["3600"], { timeout: 50, killSignal: 10 })),
    (spawn) => ending(spawn("true", [], { timeout: 3_600_000, killSignal: "SIGKILL" })),
    async (spawn) => {
      const child = spawn("sh", ["-c", "exec <&-; echo; exec sleep 3600"], {});
      await once(child.stdout, "data");
      child.stdin.write(noise(1 << 20));
      const [{ code, errno, syscall }] = await once(child.stdin, "error");
      child.kill();
      return [code, errno, syscall, await once(child, "close")];
    },
  ];
  for (const story of stories) {
    assert.deepEqual(await story((...given) => vigil.spawn(...given)), await story(bare as unknown as Spawn));
  }
  assert.throws(() => vigil.spawn("true", { stdio: ["pipe", "pipe", "pipe", "pipe"] }), /stdio\[3\]/);
});

scenario("what a child does with inherited streams does not harm its parent", async (scene) => {
  const parent = (script: string) => {
    const program = `const { spawn } = await import("${import.meta.resolve("vigil-client")}");
      spawn("sh", ["-c", process.argv[1]], { stdio: "inherit" })
        .on("close", (...end) => console.error(...end))
        .stdin.on("close", () => console.error("no stdin"))`;
    return scene.open(process.execPath, "--input-type=module", "--eval", program, script);
  };
  const deaf = parent("exec <&-; gate");
  await scene.gate.reached(deaf);
  deaf.child.stdin.write("unheard");
  await once(deaf.child.stderr, "data");
  await scene.gate.open();
  assert.deepEqual([await deaf.ok(), deaf.stderr], ["through\n", "no stdin\n0 null\n"]);

  const unread = parent("exec yes");
  unread.child.stdout.destroy();
  assert.deepEqual([await unread.closed, unread.stderr], [0, "no stdin\nnull SIGPIPE\n"]);
});

scenario("a superseded driver that reads on takes nothing from its successor", async ({ vigil }) => {
  const first = vigil.spawn("cat", { name: "echo" });
  await first.run;
  const second = await vigil.takeOver("echo", { acknowledge: "manual" });
  second.stdin.end("one\n");
  assert.equal(await text(first.stdout), "one\n");
  await assert.rejects(first.stdout.acknowledge(4), { code: "superseded" });
  assert.equal((await vigil.claim("echo")).stdout_taken, 0);
});

scenario("spawnOrTakeOver gives a child at once, and the same agent after a detach", async ({ vigil }) => {
  const script = 'while read line; do echo "$A $line"; done; exit 4';
  const options = { name: "kept", env: { A: "a" }, shell: true, labels: { k: "v" }, protocol: "bytes" } as const;
  const first = vigil.spawnOrTakeOver(script, options);
  first.stdin.write("1\n");
  assert.deepEqual([await lineReader(first.stdout)(), await first.takenOver], ["a 1", false]);
  await first.detach();

  const second = vigil.spawnOrTakeOver(script, options);
  second.stdin.end("2\n");
  assert.deepEqual(await Promise.all([text(second.stdout), once(second, "close")]), ["a 2\n", [4, null]]);
  assert.deepEqual([await second.takenOver, (await second.run).id], [true, (await first.run).id]);

  const missing = vigil.spawnOrTakeOver("no-such-program", { name: "missing" });
  assert.deepEqual(await once(missing, "exit"), [127, null]);
  await assert.rejects(missing.run, { code: "launch_failed" });
});
