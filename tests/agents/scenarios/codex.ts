import { codex } from "../support/agents.js";
import { testTurns } from "../support/turns.js";

testTurns(codex);
