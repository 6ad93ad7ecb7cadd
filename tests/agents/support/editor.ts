/** An editor, made with the real SDK of the Agent Client Protocol. */

import { Readable, Writable } from "node:stream";
import * as acp from "@agentclientprotocol/sdk";

type Answer = (request: acp.RequestPermissionRequest) => Promise<acp.PermissionOptionKind>;
type Prompt = (text: string) => Promise<acp.PromptResponse>;

/** Opens a session with the agent behind these streams, and holds the conversation `talk` in it. */
export function edit<T>(
  agent: { stdin: Writable; stdout: Readable },
  cwd: string,
  answer: Answer,
  talk: (prompt: Prompt) => Promise<T>,
): Promise<T> {
  const { client, agent: to } = acp.methods;
  const stream = acp.ndJsonStream(Writable.toWeb(agent.stdin), Readable.toWeb(agent.stdout));
  return acp
    .client({ name: "test-editor" })
    .onNotification(client.session.update, () => {})
    .onRequest(client.session.requestPermission, async ({ params }) => {
      const kind = await answer(params);
      const optionId = params.options.find((option) => option.kind === kind)?.optionId;
      return { outcome: optionId ? { outcome: "selected", optionId } : { outcome: "cancelled" } };
    })
    .connectWith(stream, async (peer) => {
      await peer.request(to.initialize, { protocolVersion: 1 });
      const { sessionId } = await peer.request(to.session.new, { cwd, mcpServers: [] });
      return talk((text) => peer.request(to.session.prompt, { sessionId, prompt: [{ type: "text", text }] }));
    });
}
