import { resolve } from "node:path";
import { Api } from "./api.js";
import { type DriveOptions, VigilProcess } from "./process.js";
import type { Launch } from "./types.js";

type Stdio = "pipe" | "ignore" | "inherit";
type Replaced = "command" | "cwd" | "env" | "clear_env" | "interactive" | "timeout";

/** The options of `child_process.spawn` that apply to a run, and those of a launch. */
export interface SpawnOptions extends DriveOptions, Omit<Launch, Replaced | "foreground" | "in_place" | "acp"> {
  /** The default is this process's. */
  cwd?: string;
  /** The whole environment. The default is this process's. */
  env?: NodeJS.ProcessEnv;
  /** For all three streams, or for each. An `ignore`d output is still logged. */
  stdio?: Stdio | Stdio[];
  /** Stop the run after this many milliseconds, or a duration such as `2h`. */
  timeout?: number | string;
}

/** A command with its options, as the Claude Agent SDK hands it to `spawnClaudeCodeProcess`. */
export interface Command extends SpawnOptions {
  command: string;
  args?: readonly string[];
}

export interface TakeOverOptions extends DriveOptions {
  /** Where to go on reading stdout, if you stored that yourself. The default is the first byte not taken. */
  stdoutOffset?: number;
  /** The same for stderr. */
  stderrOffset?: number;
}

type SpawnArguments =
  | [command: Command]
  | [command: string, options?: SpawnOptions]
  | [command: string, args: readonly string[], options?: SpawnOptions];

function toCommand([command, second, third]: SpawnArguments): Command {
  if (typeof command !== "string") return command;
  return Array.isArray(second)
    ? { ...third, command, args: second }
    : { ...third, ...(second as SpawnOptions), command };
}

/** A client of one vigil daemon. */
export class Vigil extends Api {
  /**
   * As `child_process.spawn`, but the child is a run: it outlives this program, and nothing that it starts outlives
   * it. It is `lossless` unless you say otherwise, so output that nobody reads holds it back at the log cap.
   */
  spawn(...given: SpawnArguments): VigilProcess {
    const { command, args = [], cwd = ".", env = process.env, stdio, timeout, ...rest } = toCommand(given);
    const { acknowledge, signal, killSignal, ...launch } = rest;
    const [stdin, stdout, stderr] = Array.isArray(stdio) ? stdio : [stdio, stdio, stdio];
    const variables = Object.entries(env).filter(([, value]) => value !== undefined);
    const run = this.launch({
      lossless: true,
      umask: process.umask(),
      ...launch,
      command: [command, ...args],
      cwd: resolve(cwd),
      env: Object.fromEntries(variables.map(([name, value]) => [name, String(value)])),
      clear_env: true,
      interactive: stdin !== "ignore",
      timeout: typeof timeout === "number" ? (timeout > 0 ? `${Math.ceil(timeout)}ms` : undefined) : timeout,
    });
    const child = new VigilProcess(this, run, { acknowledge, signal, killSignal });
    if (stdin === "inherit") process.stdin.pipe(child.stdin);
    for (const [name, mode] of Object.entries({ stdout, stderr }) as ["stdout" | "stderr", Stdio?][]) {
      if (mode === "inherit") child[name].pipe(process[name]);
      if (mode === "ignore") child[name].resume();
    }
    return child;
  }

  /** Takes up a run's streams where its last driver left them, whose writes then fail as `superseded`. */
  async takeOver(ref: string, { stdoutOffset, stderrOffset, ...options }: TakeOverOptions = {}): Promise<VigilProcess> {
    const run = await this.inspect(ref);
    const claim = await this.claim(run.id);
    claim.stdout_taken = stdoutOffset ?? claim.stdout_taken;
    claim.stderr_taken = stderrOffset ?? claim.stderr_taken;
    return new VigilProcess(this, Promise.resolve(run), options, claim);
  }
}

/** `Vigil.spawn` on the default daemon. It can be given as it is for `spawnClaudeCodeProcess`. */
export function spawn(...given: SpawnArguments): VigilProcess {
  return new Vigil().spawn(...given);
}
