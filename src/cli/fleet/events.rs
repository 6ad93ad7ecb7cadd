//! Every node's events as one stream. Each node numbers its own, so each has a cursor.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

use futures_util::StreamExt;
use tokio::sync::mpsc;

use crate::api::{Code, Cursor, Event, Result, When};
use crate::cli::{output, text};
use crate::client::Client;
use crate::fleet::{Fleet, Member, Silent, ask_each};

async fn start(client: &Client, since: Option<When>) -> Result<Option<Cursor>> {
    match since {
        Some(since) => client.cursor_at(since).await.map(Some),
        None => Ok(None),
    }
}

/// Gives what has happened in the order of the nodes' clocks, with each event's node.
pub async fn past(fleet: &Fleet, since: Option<When>, mut show: impl FnMut(&str, &Event) -> Result<()>) -> Result<()> {
    let starts =
        ask_each(fleet.members().await?, |node| async move { node.status().await.and(start(&node, since).await) });
    let mut all = Vec::new();
    for (member, cursor) in starts.collect::<Vec<_>>().await {
        let read = async {
            let mut events = member.client.events(cursor?);
            while let Some(event) = member.node.in_time(events.next()).await? {
                all.push((member.node.clone(), event));
            }
            Ok(())
        };
        super::warn_of(&read.await.err());
    }
    all.sort_by_key(|(_, event)| event.time);
    all.iter().try_for_each(|(node, event)| show(&node.name, event))
}

/// Gives each node's events in order, with no gap or repeat however long that node is silent.
pub async fn follow(
    fleet: Arc<Fleet>,
    since: Option<When>,
    mut show: impl FnMut(&str, &Event) -> Result<()>,
) -> Result<()> {
    // A node that answers late must begin where the others did.
    let since = since.map(|since| When::At(since.time(text::now())));
    let (cursors, (sender, mut news)) = (Arc::new(Mutex::new(HashMap::<String, Cursor>::new())), mpsc::channel(256));
    let work = move |Member { node, client }: Member| {
        let (cursors, sender) = (cursors.clone(), sender.clone());
        async move {
            let cursors = || cursors.lock().unwrap_or_else(PoisonError::into_inner);
            let known = cursors().get(&node.id).cloned();
            let mut events = client.follow(if known.is_some() { known } else { start(&client, since).await? });
            while let Ok(room) = sender.reserve().await {
                let event = events.next().await.inspect_err(|error| {
                    if error.code == Code::CursorExpired {
                        output::warn([&format!("some events of {node} are gone: {error}")]);
                        cursors().remove(&node.id);
                    }
                });
                let Some(event) = event? else { break };
                cursors().insert(node.id.clone(), event.cursor());
                room.send((node.clone(), event));
            }
            Ok(())
        }
    };
    let mut told = BTreeSet::new();
    let tell = |_: &_, silent: &Silent| {
        told.retain(|id| silent.contains_key(id));
        super::warn_of(silent.iter().filter(|(id, _)| told.insert((*id).clone())).map(|(_, error)| error));
    };
    let print = async {
        while let Some((node, event)) = news.recv().await {
            show(&node.name, &event)?;
        }
        Ok(())
    };
    tokio::select! {
        ended = fleet.watch(work, tell) => ended,
        ended = print => ended,
    }
}
