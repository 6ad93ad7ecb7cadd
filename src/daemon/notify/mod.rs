//! `[[notify]]`. Each rule is a task that follows the committed events, as a client does, and runs its command for some.
//! With no rule there is no task.

pub mod bookmark;
mod command;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use serde::Deserialize;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use self::bookmark::Bookmark;
use super::budget::Term;
use super::commit::Commits;
use super::runtime::Runtime;
use super::shared::{Daemon, off_thread};
use crate::api::{Cursor, Result, Run, RunId};
use crate::backoff::{Backoff, may_pass};
use crate::config::notify::{Occasion, Rule};
use crate::home::Home;
use crate::linux::cgroup::{group, root};
use crate::rules::notify::occasion;

/// A rule's commands run one after the other, so that they arrive in order, until one has taken this long.
const HEAD_START: Duration = Duration::from_secs(1);
/// The most commands of one rule at one time.
const AT_ONCE: usize = 16;
/// The most that starting one command holds.
const DESCRIPTORS: usize = 8;
/// Events are read this long after they come, so that the clients that wait for them have the core first.
const AFTER_CHANGE: Duration = Duration::from_millis(2);
/// With nothing to tell, the bookmark is still moved after this many events, so that the next daemon reads no more.
const UNMARKED_MAX: u64 = 1000;
/// How long a daemon that stops waits for commands.
const LAST_COMMANDS: Duration = Duration::from_secs(3);
const RETRY: Backoff = Backoff::between(Duration::from_millis(50), Duration::from_secs(10));

/// What all rules share.
struct Setting {
    home: Home,
    epoch: String,
    /// Where each command gets a cgroup. None for a daemon that may not move a process there, as in the system service:
    /// its commands stay in its unit, and end with it.
    cgroups: Option<PathBuf>,
}

/// An event that calls for a command.
#[derive(Clone)]
struct Notice {
    seq: u64,
    occasion: Occasion,
    name: String,
    run: RunId,
    json: Bytes,
}

/// The rules' tasks.
pub struct Notifier {
    followers: JoinSet<()>,
    cgroups: PathBuf,
}

impl Notifier {
    /// Gives each rule its task, and sees to the commands that the last daemon left.
    pub fn start(daemon: &Arc<Daemon>) -> Self {
        let bookmarks = daemon.change(|runtime| std::mem::take(&mut runtime.bookmarks));
        let (rules, home, epoch, cgroups) = daemon.peek(|runtime| {
            let (feed, cgroups) = (&runtime.commits.feed, runtime.cgroup_root().join(root::NOTIFY));
            feed.notified.send_replace(bookmarks.iter().map(|(_, seq)| *seq).collect());
            (runtime.config.notify.clone(), runtime.home.clone(), feed.epoch().to_owned(), cgroups)
        });
        for dir in group::children(&cgroups).unwrap_or_default() {
            tokio::spawn(off_thread(move || command::clear_inherited(&dir)));
        }
        let may_move = |root: &Path| !rules.is_empty() && root::is_writable(root) && root::can_enter(root);
        let setting =
            Arc::new(Setting { home, epoch, cgroups: cgroups.parent().is_some_and(may_move).then(|| cgroups.clone()) });
        let follow = |(index, (rule, (bookmark, read)))| {
            let (daemon, setting, rule, (due, under_way)) =
                (daemon.clone(), setting.clone(), Arc::new(rule), Default::default());
            Follower { daemon, setting, index, rule, bookmark, read, marked: read, due, under_way }.follow()
        };
        Self { followers: rules.into_iter().zip(bookmarks).enumerate().map(follow).collect(), cgroups }
    }

    /// Starts what is due, since the next daemon may have another database. A daemon that merely stops leaves its
    /// commands running, while `daemon stop --all` leaves no process.
    pub async fn finish(mut self, daemon: &Daemon) {
        let (closing, head, mut notified) =
            daemon.peek(|Runtime { closing, commits: Commits { feed, .. }, .. }| {
                (*closing, feed.head(), feed.notified.subscribe())
            });
        let deadline = Instant::now() + LAST_COMMANDS;
        timeout_at(deadline, notified.wait_for(|places| places.iter().all(|place| *place >= head))).await.ok();
        self.followers.shutdown().await;
        if closing && self.cgroups.exists() {
            command::clear(&self.cgroups, deadline.saturating_duration_since(Instant::now()));
        }
    }
}

struct Follower {
    daemon: Arc<Daemon>,
    setting: Arc<Setting>,
    /// The rule's place in `config.toml`.
    index: usize,
    rule: Arc<Rule>,
    bookmark: Bookmark,
    /// The last event that was read, and the one that the bookmark names.
    read: u64,
    marked: u64,
    /// Those of one page of events. The rest wait in the database.
    due: VecDeque<Notice>,
    /// When each command began, by its event.
    under_way: BTreeMap<u64, Instant>,
}

