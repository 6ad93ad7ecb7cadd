//! A command that a signal stops.

use crate::common::*;

/// An interactive bash that reports its jobs at once. Its typed lines never contain what a test waits for.
fn shell(vigil: &Vigil, prefix: &[&str]) -> Pty {
    let words = [prefix, &["bash", "--norc", "--noprofile", "--noediting", "-b"]].concat();
    let pty = Pty::start(vigil.program(words[0]).args(&words[1..]).env("PS1", "ready> "), 24, 80);
    pty.expect("ready> ");
    pty
}

fn await_suspension(vigil: &Vigil, name: &str) -> Value {
    let run = vigil.get(&format!("/v1/runs/{name}/wait?until=suspended")).expect(200);
    assert_fields(&run, json!({"state": "running", "suspended": true}));
    run
}

#[test]
fn a_detached_run_shows_as_suspended_until_resume_continues_its_whole_job() {
    let vigil = Vigil::new();
    let go = vigil.gate();
    vigil.detach(&["--name", "a"], &format!("{}; sh -c 'kill -STOP 0; echo child'; {}", go.hold(), go.hold()));
    assert_eq!(vigil.inspect("a")["suspended"], false);
    go.open();
    await_suspension(&vigil, "a");
    vigil.crash_and_recover();
    assert_eq!(vigil.json(&["ps"])[0]["suspended"], true);
    for command in [&["ps"][..], &["inspect", "a"]] {
        assert!(vigil.ok(command).contains("suspended"));
    }

    vigil.ok(&["pause", "a"]);
    assert_fields(&vigil.json(&["resume", "a"]), json!({"state": "running", "suspended": false}));
    go.open();
    assert_fields(&vigil.wait("a"), json!({"state": "exited", "suspended": false}));
    assert_eq!(vigil.logs("a"), "child\n");
}

#[test]
fn so_do_a_tracked_process_and_a_run_that_has_lost_its_parent() {
    let vigil = Vigil::started();
    let (bystander, run) = (vigil.bystander(), vigil.sleeper(&["--name", "orphan"]));
    vigil.track(&bystander.process, "tracked");
    vigil.kill_keeper();
    for (name, process) in [("tracked", &bystander.process), ("orphan", &run.process())] {
        process.suspend();
        assert_eq!(vigil.inspect(name)["suspended"], true);
        vigil.ok(&["resume", name]);
        assert!(!process.status("State").unwrap().starts_with('T'));
    }
}

#[test]
fn the_shell_gets_its_prompt_back_and_fg_continues_the_command() {
    let vigil = Vigil::started();
    for (prefix, verb) in [(&[][..], "run"), (&["vigil", "run", "--"], "exec")] {
        let pty = shell(&vigil, prefix);
        pty.send(format!(
            "vigil {verb} -- sh -c 'for n in 1 2; do echo at$n; kill -STOP $$; done; exit 7'; echo a:$?\n"
        ));
        assert!(pty.expect("a:148").contains("at1"));
        pty.send("fg; echo b:$?\n");
        assert!(pty.expect("b:148").contains("at2"));
        pty.send("fg; echo c:$?\n");
        pty.expect("c:7");
    }
}

#[test]
fn the_stopped_client_follows_whatever_becomes_of_its_command() {
    let vigil = Vigil::started();
    let continued = |name: &str| vigil.inspect(name).process().signal(Signal::CONT);
    let without_daemon = |name: &str| {
        let (main, keeper) = (vigil.inspect(name).process(), vigil.keeper());
        keeper.suspend();
        vigil.kill_daemon();
        main.kill();
        keeper.signal(Signal::CONT);
        vigil.start();
    };
    type Act<'a> = &'a dyn Fn(&str);
    let cases: [(Act<'_>, &str); 5] = [
        (&|name| drop(vigil.ok(&["resume", name])), "Exit 7"),
        (&continued, "Exit 7"),
        (&|name| drop(vigil.ok(&["stop", name])), "Exit 143"),
        (&|name| drop(vigil.ok(&["kill", name])), "Exit 137"),
        (&without_daemon, "Exit 137"),
    ];
    for (prefix, verb) in [(&[][..], "run"), (&["vigil", "run", "--"], "exec")] {
        for (number, (act, end)) in cases.iter().enumerate() {
            let (pty, name) = (shell(&vigil, prefix), format!("{verb}{number}"));
            pty.send(format!("vigil {verb} --name {name} -- sh -c 'kill -STOP $$; exit 7'; echo a:$?\n"));
            pty.expect("a:148");
            act(&name);
            pty.expect(end);
        }
    }
}

#[test]
fn a_caller_without_job_control_just_waits() {
    let vigil = Vigil::started();
    let script = "for n in 1 2 3; do kill -STOP $$; echo $n; done";
    let job = vigil.spawn(&["run", "--name", "a", "--", "sh", "-c", script]);
    vigil.await_state("a", "running");
    for number in ["1", "2", "3"] {
        await_suspension(&vigil, "a");
        vigil.ok(&["resume", "a"]);
        job.expect(number);
    }
    assert_eq!(job.finish().ok().out(), "1\n2\n3\n");
}
