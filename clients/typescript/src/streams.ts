/** A run's stdin and outputs as Node streams. */

import { Readable, Writable } from "node:stream";
import type { Api } from "./api.js";
import { isVigilError } from "./errors.js";
import type { Stream } from "./types.js";

/** What the streams of one process share. */
export interface Link {
  api: Api;
  /** The run's id, once it is launched. */
  run: Promise<string>;
  /** The number from a claim, or 0 for whoever launched the run. */
  writer: number;
  /** Aborted when the process is let go of. */
  signal: AbortSignal;
}

type Done = (error?: Error | null) => void;

/** The most bytes in one request. */
const WRITE_BYTES = 1 << 20;

function brokenPipe(cause: Error): Error {
  return Object.assign(new Error("write EPIPE", { cause }), { code: "EPIPE", errno: -32, syscall: "write" });
}

export class RunInput extends Writable {
  /** How many bytes the run has been given, by this driver and all before it. */
  offset: number;
  readonly #link: Link;

  constructor(link: Link, offset: number) {
    super();
    this.#link = link;
    this.offset = offset;
  }

  override _writev(chunks: { chunk: Buffer }[], done: Done): void {
    this.#send(Buffer.concat(chunks.map(({ chunk }) => chunk))).then(
      () => done(),
      (error) => done(isVigilError(error, "not_running") ? brokenPipe(error) : error),
    );
  }

  override _final(done: Done): void {
    this.#write(Buffer.alloc(0), true).then(
      () => done(),
      (error) => done(isVigilError(error, "not_running") ? null : error),
    );
  }

  async #send(bytes: Buffer): Promise<void> {
    for (let start = 0; start < bytes.length; start += WRITE_BYTES) {
      await this.#write(bytes.subarray(start, start + WRITE_BYTES), false);
    }
  }

  async #write(bytes: Buffer, close: boolean): Promise<void> {
    const { api, run, writer, signal } = this.#link;
    await api.write(await run, bytes, { offset: this.offset, close, writer, signal });
    this.offset += bytes.length;
  }
}

export class RunOutput extends Readable {
  /** The offset at which this driver began to read. */
  readonly start: number;
  readonly #link: Link;
  readonly #stream: Stream;
  #automatic: boolean;
  readonly #closed = new AbortController();
  #chunks: AsyncGenerator<Buffer, void> | undefined;
  #offset: number;
  #asked = false;

  constructor(link: Link, stream: Stream, start: number, automatic: boolean) {
    // With no read-ahead, `_read` is called only when the consumer asks for more.
    super({ highWaterMark: 0 });
    this.#link = link;
    this.#stream = stream;
    this.#automatic = automatic;
    this.start = start;
    this.#offset = start;
  }

  /** Whether anything has begun to read this stream. */
  get asked(): boolean {
    return this.#asked;
  }

  /** Says that the bytes before `offset` are dealt with: the log may drop them, and a successor begins after them. */
  async acknowledge(offset: number): Promise<void> {
    const { api, run, writer, signal } = this.#link;
    await api.taken(await run, { stream: this.#stream, offset, writer }, { signal });
  }

  override _read(): void {
    this.#asked = true;
    this.#next().then(
      (chunk) => this.push(chunk),
      (error) => this.destroy(error),
    );
  }

  override _destroy(error: Error | null, done: Done): void {
    this.#closed.abort();
    done(error);
  }

  async #next(): Promise<Buffer | null> {
    const { api, run } = this.#link;
    const query = { stream: this.#stream, offset: this.start, follow: true, peek: true };
    this.#chunks ??= api.output(await run, { ...query, signal: this.#closed.signal });
    if (this.#automatic && this.#offset > this.start) {
      await this.acknowledge(this.#offset).catch((error) => {
        if (!isVigilError(error, "superseded")) throw error;
        // It reads on as an onlooker.
        this.#automatic = false;
      });
    }
    const { value } = await this.#chunks.next();
    this.#offset += value?.length ?? 0;
    return value ?? null;
  }
}
