//! The tasks that bring news to `top`, so that a slow answer never holds up a key.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use ratatui::text::Line;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::board::Board;
use super::pane;
use crate::api::{
    CaptureQuery, Code, Error, Event, ItemFilter, LogRecord, LogsQuery, Result, Run, RunFilter, RunId, TtySize, Usage,
};
use crate::cli::place;
use crate::cli::queue::Waiting;
use crate::client::Client;
use crate::screen::Emulator;
use crate::screen::plain::at_character;

const SAMPLE_PERIOD: Duration = Duration::from_secs(1);
/// The pane changes at most this often.
const PANE_PERIOD: Duration = Duration::from_millis(100);
/// The pane begins with at most this much of a stream. When more comes at once, it skips ahead.
const PANE_BYTES: u64 = 64 << 10;

/// How many of the tasks that wait are shown, and the least time between two looks at them.
const TASKS: u32 = 3;
const TASKS_PERIOD: Duration = Duration::from_millis(250);

pub enum News {
    Board(Board),
    /// All that one node of a fleet has.
    Node(String, Vec<Run>, Vec<crate::api::Item>),
    Outlook(Option<super::nodes::Outlook>),
    Event(Box<Event>),
    Waiting(Waiting),
    Sample(RunId, Usage, Instant),
    /// A round of samples is over. False means that the daemon did not answer.
    Sampled(bool),
    Branches(Vec<(PathBuf, Option<String>)>),
    Pane(RunId, Vec<Line<'static>>),
    /// How something that the user asked for turned out.
    Outcome(String),
    Fatal(Error),
}

#[derive(Clone)]
pub struct Feeds {
    pub client: Client,
    pub news: mpsc::Sender<News>,
}

/// Whose output the pane shows, and in how much room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subject {
    pub run: RunId,
    pub tty: bool,
    pub size: TtySize,
}

impl Feeds {
    /// The receiver outlives every task that sends.
    pub async fn tell(&self, news: News) {
        self.news.send(news).await.ok();
    }

    /// `labels` choose the tasks that are shown. None shows none.
    pub async fn states(self, labels: Option<Vec<String>>) {
        let queues_changed = Notify::new();
        tokio::select! {
            () = self.keep_following(&queues_changed) => {}
            () = self.waiting(labels.as_deref().unwrap_or_default(), &queues_changed), if labels.is_some() => {}
        }
    }

    /// An event does not say why the other tasks wait now, so they are read again.
    async fn waiting(&self, labels: &[String], changed: &Notify) {
        let client = self.client.clone().without_autostart();
        loop {
            changed.notified().await;
            match Waiting::read(&client, labels, Some(TASKS)).await {
                Ok(waiting) => self.tell(News::Waiting(waiting)).await,
                Err(_) => changed.notify_one(),
            }
            sleep(TASKS_PERIOD).await;
        }
    }

    async fn keep_following(&self, queues_changed: &Notify) {
        loop {
            match self.follow_states(queues_changed).await {
                Err(error) if error.code != Code::CursorExpired => return self.tell(News::Fatal(error)).await,
                _ => {}
            }
        }
    }

    /// Items are listed after the cursor is taken, so the events from it on leave them right too.
    async fn follow_states(&self, queues_changed: &Notify) -> Result<()> {
        let (runs, cursor) = self.client.snapshot(&RunFilter::default()).await?;
        let items = self.client.items(&ItemFilter { open: true, ..ItemFilter::default() }).await?;
        self.tell(News::Board(Board::new(runs, items))).await;
        queues_changed.notify_one();
        let mut events = self.client.follow(Some(cursor));
        while let Some(event) = events.next().await? {
            if event.task.is_some() || event.queue.is_some() {
                queues_changed.notify_one();
            }
            self.tell(News::Event(event.into())).await;
        }
        Ok(())
    }

    /// Samples the runs that are `wanted`. None means every live one, which one request gives.
    pub async fn usage(self, mut wanted: watch::Receiver<Option<Vec<RunId>>>) {
        loop {
            let runs = wanted.borrow_and_update().clone();
            let answered = self.sample(runs).await.err().is_none_or(|error| error.code != Code::DaemonUnreachable);
            self.tell(News::Sampled(answered)).await;
            sleep(SAMPLE_PERIOD).await;
        }
    }

