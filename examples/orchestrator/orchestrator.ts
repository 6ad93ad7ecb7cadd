/**
 * Holds one conversation with Claude Code, and finishes it however often this program is killed.
 *
 *     node orchestrator.js NAME JOURNAL PROMPT...
 *
 * vigil keeps the agent alive, and knows how much of its input was written. The journal holds the answers, each with
 * the offset that its line ended at. Those two numbers are all the state there is, so no prompt is sent twice and no
 * answer is lost.
 */

import { existsSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import { isLive, type RunOutput, Vigil, type VigilProcess } from "vigil-client";

interface Entry {
  answer: string;
  offset: number;
}

const [name, journalPath, ...prompts] = process.argv.slice(2);
if (!name || !journalPath || prompts.length === 0) {
  console.error("usage: node orchestrator.js NAME JOURNAL PROMPT...");
  process.exit(2);
}

const vigil = new Vigil();
const journal: Entry[] = existsSync(journalPath) ? JSON.parse(readFileSync(journalPath, "utf8")) : [];
const messages = prompts.map((content) => `${JSON.stringify({ type: "user", message: { role: "user", content } })}\n`);

async function findOrLaunch(name: string): Promise<VigilProcess> {
  const [run] = await vigil.runs({ label: [`conversation=${name}`] });
  if (run) {
    console.error(`taking over ${run.id}, which is ${run.state}, after ${journal.length} answers`);
    const agent = await vigil.takeOver(run.id, { acknowledge: "manual", stdoutOffset: journal.at(-1)?.offset ?? 0 });
    if (!isLive(run)) agent.stdin.destroy();
    return agent;
  }
  const args = ["-p", "--verbose", "--input-format=stream-json", "--output-format=stream-json"];
  args.push("--permission-mode=default", "--allowedTools=Bash");
  // If this program is itself a run, its agent would otherwise be its subagent, and end with it.
  return vigil.spawn("claude", args, { name, labels: { conversation: name }, no_parent: true, acknowledge: "manual" });
}

/** Each line, with the offset of the byte after it. */
async function* lines(output: RunOutput): AsyncGenerator<[string, number]> {
  let [rest, offset] = [Buffer.alloc(0), output.start];
  for await (const chunk of output) {
    rest = Buffer.concat([rest, chunk]);
    for (let end = rest.indexOf("\n") + 1; end > 0; end = rest.indexOf("\n") + 1) {
      offset += end;
      yield [rest.toString("utf8", 0, end), offset];
      rest = rest.subarray(end);
    }
  }
}

const agent = await findOrLaunch(name);
let sent = agent.stdin.offset;

/** Writes whatever the agent lacks of the prompts up to the first unanswered one, or ends its input after the last. */
function goOn() {
  const due = Buffer.from(messages.slice(0, journal.length + 1).join(""));
  if (sent < due.length) agent.stdin.write(due.subarray(sent));
  sent = Math.max(sent, due.length);
  if (journal.length >= prompts.length) agent.stdin.end();
}

goOn();
for await (const [line, offset] of lines(agent.stdout)) {
  const message = JSON.parse(line);
  if (message.type !== "result") continue;
  journal.push({ answer: message.result, offset });
  writeFileSync(`${journalPath}.new`, JSON.stringify(journal), { flush: true });
  renameSync(`${journalPath}.new`, journalPath);
  await agent.stdout.acknowledge(offset);
  goOn();
}

for (const { answer } of journal) console.log(answer);
if (journal.length < prompts.length) {
  console.error(`the agent ended after ${journal.length} of ${prompts.length} answers; see \`vigil logs ${name}\``);
  process.exitCode = 1;
}
