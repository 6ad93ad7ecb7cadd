/** The TypeScript client's calls, from its packed form, against the real binary. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { buffer } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import { isVigilError, OutputGapError, Vigil } from "vigil-client";
import { hold } from "../support/processes.js";
import { scenario } from "../support/scene.js";

const SLEEP = ["sleep", "3600"];

scenario("a run is launched, found by label, paused, restarted, stopped and removed", async ({ vigil }) => {
  const run = await vigil.launch({ command: SLEEP, name: "team/a:1", labels: { role: "x&y=z é" } });
  await vigil.launch({ command: SLEEP });
  assert.deepEqual(
    (await vigil.runs({ label: ["role=x&y=z é"], live: true })).map(({ id }) => id),
    [run.id],
  );
  assert.equal((await vigil.pause(run.name)).state, "paused");
  assert.equal((await vigil.resume(run.name)).state, "running");
  assert.equal((await vigil.restart(run.name)).attempt, 2);
  assert.equal((await vigil.stop(run.name, { reason: "enough" })).stop_reason, "enough");
  assert.equal((await vigil.start(run.name)).attempt, 3);
  await vigil.kill(run.name, { signal: "SIGUSR1" });
  assert.equal((await vigil.wait(run.name)).signal, "SIGUSR1");
  assert.equal((await vigil.history(run.name)).length, 3);
  assert.equal((await vigil.archive(run.name)).archived, true);
  assert.equal((await vigil.remove(run.name)).runs, 3);
  assert.equal((await vigil.prune({ dry_run: true })).runs, 0);
});

scenario("a repeated idempotency key gives the same run, also from the next daemon", async (scene) => {
  const launch = () => scene.vigil.launch({ command: SLEEP }, { idempotencyKey: "once" });
  const { id } = await launch();
  await scene.killDaemon();
  assert.equal((await launch()).id, id);
});

scenario("failures carry their codes", async ({ vigil, home }) => {
  await assert.rejects(vigil.inspect("nobody"), { name: "VigilError", code: "not_found" });
  await vigil.launch({ command: SLEEP, name: "busy" });
  await assert.rejects(vigil.launch({ command: SLEEP, name: "busy" }), { code: "agent_busy" });
  await assert.rejects(vigil.events({ since: 1e9 }).next(), { code: "cursor_expired" });

  const error = await vigil.launch({ command: ["no-such-program"] }).catch((error: unknown) => error);
  assert.ok(isVigilError(error, "launch_failed") && !isVigilError(error, "invalid"));
  assert.equal((await vigil.inspect(error.run ?? "")).state, "error");

  const elsewhere = join(home, "elsewhere");
  for (const options of [
    { home: elsewhere, autostart: false },
    { home: elsewhere, binary: "/none" },
    { socket: elsewhere },
  ]) {
    await assert.rejects(new Vigil(options).status(), { code: "daemon_unreachable" });
  }
});

scenario("an approval's answer reaches whoever waits, across the daemon's death", async (scene) => {
  const { vigil } = scene;
  const run = await vigil.launch({ command: SLEEP });
  const tool = await vigil.openItem(run.id, { kind: "tool", pending: true });
  const ask = (key: string) => vigil.openItem(run.id, { kind: "approval", parent: tool.id, key });
  const [yes, no, late] = [await ask("yes"), await ask("no"), await ask("late")];
  const answered = vigil.waitItem(yes.id);
  await scene.killDaemon();
  await vigil.allow(yes.id, { result: { by: "me" } });
  assert.deepEqual((await answered).result, { by: "me" });
  assert.equal((await vigil.deny(no.id)).state, "denied");
  assert.equal((await vigil.beginItem(tool.id)).state, "running");
  await vigil.endItem(tool.id, { state: "failed" });
  assert.equal((await vigil.item(late.id)).state, "expired");
  await assert.rejects(vigil.allow(late.id), { code: "approval_expired" });
});

scenario("events follow a snapshot with no gap or repeat across a kill, a stop and an upgrade", async (scene) => {
  const { vigil } = scene;
  await vigil.launch({ command: SLEEP });
  const { cursor } = await vigil.snapshot();
  const following = (async () => {
    const seen = [];
    for await (const event of vigil.events({ since: cursor })) {
      seen.push(event);
      if (event.run?.name === "last") break;
    }
    return seen;
  })();
  const restart = () => scene.cli("daemon", "stop").then(() => scene.cli("daemon", "start"));
  for (const disturb of [() => scene.killDaemon(), restart, () => scene.upgrade()]) {
    await vigil.launch({ command: ["true"] });
    await disturb();
  }
  await vigil.launch({ command: SLEEP, name: "last" });

  const [seen, all] = [await following, []] as [Awaited<typeof following>, unknown[]];
  for await (const event of vigil.events({ since: cursor, follow: false })) all.push(event);
  assert.deepEqual(seen, all.slice(0, seen.length));
  assert.equal(seen[0]?.seq, Number(cursor.split(":")[1]) + 1);
  assert.equal(seen.filter(({ kind }) => kind === "daemon.started").length, 3);
});

scenario("a follower ends when it is aborted, and when vigil is shut down", async (scene) => {
  const { cursor } = await scene.vigil.snapshot();
  const controller = new AbortController();
  const aborted = scene.vigil.events({ since: cursor, signal: controller.signal }).next();
  const orphaned = assert.rejects(
    scene.event(() => false),
    { code: "daemon_unreachable" },
  );
  await scene.vigil.status();
  controller.abort();
  await assert.rejects(aborted, { name: "AbortError" });
  await scene.cli("daemon", "stop", "--all");
  await orphaned;
});

scenario("output that the log cap dropped is an error, and never a silent gap", async ({ vigil }) => {
  const run = await vigil.launch({ command: ["head", "-c", "4000000", "/dev/zero"], log_max: "256K" });
  await vigil.wait(run.id);
  const gap = await buffer(vigil.output(run.id, { offset: 0 })).catch((error: unknown) => error);
  assert.ok(gap instanceof OutputGapError);
  assert.equal((await buffer(vigil.output(run.id, { offset: gap.to }))).length, 4_000_000 - gap.to);
});

scenario(
  "a missing daemon is started, and inside a run the client finds that run's home",
  async (scene) => {
    const library = import.meta.resolve("vigil-client");
    const program = `const { Vigil } = await import("${library}"); console.log((await new Vigil().status()).home)`;
    const node = [process.execPath, "--input-type=module", "--eval", program];
    assert.equal(await scene.start(...node).ok(), `${scene.vigilHome}\n`);
    assert.equal(await scene.cli("run", `--env=HOME=${scene.project}`, "--", ...node), `${scene.vigilHome}\n`);
  },
  { daemon: false },
);

scenario(
  "an idle keeper that would spoil the run is replaced first, and a follower carries on",
  async (scene) => {
    await scene.start("setpriv", "--no-new-privs", "vigil", "ps").ok();
    const exited = scene.event(({ kind }) => kind === "run.exited");
    const program = `const { Vigil } = await import("${import.meta.resolve("vigil-client")}");
      await new Vigil().launch({ name: "a", command: ["grep", "NoNewPrivs", "/proc/self/status"] })`;
    await scene.start(process.execPath, "--input-type=module", "--eval", program).ok();
    assert.equal((await exited).run?.warnings, undefined);
    assert.equal(await scene.cli("logs", "a"), "NoNewPrivs:\t0\n");
  },
  { daemon: false },
);

scenario("a command runs once across the daemon's death, and aborting ends it", async (scene) => {
  const { vigil, env } = scene;
  const running = vigil.command({ command: ["sh", "-c", "gate; cat >&2; exit 3"], input: "in", env });
  await scene.gate.reached();
  await scene.killDaemon();
  await scene.gate.open();
  const { exit_code, stdout, stderr } = await running;
  assert.deepEqual([exit_code, stdout, stderr], [3, "through\n", "in"]);

  const controller = new AbortController();
  const aborted = vigil.command({ command: ["gate"], env }, { signal: controller.signal });
  const command = await hold(await scene.gate.reached());
  controller.abort();
  await assert.rejects(aborted, { name: "AbortError" });
  await command.ended;
});

scenario("events are filtered, and a wait ends at an activity or its time-out", async ({ vigil }) => {
  await vigil.launch({ command: SLEEP, labels: { team: "b" } });
  const run = await vigil.launch({ command: SLEEP, labels: { team: "a" } });
  const turn = await vigil.openItem(run.id, { kind: "turn" });
  assert.equal((await vigil.wait(run.id, { activity: "working" })).activity, "working");
  await assert.rejects(vigil.wait(run.id, { timeout: "10ms" }), { code: "timed_out" });
  await assert.rejects(vigil.waitItem(turn.id, { timeout: "10ms" }), { code: "timed_out" });
  const kinds = [];
  for await (const { kind } of vigil.events({ label: ["team=a"], kind: ["run"], follow: false })) kinds.push(kind);
  assert.deepEqual(kinds, ["run.starting", "run.running", "run.activity"]);
});

scenario("labels change, a wait follows restarts, and a turn is stopped alone", async ({ vigil }) => {
  const since = await vigil.cursor();
  const launch = { command: SLEEP, name: "a", restart: "on-failure", backoff: "1ms" } as const;
  await vigil.launch({ ...launch, labels: { x: "1" } });
  assert.deepEqual((await vigil.relabel("a", { set: { y: "2" }, unset: ["x"] })).labels, { y: "2" });
  const turn = await vigil.openItem("a", { kind: "turn" });
  assert.equal((await vigil.stop("a", { turn: true })).state, "running");
  assert.equal((await vigil.item(turn.id)).state, "interrupted");

  const last = vigil.wait("a", { until: "final" });
  await vigil.kill("a", { signal: "SIGKILL" });
  for await (const { run } of vigil.events({ since, kind: ["run.running"] })) if (run?.attempt === 2) break;
  await vigil.stop("a");
  assert.equal((await last).attempt, 2);
  assert.equal((await vigil.allHistory({ label: ["y=2"] })).length, 2);
});

scenario("tasks wait, are cancelled and retried, and a wait for one outlasts the daemon", async (scene) => {
  const { vigil } = scene;
  assert.equal((await vigil.setQueue("night", { paused: true, parallel: 2 })).parallel, 2);
  await vigil.enqueue({ command: ["echo", "a"], name: "a", queue: "night" });
  await vigil.enqueue({ command: ["true"], name: "b", queue: "night", after: ["a"] });
  await assert.rejects(vigil.launch({ command: ["true"], queue: "night" }), { code: "invalid" });
  await assert.rejects(vigil.inspect("a"), { code: "queued" });
  await assert.rejects(vigil.waitQueue("night", { timeout: "1ms" }), { code: "timed_out" });
  assert.equal((await vigil.cancelTask("a", { reason: "no" })).state, "cancelled");
  assert.equal((await vigil.waitTask("b")).state, "cancelled");
  assert.equal((await vigil.retryTask("a")).tasks, 2);
  assert.equal((await vigil.cancelQueue("night")).tasks, 2);
  assert.equal((await vigil.retryQueue("night", { all: true })).tasks, 2);
  assert.equal((await vigil.tasks({ queue: "night", state: "queued" })).length, 2);

  const waits = Promise.all([vigil.wait("b"), buffer(vigil.output("a", { follow: true })), vigil.waitQueue("night")]);
  await scene.killDaemon();
  await vigil.setQueue("night", { paused: false });
  const [run, output, queue] = await waits;
  assert.deepEqual([run.state, String(output), queue.exited], ["exited", "a\n", 2]);
  assert.equal((await vigil.clearQueue("night")).tasks, 2);
  assert.equal((await vigil.queue("night")).exited, 0);
  await vigil.removeQueue("night");
  assert.ok((await vigil.queues()).every(({ name }) => name !== "night"));
});

scenario("an idle agent is hibernated and resumed", async (scene) => {
  const { vigil, env } = scene;
  scene.install("gemini", "#!/bin/sh\nsleep 3600\n");
  await vigil.launch({ command: ["gemini"], name: "a", env });
  assert.equal((await vigil.reportSession("a", { agent: "gemini", id: "s" })).activity, "idle");
  assert.equal((await vigil.runs({ activity: "idle" })).length, 1);
  assert.equal((await vigil.hibernate("a")).hibernated, true);
  assert.deepEqual((await vigil.start("a", { resume: true })).command, ["gemini", "--resume", "s"]);
});

scenario("a repeated command runs only while the daemon would still have its first result", async (scene) => {
  const curl = ["curl", "-s", "--unix-socket", join(scene.vigilHome, "vigil.sock"), "http://vigil/v1/commands"];
  const request = ["-H", "Idempotency-Key: k", "-H", "Vigil-Repeat: 1", "-d", '{"command": ["echo", "ran"]}'];
  const repeat = async () => JSON.parse(await scene.start(...curl, ...request).ok());
  await setTimeout(10_000);
  assert.equal((await repeat()).error.code, "not_found");
  await scene.killDaemon();
  assert.equal((await repeat()).stdout, "ran\n");
});

scenario(
  "commands each run once, and give all their output, while the daemon is killed again and again",
  async (scene) => {
    const command = (number: number) => ["sh", "-c", `echo ${number} >> journal; seq 15000`];
    const work = async (first: number) => {
      for (let number = first; number < first + 10; number++) {
        const { stdout } = await scene.vigil.command({ command: command(number), cwd: scene.project });
        assert.equal(String(stdout).length, 78_894);
      }
    };
    const working = Promise.all([0, 10, 20].map(work));
    for (let kills = 0; await Promise.race([working.then(() => false), setTimeout(50 + 20 * kills, true)]); kills++) {
      await scene.killDaemon();
    }
    const ran = readFileSync(join(scene.project, "journal"), "utf8").trim().split("\n");
    assert.deepEqual([ran.length, new Set(ran).size], [30, 30]);
  },
);
