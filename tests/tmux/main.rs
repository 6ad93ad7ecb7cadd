//! The same bytes and resizes give the same screen, scrollback and cursor as in tmux.
//!
//! `docs/terminals.md` lists where the two differ on purpose, and the random sequences keep out of those cases.
//! `VIGIL_TMUX_SEEDS=N` tries more of them.

#[path = "../common/mod.rs"]
pub mod common;

use std::fs;
use std::io::{BufRead, BufReader};

use fastrand::Rng;

use common::{Fields, Gate, Job, Run, Value, Vigil, json, quoted, source, until};

/// Prints the file `step` whenever its gate opens, and says where the terminal then has the cursor.
/// The terminal's answer to the second question comes after any that the step asked for.
const PLAYER: &str = r#"stty raw -echo
    while read -r _ < "$1"; do
        cat step; printf '\e[6n\e[5n'; answers=
        until [[ $answers = *$'\e[0n' ]]; do IFS= read -rd n part; answers+=${part}n; done
        answers=${answers%R*}; echo "${answers##*[}" > "$2"
    done"#;

#[derive(Debug)]
enum Step {
    Print(String),
    Resize(u16, u16),
}

/// A terminal of vigil's and one of tmux's.
struct Pair {
    _server: Job,
    vigil: Vigil,
    run: Value,
    /// For each, the gate that it waits at and the one that it speaks through.
    gates: [[Gate; 2]; 2],
}

impl Pair {
    fn start() -> Self {
        let vigil = Vigil::started();
        let gates = [(); 2].map(|()| [vigil.gate(), vigil.gate()]);
        let player =
            |gates: &[Gate; 2]| format!("exec bash player {} {}", quoted(gates[0].path()), quoted(gates[1].path()));
        fs::write(vigil.path("player"), PLAYER).unwrap();
        let settings = "set -g status off\nset -g history-limit 10000\nset -g default-shell /bin/sh\n";
        fs::write(vigil.path("tmux.conf"), settings).unwrap();
        let server =
            vigil.program("tmux").args(["-S", "tmux.sock", "-f", "tmux.conf", "-u", "-D"]).env("LANG", "C.UTF-8").job();
        until("tmux", || vigil.path("tmux.sock").exists());
        let run = vigil.launch(json!({"command": ["sh", "-c", player(&gates[0])], "cwd": vigil.dir(), "tty": true}));
        let pair = Self { _server: server, vigil, run, gates };
        pair.tmux(&["new-session", "-d", &player(&pair.gates[1])]);
        pair
    }

    fn tmux(&self, args: &[&str]) -> String {
        self.vigil.program("tmux").args(["-S", "tmux.sock", "-N", "-u"]).args(args).finish().ok().out()
    }

    /// Takes a step in both, and gives the cursor of each.
    fn take(&self, step: &Step) -> [String; 2] {
        if let Step::Resize(rows, cols) = step {
            let path = format!("/v1/runs/{}/attach?rows={rows}&cols={cols}", self.run.id());
            let connection = self.vigil.request("POST", &path).header("Upgrade", "vigil-terminal").write().unwrap();
            // The redraw comes once it has the size.
            BufReader::new(connection).skip_until(0x1b).unwrap();
            self.tmux(&["resize-window", "-x", &cols.to_string(), "-y", &rows.to_string()]);
        }
        fs::write(self.vigil.path("step"), if let Step::Print(text) = step { text } else { "" }).unwrap();
        self.gates.iter().for_each(|[go, _]| go.open());
        self.gates.each_ref().map(|[_, said]| said.hear().trim().to_owned())
    }

