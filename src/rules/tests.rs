//! The rules, on trees that exist only in memory.

use std::time::Duration;

use super::access::{Request, Scope};
use super::items::{self, Closed};
use super::owners::{self, Consequence, Role};
use super::tree::{Step, Tree};
use super::{Declared, Origin, Record, admission, restart};
use crate::api::limits::{DATA_BYTES, DEPTH, OPEN_DATA_BYTES};
use crate::api::{Code, Item, ItemKind, ItemState, Launch, OpenItem};
use crate::config::{Capacity, Defaults};
use crate::lifecycle::*;

fn at(millis: u64) -> Moment {
    Moment { wall: Time::from_micros(0), mono: Mono(0) } + Duration::from_millis(millis)
}

/// A tree with the daemon's part in cascades: orders are passed on, and the rest is kept as text.
#[derive(Default)]
struct World {
    tree: Tree,
    log: Vec<String>,
}

impl World {
    fn launch(&mut self, number: u64, parent: Option<u64>, launch: Launch) -> RunId {
        let (id, defaults) = (RunId(number), Defaults::default());
        let life = Life::new(admission::policy(&launch, &defaults, 0, 0), at(0));
        let blank = Record::new(id, format!("run{number}"), Origin::Detached, life, String::new());
        let parent = parent.and_then(|parent| self.tree.get(RunId(parent)));
        self.tree.enter(admission::record(blank, &launch, parent, &defaults, "/agents".as_ref()));
        self.tree.recount(id, at(0));
        self.observe(id, Observation::Executed, 0);
        self.log.clear();
        id
    }

    fn observe(&mut self, id: RunId, observation: Observation, millis: u64) {
        self.tree.observe(id, observation, at(millis));
        for step in self.tree.take_steps() {
            match step {
                Step::Announce(name, record) => self.log.push(format!("{} {name}", record.name)),
                Step::Ended(id) => self.log.push(format!("run{} {}", id.0, self.state(id))),
                Step::Close(_, items) => self.log.extend(names(&items)),
                Step::Order(id, order) => self.observe(id, Observation::Stop(order), millis),
                Step::Save(_) | Step::Deadline(..) | Step::Act(..) => {}
            }
        }
    }

    fn exit(&mut self, id: RunId, code: u8) {
        let status = Status::Known(Exit::Code(code));
        self.observe(id, Observation::MainEnded { status, at: at(1), rest: Rest::Nothing }, 1);
    }

    fn open(&mut self, run: RunId, item: Item, expires: Option<u64>) {
        self.tree.change_items(run, at(0), |items| items.add(&item, expires.map(|millis| at(millis).mono)));
    }

    fn record(&self, id: RunId) -> &Record {
        self.tree.get(id).unwrap()
    }

    fn state(&self, id: RunId) -> State {
        self.record(id).life.state()
    }

    fn lineage(&self, id: RunId) -> Vec<Record> {
        self.tree.lineage(id).cloned().collect()
    }
}

fn names(closed: &[Closed]) -> Vec<String> {
    closed.iter().map(|item| format!("{} {}", item.id, item.state)).collect()
}

fn item(id: &str, kind: ItemKind, parent: Option<&str>) -> Item {
    let state = if kind == ItemKind::Approval { "pending" } else { "running" };
    let json = serde_json::json!({"id": id, "run": RunId(1), "parent": parent, "kind": kind, "state": state,
        "background": false, "mirrored": false, "started_at": at(0).wall});
    serde_json::from_value(json).unwrap()
}

fn plain() -> Launch {
    Launch::default()
}

fn background() -> Launch {
    Launch { background: true, ..plain() }
}

#[test]
fn a_parent_that_ends_stops_its_subagents_and_spares_background_ones() {
    let mut world = World::default();
    let [top, helper, spared] = [(1, None, plain()), (2, Some(1), plain()), (3, Some(1), background())]
        .map(|(number, parent, launch)| world.launch(number, parent, launch));
    world.exit(top, 0);
    world.exit(helper, 143);
    world.exit(spared, 0);
    let expected = ["run1 stopping", "run2 stopping", "run2 stopped", "run1 exited", "run3 exited", "run1 drained"];
    assert_eq!(world.log, expected);
    assert_eq!(world.record(helper).life.cause(), Some(Cause::ParentEnded));
}

#[test]
fn a_stop_reaches_a_background_subagent_below_one_that_has_ended() {
    let mut world = World::default();
    let [top, middle, deep] = [(1, None, plain()), (2, Some(1), plain()), (3, Some(2), background())]
        .map(|(number, parent, launch)| world.launch(number, parent, launch));
    world.exit(middle, 0);
    assert!(world.record(middle).check_ended().is_err_and(|error| error.code == Code::AgentLive));
    world.observe(top, Observation::Stop(Order::new(Cause::Requested)), 2);
    assert_eq!([top, middle, deep].map(|id| world.state(id)), [State::Stopping, State::Exited, State::Stopping]);
    assert_eq!(world.tree.subtree(top), [deep, middle, top]);
}

