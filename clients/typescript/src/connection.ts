/** HTTP on the daemon's socket, across its deaths and upgrades. */

import { execFile } from "node:child_process";
import { once } from "node:events";
import { accessSync, constants, readFileSync } from "node:fs";
import { type IncomingMessage, request } from "node:http";
import { connect } from "node:net";
import { homedir } from "node:os";
import { dirname, isAbsolute, join, resolve } from "node:path";
import { text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import { promisify } from "node:util";
import { VigilError } from "./errors.js";
import type { Abortable, ErrorBody, Status } from "./types.js";

export interface ConnectOptions {
  /** The daemon's home. The default is the one that the `vigil` command would use. */
  home?: string;
  /** A socket to use instead, such as a forwarded one. Its daemon is never started. */
  socket?: string;
  /** Whether to start a missing daemon. The default is true, unless `VIGIL_NO_AUTOSTART` is 1. */
  autostart?: boolean;
  /** The program that starts it. The default is `vigil` on `PATH`. */
  binary?: string;
}

export interface Request extends Abortable {
  method: "GET" | "POST" | "DELETE";
  path: string;
  query?: Record<string, string | number | boolean | string[] | null | undefined>;
  headers?: Record<string, string>;
  body?: object;
  /**
   * What to do when the connection breaks. `never`: fail, as it may have been carried out. `safe`: send it again for
   * a while. `follow`: send it again for as long as vigil is there, without undoing somebody's `daemon stop`.
   */
  retry: "never" | "safe" | "follow";
  /** Whether it has the keeper launch something. An idle keeper that would spoil the run is then replaced first. */
  launches?: boolean;
  /** For a command: the `Vigil-Repeat` of its next attempt, once one may have reached a daemon. */
  repeat?: { header?: "1" | "answered" };
}

/** How long an ordinary request waits for a daemon that was there before. */
const PATIENCE_MS = 10_000;

/** The delays between attempts, which double up to a second. */
export class Backoff {
  #delay = 10;

  async pause(signal?: AbortSignal): Promise<void> {
    await setTimeout(this.#delay, undefined, { signal });
    this.#delay = Math.min(this.#delay * 2, 1000);
  }
}

const errno = (error: unknown) => (error as NodeJS.ErrnoException).code;

/** Whether a connection was made and then lost. */
export const isBroken = (error: unknown) =>
  ["ECONNRESET", "EPIPE", "ERR_STREAM_PREMATURE_CLOSE"].includes(errno(error) ?? "");

function withDefaults(options: ConnectOptions): ConnectOptions {
  const socket = options.socket ?? (options.home ? undefined : process.env.VIGIL_SOCKET || undefined);
  return { ...options, socket, autostart: options.autostart ?? process.env.VIGIL_NO_AUTOSTART !== "1" };
}

function defaultHome(): string {
  const state = process.env.XDG_STATE_HOME ?? "";
  return join(isAbsolute(state) ? state : join(homedir(), ".local/state"), "vigil");
}

const isInRun = () => readFileSync("/proc/self/cgroup", "utf8").includes("/agents/r_");

function isExecutable(path: string): boolean {
  try {
    accessSync(path, constants.X_OK);
    return true;
  } catch {
    return false;
  }
}

/** The first words of a `vigil` command that reaches this daemon, whatever its own environment and directory are. */
export function commandLine(options: ConnectOptions): string[] {
  const { socket, autostart, home: given, binary = "vigil" } = withDefaults(options);
  const places = binary.includes("/") ? ["."] : (process.env.PATH ?? "").split(":");
  const program = places.map((place) => resolve(place, binary)).find(isExecutable) ?? binary;
  if (socket) return ["/usr/bin/env", `VIGIL_SOCKET=${resolve(socket)}`, program, "--host="];
  const home = given || process.env.VIGIL_HOME || (isInRun() ? undefined : defaultHome());
  const start = autostart ? [] : ["/usr/bin/env", "VIGIL_NO_AUTOSTART=1"];
  return [...start, program, "--host=", ...(home ? [`--home=${resolve(home)}`] : [])];
}

export class Connection {
  readonly #options: ConnectOptions;
  #socket: Promise<string> | undefined;
  #starting: Promise<unknown> | undefined;
  #reached = false;

  constructor(options: ConnectOptions) {
    this.#options = withDefaults(options);
  }

  /** The JSON of a successful answer. */
  async json<T>(call: Request, read = async (answer: IncomingMessage) => JSON.parse(await text(answer))): Promise<T> {
    if (call.launches && this.#options.autostart && !this.#options.socket) {
      try {
        return await this.send({ ...call, headers: { ...call.headers, "vigil-renew": "1" } }, read);
      } catch (error) {
        if (errno(error) !== "keeper_unfit" || !this.#socket) throw error;
        await this.#start(await this.#socket);
      }
    }
    return this.send(call, read);
  }

  /** What `read` makes of a successful answer. If the connection breaks while it reads, it is called again. */
  async send<T>(call: Request, read: (response: IncomingMessage) => T | Promise<T>): Promise<T> {
    this.#socket ??= this.#findSocket();
    const socket = await this.#socket;
    const backoff = new Backoff();
    let deadline: number | undefined;
    for (;;) {
      try {
        const response = await exchange(socket, call);
        this.#reached = true;
        if ((response.statusCode ?? 500) >= 300) throw refusal(response, await text(response));
        return await read(response);
      } catch (error) {
        call.signal?.throwIfAborted();
        if (call.repeat && (isBroken(error) || errno(error) === "daemon_unreachable")) call.repeat.header ??= "1";
        await this.#recover(error, call, socket);
        deadline ??= performance.now() + PATIENCE_MS;
        if (call.retry !== "follow" && performance.now() > deadline) throw unreachable(socket, error);
      }
      await backoff.pause(call.signal);
    }
  }

  /** Returns if the request should be sent again, having started a daemon where that helps. */
  async #recover(error: unknown, call: Request, socket: string): Promise<void> {
    const code = errno(error);
    // A launch follows only once it has been sent. Until then it may start the daemon that somebody stopped.
    const follows = call.retry === "follow" && (!call.launches || call.repeat?.header);
    if (isBroken(error) || code === "daemon_unreachable") {
      if (call.retry === "never") throw unreachable(socket, error);
    } else if (code === "EACCES") {
      throw new VigilError("forbidden", `${socket} belongs to another user`, { cause: error });
    } else if (code === "ENOENT" && follows && this.#reached) {
      // A daemon that stops on purpose removes its socket. With the keeper gone too, nothing is left to follow.
      if (!this.#options.socket && !(await answers(join(dirname(socket), "keeper.sock"))))
        throw unreachable(socket, error);
    } else if (code === "ENOENT" || code === "ECONNREFUSED") {
      if (this.#options.autostart && !this.#options.socket) await this.#start(socket);
      else if (!this.#reached) throw unreachable(socket, error);
    } else if (code !== "EAGAIN") {
      throw error;
    }
  }

  async #start(socket: string): Promise<void> {
    this.#starting ??= this.#vigil(["daemon", "start"], dirname(socket)).finally(() => {
      this.#starting = undefined;
    });
    await this.#starting.catch((error) => {
      if (!this.#reached) throw unreachable(socket, error);
    });
  }

  #vigil(args: string[], home = "") {
    const env = { ...process.env, VIGIL_HOME: home, VIGIL_HOST: "", VIGIL_SOCKET: "", VIGIL_ON_DEMAND: "1" };
    return promisify(execFile)(this.#options.binary ?? "vigil", args, { env });
  }

  async #findSocket(): Promise<string> {
    if (this.#options.socket) return this.#options.socket;
    const home = this.#options.home || process.env.VIGIL_HOME || (await this.#enclosingHome());
    return resolve(home ?? defaultHome(), "vigil.sock");
  }

  /** A run's cgroup names its home in an extended attribute, which Node cannot read. */
  async #enclosingHome(): Promise<string | undefined> {
    try {
      if (!isInRun()) return undefined;
      const { home }: Status = JSON.parse((await this.#vigil(["daemon", "status", "--json"])).stdout);
      return typeof home === "string" ? home : undefined;
    } catch {
      return undefined;
    }
  }
}

/** Each request has a connection of its own, so none meets one that a dead daemon left. */
function exchange(socketPath: string, { method, path, query = {}, body, headers, repeat, signal }: Request) {
  const pairs = Object.entries(query).flatMap(([name, values]) =>
    [values ?? []].flat().map((value) => `${name}=${encodeURIComponent(value)}`),
  );
  const raw = body instanceof Uint8Array;
  return new Promise<IncomingMessage>((resolve, reject) => {
    request({
      socketPath,
      method,
      path: pairs.length > 0 ? `${path}?${pairs.join("&")}` : path,
      headers: {
        ...(body && { "content-type": raw ? "application/octet-stream" : "application/json" }),
        ...headers,
        ...(repeat?.header && { "vigil-repeat": repeat.header }),
      },
      agent: false,
      signal,
    })
      .on("response", resolve)
      .on("error", reject)
      .end(raw ? body : JSON.stringify(body));
  });
}

function refusal(response: IncomingMessage, body: string): VigilError {
  try {
    const { error }: ErrorBody = JSON.parse(body);
    return new VigilError(error.code, error.message, { run: error.run });
  } catch {
    return new VigilError("internal", `the socket answered ${response.statusCode}, and not as vigil does: ${body}`);
  }
}

function unreachable(socket: string, cause: unknown): VigilError {
  const why = cause instanceof Error ? cause.message.trim() : String(cause);
  return new VigilError("daemon_unreachable", `no daemon answered on ${socket} (${why}); see \`vigil doctor\``, {
    cause,
  });
}

async function answers(path: string): Promise<boolean> {
  const socket = connect(path);
  try {
    await once(socket, "connect");
    return true;
  } catch {
    return false;
  } finally {
    socket.destroy();
  }
}
