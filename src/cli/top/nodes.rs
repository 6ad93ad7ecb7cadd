//! `top` on a fleet: a feed for each node, and a band for the agents that no node shows.

use std::sync::Arc;

use ratatui::style::Stylize;
use ratatui::text::Line;
use tokio::sync::watch;

use super::feeds::{Feeds, News};
use super::state::Top;
use crate::api::{ItemFilter, Result, Run, RunFilter};
use crate::cli::text;
use crate::fleet::{Absence, Fleet, Member, Records, Silent};

/// The most lines of the band.
const BAND: usize = 4;

/// What Nomad says, and which nodes say nothing.
#[derive(Clone, Debug)]
pub struct Outlook {
    pub records: Arc<Records>,
    pub silent: Silent,
}

/// Nomad keeps the names of its own agents apart, but not those that were launched on a node itself.
fn told_apart(mut run: Run) -> Run {
    if let Some(node) = run.node.as_ref().filter(|_| run.allocation().is_none()) {
        run.name = format!("{}@{node}", run.name);
    }
    run
}

impl Feeds {
    pub async fn nodes(self, fleet: Arc<Fleet>) {
        let (outlook, mut outlooks) = watch::channel(None);
        let tell = |records: &Arc<Records>, silent: &Silent| {
            outlook.send_replace(Some(Outlook { records: records.clone(), silent: silent.clone() }));
        };
        let work = {
            let (feeds, fleet) = (self.clone(), fleet.clone());
            move |member| feeds.clone().follow_node(fleet.clone(), member)
        };
        let pass_on = async {
            while outlooks.changed().await.is_ok() {
                let outlook = outlooks.borrow_and_update().clone();
                self.tell(News::Outlook(outlook)).await;
            }
        };
        tokio::select! {
            Err(error) = fleet.watch(work, tell) => self.tell(News::Fatal(error)).await,
            () = pass_on => {}
        }
    }

    async fn follow_node(self, fleet: Arc<Fleet>, member: Member) -> Result<()> {
        let (runs, cursor) = member.client.snapshot(&RunFilter::default()).await?;
        let items = member.client.items(&ItemFilter { open: true, ..ItemFilter::default() }).await?;
        let ids = runs.iter().map(|run| run.id.to_string()).chain(items.iter().map(|item| item.id.clone()));
        ids.for_each(|id| fleet.remember(&id, &member));
        self.tell(News::Node(member.node.name.clone(), runs.into_iter().map(told_apart).collect(), items)).await;
        let mut events = member.client.follow(Some(cursor));
        while let Some(mut event) = events.next().await? {
            event.run = event.run.map(told_apart);
            event.run.iter().for_each(|run| fleet.remember(&run.id.to_string(), &member));
            self.tell(News::Event(event.into())).await;
        }
        Ok(())
    }
}

/// A line for each silent node, with its agents, and for each agent that is not launched.
pub fn band(top: &Top) -> Vec<Line<'static>> {
    let Some(Outlook { records, silent }) = &top.outlook else { return Vec::new() };
    let shown: std::collections::HashSet<_> = top.board.runs().filter_map(Run::allocation).collect();
    let unseen = records.unseen(silent, |allocation| shown.contains(allocation));
    let of_node = |error: &crate::api::Error| {
        let names: Vec<_> = unseen.iter().filter(|it| it.reason == error.message).map(|it| it.name.as_str()).collect();
        let names = if names.is_empty() { String::new() } else { format!("{}: ", names.join(", ")) };
        text::escape(&format!("unknown  {names}{error}")).red().into()
    };
    let others = unseen.iter().filter(|unseen| unseen.state != Absence::Unknown);
    let of_agent =
        others.map(|it| text::escape(&format!("{:<8} {}: {}", it.state, it.name, it.reason)).yellow().into());
    let mut lines: Vec<Line<'_>> = silent.values().map(of_node).chain(of_agent).collect();
    if lines.len() > BAND {
        let more = lines.split_off(BAND - 1).len();
        lines.push(format!("and {more} more, which `vigil ps` lists").dim().into());
    }
    lines
}
