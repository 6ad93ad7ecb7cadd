/** Starting, finding and killing processes. */

import assert from "node:assert/strict";
import { type ChildProcessWithoutNullStreams, execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { constants, openSync, readdirSync, readFileSync, readlinkSync } from "node:fs";
import { Socket } from "node:net";
import { join } from "node:path";
import { createInterface } from "node:readline";
import type { Readable } from "node:stream";

/** A variable that `tests/agents/run` sets. */
export const given = (name: string) => process.env[name] ?? assert.fail(`${name} is not set; use tests/agents/run`);
export const source = (path: string) => join(given("TEST_SOURCE"), path);

/** Gives a function that returns the stream's next line. */
export function lineReader(input: Readable): () => Promise<string> {
  const lines = createInterface({ input })[Symbol.asyncIterator]();
  return async () => (await lines.next()).value ?? assert.fail("the stream ended before its next line");
}

/** A child whose output is collected. */
export class Job {
  readonly child: ChildProcessWithoutNullStreams;
  stdout = "";
  stderr = "";
  /** Its status or signal, once its outputs have closed as well. */
  readonly closed: Promise<number | string>;

  constructor([program = "", ...args]: string[], cwd: string, env: NodeJS.ProcessEnv) {
    this.child = spawn(program, args, { cwd, env });
    for (const name of ["stdout", "stderr"] as const) {
      this.child[name].on("data", (bytes) => {
        this[name] += bytes;
      });
    }
    this.closed = once(this.child, "close").then(([code, signal]) => code ?? signal);
  }

  /** Its stdout. It must succeed. */
  async ok(): Promise<string> {
    assert.equal(await this.closed, 0, `${this.child.spawnargs.join(" ")}\n${this.stdout}\n${this.stderr}`);
    return this.stdout;
  }
}

/** Any process, held by its pidfd. */
export async function hold(pid: number | null | undefined) {
  const args = [source("tests/agents/support/pidfd.py"), String(pid)];
  const helper = spawn(join(given("TEST_PYTHON"), "python"), args, { stdio: ["pipe", "pipe", "inherit"] });
  const next = lineReader(helper.stdout);
  assert.equal(await next(), "held");
  const ended = next();
  return {
    ended,
    async kill() {
      helper.stdin.write("\n");
      await ended;
    },
  };
}

export const kill = async (pid: number | null | undefined) => (await hold(pid)).kill();

/** The ancestor of `pid` that is a child of `parent`. */
export function childAbove(pid: number, parent: number | null | undefined): number {
  const above = Number(/^PPid:\s*(\d+)/m.exec(readFileSync(`/proc/${pid}/status`, "utf8"))?.[1]);
  return above === parent ? pid : childAbove(above, parent);
}

export const cgroupOf = (pid: number) => /^0::(.*)/m.exec(readFileSync(`/proc/${pid}/cgroup`, "utf8"))?.[1] ?? "";

/** The live processes that work in `dir`, found without vigil or cgroups. */
export function workingIn(dir: string): { pid: number; command: string }[] {
  return readdirSync("/proc").flatMap((entry) => {
    try {
      if (!/^\d+$/.test(entry) || readlinkSync(`/proc/${entry}/cwd`) !== dir) return [];
      return [{ pid: Number(entry), command: readFileSync(`/proc/${entry}/cmdline`, "utf8").replaceAll("\0", " ") }];
    } catch {
      return [];
    }
  });
}

/** A pair of FIFOs by which a test holds a command in its middle. */
export class Gate {
  readonly #fifos: Socket[];
  readonly #heard: () => Promise<string>;
  /** A script that says its pid, waits for `open`, and then says `passed` and prints `through`. */
  readonly script: string;

  constructor(path: string) {
    execFileSync("mkfifo", [`${path}.in`, `${path}.out`]);
    const open = (end: string, readable: boolean) =>
      new Socket({ fd: openSync(`${path}.${end}`, constants.O_RDWR | constants.O_NONBLOCK), readable });
    const out = open("out", true);
    this.#fifos = [open("in", false), out];
    this.#heard = lineReader(out);
    this.script = `#!/bin/sh\necho $$ > ${path}.out; read _ < ${path}.in; echo passed > ${path}.out; echo through\n`;
  }

  /** The pid of the command, once it waits. It fails if `starter` ends first. */
  async reached(starter?: Job): Promise<number> {
    const early = starter?.closed.then(
      (status) => `it ended first, with ${status}: ${starter.stdout}${starter.stderr}`,
    );
    const line = await Promise.race([this.#heard(), ...(early ? [early] : [])]);
    assert.match(line, /^\d+$/);
    return Number(line);
  }

  /** Lets the command go on, which also shows that it was alive. */
  async open(): Promise<void> {
    this.#fifos[0]?.write("\n");
    assert.equal(await this.#heard(), "passed");
  }

  close(): void {
    for (const fifo of this.#fifos) fifo.destroy();
  }
}
