//! `vigil setup`, and what `doctor` says of it.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::common::*;

fn diagnosis(vigil: &Vigil, agent: &str) -> Value {
    let report = vigil.cli(&["doctor", "--json"]).json();
    report["checks"].list().iter().find(|check| check["name"] == agent).unwrap().clone()
}

#[test]
fn setup_keeps_the_users_file_is_safe_to_repeat_and_is_undone_to_the_byte() {
    let vigil = Vigil::new();
    let own = "\u{feff}{\r\n\t\"theme\": \"é\",\r\n\t\"hooks\": {\"Stop\": [{\"hooks\": [{\"command\": \"say done\"}]}]}\r\n}\r\n";
    let (link, target) = (vigil.path(".claude/settings.json"), vigil.path("dotfile"));
    fs::create_dir(vigil.path(".claude")).unwrap();
    fs::write(&target, own).unwrap();
    fs::set_permissions(&target, fs::Permissions::from_mode(0o640)).unwrap();
    std::os::unix::fs::symlink("../dotfile", &link).unwrap();
    assert_fields(&diagnosis(&vigil, "claude"), json!({"status": "warn", "fix": "vigil setup claude"}));

    for (options, changed) in [(&[][..], true), (&[], false), (&["--approvals"], true), (&["--approvals"], false)] {
        assert_eq!(vigil.json(&[&["setup", "claude"], options].concat())["changed"], changed);
    }
    let settings: Value = serde_json::from_str(&fs::read_to_string(&target).unwrap()[3..]).unwrap();
    assert_eq!(settings["hooks"]["Stop"][0]["hooks"][0]["command"], "say done");
    assert_eq!(settings["hooks"]["PermissionRequest"].list().len(), 1);
    assert_fields(
        &diagnosis(&vigil, "claude"),
        json!({"status": "ok", "detail": "reports to vigil, which can answer its approvals"}),
    );

    vigil.ok(&["setup", "claude", "--remove"]);
    assert_eq!(fs::read_to_string(&target).unwrap(), own);
    assert!(link.is_symlink() && target.metadata().unwrap().permissions().mode() & 0o777 == 0o640);
    assert!(!vigil.socket().exists(), "setup started a daemon");
}

#[test]
fn a_file_that_the_agent_could_not_read_is_refused_with_its_fault_and_left_alone() {
    let vigil = Vigil::new().with_env("CODEX_HOME", ".");
    for (text, fault) in [
        (&b"{\n\"a\": 1,\n}"[..], "line 3"),
        (b"{} // note", "line 1"),
        (b"[]", "not a JSON object"),
        (b"{\"hooks\": []}", "\"hooks\" is not an object"),
        (b"{\"hooks\": {\"Stop\": {}}}", "\"hooks.Stop\" is not an array"),
        (b"\xff\xfe{\0}\0", "UTF-8"),
    ] {
        fs::write(vigil.path("hooks.json"), text).unwrap();
        let refusal = vigil.refused(&["setup", "codex"], "invalid");
        assert!(refusal.contains(fault) && refusal.contains("hooks.json"), "{refusal}");
        assert_eq!(fs::read(vigil.path("hooks.json")).unwrap(), text);
    }
    fs::write(vigil.path("hooks.json"), "").unwrap();
    assert!(vigil.cli(&["setup", "codex"]).ok().err().contains("trust"));
    assert!(diagnosis(&vigil, "codex").text("detail").contains("trust"));
}

#[test]
fn a_vigil_that_has_moved_blocks_no_agent_and_doctor_finds_it() {
    let vigil = Vigil::new();
    vigil.shell(&format!("cp {} vigil && ./vigil setup gemini && rm vigil", quoted(binary()))).finish().ok();
    let settings: Value = serde_json::from_slice(&fs::read(vigil.path(".gemini/settings.json")).unwrap()).unwrap();
    let fired = vigil.shell(settings["hooks"]["BeforeAgent"][0]["hooks"][0].text("command")).finish();
    assert_eq!(fired.ok().out(), "");
    assert!(diagnosis(&vigil, "gemini").text("detail").contains("which is gone"));
    vigil.ok(&["setup", "gemini"]);
    assert_eq!(diagnosis(&vigil, "gemini")["status"], "ok");
}
