//! `vigil daemon restore`.
//!
//! The backup is copied into the home and checked while the daemon serves. The files are exchanged under the daemon's
//! own lock, so a daemon that a hook or systemd starts meanwhile opens either the old database or the new one.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::unistd::{Gid, Uid, geteuid, setgid, setgroups, setuid};
use serde_json::json;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::daemon::{HANDOVER, daemon_hangs, status_unless_hung};
use super::{Context, Outcome, backup, output, text};
use crate::api::{Code, Error, Result, Shutdown, Text};
use crate::client::Client;
use crate::config::Durability;
use crate::home::Home;
use crate::lifecycle::{Observation, Restart};
use crate::linux::cgroup::label;
use crate::linux::clock;
use crate::start;
use crate::store::backup::{Draft, file_error, files_of, remove_if_present, with_ending};
use crate::store::{Journal, Store};

/// How long a daemon that holds the lock has, before it is asked to stop again. It may have been starting.
const ASK_AGAIN: Duration = Duration::from_millis(200);

pub async fn run(file: &Path, cx: &Context) -> Outcome {
    let home = backup::home_of(&cx.client()?).await?;
    // A copy of a database that was in use has its last commits in a second file.
    let (source, log) =
        (File::open(file).map_err(file_error("read", file))?, File::open(with_ending(file, "-wal")).ok());
    become_service_account(&home)?;
    home.create()?;
    let (database, client) = (home.database(), Client::in_home(home.dir()));
    let identity = |found: io::Result<fs::Metadata>| found.ok().map(|found| (found.dev(), found.ino()));
    if identity(source.metadata()) == identity(database.metadata()) {
        return Err(Code::Invalid.error(format!("{} is the database itself; name a backup of it", file.display())));
    }
    let draft = Draft::of(&database)?;
    let draft_name = format!("{}: ", draft.path.display());
    let refusal = |error: Error| {
        let why = error.message.replace(&draft_name, "");
        let why = why.split_once("; it is corrupt").map_or(&*why, |(damage, _)| damage);
        let code = if error.code == Code::Internal { Code::Invalid } else { error.code };
        code.error(format!("cannot restore {}: {why}; nothing has changed", file.display()))
    };
    fill(&draft, source, log).and_then(|()| fit(&draft, &home)).and_then(|()| draft.sync()).map_err(refusal)?;

    let lock = displace_daemon(&home, &client).await?;
    let exchanged =
        catch_up(&draft, &home).map_err(refusal).and_then(|doubtful| Ok((doubtful, exchange(draft, &home)?)));
    drop(lock);
    let started = start::daemon(&home);
    let (doubtful, previous) = exchanged?;
    if doubtful > 0 && !cx.json {
        let tasks = text::count(doubtful, "queued task");
        output::note(format_args!("cancelled {tasks} that may have run since the backup; see `vigil queue ls`"));
    }
    let no_daemon = |error: Error| error.code.error(format!("{} is restored, but {error}", file.display()));
    started.map_err(no_daemon)?;
    let live = client.status().await.map_err(no_daemon)?.live_runs;
    cx.print(&json!({ "restored": true, "previous": previous.clone().map(Text::from), "live_runs": live, "cancelled_tasks": doubtful }), || {
        let kept = previous.iter().map(|kept| format!("\nThe database that it replaced is {}", kept.display()));
        let done = format!("restored {}, with {} going", file.display(), text::count(live, "run"));
        text::escape_lines(&(done + &kept.collect::<String>()))
    })
}

/// Root restores a service's home as its owner, so that every file in it stays that account's.
fn become_service_account(home: &Home) -> Result<()> {
    let found = home.dir().metadata().ok().filter(|found| geteuid().is_root() && found.uid() != 0);
    let Some(owner) = found.filter(|_| start::service_link(home).is_symlink()) else { return Ok(()) };
    let (uid, gid) = (Uid::from_raw(owner.uid()), Gid::from_raw(owner.gid()));
    let became = setgroups(&[]).and_then(|()| setgid(gid)).and_then(|()| setuid(uid));
    became.map_err(|errno| Code::Forbidden.error(format!("cannot act as uid {uid}: {errno}")))
}

fn fill(draft: &Draft, mut source: File, log: Option<File>) -> Result<()> {
    let failed = file_error("copy it to", draft.path.parent().unwrap_or(&draft.path));
    io::copy(&mut source, &mut &draft.file).map_err(&failed)?;
    if let Some(mut log) = log {
        let copy = OpenOptions::new().write(true).create_new(true).mode(0o600).open(with_ending(&draft.path, "-wal"));
        io::copy(&mut log, &mut copy.map_err(&failed)?).map_err(&failed)?;
        Store::fold_log(&draft.path)?;
    }
    match Store::is_database(&draft.path).map_err(&failed)? {
        true => Ok(()),
        false => Err(Code::Invalid.error("it is not a backup of vigil's database")),
    }
}

