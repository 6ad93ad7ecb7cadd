/**
 * The mock model as Python's frameworks ask for it: in whole replies, with their own shell tools.
 *
 * A command that begins with `sleep` is called with a time-out of one second.
 */

import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { text } from "node:stream/consumers";

interface Frame {
  type: string;
  message?: object;
  response?: object;
  content_block?: { type: string; id?: string };
  delta?: { text?: string; partial_json?: string };
  item?: { type: string; id?: string; call_id?: string; arguments?: string };
}

const isSlow = (command: string) => command.startsWith("sleep");

function message([start, block, delta, , end]: Frame[]): object {
  const { command } = JSON.parse(delta?.delta?.partial_json ?? "{}");
  const call = { name: "execute", input: { command, timeout: command && isSlow(command) ? 1 : undefined } };
  const content = [{ ...block?.content_block, ...(command ? call : { text: delta?.delta?.text }) }];
  return { ...start?.message, content, ...end?.delta };
}

function response([start, done]: Frame[]): object {
  const { cmd } = JSON.parse(done?.item?.arguments ?? "{}");
  const action = { commands: [cmd], timeout_ms: cmd && isSlow(cmd) ? 1000 : null };
  const call = { type: "shell_call", id: "sh_1", call_id: done?.item?.call_id, status: "completed", action };
  return { ...start?.response, object: "response", status: "completed", output: [cmd ? call : done?.item] };
}

/** Serves on loopback in front of `model`, until this process ends. */
export async function wholeReplies(model: string): Promise<string> {
  const server = createServer(async (request, answer) => {
    const asked = JSON.parse(await text(request));
    for (const item of asked.input ?? []) if (typeof item.content === "string") item.content = [{ text: item.content }];
    const streamed = await fetch(model + request.url, { method: "POST", body: JSON.stringify(asked) });
    const frames = [...(await streamed.text()).matchAll(/^data: (.*)/gm)].map(([, json]) => JSON.parse(json ?? ""));
    const whole = request.url?.startsWith("/v1/messages") ? message(frames) : response(frames);
    answer.writeHead(streamed.status, { "content-type": "application/json" }).end(JSON.stringify(whole));
  });
  await once(server.listen(0, "127.0.0.1").unref(), "listening");
  return `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
}
