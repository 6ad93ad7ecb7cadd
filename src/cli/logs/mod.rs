//! `vigil logs`.

mod format;

use std::io::{self, IsTerminal};

use futures_util::FutureExt;
use tokio::time::{Instant, timeout_at};

use self::format::Format;
use super::{Context, Outcome, output, status, text};
use crate::api::{Code, LogRecord, LogsQuery, Result, Run, RunId, Stream, Taken, TaskWait, Time, TtySize, When};
use crate::client::{Client, Logs};
use crate::linux::cgroup::{group, mount};
use crate::screen::plain::{Plain, SETTLE, Treatment};

const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];
/// A terminal's last lines are first sought in this much of its log.
const TAIL_WINDOW: u64 = 1 << 20;

/// Print a run's output
///
/// Its stdout goes to stdout and its stderr to stderr: to a pipe or a file byte for byte, and to a
/// terminal without the sequences that could change its modes. Bytes that the log cap dropped are
/// reported on stderr.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  vigil logs fixer --tail 20 -f\n  vigil logs fixer --since 10m --timestamps\n  \
                        vigil logs pair --plain | grep error")]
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
    /// Print text with no control sequences. For a run with -t, these are the lines as they were drawn,
    /// which is also what a terminal gets
    #[arg(long)]
    plain: bool,
    /// Print byte for byte to a terminal too
    #[arg(long, conflicts_with = "plain")]
    raw: bool,
}

fn moment(given: &str) -> Result<Time, String> {
    given.parse().map(|when: When| when.time(text::now()))
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    tokio::select! {
        outcome = copy_once_started(&args, cx) => outcome,
        () = output::abandoned(io::stdout()) => Ok(status::SUCCESS),
    }
}

/// A queued task has printed nothing yet.
async fn copy_once_started(args: &Args, cx: &Context) -> Outcome {
    loop {
        match copy(args, cx).await {
            Err(error) if error.code == Code::Queued && args.follow => {
                cx.client()?.wait_for_task(&args.reference, &TaskWait { started: true }).await?;
            }
            Err(error) if error.code == Code::Queued => {
                (!cx.json).then(|| output::note(text::escape(&error.message)));
                return cx.print(&[(); 0], String::new);
            }
            outcome => return outcome,
        }
    }
}

async fn copy(args: &Args, cx: &Context) -> Outcome {
    let client = cx.client()?;
    let mut treatments = [io::stdout().is_terminal(), io::stderr().is_terminal()].map(|is_terminal| match args.plain {
        true => Treatment::Text,
        false if is_terminal && !args.raw && !cx.json => Treatment::Styled,
        false => Treatment::Raw,
    });
    let mut reference = args.reference.clone();
    if treatments[0] != Treatment::Raw || io::stdout().is_terminal() {
        let run = client.inspect(&reference).await?;
        if args.follow {
            refuse_own_terminal(&run)?;
        }
        if run.tty && treatments[0] != Treatment::Raw {
            treatments[0] = Treatment::Drawn;
        }
        reference = run.id.to_string();
    }
    let format = match (cx.json, args.follow, args.timestamps) {
        (true, true, _) => Format::JsonLines,
        (true, false, _) => Format::JsonArray { begun: false },
        (false, _, true) => Format::Stamped { mid_line: [false; 2] },
        (false, _, false) => Format::Raw,
    };
    let (drawn, takes) = (treatments[0] == Treatment::Drawn, !args.peek && args.tail.is_none() && args.since.is_none());
    let mut printer = Printer { client, reference, plain: Plain::new(treatments, None), format, takes, drawn };
    let mut query = LogsQuery { tail: args.tail, since: args.since, sizes: drawn, ..LogsQuery::default() };
    if drawn {
        // What is there already is drawn first, since only then is it known which lines are the last.
        let [stdout_offset, stderr_offset] = printer.catch_up(&mut query, treatments).await?;
        query = LogsQuery { stdout_offset, stderr_offset, ..query };
    }
    if args.follow || !drawn {
        printer.plain.flush(false);
        printer.read(&mut LogsQuery { follow: args.follow, ..query }).await?;
    }
    printer.plain.flush(true);
    printer.print()?;
    printer.format.finish()?;
    Ok(status::SUCCESS)
}

