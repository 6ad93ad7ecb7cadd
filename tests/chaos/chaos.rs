//! Agents live side by side while vigil's processes are killed and upgraded at random.
//!
//! In the runs *under pressure*, the processes are also stopped, their descriptors are squeezed and the disk is filled,
//! and some of the kills fall within those spells. The oracle then allows refusals, if they launched nothing, and output
//! that is dropped and counted while the disk is full. The home is a tmpfs, which takes about 60 kB for each run.
//!
//! `VIGIL_CHAOS_KILLS` sets the length of a run. `VIGIL_CHAOS_SEED` sets every choice in it, though not the scheduler's.
//! Each kill follows a random pause of up to `VIGIL_CHAOS_RESPITE` milliseconds, 40 by default, or longer on a slow
//! machine. A lower one makes more kills a second, with fewer agents' lives between them.
//!
//! ```sh
//! cargo test --test chaos chaos::    # five short runs
//! VIGIL_CHAOS_KILLS=30000 VIGIL_TEST_BINARY=$PWD/target/release/vigil \
//!     cargo test --test chaos under_pressure_killing_either -- --nocapture
//! ```

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use fastrand::Rng;

use crate::agent::{Script, Truth};
use crate::common::*;
use crate::pressure::{self, Pressure};
use crate::tmpfs::Tmpfs;
use crate::witness::{self, Raise};
use crate::world::{Role, World};
use crate::{lives, setting};

const WORKERS: u64 = 4;
const DAEMON: &[Role] = &[Role::Daemon];
const KEEPER: &[Role] = &[Role::Keeper];
const BOTH: &[Role] = &[Role::Daemon, Role::Keeper];
const ANY: &[&[Role]] = &[DAEMON, DAEMON, KEEPER, KEEPER, BOTH];
/// How many kills pass between two lines of progress.
const PROGRESS: u64 = 1000;

#[derive(Debug, Default)]
struct Tally {
    daemon_kills: u64,
    keeper_kills: u64,
    double_kills: u64,
    upgrades: u64,
}

impl Tally {
    fn kills(&self) -> u64 {
        self.daemon_kills + self.keeper_kills + self.double_kills
    }

    fn kill(&mut self, world: &World, roles: &[Role]) {
        match (world.kill(roles), roles) {
            (0, _) => return,
            (2, _) => self.double_kills += 1,
            (_, KEEPER) => self.keeper_kills += 1,
            _ => self.daemon_kills += 1,
        }
        if self.kills().is_multiple_of(PROGRESS) {
            eprintln!("{:.0}: {} kills", jiff::Timestamp::now(), self.kills());
        }
    }
}

/// Kills at three kinds of moment: in service, during a start or recovery, and during an upgrade.
fn wreak(
    world: &World,
    targets: &[&[Role]],
    kills: u64,
    mut pressure: Option<&mut Pressure<'_>>,
    rng: &mut Rng,
    over: &AtomicBool,
) -> Tally {
    let mut tally = Tally::default();
    let (mut start, mut upgrades) = (None::<Job>, Vec::<Job>::new());
    // A short run needs spells often to have some of each kind. In a long one they would take most of the time.
    let kills_between_spells = (kills / 30).clamp(2, 15);
    let least_respite = Duration::from_millis(setting("VIGIL_CHAOS_RESPITE", 40));
    while tally.kills() < kills && !over.load(SeqCst) {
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
        let respite = (began.elapsed() / 2).max(least_respite);
        // A daemon that is executing its successor holds nothing, so that counts as its death.
        if moment == 8 && !world.daemon_stays {
            upgrades.push(world.vigil.spawn(&["daemon", "upgrade"]));
        } else if moment == 9 {
            tally.upgrades += u64::from(world.vigil.cli(&["daemon", "upgrade"]).status.success());
        }
        thread::sleep(respite.mul_f64(rng.f64()));
        match pressure.as_mut().filter(|pressure| pressure.spells() < tally.kills() / kills_between_spells) {
            Some(pressure) => pressure.apply(rng, |role| {
                if targets.contains(&&[role][..]) {
                    tally.kill(world, &[role]);
                }
            }),
            None => tally.kill(world, targets[rng.usize(..targets.len())]),
        }
    }
    world.vigil.start();
    upgrades.into_iter().chain(start).for_each(|job| drop(job.finish()));
    tally
}

#[derive(Clone, Copy, PartialEq)]
enum Host {
    Healthy,
    Pressed,
}

fn chaos(targets: &[&[Role]], host: Host) {
    let (seed, kills) = (setting("VIGIL_CHAOS_SEED", 1), setting("VIGIL_CHAOS_KILLS", 60));
    let (disk, began) = (janitor::scratch_in(&env::temp_dir()), Instant::now());
    let (home, mut vigil) = ((host == Host::Pressed).then(|| Tmpfs::mount(disk.path())), Vigil::new());
    // The agents' journals stay in the scratch directory, where there is always room.
    vigil.home = disk.path().join("home");
    let mut world = World::around(vigil);
    world.daemon_stays = targets == [KEEPER];
    world.refusals = if host == Host::Pressed { pressure::REFUSALS } else { &[] };
    let mut pressure = home.as_ref().map(|home| Pressure::new(&world, home));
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
            tally = wreak(&world, targets, kills, pressure.as_mut(), &mut Rng::with_seed(seed), &over);
        });
    });
    let runs = world.get("/v1/runs?all=true").list().len();
    let (statuses, tails, seconds) = (&world.lost_statuses, &world.lost_tails, began.elapsed().as_secs());
    println!("seed {seed}, {seconds} s: {tally:?}, {lived:?} lives, {runs} runs, {events} events");
    println!("{statuses:?} statuses and {tails:?} ends of output were lost with a keeper");
    println!("{:?} commands gave up before they had launched anything", world.given_up);
    if let Some(pressure) = pressure {
        println!("{pressure}\n{:?} launches were refused, and {:?} logs have gaps", world.refused, world.gapped_logs);
        println!("{:?} logs have a gap whose count was lost with a keeper", world.uncounted_gaps);
    }
    assert!(tally.upgrades > 0 || targets != [DAEMON] || kills < 60, "no upgrade succeeded");
}

#[test]
fn killing_the_daemon_at_random_loses_nothing() {
    in_pid_namespace_at_length(|| chaos(&[DAEMON], Host::Healthy));
}

#[test]
fn killing_the_keeper_at_random_loses_no_output_and_no_status_that_the_kernel_keeps() {
    in_pid_namespace_at_length(|| chaos(&[KEEPER], Host::Healthy));
}

#[test]
fn killing_either_process_or_both_at_random_leaves_every_record_true() {
    in_pid_namespace_at_length(|| chaos(ANY, Host::Healthy));
}

#[test]
fn under_pressure_killing_the_daemon_loses_no_status_and_no_output_uncounted() {
    in_pid_namespace_at_length(|| chaos(&[DAEMON], Host::Pressed));
}

#[test]
fn under_pressure_killing_either_process_or_both_leaves_every_record_true() {
    in_pid_namespace_at_length(|| chaos(ANY, Host::Pressed));
}

#[track_caller]
pub fn assert_caught(fault: &str, check: impl FnOnce()) {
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