impl Follower {
    async fn follow(mut self) {
        let (mut head, mut ends) = (self.daemon.peek(|runtime| runtime.commits.feed.subscribe()), JoinSet::new());
        let mut backoff = RETRY;
        // Older epochs are pruned with their events, and the present one never is.
        self.mark().await;
        loop {
            let (turn, read) = (self.under_way.values().min().map(|oldest| *oldest + HEAD_START), self.read);
            let may_start = !self.due.is_empty() && self.under_way.len() < AT_ONCE;
            let step = tokio::select! {
                biased;
                Some(Ok(seq)) = ends.join_next() => {
                    self.conclude(seq).await;
                    Ok(())
                }
                _ = OptionFuture::from(turn.map(sleep_until)), if may_start => self.start_next(&mut ends).await,
                _ = async { head.wait_for(|head| *head > read).await.is_ok() }, if self.due.is_empty() => {
                    sleep(AFTER_CHANGE).await;
                    self.read_page().map_err(io::Error::other)
                }
            };
            match step {
                Ok(()) => backoff.reset(),
                Err(error) => {
                    tracing::warn!(rule = self.index + 1, %error, "cannot notify, and will try again");
                    backoff.pause().await;
                }
            }
            if self.place() >= self.marked + UNMARKED_MAX {
                self.mark().await;
            }
            self.daemon
                .peek(|runtime| runtime.commits.feed.notified.send_modify(|places| places[self.index] = self.place()));
        }
    }

    /// The event after which a daemon that followed this one would have to go on.
    fn place(&self) -> u64 {
        let ends_with_daemon = self.under_way.keys().next().copied().filter(|_| self.setting.cgroups.is_none());
        ends_with_daemon.or(self.due.front().map(|notice| notice.seq)).map_or(self.read, |first| first - 1)
    }

    async fn mark(&mut self) {
        self.marked = self.place();
        let (bookmark, cursor) =
            (self.bookmark.clone(), Cursor { epoch: Some(self.setting.epoch.clone()), seq: self.marked });
        if let Err(error) = off_thread(move || bookmark.write(&cursor)).await.map_err(io::Error::other).flatten() {
            tracing::warn!(rule = self.index + 1, %error, "cannot write a notification's bookmark");
        }
    }

    fn read_page(&mut self) -> Result<()> {
        /// The rest is passed over, since an item's data can be large.
        #[derive(Deserialize)]
        struct Event {
            seq: u64,
            kind: String,
            run: Option<Run>,
        }
        let (page, last) = self.daemon.peek(|Runtime { commits: Commits { feed, store, .. }, .. }| {
            // Events are kept for a rule only while a daemon has that rule.
            feed.after(store, self.read).or_else(|_| feed.after(store, self.read.max(store.event_range()?.0)))
        })?;
        for json in page.split(|byte| *byte == b'\n').filter_map(|line| line.strip_prefix(b"data: ")) {
            if let Ok(Event { seq, kind, run: Some(run) }) = serde_json::from_slice(json)
                && let Some(occasion) = occasion(&self.rule, &kind, &run)
            {
                self.due.push_back(Notice { seq, occasion, name: run.name, run: run.id, json: page.slice_ref(json) });
            }
        }
        self.read = last;
        Ok(())
    }

    /// An error is a shortage, and leaves the notice due. A command that can never start is passed over.
    async fn start_next(&mut self, ends: &mut JoinSet<u64>) -> io::Result<()> {
        let lease =
            self.daemon.peek(|runtime| runtime.descriptors.lease(DESCRIPTORS, Term::Long)).map_err(io::Error::other)?;
        let (setting, rule, bookmark) = (self.setting.clone(), self.rule.clone(), self.bookmark.clone());
        let (notice, (tell_start, started), (tell_end, ended)) =
            (self.due[0].clone(), oneshot::channel(), oneshot::channel());
        let (seq, run, number) = (notice.seq, notice.run, self.index + 1);
        std::thread::Builder::new().spawn(move || match command::start(&setting, &rule, &notice, &bookmark) {
            Ok(running) => {
                drop((notice, tell_start.send(Ok(()))));
                if let Err(why) = running.finish() {
                    tracing::warn!(rule = number, %run, "a notification's command failed ({why}); see notify.log");
                }
                tell_end.send(()).ok();
            }
            Err(error) => drop(tell_start.send(Err(error))),
        })?;
        let started = started.await.map_err(io::Error::other)?;
        drop(lease);
        // From here on it holds one at a time, to wait on.
        let lease = self.daemon.peek(|runtime| runtime.descriptors.count(1));
        match started {
            Err(error) if may_pass(&error) || error.kind() == io::ErrorKind::WouldBlock => return Err(error),
            Err(error) => {
                let program = self.rule.command[0].0.display();
                tracing::warn!(rule = number, %run, %error, "cannot start the notification's command {program}");
                self.due.pop_front();
                self.mark().await;
            }
            Ok(()) => {
                self.due.pop_front();
                self.under_way.insert(seq, Instant::now());
                ends.spawn(async move {
                    drop((ended.await, lease));
                    seq
                });
            }
        }
        Ok(())
    }

    async fn conclude(&mut self, seq: u64) {
        self.under_way.remove(&seq);
        if self.setting.cgroups.is_none() {
            self.mark().await;
        }
    }
}
