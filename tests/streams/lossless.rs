//! Runs that wait at the log cap until their output is taken.

use std::io::Read;

use crate::common::{Fields, Vigil, json, quoted, until};
use crate::input::claim;
use crate::logs::kept;
use crate::{UPHEAVALS, numbers};

const OPTIONS: [&str; 3] = ["--lossless", "--log-max", "64K"];

#[test]
fn the_writer_waits_for_a_follower_and_not_for_a_glance() {
    let vigil = Vigil::started();
    let run = vigil.detach(&OPTIONS, "seq 300000");
    until("the cap", || kept(&vigil, &run) == 64 << 10);
    vigil.ok(&["logs", "--peek", run.id()]);
    vigil.ok(&["logs", "--tail", "1", run.id()]);
    assert_eq!(vigil.get(&format!("/v1/runs/{}/output?peek=true", run.id())).body.len(), 64 << 10);
    let held = vigil.inspect(run.id());
    assert_eq!((held.text("state"), held.number("dropped_bytes")), ("running", 0));

    let follower = vigil.spawn(&["logs", "-f", run.id()]);
    follower.expect("\n20000\n");
    vigil.crash_and_recover();
    let followed = follower.finish().ok();
    assert!(followed.out() == numbers(1..=300_000) && followed.stderr.is_empty(), "{followed:?}");
}

#[test]
fn reading_over_http_takes_the_bytes() {
    let vigil = Vigil::started();
    let run = vigil.detach(&OPTIONS, "seq 300000");
    assert!(vigil.get(&format!("/v1/runs/{}/output?follow=true", run.id())).text() == numbers(1..=300_000));
}

#[test]
fn each_new_driver_takes_up_where_the_last_one_had_come_to() {
    let vigil = Vigil::started();
    let run = vigil.detach(&OPTIONS, "seq 300000");
    let mut read = Vec::new();
    let resume = |peek: bool| {
        let taken = claim(&vigil, &run).number("stdout_taken");
        let path = format!("/v1/runs/{}/output?follow=true&peek={peek}&offset={taken}", run.id());
        vigil.request("GET", &path).stream().1
    };
    for upheaval in UPHEAVALS {
        resume(true).take(30_000).read_to_end(&mut read).unwrap();
        let receipt = vigil.post(&format!("/v1/runs/{}/output/taken", run.id()), json!({"offset": read.len()}));
        assert_eq!(receipt.status, 204);
        upheaval(&vigil);
    }
    resume(false).read_to_end(&mut read).unwrap();
    assert!(read == numbers(1..=300_000).as_bytes());
}

#[test]
fn what_is_still_in_the_pipe_at_the_end_is_kept_past_the_cap() {
    let vigil = Vigil::started();
    let run = vigil.detach(&["--lossless", "--log-max", "1K"], "seq 800");
    assert_eq!(vigil.wait(run.id())["state"], "exited");
    assert_eq!(vigil.logs(run.id()), numbers(1..=800));
}

#[test]
fn only_the_holder_of_a_claim_moves_its_cursor() {
    let vigil = Vigil::started();
    let go = vigil.gate();
    let run = vigil.detach(&["--lossless"], &format!("printf 01234; {}; printf 56789", go.hold()));
    let path = |rest: &str| format!("/v1/runs/{}/{rest}", run.id());
    let curl = |rest: &str, more: &str| {
        let script = format!("curl -sSf --unix-socket {} 'http://v{}' {more}", quoted(vigil.socket()), path(rest));
        let output = vigil.shell(&script).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let cursor = || claim(&vigil, &run).number("stdout_taken");
    let taken = |body| vigil.post(&path("output/taken"), body);

    // A follower that was taking output becomes an onlooker at the claim.
    let (_, mut early) = vigil.request("GET", &path("output?follow=true")).stream();
    early.read_exact(&mut [0; 5]).unwrap();
    assert_eq!(cursor(), 5);
    go.open();
    assert_eq!(std::io::read_to_string(early).unwrap(), "56789");
    assert_eq!(vigil.get(&path("output")).text(), "0123456789");
    assert_eq!(curl("output?offset=5", ""), "56789");
    assert_eq!(cursor(), 5);

    taken(json!({"offset": 9, "writer": 1})).refused("superseded");
    taken(json!({"offset": 9, "writer": 3})).refused("invalid");
    vigil.get(&path("output?offset=5&writer=1")).refused("superseded");
    assert_eq!(taken(json!({"offset": 6, "writer": 2})).status, 204);
    assert_eq!(cursor(), 6);

    // With no number, a receipt counts from the claimant and from later processes, and not from an earlier one.
    assert_eq!(taken(json!({"offset": 7})).status, 204);
    assert_eq!(cursor(), 7);
    curl("claim", "-X POST");
    curl("output/taken", r#"-d '{"offset": 8}'"#);
    assert_eq!(taken(json!({"offset": 9})).status, 204);
    assert_eq!(cursor(), 8);

    assert_eq!(curl("output?offset=8&writer=6", ""), "89");
    assert_eq!(cursor(), 10);
}
