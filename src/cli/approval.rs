//! `vigil approval`.

use std::io::IsTerminal;

use super::item::{self, Id, Opening};
use super::{Context, Outcome, each, output, status};
use crate::api::{Answer, Code, Item, ItemFilter, ItemKind, ItemState, OpenItem, Result};
use crate::client::Client;

/// Ask for permission from inside a run, and answer from outside
///
/// An approval expires when its turn or its run ends, and a late answer is refused.
#[derive(Debug, clap::Args)]
#[command(after_help = r#"Examples:
  vigil approval ask --title "Push to main?" --wait && git push
  vigil approval ls
  vigil approval allow "$id"
  vigil approval deny fixer"#)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Open an approval, and print its id or wait for its answer
    #[command(after_help = r#"Examples:
  vigil approval ask --title "Push to main?" --wait --timeout 10m && git push
  vigil approval ask fixer --in "$turn" --data '{"command": "rm -r build"}'"#)]
    Ask {
        #[command(flatten)]
        opening: Opening,
        /// Wait, print allowed, denied or expired, and succeed only if it is allowed
        #[arg(long)]
        wait: bool,
    },
    /// Wait for the answer to an approval, and succeed only if it is allowed
    #[command(after_help = "Examples:\n  vigil approval wait \"$id\" && git push")]
    Wait(Id),
    /// Grant an approval
    #[command(after_help = "Examples:\n  vigil approval allow \"$id\" --result '{\"scope\": \"once\"}'")]
    Allow(Reply),
    /// Refuse an approval
    #[command(after_help = "Examples:\n  vigil approval deny \"$id\" --result '\"not on a Friday\"'")]
    Deny(Reply),
    /// List the approvals that wait for an answer
    #[command(visible_alias = "list", after_help = "Examples:\n  vigil approval ls\n  vigil approval ls fixer --all")]
    Ls {
        /// The agent or run [default: all]
        #[arg(value_name = "REF", value_parser = each::reference)]
        reference: Option<String>,
        /// Answered and expired ones too
        #[arg(short, long)]
        all: bool,
    },
}

#[derive(Debug, clap::Args)]
struct Reply {
    /// The approval's id, or an agent that has exactly one open
    #[arg(value_parser = each::reference)]
    id: String,
    /// JSON for whoever asked; @FILE reads a file, and @- standard input
    #[arg(long, value_name = "JSON", allow_negative_numbers = true)]
    result: Option<String>,
}

impl Reply {
    async fn approval(&self, client: &Client) -> Result<String> {
        let agent = &self.id;
        if agent.starts_with("i_") {
            return Ok(agent.clone());
        }
        let filter =
            ItemFilter { run: Some(agent.clone()), kind: Some(ItemKind::Approval), open: true, ..Default::default() };
        match &client.items(&filter).await?[..] {
            [only] => Ok(only.id.clone()),
            [] => Err(Code::NotFound.error(format!("{agent} has no open approval"))),
            several => Err(Code::Invalid.error(format!(
                "{agent} has {} open approvals; give an id from `vigil approval ls {agent}`",
                several.len()
            ))),
        }
    }

    fn answer(&self) -> Result<Answer> {
        Ok(Answer { result: item::read_data("--result", self.result.clone())? })
    }
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let client = cx.client()?;
    match args.action {
        Action::Ask { opening, wait } => {
            let asked = opening.open(cx, OpenItem::new(ItemKind::Approval)).await?;
            if !wait {
                return cx.print(&asked, || &asked.id);
            }
            if asked.state.is_open() && !cx.json && std::io::stderr().is_terminal() {
                output::note(format_args!("waiting for `vigil approval allow {0}` or `deny {0}`", asked.id));
            }
            verdict(cx, &client.wait_item(&asked.id).await?)
        }
        Action::Wait(Id { id }) => match client.item(&id).await?.kind {
            ItemKind::Approval => verdict(cx, &client.wait_item(&id).await?),
            kind => {
                Err(Code::Invalid.error(format!("the item {id} is a {kind}, not an approval; see `vigil approval ls`")))
            }
        },
        Action::Allow(reply) => {
            item::print_state(cx, &client.allow(&reply.approval(&client).await?, &reply.answer()?).await?)
        }
        Action::Deny(reply) => {
            item::print_state(cx, &client.deny(&reply.approval(&client).await?, &reply.answer()?).await?)
        }
        Action::Ls { reference, all } => {
            let filter =
                ItemFilter { run: reference, kind: Some(ItemKind::Approval), open: !all, ..Default::default() };
            item::list(cx, &filter).await
        }
    }
}

fn verdict(cx: &Context, approval: &Item) -> Outcome {
    item::print_state(cx, approval)?;
    match approval.state {
        ItemState::Allowed => Ok(status::SUCCESS),
        ItemState::Expired => Err(Code::ApprovalExpired.error(format!("the approval {} got no answer", approval.id))),
        _ => Ok(status::FAILURE),
    }
}
