//! The crate's public client.

use vigil::api::{Answer, Code, ItemKind, ItemState, Launch, OpenItem, RunFilter, State, Stop, Until};
use vigil::client::Client;

use crate::common::{Vigil, patience};

fn shell(script: &str) -> Launch {
    Launch { command: vec!["sh".into(), "-c".into(), script.into()], ..Launch::default() }
}

/// Runs `test` with a client of a fresh daemon, under the hang guard.
fn with_client(test: impl AsyncFnOnce(&Vigil, Client)) {
    let v = Vigil::without_revival();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let client = Client::in_home(&v.home).without_autostart();
    runtime.block_on(async { tokio::time::timeout(patience(), test(&v, client)).await }).unwrap();
}

#[test]
fn a_program_launches_once_for_each_key_and_waits_from_another_task() {
    with_client(async |_, client| {
        let run = client.launch_once(&shell("exit 3"), "job-1").await.unwrap();
        assert_eq!(client.launch_once(&shell("exit 3"), "job-1").await.unwrap().id, run.id);
        let waiter = tokio::spawn(async move { client.wait(&run.name, Until::End).await });
        let ended = waiter.await.unwrap().unwrap();
        assert_eq!((ended.state, ended.exit_code), (State::Crashed, Some(3)));
    });
}

#[test]
fn a_failed_launch_names_the_run_that_recorded_it() {
    with_client(async |_, client| {
        let error = client.launch(&Launch { command: vec!["/no/such".into()], ..Launch::default() }).await.unwrap_err();
        assert_eq!(error.code, Code::LaunchFailed);
        assert_eq!(client.inspect(&error.run.unwrap().to_string()).await.unwrap().state, State::Error);
    });
}

#[test]
fn following_from_a_snapshot_misses_nothing_though_the_daemon_dies() {
    with_client(async |v, client| {
        let run = client.launch(&shell("exec sleep 3600")).await.unwrap();
        let (runs, cursor) = client.snapshot(&RunFilter { live: true, ..RunFilter::default() }).await.unwrap();
        assert_eq!(runs.iter().map(|run| run.id).collect::<Vec<_>>(), [run.id]);
        let approval = client.open_item(&run.name, &OpenItem::new(ItemKind::Approval)).await.unwrap();
        let mut events = client.follow(Some(cursor.clone()));
        assert_eq!(events.next().await.unwrap().unwrap().item, Some(approval.clone()));

        v.crash_and_recover();
        client.deny(&approval.id, &Answer::default()).await.unwrap();
        assert_eq!(client.wait_item(&approval.id).await.unwrap().state, ItemState::Denied);
        client.stop(&run.name, &Stop::default()).await.unwrap();
        for seq in cursor.seq + 2..=client.status().await.unwrap().seq {
            assert_eq!(events.next().await.unwrap().unwrap().seq, seq);
        }
        assert_eq!(client.events(events.cursor().cloned()).next().await, Ok(None));

        let mut events = client.events(Some(cursor.clone()));
        let first: serde_json::Value = events.next_as().await.unwrap().unwrap();
        assert_eq!(first["item"]["id"], approval.id);
        assert_eq!(events.cursor().unwrap().seq, cursor.seq + 1);
    });
}
