//! `vigil item`.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::Read;

use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::{Context, Outcome, describe, each};
use crate::api::{
    Code, Data, EndItem, HistoryFilter, Item, ItemFilter, ItemKind, ItemState, OpenItem, Page, Result, Run, RunFilter,
    SELF_REF, Span, When, limits,
};

/// Record the turns, commands and tool calls inside a run
///
/// When a run or an item closes, whatever is open inside it closes too, so nothing stays `running` for ever.
#[derive(Debug, clap::Args)]
#[command(after_help = r#"Examples:
  turn=$(vigil item start fixer --kind turn --title "Fix the build")
  vigil item start fixer --kind command --in "$turn" --title "cargo test"
  vigil item end "$turn" --state failed
  vigil item ls fixer"#)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Open an item, and print its id
    #[command(after_help = r#"Examples:
  vigil item start fixer --kind turn --session main --title "Fix the build"
  vigil item start --kind tool --in "$turn" --key call_7 --data '{"path": "src/lib.rs"}'"#)]
    Start(Start),
    /// Move a pending item to running
    #[command(after_help = "Examples:\n  vigil item begin \"$item\"")]
    Begin(Id),
    /// Close an item, and whatever is open inside it
    #[command(after_help = r#"Examples:
  vigil item end "$turn"
  vigil item end "$item" --state failed --result '{"exit_code": 2}'"#)]
    End {
        #[command(flatten)]
        item: Id,
        /// How it ended [default: completed, or expired for an approval]
        #[arg(long, value_parser = closed_states())]
        state: Option<ItemState>,
        /// JSON to keep with it; @FILE reads a file, and @- standard input
        #[arg(long, value_name = "JSON", allow_negative_numbers = true)]
        result: Option<String>,
    },
    /// List items, open and closed, as a tree
    #[command(
        visible_alias = "list",
        after_help = "Examples:\n  vigil item ls fixer\n  vigil item ls fixer --all\n  vigil item ls --open --kind turn"
    )]
    Ls {
        /// The agent or run [default: all]
        #[arg(value_name = "REF", value_parser = each::reference)]
        reference: Option<String>,
        /// Those of the agent's earlier attempts too
        #[arg(short, long)]
        all: bool,
        /// Only open ones
        #[arg(long)]
        open: bool,
        /// Only this kind
        #[arg(long, value_parser = kinds())]
        kind: Option<ItemKind>,
        /// Only the one with this key
        #[arg(long)]
        key: Option<String>,
        /// Only this conversation's
        #[arg(long, value_name = "KEY")]
        session: Option<String>,
    },
}

#[derive(Debug, clap::Args)]
pub struct Id {
    /// The id that was printed when it opened
    #[arg(value_parser = each::reference)]
    pub id: String,
}

#[derive(Debug, clap::Args)]
struct Start {
    /// What it stands for; a run has one open turn in each session
    #[arg(long, value_parser = kinds())]
    kind: ItemKind,
    #[command(flatten)]
    opening: Opening,
    /// Open it as pending, to be begun later
    #[arg(long)]
    pending: bool,
    /// Let it outlive the item that holds it
    #[arg(long)]
    background: bool,
    /// Close it with the result of this subagent
    #[arg(long, value_name = "REF")]
    child: Option<String>,
    /// Interrupt the session's open turn, instead of being refused
    #[arg(long)]
    supersede: bool,
}

/// What any new item can be given, an approval too.
#[derive(Debug, clap::Args)]
pub struct Opening {
    /// The agent or run [default: the run that this command is in]
    #[arg(value_name = "REF", value_parser = each::reference)]
    reference: Option<String>,
    /// The open item that holds it
    #[arg(long = "in", value_name = "ITEM")]
    parent: Option<String>,
    /// A line for people
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    title: Option<String>,
    /// Your own id for it; a repeated key gives the first item
    #[arg(long)]
    key: Option<String>,
    /// The conversation that it belongs to
    #[arg(long, value_name = "KEY")]
    session: Option<String>,
    /// Close it if it is still open after this long
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
    /// JSON to keep with it; @FILE reads a file, and @- standard input
    #[arg(long, value_name = "JSON", allow_negative_numbers = true)]
    data: Option<String>,
}

impl Opening {
    /// Opens an item that is otherwise like `rest`.
    pub async fn open(self, cx: &Context, rest: OpenItem) -> Result<Item> {
        let Self { reference, parent, title, key, session, timeout, data } = self;
        let item = OpenItem { parent, title, key, session, timeout, data: read_data("--data", data)?, ..rest };
        cx.client()?.open_item(reference.as_deref().unwrap_or(SELF_REF), &item).await
    }
}

