//! `vigil logs`.

use std::io;

use futures_util::FutureExt;

use super::context::to_json;
use super::{Context, Outcome, output, status, text};
use crate::api::{LogRecord, LogsQuery, Result, RunId, Span, Stream, Taken, Time};
use crate::client::{Client, Logs};

/// Print a run's output
///
/// Its stdout goes to stdout and its stderr to stderr, byte for byte. Bytes that the log cap
/// dropped are reported on stderr.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  vigil logs fixer --tail 20 -f\n  vigil logs fixer --since 10m --timestamps")]
pub struct Args {
    /// An agent's name or a run's id
    #[arg(value_name = "REF")]
    reference: String,
    /// Go on until the run ends, across restarts of the daemon
    #[arg(short, long)]
    follow: bool,
    /// Begin with the last N lines
    #[arg(short = 'n', long, value_name = "N")]
    tail: Option<u64>,
    /// Begin at a time (2026-01-02T03:04:05Z, or local as 2026-01-02 03:04), or a duration ago (10m)
    #[arg(long, value_name = "T", value_parser = moment)]
    since: Option<Time>,
    /// Put the time of each line before it
    #[arg(short, long)]
    timestamps: bool,
    /// On a --lossless run, leave the bytes for another reader to take, as --tail and --since do
    #[arg(long)]
    peek: bool,
}

fn moment(given: &str) -> Result<Time, String> {
    let ago = || text::now().0.checked_sub(given.parse::<Span>().ok()?.0).ok();
    let local = || jiff::tz::TimeZone::system().to_timestamp(given.parse().ok()?).ok();
    let moment = given.parse().ok().or_else(ago).or_else(local);
    moment.map(Time).ok_or_else(|| format!("{given:?} is no time or duration; write 2026-01-02T03:04:05Z or 10m"))
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    tokio::select! {
        outcome = copy(args, cx) => outcome,
        () = output::abandoned(io::stdout()) => Ok(status::SUCCESS),
    }
}

async fn copy(args: Args, cx: &Context) -> Outcome {
    let client = cx.client()?;
    let query = LogsQuery { tail: args.tail, since: args.since, follow: args.follow, ..LogsQuery::default() };
    let takes = !args.peek && args.tail.is_none() && args.since.is_none();
    let mut logs = client.logs(&args.reference, query);
    let mut format = match (cx.json, args.follow, args.timestamps) {
        (true, true, _) => Format::JsonLines,
        (true, false, _) => Format::JsonArray { begun: false },
        (false, _, true) => Format::Stamped { mid_line: [false; 2] },
        (false, _, false) => Format::Raw,
    };
    let mut receipts = Receipts::default();
    loop {
        let record = match logs.next().now_or_never() {
            Some(record) => record,
            None => {
                receipts.send(&client, &logs).await?;
                logs.next().await
            }
        };
        match record? {
            Some(LogRecord::Start { run, awaits_reader, .. }) => receipts.run = (takes && awaits_reader).then_some(run),
            Some(record) => format.print(&record)?,
            None => break,
        }
    }
    receipts.send(&client, &logs).await?;
    if let Format::JsonArray { begun } = format {
        output::print(if begun { "\n]\n" } else { "[]\n" })?;
    }
    Ok(status::SUCCESS)
}

/// Tells a lossless run what has been printed. Only that is safe to drop: what is merely on its way can still be lost.
#[derive(Default)]
struct Receipts {
    run: Option<RunId>,
    sent: [u64; 2],
}

impl Receipts {
    async fn send(&mut self, client: &Client, logs: &Logs) -> Result<()> {
        let Some(run) = self.run else { return Ok(()) };
        for (stream, sent) in [Stream::Stdout, Stream::Stderr].into_iter().zip(&mut self.sent) {
            if let Some(offset) = logs.offset(stream).filter(|offset| offset > sent) {
                client.waiting_for_room(true).taken(&run.to_string(), &Taken { stream, offset }).await?;
                *sent = offset;
            }
        }
        Ok(())
    }
}

enum Format {
    Raw,
    Stamped { mid_line: [bool; 2] },
    JsonLines,
    JsonArray { begun: bool },
}

impl Format {
    fn print(&mut self, record: &LogRecord) -> Result<()> {
        match (self, record) {
            (Self::JsonLines, _) => write(Stream::Stdout, (to_json(record)? + "\n").as_bytes()),
            (Self::JsonArray { begun }, _) => {
                let before = if std::mem::replace(begun, true) { ',' } else { '[' };
                write(Stream::Stdout, format!("{before}\n{}", to_json(record)?).as_bytes())
            }
            (Self::Raw, LogRecord::Output { stream, data, .. }) => write(*stream, data.as_bytes()),
            (Self::Stamped { mid_line }, LogRecord::Output { stream, time, data, .. }) => {
                write(*stream, &stamp(data.as_bytes(), *time, &mut mid_line[*stream as usize]))
            }
            (_, LogRecord::Dropped { stream, bytes, .. }) => {
                output::note(format_args!("{} of {stream} dropped from the log here", text::count(*bytes, "byte")));
                Ok(())
            }
            (_, LogRecord::Start { .. } | LogRecord::Failed { .. } | LogRecord::End) => Ok(()),
        }
    }
}

fn stamp(bytes: &[u8], time: Time, mid_line: &mut bool) -> Vec<u8> {
    let (prefix, mut stamped) = (format!("{time} "), Vec::new());
    for line in bytes.split_inclusive(|&byte| byte == b'\n') {
        if !std::mem::replace(mid_line, !line.ends_with(b"\n")) {
            stamped.extend_from_slice(prefix.as_bytes());
        }
        stamped.extend_from_slice(line);
    }
    stamped
}

fn write(stream: Stream, bytes: &[u8]) -> Result<()> {
    match stream {
        Stream::Stdout => output::stream(io::stdout(), bytes),
        Stream::Stderr => output::stream(io::stderr(), bytes),
    }
}
