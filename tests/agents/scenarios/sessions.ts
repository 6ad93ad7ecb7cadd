/** Two sessions of each real agent at once, in their interactive interfaces. vigil must say what each screen shows. */

import assert from "node:assert/strict";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { type Agent, agents, claude, codex, gemini } from "../support/agents.js";
import { interactive } from "../support/interfaces.js";
import { cgroupOf, kill, workingIn } from "../support/processes.js";
import { binary, type Scene, scenario } from "../support/scene.js";
import { Session } from "../support/sessions.js";

const ESC = "\x1b";
const ASKING = ["turn running", "  tool running", "    approval pending"];

/** The bare command, with the user's default permissions. Codex is told to trust its hooks as a user tells it. */
async function launch(scene: Scene, agent: Agent, name: string, ...options: string[]): Promise<Session> {
  const session = new Session(scene, name);
  const config = join(scene.home, ".codex/config.toml");
  const mustTrust = agent === codex && !readFileSync(config, "utf8").includes("trusted_hash");
  const command = agent === claude ? [...agent.launcher, "--permission-mode", "default"] : agent.launcher;
  await scene.cli("run", "-d", "-t", `--name=${name}`, "--env=LANG=C.UTF-8", ...options, "--", ...command);
  if (mustTrust) {
    await session.shows(/Trust all and continue/);
    await session.press("2");
    await session.shows(/› 2\. Trust all|Ask Codex/);
    await session.press("\r");
    await session.shows(/Ask Codex/);
  }
  return session;
}

/** The manual's setting for several sessions of Gemini CLI that start together in one project. */
function keepTranscripts(scene: Scene) {
  const file = join(scene.home, ".gemini/settings.json");
  const settings = JSON.parse(readFileSync(file, "utf8"));
  settings.general.sessionRetention = { enabled: false };
  writeFileSync(file, JSON.stringify(settings));
}

async function pair(scene: Scene, agent: Agent, ...setup: string[]): Promise<[Session, Session]> {
  await scene.integrate(agent, ...setup);
  interactive(scene, agent);
  if (agent === gemini) keepTranscripts(scene);
  const both: [Session, Session] = [await launch(scene, agent, "one"), await launch(scene, agent, "two")];
  for (const session of both) await session.say(`SAY<<secret of ${session.name}>>`);
  for (const session of both) await session.is("idle", "turn completed");
  return both;
}

/** An agent takes no key for a moment after its prompt appears, in case the user was typing. */
async function answer(session: Session, keys: string) {
  await sleep(1500);
  await session.press(keys);
}

/** Every process in the project is in one of these runs, and `command` is in the first. */
async function assertOwnCgroups(scene: Scene, command: number, ...sessions: Session[]) {
  const ids = await Promise.all(sessions.map(async (session) => (await session.run()).id));
  assert.ok(cgroupOf(command).includes(`/${ids[0]}/`), `${cgroupOf(command)} is not in ${ids[0]}`);
  for (const { pid, command } of workingIn(scene.project)) {
    const cgroup = existsSync(`/proc/${pid}`) ? cgroupOf(pid) : ids[0];
    assert.ok(
      ids.some((id) => cgroup?.includes(id)),
      `${command} is in ${cgroup}`,
    );
  }
}

/** The next request to the model holds this session's earlier conversation, and not the other's. */
async function assertRemembers(scene: Scene, session: Session, other: Session, word: string) {
  await session.say(`SAY<<${word}>>`);
  await session.shows(new RegExp(`said: ${word}`));
  await session.is("idle", "turn completed");
  const requests = scene.model.requests.filter((body) => body.includes(`SAY<<${word}>>`));
  assert.ok(requests.some((body) => body.includes(`said: secret of ${session.name}`)));
  assert.ok(!requests.some((body) => body.includes(`said: secret of ${other.name}`)));
}

