//! One scenario with one fault, in a vigil of its own, under the oracle of the chaos tests.
//!
//! No vigil serves two points. Each death lengthens the backoff before the next revival, so a point would otherwise
//! depend on those before it, and could not be repeated alone.

use std::cell::RefCell;
use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::calls::Fault;
use super::injector::{Aim, Injector, Seen};
use super::scenarios::Scenario;
use crate::agent::{Script, Truth};
use crate::common::*;
use crate::witness;
use crate::world::{Role, World};

/// `at_capacity`, `internal`, `keeper_unreachable` and `storage_full`. Some failed calls have no code of their own.
const REFUSALS: &[u16] = &[429, 500, 503, 507];

pub struct Trial<'a> {
    pub world: &'a World,
    injector: Arc<Injector>,
    aim: Option<&'a Aim>,
    seen: RefCell<Seen>,
}

/// What became of a trial in which every promise was kept.
pub struct Passed {
    pub seen: Seen,
    /// Whether a process that the scenario did not kill died.
    pub died: bool,
    /// Whether both were dead at once, so that it took a command to start them.
    pub both_died: bool,
}

/// A promise was broken. The panic hook has said which.
pub struct Failed {
    /// What vigil logged.
    pub log: String,
}

impl Trial<'_> {
    /// Runs `act`, in which vigil's calls count as points, and returns once the fault has lifted.
    pub fn under_fault<T>(&self, act: impl FnOnce() -> T) -> T {
        let _full = self.aim.filter(|aim| aim.site.fault == Fault::Enospc).map(|_| self.world.full_disks.begin());
        self.injector.arm(self.aim.cloned());
        let done = act();
        self.seen.replace(self.injector.disarm());
        done
    }
}

/// With no aim, this counts the scenario's calls. The vigil's scratch directory is made in `parent`.
pub fn run(scenario: &Scenario, aim: Option<&Aim>, parent: &Path) -> Result<Passed, Failed> {
    let mut world = World::around(Vigil::within(parent));
    world.refusals = if aim.is_some() { REFUSALS } else { &[] };
    world.daemon_stays = scenario.daemon_stays;
    // Only a command revives two dead processes, and a fault in one process is no reason for the other to die.
    world.may_start = aim.is_some_and(|aim| scenario.kills.is_some_and(|killed| killed != aim.site.role));
    catch_unwind(AssertUnwindSafe(|| check(&mut world, scenario, aim))).map_err(|_| {
        let files = fs::read_dir(&world.vigil.home).into_iter().flatten().flatten().map(|entry| entry.path());
        let logs = files.filter(|file| file.extension().is_some_and(|extension| extension == "log"));
        Failed { log: logs.filter_map(|log| fs::read_to_string(log).ok()).collect() }
    })
}

fn check(world: &mut World, scenario: &Scenario, aim: Option<&Aim>) -> Passed {
    let injector = Injector::start(&world.vigil);
    world.first = Some([world.vigil.daemon(), world.vigil.keeper()]);
    let trial = Trial { world, injector, aim, seen: RefCell::default() };
    let mut died = false;
    witness::observe(world, || {
        (scenario.play)(&trial);
        let mut newcomer = Script::new(world).launch(json!({}));
        let printing = newcomer.printing(2);
        newcomer.tell(&format!("{printing}; exit 5"));
        newcomer.check_ended(&Truth::exit(5));
        died = [Role::Daemon, Role::Keeper].iter().any(|role| scenario.kills != Some(*role) && world.first_died(*role));
    });
    Passed { seen: trial.seen.take(), died, both_died: world.starts.load(SeqCst) > 0 }
}
