import { resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { Api } from "./api.js";
import { type ConnectOptions, commandLine } from "./connection.js";
import { type KeepOptions, type KeptProcess, keep } from "./kept.js";
import { argv, type ChildOptions, duration } from "./options.js";
import { type DriveOptions, VigilProcess } from "./process.js";
import type { Launch } from "./types.js";

type Stdio = "pipe" | "overlapped" | "ignore" | "inherit";
type Replaced = "command" | "cwd" | "env" | "clear_env" | "interactive" | "timeout";

/** The options of `child_process.spawn` that apply to a run, and those of a launch. */
export interface SpawnOptions
  extends DriveOptions,
    ChildOptions,
    Omit<Launch, Replaced | "foreground" | "in_place" | "acp" | "wrap" | "keep" | "queue" | "after" | "priority"> {
  /**
   * For all three streams, or for each. This process's own stream or its number means `inherit`. An `ignore`d output is
   * still logged.
   */
  stdio?: Stdio | (Stdio | number | { fd: number } | null | undefined)[];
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

type Given = { command: string; args?: readonly string[] };
type KeepArguments =
  | [command: KeepOptions & Given]
  | [command: string, options: KeepOptions]
  | [command: string, args: readonly string[], options: KeepOptions];
type SpawnArguments =
  | [command: Command]
  | [command: string, options?: SpawnOptions]
  | [command: string, args: readonly string[], options?: SpawnOptions];

function toCommand<Options>([command, second, third]: [string | Given, unknown?, unknown?]): Options & Given {
  const options = Array.isArray(second)
    ? { ...(third as object), args: second }
    : { ...(third as object), ...(second as object) };
  return (typeof command === "string" ? { ...options, command } : command) as Options & Given;
}

/** How long a child has after the `killSignal` of a time-out, before vigil stops it even if this program is gone. */
const LAST_RESORT_MS = 10_000;

function modes(stdio: SpawnOptions["stdio"]): Stdio[] {
  const given = Array.isArray(stdio) ? stdio : [stdio, stdio, stdio];
  return Array.from({ length: Math.max(given.length, 3) }, (_, fd) => {
    const mode = given[fd] ?? (fd < 3 ? "pipe" : "ignore");
    const name = (typeof mode === "object" ? mode.fd : mode) === fd ? "inherit" : mode;
    const known = fd < 3 ? (["pipe", "overlapped", "ignore", "inherit"] as const) : (["ignore"] as const);
    const found = known.find((one) => one === name);
    if (found) return found;
    throw new TypeError(`stdio[${fd}] cannot be given to a run, which has three streams: pipe, ignore or inherit`);
  });
}

/** Joins the streams that the caller left to this library. What befalls them is the child's affair, and no error. */
function connect(child: VigilProcess, [stdin, stdout, stderr]: Stdio[]): void {
  if (stdin === "inherit") process.stdin.pipe(child.stdin.on("error", () => {}));
  for (const [name, mode] of Object.entries({ stdout, stderr }) as ["stdout" | "stderr", Stdio][]) {
    if (mode === "ignore") child[name].on("error", () => {}).resume();
    if (mode !== "inherit") continue;
    const unread = () => {
      child.kill("SIGPIPE");
      setImmediate(() => child[name].resume());
    };
    process[name].on("error", unread);
    child[name].on("error", () => {}).pipe(process[name]);
    child[name].once("close", () => setImmediate(() => process[name].off("error", unread)));
  }
}

/** A client of one vigil daemon. */
export class Vigil extends Api {
  readonly #options: ConnectOptions;

  constructor(options: ConnectOptions = {}) {
    super(options);
    this.#options = options;
  }

  /**
   * As `child_process.spawn`, but the child is a run: it outlives this program, and nothing that it starts outlives
   * it. It is `lossless` unless you say otherwise, so output that nobody reads holds it back at the log cap.
   */
  spawn(...given: SpawnArguments): VigilProcess {
    const { command, args = [], cwd, env, shell, stdio, timeout, ...rest } = toCommand<SpawnOptions>(given);
    const { acknowledge, signal, killSignal, ...more } = rest;
    const { detached, serialization, windowsHide, windowsVerbatimArguments, ...launch } = more;
    const streams = modes(stdio);
    const variables = Object.entries(env ?? process.env).filter(([, value]) => value !== undefined);
    // vigil's own time-out always begins with TERM.
    const killAfter = killSignal && killSignal !== "SIGTERM" && typeof timeout === "number" ? timeout : 0;
    const run = this.launch({
      lossless: true,
      umask: process.umask(),
      ...launch,
      command: argv(command, args, { shell }),
      cwd: cwd instanceof URL ? fileURLToPath(cwd) : resolve(cwd ?? "."),
      env: Object.fromEntries(variables.map(([name, value]) => [name, String(value)])),
      clear_env: true,
      interactive: streams[0] !== "ignore",
      timeout: duration(killAfter > 0 ? killAfter + LAST_RESORT_MS : timeout),
    });
    const child = new VigilProcess(this, run, { acknowledge, signal, killSignal, killAfter });
    connect(child, streams);
    return child;
  }

  /**
   * Takes back the agent that is kept under `name`, or launches it, and returns at once as `child_process.spawn` does.
   * Either way, begin its protocol afresh.
   */
  spawnOrTakeOver(...given: KeepArguments): KeptProcess {
    const { command, args = [], ...options } = toCommand<KeepOptions>(given);
    if (!options.name) throw new TypeError("spawnOrTakeOver needs a name, by which the agent is found again");
    return keep(commandLine(this.#options), command, args, options);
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

/** `Vigil.spawnOrTakeOver` on the default daemon. */
export function spawnOrTakeOver(...given: KeepArguments): KeptProcess {
  return new Vigil().spawnOrTakeOver(...given);
}
