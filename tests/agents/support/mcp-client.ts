/** A real MCP client of the server that its arguments start. It makes two calls, prints the echo, and stays. */

import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";

const [command = "", ...args] = process.argv.slice(2);
const client = new Client({ name: "test-client", version: "1" });
// With no `env`, the SDK gives the server only a few variables, and none of vigil's.
await client.connect(new StdioClientTransport({ command, args, stderr: "ignore" }));
// Work in progress is what keeps a server alive after its stdin has closed.
void client.callTool({ name: "trigger-long-running-operation", arguments: { duration: 3600, steps: 1 } }, undefined, {
  timeout: 3_600_000,
});
console.log(JSON.stringify((await client.callTool({ name: "echo", arguments: { message: "hi" } })).content));