#[test]
fn items_close_innermost_first_and_a_background_one_outlives_only_its_holder() {
    let mut world = World::default();
    let run = world.launch(1, None, plain());
    world.open(run, item("turn", ItemKind::Turn, None), None);
    world.open(run, item("first", ItemKind::Tool, Some("turn")), None);
    world.open(run, Item { background: true, ..item("server", ItemKind::Command, Some("turn")) }, None);
    world.open(run, item("second", ItemKind::Tool, Some("turn")), None);
    world.open(run, item("ask", ItemKind::Approval, Some("first")), None);
    let closed = world.tree.node(run).unwrap().items.ended_with("turn", ItemState::Failed);
    assert_eq!(names(&closed), ["ask expired", "first interrupted", "second interrupted", "turn failed"]);
    world.tree.change_items(run, at(0), |items| items.remove(&closed));
    world.exit(run, 0);
    assert_eq!(world.log, ["server interrupted", "run1 exited"]);
}

#[test]
fn an_item_closes_with_its_subagent_or_at_its_deadline() {
    let mut world = World::default();
    let (top, child) = (world.launch(1, None, plain()), world.launch(2, Some(1), plain()));
    world.open(top, Item { child: Some(child), ..item("bound", ItemKind::Subagent, None) }, None);
    world.open(top, item("ask", ItemKind::Approval, None), Some(50));
    world.tree.review_activity(top, at(0));
    world.tree.take_steps();
    world.exit(child, 3);
    world.observe(top, Observation::Tick, 49);
    assert_eq!(world.log, ["bound failed", "run2 crashed"]);
    world.observe(top, Observation::Tick, 50);
    assert_eq!(world.log[2..], ["ask expired", "run1 activity"]);
}

#[test]
fn an_open_approval_halts_the_idle_clock() {
    let mut world = World::default();
    let run = world.launch(1, None, Launch { idle_timeout: Some(Span(Duration::from_millis(10))), ..plain() });
    assert_eq!(world.record(run).life.deadline(), Some(at(10).mono));
    world.open(run, item("ask", ItemKind::Approval, None), None);
    assert_eq!(world.record(run).life.deadline(), None);
}

#[test]
fn a_second_turn_needs_to_supersede_and_open_data_has_a_budget() {
    let mut world = World::default();
    let run = world.launch(1, None, plain());
    let admit = |world: &World, open: OpenItem| {
        let node = world.tree.node(run).unwrap();
        node.items.admit(&node.record, &open).map(|closed| names(&closed)).map_err(|error| error.code)
    };
    world.open(run, item("turn", ItemKind::Turn, None), None);
    let turn = OpenItem::new(ItemKind::Turn);
    assert_eq!(admit(&world, turn.clone()), Err(Code::AgentBusy));
    assert_eq!(admit(&world, OpenItem { session: Some("other".into()), ..turn.clone() }), Ok(Vec::new()));
    assert_eq!(admit(&world, OpenItem { supersede: true, ..turn }), Ok(vec!["turn interrupted".into()]));

    let data = Some(format!("\"{}\"", "x".repeat(DATA_BYTES - 2)).parse().unwrap());
    for _ in 0..OPEN_DATA_BYTES / DATA_BYTES {
        world.open(run, Item { data: data.clone(), ..item("large", ItemKind::Tool, None) }, None);
    }
    let tool = OpenItem::new(ItemKind::Tool);
    assert_eq!(admit(&world, OpenItem { data: Some("1".parse().unwrap()), ..tool.clone() }), Err(Code::TooLarge));
    assert_eq!(admit(&world, tool), Ok(Vec::new()));
}

#[test]
fn only_the_first_answer_wins_and_none_reaches_a_dead_agent() {
    let mut world = World::default();
    let run = world.launch(1, None, plain());
    let end = |world: &World, state, asked| {
        let approval = Item { state, ..item("ask", ItemKind::Approval, None) };
        items::end_state(&approval, asked, world.record(run)).map_err(|error| error.code)
    };
    let allow = Some(ItemState::Allowed);
    assert_eq!(end(&world, ItemState::Pending, allow), Ok(allow));
    assert_eq!(end(&world, ItemState::Allowed, allow), Err(Code::ItemClosed));
    assert_eq!(end(&world, ItemState::Expired, allow), Err(Code::ApprovalExpired));
    assert_eq!(end(&world, ItemState::Expired, None), Ok(None));
    let status = Status::Known(Exit::Code(0));
    world.observe(run, Observation::MainEnded { status, at: at(1), rest: Rest::Something }, 1);
    assert_eq!(end(&world, ItemState::Pending, allow), Ok(Some(ItemState::Expired)));
}

