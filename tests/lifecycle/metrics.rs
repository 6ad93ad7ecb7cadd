//! `GET /metrics`.

use std::collections::BTreeMap;

use crate::common::*;

fn samples(vigil: &Vigil) -> BTreeMap<String, f64> {
    let answer = vigil.get("/metrics");
    assert!(answer.header("content-type").unwrap().starts_with("text/plain"));
    let text = answer.text();
    let samples = text.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap());
    samples.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect()
}

#[test]
fn metrics_count_what_happened_in_series_that_no_agent_can_add_to() {
    let vigil = Vigil::started();
    let series: Vec<_> = samples(&vigil).into_keys().collect();
    let [paused, stopped] = [(); 2].map(|()| vigil.sleeper(&["--label", "team=a"]));
    vigil.crash_and_recover();
    vigil.ok(&["pause", paused.id()]);
    vigil.ok(&["stop", stopped.id()]);
    vigil.sleeper(&["--name", "a", "--restart", "always", "--backoff", "1ms"]).process().kill();
    vigil.await_state("a", "running");

    let found = samples(&vigil);
    let wanted = [
        (r#"vigil_runs{state="running"}"#, 1.0),
        (r#"vigil_runs{state="paused"}"#, 1.0),
        (r#"vigil_runs_ended_total{state="crashed"}"#, 1.0),
        (r#"vigil_ends_total{cause="requested"}"#, 1.0),
        (r#"vigil_ends_total{cause="signal"}"#, 1.0),
        ("vigil_restarts_total", 1.0),
        ("vigil_adoptions_total", 2.0),
        ("vigil_exit_handling_seconds_count", 2.0),
    ];
    assert_eq!(wanted.map(|(series, _)| (series, found[series])), wanted);
    assert_eq!(found[r#"vigil_commit_seconds_bucket{le="+Inf"}"#], found["vigil_commit_seconds_count"]);
    assert!(found["vigil_commit_seconds_sum"] > 0.0);
    assert!(found.into_keys().eq(series));
}
