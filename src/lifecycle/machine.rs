//! The whole life of a run: (life, observation, time) → (life, effects).
//!
//! An observation only updates facts. The state is then derived from the facts, in one place, so the
//! order in which the kernel reports things cannot matter, and recovery needs no rules of its own.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::quiet::Quiet;
use super::watchdog::Watchdog;
use super::{
    Action, Cause, Effect, Exit, Health, LaunchFailure, Leftovers, Moment, Mono, News, Observation, Order, Policy,
    Rest, Restart, Signal, State, Status, Then, Time,
};

/// How long a dead main process may go on looking alive while its cgroup settles or its status is on the way.
/// Requests wait that out, so no client sees it.
const SETTLE: Duration = Duration::from_secs(1);

/// Everything that decides a run's state. It is stored whole.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Life {
    pub policy: Policy,
    pub started: Moment,
    state: State,
    main: Main,
    rest: Rest,
    frozen: bool,
    subagents: bool,
    waiting: bool,
    rebooted: bool,
    ending: Option<Termination>,
    /// Until when the main process's end counts as its answer to a cancel.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cancelled_until: Option<Mono>,
    /// When a process of the run was last seen to end.
    last_end: Moment,
    oom_kills: u64,
    oom_took_main: bool,
    idle: Option<Watchdog>,
    asked_for_output: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    quiet: Option<Box<Quiet>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    sleep: Option<Sleep>,
    pulse: Option<Watchdog>,
    health: Option<Health>,
    then: Then,
    replacement: Option<Replacement>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cancelled_by: Option<Cause>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Main {
    Unborn,
    Alive,
    Failed(LaunchFailure),
    Ended {
        status: Status,
        /// The stop that was under way when it ended.
        stopped: Option<Cause>,
        /// Until when it may look alive.
        settle_by: Option<Mono>,
    },
}

/// The run is being hibernated, or was.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Sleep {
    Asleep,
    /// Its agent has a newer run.
    Woken,
    /// It resumes a hibernated run. If it cannot be launched, the agent is still asleep.
    Waking,
}

/// The run's processes are being ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Termination {
    /// None when only the leftovers of a main process that ended by itself are.
    cause: Option<Cause>,
    kill_at: Mono,
    main_first: bool,
    killed: bool,
}

/// The next run of an agent whose last has ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Replacement {
    pub at: Moment,
    pub streak: u32,
    pub due: bool,
}

impl Life {
    pub fn new(policy: Policy, now: Moment) -> Self {
        Self {
            started: now,
            state: State::Starting,
            main: Main::Unborn,
            rest: Rest::Something,
            frozen: false,
            subagents: false,
            waiting: false,
            rebooted: false,
            ending: None,
            cancelled_until: None,
            last_end: now,
            oom_kills: 0,
            oom_took_main: false,
            idle: policy.idle_timeout.map(|limit| Watchdog::new(limit, now.mono)),
            asked_for_output: false,
            quiet: Quiet::new(&policy, now.mono),
            sleep: None,
            pulse: policy.heartbeat.map(|limit| Watchdog::new(limit, now.mono)),
            health: policy.heartbeat.map(|_| Health::Unknown),
            then: Then::Policy,
            replacement: None,
            cancelled_by: None,
            policy,
        }
    }

    /// The only function that changes a life.
    pub fn step(&mut self, observation: Observation, now: Moment) -> Vec<Effect> {
        let mut before = self.clone();
        let mut effects = Vec::new();
        if self.state.is_live() {
            let remind = matches!(observation, Observation::Executed | Observation::Retry);
            self.learn(observation, now, &mut effects);
            self.end_leftovers(now);
            self.state = self.derive_state();
            if self.state != before.state {
                effects.push(Effect::Announce(News::State));
            }
            if self.state.is_live() {
                self.halt_clocks(now);
                let has_main = |life: &Self| !life.main_has_ended();
                if remind || self.ending != before.ending || has_main(self) != has_main(&before) {
                    effects.extend(self.pursue_ending());
                }
            } else {
                self.plan_replacement(now);
                effects.extend(self.cascade());
            }
        } else {
            self.learn_after_end(observation, now, &mut effects);
        }
        // Recovery counts the subagents again, so a change there alone is not worth a commit.
        before.subagents = self.subagents;
        if *self != before && !effects.iter().any(|effect| matches!(effect, Effect::Announce(_))) {
            effects.insert(0, Effect::Save);
        }
        effects
    }

