/** One method for each route. */

import { randomUUID } from "node:crypto";
import type { Readable } from "node:stream";
import { text } from "node:stream/consumers";
import { finished } from "node:stream/promises";
import { Backoff, Connection, type ConnectOptions, isBroken, type Request } from "./connection.js";
import { isVigilError, OutputGapError, VigilError } from "./errors.js";
import type * as T from "./types.js";

export interface EventOptions extends T.Abortable, T.EventFilter {
  /** Give the events after this `seq`, cursor or event. The default is every event that is kept. */
  since?: number | string | Pick<T.Event, "epoch" | "seq">;
  /** With false, end at the newest event. */
  follow?: boolean;
}

export interface LaunchOptions extends T.Abortable {
  /** A repeated key returns the run that the first request made. The default is a new one. */
  idempotencyKey?: string;
}

const runPath = (ref: string, rest = "") => `/v1/runs/${encodeURIComponent(ref)}${rest}`;
const itemPath = (id: string, rest = "") => `/v1/items/${encodeURIComponent(id)}${rest}`;
const taskPath = (ref: string, rest = "") => `/v1/tasks/${encodeURIComponent(ref)}${rest}`;
const queuePath = (name: string, rest = "") => `/v1/queues/${encodeURIComponent(name)}${rest}`;
const cursorOf = (since: EventOptions["since"]) => (typeof since === "object" ? `${since.epoch}:${since.seq}` : since);

const once = ({ idempotencyKey = randomUUID(), signal }: LaunchOptions) => ({
  headers: { "idempotency-key": idempotencyKey },
  signal,
  launches: true,
});

const LIVE: T.State[] = ["starting", "running", "paused", "lingering", "stopping"];

/** Whether the run can still change. */
export const isLive = (run: T.Run): boolean => LIVE.includes(run.state);

/** A `ref` is an agent's name, a run's id, or `@self`. */
export class Api {
  readonly #connection: Connection;

  /** Nothing is connected or started before the first call. */
  constructor(options: ConnectOptions = {}) {
    this.#connection = new Connection(options);
  }

