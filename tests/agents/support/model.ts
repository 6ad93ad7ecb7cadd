/**
 * A stand-in for the three model APIs, scripted by the prompt.
 *
 * `RUN<<command>>` is answered with one shell call, and its result with `done: <output>`.
 * `DELEGATE<<command>>` has a Claude Code subagent make that call, and `DISPATCH<<command>>` one in the background.
 * `ASK<<command>>` is a shell call for which Codex asks to leave its sandbox. The others ask by their own rules.
 * `SAY<<text>>` is answered with that text, `FAIL<<why>>` with an error, and `HANG<<why>>` never.
 * The prompts of the manual's tour are understood too.
 * Anything else is answered `ok`.
 */

import { once } from "node:events";
import { createServer, type IncomingMessage, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { text } from "node:stream/consumers";

type Reply = { say: string } | { run: string; escalate: boolean } | { delegate: string; background: boolean };
/** One part of a conversation: something that the user wrote, or a tool's result. */
type Part = { wrote: string } | { result: string };
type Frame = Record<string, unknown>;

/** Thrown where the script wants something other than a reply. */
class Trouble {
  constructor(
    readonly verb: string,
    readonly why: string,
  ) {}
}

/** Agents add reminders of their own, so the reply follows the newest part that the script knows. */
function decide(parts: Part[]): Reply {
  for (const part of parts.toReversed()) {
    if ("result" in part) return { say: `done: ${part.result}` };
    const orders = part.wrote.matchAll(/(RUN|ASK|DELEGATE|DISPATCH|SAY|FAIL|HANG)<<(.*?)>>/gs);
    const file = /create an empty file named ([\w.]+)/.exec(part.wrote)?.[1];
    if (file) return { run: `touch ${file}`, escalate: true };
    if (part.wrote.includes("Which file did you")) return { say: "ok" };
    const [, verb, text] = [...orders].at(-1) ?? [];
    if (!text) continue;
    if (verb === "FAIL" || verb === "HANG") throw new Trouble(verb, text);
    if (verb === "SAY") return { say: `said: ${text}` };
    if (verb === "RUN" || verb === "ASK") return { run: text, escalate: verb === "ASK" };
    return { delegate: `RUN<<${text}>>`, background: verb === "DISPATCH" };
  }
  return { say: "ok" };
}

const asText = (value: unknown) => (typeof value === "string" ? value : JSON.stringify(value));

interface AnthropicRequest {
  model: string;
  messages: { role: string; content: string | { type: string; text?: string; content?: unknown }[] }[];
}

function anthropic({ model, messages }: AnthropicRequest, id: number): Frame[] {
  const blocks = messages
    .filter(({ role }) => role === "user")
    .flatMap(({ content }) => (typeof content === "string" ? [{ type: "text", text: content }] : content));
  const reply = decide(
    blocks.map((block) => ("content" in block ? { result: asText(block.content) } : { wrote: block.text ?? "" })),
  );
  const call = (name: string, input: object) => [
    { type: "tool_use", id: `toolu_${id}`, name, input: {} },
    { type: "input_json_delta", partial_json: JSON.stringify(input) },
  ];
  const [content_block, delta] =
    "say" in reply
      ? [
          { type: "text", text: "" },
          { type: "text_delta", text: reply.say },
        ]
      : "run" in reply
        ? call("Bash", { command: reply.run })
        : call("Agent", { description: "help", prompt: reply.delegate, run_in_background: reply.background });
  const usage = { input_tokens: 1, output_tokens: 1 };
  const message = { id: `msg_${id}`, type: "message", role: "assistant", model, content: [], usage };
  return [
    { type: "message_start", message },
    { type: "content_block_start", index: 0, content_block },
    { type: "content_block_delta", index: 0, delta },
    { type: "content_block_stop", index: 0 },
    { type: "message_delta", delta: { stop_reason: "say" in reply ? "end_turn" : "tool_use" }, usage },
    { type: "message_stop" },
  ];
}

interface OpenAiRequest {
  input: { role?: string; content?: { text?: string }[]; output?: unknown }[];
}

function openAi({ input }: OpenAiRequest, id: number): Frame[] {
  const reply = decide(
    input.flatMap((item): Part[] => {
      if (item.output !== undefined) return [{ result: asText(item.output) }];
      return item.role === "user" ? (item.content ?? []).map((block) => ({ wrote: block.text ?? "" })) : [];
    }),
  );
  const call = (name: string, values: object) => ({
    type: "function_call",
    call_id: `call_${id}`,
    name,
    arguments: JSON.stringify({ ...values, yield_time_ms: 30_000 }),
  });
  const said = "say" in reply ? reply.say : "ok";
  // Codex hands a slow command back unfinished, and the model has to ask for the rest.
  const unfinished = /Process running with session ID (\d+)/.exec(said)?.[1];
  const escalation = { sandbox_permissions: "require_escalated", justification: "May I?" };
  const item =
    "run" in reply
      ? call("exec_command", { cmd: reply.run, login: false, ...(reply.escalate ? escalation : {}) })
      : unfinished
        ? call("write_stdin", { session_id: Number(unfinished), chars: "" })
        : { type: "message", id: `msg_${id}`, role: "assistant", content: [{ type: "output_text", text: said }] };
  const response = { id: `resp_${id}`, usage: { input_tokens: 1, output_tokens: 1, total_tokens: 2 } };
  return [
    { type: "response.created", response },
    { type: "response.output_item.done", item },
    { type: "response.completed", response },
  ];
}

interface GeminiRequest {
  contents: { role: string; parts: { text?: string; functionResponse?: { response: unknown } }[] }[];
}

function gemini({ contents }: GeminiRequest): Frame {
  const reply = decide(
    contents
      .filter(({ role }) => role === "user")
      .flatMap(({ parts }) => parts)
      .map(({ text, functionResponse: call }) => (call ? { result: asText(call.response) } : { wrote: text ?? "" })),
  );
  const part =
    "run" in reply
      ? { functionCall: { name: "run_shell_command", args: { command: reply.run } } }
      : { text: "say" in reply ? reply.say : "ok" };
  return {
    candidates: [{ content: { role: "model", parts: [part] }, finishReason: "STOP" }],
    usageMetadata: { promptTokenCount: 1, candidatesTokenCount: 1, totalTokenCount: 2 },
  };
}

function frames(path: string, body: string, id: number): Frame[] | undefined {
  if (path === "/v1/messages") return anthropic(JSON.parse(body), id);
  if (path === "/v1/responses") return openAi(JSON.parse(body), id);
  return path.endsWith(":streamGenerateContent") ? [gemini(JSON.parse(body))] : undefined;
}

export interface Model {
  url: string;
  /** The body of each request so far. */
  requests: string[];
  close(): void;
}

/** Serves the three APIs on loopback. */
export async function startModel(): Promise<Model> {
  const requests: string[] = [];
  const answer = async (request: IncomingMessage, response: ServerResponse) => {
    const [path = ""] = (request.url ?? "").split("?");
    const body = await text(request);
    const reply = frames(path, body, requests.push(body));
    response.writeHead(reply ? 200 : 404, { "content-type": "text/event-stream" });
    for (const frame of reply ?? []) {
      response.write(`${frame.type ? `event: ${frame.type}\n` : ""}data: ${JSON.stringify(frame)}\n\n`);
    }
    response.end();
  };
  const fail = (response: ServerResponse, trouble: unknown) => {
    // Tests kill agents in mid-request.
    if (!(trouble instanceof Trouble)) return response.destroy();
    if (trouble.verb === "HANG") return;
    const error = { type: "invalid_request_error", code: 400, status: "INVALID_ARGUMENT", message: trouble.why };
    return response.writeHead(400, { "content-type": "application/json" }).end(JSON.stringify({ error }));
  };
  const server = createServer((request, response) => answer(request, response).catch((why) => fail(response, why)));
  await once(server.listen(0, "127.0.0.1"), "listening");
  return {
    url: `http://127.0.0.1:${(server.address() as AddressInfo).port}`,
    requests,
    close: () => server.close().closeAllConnections(),
  };
}