    fn learn(&mut self, observation: Observation, now: Moment, effects: &mut Vec<Effect>) {
        match observation {
            Observation::Executed if self.main == Main::Unborn => self.main = Main::Alive,
            Observation::LaunchFailed(failure) if self.main == Main::Unborn => {
                (self.main, self.rest, self.last_end) = (Main::Failed(failure), Rest::Nothing, now);
            }
            Observation::Executed | Observation::LaunchFailed(_) => {}
            Observation::MainEnded { status, at, rest } => self.learn_of_exit(status, at, rest, now),
            Observation::Cgroup { rest, frozen } => {
                self.frozen = frozen;
                if self.main_has_ended() && self.rest != Rest::Nothing {
                    self.rest = rest;
                    self.last_end = if rest == Rest::Nothing { now } else { self.last_end };
                }
            }
            Observation::Subagents(live) => {
                if self.subagents && !live && self.main_has_ended() {
                    self.last_end = now;
                }
                self.subagents = live;
            }
            Observation::Waiting(waiting) => self.waiting = waiting && self.idle.is_some(),
            Observation::Work(work) => self.quiet.iter_mut().for_each(|quiet| quiet.work = work),
            Observation::Progress => self.quiet.iter_mut().for_each(|quiet| quiet.progress(now.mono)),
            Observation::Hibernate => self.sleep = self.is_undisturbed().then_some(Sleep::Asleep).or(self.sleep),
            Observation::Oom { kills, main_dying } if kills > self.oom_kills => {
                self.oom_kills = kills;
                self.oom_took_main |= main_dying && (!self.main_has_ended() || self.rest == Rest::Settling);
                effects.push(Effect::Announce(News::Oom));
            }
            Observation::Oom { .. } => {}
            Observation::Output(last) => {
                self.asked_for_output = false;
                self.quiet.iter_mut().for_each(|quiet| quiet.output(last.unwrap_or_default()));
                if self.quiet_deadline(Quiet::naps_at).is_some_and(|at| at <= now.mono) {
                    self.sleep = Some(Sleep::Asleep);
                    self.obey(Order::new(Cause::IdleTimeout), now);
                }
                if let Some(idle) = &mut self.idle {
                    idle.feed(last.unwrap_or_default());
                    if idle.has_run_out(now.mono) && self.is_undisturbed() {
                        self.give_up(Cause::IdleTimeout, now);
                    }
                }
            }
            Observation::Heartbeat => {
                if let (true, Some(pulse)) = (self.is_undisturbed(), &mut self.pulse) {
                    pulse.feed(now.mono);
                    if self.health.replace(Health::Healthy) != Some(Health::Healthy) {
                        effects.push(Effect::Announce(News::Healthy));
                    }
                }
            }
            Observation::Stop(order) => self.obey(order, now),
            Observation::Cancel => self.cancelled_until = Some(now.mono + self.policy.grace.0.max(SETTLE)),
            Observation::Tick => self.tick(now, effects),
            Observation::Retry => self.asked_for_output = false,
            Observation::Rebooted => (self.rebooted, self.last_end) = (true, now),
        }
    }

    fn learn_of_exit(&mut self, status: Status, at: Moment, rest: Rest, now: Moment) {
        let cancelled = self.is_cancelled(at.mono).then_some(Cause::Requested);
        match &mut self.main {
            Main::Unborn | Main::Alive => {
                let stopped = self.ending.and_then(|ending| ending.cause).or(cancelled);
                let unsettled = status == Status::Awaited || rest == Rest::Settling;
                self.main = Main::Ended { status, stopped, settle_by: unsettled.then(|| now.mono + SETTLE) };
                (self.rest, self.last_end) = (rest, at);
            }
            Main::Ended { status: known @ Status::Awaited, .. } => *known = status,
            Main::Ended { .. } | Main::Failed(_) => {}
        }
    }

    /// The first cause stands, and a later order can only bring the KILL nearer.
    fn obey(&mut self, order: Order, now: Moment) {
        let kill_at = order.kill_at.unwrap_or(now.mono + self.policy.grace.0);
        let ending = self.ending.get_or_insert(Termination { cause: None, kill_at, main_first: true, killed: false });
        ending.cause.get_or_insert(order.cause);
        ending.kill_at = ending.kill_at.min(kill_at);
        ending.main_first &= order.main_first;
        ending.killed |= ending.kill_at <= now.mono;
        // A shutdown neither brings back what someone stopped nor forgets a restart that someone asked for.
        if order.then != Then::Return || self.then == Then::Policy {
            self.then = order.then;
        }
    }

