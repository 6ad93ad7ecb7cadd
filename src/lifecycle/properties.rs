//! What must hold of the state machine, whatever it is told and in whatever order.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

fn moment(millis: u64) -> Moment {
    Moment { wall: Time::from_micros(0), mono: Mono(0) } + Duration::from_millis(millis)
}

fn one_of<T: Clone + std::fmt::Debug + 'static>(choices: &[T]) -> impl Strategy<Value = T> + use<T> {
    proptest::sample::select(choices.to_vec())
}

fn policy() -> impl Strategy<Value = Policy> {
    let span = || (0..400u64).prop_map(|millis| Span(Duration::from_millis(millis)));
    let limit = || proptest::option::weighted(0.3, span());
    let restart = one_of(&[Restart::Never, Restart::OnFailure, Restart::Always]);
    (span(), one_of(&[Leftovers::Stop, Leftovers::Keep]), [(); 5].map(|()| limit()), restart, span()).prop_map(
        |(grace, leftovers, [timeout, idle_timeout, activity_timeout, hibernate_after, heartbeat], restart, first)| {
            let backoff = Backoff { first: Some(first), ..Backoff::default() };
            Policy {
                grace,
                leftovers,
                timeout,
                idle_timeout,
                activity_timeout,
                hibernate_after,
                heartbeat,
                restart,
                backoff,
            }
        },
    )
}

fn observation() -> impl Strategy<Value = Observation> {
    let rest = || one_of(&[Rest::Nothing, Rest::Settling, Rest::Something]);
    let mono = || proptest::option::of((0..2000u64).prop_map(|millis| moment(millis).mono));
    let known = [Exit::Code(0), Exit::Code(3), Exit::Signal(Signal::KILL)].map(Status::Known);
    let status = one_of(&[&known[..], &[Status::Awaited, Status::Unavailable]].concat());
    let cause = one_of(&[Cause::Requested, Cause::ParentEnded, Cause::OwnerDied, Cause::Shutdown]);
    let then = one_of(&[Then::Stay, Then::Again, Then::Return]);
    let failure = LaunchFailure { step: "exec".into(), errno: None, message: String::new() };
    prop_oneof![
        12 => Just(Observation::Executed),
        1 => Just(Observation::LaunchFailed(failure)),
        8 => (status, rest()).prop_map(|(status, rest)| Observation::MainEnded { status, at: moment(1), rest }),
        12 => (rest(), any::<bool>()).prop_map(|(rest, frozen)| Observation::Cgroup { rest, frozen }),
        8 => any::<bool>().prop_map(Observation::Subagents),
        4 => any::<bool>().prop_map(Observation::Waiting),
        4 => one_of(&[super::Work::Awaited, super::Work::Other, super::Work::Resting]).prop_map(Observation::Work),
        2 => one_of(&[Observation::Progress, Observation::Hibernate]),
        2 => (0..3u64, any::<bool>()).prop_map(|(kills, main_dying)| Observation::Oom { kills, main_dying }),
        4 => mono().prop_map(Observation::Output),
        4 => Just(Observation::Heartbeat),
        4 => (cause, mono(), any::<bool>(), then)
            .prop_map(|(cause, kill_at, main_first, then)| Observation::Stop(Order { cause, kill_at, main_first, then })),
        12 => Just(Observation::Tick),
        2 => Just(Observation::Retry),
        1 => Just(Observation::Rebooted),
    ]
}

/// What the observations so far say that the kernel holds, kept apart from the machine's own account.
#[derive(Default)]
struct Kernel {
    executed: bool,
    main_gone: bool,
    rest_gone: bool,
    subagents: bool,
    rebooted: bool,
}

impl Kernel {
    fn follow(&mut self, observation: &Observation) {
        match observation {
            Observation::Executed => self.executed = true,
            Observation::LaunchFailed(_) if !self.executed && !self.main_gone => {
                (self.main_gone, self.rest_gone) = (true, true)
            }
            Observation::MainEnded { rest, .. } if !self.main_gone => {
                (self.main_gone, self.rest_gone) = (true, *rest == Rest::Nothing)
            }
            Observation::Cgroup { rest: Rest::Nothing, .. } => self.rest_gone = self.main_gone,
            Observation::Subagents(live) => self.subagents = *live,
            Observation::Rebooted => self.rebooted = true,
            _ => {}
        }
    }

