//! Whole lives of agents. Each launches, acts, ends, and checks what vigil recorded.

use std::fs;

use fastrand::Rng;

use crate::agent::{Agent, Script, Truth};
use crate::common::*;
use crate::world::World;

pub type Life = fn(&World, &mut Rng);

pub const ALL: [Life; 12] = [
    exits,
    is_killed,
    is_stopped,
    resists_its_stop,
    cannot_launch,
    leaves_a_process,
    has_subagents,
    has_items,
    reads_input,
    runs_in_the_foreground,
    execs,
    crate::queues::works_off_a_queue,
];

/// Sometimes more than a pipe holds.
fn some_lines(rng: &mut Rng) -> u32 {
    if rng.u8(..8) == 0 { 2000 } else { rng.u32(..40) }
}

pub fn launch<'a>(world: &'a World, options: Value, rng: &mut Rng) -> Agent<'a> {
    let mut agent = Script::new(world).launch(options);
    agent.print(some_lines(rng));
    agent
}

/// Tells it to print and exit in one breath, which leaves output in the pipe.
pub fn dismiss(agent: &mut Agent<'_>, rng: &mut Rng) -> u8 {
    let (code, printing) = (if rng.bool() { 0 } else { rng.u8(1..100) }, agent.printing(some_lines(rng)));
    agent.tell(&format!("{printing}; exit {code}"));
    code
}

pub fn finish(mut agent: Agent<'_>, rng: &mut Rng) {
    agent.check_alive();
    let code = dismiss(&mut agent, rng);
    agent.check_ended(&Truth::exit(code));
}

fn exits(world: &World, rng: &mut Rng) {
    finish(launch(world, json!({}), rng), rng);
}

fn is_killed(world: &World, rng: &mut Rng) {
    let agent = launch(world, json!({}), rng);
    agent.process.kill();
    let record = agent.record();
    assert_ne!(record["state"], "running", "stale live record: {record}");
    agent.check_ended(&Truth::signal("crashed", "signal", "SIGKILL"));
}

fn is_stopped(world: &World, rng: &mut Rng) {
    let agent = launch(world, json!({}), rng);
    agent.stop(json!({}));
    agent.check_ended(&Truth::signal("stopped", "requested", "SIGTERM"));
}

fn resists_its_stop(world: &World, rng: &mut Rng) {
    let mut agent = launch(world, json!({}), rng);
    agent.order("trap '' TERM");
    agent.stop(json!({"grace": "30ms"}));
    agent.check_ended(&Truth::signal("stopped", "requested", "SIGKILL"));
}

fn cannot_launch(world: &World, _: &mut Rng) {
    let script = Script::new(world);
    script.request(json!({"command": ["/no/such/program"]})).refused("launch_failed");
    assert_fields(&world.get(&format!("/v1/runs/{}", script.name)), json!({"state": "error", "cause": "launch"}));
}

fn leaves_a_process(world: &World, rng: &mut Rng) {
    let mut agent = launch(world, json!({}), rng);
    agent.order("setsid sleep 3600 & note left $!");
    let leftover = agent.script.watch("left");
    finish(agent, rng);
    // It has left its cgroup, which a process does a moment before its pidfd fires.
    leftover.wait();
}

fn has_subagents(world: &World, rng: &mut Rng) {
    let parent = launch(world, json!({}), rng);
    world.rearm();
    let child = launch(world, json!({"parent": parent.id}), rng);
    let grandchild = launch(world, json!({"parent": child.id}), rng);
    let background = launch(world, json!({"parent": parent.id, "background": true}), rng);
    world.rearm();
    let cascaded = Truth::signal("stopped", "parent_ended", "SIGTERM");
    if rng.bool() {
        parent.stop(json!({}));
        parent.check_ended(&Truth::signal("stopped", "requested", "SIGTERM"));
        background.check_ended(&cascaded);
    } else {
        finish(parent, rng);
        finish(background, rng);
    }
    for subagent in [child, grandchild] {
        assert!(!subagent.process.is_alive(), "false terminal record: {} outlived its parent", subagent.script.name);
        subagent.check_ended(&cascaded);
    }
}

