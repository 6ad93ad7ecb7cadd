/** The options of `child_process.spawn`, in vigil's terms. */

export interface ChildOptions {
  /** The default is this process's. */
  cwd?: string | URL;
  /** The whole environment. The default is this process's. */
  env?: NodeJS.ProcessEnv;
  /** Run the command and its arguments, joined by spaces, in `/bin/sh` or in this shell. */
  shell?: boolean | string;
  /** Stop the run after this many milliseconds, or a duration such as `2h`. */
  timeout?: number | string;
  /** Aborting sends `killSignal`, and emits `error`. */
  signal?: AbortSignal;
  /** The default is SIGTERM. */
  killSignal?: NodeJS.Signals | number;
  /** No effect: a run always has a session of its own. */
  detached?: boolean;
  /** No effect: there is no IPC channel. */
  serialization?: "json" | "advanced";
  /** No effect on Linux. */
  windowsHide?: boolean;
  /** No effect on Linux. */
  windowsVerbatimArguments?: boolean;
}

export function argv(command: string, args: readonly string[], { shell }: ChildOptions): string[] {
  return shell ? [shell === true ? "/bin/sh" : shell, "-c", [command, ...args].join(" ")] : [command, ...args];
}

/** A number is milliseconds, and 0 is none. */
export function duration(given: number | string | undefined): string | undefined {
  return typeof given === "number" ? (given > 0 ? `${Math.ceil(given)}ms` : undefined) : given;
}
