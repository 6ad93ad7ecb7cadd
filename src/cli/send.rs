//! `vigil send`.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use super::{Context, Outcome, hibernate};
use crate::api::{Code, InputQuery, Result, SEND_BYTES, SendText, Span};

/// How long an agent that was just woken has to load its conversation.
const WAKING: Span = Span(Duration::from_secs(120));

/// Write a line to a run's stdin or terminal
///
/// The run needs -i or -t. On a terminal, several lines arrive as one paste and then Enter, so a
/// program that takes pastes gets them as one message. Enter waits until the paste is taken in, and
/// the paste waits for a program that is still starting. A hibernated agent is woken first.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  vigil send fixer 'now run the tests'\n  vigil send fixer --stdin < prompt.md\n  \
                        vigil send fixer --raw $'\\003'    # Ctrl-C\n  vigil send worker --close")]
pub struct Args {
    /// An agent's name or a run's id
    #[arg(value_name = "REF")]
    reference: String,
    /// What to write
    #[arg(required_unless_present_any = ["stdin", "close"], allow_hyphen_values = true)]
    text: Option<OsString>,
    /// Take the text from standard input
    #[arg(long, conflicts_with = "text")]
    stdin: bool,
    /// Write the bytes as they are, as keys: no paste and no Enter
    #[arg(long)]
    raw: bool,
    /// End the run's input afterwards
    #[arg(long)]
    close: bool,
    /// First wait this long at most until the program on the terminal takes input, and otherwise write nothing
    #[arg(long, value_name = "DURATION")]
    wait_ready: Option<Span>,
}

pub async fn run(mut args: Args, cx: &Context) -> Outcome {
    let client = cx.client()?;
    let text = if args.stdin { Some(read_stdin(args.raw)?) } else { args.text.map(OsString::into_vec) };
    if text.is_some()
        && let (woken, true) = hibernate::awake(&client, &args.reference).await?
    {
        (args.reference, args.wait_ready) = (woken.id.to_string(), args.wait_ready.or(woken.tty.then_some(WAKING)));
    }
    let query = InputQuery { close: args.close, ..InputQuery::default() };
    let written = match text {
        Some(text) if !args.raw => {
            let text = SendText { text: text.into(), writer: None, wait_ready: args.wait_ready };
            let written = client.send_text(&args.reference, &text).await?;
            if args.close { client.input(&args.reference, &query, "").await? } else { written }
        }
        keys => {
            let query = InputQuery { wait_ready: args.wait_ready, ..query };
            client.input(&args.reference, &query, keys.unwrap_or_default()).await?
        }
    };
    cx.print(&written, String::new)
}

/// A file's last newline is the Enter that follows anyway.
fn read_stdin(raw: bool) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    let read = io::stdin().take(SEND_BYTES as u64 + 1).read_to_end(&mut text);
    if read.map_err(|error| Code::Invalid.error(format!("cannot read standard input: {error}")))? > SEND_BYTES {
        return Err(Code::TooLarge.error(format!("standard input has more than {SEND_BYTES} bytes; send it in parts")));
    }
    text.pop_if(|last| !raw && *last == b'\n');
    Ok(text)
}