for (const agent of agents) {
  scenario(`${agent.name}: approvals in its own prompt, Esc and an API error`, async (scene) => {
    const [one, two] = await pair(scene, agent);

    await one.say("ASK<<touch refused>>");
    await two.say("ASK<<gate && true>>");
    for (const session of [one, two]) await session.is("waiting", ...ASKING);
    assert.equal((await one.approval()).mirrored, true);

    await answer(two, "\r");
    const command = await scene.gate.reached();
    await two.is("working", "turn running", "  tool running", "    approval allowed");
    await one.is("waiting", ...ASKING);
    await assertOwnCgroups(scene, command, two, one);

    await answer(one, ESC);
    await one.is("idle", "turn interrupted", "  tool cancelled", "    approval denied");
    assert.ok(!existsSync(join(scene.project, "refused")));
    await two.is("working");
    await scene.gate.open();
    await two.is("idle", "turn completed", "  tool completed", "    approval allowed");

    await one.say("HANG<<for ever>>");
    await two.say("FAIL<<boom>>");
    await two.shows(/boom"|400 boom|request failed/);
    // Gemini CLI fires its usual hook after an error too, and that may come before the error is written down.
    await two.is("idle", ...(agent.name === "gemini" ? [] : ["turn failed"]));
    await one.is("working", "turn running");
    await one.press(ESC);
    await one.is("idle", "turn interrupted");
  });

  scenario(`${agent.name}: kill -9, hibernation and resumption`, async (scene) => {
    const [one, two] = await pair(scene, agent);

    await one.say("ASK<<gate && true>>");
    await one.is("waiting", ...ASKING);
    assert.notEqual(await scene.start("vigil", "hibernate", "one").closed, 0);
    await answer(one, "\r");
    const command = await scene.gate.reached();
    await assertOwnCgroups(scene, command, one, two);
    await kill((await one.run()).session?.pid);
    const crashed = await scene.vigil.wait("one");
    assert.deepEqual([crashed.state, crashed.activity], ["crashed", null]);
    assert.ok(!workingIn(scene.project).some(({ pid }) => pid === command));
    await two.is("idle");

    await scene.cli("hibernate", "two");
    const asleep = await two.run();
    assert.deepEqual([asleep.state, asleep.hibernated, asleep.activity], ["stopped", true, null]);
    scene.assertNoProcess();

    await scene.cli("start", "--resume", "one");
    await assertRemembers(scene, one, two, "after the crash");
    await assertRemembers(scene, two, one, "after the sleep");
    await scene.cli("hibernate", "two");
    await assertRemembers(scene, two, one, "once more");
    const woken = await two.run();
    assert.deepEqual([woken.attempt, woken.cwd, woken.session?.id], [3, asleep.cwd, asleep.session?.id]);
  });

  scenario(`${agent.name}: it hibernates by itself, and only between turns`, async (scene) => {
    await scene.integrate(agent);
    interactive(scene, agent);
    const one = await launch(scene, agent, "one", "--hibernate-after=8s");
    await one.say("HANG<<for a while>>");
    await one.is("working", "turn running");
    await sleep(9000);
    await one.press(ESC);
    assert.equal((await scene.vigil.wait("one")).hibernated, true);
    assert.deepEqual(await scene.outline("one"), ["turn interrupted"]);
    scene.assertNoProcess();
  });
}

/** Two sessions of Gemini CLI, of which the second starts before the first has had a prompt. */
async function startBeforeAPrompt(scene: Scene): Promise<[Session, Session]> {
  const one = await launch(scene, gemini, "one");
  await one.is("idle");
  const two = await launch(scene, gemini, "two");
  for (const session of [two, one]) {
    await session.say(`SAY<<secret of ${session.name}>>`);
    await session.is("idle", "turn completed");
  }
  return [one, two];
}

scenario("gemini: a session whose transcript another has deleted is not hibernated", async (scene) => {
  await scene.integrate(gemini);
  const [one, two] = await startBeforeAPrompt(scene);
  assert.equal((await one.run()).session?.unsaved, true);
  assert.notEqual(await scene.start("vigil", "hibernate", "one").closed, 0);
  await assertRemembers(scene, one, two, "still here");

  await scene.cli("hibernate", "two");
  await two.say("HANG<<for ever>>");
  await two.is("working", "turn running");
  await two.press(ESC);
  await two.is("idle", "turn interrupted");
  await scene.cli("hibernate", "two");
});

scenario("gemini: with its clean-up off, no session loses its transcript", async (scene) => {
  await scene.integrate(gemini);
  keepTranscripts(scene);
  const [one, two] = await startBeforeAPrompt(scene);
  await scene.cli("hibernate", "one");
  await assertRemembers(scene, one, two, "after the sleep");
});

scenario("claude: of its hooks, its status line and a command, only the command is a run", async (scene) => {
  scene.configure(claude, { statusLine: { type: "command", command: "echo my status" } });
  await scene.cli("setup", "claude");
  scene.env.CLAUDE_CODE_SHELL_PREFIX = join(dirname(binary), "vigil-shell");
  interactive(scene, claude);
  const one = await launch(scene, claude, "one");
  await one.say("RUN<<echo 'a b'>>");
  await one.shows(/done: a b.*my status/s);
  await one.is("idle", "turn completed", "  tool completed");
  const below = (await scene.vigil.runs({ all: true })).filter(({ parent }) => parent);
  assert.deepEqual(
    below.map(({ command }) => command.slice(1)),
    [["-c", "echo 'a b'"]],
  );
});

for (const agent of [claude, codex]) {
  scenario(`${agent.name}: with --approvals the first answer wins, in vigil or in its own prompt`, async (scene) => {
    const [one, two] = await pair(scene, agent, "--approvals");
    const made = (file: string) => existsSync(join(scene.project, file));

    await one.say("ASK<<touch allowed>>");
    await two.say("ASK<<touch denied>>");
    for (const session of [one, two]) await session.is("waiting", ...ASKING);
    await scene.killDaemon();
    await scene.cli("approval", "allow", (await one.approval()).id);
    await one.is("idle", "turn completed", "  tool completed", "    approval allowed");
    await two.is("waiting", ...ASKING);
    await scene.cli("approval", "deny", (await two.approval()).id, "--result", '"not today"');
    await two.is("idle", "turn completed", "  tool cancelled", "    approval denied");
    await two.shows(/not today/);
    assert.deepEqual([made("allowed"), made("denied")], [true, false]);

    await one.say("ASK<<gate && true>>");
    await one.is("waiting", ...ASKING);
    const late = await one.approval();
    if (agent === codex) await one.press("\r");
    await one.shows(/1\. Yes/);
    await answer(one, "\r");
    await scene.gate.reached();
    await one.is("working", "    approval allowed");
    assert.notEqual(await scene.start("vigil", "approval", "deny", late.id).closed, 0);
    await scene.gate.open();
    await one.is("idle");
  });

  scenario(`${agent.name}: with --approvals and no vigil, its prompt works as ever`, async (scene) => {
    await scene.integrate(agent, "--approvals");
    interactive(scene, agent);
    // The terminal is vigil's, but the hooks look for a home that has no daemon.
    const away = [`--env=VIGIL_SOCKET=${scene.home}/none.sock`, "--env=VIGIL_NO_AUTOSTART=1"];
    const one = await launch(scene, agent, "one", ...away);
    await one.say("ASK<<gate && true>>");
    await one.shows(/1\. Yes/);
    await answer(one, "\r");
    await scene.gate.reached();
    await scene.gate.open();
    await one.shows(/through/);
    assert.equal((await one.run()).activity, null);
  });
}
