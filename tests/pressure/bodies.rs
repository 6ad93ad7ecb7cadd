//! Clients that send large bodies, and stall.

use std::io::Write;
use std::os::unix::net::UnixStream;

use crate::common::*;
use crate::peak_mib;

/// Sends the head and nearly all of a 16 MB body. A write fails once the request has been refused.
fn stalled(vigil: &Vigil, chunked: bool) -> UnixStream {
    let mut client = UnixStream::connect(vigil.socket()).unwrap();
    let length = if chunked { "Transfer-Encoding: chunked\r\n\r\nF42400" } else { "Content-Length: 16000000\r\n" };
    write!(client, "POST /v1/runs HTTP/1.1\r\nHost: vigil\r\n{length}\r\n").unwrap();
    let _ = client.write_all(&vec![b' '; 15_900_000]);
    client
}

#[test]
fn stalled_bodies_share_one_budget_and_have_a_deadline() {
    let vigil = Vigil::started();
    let (daemon, run) = (vigil.daemon(), vigil.sleeper(&[]));
    let clients: Vec<_> = (0..60).map(|number| stalled(&vigil, number % 2 == 0)).collect();
    vigil.post(&format!("/v1/runs/{}/stop", run.id()), json!({"reason": "a small body has room"})).expect(200);

    let answers: Vec<_> = clients.into_iter().map(|client| Response::read(client).unwrap()).collect();
    let (late, refused): (Vec<_>, Vec<_>) = answers.iter().partition(|answer| answer.status == 400);
    assert!(!late.is_empty() && late.iter().all(|answer| answer.refused("invalid").contains("pause")));
    assert!(!refused.is_empty() && refused.iter().all(|answer| answer.refused("at_capacity").contains("bodies")));
    assert!(peak_mib(&daemon) < 160, "the daemon took {} MiB", peak_mib(&daemon));

    let padded = [&br#"{"command": ["true"]"#[..], &vec![b' '; 15_900_000], b"}"].concat();
    vigil.request("POST", "/v1/runs").body(padded).send().expect(201);
}