    fn give_up(&mut self, cause: Cause, now: Moment) {
        self.obey(Order { then: Then::Policy, ..Order::new(cause) }, now);
    }

    fn tick(&mut self, now: Moment, effects: &mut Vec<Effect>) {
        if let Main::Ended { settle_by, .. } = &mut self.main {
            settle_by.take_if(|by| *by <= now.mono);
        }
        let ran_out = |dog: &Option<Watchdog>| {
            self.main == Main::Alive && dog.as_ref().is_some_and(|dog| dog.has_run_out(now.mono))
        };
        let (silent, idle) = (ran_out(&self.pulse), ran_out(&self.idle));
        let [stalled, drowsy] =
            [Quiet::stalls_at, Quiet::naps_at].map(|at| self.quiet_deadline(at).is_some_and(|at| at <= now.mono));
        if let Some(ending) = &mut self.ending {
            ending.killed |= ending.kill_at <= now.mono;
        } else if self.timeout_at().is_some_and(|at| at <= now.mono) {
            self.give_up(Cause::Timeout, now);
        } else if silent {
            self.health = Some(Health::Unhealthy);
            self.give_up(Cause::Unhealthy, now);
        } else if stalled {
            self.give_up(Cause::IdleTimeout, now);
        } else if (idle || drowsy) && !self.asked_for_output {
            self.asked_for_output = true;
            effects.push(Effect::Act(Action::AskOutput));
        }
    }

    /// Once the main process is gone, the rest goes too; with `keep`, only once none of it is the run's own.
    fn end_leftovers(&mut self, now: Moment) {
        let lingers = self.policy.leftovers == Leftovers::Keep && self.rest != Rest::Nothing;
        if self.main_has_ended() && !self.is_settling() && !lingers && self.ending.is_none() {
            let kill_at = now.mono + self.policy.grace.0;
            self.ending = Some(Termination { cause: None, kill_at, main_first: false, killed: false });
        }
    }

    fn derive_state(&self) -> State {
        let gone = self.main_has_ended() && !self.awaits_status() && self.rest == Rest::Nothing && !self.subagents;
        if gone || self.rebooted {
            return self.result().0;
        }
        match (&self.main, self.ending) {
            (_, Some(_)) => State::Stopping,
            (Main::Unborn, None) => State::Starting,
            (Main::Ended { .. }, None) if self.is_settling() => self.state,
            (_, None) if self.frozen => State::Paused,
            (Main::Alive, None) => State::Running,
            (Main::Ended { .. } | Main::Failed(_), None) => State::Lingering,
        }
    }

    fn result(&self) -> (State, Cause) {
        match &self.main {
            _ if self.rebooted => (State::Lost, Cause::Reboot),
            Main::Failed(_) => (State::Error, Cause::Launch),
            Main::Ended { stopped: Some(cause), .. } => (State::Stopped, *cause),
            Main::Ended { status: Status::Known(exit), .. } => match *exit {
                Exit::Code(0) => (State::Exited, Cause::ExitCode),
                Exit::Code(_) => (State::Crashed, Cause::ExitCode),
                Exit::Signal(Signal::KILL) if self.oom_took_main => (State::Crashed, Cause::Oom),
                Exit::Signal(_) => (State::Crashed, Cause::Signal),
            },
            Main::Ended { .. } | Main::Unborn | Main::Alive => (State::Lost, Cause::StatusUnavailable),
        }
    }

    fn quiet_deadline(&self, which: fn(&Quiet) -> Option<Mono>) -> Option<Mono> {
        self.quiet.as_deref().filter(|_| self.is_undisturbed()).and_then(which)
    }

    fn halt_clocks(&mut self, now: Moment) {
        self.quiet.iter_mut().for_each(|quiet| quiet.halt(self.frozen, now.mono));
        for (dog, halted) in [(&mut self.idle, self.frozen || self.waiting), (&mut self.pulse, self.frozen)] {
            dog.iter_mut().for_each(|dog| dog.set_halted(halted, now.mono));
        }
    }

