//! Writing to a run.

use crate::common::{Fields, Response, Run, Value, Vigil, json, until};
use crate::{UPHEAVALS, numbers};

pub fn write(vigil: &Vigil, run: &Value, query: &str, bytes: &str) -> Response {
    vigil.request("POST", &format!("/v1/runs/{}/input?{query}", run.id())).body(bytes).send()
}

pub fn claim(vigil: &Vigil, run: &Value) -> Value {
    vigil.request("POST", &format!("/v1/runs/{}/claim", run.id())).send().expect(200)
}

fn all_output(vigil: &Vigil, run: &Value) -> String {
    assert_eq!(vigil.wait(run.id())["state"], "exited");
    vigil.logs(run.id())
}

#[test]
fn send_writes_lines_and_ends_the_input() {
    let vigil = Vigil::started();
    let run = vigil.detach(&["-i"], "cat");
    vigil.ok(&["send", run.id(), "-n $HOME"]);
    vigil.shell(&format!("printf 'a\\nb\\n' | vigil send {} --stdin", run.id())).finish().ok();
    assert_eq!(vigil.json(&["send", run.id(), "--raw", "keys", "--close"]), json!({"input_bytes": 17}));
    assert_eq!(all_output(&vigil, &run), "-n $HOME\na\nb\nkeys");
    assert_eq!(vigil.inspect(run.id())["input_bytes"], 17);
    vigil.refused(&["send", run.id(), "late"], "not_running");
}

#[test]
fn a_run_without_input_says_how_to_get_one() {
    let vigil = Vigil::started();
    assert!(vigil.refused(&["send", vigil.sleeper(&[]).id(), "hello"], "not_running").contains("-i"));
    let huge = json!({"text": "x".repeat((1 << 20) + 1)});
    vigil.post(&format!("/v1/runs/{}/send", vigil.sleeper(&["-i"]).id()), huge).refused("too_large");
}

#[test]
fn a_write_with_an_offset_is_applied_once_whatever_happens_to_vigil() {
    let vigil = Vigil::started();
    let run = vigil.detach(&["-i"], "cat");
    let mut text = "0".to_owned();
    write(&vigil, &run, "offset=0", &text).expect(200);
    for (upheaval, more) in UPHEAVALS.into_iter().zip(["1", "2", "3"]) {
        upheaval(&vigil);
        assert_eq!(vigil.inspect(run.id())["input_bytes"], text.len());
        text += more;
        assert_eq!(write(&vigil, &run, "offset=0", &text).expect(200)["input_bytes"], text.len());
    }
    assert!(write(&vigil, &run, "offset=5", "gap").refused("invalid").contains("at 4"));
    write(&vigil, &run, "offset=3&close=true", "34").expect(200);
    // Its status may have gone with the keeper.
    vigil.wait(run.id());
    assert_eq!(vigil.logs(run.id()), "01234");
    assert_eq!(write(&vigil, &run, "offset=3&close=true", "34").expect(200)["input_bytes"], 5);
    write(&vigil, &run, "offset=5", "5").refused("not_running");
}

#[test]
fn a_body_larger_than_any_request_is_streamed_in() {
    let vigil = Vigil::started();
    let run = vigil.detach(&["-i"], "wc -c");
    write(&vigil, &run, "offset=0&close=true", &"x".repeat(20 << 20)).expect(200);
    assert_eq!(all_output(&vigil, &run), "20971520\n");
}

#[test]
fn a_claim_fences_earlier_writers_also_after_a_restart() {
    let vigil = Vigil::started();
    let run = vigil.detach(&["-i"], "cat");
    let first = claim(&vigil, &run).number("writer");
    write(&vigil, &run, &format!("writer={first}"), "one ").expect(200);
    let second = claim(&vigil, &run);
    assert_eq!(second["input_bytes"], 4);
    vigil.crash_and_recover();
    write(&vigil, &run, &format!("writer={first}&close=true"), "stale").refused("superseded");
    vigil.refused(&["send", run.id(), "unclaimed"], "superseded");
    write(&vigil, &run, &format!("writer={}&offset=4&close=true", second["writer"]), "two").expect(200);
    assert_eq!(all_output(&vigil, &run), "one two");
}

#[test]
fn a_new_writer_goes_on_after_what_its_predecessor_left_waiting() {
    let vigil = Vigil::started();
    let go = vigil.gate();
    let run = vigil.detach(&["-i"], &format!("{}; cat", go.hold()));
    let (first, old) = (claim(&vigil, &run).number("writer"), numbers(1..=25_000));
    let path = format!("/v1/runs/{}/input?writer={first}&offset=0", run.id());
    let _blocked = vigil.request("POST", &path).body(&*old).write().unwrap();
    until("some input to be written", || vigil.inspect(run.id()).number("input_bytes") > 0);
    let second = claim(&vigil, &run);
    go.open();
    let offset = second.number("input_bytes");
    write(&vigil, &run, &format!("writer={}&offset={offset}&close=true", second["writer"]), "new").expect(200);
    assert!(all_output(&vigil, &run) == format!("{}new", &old[..offset as usize]));
}
