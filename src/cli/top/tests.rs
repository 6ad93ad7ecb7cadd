//! `top` as it is drawn. `UPDATE_SNAPSHOTS=1` rewrites the pictures in `snapshots/`.

use std::time::{Duration, Instant};

use ratatui::Terminal;
use ratatui::backend::TestBackend;
use serde_json::{Value, from_str, json};

use super::board::Board;
use super::keys::{Decoder, Key};
use super::state::{Command, Top};
use super::{pane, view};
use crate::api::{Event, Item, Run, RunId, Time, TtySize, Usage};

const START: &str = "2026-01-02T03:00:00Z";
const NOW: &str = "2026-01-02T03:04:05Z";

fn built<T: serde::de::DeserializeOwned>(mut base: Value, fields: Value) -> T {
    base.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    from_str(&base.to_string()).unwrap()
}

fn run(id: u64, name: &str, fields: Value) -> Run {
    let base = json!({"id": RunId(id), "name": name, "attempt": 1, "background": false, "state": "running",
        "pid": 4000 + id, "command": ["claude", "-p", "fix it"], "labels": {}, "started_at": START, "restart": "never",
        "archived": false, "tracked": false, "tty": false, "limits": {}, "oom_kills": 0, "usage": {}, "tree_usage": {},
        "input_bytes": 0});
    built(base, fields)
}

fn item(id: &str, run: u64, fields: Value) -> Item {
    let base = json!({"id": id, "run": RunId(run), "kind": "approval", "state": "pending", "background": false,
        "mirrored": false, "started_at": START});
    built(base, fields)
}

fn event(kind: &str, run: Option<Run>, item: Option<Item>) -> Event {
    Event { run, item, ..Event::bare(1, "", NOW.parse().unwrap(), kind.into()) }
}

fn top_of(runs: Vec<Run>, items: Vec<Item>) -> Top {
    let mut top = Top::default();
    top.board = Board::new(runs, items);
    top
}

fn a_team() -> Top {
    let crashed = json!({"state": "crashed", "exit_code": 3, "ended_at": "2026-01-02T03:01:00Z",
        "next_restart_at": "2026-01-02T03:04:09Z"});
    let runs = vec![
        run(1, "fixer", json!({"tty": true})),
        run(2, "fixer/tests", json!({"parent": RunId(1), "command": ["cargo", "test"]})),
        run(3, "flaky", crashed),
        run(4, "fixer/lint", json!({"parent": RunId(1), "state": "paused"})),
        run(5, "a-reviewer-with-a-name-that-is-far-too-long-12", json!({})),
    ];
    let items = vec![
        item("i_1", 1, json!({"title": "git push \x1b[2J", "data": {"force": true}})),
        item("i_2", 5, json!({"kind": "turn", "state": "running", "title": "review"})),
    ];
    top_of(runs, items)
}

fn drawn(top: &mut Top, cols: u16, rows: u16) -> String {
    let mut terminal = Terminal::new(TestBackend::new(cols, rows)).unwrap();
    let frame = terminal.draw(|frame| _ = view::draw(frame, top, NOW.parse::<Time>().unwrap())).unwrap();
    let line = |row| (0..cols).map(|col| frame.buffer[(col, row)].symbol()).collect::<String>();
    (0..rows).map(|row| format!("{}\n", line(row).trim_end())).collect()
}

fn press(top: &mut Top, typed: &str) -> Vec<Command> {
    drawn(top, 80, 24);
    Decoder::default().keys(typed.as_bytes()).into_iter().filter_map(|key| top.press(key)).collect()
}

fn listed(top: &mut Top) -> Vec<u64> {
    drawn(top, 80, 24);
    top.rows.iter().map(|row| row.run.0).collect()
}

