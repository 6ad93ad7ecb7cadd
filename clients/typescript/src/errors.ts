import type { Code } from "./types.js";

/** A refusal by the daemon, or `daemon_unreachable`, which says nothing about any run. */
export class VigilError<C extends Code = Code> extends Error {
  override readonly name = "VigilError";
  readonly code: C;
  /** With `launch_failed`, the id of the run that recorded it. */
  readonly run: string | undefined;

  constructor(code: C, message: string, options: { run?: string | null; cause?: unknown } = {}) {
    super(message, "cause" in options ? { cause: options.cause } : {});
    this.code = code;
    this.run = options.run ?? undefined;
  }
}

/** Whether `error` is vigil's and, if codes are given, has one of them. */
export function isVigilError<C extends Code = Code>(error: unknown, ...codes: C[]): error is VigilError<C> {
  return error instanceof VigilError && (codes.length === 0 || codes.includes(error.code));
}

/** Output that the log cap dropped before it was read. A `lossless` run never drops bytes that were not taken. */
export class OutputGapError extends Error {
  override readonly name = "OutputGapError";
  /** The first offset that is missing. */
  readonly from: number;
  /** The offset at which the output goes on. */
  readonly to: number;

  constructor(run: string, from: number, to: number) {
    super(`bytes ${from} to ${to} of ${run} are no longer in its log; read on from ${to}, or launch it as lossless`);
    this.from = from;
    this.to = to;
  }
}