    async fn sample(&self, runs: Option<Vec<RunId>>) -> Result<()> {
        let news = |run: Run, at| {
            News::Sample(run.id, if run.tree_usage.cpu_usec.is_some() { run.tree_usage } else { run.usage }, at)
        };
        let Some(runs) = runs else {
            let live = RunFilter { live: true, ..RunFilter::default() };
            let all = match self.client.fleet() {
                Some(fleet) => fleet.survey(&live).await?.runs,
                None => self.client.runs(&live).await?,
            };
            let at = Instant::now();
            for run in all {
                self.tell(news(run, at)).await;
            }
            return Ok(());
        };
        for id in runs {
            let is_fleet = self.client.fleet().is_some();
            let reference = id.to_string();
            // One node that is cut off must not stop the samples of the others.
            let run = tokio::select! {
                run = self.client.inspect(&reference) => run,
                () = sleep(SAMPLE_PERIOD), if is_fleet => continue,
            };
            match run {
                Ok(run) => self.tell(news(run, Instant::now())).await,
                Err(error) if error.code == Code::DaemonUnreachable && !is_fleet => return Err(error),
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Reads the branches on another thread, since a directory can be on a file system that hangs.
    pub async fn branches(self, mut wanted: watch::Receiver<BTreeSet<PathBuf>>) {
        loop {
            let dirs = wanted.borrow_and_update().clone();
            let read = || dirs.into_iter().map(|dir| (dir.clone(), place::branch(&dir))).collect();
            self.tell(News::Branches(spawn_blocking(read).await.unwrap_or_default())).await;
            if let Ok(Err(_)) = timeout(SAMPLE_PERIOD, wanted.changed()).await {
                return;
            }
        }
    }

    pub async fn output(self, subject: Subject) {
        // A held arrow key passes over many runs, none of which is worth a connection.
        sleep(PANE_PERIOD / 2).await;
        loop {
            match self.follow_output(subject).await {
                Ok(true) => return,
                Ok(false) => {}
                Err(error) if error.code == Code::DaemonUnreachable => {}
                Err(error) => return self.tell(News::Pane(subject.run, pane::remark(&error.message))).await,
            }
            sleep(SAMPLE_PERIOD).await;
        }
    }

    /// True at the output's end, and false when it comes faster than is worth reading.
    async fn follow_output(&self, subject: Subject) -> Result<bool> {
        let tail = Some(if subject.tty { 0 } else { subject.size.rows.into() });
        let query = LogsQuery { tail, tail_bytes: Some(PANE_BYTES), follow: true, ..LogsQuery::default() };
        let mut logs = self.client.logs(&subject.run.to_string(), query);
        let (mut screen, mut cut) = (pane::screen(subject.size), true);
        loop {
            let (mut next, mut read) = (Some(logs.next().await), 0);
            let ended = loop {
                match next.transpose()? {
                    Some(Some(LogRecord::Output { data, .. })) => {
                        read += data.as_bytes().len() as u64;
                        let cut = std::mem::take(&mut cut);
                        pane::print(&mut screen, if cut { at_character(data.as_bytes()) } else { data.as_bytes() });
                    }
                    Some(Some(record)) => cut |= matches!(record, LogRecord::Dropped { .. }),
                    Some(None) => break true,
                    None => break false,
                }
                next = logs.next().now_or_never();
            };
            self.show(subject, &screen).await?;
            if ended || read > 2 * PANE_BYTES {
                return Ok(ended);
            }
            sleep(PANE_PERIOD).await;
        }
    }

    /// A terminal's output means nothing without all that came before, so its screen is asked for.
    async fn show(&self, subject: Subject, printed: &Emulator) -> Result<()> {
        let lines = if subject.tty {
            let query = CaptureQuery { formatted: true, history: 0 };
            let capture = self.client.capture(&subject.run.to_string(), &query).await?;
            let mut unwrapped = pane::screen(TtySize { cols: TtySize::MAX, ..subject.size });
            pane::print(&mut unwrapped, capture.text.as_bytes());
            pane::lines(&unwrapped, subject.size)
        } else {
            pane::lines(printed, subject.size)
        };
        self.tell(News::Pane(subject.run, lines)).await;
        Ok(())
    }
}
