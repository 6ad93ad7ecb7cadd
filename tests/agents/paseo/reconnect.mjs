/**
 * The change that Paseo needs: at start-up, connect to each agent that it has stored as running.
 * With `node --import`, it is added as Paseo loads, and no file is changed.
 */

import assert from "node:assert/strict";
import { registerHooks } from "node:module";

const AFTER = "const persistedRecords = await agentStorage.list();";
const ADDED = `
  const { ensureAgentLoaded } = await import("./agent/agent-loading.js");
  for (const { id, lastStatus, archivedAt } of persistedRecords) {
    if (lastStatus !== "running" || archivedAt) continue;
    const { session } = await ensureAgentLoaded(id, { agentManager, agentStorage, logger });
    // Only Claude's session has these. It launches nothing until it has a prompt, and its agent announces no turn.
    session.startAutonomousTurn?.();
    session.startQueryPump?.();
  }
`;

registerHooks({
  load(url, context, next) {
    const loaded = next(url, context);
    if (!url.endsWith("/server/bootstrap.js")) return loaded;
    assert.ok(String(loaded.source).includes(AFTER), "this Paseo starts up in another way");
    return { ...loaded, source: String(loaded.source).replace(AFTER, AFTER + ADDED) };
  },
});