#[test]
fn admission_counts_live_runs_labels_and_depth() {
    let mut world = World::default();
    let labels = |team: &str| [("team".to_owned(), team.to_owned())].into();
    let first = world.launch(1, None, Launch { labels: labels("a"), ..plain() });
    let caps = Capacity { runs: Some(2), labels: [("team".to_owned(), 1)].into() };
    let admits = |world: &World, team| admission::check_caps(&world.tree, &labels(team), &caps).is_ok();
    assert!(!admits(&world, "a") && admits(&world, "b"));
    assert_eq!(admission::must_wait_for(world.record(first)).unwrap_err().code, Code::AgentBusy);
    let deepest = (2..=DEPTH as u64 + 1).map(|number| world.launch(number, Some(number - 1), plain())).last().unwrap();
    assert!(!admits(&world, "b"));
    assert_eq!(admission::check_parent(&world.tree, world.record(deepest)).unwrap_err().code, Code::TooLarge);
    assert!(admission::check_parent(&world.tree, world.record(RunId(deepest.0 - 1))).is_ok());
}

#[test]
fn the_next_run_keeps_its_isolation_when_its_parent_is_gone() {
    let mut world = World::default();
    let top = world.launch(1, None, Launch { isolate_signals: true, ..plain() });
    let child = world.launch(2, Some(1), background());
    let next = |world: &World| {
        let stored = Declared { launch: background(), source: None, attributes: Default::default() };
        restart::next_launch(&world.tree, world.record(child), Some(stored), false).unwrap().launch
    };
    assert_eq!(next(&world).parent, Some(top.to_string()));
    world.exit(top, 0);
    assert_eq!(next(&world), Launch { no_parent: true, isolate_signals: true, ..plain() });
    assert!(
        restart::obstacle(&world.tree, world.record(top), &Capacity::default()).is_some(),
        "it still has a subagent"
    );
}

#[test]
fn the_order_that_a_life_gives_brings_an_earlier_one_to_the_same_end() {
    let failed = Observation::MainEnded { status: Status::Known(Exit::Code(1)), at: at(2), rest: Rest::Nothing };
    let stop = Observation::Stop(Order::new(Cause::Requested));
    let timeout = Some(Span(Duration::from_millis(1)));
    for history in [[&stop, &failed], [&failed, &stop], [&Observation::Tick, &failed]] {
        let mut recorded = Life::new(Policy { restart: Restart::OnFailure, timeout, ..Policy::default() }, at(0));
        recorded.step(Observation::Executed, at(0));
        let mut real = recorded.clone();
        history.into_iter().for_each(|observation| drop(real.step(observation.clone(), at(2))));
        let (order, after_exit) = real.order_given().unwrap();
        let mut replay = [Observation::Stop(order), failed.clone()];
        replay.rotate_left(after_exit.into());
        replay.into_iter().for_each(|observation| drop(recorded.step(observation, at(3))));
        let end = |life: &Life| (life.state(), life.cause(), life.replacement().is_some());
        assert_eq!(end(&recorded), end(&real), "{history:?}");
    }
}

#[test]
fn a_dead_owner_or_foreground_client_stops_a_run_and_a_dead_exec_does_not() {
    let mut world = World::default();
    let foreground = world.launch(1, None, Launch { foreground: Some(Vec::new()), ..plain() });
    let in_place = world.launch(2, Some(1), Launch { in_place: true, ..plain() });
    let after = |world: &World, role, id| owners::after_death(role, world.record(id));
    assert_eq!(after(&world, Role::Client, foreground), Consequence::Stop);
    assert_eq!(after(&world, Role::Client, in_place), Consequence::Nothing);
    assert_eq!(after(&world, Role::Owner, in_place), Consequence::Stop);
    world.exit(foreground, 0);
    assert_eq!(after(&world, Role::Client, foreground), Consequence::Nothing);
}

#[test]
fn an_isolated_caller_reaches_its_own_tree_and_nothing_else() {
    let mut world = World::default();
    let isolated = Launch { isolate_signals: true, ..plain() };
    let [top, root, inner, sibling] =
        [(1, None, plain()), (2, Some(1), isolated), (3, Some(2), plain()), (4, Some(1), plain())]
            .map(|(number, parent, launch)| world.launch(number, parent, launch));
    assert_eq!(Scope::of(&world.tree, Some(sibling)), Scope::Host);
    let scope = Scope::of(&world.tree, Some(inner));
    for (id, allowed) in [(top, false), (root, true), (inner, true), (sibling, false)] {
        let lineage = world.lineage(id);
        for request in [Request::Change(&lineage), Request::LaunchBelow(&lineage), Request::TakeName(&lineage)] {
            assert_eq!(scope.allow(request).is_ok(), allowed, "{id}");
        }
    }
    for request in [Request::Answer, Request::Manage, Request::LaunchBelow(&[])] {
        assert_eq!(scope.allow(request).unwrap_err().code, Code::Forbidden);
    }
    assert!(scope.allow(Request::Read).is_ok());
}