/// Each line that was printed there would be logged, and so printed again.
fn refuse_own_terminal(run: &Run) -> Result<()> {
    let own = mount::membership(std::process::id()).ok().and_then(|path| group::runs_in(&path).next());
    if own == Some(run.id) && io::stdout().is_terminal() {
        let why = format!("this is the terminal of {}, whose log would grow without end", run.name);
        return Err(Code::Invalid.error(format!("{why}; leave out --follow")));
    }
    Ok(())
}

struct Printer {
    client: Client,
    reference: String,
    plain: Plain,
    format: Format,
    /// Whether what is printed is taken from a lossless run.
    takes: bool,
    /// Whether the run's stdout is drawn as a terminal.
    drawn: bool,
}

/// The offsets at which a reading began and ended.
type Extent = [[Option<u64>; 2]; 2];

impl Printer {
    fn print(&mut self) -> Result<()> {
        self.plain.try_for_each(|record| self.format.print(&record))
    }

    /// Draws a terminal's log as far as it goes, and gives the offsets after that.
    /// For a tail, ever more of the log's end is drawn until that has enough lines.
    async fn catch_up(&mut self, query: &mut LogsQuery, treatments: [Treatment; 2]) -> Result<[Option<u64>; 2]> {
        let (tail, mut window, mut previous) = (query.tail.take(), TAIL_WINDOW, None);
        loop {
            self.plain = Plain::new(treatments, tail);
            query.tail_bytes = tail.map(|_| window);
            let [[began, _], ended] = self.read(query).await?;
            // The first screenful may lack what was drawn before the window.
            let enough = |tail: u64| self.plain.retired() >= tail.saturating_add(TtySize::MAX.into());
            if tail.is_none_or(enough) || began == Some(0) || std::mem::replace(&mut previous, began) == began {
                query.tail_bytes = None;
                return Ok(ended);
            }
            window = window.saturating_mul(8);
        }
    }

    async fn read(&mut self, query: &mut LogsQuery) -> Result<Extent> {
        let (mut logs, mut receipts) = (self.client.logs(&self.reference, query.clone()), Receipts::default());
        let (mut began, mut settle_at) = ([query.stdout_offset, query.stderr_offset], None);
        loop {
            if settle_at.take_if(|due| *due <= Instant::now()).is_some() && !self.plain.settle() {
                settle_at = Some(Instant::now() + SETTLE);
            }
            self.print()?;
            let record = match logs.next().now_or_never() {
                Some(record) => record,
                None => {
                    receipts.send(&self.client, &logs).await?;
                    let Some(record) = until(settle_at, logs.next()).await else { continue };
                    record
                }
            };
            match record {
                // An earlier daemon knows nothing of sizes, and the terminal is drawn at the default one.
                Err(error) if error.code == Code::Invalid && std::mem::take(&mut query.sizes) => {
                    logs = self.client.logs(&self.reference, query.clone());
                }
                Err(error) => return Err(error),
                Ok(Some(LogRecord::Start { run, awaits_reader, .. })) => {
                    receipts.run = (self.takes && awaits_reader).then_some(run);
                    for (stream, began) in STREAMS.into_iter().zip(&mut began).filter(|(_, began)| began.is_none()) {
                        *began = logs.offset(stream);
                        if *began > Some(0) {
                            self.plain.note_gap(stream);
                        }
                    }
                }
                Ok(Some(record)) => {
                    self.plain.push(record);
                    settle_at = settle_at.or_else(|| (self.drawn && query.follow).then(|| Instant::now() + SETTLE));
                }
                Ok(None) => break,
            }
        }
        receipts.send(&self.client, &logs).await?;
        Ok([began, STREAMS.map(|stream| logs.offset(stream))])
    }
}

/// None if the deadline comes first.
async fn until<T>(deadline: Option<Instant>, work: impl Future<Output = T>) -> Option<T> {
    match deadline {
        Some(deadline) => timeout_at(deadline, work).await.ok(),
        None => Some(work.await),
    }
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
        for (stream, sent) in STREAMS.into_iter().zip(&mut self.sent) {
            if let Some(offset) = logs.offset(stream).filter(|offset| offset > sent) {
                client.waiting_for_room(true).taken(&run.to_string(), &Taken { stream, offset }).await?;
                *sent = offset;
            }
        }
        Ok(())
    }
}
