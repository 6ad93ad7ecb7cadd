/** How to point each real agent at the mock model, and run one turn of it. */

import { mkdirSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { dirname, join } from "node:path";

const require = createRequire(import.meta.url);

/** A file of an installed package. */
export const installed = (name: string, file: string) => join(dirname(require.resolve(`${name}/package.json`)), file);

export interface Agent {
  name: "claude" | "codex" | "gemini";
  /** The Node program that npm installs, which starts the agent as its child. */
  launcher: string[];
  /** Writes the agent's settings, with `hooks` merged in, and gives its variables. */
  configure(home: string, model: string, hooks: object): Record<string, string>;
  /** The arguments for one turn in which shell calls need no approval. */
  turn(prompt: string): string[];
}

function write(path: string, content: string | object) {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, typeof content === "string" ? content : JSON.stringify(content));
}

export const claudeBinary = installed(`@anthropic-ai/claude-code-linux-${process.arch}`, "claude");

export const claude: Agent = {
  name: "claude",
  launcher: [process.execPath, installed("@anthropic-ai/claude-code", "cli-wrapper.cjs")],
  configure(home, model, hooks) {
    write(join(home, ".claude/settings.json"), hooks);
    return {
      ANTHROPIC_BASE_URL: model,
      ANTHROPIC_API_KEY: "unused",
      CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1",
      DISABLE_AUTOUPDATER: "1",
      DISABLE_TELEMETRY: "1",
    };
  },
  turn: (prompt) => ["-p", prompt, "--permission-mode", "default", "--allowedTools", "Bash"],
};

export const codex: Agent = {
  name: "codex",
  launcher: [process.execPath, installed("@openai/codex", "bin/codex.js")],
  configure(home, model, hooks) {
    write(join(home, ".codex/hooks.json"), hooks);
    write(
      join(home, ".codex/config.toml"),
      `model = "mock"
model_provider = "mock"
analytics.enabled = false
features.plugins = false
[model_providers.mock]
name = "mock"
base_url = "${model}/v1"
wire_api = "responses"
`,
    );
    return {};
  },
  turn: (prompt) => [
    "exec",
    "--skip-git-repo-check",
    "--dangerously-bypass-hook-trust",
    "--sandbox=danger-full-access",
    prompt,
  ],
};

export const gemini: Agent = {
  name: "gemini",
  launcher: [process.execPath, installed("@google/gemini-cli", "bundle/gemini.js")],
  configure(home, model, hooks) {
    write(join(home, ".gemini/settings.json"), {
      security: { auth: { selectedType: "gemini-api-key" } },
      privacy: { usageStatisticsEnabled: false },
      general: { enableAutoUpdate: false, enableAutoUpdateNotification: false },
      model: { name: "gemini-2.5-flash" },
      ...hooks,
    });
    return { GOOGLE_GEMINI_BASE_URL: model, GEMINI_API_KEY: "unused", GEMINI_CLI_TRUST_WORKSPACE: "true" };
  },
  turn: (prompt) => ["--yolo", "-p", prompt],
};

export const agents = [claude, codex, gemini];
