/** A run in the shape of a `ChildProcess`. */

import { EventEmitter } from "node:events";
import { finished } from "node:stream/promises";
import type { Api } from "./api.js";
import { isVigilError } from "./errors.js";
import { type Link, RunInput, RunOutput } from "./streams.js";
import type { Claim, Run, Stop } from "./types.js";

export interface DriveOptions {
  /**
   * When output counts as taken. With `auto`, the default, that is once its reader asks for more. With `manual` it is
   * when you call `stdout.acknowledge(offset)` or `stderr.acknowledge(offset)`, for instance after storing what you made of it.
   */
  acknowledge?: "auto" | "manual";
  /** Aborting sends `killSignal`, and emits `error`. */
  signal?: AbortSignal;
  /** The default is SIGTERM. */
  killSignal?: NodeJS.Signals | number;
}

type Ending = [code: number | null, signal: NodeJS.Signals | null];

interface Events {
  /** The command was executed. */
  spawn: [];
  /** The main process ended. Both values are null if its status is lost. */
  exit: Ending;
  /** Its whole tree has ended, and so has each output that was being read. */
  close: Ending;
  error: [Error];
}

export class VigilProcess extends EventEmitter<Events> {
  readonly stdin: RunInput;
  readonly stdout: RunOutput;
  readonly stderr: RunOutput;
  /** The run, as it was when this driver got it. */
  readonly run: Promise<Run>;
  /** Set from `spawn` on. */
  pid: number | undefined;
  exitCode: number | null = null;
  signalCode: NodeJS.Signals | null = null;
  /** Whether `kill` was called while it ran, or it timed out. */
  killed = false;
  readonly #link: Link;
  readonly #detached = new AbortController();
  #exited = false;

  /** Use `Vigil.spawn` or `Vigil.takeOver`. */
  constructor(api: Api, run: Promise<Run>, options: DriveOptions & { killAfter?: number }, claim?: Claim) {
    super();
    this.run = run;
    // A failed launch is reported once, by `error`. The streams only end.
    const id = new Promise<string>((resolve) => run.then(({ id }) => resolve(id), noop));
    this.#link = { api, run: id, writer: claim?.writer ?? 0, signal: this.#detached.signal };
    const automatic = options.acknowledge !== "manual";
    this.stdin = new RunInput(this.#link, claim?.input_bytes ?? 0);
    this.stdout = new RunOutput(this.#link, "stdout", claim?.stdout_taken ?? 0, automatic);
    this.stderr = new RunOutput(this.#link, "stderr", claim?.stderr_taken ?? 0, automatic);
    this.#follow().catch((error) => this.#fail(error));
    if (options.signal) this.#killOnAbort(options.signal, options.killSignal);
    if (options.killAfter) this.#killAfter(options.killAfter, options.killSignal);
  }

  /** Signals the main process. When that ends, vigil ends the rest of the tree. */
  kill(signal: NodeJS.Signals | number = "SIGTERM"): boolean {
    if (this.#exited) return false;
    if (signal === 0) return true;
    this.killed = true;
    this.#link.run
      .then((id) => this.#link.api.kill(id, { signal: String(signal) }))
      .catch((error) => isVigilError(error, "not_running") || this.#later(() => this.emit("error", error)));
    return true;
  }

  /** Ends the whole tree: TERM, the grace, then KILL. */
  async stop(stop?: Stop): Promise<Run> {
    return this.#link.api.stop((await this.run).id, stop);
  }

  /** Lets go, so that this program can exit. The run goes on with its stdin open, for `takeOver`. */
  detach(): void {
    for (const stream of [this.stdin, this.stdout, this.stderr]) stream.destroy();
    this.#detached.abort();
  }

  async #follow(): Promise<void> {
    const { api, signal } = this.#link;
    const { id, pid } = await this.run;
    this.pid = pid ?? undefined;
    this.#later(() => this.emit("spawn"));
    const ended = await api.wait(id, { until: "main", signal });
    this.#later(() => {
      this.#exited = true;
      this.killed ||= ended.cause === "timeout";
      this.exitCode = ended.exit_code;
      this.signalCode = ended.signal as NodeJS.Signals | null;
      this.stdin.destroy();
      this.emit("exit", this.exitCode, this.signalCode);
    });
    await api.wait(id, { signal });
    await Promise.allSettled([this.stdout, this.stderr].filter(({ asked }) => asked).map((output) => finished(output)));
    this.#later(() => this.emit("close", this.exitCode, this.signalCode));
  }

  #fail(error: Error): void {
    this.#later(() => {
      this.#exited = true;
      this.stdin.destroy();
      // Once there is a run, its outputs end or fail by themselves.
      this.run.catch(() => [this.stdout, this.stderr].map((output) => output.push(null)));
      this.emit("error", error);
      this.emit("close", this.exitCode, this.signalCode);
    });
  }

  /** Outside any promise, so that a listener's exception is an uncaught one, and its caller has had time to listen. */
  #later(emit: () => void): void {
    setImmediate(() => this.#detached.signal.aborted || emit());
  }

  #killAfter(milliseconds: number, killSignal?: NodeJS.Signals | number): void {
    const timer = setTimeout(() => this.kill(killSignal), milliseconds).unref();
    this.once("close", () => clearTimeout(timer));
  }

  #killOnAbort(signal: AbortSignal, killSignal?: NodeJS.Signals | number): void {
    const abort = () => {
      const error = new Error("The operation was aborted", { cause: signal.reason });
      Object.assign(error, { name: "AbortError", code: "ABORT_ERR" });
      if (this.kill(killSignal)) this.#later(() => this.emit("error", error));
    };
    if (signal.aborted) abort();
    else signal.addEventListener("abort", abort, { once: true, signal: this.#detached.signal });
    this.once("close", () => signal.removeEventListener("abort", abort));
  }
}

function noop(): void {}
