//! `[[notify]]`.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;

use crate::common::*;

const SUBJECT: &str = "$VIGIL_NOTIFY_NAME $VIGIL_NOTIFY_ON";

fn rule(on: &str, more: &str, script: &str) -> String {
    format!("[[notify]]\non = [{on}]\n{more}\ncommand = '''{script}'''\n")
}

/// A vigil whose one rule says each occasion's subject.
fn telling(on: &str) -> (Vigil, Gate) {
    let v = Vigil::new();
    let told = v.gate();
    let config = rule(on, "", &told.say(SUBJECT));
    (v.with_config(&config), told)
}

fn crash(v: &Vigil, name: &str) {
    v.wait(v.detach(&["--name", name], "exit 3").id());
}

/// A rule's commands begin in the order of their events, so nothing came before this one.
#[track_caller]
fn assert_nothing_more(v: &Vigil, told: &Gate) {
    crash(v, "last");
    assert_eq!(told.hear(), "last crashed");
}

#[test]
fn a_rule_is_told_of_the_activities_and_ends_of_the_top_level_runs_with_its_labels() {
    let v = Vigil::new();
    let told = v.gate();
    let script = format!("cat >> events; {}", told.say(SUBJECT));
    let v = v.with_config(&rule("'waiting', 'idle', 'crashed'", "labels = { team = 'web' }", &script));
    v.wait(v.detach(&["--label", "team=core"], "exit 3").id());
    v.wait(v.detach(&["--label", "team=web"], "exit 0").id());
    let agent = v.sleeper(&["--name", "a", "--label", "team=web"]);
    v.wait(v.detach(&["--label", "team=web", "--parent", "a"], "exit 3").id());
    let turn = v.json(&["item", "start", "a", "--kind", "turn"]);
    v.ok(&["approval", "ask", "a", "--in", turn.id()]);
    v.ok(&["item", "end", turn.id()]);
    agent.process().kill();
    assert_eq!([(); 3].map(|()| told.hear()), ["a waiting", "a idle", "a crashed"]);

    let (given, recorded) = (fs::read_to_string(v.path("events")).unwrap(), v.events());
    let given: Vec<Value> = given.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(json!(given).each("kind"), ["run.activity", "run.activity", "run.crashed"]);
    assert!(given.iter().all(|event| recorded.contains(event)));
}

#[test]
fn a_command_gets_nothing_that_an_agent_wrote_but_on_its_stdin_and_nothing_of_the_daemons() {
    let v = Vigil::new();
    let told = v.gate();
    let look = format!("env > seen; vigil ps -q >> seen; ls /proc/self/fd > fds; cat > event; {}", told.say("done"));
    let v = v.with_config(&rule("'crashed'", "", &look));
    let run = v.detach(&["--label", "note=$(touch owned)"], ": '`touch owned`'; exit 1");
    told.hear();
    let read = |file| fs::read_to_string(v.path(file)).unwrap();
    assert!(read("event").contains("$(touch owned)") && !read("seen").contains("owned") && !v.path("owned").exists());
    assert_eq!(read("seen").matches(run.id()).count(), 2);
    assert_eq!(read("fds"), "0\n1\n2\n3\n");
}

#[test]
fn no_history_is_replayed_to_a_new_rule_a_changed_one_or_one_that_was_away() {
    let v = Vigil::started();
    let told = v.gate();
    crash(&v, "before");
    v.wait(v.detach(&[], "exit 0").id());
    assert!(!v.home.join("notify").exists() && !v.root.join("notify").exists());
    let configure = |on: Option<&str>| {
        fs::write(v.home.join("config.toml"), on.map(|on| rule(on, "", &told.say(SUBJECT))).unwrap_or_default())
            .unwrap();
        v.ok(&["daemon", "stop"]);
        v.start();
    };
    configure(Some("'crashed'"));
    assert_nothing_more(&v, &told);
    v.wait(v.detach(&[], "exit 0").id());
    configure(Some("'crashed', 'exited'"));
    assert_nothing_more(&v, &told);
    configure(None);
    crash(&v, "meanwhile");
    configure(Some("'crashed', 'exited'"));
    assert_nothing_more(&v, &told);
}

#[test]
fn an_end_while_no_daemon_runs_is_told_once() {
    let (v, told) = telling("'crashed'");
    let v = v.with_env("VIGIL_NO_AUTOSTART", "1");
    v.start();
    for (name, kill) in [("a", true), ("b", false)] {
        let agent = v.sleeper(&["--name", name]).process();
        if kill {
            v.kill_daemon()
        } else {
            drop(v.ok(&["daemon", "stop"]))
        }
        agent.kill();
        v.start();
        assert_eq!(told.hear(), format!("{name} crashed"));
    }
    v.crash_and_recover();
    assert_nothing_more(&v, &told);
}

#[test]
fn a_command_that_kills_its_daemon_at_once_is_not_run_again() {
    let v = Vigil::new();
    let told = v.gate();
    let config = rule("'crashed'", "", &format!("kill -KILL $PPID; {}", told.say(SUBJECT)));
    let v = v.with_config(&config);
    for name in ["a", "b", "c"] {
        crash(&v, name);
        assert_eq!(told.hear(), format!("{name} crashed"));
    }
}

