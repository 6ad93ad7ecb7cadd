//! The requests to the keeper that await a reply.

use std::collections::HashMap;

use tokio::sync::oneshot;

use super::Heard;
use crate::api::{Error, Result};
use crate::lifecycle::RunId;
use crate::protocol::keeper::{Reply, Request};

/// The number of a ping, which no other call has.
pub const PING: u64 = 0;

pub type Client = oneshot::Sender<Result<Reply>>;

struct Call {
    /// The run whose record takes the progress in the reply.
    run: Option<RunId>,
    /// None for the idle clock's own question.
    client: Option<Client>,
    /// Whether the reply waits for output, so that silence is no sign of trouble.
    follows: bool,
}

#[derive(Default)]
pub struct Calls {
    open: HashMap<u64, Call>,
    last: u64,
}

impl Calls {
    /// Gives the request that `make` builds around a new call number.
    pub fn begin(&mut self, run: RunId, make: impl FnOnce(u64) -> Request, client: Option<Client>) -> Request {
        self.last += 1;
        let request = make(self.last);
        // The reply to a claim counts input that is queued but not written. A keeper that took over from this one
        // would never have that input, so the count must stay out of the record.
        let run = (!matches!(request, Request::Claim { .. })).then_some(run);
        self.open.insert(self.last, Call { run, client, follows: matches!(request, Request::Await { .. }) });
        request
    }

    /// Whether any of them should be answered promptly.
    pub fn any_due(&self) -> bool {
        self.open.values().any(|call| !call.follows)
    }

    /// Fails those that a client expects a prompt answer to.
    pub fn fail_due(&mut self, error: &Error) {
        for (_, call) in self.open.extract_if(|_, call| call.client.is_some() && !call.follows) {
            call.client.map(|client| client.send(Err(error.clone())));
        }
    }

    /// Passes a reply to its client, and gives what the daemon itself learns from it.
    pub fn answer(&mut self, number: u64, reply: Reply) -> Option<Heard> {
        let Call { run, client, .. } = self.open.remove(&number)?;
        let progress = if let Reply::Progress(progress) = reply { Some(progress) } else { None };
        let Some(client) = client else {
            return Some(Heard::Output(run?, progress.and_then(|progress| progress.last_output)));
        };
        let _ = client.send(Ok(reply));
        Some(Heard::Progress(run?, progress?))
    }
}