    /// All that the ending calls for now. Each of these effects can be repeated without harm.
    fn pursue_ending(&self) -> Vec<Effect> {
        match self.ending {
            None => Vec::new(),
            Some(ending) if ending.killed => self.cascade().into_iter().chain([Effect::Act(Action::Kill)]).collect(),
            // Until the exec there is nothing that could handle a TERM.
            Some(_) if self.main == Main::Unborn => self.cascade().into_iter().collect(),
            Some(ending) if ending.main_first && self.main == Main::Alive => vec![Effect::Act(Action::TermMain)],
            Some(_) => self.cascade().into_iter().chain([Effect::Act(Action::TermAll)]).collect(),
        }
    }

    /// A stop takes the whole subtree within its own grace. A run's own end spares background subagents.
    fn cascade(&self) -> Option<Effect> {
        let ending = self.ending.filter(|_| !self.rebooted)?;
        let order = match ending.cause {
            Some(Cause::Shutdown) => Order::new(Cause::Shutdown),
            Some(_) => Order { kill_at: Some(ending.kill_at), ..Order::new(Cause::ParentEnded) },
            None => Order::new(Cause::ParentEnded),
        };
        Some(Effect::StopSubagents { order, background_too: ending.cause.is_some() })
    }

    fn plan_replacement(&mut self, now: Moment) {
        let at_once = Some(Replacement { at: now, streak: 0, due: false });
        self.replacement = match (self.then, self.policy.restart) {
            (Then::Again, _) => at_once,
            (Then::Stay, _) | (_, Restart::Never) => None,
            (Then::Return, _) => at_once,
            (Then::Policy, _) if self.rebooted => at_once,
            (Then::Policy, Restart::OnFailure) if self.state == State::Exited => None,
            (Then::Policy, Restart::OnFailure | Restart::Always) => {
                self.next_backoff().map(|(delay, streak)| Replacement { at: self.last_end + delay, streak, due: false })
            }
        };
    }

    fn next_backoff(&self) -> Option<(Duration, u32)> {
        self.policy.backoff.after(self.last_end.mono.since(self.started.mono))
    }

    /// Nothing about an ended run changes but its replacement.
    fn learn_after_end(&mut self, observation: Observation, now: Moment, effects: &mut Vec<Effect>) {
        let Some(replacement) = &mut self.replacement else {
            return;
        };
        match observation {
            Observation::Stop(Order { then: Then::Stay, cause, .. }) => {
                (self.replacement, self.cancelled_by) = (None, Some(cause));
                effects.push(Effect::Announce(News::RestartCancelled));
            }
            Observation::Rebooted => replacement.at = now,
            Observation::Tick | Observation::Retry if replacement.at.mono <= now.mono => {
                replacement.due = true;
                effects.push(Effect::Act(Action::Replace));
            }
            _ => {}
        }
    }

    /// When [`Observation::Tick`] is next needed.
    pub fn deadline(&self) -> Option<Mono> {
        if !self.state.is_live() {
            return self.replacement.filter(|replacement| !replacement.due).map(|replacement| replacement.at.mono);
        }
        let watched = |dog: &Option<Watchdog>| dog.as_ref().filter(|_| self.is_undisturbed())?.deadline();
        let settle_by = if let Main::Ended { settle_by, .. } = self.main { settle_by } else { None };
        let end = match self.ending {
            Some(ending) => (!ending.killed).then_some(ending.kill_at),
            None => self.timeout_at(),
        };
        let by_output = [watched(&self.idle), self.quiet_deadline(Quiet::naps_at)];
        [settle_by, end, watched(&self.pulse), self.quiet_deadline(Quiet::stalls_at)]
            .into_iter()
            .chain(by_output.into_iter().filter(|_| !self.asked_for_output))
            .flatten()
            .min()
    }

    fn timeout_at(&self) -> Option<Mono> {
        self.policy.timeout.map(|timeout| self.started.mono + timeout.0)
    }

    fn is_cancelled(&self, now: Mono) -> bool {
        self.cancelled_until.is_some_and(|until| now <= until)
    }

    /// Whether its main process has ended, or has been told to.
    pub fn is_on_its_way_out(&self, now: Mono) -> bool {
        self.main_has_ended() || self.ending.is_some() || self.is_cancelled(now)
    }

    fn is_undisturbed(&self) -> bool {
        self.main == Main::Alive && self.ending.is_none()
    }

