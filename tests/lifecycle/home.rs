//! Which home a command uses, and where vigil will not, or should not, keep one.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::common::*;

#[test]
fn the_option_overrides_the_variables_and_does_not_reach_the_runs_environment() {
    let vigil = Vigil::new();
    let output = vigil.shell("unset VIGIL_HOME; vigil --home home run --name a -- env").finish().ok();
    assert!(!output.out().contains("VIGIL_HOME"));

    let elsewhere = [("VIGIL_HOME", vigil.path("other")), ("VIGIL_SOCKET", vigil.path("no.sock"))];
    let listed = vigil.command(&["--json", "ps", "--home", "home"]).envs(elsewhere).finish().ok().json();
    assert_eq!(listed.each("name"), ["a"]);
    assert!(!vigil.path("other").exists() && !vigil.path(".local").exists());

    assert_eq!(vigil.ok(&["run", "echo", "--home", "x"]), "--home x\n");
    assert!(vigil.refused(&["--home=~/x", "ps"], "invalid").contains("only a shell"));
    vigil.refused(&["--home", "", "ps"], "invalid");
}

#[test]
fn hook_settings_and_suggested_commands_carry_the_option() {
    let mut vigil = Vigil::new();
    let name = "my 'home' $x";
    vigil.home = vigil.path(name);
    let advice = vigil.refused(&["--home", name, "daemon", "status"], "daemon_unreachable");
    vigil.shell(advice.split('`').nth(1).unwrap()).env_remove("VIGIL_HOME").finish().ok();
    assert_eq!(vigil.status()["home"], json!(vigil.home));

    let settings = vigil.cli(&["hook", "claude", "--home", name, "--print-config"]).ok().json();
    let command = settings["hooks"]["UserPromptSubmit"][0]["hooks"][0].text("command");
    let words = shlex::split(command).unwrap();
    assert_eq!(words[1..], ["--home", vigil.home.to_str().unwrap(), "hook", "claude", "||", "true"]);
}

/// Only root can write among another user's files. Anyone else is given a directory of a third user, if there is one.
#[test]
fn no_home_is_made_in_another_users_directory() {
    let vigil = Vigil::new();
    if !rustix::process::geteuid().is_root() {
        let refusal = vigil.command(&["--json", "ps"]).env_remove("VIGIL_HOME").env("HOME", "/usr").finish();
        assert!(refusal.refused("invalid").contains("Permission denied"));
        return;
    }
    let theirs = vigil.path("alice");
    fs::create_dir(&theirs).unwrap();
    chown(&theirs, Some(65534), Some(65534)).unwrap();
    for (variable, below) in [("HOME", ""), ("XDG_STATE_HOME", ""), ("VIGIL_HOME", "deep/home")] {
        let ask = |args| vigil.command(args).env_remove("VIGIL_HOME").env(variable, theirs.join(below)).finish();
        for args in [&["--json", "ps"][..], &["--json", "daemon", "run"]] {
            assert!(ask(args).refused("forbidden").contains("belongs to uid 65534"), "{variable}");
        }
        assert!(ask(&["doctor"]).exits(1).out().contains("belongs to uid 65534"));
        assert_eq!(fs::read_dir(&theirs).unwrap().count(), 0, "{variable}");
    }
    vigil.command(&["ps"]).env("VIGIL_HOME", theirs.join("asked-for")).finish().ok();
}

#[test]
fn a_sandbox_that_forbids_sockets_is_named_with_the_setting_that_allows_them() {
    let vigil = Vigil::started();
    let sandboxed = || {
        let (calls, denied) = ([(libc::SYS_connect, Vec::new())].into(), SeccompAction::Errno(libc::EPERM as u32));
        let filter =
            SeccompFilter::new(calls, SeccompAction::Allow, denied, std::env::consts::ARCH.try_into().unwrap());
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        for verb in [&["ps"][..], &["daemon", "start"], &["daemon", "stop"], &["daemon", "stop", "--all"]] {
            let mut command = vigil.command(&[&["--json"], verb].concat());
            assert!(command.finish().refused("forbidden").contains("a sandbox forbids"));
            let refusal = command.env("CODEX_SANDBOX_NETWORK_DISABLED", "1").finish().refused("forbidden");
            assert!(refusal.contains("Codex's sandbox") && refusal.contains("network_access = true"), "{refusal}");
        }
    };
    std::thread::scope(|scope| scope.spawn(sandboxed).join().unwrap());
}

/// No NFS server is needed: each command is shown a table of mounts in which the home's tmpfs is one.
#[test]
fn a_home_on_a_network_file_system_gets_a_warning() {
    in_mount_namespace(|| {
        let vigil = Vigil::new();
        vigil.shell("mkdir home && mount -t tmpfs -o mode=700 none home").finish().ok();
        assert_eq!(vigil.cli(&["run", "-d", "--", "true"]).ok().err(), "");

        let device = format!(" 0:{} ", rustix::fs::minor(vigil.home.metadata().unwrap().dev()));
        let disguise =
            |line: &str| line.replace(if line.contains(&device) { "- tmpfs" } else { "\0" }, "- nfs4") + "\n";
        let mounts: String = fs::read_to_string("/proc/self/mountinfo").unwrap().lines().map(disguise).collect();
        fs::write(vigil.path("mounts"), mounts).unwrap();
        for verb in ["doctor", "daemon start", "run -d -- true"] {
            let script = format!("mount --bind mounts /proc/$$/mountinfo && exec vigil {verb} 2>&1");
            assert!(vigil.shell(&script).finish().ok().out().contains("network file system (nfs4)"), "{verb}");
        }
        vigil.shell("vigil daemon stop --all && umount -l home").finish().ok();
    });
}