    fn is_empty(&self) -> bool {
        self.rebooted || (self.main_gone && self.rest_gone && !self.subagents)
    }
}

proptest! {
    #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_order_of_observations_keeps_the_promises(
        policy in policy(),
        steps in proptest::collection::vec((observation(), prop_oneof![9 => 0..120u64, 1 => Just(1000)]), 1..30),
    ) {
        let (mut life, mut kernel, mut millis) = (Life::new(policy, moment(0)), Kernel::default(), 0);
        for (observation, later) in steps {
            millis += later;
            let (before, ticked) = (life.clone(), observation == Observation::Tick);
            let result = |life: &Life| (life.state(), life.cause(), life.exit(), life.ended_at());
            kernel.follow(&observation);
            let effects = life.step(observation, moment(millis));

            if !before.state().is_live() {
                prop_assert_eq!(result(&life), result(&before), "a terminal state changed");
            } else if !life.state().is_live() {
                prop_assert!(kernel.is_empty(), "terminal while populated");
            } else {
                prop_assert!(!kernel.is_empty() || life.awaits_status(), "live while empty");
            }
            let announced = effects.iter().filter(|effect| **effect == Effect::Announce(News::State)).count();
            prop_assert_eq!(announced, usize::from(life.state() != before.state()), "one event for each change");
            prop_assert!(life.state() != State::Running || !kernel.main_gone || life.is_settling(), "dead, yet running");
            prop_assert!(life.state() != State::Lingering || life.policy.leftovers == Leftovers::Keep);
            if ticked && before.state().is_live() == life.state().is_live() && life.kill_at() == before.kill_at() {
                prop_assert!(life.deadline().is_none_or(|at| at > moment(millis).mono), "a deadline would spin");
            }
        }
        prop_assert_eq!(&serde_json::from_str::<Life>(&serde_json::to_string(&life).unwrap()).unwrap(), &life);
    }
}

#[test]
fn a_cgroup_that_empties_just_after_its_lone_process_is_no_leftover() {
    for leftovers in [Leftovers::Stop, Leftovers::Keep] {
        let mut life = Life::new(Policy { leftovers, ..Policy::default() }, moment(0));
        life.step(Observation::Executed, moment(1));
        let ended =
            Observation::MainEnded { status: Status::Known(Exit::Code(0)), at: moment(2), rest: Rest::Settling };
        assert_eq!(life.step(ended, moment(2)), [Effect::Save]);
        life.step(Observation::Cgroup { rest: Rest::Nothing, frozen: false }, moment(15));
        assert_eq!(life.state(), State::Exited);
    }
}

#[test]
fn a_wall_clock_that_steps_back_moves_no_deadline() {
    let mut life = Life::new(Policy::default(), moment(0));
    life.step(Observation::Executed, moment(1));
    life.step(Observation::Stop(Order::new(Cause::Requested)), moment(5));
    let stepped_back = Moment { wall: Time::from_micros(-3_600_000_000), ..moment(10_005) };
    assert!(life.step(Observation::Tick, stepped_back).contains(&Effect::Act(Action::Kill)));
}

#[test]
fn only_the_kill_that_took_the_main_process_is_its_cause() {
    for (main_dying, cause) in [(true, Cause::Oom), (false, Cause::Signal)] {
        let mut life = Life::new(Policy::default(), moment(0));
        life.step(Observation::Executed, moment(1));
        life.step(Observation::Oom { kills: 1, main_dying }, moment(2));
        life.step(Observation::Oom { kills: 1, main_dying: true }, moment(3));
        let status = Status::Known(Exit::Signal(Signal::KILL));
        life.step(Observation::MainEnded { status, at: moment(3), rest: Rest::Nothing }, moment(3));
        assert_eq!(life.cause(), Some(cause));
    }
}
