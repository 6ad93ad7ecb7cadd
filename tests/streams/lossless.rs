//! Runs that wait at the log cap until their output is taken.

use std::io::Read;

use crate::common::{Fields, Vigil, json, until};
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
