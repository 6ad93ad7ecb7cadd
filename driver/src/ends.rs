//! Hearing of runs' ends on one stream of events, which tells sooner than a wait for each run would.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Once};

use serde::Deserialize;
use tokio::sync::oneshot;
use vigil::api::{Cause, Cursor, Restart, Result, Run, RunId, Signal, State};
use vigil::client::Client;

use crate::agent::{RETRY, insist};
use crate::locked;

/// What Nomad is told of a run. Decoding no more than this saves time that Nomad waits for.
#[derive(Deserialize)]
pub struct End {
    pub id: RunId,
    pub state: State,
    pub cause: Option<Cause>,
    pub exit_code: Option<u8>,
    pub signal: Option<Signal>,
    pub error: Option<String>,
    pub restart: Restart,
}

impl End {
    pub fn of(run: &Run) -> Self {
        let &Run { id, state, cause, exit_code, signal, restart, .. } = run;
        Self { id, state, cause, exit_code, signal, error: run.error.clone(), restart }
    }
}

#[derive(Deserialize)]
struct Event {
    run: Option<End>,
}

pub struct Ends {
    /// Dropping a sender has its waiter look at the run again.
    waiting: Mutex<HashMap<RunId, Vec<oneshot::Sender<End>>>>,
    following: Once,
}

impl Ends {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { waiting: Mutex::default(), following: Once::new() })
    }

    /// Waits until the run has ended, through any restart of vigil. It fails only if vigil does not know the run.
    pub async fn of(self: &Arc<Self>, client: &Client, id: RunId) -> Result<End> {
        self.following.call_once(|| drop(tokio::spawn(self.clone().follow_for_ever(client.clone()))));
        loop {
            let (tell, told) = oneshot::channel();
            locked(&self.waiting).entry(id).or_default().push(tell);
            let now = insist(|| async { client.inspect(&id.to_string()).await }).await.map(|run| End::of(&run));
            if !now.as_ref().is_ok_and(|run| run.state.is_live()) {
                locked(&self.waiting).remove(&id);
                return now;
            }
            if let Ok(run) = told.await {
                return Ok(run);
            }
        }
    }

    async fn follow_for_ever(self: Arc<Self>, client: Client) {
        loop {
            // A stream fails when its place was pruned, or the database was replaced.
            self.follow(&client).await.ok();
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn follow(&self, client: &Client) -> Result<()> {
        let status = client.status().await?;
        // The stream will not tell of what has ended by now.
        locked(&self.waiting).clear();
        let mut events = client.follow(Some(Cursor { epoch: Some(status.epoch), seq: status.seq }));
        while let Some(Event { run }) = events.next_as().await? {
            if let Some(run) = run.filter(|run| !run.state.is_live()) {
                let newest = locked(&self.waiting).remove(&run.id).and_then(|mut waiters| waiters.pop());
                newest.map(|waiter| waiter.send(run));
            }
        }
        Ok(())
    }
}