#[test]
fn the_manuals_webhooks_deliver_an_agents_words_as_they_are() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let manual = fs::read_to_string(source("docs/notifications.md")).unwrap();
    let recipes = manual.split("```toml").skip(1).map(|block| block.split("```").next().unwrap());
    let config: String = recipes.filter(|recipe| recipe.contains("curl")).collect();
    let v = Vigil::new()
        .with_config(&config.replace("https://example.com", &format!("http://{}", server.local_addr().unwrap())));
    server.set_nonblocking(true).unwrap();
    let posted = || {
        let (mut client, mut request) = (eventually("a post", || server.accept().ok()).0, Vec::new());
        client.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").and_then(|()| client.read_to_end(&mut request)).unwrap();
        serde_json::from_str::<Value>(str::from_utf8(&request).unwrap().split_once("\r\n\r\n").unwrap().1).unwrap()
    };
    let (agent, title) = (v.sleeper(&["--name", "a", "--label", "team=web"]), "Run \"$(touch owned)\"'\n?");
    v.ok(&["approval", "ask", "a", "--title", title]);
    assert_eq!(posted(), json!({"text": format!("a asks: {title}")}));
    agent.process().kill();
    assert_eq!(posted(), v.await_event("run.crashed", "a"));
}

#[test]
fn slow_commands_hold_nothing_up_and_neither_a_crash_nor_a_prune_loses_or_repeats_those_that_wait() {
    let v = Vigil::new();
    let (told, quick, held) = (v.gate(), v.gate(), v.gate());
    let slow = format!("{}; flock -s lock true; echo >> finished", told.say("$VIGIL_NOTIFY_NAME"));
    let v = v.with_config(&(rule("'crashed'", "timeout = '1h'", &slow) + &rule("'crashed'", "", &quick.say("quick"))));
    let _holder = v.shell(&format!("flock lock sh -c '{}; {}'", told.say("locked"), held.hold())).job();
    assert_eq!(told.hear(), "locked");
    let names: Vec<_> = (10..29).map(|number| format!("a{number}")).collect();
    for name in &names {
        crash(&v, name);
        quick.hear();
    }
    let mut heard: Vec<_> = (0..16).map(|_| told.hear()).collect();
    v.ok(&["prune"]);
    v.crash_and_recover();
    heard.extend((0..3).map(|_| told.hear()));
    heard.sort();
    assert_eq!(heard, names);
    held.open();
    until("every command's end", || fs::read(v.path("finished")).is_ok_and(|lines| lines.len() == names.len()));
    crash(&v, "last");
    assert_eq!(told.hear(), "last");
}

#[test]
fn a_restore_replays_nothing_and_silences_nothing() {
    let (v, told) = telling("'crashed'");
    assert_nothing_more(&v, &told);
    v.ok(&["daemon", "backup", "early.db"]);
    for _ in 0..3 {
        assert_nothing_more(&v, &told);
    }
    // Back within the rule's own epoch, to before its epoch, and forward to a history that it has left.
    for (number, backup) in ["early.db", "early.db", "home/vigil.db.before-restore"].into_iter().enumerate() {
        v.ok(&["daemon", "restore", backup]);
        crash(&v, &format!("after-{number}"));
        assert_eq!(told.hear(), format!("after-{number} crashed"));
    }
}

#[test]
fn a_command_is_killed_with_its_children_at_its_timeout_and_a_failure_is_logged_and_not_repeated() {
    let v = Vigil::new();
    let (told, child) = (v.gate(), v.gate());
    let config = [
        rule("'crashed'", "timeout = '300ms'", "setsid sleep 3600 & wait"),
        rule("'crashed'", "", &format!("echo no route >&2; {}; exit 7", told.say(SUBJECT))),
        "[[notify]]\non = 'crashed'\ncommand = ['no-such-program']\n".into(),
        rule("'exited'", "timeout = '1h'", &format!("sleep 3600 & {}", child.say("$!"))),
    ];
    let v = v.with_config(&config.concat());
    crash(&v, "a");
    assert_eq!(told.hear(), "a crashed");
    let log = |file: &str| fs::read_to_string(v.home.join(file)).unwrap();
    for words in ["passed its timeout", "exit status: 7", "cannot start the notification's command no-such-program"] {
        until(words, || log("vigil.log").contains(words));
    }
    assert_eq!((log("notify.log"), cgroup::populated(v.root.join("notify"))), ("no route\n".into(), false));
    assert!(v.cli(&["doctor"]).out().contains("no-such-program is not"));

    v.detach(&[], "true");
    let child = child.hear_process();
    v.ok(&["daemon", "stop", "--all"]);
    assert!(!child.is_alive() && !v.root.exists());
}

#[test]
fn a_command_keeps_its_own_timeout_under_the_next_daemon() {
    let v = Vigil::new();
    let child = v.gate();
    let script = format!("sleep 3600 & {}; wait", child.say("$!"));
    let v = v.with_config(
        &[rule("'crashed'", "timeout = '3s'", &script), rule("'lost'", "timeout = '1h'", "true")].concat(),
    );
    crash(&v, "a");
    let child = child.hear_process();
    v.crash_and_recover();
    until("the command's end", || !child.is_alive());
}

#[test]
fn giving_up_is_told_once_and_so_are_the_stops_of_a_shutdown() {
    let (v, told) = telling("'gave_up', 'stopped'");
    v.detach(&["--name", "a", "--restart", "always", "--backoff", "1ms", "--max-restarts", "2"], "exit 1");
    assert_eq!(told.hear(), "a gave_up");
    v.sleeper(&["--name", "b"]);
    v.ok(&["daemon", "stop", "--all"]);
    assert_eq!(told.hear(), "b stopped");
}
