//! What the verbs for runs do with a task.

use super::*;

#[test]
fn wait_and_logs_follow_a_task_into_its_run_and_not_its_names_earlier_one() {
    let vigil = Vigil::started();
    vigil.ok(&["run", "--name", "job", "--", "echo", "yesterday"]);
    vigil.ok(&["queue", "pause", "q"]);
    let job = add(&vigil, "job", &[], "echo tonight; exit 7");
    let waiters =
        [&["wait", "job"][..], &["wait", job.id()], &["wait", "--final", "job"]].map(|args| vigil.spawn(args));
    let followers = [&["logs", "-f", "job"][..], &["logs", "-f", "--plain", "job"]].map(|args| vigil.spawn(args));
    let early = vigil.cli(&["logs", "job"]).ok();
    assert!(early.out().is_empty() && early.err().contains("job is queued"), "{}", early.err());
    assert_fields(&vigil.inspect("job"), json!({"id": job["id"], "state": "queued"}));
    assert!(vigil.ok(&["inspect", "job"]).contains("its queue is paused"));
    assert!(vigil.ok(&["ps"]).contains("its queue is paused"));
    assert_eq!(vigil.json(&["history", "job"]).list().len(), 1);
    ["start", "rm", "pause"].iter().for_each(|verb| drop(vigil.refused(&[verb, "job"], "queued")));

    vigil.crash_and_recover();
    vigil.ok(&["queue", "resume", "q"]);
    waiters.into_iter().for_each(|waiter| drop(waiter.finish().exits(7)));
    followers.into_iter().for_each(|follower| assert_eq!(follower.finish().ok().out(), "tonight\n"));
}

#[test]
fn stop_cancels_what_waits_before_it_frees_a_slot() {
    let vigil = Vigil::started();
    for name in ["a", "b", "c"] {
        add(&vigil, name, &["--label", "batch=1"], "exec sleep 3600");
    }
    ["d", "e"].iter().for_each(|name| drop(add(&vigil, name, &[], "exec sleep 3600")));
    let waiter = vigil.spawn(&["--json", "wait", "b"]);
    vigil.refused(&["queue", "cancel", "a"], "agent_live");
    assert_fields(&vigil.json(&["stop", "b", "--reason", "enough"]), json!({"state": "cancelled", "reason": "enough"}));
    assert!(waiter.finish().exits(125).refused("cancelled").contains("enough"));
    vigil.ok(&["stop", "b"]);
    vigil.ok(&["stop", "-l", "batch=1"]);
    vigil.ok(&["stop", "d", "e"]);
    assert_eq!((finish(&vigil, "q"), states(&vigil)), (1, "started cancelled cancelled started cancelled".into()));

    // A name is free again once its task is over.
    vigil.ok(&["run", "--name", "b", "--", "true"]);
    assert_eq!(vigil.json(&["queue", "clear", "q"])["tasks"], 4);
    assert_eq!(finish(&vigil, "q"), 0);
}

#[test]
fn queue_wait_and_top_show_a_queues_progress_on_a_terminal() {
    let vigil = Vigil::started().with_env("TERM", "xterm");
    let go = vigil.gate();
    ["a", "b"].iter().for_each(|name| drop(add(&vigil, name, &[], &go.hold())));
    let (mut wait, top) = (vigil.pty(&["queue", "wait", "q"]), vigil.pty(&["top"]));
    wait.expect_screen("0/2 q (1 slot): 1 running, 1 queued");
    top.expect_screen("it waits for a slot");
    go.open();
    wait.expect_screen("[##########----------] 1/2");
    go.open();
    assert_eq!(wait.expect_screen("q: 2 exited").trim(), "q: 2 exited");
    assert!(wait.status().success());
}

#[test]
fn a_mistyped_queue_is_pointed_out() {
    let vigil = Vigil::started();
    assert!(vigil.refused(&["queue", "ls", "nigth"], "not_found").contains("vigil queue status"));
    assert!(vigil.cli(&["queue", "pause", "nigth"]).ok().err().contains("there was no queue"));
    assert_eq!(vigil.cli(&["queue", "pause", "nigth"]).ok().err(), "");
}

#[test]
fn a_narrow_terminal_shows_why_a_task_waits() {
    let vigil = Vigil::started().with_env("TERM", "xterm");
    ["first", "second"].iter().for_each(|name| drop(add(&vigil, name, &[], "exec sleep 3600")));
    vigil.pty(&["queue", "ls"]).expect_screen("it waits for a slot (1 of 1 in use)");
}
