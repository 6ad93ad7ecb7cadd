//! Agents live side by side while vigil's processes are killed and upgraded at random.
//!
//! `VIGIL_CHAOS_KILLS` sets the length of a run. `VIGIL_CHAOS_SEED` sets every choice in it, though not the scheduler's.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{fs, thread};

use fastrand::Rng;

use crate::agent::{Script, Truth};
use crate::common::*;
use crate::witness::{self, Raise};
use crate::world::{Role, World};
use crate::{lives, setting};

const WORKERS: u64 = 4;
const DAEMON: &[Role] = &[Role::Daemon];
const KEEPER: &[Role] = &[Role::Keeper];
const BOTH: &[Role] = &[Role::Daemon, Role::Keeper];

#[derive(Debug, Default)]
struct Tally {
    daemon_kills: u64,
    keeper_kills: u64,
    double_kills: u64,
    upgrades: u64,
}

/// Kills at three kinds of moment: in service, during a start or recovery, and during an upgrade.
fn wreak(world: &World, targets: &[&[Role]], kills: u64, rng: &mut Rng, over: &AtomicBool) -> Tally {
    let mut tally = Tally::default();
    let (mut start, mut upgrades) = (None::<Job>, Vec::<Job>::new());
    while tally.daemon_kills + tally.keeper_kills + tally.double_kills < kills && !over.load(SeqCst) {
        // A command cuts short the backoff that so many deaths earn.
        if !start.as_ref().is_some_and(|job| job.process.is_alive()) {
            start = Some(world.vigil.spawn(&["daemon", "start"]));
        }
        upgrades.retain(|job| job.process.is_alive());
        let (moment, began) = (rng.u8(..10), Instant::now());
        if moment >= 2 {
            world.eventually("both processes", || world.get("/v1/daemon")["keeper_pid"].as_u64());
        }
        // Clients give up on a daemon that never lives to answer, so a slow machine is given longer.
        let respite = (began.elapsed() / 2).max(Duration::from_millis(40));
        // A daemon that is executing its successor holds nothing, so that counts as its death.
        if moment == 8 && !world.daemon_stays {
            upgrades.push(world.vigil.spawn(&["daemon", "upgrade"]));
        } else if moment == 9 {
            tally.upgrades += u64::from(world.vigil.cli(&["daemon", "upgrade"]).status.success());
        }
        thread::sleep(respite.mul_f64(rng.f64()));
        let roles = targets[rng.usize(..targets.len())];
        match (world.kill(roles), roles) {
            (0, _) => {}
            (2, _) => tally.double_kills += 1,
            (_, KEEPER) => tally.keeper_kills += 1,
            _ => tally.daemon_kills += 1,
        }
    }
    world.vigil.start();
    upgrades.into_iter().chain(start).for_each(|job| drop(job.finish()));
    tally
}

fn chaos(targets: &[&[Role]]) {
    let (seed, kills) = (setting("VIGIL_CHAOS_SEED", 1), setting("VIGIL_CHAOS_KILLS", 60));
    let (mut world, began) = (World::new(), Instant::now());
    world.daemon_stays = targets == [KEEPER];
    let (over, lived, mut tally) = (AtomicBool::new(false), AtomicU64::new(0), Tally::default());
    world.vigil.start();
    let events = witness::observe(&world, || {
        thread::scope(|scope| {
            for worker in 1..=WORKERS {
                let (world, over, lived) = (&world, &over, &lived);
                scope.spawn(move || {
                    let (_raise, mut rng) = (Raise(over), Rng::with_seed(seed.wrapping_mul(1000) + worker));
                    while !over.load(SeqCst) {
                        lives::ALL[rng.usize(..lives::ALL.len())](world, &mut rng);
                        lived.fetch_add(1, SeqCst);
                    }
                });
            }
            let _raise = Raise(&over);
            tally = wreak(&world, targets, kills, &mut Rng::with_seed(seed), &over);
        });
    });
    let runs = world.get("/v1/runs?all=true").list().len();
    let (statuses, tails, seconds) = (&world.lost_statuses, &world.lost_tails, began.elapsed().as_secs());
    println!("seed {seed}, {seconds} s: {tally:?}, {lived:?} lives, {runs} runs, {events} events");
    println!("{statuses:?} statuses and {tails:?} ends of output were lost with a keeper");
    println!("{:?} commands gave up before they had launched anything", world.given_up);
    assert!(tally.upgrades > 0 || targets != [DAEMON] || kills < 60, "no upgrade succeeded");
}

#[test]
fn killing_the_daemon_at_random_loses_nothing() {
    in_pid_namespace(|| chaos(&[DAEMON]));
}

#[test]
fn killing_the_keeper_at_random_loses_no_output_and_no_status_that_the_kernel_keeps() {
    in_pid_namespace(|| chaos(&[KEEPER]));
}

#[test]
fn killing_either_process_or_both_at_random_leaves_every_record_true() {
    in_pid_namespace(|| chaos(&[DAEMON, DAEMON, KEEPER, KEEPER, BOTH]));
}

#[track_caller]
fn assert_caught(fault: &str, check: impl FnOnce()) {
    let panic = catch_unwind(AssertUnwindSafe(check)).expect_err(fault);
    let message = panic.downcast_ref::<String>().unwrap();
    assert!(message.contains(fault), "expected {fault:?}: {message}");
}

#[test]
fn the_oracle_catches_planted_faults() {
    let world = World::new();
    let mut agent = Script::new(&world).launch(json!({}));
    agent.print(10);
    agent.tell("exit 3");
    agent.check_ended(&Truth::exit(3));
    assert_caught("wrong status", || drop(agent.check_ended(&Truth::exit(4))));

    let mut twin = world.vigil.program("sh").args(&agent.script.command()[1..]).job();
    agent.tell("exit 0");
    twin.status();
    assert_caught("duplicate launch", || drop(agent.check_ended(&Truth::exit(3))));

    let log = world.vigil.home.join("logs").join(&agent.id).join(format!("stdout.{:020}", 0));
    fs::write(log, &agent.output()[..100]).unwrap();
    assert_caught("lost bytes", || drop(agent.check_ended(&Truth::exit(3))));
}