    /// The screen of each, after the rows with text among `history` of its scrollback and the screen.
    fn contents(&self, history: u32) -> [Vec<Vec<String>>; 2] {
        let ours = |history| {
            let path = format!("/v1/runs/{}/capture?formatted=true&history={history}", self.run.id());
            self.vigil.get(&path).json().text("text").to_owned()
        };
        let theirs = |history| self.tmux(&["capture-pane", "-p", "-e", "-S", &format!("-{history}")]);
        [[ours(history), ours(0)], [theirs(history), theirs(0)]]
            .map(|[all, screen]| cells(&all).into_iter().filter(|row| !row.is_empty()).chain(cells(&screen)).collect())
    }

    /// A program that `pads` its lines with blanks, or uses the alternate screen, is reflowed differently. So its screen
    /// is compared once it has answered a resize, and its scrollback only until the first.
    fn compare(&self, name: &str, steps: &[Step], pads: bool) {
        self.take(&Step::Print("\x1b[?1049h\x1b[?1049l\x1bc\x1b[3J".into()));
        let (mut width, mut scrollback) = (80, 10_000);
        for (index, step) in steps.iter().enumerate() {
            let [our_cursor, their_cursor] = self.take(step);
            if let Step::Resize(_, cols) = step {
                width = *cols;
                if pads && index > 0 {
                    scrollback = 0;
                    continue;
                }
            }
            let [ours, theirs] = self.contents(scrollback);
            let history = || format!("{name}, after {:?}", &steps[index.saturating_sub(2)..=index]);
            if let Some(row) = (0..ours.len().max(theirs.len())).find(|row| ours.get(*row) != theirs.get(*row)) {
                let [ours, theirs] = [ours, theirs]
                    .map(|rows| rows.iter().skip(row).take(3).map(|row| row.concat()).collect::<Vec<_>>());
                panic!("row {row} differs in {}\nvigil: {ours:#?}\ntmux: {theirs:#?}", history());
            }
            // After the last column, tmux reports a column that does not exist.
            let their_cursor = their_cursor.replace(&format!(";{}", width + 1), &format!(";{width}"));
            assert_eq!(our_cursor, their_cursor, "the cursor in {}", history());
        }
    }
}

/// Each row's characters, with their styles. Blanks have none, since tmux does not print those at a row's end.
fn cells(captured: &str) -> Vec<Vec<String>> {
    let mut parser = vt100::Parser::new(2.try_into().unwrap(), 120.try_into().unwrap(), 0);
    let row = |line: &str| {
        parser.process(format!("\x1b[H\x1b[2K{line}").as_bytes());
        let describe = |cell: &vt100::Cell| {
            let marks = [cell.bold(), cell.dim(), cell.italic(), cell.underline(), cell.inverse()].map(u8::from);
            match (cell.contents().trim_matches(' '), cell.fgcolor(), cell.bgcolor(), marks) {
                ("", ..) => " ".to_owned(),
                (text, vt100::Color::Default, vt100::Color::Default, [0, 0, 0, 0, 0]) => text.to_owned(),
                style => format!("{style:?}"),
            }
        };
        let mut row: Vec<_> = (0..120).filter_map(|column| parser.screen().cell(0, column)).map(describe).collect();
        row.truncate(row.iter().rposition(|cell| cell != " ").map_or(0, |last| last + 1));
        row
    };
    let mut rows: Vec<_> = captured.lines().map(row).collect();
    rows.truncate(rows.iter().rposition(|row| !row.is_empty()).map_or(0, |last| last + 1));
    rows
}

#[test]
fn recordings_of_real_programs_are_drawn_as_in_tmux() {
    let pair = Pair::start();
    for name in ["claude", "codex", "gemini", "less", "vim", "htop"] {
        let recording = fs::read_to_string(source(format!("tests/tmux/recordings/{name}.jsonl"))).unwrap();
        let step = |line: &str| match line.parse().unwrap() {
            Value::String(text) => Step::Print(text),
            size => Step::Resize(size["rows"].as_u64().unwrap() as u16, size["cols"].as_u64().unwrap() as u16),
        };
        pair.compare(name, &recording.lines().map(step).collect::<Vec<_>>(), true);
    }
}

