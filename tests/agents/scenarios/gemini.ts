import { gemini } from "../support/agents.js";
import { testTurns } from "../support/turns.js";

testTurns(gemini);
