//! This build beside an older one. `tests/chaos/upgrade-from-older` builds that, and names it in
//! `VIGIL_TEST_OLDER`. Otherwise a copy of this build plays its part.
//!
//! The older build leaves a history and its events, an open stdin, a terminal, clients in mid-stream, open items with
//! data, a tree, a paused run, a stop in its grace and pending restarts. This build must show each as it was, and
//! carry it on.
//!
//! ```sh
//! tests/chaos/upgrade-from-older           # from 89dd207, the oldest release
//! tests/chaos/upgrade-from-older COMMIT
//! ```

use std::env;
use std::path::{Path, PathBuf};

use crate::common::*;
use crate::upgrade::{install, runs};

fn older_build(vigil: &Vigil) -> PathBuf {
    env::var_os("VIGIL_TEST_OLDER").map_or_else(|| install(vigil, "older"), PathBuf::from)
}

/// What `binary --json args` prints.
#[track_caller]
fn ask(vigil: &Vigil, binary: &Path, args: &[&str]) -> Value {
    vigil.program(binary).arg("--json").args(args).finish().ok().json()
}

/// Asserts that `now` says all that `before` did. A later build may add fields.
#[track_caller]
fn assert_kept(now: &Value, before: &Value) {
    fn keeps(now: &Value, before: &Value) -> bool {
        match (now, before) {
            (Value::Object(now), Value::Object(before)) => {
                before.iter().all(|(key, old)| now.get(key).is_some_and(|new| keeps(new, old)))
            }
            (Value::Array(now), Value::Array(before)) => {
                now.len() == before.len() && now.iter().zip(before).all(|(new, old)| keeps(new, old))
            }
            _ => now == before,
        }
    }
    assert!(keeps(now, before), "{before}\nhas become\n{now}");
}

/// Work that the older build has begun, and that only the records say how to finish.
struct Unfinished {
    lead: Value,
    helper: Value,
    items: Value,
    asker: Job,
    paused: Value,
    stopping: Value,
    /// Its restart is due in an hour.
    resting: Value,
}