  #get<A>(path: string, more: Partial<Request> = {}): Promise<A> {
    return this.#connection.json({ method: "GET", path, retry: "safe", ...more });
  }

  #post<A>(path: string, body?: object, more: Partial<Request> = {}): Promise<A> {
    return this.#connection.json({ method: "POST", path, body, retry: "safe", ...more });
  }

  status(): Promise<T.Status> {
    return this.#get("/v1/daemon");
  }

  /** Launches a detached run, exactly once, and returns when it has been executed. */
  async launch(launch: T.Launch, options: LaunchOptions = {}): Promise<T.Run> {
    if (launch.queue || launch.after?.length || typeof launch.priority === "number") {
      throw new VigilError("invalid", "queue, after and priority make a task and not a run; use enqueue");
    }
    return this.#post("/v1/runs", launch, once(options));
  }

  /** Runs a command to its end, at most once, and leaves no record. Aborting, or this program's death, ends it. */
  command(command: T.CommandRequest, { signal }: T.Abortable = {}): Promise<T.Finished> {
    const repeat: Request["repeat"] = {};
    const call: Request = {
      method: "POST",
      path: "/v1/commands",
      body: command,
      retry: "follow",
      repeat,
      ...once({ signal }),
    };
    const read = async (answer: Readable) => {
      const chunks: Buffer[] = [];
      const whole = () => JSON.parse(String(Buffer.concat(chunks)));
      try {
        // An iterator would drop what it had buffered when the connection breaks.
        await finished(answer.on("data", (chunk) => chunks.push(chunk)));
        return whole();
      } catch (error) {
        signal?.throwIfAborted();
        // The daemon deletes the run only once its JSON is whole. Until then the next one has it too.
        repeat.header = "answered";
        return Promise.resolve()
          .then(whole)
          .catch(() => Promise.reject(error));
      }
    };
    return this.#connection.json(call, read);
  }

  /** A new run of an ended agent: with `resume`, in its last conversation. */
  start(ref: string, { env, unset_env, resume, ...options }: LaunchOptions & T.Start = {}): Promise<T.Run> {
    return this.#post(runPath(ref, "/start"), { env, unset_env, resume }, once(options));
  }

  restart(ref: string, relaunch: T.Relaunch = {}): Promise<T.Run> {
    return this.#post(runPath(ref, "/restart"), relaunch, { retry: "never", launches: true });
  }

  /** Records a process that vigil did not launch. */
  track(track: T.Track): Promise<T.Run> {
    return this.#post("/v1/tracked", track);
  }

  async runs(filter: T.RunFilter = {}): Promise<T.Run[]> {
    return (await this.snapshot(filter)).runs;
  }

  /** The runs, and the cursor from which `events` gives every later change. */
  snapshot(filter: T.RunFilter = {}): Promise<{ runs: T.Run[]; cursor: string }> {
    return this.#connection.send({ method: "GET", path: "/v1/runs", query: filter, retry: "safe" }, async (answer) => ({
      runs: JSON.parse(await text(answer)),
      cursor: `${answer.headers["vigil-epoch"]}:${answer.headers["vigil-seq"]}`,
    }));
  }

  inspect(ref: string): Promise<T.Run> {
    return this.#get(runPath(ref));
  }

  history(ref: string): Promise<T.Run[]> {
    return this.#get(runPath(ref, "/history"));
  }

  /** The runs of every agent. */
  allHistory(filter: T.HistoryFilter = {}): Promise<T.Run[]> {
    return this.#get("/v1/history", { query: filter });
  }

  /** The cursor of the events after a time, or after a duration ago such as `1h`. */
  async cursor(since = "now"): Promise<string> {
    return (await this.#get<{ cursor: string }>("/v1/events/cursor", { query: { since } })).cursor;
  }

  /** A name may mean a later run by the time that a request is repeated. */
  async #pinned(ref: string, rest: string): Promise<string> {
    if (/^r_[0-9a-f]{16}$/.test(ref)) return runPath(ref, rest);
    const orTask = (error: unknown) => (isVigilError(error, "queued") ? this.task(ref) : Promise.reject(error));
    return runPath((await this.inspect(ref).catch(orTask)).id, rest);
  }

  async wait(ref: string, { signal, ...query }: T.WaitQuery & T.Abortable = {}): Promise<T.Run> {
    const path = query.until === "final" ? runPath(ref, "/wait") : await this.#pinned(ref, "/wait");
    return this.#get(path, { query, signal, retry: "follow" });
  }

  /** Ends the run's whole tree, and returns when it is empty. With `turn`, ends only what its open turn started. */
  async stop(ref: string, stop: T.Stop = {}): Promise<T.Run> {
    // By the time of a repeat, another turn may be open.
    return this.#post(await this.#pinned(ref, "/stop"), stop, { retry: stop.turn ? "never" : "safe" });
  }

  /** Ends an idle agent's processes, and keeps its conversation for `start` with `resume`. */
  async hibernate(ref: string, hibernate: T.Hibernate = {}): Promise<T.Run> {
    return this.#post(await this.#pinned(ref, "/hibernate"), hibernate);
  }

  /** Says which conversation the run's agent is in, as its hooks would. */
  reportSession(ref: string, session: T.Session): Promise<T.Run> {
    return this.#post(runPath(ref, "/session"), session);
  }

  /** Signals the main process. Without a signal, stops the run with no grace. */
  kill(ref: string, kill: T.Kill = {}): Promise<T.Run> {
    return this.#post(runPath(ref, "/kill"), kill, { retry: "never" });
  }

  pause(ref: string): Promise<T.Run> {
    return this.#post(runPath(ref, "/pause"));
  }

  resume(ref: string): Promise<T.Run> {
    return this.#post(runPath(ref, "/resume"));
  }

  archive(ref: string): Promise<T.Run> {
    return this.#post(runPath(ref, "/archive"));
  }

  /** Labels that it does not name stay, and the agent's next runs keep them all. */
  relabel(ref: string, changes: T.LabelChanges): Promise<T.Run> {
    return this.#post(runPath(ref, "/labels"), changes);
  }

  heartbeat(ref = "@self"): Promise<T.Run> {
    return this.#post(runPath(ref, "/heartbeat"));
  }

  remove(ref: string): Promise<T.Pruned> {
    return this.#connection.json({ method: "DELETE", path: runPath(ref), retry: "never" });
  }

  prune(prune: T.Prune = {}): Promise<T.Pruned> {
    return this.#post("/v1/prune", prune, { retry: "never" });
  }

  /** Adds a task, exactly once: a launch that waits for a slot in its `queue`, and for what it is `after`. */
  enqueue(launch: T.Launch, options: LaunchOptions = {}): Promise<T.Task> {
    return this.#post("/v1/tasks", launch, once(options));
  }

  tasks(filter: T.TaskFilter = {}): Promise<T.Task[]> {
    return this.#get("/v1/tasks", { query: filter });
  }

  task(ref: string): Promise<T.Task> {
    return this.#get(taskPath(ref));
  }

  /** The task, once it is cancelled or has its result. With `started`, its start is enough. */
  async waitTask(ref: string, { signal, ...query }: T.WaitTaskQuery & T.Abortable = {}): Promise<T.Task> {
    return this.#get(taskPath((await this.task(ref)).id, "/wait"), { query, signal, retry: "follow" });
  }

  async cancelTask(ref: string, cancel: T.Cancel = {}): Promise<T.Task> {
    return this.#post(taskPath((await this.task(ref)).id, "/cancel"), cancel);
  }

  /** Queues it again, with what was cancelled for its sake. */
  retryTask(ref: string): Promise<T.Affected> {
    return this.#post(taskPath(ref, "/retry"), undefined, { retry: "never" });
  }

  queues(): Promise<T.Queue[]> {
    return this.#get("/v1/queues");
  }

  queue(name: string): Promise<T.Queue> {
    return this.#get(queuePath(name));
  }

  setQueue(name: string, changes: T.QueueChanges): Promise<T.Queue> {
    return this.#post(queuePath(name), changes);
  }

  /** The queue, once nothing of it is queued or live. */
  waitQueue(name: string, { signal, ...query }: T.WaitLimit & T.Abortable = {}): Promise<T.Queue> {
    return this.#get(queuePath(name, "/wait"), { query, signal, retry: "follow" });
  }

  retryQueue(name: string, requeue: T.Requeue = {}): Promise<T.Affected> {
    return this.#post(queuePath(name, "/retry"), requeue, { retry: "never" });
  }

  cancelQueue(name: string, cancel: T.Cancel = {}): Promise<T.Affected> {
    return this.#post(queuePath(name, "/cancel"), cancel);
  }

  /** Forgets its finished tasks. */
  clearQueue(name: string): Promise<T.Affected> {
    return this.#post(queuePath(name, "/clear"));
  }

  removeQueue(name: string): Promise<T.Affected> {
    return this.#connection.json({ method: "DELETE", path: queuePath(name), retry: "never" });
  }

  /** With a `key`, this is repeated if the daemon dies meanwhile. */
  openItem(ref: string, item: T.OpenItem): Promise<T.Item> {
    return this.#post(runPath(ref, "/items"), item, { retry: item.key ? "safe" : "never" });
  }

  beginItem(id: string): Promise<T.Item> {
    return this.#post(itemPath(id, "/begin"));
  }

  endItem(id: string, end: T.EndItem = {}): Promise<T.Item> {
    return this.#post(itemPath(id, "/end"), end);
  }

  allow(id: string, answer: T.Answer = {}): Promise<T.Item> {
    return this.#post(itemPath(id, "/allow"), answer, { retry: "never" });
  }

  deny(id: string, answer: T.Answer = {}): Promise<T.Item> {
    return this.#post(itemPath(id, "/deny"), answer, { retry: "never" });
  }

  item(id: string): Promise<T.Item> {
    return this.#get(itemPath(id));
  }

  items(filter: T.ItemFilter = {}): Promise<T.Item[]> {
    return this.#get("/v1/items", { query: filter });
  }

  /** The item, once it has closed. */
  waitItem(id: string, { signal, ...query }: T.WaitLimit & T.Abortable = {}): Promise<T.Item> {
    return this.#get(itemPath(id, "/wait"), { query, signal, retry: "follow" });
  }

  /** Makes this caller the only one whose writes to the run are taken. */
  claim(ref: string): Promise<T.Claim> {
    return this.#post(runPath(ref, "/claim"));
  }

  /** With an `offset`, the bytes are written exactly once, whatever becomes of the daemon. */
  write(ref: string, bytes: Uint8Array, { signal, ...query }: T.InputQuery & T.Abortable = {}): Promise<T.Written> {
    const retry = typeof query.offset === "number" ? "follow" : "never";
    return this.#post(runPath(ref, "/input"), bytes, { query, signal, retry });
  }

  /** Lets a lossless run's log drop what is before `offset`. */
  async taken(ref: string, taken: T.Taken, { signal }: T.Abortable = {}): Promise<void> {
    const path = runPath(ref, "/output/taken");
    await this.#connection.send({ method: "POST", path, body: taken, signal, retry: "follow" }, text);
  }

  /** A run's output with no gap or repeat, or else an `OutputGapError`. */
  async *output(ref: string, { signal, ...query }: T.OutputQuery & T.Abortable = {}): AsyncGenerator<Buffer, void> {
    const path = await this.#pinned(ref, "/output");
    const retry = query.follow ? "follow" : "safe";
    for (let backoff = new Backoff(); ; ) {
      const answer = await this.#connection.send({ method: "GET", path, query, signal, retry }, (answer) => answer);
      const first = Number(answer.headers["vigil-offset"]);
      try {
        query.offset ??= first;
        if (first > query.offset) throw new OutputGapError(ref, query.offset, first);
        const begun = query.offset;
        for await (const chunk of answer) {
          query.offset += chunk.length;
          backoff = new Backoff();
          yield chunk;
        }
        // A body that is not followed also ends at a gap, so only an empty one is the end of the output.
        if (query.offset === begun) return;
      } catch (error) {
        signal?.throwIfAborted();
        if (!isBroken(error)) throw error;
        await backoff.pause(signal);
      } finally {
        answer.destroy();
      }
    }
  }

  /** Events in order, with no gap or repeat, across the daemon's deaths, restarts and upgrades. */
  async *events({ since, follow = true, signal, ...filter }: EventOptions = {}): AsyncGenerator<T.Event, void> {
    const retry = follow ? "follow" : "safe";
    for (let backoff = new Backoff(); ; await backoff.pause(signal)) {
      const query = { ...filter, since: cursorOf(since), follow };
      const call: Request = { method: "GET", path: "/v1/events", query, signal, retry };
      const answer = await this.#connection.send(call, (answer) => answer);
      try {
        let last = "";
        for await (const line of lines(answer.setEncoding("utf8"))) {
          // An id with no data marks the place among events that the filter passed over.
          if (line === "" && last.startsWith("id:")) since = last.slice("id:".length).trim();
          last = line;
          if (!line.startsWith("data:")) continue;
          const event: T.Event = JSON.parse(line.slice("data:".length));
          since = { epoch: event.epoch, seq: event.seq };
          backoff = new Backoff();
          yield event;
        }
        if (!follow) return;
      } catch (error) {
        signal?.throwIfAborted();
        if (!isBroken(error)) throw error;
      }
    }
  }
}

/** Whole lines only. `readline` would give a cut-off last one, and not hold the sender back. */
async function* lines(chunks: AsyncIterable<string>): AsyncGenerator<string, void> {
  let rest = "";
  for await (const chunk of chunks) {
    const pieces = chunk.split("\n");
    pieces[0] = rest + pieces[0];
    rest = pieces.pop() ?? "";
    yield* pieces;
  }
}