fn has_items(world: &World, rng: &mut Rng) {
    let agent = launch(world, json!({}), rng);
    let items = format!("/v1/items?run={}", agent.id);
    let open = |item: Value| {
        let response = world.post(&agent.path("/items"), item);
        assert!(matches!(response.status, 200 | 201), "{}", response.text());
        response.json().id().to_owned()
    };
    let turn = open(json!({"kind": "turn", "key": "turn"}));
    let tool = open(json!({"kind": "tool", "key": "tool", "parent": turn}));
    open(json!({"kind": "command", "key": "command", "parent": turn, "pending": true}));
    let approval = open(json!({"kind": "approval", "key": "approval", "parent": turn}));
    world.post(&format!("/v1/items/{tool}/end"), json!({})).expect(200);
    let turn_fails = rng.bool();
    if turn_fails {
        world.post(&format!("/v1/items/{turn}/end"), json!({"state": "failed"})).expect(200);
    }
    finish(agent, rng);
    let wanted = [if turn_fails { "failed" } else { "interrupted" }, "completed", "cancelled", "expired"];
    assert_eq!(world.get(&items).each("state"), wanted, "wrong states of {items}");
    world.post(&format!("/v1/items/{approval}/allow"), json!({})).refused("approval_expired");
}

/// An open stdin is promised only while one of vigil's processes lives, and its offsets only while the keeper does.
fn reads_input(world: &World, rng: &mut Rng) {
    let mut agent = launch(world, json!({"interactive": true}), rng);
    for round in 0..3 {
        let request = world.vigil.request("POST", &agent.path(&format!("/input?offset={}", round * 2)));
        let written = world.call(&request.body(format!("{round}\n")));
        if agent.script.keeper_died() {
            break;
        }
        assert_eq!(written.expect(200)["input_bytes"], round * 2 + 2);
        agent.order(&format!("read -r line; note heard-{round} \"$line\""));
        assert_eq!(agent.script.noted(&format!("heard-{round}")), round.to_string(), "input was lost or repeated");
    }
    finish(agent, rng);
}

fn runs_in_the_foreground(world: &World, rng: &mut Rng) {
    let script = Script::new(world);
    let job = loop {
        let job = world.vigil.spawn(&[&["--json", "run"][..], &script.arguments()].concat());
        if script.starts_unless(|| !job.process.is_alive()) {
            break job;
        }
        world.excuse(&job.finish().err());
    };
    let mut agent = script.started();
    agent.print(some_lines(rng));
    let code = dismiss(&mut agent, rng);
    let record = agent.check_ended(&Truth::exit(code));
    world.eventually("the client to end", || (!job.process.is_alive()).then_some(()));
    // The client's own pidfd may give it a status that vigil has lost.
    let output = job.finish();
    let true_status = output.code() == i32::from(code) || (record["state"] == "lost" && output.code() == 125);
    assert!(true_status, "wrong status from `vigil run`, not {code}: {output:?}");
    assert!(output.out() == agent.output(), "the client did not relay every byte: {output:?}");
}

fn execs(world: &World, rng: &mut Rng) {
    let mut parent = launch(world, json!({}), rng);
    world.rearm();
    let script = Script::new(world);
    loop {
        parent.tell(&format!("{} --json exec {} 2>$dir/error", quoted(binary()), script.arguments().join(" ")));
        if script.starts_unless(|| parent.is_done()) {
            break;
        }
        world.excuse(&fs::read_to_string(world.vigil.path(&parent.script.name).join("error")).unwrap());
    }
    let mut child = script.started();
    assert_eq!(child.record()["parent"], parent.id);
    world.rearm();
    let code = rng.u8(..100);
    child.tell(&format!("exit {code}"));
    child.check_ended(&Truth::exit(code));
    assert_eq!(parent.status(), code.to_string(), "wrong status from `vigil exec`");
    finish(parent, rng);
}