impl Unfinished {
    fn begin(vigil: &Vigil, older: &Path) -> Self {
        let json = |args: &[&str]| ask(vigil, older, args);
        let detach =
            |options: &[&str], script: &str| json(&[&["run", "-d"], options, &["--", "sh", "-c", script]].concat());
        let lead = detach(&["--label", "team=blue"], "exec sleep 3600");
        let helper = detach(&["--parent", lead.id()], "exec sleep 3600");
        let open = |args: &[&str]| json(&[&["item", "start", lead.id()], args].concat());
        let data = json!({"prompt": "größer \"✓\"", "files": [1, null, {"body": "x".repeat(50_000)}]}).to_string();
        let turn = open(&["--kind", "turn", "--key", "first", "--session", "s", "--data", &data]);
        let tool = open(&["--kind", "tool", "--in", turn.id(), "--data", "[1]"]);
        json(&["item", "end", tool.id(), "--result", r#"{"ok":true}"#]);
        open(&["--kind", "command", "--in", turn.id(), "--pending", "--title", "make", "--timeout", "1h"]);
        open(&["--kind", "subagent", "--in", turn.id(), "--child", helper.id()]);
        let approval = open(&["--kind", "approval", "--in", turn.id(), "--data", r#"{"push":"main"}"#]);
        let asker = vigil.program(older).args(["approval", "wait", approval.id()]).job();
        let items = json(&["item", "ls", lead.id()]);
        assert_eq!(items[0]["data"].to_string(), data);

        let paused = detach(&[], "exec sleep 3600");
        json(&["pause", paused.id()]);
        let ready = vigil.gate();
        let stopping = detach(&["--grace", "1h"], &format!("trap '' TERM; {}; exec sleep 3600", ready.say("ready")));
        ready.hear();
        let _stop = vigil.request("POST", &format!("/v1/runs/{}/stop", stopping.id())).write().unwrap();
        vigil.await_state(stopping.id(), "stopping");

        let resting = detach(&["--restart", "on-failure", "--backoff", "1h"], "exit 9");
        let resting = vigil.await_state(resting.id(), "crashed");
        // At nearly every moment this one has a restart pending, with a variable that only the database holds.
        let policy = ["--name", "flapping", "--restart", "always", "--backoff", "500ms", "--max-backoff", "500ms"];
        detach(&[&policy[..], &["--env", "CODE=6"]].concat(), "exit $CODE");
        Self { lead, helper, items, asker, paused, stopping, resting }
    }

    fn finish(self, vigil: &Vigil) {
        let since = vigil.status().number("seq");
        let items = || vigil.json(&["item", "ls", self.lead.id()]);
        assert_kept(&items(), &self.items);
        let again = vigil.json(&["item", "start", self.lead.id(), "--kind", "turn", "--key", "first"]);
        assert_eq!(again.id(), self.items[0].id(), "the key no longer names its item");
        vigil.ok(&["approval", "allow", self.items[4].id()]);
        assert_eq!(self.asker.finish().ok().out(), "allowed\n");
        assert_fields(&vigil.inspect(self.lead.id()), json!({"state": "running", "labels": {"team": "blue"}}));
        vigil.ok(&["stop", self.lead.id()]);
        assert_fields(&vigil.inspect(self.helper.id()), json!({"cause": "parent_ended", "signal": "SIGTERM"}));
        assert_eq!(items().each("state"), ["interrupted", "completed", "cancelled", "interrupted", "allowed"]);
        assert_eq!(items()[0]["data"], self.items[0]["data"]);

        assert!(vigil.inspect(self.paused.id())["state"] == "paused" && cgroup::frozen(self.paused.cgroup()));
        vigil.ok(&["resume", self.paused.id()]);
        until("the run to thaw", || !cgroup::frozen(self.paused.cgroup().join("main")));
        assert_eq!(vigil.inspect(self.stopping.id())["state"], "stopping");
        self.stopping.process().kill();
        assert_fields(&vigil.wait(self.stopping.id()), json!({"state": "stopped", "cause": "requested"}));

        assert_eq!(vigil.inspect(self.resting.id()).time("next_restart_at"), self.resting.time("next_restart_at"));
        let mut flaps = vigil.follow(since).filter(|event| event["run"]["name"] == "flapping");
        flaps.find(|event| event["kind"] == "run.starting").expect("the pending restart never came");
        assert_eq!(flaps.find(|event| event["kind"] == "run.crashed").unwrap()["run"]["exit_code"], 6);
    }
}

/// A vigil that the older build started, with a history and with agents in mid-conversation.
struct Host {
    older: PathBuf,
    talker: Value,
    follower: Job,
    foreground: Job,
    terminal: Value,
    unfinished: Unfinished,
    events: Vec<Value>,
    vigil: Vigil,
}

impl Host {
    fn new() -> Self {
        let vigil = Vigil::new();
        let older = older_build(&vigil);
        let spawn = |args: &[&str]| vigil.program(&older).args(args).job();
        let json = |args: &[&str]| ask(&vigil, &older, args);
        spawn(&["run", "--name", "past", "--", "sh", "-c", "echo history; exit 4"]).finish().exits(4);
        let script = "while read -r line && [ \"$line\" != bye ]; do echo \"heard $line\"; done; exit 7";
        let [talker, terminal] = ["-i", "-t"].map(|input| json(&["run", "-d", input, "--", "sh", "-c", script]));
        let unfinished = Unfinished::begin(&vigil, &older);
        let follower = spawn(&["logs", "-f", talker.id()]);
        let mut foreground = spawn(&["run", "--", "sh", "-c", "cat; exit 3"]);
        for run in [&talker, &terminal] {
            spawn(&["send", run.id(), "one"]).finish().ok();
        }
        follower.expect("heard one\n");
        foreground.write("before\n");
        foreground.expect("before\n");
        assert!(runs(&vigil.daemon(), &older) && runs(&vigil.keeper(), &older));
        Self { older, talker, follower, foreground, terminal, unfinished, events: vigil.events(), vigil }
    }

    /// The follower and the foreground client are still the older build's.
    fn check_nothing_was_lost(self) {
        let Self { vigil, mut foreground, .. } = self;
        assert_fields(&vigil.inspect("past"), json!({"state": "crashed", "exit_code": 4}));
        assert_eq!(vigil.logs("past"), "history\n");
        let events = vigil.events();
        assert_gapless(&events);
        self.events.iter().enumerate().for_each(|(index, before)| assert_kept(&events[index], before));
        self.unfinished.finish(&vigil);
        for run in [&self.talker, &self.terminal] {
            vigil.ok(&["send", run.id(), "two"]);
        }
        until("the whole screen", || {
            let screen = vigil.ok(&["capture", self.terminal.id()]);
            screen.contains("heard one") && screen.contains("heard two")
        });
        for run in [&self.talker, &self.terminal] {
            vigil.ok(&["send", run.id(), "bye"]);
            assert_fields(&vigil.wait(run.id()), json!({"exit_code": 7, "pid": run["pid"]}));
        }
        assert_eq!(self.follower.finish().ok().out(), "heard one\nheard two\n");
        foreground.write("after\n");
        assert_eq!(foreground.finish().exits(3).out(), "before\nafter\n");
        for client in [binary(), self.older] {
            let output = vigil.program(client).args(["run", "--", "sh", "-c", "echo hi; exit 5"]).finish();
            assert_eq!(output.exits(5).out(), "hi\n");
        }
    }
}

#[test]
fn both_processes_move_to_the_calling_binary_and_agents_notice_nothing() {
    let host = Host::new();
    let (daemon, keeper) = (host.vigil.daemon(), host.vigil.keeper());
    host.vigil.ok(&["daemon", "upgrade"]);
    assert!(runs(&daemon, &binary()) && runs(&keeper, &binary()));
    assert_fields(&host.vigil.status(), json!({"daemon_pid": daemon.pid, "keeper_pid": keeper.pid}));
    assert_eq!([daemon.status("Name").unwrap(), keeper.status("Name").unwrap()], ["vigil", "vigil"]);
    host.check_nothing_was_lost();
}

#[test]
fn a_new_daemon_works_with_an_older_keeper() {
    let host = Host::new();
    // Stopped, the older clients cannot start a daemon of their own build first.
    let clients = [&host.follower.process, &host.foreground.process, &host.unfinished.asker.process];
    clients.iter().for_each(|client| client.suspend());
    host.vigil.ok(&["daemon", "stop"]);
    host.vigil.start();
    clients.iter().for_each(|client| client.signal(Signal::CONT));
    assert!(runs(&host.vigil.daemon(), &binary()) && runs(&host.vigil.keeper(), &host.older));
    host.check_nothing_was_lost();
}

#[test]
fn a_new_keeper_takes_over_the_streams_that_an_older_one_held() {
    let host = Host::new();
    host.vigil.ok(&["daemon", "upgrade"]);
    host.vigil.kill_keeper();
    assert!(runs(&host.vigil.keeper(), &binary()));
    for run in [&host.talker, &host.terminal] {
        host.vigil.ok(&["send", run.id(), "two"]);
        until("both answers", || {
            let log = host.vigil.logs(run.id());
            log.contains("heard one") && log.contains("heard two")
        });
    }
}

#[test]
fn a_home_that_the_older_build_shut_down_opens_whole() {
    let vigil = Vigil::new();
    let older = older_build(&vigil);
    let json = |args: &[&str]| ask(&vigil, &older, args);
    let script = "echo \"$WORD\"; exec sleep 3600";
    let run = json(&["run", "-d", "--name", "kept", "--env", "WORD=secret", "--", "sh", "-c", script]);
    let item = json(&["item", "start", "kept", "--kind", "turn", "--data", r#"{"prompt":"hi"}"#]);
    vigil.program(&older).args(["logs", "-f", "kept"]).job().expect("secret\n");
    let events = vigil.events();
    vigil.program(&older).args(["daemon", "stop", "--all"]).finish().ok();

    assert_fields(&vigil.inspect("kept"), json!({"id": run["id"], "state": "stopped", "cause": "shutdown"}));
    assert!(runs(&vigil.daemon(), &binary()) && runs(&vigil.keeper(), &binary()));
    assert_fields(&vigil.item(&item), json!({"state": "interrupted", "data": {"prompt": "hi"}}));
    assert_kept(&json!(vigil.events()[..events.len()]), &json!(events));
    assert_eq!(vigil.logs(run.id()), "secret\n");
    let next = vigil.json(&["start", "kept"]);
    vigil.spawn(&["logs", "-f", next.id()]).expect("secret\n");
}

#[test]
fn a_new_client_works_with_an_older_daemon() {
    Host::new().check_nothing_was_lost();
}
