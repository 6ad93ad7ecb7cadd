//! One probe, bare and under each way to launch, from callers in several states. The manual's table is the oracle.

use std::collections::BTreeMap;
use std::fs;

use crate::common::*;
use crate::is_root;

/// The probe's facts, by the table's row.
type Facts = BTreeMap<String, Vec<String>>;

/// Each way's name, its column in the table, and the command that launches `$probe` as the agent `$name`.
const WAYS: [(&str, usize, &str); 5] = [
    ("run", 0, "vigil run --name $name -- sh $probe $name"),
    ("detached", 0, "vigil run -d --name $name -- sh $probe $name"),
    ("terminal", 0, "vigil run -d -t --name $name -- sh $probe $name"),
    ("manifest", 1, "vigil apply $name.toml"),
    ("http", 1, "curl -fsS --unix-socket home/vigil.sock -d @$name.json http://vigil/v1/runs"),
];
const EXEC_COLUMN: usize = 2;

/// Commands that each put what follows them in some state.
fn caller_states() -> Vec<String> {
    let cpu = rustix::thread::sched_getcpu();
    let limits = "--core=0:0 --stack=4194304 --nofile=300:400 --nproc=3000:3001 --cpu=1000:2000 --fsize=100000000: \
        --as=8000000000 --data=7000000000: --memlock=4096 --locks=50 --sigpending=60 --msgqueue=70 --rttime=80 --rss=90";
    let mut states = vec![
        "env".into(),
        format!("nice -n 7 chrt --batch 0 ionice -c 2 -n 6 taskset -c {cpu} choom -n 700 -- setarch -R"),
        format!("prlimit {limits} sh -c 'umask 027; exec \"$@\" 7</dev/null' sh"),
        "setpriv --no-new-privs env --ignore-signal=HUP --block-signal=USR1 LANG=de_DE.UTF-8 TERM=vt100".into(),
    ];
    if is_root() {
        states.push("setpriv --regid 4243 --groups 4242 nice -n -3 unshare --net --uts --ipc --mount".into());
    }
    states
}

/// A vigil that was started with all that its keeper can undo, none of which may reach a run.
fn spoiled_vigil() -> Vigil {
    let (vigil, cpu) = (Vigil::new(), rustix::thread::sched_getcpu());
    let as_root = if is_root() { "setpriv --groups 77 nice -n 2" } else { "" };
    let spoiled =
        format!("ionice -c 2 -n 7 chrt --batch 0 taskset -c {cpu} setarch -R prlimit --stack=2097152: --locks=9:");
    let tuning = "echo 0x3 > /proc/self/coredump_filter; echo 777 > /proc/self/timerslack_ns; umask 0";
    vigil.shell(&format!("{tuning}; {as_root} {spoiled} env LANG=fr_FR vigil daemon start")).finish().ok();
    vigil
}

/// The first word of each cell after the first, by row.
fn table() -> BTreeMap<String, Vec<String>> {
    let manual = fs::read_to_string(source("docs/surroundings.md")).unwrap();
    let rows = manual.lines().skip_while(|line| !line.starts_with("| Attribute")).skip(2);
    let row = |line: &str| {
        let mut cells = line.trim_matches('|').split('|').map(|cell| cell.trim().replace('`', ""));
        let first_word = |cell: String| cell.split(|c: char| !c.is_alphabetic()).next().unwrap().to_owned();
        (cells.next().unwrap(), cells.map(first_word).collect())
    };
    rows.take_while(|line| line.starts_with('|')).map(row).collect()
}

fn facts(vigil: &Vigil, name: &str) -> Facts {
    let mut facts = Facts::new();
    for line in fs::read_to_string(vigil.path(name)).unwrap().lines() {
        let (row, fact) = line.split_once('\t').unwrap();
        facts.entry(row.into()).or_default().push(fact.into());
    }
    assert!(facts.len() >= 18, "{name}: {facts:?}");
    facts
}

