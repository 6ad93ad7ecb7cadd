//! Commands whose daemon has no room for them.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{fs, thread};

use crate::common::*;

/// Takes the place of the daemon's socket, and refuses each connection as a daemon at its limit does.
struct Full<'a> {
    vigil: &'a Vigil,
    refused: Arc<AtomicUsize>,
}

impl<'a> Full<'a> {
    fn begin(vigil: &'a Vigil, code: &'static str) -> Self {
        let (listener, refused) = (UnixListener::bind(vigil.path("full.sock")).unwrap(), Arc::new(AtomicUsize::new(0)));
        let count = refused.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                refuse(client, code);
                count.fetch_add(1, SeqCst);
            }
        });
        point_at(vigil, &vigil.path("full.sock"));
        Self { vigil, refused }
    }

    fn end_after_several_refusals(self) {
        until("several refusals", || self.refused.load(SeqCst) > 5);
        point_at(self.vigil, &self.vigil.socket());
        fs::remove_file(self.vigil.path("full.sock")).unwrap();
    }
}

/// Answers once the request's head is read, and closes without reading its body.
fn refuse(mut client: UnixStream, code: &str) {
    BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
    let body = json!({"error": {"code": code, "message": "no room"}}).to_string();
    write!(client, "HTTP/1.1 429 X\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len()).ok();
}

/// Commands started by [`through_link`] connect to `socket` from now on.
fn point_at(vigil: &Vigil, socket: &std::path::Path) {
    std::os::unix::fs::symlink(socket, vigil.path("next.sock")).unwrap();
    fs::rename(vigil.path("next.sock"), vigil.path("link.sock")).unwrap();
}

fn through_link(vigil: &Vigil, args: &[&str]) -> Job {
    vigil.command(args).env("VIGIL_SOCKET", vigil.path("link.sock")).job()
}

/// Breaks every connection, and refuses the first several that replace them.
fn restart_without_room(vigil: &Vigil, meanwhile: impl FnOnce()) {
    let full = Full::begin(vigil, "at_capacity");
    vigil.crash_and_recover();
    meanwhile();
    full.end_after_several_refusals();
}

#[test]
fn a_first_request_reports_at_capacity() {
    let v = Vigil::started();
    let run = v.sleeper(&[]);
    Full::begin(&v, "at_capacity");
    for args in [&["wait", run.id()][..], &["logs", "-f", run.id()], &["events", "-f"], &["run", "--", "true"]] {
        through_link(&v, &[&["--json"], args].concat()).finish().refused("at_capacity");
    }
}

#[test]
fn followers_wait_for_room_to_resume() {
    let v = Vigil::without_revival();
    let gate = v.gate();
    let run = v.detach(&[], &format!("echo one; {0}; echo two; {0}", gate.hold()));
    point_at(&v, &v.socket());
    let logs = through_link(&v, &["logs", "-f", run.id()]);
    logs.expect("one");
    restart_without_room(&v, || gate.open());
    gate.open();
    assert_eq!(logs.finish().ok().out(), "one\ntwo\n");

    let events = through_link(&v, &["events", "-f"]);
    events.expect("run.exited");
    restart_without_room(&v, || drop(v.sleeper(&["--name", "later"])));
    events.expect("later");
}

#[test]
fn a_foreground_run_keeps_its_command_and_status_while_there_is_no_room() {
    let v = Vigil::without_revival();
    let gate = v.gate();
    point_at(&v, &v.socket());
    let job = through_link(&v, &["run", "--", "sh", "-c", &format!("echo one; {}; echo two; exit 7", gate.hold())]);
    job.expect("one");
    restart_without_room(&v, || gate.open());
    assert_eq!(job.finish().exits(7).out(), "one\ntwo\n");
}

#[test]
fn a_refusal_that_comes_before_a_large_body_is_sent_is_shown() {
    for code in ["too_large", "at_capacity"] {
        let v = Vigil::new();
        let manifest = format!("[agents.a]\ncommand = '{}'\nreplicas = 8", "x".repeat(500_000));
        fs::write(v.path("large.toml"), manifest).unwrap();
        Full::begin(&v, code);
        assert_eq!(through_link(&v, &["--json", "apply", "large.toml"]).finish().refused(code), "no room");
    }
}