    /// Whether the main process is dead and the state is yet to show it.
    pub fn is_settling(&self) -> bool {
        matches!(self.main, Main::Ended { settle_by: Some(_), .. })
            && self.state.is_live()
            && (self.awaits_status() || self.rest == Rest::Settling)
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn cause(&self) -> Option<Cause> {
        (!self.state.is_live()).then(|| self.result().1)
    }

    pub fn ended_at(&self) -> Option<Time> {
        (!self.state.is_live()).then(|| self.last_end.wall.max(self.started.wall))
    }

    pub fn exit(&self) -> Option<Exit> {
        if let Main::Ended { status: Status::Known(exit), .. } = self.main { Some(exit) } else { None }
    }

    pub fn failure(&self) -> Option<&LaunchFailure> {
        if let Main::Failed(failure) = &self.main { Some(failure) } else { None }
    }

    pub fn is_unborn(&self) -> bool {
        self.main == Main::Unborn && self.state.is_live()
    }

    pub fn main_has_ended(&self) -> bool {
        matches!(self.main, Main::Ended { .. } | Main::Failed(_)) || self.rebooted
    }

    pub fn awaits_status(&self) -> bool {
        matches!(self.main, Main::Ended { status: Status::Awaited, .. })
    }

    /// When the run's processes get, or got, KILL.
    pub fn kill_at(&self) -> Option<Mono> {
        self.ending.map(|ending| ending.kill_at)
    }

    /// The order that would bring a life from before its stop to this one, and whether the main process had ended
    /// by itself before that order came. It stands in for a stop that the database cannot take.
    pub fn order_given(&self) -> Option<(Order, bool)> {
        let order = self.ending.and_then(|Termination { cause, kill_at, main_first, .. }| {
            Some(Order { cause: cause?, kill_at: Some(kill_at), main_first, then: self.then })
        });
        let ended_first = matches!(self.main, Main::Ended { stopped: None, .. } | Main::Failed(_));
        let is_final = !self.state.is_live() && self.replacement.is_none();
        match order {
            Some(order) => Some((Order { then: if is_final { Then::Stay } else { order.then }, ..order }, ended_first)),
            None => (is_final && self.policy.restart != Restart::Never).then(|| (Order::new(Cause::Requested), true)),
        }
    }

    pub fn is_frozen(&self) -> bool {
        self.frozen
    }

    pub fn oom_kills(&self) -> u64 {
        self.oom_kills
    }

    pub fn health(&self) -> Option<Health> {
        self.health
    }

    pub fn replacement(&self) -> Option<Replacement> {
        self.replacement
    }

    /// Its `max_restarts`, if that alone is why no run follows it.
    pub fn restarts_used_up(&self) -> Option<u32> {
        let is_called_for = match self.policy.restart {
            Restart::Never => false,
            Restart::OnFailure => self.state != State::Exited,
            Restart::Always => true,
        };
        let is_up_to_policy = !self.state.is_live() && self.then == Then::Policy && !self.rebooted;
        self.policy.backoff.max_restarts.filter(|_| is_called_for && is_up_to_policy && self.next_backoff().is_none())
    }

    /// The cause of the order that cancelled its pending restart.
    pub fn restart_cancelled_by(&self) -> Option<Cause> {
        self.cancelled_by
    }

    /// Whether its stop, under way or over, is a hibernation, or it has failed to end one.
    pub fn hibernates(&self) -> bool {
        match self.sleep {
            Some(Sleep::Waking) => self.state == State::Error && self.replacement().is_none(),
            sleep => sleep.is_some() && matches!(self.state, State::Stopping | State::Stopped | State::Lost),
        }
    }

    /// Whether it is hibernated, and still its agent's latest run.
    pub fn is_asleep(&self) -> bool {
        self.sleep != Some(Sleep::Woken) && self.hibernates() && !self.state.is_live()
    }

    /// Whether a deadline goes by its items.
    pub fn heeds_work(&self) -> bool {
        self.quiet.is_some()
    }

    /// The same life once its agent has a newer run.
    pub fn replaced(&self) -> Self {
        let sleep = self.sleep.filter(|sleep| *sleep != Sleep::Waking).map(|_| Sleep::Woken);
        Self { replacement: None, sleep, ..self.clone() }
    }

    /// The same new life, as one that resumes a hibernated run.
    pub fn waking(self) -> Self {
        Self { sleep: Some(Sleep::Waking), ..self }
    }
}
