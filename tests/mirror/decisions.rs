//! With `setup --approvals`, an answer in vigil reaches the agent, and the first answer wins.

use crate::common::*;
use crate::stand_in::StandIn;

fn decided(decision: Value) -> Value {
    json!({"hookSpecificOutput": {"hookEventName": "PermissionRequest", "decision": decision}})
}

#[test]
fn an_answer_in_vigil_is_the_hooks_decision_also_after_the_daemon_has_died() {
    for dialect in ["claude", "codex"] {
        let agent = StandIn::launch(dialect, &["--approvals"], &[]);
        agent.prompt("one");
        let approval = agent.ask("make");
        assert_fields(&approval, json!({"mirrored": false, "title": "Bash: make"}));
        agent.vigil.crash_and_recover();
        agent.vigil.ok(&["approval", "allow", approval.id()]);
        assert_eq!(agent.decision(), decided(json!({"behavior": "allow"})));

        agent.vigil.refused(&["approval", "deny", "a"], "not_found");
        agent.ask("rm");
        agent.vigil.ok(&["approval", "deny", "a", "--result", "\"not that\""]);
        assert_eq!(agent.decision(), decided(json!({"behavior": "deny", "message": "not that"})));
        let wanted = ["  tool running", "    approval allowed", "  tool cancelled", "    approval denied"];
        assert_eq!(agent.outline()[1..], wanted);
    }
}

#[test]
fn after_an_answer_in_claudes_own_prompt_the_hook_decides_nothing_and_vigils_answer_is_refused() {
    let agent = StandIn::launch("claude", &["--approvals"], &[]);
    agent.prompt("one");
    let approval = agent.ask("make");
    agent.note(json!({"type": "call-started", "toolUseId": "make"}));
    assert_eq!(agent.decision(), Value::Null);
    agent.vigil.refused(&["approval", "deny", approval.id()], "item_closed");
    assert_fields(&agent.vigil.item(&approval), json!({"state": "allowed", "result": {"answered_in": "agent"}}));
}

#[test]
fn a_key_in_codexs_terminal_hands_the_question_to_its_own_prompt_with_no_break_in_the_wait() {
    let agent = StandIn::launch("codex", &["--approvals"], &[]);
    agent.prompt("one");
    let approval = agent.ask("make");
    let waiting = agent.vigil.inspect("a");
    agent.vigil.ok(&["send", "a", "--raw", "\n"]);
    assert_eq!(agent.decision(), Value::Null);
    agent.vigil.refused(&["approval", "allow", approval.id()], "approval_expired");
    assert_fields(&agent.vigil.json(&["approval", "ls"])[0], json!({"mirrored": true, "title": "Bash: make"}));
    assert_fields(
        &agent.vigil.inspect("a"),
        json!({"activity": "waiting", "activity_since": waiting["activity_since"]}),
    );
}

#[test]
fn what_vigil_cannot_answer_stays_mirrored_and_holds_no_hook() {
    let gemini = StandIn::launch("gemini", &["--approvals"], &[]);
    assert_eq!(gemini.ask("make")["mirrored"], true);
    assert_eq!(gemini.decision(), Value::Null);

    let claude = StandIn::launch("claude", &["--approvals"], &[]);
    claude.fire("PermissionRequest", json!({"tool_name": "AskUserQuestion"}));
    assert_eq!(claude.vigil.json(&["approval", "ls"])[0]["mirrored"], true);
}