#[track_caller]
fn assert_snapshot(name: &str, picture: &str) {
    let path = format!("{}/src/cli/top/snapshots/{name}.txt", env!("CARGO_MANIFEST_DIR"));
    if std::env::var_os("UPDATE_SNAPSHOTS").is_some() {
        std::fs::write(&path, picture).unwrap();
    }
    assert!(std::fs::read_to_string(&path).unwrap() == picture, "{name} is now drawn as:\n{picture}");
}

#[test]
fn a_team_fits_in_80_by_24() {
    let (mut top, size, began) = (a_team(), TtySize { rows: 9, cols: 80 }, Instant::now());
    for (seconds, cpu_usec) in [(0, 1_000_000), (2, 4_000_000)] {
        let usage = Usage { cpu_usec: Some(cpu_usec), memory_bytes: Some(412 << 20), ..Usage::default() };
        top.board.sample(RunId(1), usage, began + Duration::from_secs(seconds));
    }
    let mut screen = pane::screen(size);
    pane::print(&mut screen, b"\x1b]0;title\x07\x1b[32mok\x1b[m 41 tests\n10%\r100%\n");
    top.pane = Some((RunId(1), pane::lines(&screen, size)));
    assert_snapshot("team", &drawn(&mut top, 80, 24));
}

#[test]
fn of_2000_runs_only_those_on_the_screen_are_drawn_and_sampled() {
    let worker = |id: u64| {
        run(id, &format!("worker-{id}"), json!({"parent": (!id.is_multiple_of(4)).then_some(RunId(id / 4 * 4))}))
    };
    let mut top = top_of((0..2000).map(worker).collect(), vec![item("i_1", 1502, json!({"title": "deploy"}))]);
    press(&mut top, "\t");
    assert_snapshot("2000-runs", &drawn(&mut top, 80, 24));
    assert_eq!(top.to_sample(), [1500, 1502, 1501, 1503, 0, 1, 2, 3, 4, 5, 6].map(RunId));
}

#[test]
fn it_is_drawn_at_any_size_and_with_nothing_to_show() {
    for (cols, rows) in [(0, 0), (1, 1), (80, 2), (3, 24), (20, 6), (300, 100)] {
        drawn(&mut a_team(), cols, rows);
    }
    let mut empty = Top::default();
    assert_eq!(press(&mut empty, "jkG\tasynfor/x\x7f\r\x1b"), []);
    assert!(drawn(&mut empty, 80, 24).contains("No agents yet"));
}

#[test]
fn the_selection_follows_its_agent_through_a_restart_and_ended_subagents_leave() {
    let mut top = a_team();
    press(&mut top, "\x1b[B\x1bOBjj");
    top.board.apply(event("run.starting", Some(run(9, "flaky", json!({"attempt": 2}))), None));
    top.board.apply(event(
        "run.exited",
        Some(run(2, "fixer/tests", json!({"parent": RunId(1), "state": "exited"}))),
        None,
    ));
    assert_eq!(press(&mut top, "sns\x1b[200~y\x1b[201~y"), [Command::Stop(RunId(9))]);
    assert_eq!(listed(&mut top), [1, 4, 5, 9]);
}

#[test]
fn a_key_answers_only_the_approval_that_was_on_the_screen() {
    let mut top = a_team();
    drawn(&mut top, 80, 24);
    top.board.apply(event("item.expired", None, Some(item("i_1", 1, json!({"state": "expired"})))));
    top.board.apply(event("item.pending", None, Some(item("i_3", 1, json!({})))));
    assert_eq!(top.press(Key::Typed('y')), Some(Command::Answer { approval: "i_1".into(), allow: true }));
    assert_eq!(press(&mut top, "nn"), [Command::Answer { approval: "i_3".into(), allow: false }]);
}

