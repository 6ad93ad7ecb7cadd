/** An agent on Node's own streams. It answers each prompt with 50 updates that repeat it. */

import { createInterface } from "node:readline";

const send = (message: object) => process.stdout.write(`${JSON.stringify({ jsonrpc: "2.0", ...message })}\n`);

for await (const line of createInterface({ input: process.stdin })) {
  const { id, method, params } = JSON.parse(line);
  for (let number = 0; method === "session/prompt" && number < 50; number++) {
    const content = { type: "text", text: `${number} ${params.prompt[0].text}` };
    send({ method: "session/update", params: { sessionId: "only", update: { content } } });
  }
  send({ id, result: {} });
}
