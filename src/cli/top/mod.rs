//! `vigil top`.

mod board;
mod feeds;
mod keys;
mod lens;
mod list;
mod nodes;
mod pane;
mod state;
#[cfg(test)]
mod tests;
mod view;

use std::collections::BTreeSet;
use std::io::{self, BufWriter, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use self::feeds::{Feeds, News, Subject};
use self::lens::{Lens, Sort};
use self::state::{Command, Top};
use super::{Context, Outcome, attach, describe, fleet, output, ps, status, text};
use crate::api::{Answer, Code, Result, RunId, Stop};
use crate::foreground::attach::session;
use crate::foreground::attach::viewer::{UserAction, UserInput, failed, told_to_end};

/// However fast news comes, it is drawn at most this often.
const FRAME: Duration = Duration::from_millis(50);
/// The alternate screen, with pastes marked.
const ENTER: &str = "\x1b[?1049h\x1b[2J\x1b[?2004h";
const LEAVE: &str = "\x1b[?2004l\x1b[?1049l\x1b[?25h";

/// Watch all agents live, and stop, attach to or answer them
///
/// Shows the tree of runs, those that wait for an answer first, with their state or activity, age, CPU, memory and
/// git branch, and below it the selected run's output. CPU and memory include a run's subagents.
#[derive(Debug, clap::Args)]
#[command(after_help = "Keys:
  Up, Down, j, k   Select a run (also PgUp, PgDn, Home, End)
  a, Enter         Attach to its terminal; the detach key comes back
  s                Stop it, after a y
  y, n             Allow or deny the approval that is shown
  Tab              Go to the next run with a waiting approval
  /                Search names, labels, commands, directories, branches and open items
  f                Filter: all, waiting, idle, working, live, failed
  o, r             Go to the next order; reverse it
  Esc              Clear the search and the filter
  q                Quit

Examples:
  vigil top --label team=web --sort cpu
  vigil --host ssh://build top")]
pub struct Args {
    #[command(flatten)]
    filter: ps::Filter,
    /// Begin with this search
    #[arg(long, value_name = "WORDS")]
    search: Option<String>,
    /// Begin in this order
    #[arg(long, value_name = "ORDER", value_enum, default_value_t)]
    sort: Sort,
    #[command(flatten)]
    attach: attach::Options,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let (client, fixed) = (cx.client()?, args.filter.into_query());
    if cx.json {
        let (runs, unseen) = fleet::runs(cx, &fixed.0, &fixed.1).await?;
        return cx.print(&fleet::entries(&runs, &unseen), String::new);
    }
    if !io::stdin().is_terminal() || !io::stdout().is_terminal() {
        return Err(Code::Invalid.error("top needs a terminal; `vigil ps` and `vigil events -f` work in a pipe"));
    }
    let (sender, news) = mpsc::channel(256);
    let mut tasks = JoinSet::new();
    let labels = ps::shows_tasks(&fixed.0, &fixed.1).then(|| fixed.0.label.clone());
    let states = Feeds { client: client.clone(), news: sender.clone() };
    match cx.fleet()? {
        Some(fleet) => tasks.spawn(states.nodes(fleet)),
        None => tasks.spawn(states.states(labels)),
    };
    // Only the stream of events knows whether a missing daemon was stopped on purpose.
    let feeds = Feeds { client: client.without_autostart(), news: sender };
    let mut app = App { top: Top::default(), is_local: cx.host().is_none(), feeds, news, tasks };
    app.top.lens = Lens { fixed, search: args.search.unwrap_or_default(), sort: args.sort, ..Lens::default() };
    app.top.home = std::env::home_dir().filter(|_| app.is_local);
    // The terminal stays as it is until the daemon has answered, so that ssh can ask for a password.
    if let Some(first) = app.news.recv().await {
        app.hear(first)?;
    }
    tokio::select! {
        ended = app.run(args.attach) => ended?,
        () = told_to_end()? => {}
    }
    Ok(status::SUCCESS)
}

struct App {
    top: Top,
    /// Whether the runs' directories are this machine's.
    is_local: bool,
    feeds: Feeds,
    news: mpsc::Receiver<News>,
    tasks: JoinSet<()>,
}

/// The user's terminal, and the tasks that run only while they are looking at it.
struct Looking {
    terminal: Terminal<CrosstermBackend<BufWriter<io::Stdout>>>,
    keyboard: UserInput,
    to_sample: watch::Sender<Option<Vec<RunId>>>,
    to_look_at: watch::Sender<BTreeSet<PathBuf>>,
    subject: Option<Subject>,
    pane: JoinSet<()>,
    _sampler: JoinSet<()>,
}

impl Looking {
    fn begin(feeds: &Feeds, is_local: bool) -> Result<Self> {
        let terminal = Terminal::new(CrosstermBackend::new(BufWriter::new(io::stdout()))).map_err(failed)?;
        let (keyboard, mut sampler) = (UserInput::open()?, JoinSet::new());
        let (to_sample, to_look_at) = (watch::Sender::new(Some(Vec::new())), watch::Sender::default());
        sampler.spawn(feeds.clone().usage(to_sample.subscribe()));
        if is_local {
            sampler.spawn(feeds.clone().branches(to_look_at.subscribe()));
        }
        output::print(ENTER)?;
        Ok(Self { terminal, keyboard, to_sample, to_look_at, subject: None, pane: JoinSet::new(), _sampler: sampler })
    }

    fn draw(&mut self, top: &mut Top, feeds: &Feeds) -> Result<()> {
        let mut size = Default::default();
        self.terminal.draw(|frame| size = view::draw(frame, top, text::now())).map_err(failed)?;
        self.to_sample.send_replace((!top.lens.needs_all_usage()).then(|| top.to_sample()));
        self.to_look_at.send_if_modified(|dirs| std::mem::replace(dirs, top.to_look_at()) != *dirs);
        let subject = top.selected().map(|run| Subject { run: run.id, tty: run.tty, size });
        if std::mem::replace(&mut self.subject, subject) != subject {
            self.pane = subject.into_iter().map(|subject| feeds.clone().output(subject)).collect();
        }
        Ok(())
    }
}

impl Drop for Looking {
    fn drop(&mut self) {
        // This fails only once the terminal has hung up.
        let _ = output::print(LEAVE);
    }
}

impl App {
    async fn run(&mut self, options: attach::Options) -> Result<()> {
        while let Some(run) = self.look(options.read_only).await? {
            let (client, reference) = (&self.feeds.client, run.to_string());
            let attached = async {
                let run = if options.read_only { run } else { super::hibernate::awake(client, &reference).await?.0.id };
                session(client, run, options.into()).await
            };
            self.top.message = attached.await.err().map(|error| error.message);
        }
        Ok(())
    }

    /// Shows the board until the user quits, or picks a run to attach to.
    async fn look(&mut self, read_only: bool) -> Result<Option<RunId>> {
        let (mut looking, mut decoder) = (Looking::begin(&self.feeds, self.is_local)?, keys::Decoder::default());
        let (mut next_frame, mut stale) = (Instant::now(), true);
        loop {
            tokio::select! {
                biased;
                () = sleep_until(next_frame), if stale => {
                    looking.draw(&mut self.top, &self.feeds)?;
                    (next_frame, stale) = (Instant::now() + FRAME, false);
                    continue;
                }
                action = looking.keyboard.next() => {
                    let typed = match action {
                        UserAction::Typed(typed) => typed,
                        UserAction::Resized => Vec::new(),
                        UserAction::HungUp => return Ok(None),
                    };
                    for key in decoder.keys(&typed) {
                        match self.top.press(key) {
                            Some(Command::Quit) => return Ok(None),
                            Some(Command::Attach(run)) => return Ok(Some(run)),
                            Some(_) if read_only => self.top.message = Some("This view is read-only.".into()),
                            Some(Command::Stop(run)) => self.stop(run),
                            Some(Command::Answer { approval, allow }) => self.answer(approval, allow),
                            None => {}
                        }
                    }
                }
                Some(news) = self.news.recv() => self.hear(news)?,
            }
            stale = true;
        }
    }

    fn hear(&mut self, news: News) -> Result<()> {
        match news {
            News::Board(board) => self.top.board = board,
            News::Waiting(waiting) => self.top.waiting = waiting,
            News::Node(node, runs, items) => self.top.board.replace_node(&node, runs, items),
            News::Outlook(outlook) => {
                outlook
                    .iter()
                    .for_each(|it| self.top.board.keep_nodes(|node| it.records.vouches_for(node, &it.silent)));
                self.top.outlook = outlook;
            }
            News::Event(event) => self.top.board.apply(*event),
            News::Sample(run, usage, at) => self.top.board.sample(run, usage, at),
            News::Sampled(answered) => self.top.unreachable = !answered,
            News::Branches(read) => self.top.board.branches.extend(read),
            News::Pane(run, lines) => self.top.pane = Some((run, lines)),
            News::Outcome(message) => self.top.message = Some(message),
            News::Fatal(error) => return Err(error),
        }
        Ok(())
    }

    fn stop(&mut self, run: RunId) {
        let client = self.feeds.client.clone();
        self.ask(async move { Ok(describe::summary(&client.stop(&run.to_string(), &Stop::default()).await?)) });
    }

    fn answer(&mut self, approval: String, allow: bool) {
        let (client, answer) = (self.feeds.client.clone(), Answer::default());
        self.ask(async move {
            let item =
                if allow { client.allow(&approval, &answer).await } else { client.deny(&approval, &answer).await }?;
            Ok(format!("{}: {}", item.state, item.title.unwrap_or(item.id)))
        });
    }

    /// Makes a request in the background, and shows how it turned out.
    fn ask(&mut self, request: impl Future<Output = Result<String>> + Send + 'static) {
        while self.tasks.try_join_next().is_some() {}
        let feeds = self.feeds.clone();
        self.tasks
            .spawn(async move { feeds.tell(News::Outcome(request.await.unwrap_or_else(|error| error.message))).await });
    }
}
