//! What vigil is doing when a call fails. Each scenario sets its scene, acts under the fault, and checks the outcome.

use super::trial::Trial;
use crate::agent::{Agent, Script, Truth};
use crate::common::*;
use crate::world::{Role, World};

pub struct Scenario {
    pub name: &'static str,
    pub play: fn(&Trial<'_>),
    /// The process that the scenario itself kills.
    pub kills: Option<Role>,
    /// See [`World::daemon_stays`].
    pub daemon_stays: bool,
}

pub const ALL: [Scenario; 8] = [
    Scenario { name: "launch", play: launch, kills: None, daemon_stays: true },
    Scenario { name: "launch-terminal", play: launch_terminal, kills: None, daemon_stays: true },
    Scenario { name: "exit", play: exit, kills: None, daemon_stays: true },
    Scenario { name: "stop", play: stop, kills: None, daemon_stays: true },
    Scenario { name: "hand-over", play: hand_over, kills: Some(Role::Keeper), daemon_stays: true },
    Scenario { name: "upgrade", play: upgrade, kills: None, daemon_stays: false },
    Scenario { name: "rm", play: rm, kills: None, daemon_stays: true },
    Scenario { name: "recovery", play: recovery, kills: Some(Role::Daemon), daemon_stays: false },
];

/// An agent with an open stdin and some output, which lives through the fault.
fn on_pipes(world: &World) -> Agent<'_> {
    let mut agent = Script::new(world).launch(json!({"interactive": true}));
    agent.print(2);
    agent
}

fn on_a_terminal(world: &World) -> Agent<'_> {
    let mut agent = Script::new(world).launch(json!({"tty": true}));
    agent.prepare_terminal();
    agent
}

/// Checks that the agent noticed nothing: it lives, reads, is heard, and ends with its own status.
fn see_off(mut agent: Agent<'_>) {
    let world = agent.script.world;
    world.await_both();
    agent.check_alive();
    if !agent.script.may_have_lost_both() {
        world.call(&world.vigil.request("POST", &agent.path("/input")).body("hello\n")).expect(200);
        agent.order("read -r line; note heard \"$line\"");
        assert_eq!(agent.script.noted("heard"), "hello", "{} lost its input", agent.script.name);
        agent.print(2);
    }
    agent.tell("exit 7");
    agent.check_ended(&Truth::exit(7));
}

fn launch(trial: &Trial<'_>) {
    let neighbour = on_pipes(trial.world);
    let launched = trial.under_fault(|| {
        let mut agent = Script::new(trial.world).try_launch(json!({"interactive": true}))?;
        agent.print(2);
        Some(agent)
    });
    launched.into_iter().chain([neighbour]).for_each(see_off);
}

fn launch_terminal(trial: &Trial<'_>) {
    if let Some(mut agent) = trial.under_fault(|| Script::new(trial.world).try_launch(json!({"tty": true}))) {
        agent.prepare_terminal();
        see_off(agent);
    }
}

/// The agent leaves output in its pipe, a process behind and an item open.
fn exit(trial: &Trial<'_>) {
    let world = trial.world;
    let mut agent = on_pipes(world);
    world.post(&agent.path("/items"), json!({"kind": "turn"})).expect(201);
    agent.order("sleep 3600 & note left $!");
    let leftover = agent.script.watch("left");
    trial.under_fault(|| {
        let printing = agent.printing(2);
        agent.tell(&format!("{printing}; exit 3"));
        leftover.wait();
        world.get(&agent.path("/wait"));
    });
    agent.check_ended(&Truth::exit(3));
    assert_eq!(world.get(&format!("/v1/items?run={}", agent.id)).each("state"), ["interrupted"]);
}

/// One stop needs its TERM to reach a subagent too. The other needs its KILL.
fn stop(trial: &Trial<'_>) {
    let launch = |options| Script::new(trial.world).launch(options);
    let (parent, mut stubborn) = (launch(json!({})), launch(json!({})));
    let child = launch(json!({"parent": parent.id}));
    stubborn.order("trap '' TERM");
    trial.under_fault(|| {
        parent.stop(json!({}));
        stubborn.stop(json!({"grace": "10ms"}));
    });
    parent.check_ended(&Truth::signal("stopped", "requested", "SIGTERM"));
    child.check_ended(&Truth::signal("stopped", "parent_ended", "SIGTERM"));
    stubborn.check_ended(&Truth::signal("stopped", "requested", "SIGKILL"));
}

fn hand_over(trial: &Trial<'_>) {
    let world = trial.world;
    let mut agents = [on_pipes(world), on_a_terminal(world)];
    trial.under_fault(|| {
        world.kill(&[Role::Keeper]);
        agents[0].print(2);
        world.await_both();
    });
    agents.into_iter().for_each(see_off);
}

/// An upgrade that is refused must work once the fault has lifted.
fn upgrade(trial: &Trial<'_>) {
    let world = trial.world;
    let agents = [on_pipes(world), on_a_terminal(world)];
    let request = world.vigil.request("POST", "/v1/daemon/upgrade").json(&json!({"binary": binary()}));
    let before = world.await_both()["epoch"].clone();
    let upgraded = || {
        // A daemon that moves closes the connection, and one that stays gives its reason.
        let _ = request.try_send();
        world.await_both()["epoch"] != before
    };
    if !trial.under_fault(upgraded) {
        world.eventually("an upgrade", || upgraded().then_some(()));
    }
    agents.into_iter().for_each(see_off);
}

fn rm(trial: &Trial<'_>) {
    let world = trial.world;
    let (neighbour, mut agent) = (on_pipes(world), on_pipes(world));
    agent.tell("exit 0");
    agent.check_ended(&Truth::exit(0));
    until("the cgroup to be removed", || cgroup::children(world.vigil.root.join("agents")).len() == 1);
    trial.under_fault(|| agent.remove());
    see_off(neighbour);
}

/// One agent ends while the daemon is away, and two live on.
fn recovery(trial: &Trial<'_>) {
    let world = trial.world;
    let (agents, mut leaver) = ([on_pipes(world), on_a_terminal(world)], on_pipes(world));
    world.find(Role::Daemon).unwrap().suspend();
    leaver.tell("exit 4");
    leaver.process.wait();
    trial.under_fault(|| {
        world.kill(&[Role::Daemon]);
        world.await_both();
    });
    leaver.check_ended(&Truth::exit(4));
    agents.into_iter().for_each(see_off);
}
