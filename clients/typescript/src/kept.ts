/** Agents that are taken back in mid-conversation. `vigil wrap --keep` knows their protocols; this only starts it. */

import { type ChildProcessWithoutNullStreams, spawn } from "node:child_process";
import { once } from "node:events";
import type { Readable } from "node:stream";
import { text } from "node:stream/consumers";
import { VigilError } from "./errors.js";
import { argv, type ChildOptions, duration } from "./options.js";
import type { Launch, Run } from "./types.js";

const FLAGS = [
  "grace",
  "idle_timeout",
  "activity_timeout",
  "memory",
  "cpus",
  "pids",
  "log_max",
  "isolate_signals",
  "parent",
] as const;

export interface KeepOptions extends ChildOptions, Pick<Launch, (typeof FLAGS)[number] | "labels"> {
  /** By this the agent is found again. */
  name: string;
  /** How long the agent waits for its next driver: milliseconds, or a duration such as `1h`. */
  keep_for?: number | string;
  /** The default is to tell from its first messages. */
  protocol?: "auto" | "claude" | "codex" | "acp" | "bytes";
}

/** A real `ChildProcess`, whose streams and status are the agent's. Its `pid` is that of `vigil wrap`. */
export interface KeptProcess extends ChildProcessWithoutNullStreams {
  /** The run, as it was when this driver got it. */
  readonly run: Promise<Run>;
  /** Whether it was there already. */
  readonly takenOver: Promise<boolean>;
  /** Lets go, and leaves the agent for the next `spawnOrTakeOver`. */
  detach(): Promise<void>;
}

/** `vigil` is the command line that reaches the daemon. */
export function keep(vigil: string[], command: string, args: readonly string[], options: KeepOptions): KeptProcess {
  const { name, labels = {}, protocol, cwd, env, signal, killSignal } = options;
  const fields = {
    name,
    protocol,
    keep_for: duration(options.keep_for),
    timeout: duration(options.timeout),
    ...Object.fromEntries(FLAGS.map((field) => [field, options[field]])),
  };
  const flags = Object.entries(fields)
    .filter(([, value]) => (value ?? false) !== false)
    .map(([field, value]: [string, unknown]) => `--${field.replaceAll("_", "-")}${value === true ? "" : `=${value}`}`);
  flags.push(...Object.entries(labels).map(([key, value]) => `--label=${key}=${value}`));
  const [program = "", ...words] = [...vigil, "wrap", "--keep", "--report-fd=3", ...flags, "--"];
  const stdio = ["pipe", "pipe", "pipe", "pipe"] as const;
  const child = spawn(program, [...words, ...argv(command, args, options)], {
    cwd,
    env,
    signal,
    killSignal,
    stdio: [...stdio],
  });

  const report = text(child.stdio[3] as Readable).then((line): { run: Run; taken_over: boolean } => {
    if (line) return JSON.parse(line);
    throw new VigilError("launch_failed", `${name} was neither launched nor taken over; its stderr says why`);
  });
  const [run, takenOver] = [report.then(({ run }) => run), report.then(({ taken_over }) => taken_over)];
  // Whoever only wants a child hears of a failure from its exit.
  for (const promise of [run, takenOver]) promise.catch(() => {});
  const detach = async () => {
    // Closing stdout alone says so. Closing stdin would end the agent.
    child.stdout.destroy();
    if (child.exitCode === null && child.signalCode === null) await once(child, "exit");
  };
  return Object.assign(child, { run, takenOver, detach });
}