fn a_fleet() -> Top {
    let doing = |activity: &str, since: &str, dir: &str| {
        json!({"activity": activity, "activity_since": format!("2026-01-02T03:{since}Z"), "cwd": format!("/home/al/src/{dir}"),
            "tty": true, "labels": {"team": if dir == "api" { "core" } else { "web" }}})
    };
    let ended = |state: &str, code: u8| json!({"state": state, "exit_code": code, "ended_at": "2026-01-02T03:01:00Z"});
    let runs = vec![
        run(1, "done", ended("exited", 0)),
        run(2, "broken", ended("crashed", 3)),
        run(3, "worker-10", doing("working", "03:00", "api")),
        run(4, "worker-2", doing("idle", "02:00", "docs")),
        run(5, "login", doing("waiting", "04:00", "login")),
        run(6, "Überprüfer", doing("waiting", "01:30", "cart")),
    ];
    let items = vec![
        item("i_1", 5, json!({"title": "Bash: npm publish"})),
        item("i_2", 6, json!({"title": "Bash: rm -r build", "mirrored": true})),
        item("i_3", 3, json!({"kind": "turn", "state": "running", "title": "Speed up search"})),
    ];
    let mut top = top_of(runs, items);
    top.home = Some("/home/al".into());
    for (dir, branch) in
        [("api", "main"), ("docs", "docs/intro"), ("login", "fix-login"), ("cart", "feature/empty-cart")]
    {
        top.board.branches.insert(format!("/home/al/src/{dir}").into(), Some(branch.into()));
    }
    top
}

#[test]
fn the_longest_wait_comes_first_and_a_wider_terminal_gets_more_columns() {
    assert_snapshot("fleet", &(drawn(&mut a_fleet(), 80, 18) + &drawn(&mut a_fleet(), 120, 18)));
}

#[test]
fn an_approval_that_vigil_cannot_answer_offers_to_attach_and_takes_no_yes() {
    let mut top = a_fleet();
    assert!(drawn(&mut top, 80, 24).contains("Attach (a) to answer: Bash: rm -r build"));
    assert_eq!(press(&mut top, "ya"), [Command::Attach(RunId(6))]);
}

#[test]
fn a_search_needs_all_its_words_and_none_of_its_letters_is_a_command() {
    for (typed, expected) in [
        ("/WORKER", &[3, 4][..]),
        ("/worker team=web", &[4]),
        ("/fix-login", &[5]),
        ("/src/cart", &[6]),
        ("/üBER", &[6]),
        ("/\x1b[200~npm\r publish\x1b[201~", &[5]),
        ("/sqy", &[]),
        ("/crashedx\x7f\r", &[2]),
        ("/idle\r\x1b", &[6, 5, 3, 4, 2, 1]),
    ] {
        let mut top = a_fleet();
        assert_eq!((press(&mut top, typed), listed(&mut top)), (vec![], expected.to_vec()), "{typed:?}");
    }
    assert_eq!(press(&mut a_fleet(), "/worker-2\rsy"), [Command::Stop(RunId(4))]);
}

#[test]
fn each_filter_and_each_order_comes_in_its_turn() {
    let mut top = a_fleet();
    for expected in [&[6, 5][..], &[4], &[3], &[6, 5, 3, 4], &[2], &[6, 5, 3, 4, 2, 1]] {
        press(&mut top, "f");
        assert_eq!(listed(&mut top), expected);
    }
    let began = Instant::now();
    for (id, cpu, memory) in [(3, 500_000, 1 << 20), (4, 900_000, 2 << 20), (5, 20_000, 3 << 20)] {
        for second in [0, 1] {
            let usage = Usage { cpu_usec: Some(cpu * second), memory_bytes: Some(memory), ..Usage::default() };
            top.board.sample(RunId(id), usage, began + Duration::from_secs(second));
        }
    }
    for expected in [[2, 1, 5, 4, 3, 6], [6, 5, 4, 3, 2, 1], [4, 3, 5, 1, 2, 6], [5, 4, 3, 1, 2, 6]] {
        press(&mut top, "o");
        assert_eq!(listed(&mut top), expected);
    }
    press(&mut top, "or");
    assert_eq!(listed(&mut top), [1, 2, 4, 3, 5, 6]);
    assert!(drawn(&mut top, 80, 24).contains("order: attention, reversed"));
}