fn pick<'a>(rng: &mut Rng, choices: &'a str) -> &'a str {
    rng.choice(choices.split(' ').collect::<Vec<_>>()).unwrap()
}

fn word(rng: &mut Rng, letters: &str) -> String {
    (0..rng.usize(1..25)).map(|_| pick(rng, letters)).collect()
}

fn style(rng: &mut Rng) -> String {
    format!("\x1b[{}m", pick(rng, "0 0 1 3 4 7 9 22 23 24 27 31 42 95 104 39 49 38;5;208 48;2;9;8;7"))
}

/// What a full-screen program does, on a screen of this size.
fn editing(rng: &mut Rng, rows: u16, cols: u16) -> String {
    let (row, column, count) = (rng.u16(1..=rows + 1), rng.u16(1..=cols + 1), rng.u16(0..5));
    let place = format!("\x1b[{row};{column}H");
    match rng.u8(0..14) {
        0..3 => word(rng, "a b c d é e\u{301}") + pick(rng, &format!("\r \r\n {place}")),
        3 => place,
        4 => style(rng),
        5 => pick(rng, "\n \t \r \x1bD \x1bE \x1bM \x1bH \x1b[g \x1b7 \x1b8 \x1b[s \x1b[u").into(),
        6 => format!("\x1b[{count}{}", pick(rng, "A B C D E F G Z d")),
        7 => format!("\x1b[{}{}", rng.u8(0..3), pick(rng, "J K K K")),
        8 => format!("\x1b[{count}{}", pick(rng, "P X S T")),
        9 => format!("\x1b[{}G\x1b[{}@", rng.u16(1..cols / 2), rng.u16(1..cols / 4)),
        10 => format!("\x1b[{};{rows}r\x1b[{rows}H\x1b[{}A\x1b[{}{}", row / 2, count % 2, count % 3, pick(rng, "L M")),
        11 => format!("\x1b[?6l\x1b[{};{}r", row / 2, rng.u16(1..=rows + 1)),
        12 => pick(rng, "\x1b[?7h \x1b[?7l \x1b[?1049h\x1b7 \x1b[?1049h\x1b[?1049l\x1b7").into(),
        _ => format!("\r\x1b[4hin\x1b[4lx\x1b[{count}b\r"),
    }
}

/// What a shell's commands do.
fn printing(rng: &mut Rng, letters: &str) -> String {
    let words = (0..rng.usize(0..4)).map(|_| style(rng) + &word(rng, letters));
    words.collect::<Vec<_>>().join("-") + "\x1b[m\r\n"
}

#[test]
fn random_sequences_and_resizes_are_drawn_as_in_tmux() {
    let pair = Pair::start();
    for seed in 0..std::env::var("VIGIL_TMUX_SEEDS").map_or(8, |count| count.parse().unwrap()) {
        let mut rng = Rng::with_seed(seed);
        // The height changes only where there is enough scrollback to fill it.
        let (height, scrolls) = (rng.u16(4..12), seed % 2 == 0);
        let mut steps = vec![Step::Resize(height, 20), Step::Print("line\r\n".repeat(if scrolls { 30 } else { 0 }))];
        for letters in ["a b", "a b c d", "a é e\u{301}", "a e\u{301} 世 界"] {
            steps.push(Step::Resize(if scrolls { rng.u16(4..12) } else { height }, rng.u16(8..40)));
            steps.push(Step::Print((0..rng.usize(1..9)).map(|_| printing(&mut rng, letters)).collect()));
        }
        pair.compare(&format!("the lines of seed {seed}"), &steps, false);

        let (rows, cols) = (rng.u16(6..12), rng.u16(12..40));
        let edits = (0..8).map(|_| Step::Print((0..16).map(|_| editing(&mut rng, rows, cols)).collect()));
        let steps: Vec<_> = [Step::Resize(rows, cols)].into_iter().chain(edits).collect();
        pair.compare(&format!("the edits of seed {seed}"), &steps, false);
    }
}