/// Runs `command` in `state`, and gives what the probe wrote.
fn probe(vigil: &Vigil, state: &str, name: &str, command: &str) -> Facts {
    let probe = source("tests/surroundings/probe.sh");
    let words = json!(["sh", probe, name]);
    fs::write(vigil.path(&format!("{name}.toml")), format!("[agents.{name}]\ncommand = {words}")).unwrap();
    let body = json!({"name": name, "command": words, "cwd": vigil.dir()});
    fs::write(vigil.path(&format!("{name}.json")), body.to_string()).unwrap();
    let line = format!("{state} {command}").replace("$probe", &quoted(probe)).replace("$name", name);
    vigil.shell(&line).finish().ok();
    if command.contains("vigil") {
        assert_eq!(vigil.wait(name)["state"], "exited", "{line}");
    }
    facts(vigil, name)
}

#[test]
fn every_difference_from_the_bare_command_is_in_the_manual() {
    let (vigil, table) = (spoiled_vigil(), table());
    let unspoiled = probe(&vigil, "", "plain", "sh $probe $name");
    let mut first = BTreeMap::new();
    for (number, state) in caller_states().iter().enumerate() {
        let bare = probe(&vigil, state, "bare", "sh $probe $name");
        assert!(bare.keys().all(|row| table.contains_key(row)), "the manual lacks one of {:?}", bare.keys());
        for (way, column, command) in WAYS {
            let found = probe(&vigil, state, &format!("{way}{number}"), command);
            let of_plain_caller = first.entry(way).or_insert_with(|| found.clone());
            for (row, sources) in &table {
                let wanted = match (sources[column].as_str(), row.as_str()) {
                    // The table says that a terminal gets a type if it has none.
                    ("Caller", "TERM") if way == "terminal" && !bare.contains_key(row) => continue,
                    ("Caller", _) => &bare,
                    ("Default", "Memory and timer tuning") => &unspoiled,
                    ("Default" | "Keeper", _) => &*of_plain_caller,
                    ("New", _) => continue,
                    (other, _) => panic!("{row} comes from {other}"),
                };
                assert_eq!(found.get(row), wanted.get(row), "{row}, {way}, after {state}");
            }
        }
    }
    assert!(!first["http"].contains_key("Locale") && first["http"]["umask"] == ["0022"]);
}

#[test]
fn under_exec_only_what_the_manual_says_is_new() {
    let (vigil, table) = (spoiled_vigil(), table());
    for (number, state) in caller_states().iter().enumerate() {
        let both = "sh -c 'sh \"$0\" bare; vigil exec -- sh \"$0\" $name' $probe";
        let found = probe(&vigil, "", &format!("exec{number}"), &format!("vigil run --name $name -- {state} {both}"));
        let bare = facts(&vigil, "bare");
        for (row, _) in table.iter().filter(|(_, sources)| sources[EXEC_COLUMN] != "New") {
            assert_eq!(found.get(row), bare.get(row), "{row}, after {state}");
        }
    }
}

#[test]
fn a_later_start_repeats_what_the_launch_had_whoever_asks() {
    let vigil = spoiled_vigil();
    let states = caller_states();
    let names: Vec<_> = (0..states.len()).map(|number| format!("agent{number}")).collect();
    let launched: Vec<_> =
        states.iter().zip(&names).map(|(state, name)| probe(&vigil, state, name, WAYS[1].2)).collect();
    vigil.crash_and_recover();
    for ((mut launched, name), other_state) in launched.into_iter().zip(&names).zip(states.iter().cycle().skip(1)) {
        fs::remove_file(vigil.path(name)).unwrap();
        let mut again = probe(&vigil, other_state, name, "vigil start $name");
        for facts in [&mut launched, &mut again] {
            facts.remove("Parent and cgroup");
        }
        assert_eq!(again, launched);
    }
}

#[test]
fn the_standard_descriptors_are_open_in_one_direction_and_block() {
    let vigil = Vigil::new();
    let outputs = ["1 fifo, access 1, non-blocking 0", "2 fifo, access 1, non-blocking 0"];
    for (options, stdin) in [("", "fifo"), ("-d -i", "fifo"), ("-d", "character special file")] {
        let found = probe(&vigil, "", "a", &format!("vigil run {options} --name $name -- sh $probe $name"));
        let (input, rest) = found["Standard descriptors"].split_first().unwrap();
        assert_eq!(*input, format!("0 {stdin}, access 0, non-blocking 0"));
        assert_eq!(rest, outputs, "{options}");
    }
}
