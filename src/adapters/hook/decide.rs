//! A hook that waits for an answer in vigil, and gives it to its agent.

use std::io::IsTerminal;
use std::time::Duration;

use inotify::{Inotify, WatchMask};
use serde_json::{Value, json};
use tokio::io::Interest;

use crate::adapters::agents::Decisions;
use crate::adapters::mirror::{self, answered_in_agent};
use crate::api::{Code, EndItem, Item, ItemKind, ItemState, Result};
use crate::backoff::Backoff;
use crate::client::Client;
use crate::linux::reactor;

/// How long the agent's settings let this hook run.
pub const TIMEOUT: Duration = Duration::from_secs(24 * 3600);
/// It stops waiting this long before that, so that nobody answers a hook that the agent has killed.
const MARGIN: Duration = Duration::from_secs(60);
/// How long a daemon that does not answer may hold the agent, once the wait is over.
const PATIENCE: Duration = Duration::from_secs(5);

/// An approval that this hook has opened, and can answer.
pub struct Question {
    pub client: Client,
    pub approval: Item,
    pub decisions: &'static Decisions,
    pub keys: Option<Keys>,
}

/// Tells when the agent reads from its terminal, without taking anything from it.
pub struct Keys(Inotify);

impl Keys {
    /// None if the process reads no terminal.
    pub fn of(pid: u32) -> std::io::Result<Option<Self>> {
        use rustix::fs::{Mode, OFlags};
        let path = format!("/proc/{pid}/fd/0");
        let is_device = std::os::unix::fs::FileTypeExt::is_char_device(&std::fs::metadata(&path)?.file_type());
        let flags = OFlags::RDONLY | OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        if !is_device || !rustix::fs::open(&path, flags, Mode::empty())?.is_terminal() {
            return Ok(None);
        }
        let inotify = Inotify::init()?;
        inotify.watches().add(&path, WatchMask::ACCESS)?;
        Ok(Some(Self(inotify)))
    }

    /// A failure counts as a key, which leaves the question to the agent's own prompt.
    async fn pressed(keys: Option<&Self>) {
        match keys.map(|keys| reactor::register(&keys.0, Interest::READABLE)) {
            Some(Ok(watched)) => drop(watched.readable().await),
            Some(Err(_)) => {}
            None => std::future::pending().await,
        }
    }
}

impl Question {
    /// What to print for the agent. None leaves the question to its own prompt.
    pub async fn decision(self) -> Result<Option<Value>> {
        let closed = tokio::select! {
            biased;
            closed = self.closed() => closed?,
            () = Keys::pressed(self.keys.as_ref()) => self.hand_back().await?,
            () = tokio::time::sleep(TIMEOUT - MARGIN) => self.hand_back().await?,
        };
        if let (ItemState::Denied, Some(holder)) = (closed.state, &closed.parent) {
            self.cancel_call(holder).await;
        }
        let result = closed.result.as_ref().and_then(|result| serde_json::from_str::<Value>(result.get()).ok());
        let result = result.unwrap_or_default();
        let decision = match closed.state {
            _ if result == answered_in_agent() => return Ok(None),
            ItemState::Allowed => json!({ "behavior": "allow" }),
            ItemState::Denied => {
                let given = result.as_str().or(result["message"].as_str()).filter(|text| !text.trim().is_empty());
                json!({ "behavior": "deny", "message": given.unwrap_or("The user refused this.") })
            }
            _ => return Ok(None),
        };
        Ok(Some(json!({ "hookSpecificOutput": { "hookEventName": self.decisions.event, "decision": decision } })))
    }

    /// Not every agent has a hook for a call that was refused. The answer must not wait long for this.
    async fn cancel_call(&self, holder: &str) {
        let cancel = async {
            if self.client.item(holder).await?.kind == ItemKind::Tool {
                self.client.end_item(holder, &EndItem { state: Some(ItemState::Cancelled), result: None }).await?;
            }
            Result::<()>::Ok(())
        };
        let _ = tokio::time::timeout(PATIENCE, cancel).await;
    }

    /// A daemon that was stopped may be started again, and would take an answer then.
    async fn closed(&self) -> Result<Item> {
        let mut backoff = Backoff::between(Duration::from_millis(100), Duration::from_secs(2));
        loop {
            match self.client.wait_item(&self.approval.id).await {
                Err(error) if matches!(error.code, Code::DaemonUnreachable | Code::AtCapacity) => backoff.pause().await,
                closed => return closed,
            }
        }
    }

    /// Puts a mirrored approval in the place of this one, unless an answer comes first. Gives this one as it closed.
    async fn hand_back(&self) -> Result<Item> {
        let swap = async {
            let twin = mirror::mirror_of(&self.client, &self.approval).await;
            match self.client.end_item(&self.approval.id, &EndItem::default()).await {
                Err(error) if error.code == Code::ItemClosed => {
                    if let Ok(twin) = twin {
                        let _ = self.client.end_item(&twin.id, &EndItem::default()).await;
                    }
                    self.client.item(&self.approval.id).await
                }
                expired => expired,
            }
        };
        let hung = |_| Code::DaemonUnreachable.error("the daemon did not take the approval back in time");
        tokio::time::timeout(PATIENCE, swap).await.map_err(hung)?
    }
}