fn kinds() -> impl TypedValueParser<Value = ItemKind> {
    PossibleValuesParser::new(["turn", "command", "tool", "subagent", "approval"]).try_map(|kind| kind.parse())
}

fn closed_states() -> impl TypedValueParser<Value = ItemState> {
    let states = ["completed", "failed", "cancelled", "interrupted", "allowed", "denied", "expired"];
    PossibleValuesParser::new(states).try_map(|state| state.parse())
}

/// The JSON that `option` was given. A file can hold more than the 128 KiB that the kernel allows an argument.
pub fn read_data(option: &str, given: Option<String>) -> Result<Option<Data>> {
    let Some(given) = given else { return Ok(None) };
    let json = match given.strip_prefix('@') {
        Some(file) => {
            read_file(file).map_err(|error| Code::Invalid.error(format!("cannot read {option} {given}: {error}")))?
        }
        None => given.into_bytes(),
    };
    if json.len() > limits::DATA_BYTES {
        return Err(Code::TooLarge.error(format!("{option} is larger than the limit of {} bytes", limits::DATA_BYTES)));
    }
    serde_json::from_slice(&json)
        .map(Some)
        .map_err(|error| Code::Invalid.error(format!("{option} is not JSON: {error}")))
}

/// Reads no more than it takes to see that the limit is passed.
fn read_file(file: &str) -> std::io::Result<Vec<u8>> {
    let source: Box<dyn Read> = if file == "-" { Box::new(std::io::stdin()) } else { Box::new(File::open(file)?) };
    let mut bytes = Vec::new();
    source.take(limits::DATA_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    match args.action {
        Action::Start(Start { kind, opening, pending, background, child, supersede }) => {
            let item =
                opening.open(cx, OpenItem { pending, background, child, supersede, ..OpenItem::new(kind) }).await?;
            cx.print(&item, || &item.id)
        }
        Action::Begin(item) => print_state(cx, &cx.client()?.begin_item(&item.id).await?),
        Action::End { item, state, result } => {
            let end = EndItem { state, result: read_data("--result", result)? };
            print_state(cx, &cx.client()?.end_item(&item.id, &end).await?)
        }
        Action::Ls { reference: Some(agent), all: true, open, kind, key, session } => {
            let (client, filter) = (cx.client()?, ItemFilter { run: None, kind, key, session, open });
            let items = client.items_of_agent(&agent, &filter).await?;
            let runs = if cx.json { Vec::new() } else { client.history(&agent).await? };
            cx.print(&items, || table(&items, runs))
        }
        Action::Ls { reference, open, kind, key, session, .. } => {
            list(cx, &ItemFilter { run: reference, kind, key, session, open }).await
        }
    }
}

pub fn print_state(cx: &Context, item: &Item) -> Outcome {
    cx.print(item, || item.state)
}

/// Prints the items that `filter` selects, each with its agent where they may be of several.
pub async fn list(cx: &Context, filter: &ItemFilter) -> Outcome {
    if let Some(nodes) = cx.fleet()?.filter(|_| filter.run.is_none()) {
        let (items, runs, silent) = Box::pin(nodes.items(filter)).await?;
        super::fleet::warn_of(&silent);
        return cx.print(&items, || table(&items, runs));
    }
    let client = cx.client()?;
    let items = client.items(filter).await?;
    let mut runs = Vec::new();
    if !cx.json && filter.run.is_none() {
        runs = client.runs(&RunFilter { all: true, ..RunFilter::default() }).await?;
        let latest: HashSet<_> = runs.iter().map(|run| run.id).collect();
        if let Some(since) = items.iter().filter(|item| !latest.contains(&item.run)).map(|item| item.started_at).min() {
            let earlier = HistoryFilter { since: Some(When::At(since)), ..HistoryFilter::default() };
            // With an older daemon they show their ids.
            runs.extend(client.all_history(&earlier, &Page::default()).await.unwrap_or_default());
        }
    }
    cx.print(&items, || table(&items, runs))
}

/// Each item shows its agent, unless `runs` is empty. An attempt before the latest is written `fixer#2`.
fn table(items: &[Item], mut runs: Vec<Run>) -> String {
    runs.sort_by_key(|run| run.attempt);
    let latest: HashMap<_, _> = runs.iter().map(|run| (&run.name, run.attempt)).collect();
    let name = |run: &Run| match latest[&run.name] == run.attempt {
        true => run.name.clone(),
        false => format!("{}#{}", run.name, run.attempt),
    };
    let ids = items.iter().filter(|_| !runs.is_empty()).map(|item| (item.run, item.run.to_string()));
    describe::items(items, &ids.chain(runs.iter().map(|run| (run.id, name(run)))).collect()).sparing(&["SESSION"])
}