/// Makes the open runs of a backup safe for this home's next daemon to act on.
fn fit(draft: &Draft, home: &Home) -> Result<()> {
    let (store, own) = (Store::open_draft(draft)?, home.dir().canonicalize().map_err(file_error("read", home.dir()))?);
    for mut record in store.open_runs()? {
        // A task's restart may have been carried out since.
        if record.task.is_some()
            && !(record.is_live() && record.cgroup.as_ref().is_some_and(|dir| Path::new(&dir.0).exists()))
        {
            record.life = record.life.replaced();
            record.life.policy.restart = Restart::Never;
            store.update_run(&record)?;
        }
        let Some(cgroup) = record.cgroup.clone().filter(|_| record.is_live()).map(|dir| PathBuf::from(dir.0)) else {
            continue;
        };
        let owner = cgroup.ancestors().find_map(|dir| label::home_of(dir).ok().flatten());
        if let Some(other) = owner.filter(|owner| *owner != own && cgroup.exists()) {
            let why = format!("its run {} is alive in the home {}", record.name, other.display());
            return Err(Code::AgentLive.error(why));
        }
        // A launch that the backup caught half-way has been carried out since, and would be again. It becomes `lost`.
        if record.life.is_unborn() && !cgroup.exists() {
            record.life.step(Observation::Executed, clock::now());
            store.update_run(&record)?;
        }
    }
    store.checkpoint(true)
}

/// Keeps the backup from starting a task again. Only the database that it replaces knows which have started since,
/// and only while no daemon runs. Gives the number of tasks that are cancelled for want of that knowledge.
fn catch_up(draft: &Draft, home: &Home) -> Result<u64> {
    let (store, newer) = (Store::open(&draft.path, Durability::Power)?, Store::read_only(&home.database()).ok());
    let doubtful = store.catch_up_tasks(newer.as_ref(), clock::wall())?;
    store.checkpoint(true).map(|()| doubtful)
}

/// Stops the daemon, and takes its lock before another can.
async fn displace_daemon(home: &Home, client: &Client) -> Result<File> {
    let (sender, mut locked) = oneshot::channel();
    let (file, path) = (home.open_lock("daemon")?, home.lock_path("daemon"));
    let failed = file_error("lock", &path);
    // A process that sleeps in `flock` has the lock well before one that is yet to be started.
    std::thread::Builder::new().spawn(move || sender.send(file.lock().map(|()| file))).map_err(&failed)?;
    let deadline = Instant::now() + HANDOVER;
    while Instant::now() < deadline {
        let stopped = match status_unless_hung(client).await.ok_or_else(|| daemon_hangs(client))? {
            Ok(_) => client.stop_daemon(&Shutdown::default()).await,
            absent => absent,
        };
        if let Some(error) = stopped.err().filter(|error| error.code != Code::DaemonUnreachable) {
            return Err(error);
        }
        if let Ok(Ok(lock)) = timeout(ASK_AGAIN, &mut locked).await {
            return lock.map_err(&failed);
        }
    }
    Err(Code::StillStopping.error("the daemon has not stopped, so nothing is restored; see `vigil doctor`"))
}

/// Puts the draft in the database's place, and gives the new name of what was there. After any step, the home has
/// one whole database or the other.
fn exchange(draft: Draft, home: &Home) -> Result<Option<PathBuf>> {
    let database = home.database();
    let previous = database.exists().then(|| with_ending(&database, ".before-restore"));
    if let Some(previous) = &previous {
        // These fail on a corrupt database, which is a common reason for a restore. It then keeps its log.
        Store::add_journal(&database, &database).ok();
        let has_log = Store::fold_log(&database).is_err() && with_ending(&database, "-wal").exists();
        files_of(previous).try_for_each(|file| remove_if_present(&file))?;
        for ending in [""].into_iter().chain(has_log.then_some("-wal")) {
            let (from, to) = (with_ending(&database, ending), with_ending(previous, ending));
            fs::hard_link(&from, &to).or_else(|_| fs::copy(&from, &to).map(drop)).map_err(file_error("write", &to))?;
        }
    }
    remove_if_present(&Journal::beside(&database))?;
    draft.publish().map(|()| previous)
}
