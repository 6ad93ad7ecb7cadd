//! A run's directory, locale and variables, and the message for a program whose interpreter is missing.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::common::*;

fn output_of(vigil: &Vigil, name: &str) -> String {
    vigil.wait(name);
    vigil.logs(name)
}

#[test]
fn pwd_names_the_directory_that_cwd_gives() {
    let vigil = Vigil::new();
    let printed = |script: &str| vigil.shell(script).finish().ok().out();
    let dir = vigil.dir().display();
    assert_eq!(printed("vigil run --cwd /usr -- printenv PWD"), "/usr\n");
    assert_eq!(printed("vigil run -- vigil exec --cwd /usr/./bin/ -- printenv PWD"), "/usr/bin\n");
    assert_eq!(printed("mkdir -p a/b; vigil run --cwd a/b/.. -- printenv PWD"), format!("{dir}/a\n"));
    assert_eq!(printed("vigil run --cwd /usr --env PWD=mine -- printenv PWD"), "mine\n");
    assert_eq!(printed("vigil run --cwd /usr --clear-env -- env"), "");
    // A caller that changed its directory and not the variable.
    assert_eq!(printed("env -C a PWD=/usr vigil run -- pwd -P"), format!("{dir}/a\n"));
}

#[test]
fn a_restart_follows_the_link_that_the_launch_was_made_in() {
    let vigil = Vigil::new();
    let releases = "for n in 1 2; do mkdir -p $n/sub; echo $n | tee $n/version > $n/sub/version; done; ln -s 1 current";
    let launches = "cd current; vigil run --name in -- cat version; vigil run --name below --cwd sub -- cat version";
    assert_eq!(vigil.shell(&format!("{releases}; {launches}")).finish().ok().out(), "1\n1\n");
    vigil.shell("ln -sfn 2 current").finish().ok();
    for name in ["in", "below"] {
        vigil.ok(&["restart", name]);
        assert_eq!(output_of(&vigil, name), "2\n");
    }
}

#[test]
fn a_missing_interpreter_is_named() {
    let vigil = Vigil::new();
    let mut elf = fs::read("/bin/true").unwrap();
    let loader = elf.windows(4).position(|bytes| bytes == b"/ld-").unwrap();
    elf[loader + 3] = b'X';
    fs::create_dir(vigil.path("bin")).unwrap();
    for (name, content, words) in [
        ("dos", &b"#!/bin/sh\r\necho\r\n"[..], [r#"interpreter "/bin/sh\r""#, "CRLF"]),
        ("moved", b"#!/old/venv/python -u\n", [r#"interpreter "/old/venv/python""#, "No such file"]),
        ("foreign", &elf, ["/ldX", "another C library"]),
    ] {
        let file = vigil.path("bin").join(name);
        fs::write(&file, content).unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o755)).unwrap();
        for command in ["run -- bin/", "run -e PATH=/bin:bin -- ", "run -- vigil exec --cwd bin -- ./"] {
            let message = vigil.shell(&format!("vigil {command}{name}")).finish().exits(127).err();
            assert!(words.iter().all(|word| message.contains(word)), "{message}");
        }
    }
    assert!(!vigil.cli(&["run", "--", "./absent"]).exits(127).err().contains(" with "));
}

#[test]
fn a_terminal_without_a_callers_environment_is_utf8() {
    let vigil = Vigil::started();
    vigil.launch(json!({"name": "http", "command": ["locale", "charmap"], "tty": true}));
    vigil.launch(json!({"name": "own", "command": ["printenv", "LANG"], "tty": true, "env": {"LANG": "C"}}));
    fs::write(vigil.path("m.toml"), "[agents.declared]\ncommand = 'locale charmap'\ntty = true").unwrap();
    vigil.ok(&["apply", "m.toml"]);
    assert_eq!(["http", "declared", "own"].map(|name| output_of(&vigil, name)), ["UTF-8\r\n", "UTF-8\r\n", "C\r\n"]);
}

#[test]
fn start_and_restart_change_variables_for_good() {
    let vigil = Vigil::new();
    let said = vigil.gate();
    let script = format!("{}; exec sleep 3600", said.say("${A-none} ${B-none} ${C-none}"));
    vigil.detach(&["--name", "a", "-e", "A=1", "-e", "B=1"], &script);
    assert_eq!(said.hear(), "1 1 none");
    vigil.ok(&["restart", "a", "--env", "A=2=2", "--unset-env", "B"]);
    assert_eq!(said.hear(), "2=2 none none");

    // Neither a request that is refused, nor one that is malformed, changes anything.
    vigil.refused(&["start", "a", "--env", "A=refused"], "agent_busy");
    for body in [json!({"env": {"A=": "x"}}), json!({"grace": "1s", "enw": {}})] {
        vigil.post("/v1/runs/a/restart", body).expect(400);
    }
    vigil.ok(&["stop", "a"]);
    vigil.ok(&["start", "a", "-e", "B=3", "-e", "C=3", "--unset-env", "C"]);
    assert_eq!(said.hear(), "2=2 3 3");
    vigil.crash_and_recover();
    vigil.ok(&["restart", "a"]);
    assert_eq!(said.hear(), "2=2 3 3");
}

#[test]
fn a_restart_policy_repeats_the_callers_priority() {
    let vigil = Vigil::started();
    let said = vigil.gate();
    let script = format!("{}; exit 1", said.say("$(nice)"));
    let launch = "nice -n 40 vigil run -d --restart on-failure --backoff 1ms --max-restarts 1 -- sh -c \"$0\"";
    vigil.shell(launch).arg(script).finish().ok();
    assert_eq!([said.hear(), said.hear()], ["19", "19"]);
}
