//! Aborts the daemon or the keeper at each named step in turn, and checks every promise afterwards.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Mutex;
use std::{env, fs, thread};

use fastrand::Rng;

use crate::agent::Truth;
use crate::common::*;
use crate::world::{Role, World};
use crate::{lives, witness};

const THREADS: usize = 3;

/// The name in every `crash_point!` below `dir`.
fn scan(dir: &Path, points: &mut BTreeSet<String>) {
    for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            scan(&path, points);
        } else if let Ok(text) = fs::read_to_string(&path) {
            points.extend(text.split("crash_point!(").skip(1).map(|rest| rest.split('"').nth(1).unwrap().to_owned()));
        }
    }
}

/// Has one agent end while the daemon is away, and another live through the death of each process and an upgrade.
fn outlives_vigil(world: &World, rng: &mut Rng) {
    let (mut survivor, mut leaver) = (lives::launch(world, json!({}), rng), lives::launch(world, json!({}), rng));
    let daemon = world.eventually("a daemon", || world.find(Role::Daemon));
    daemon.suspend();
    let code = lives::dismiss(&mut leaver, rng);
    world.eventually("an exit", || (!leaver.process.is_alive()).then_some(()));
    daemon.kill();
    leaver.check_ended(&Truth::exit(code));

    world.eventually("an upgrade", || world.vigil.cli(&["daemon", "upgrade"]).status.success().then_some(()));
    survivor.print(10);
    lives::finish(survivor, rng);

    let mut survivor = lives::launch(world, json!({}), rng);
    world.kill(&[Role::Keeper]);
    survivor.print(2000);
    lives::finish(survivor, rng);
}

fn crash_at(point: &str) {
    let mut world = World::new();
    world.vigil.start();
    let mut rng = Rng::with_seed(1);
    let fuse = world.vigil.home.join("crash").join(point);
    fs::create_dir(fuse.parent().unwrap()).unwrap();
    fs::write(&fuse, "").unwrap();
    world.fuse = Some(fuse);
    // The first launch, exit and stop would take every crash, so each life meets the step afresh.
    witness::observe(&world, || {
        let mut bystander = lives::launch(&world, json!({}), &mut rng);
        for life in lives::ALL.into_iter().chain([outlives_vigil as lives::Life]) {
            life(&world, &mut rng);
            world.rearm();
            bystander.print(100);
        }
        lives::finish(bystander, &mut rng);
    });
    assert!(world.fired.into_inner() > 0, "nothing reaches this step");
}

#[test]
fn every_crash_point_fires_and_breaks_no_promise() {
    let mut points = BTreeSet::new();
    scan(&source("src"), &mut points);
    for step in [
        "daemon.launch",
        "daemon.exit",
        "daemon.journal",
        "daemon.stop",
        "daemon.recovery",
        "daemon.upgrade",
        "keeper.launch",
        "keeper.exit",
        "keeper.upgrade",
    ] {
        assert!(points.iter().any(|point| point.starts_with(step)), "{step} has no crash point");
    }
    points.retain(|point| point.contains(&env::var("VIGIL_CRASH_POINT").unwrap_or_default()));
    println!("{} crash points", points.len());
    let (waiting, failed) = (Mutex::new(points), Mutex::new(Vec::new()));
    let next = || waiting.lock().unwrap().pop_first();
    thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                while let Some(point) = next() {
                    if catch_unwind(AssertUnwindSafe(|| crash_at(&point))).is_err() {
                        eprintln!("that was at {point}");
                        failed.lock().unwrap().push(point);
                    }
                }
            });
        }
    });
    assert_eq!(failed.into_inner().unwrap(), [""; 0]);
}
