//! A foreground `vigil run` or `vigil wrap`: launching the command, and relaying its streams until it ends.

use std::io::{self, PipeReader};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{LocalBoxFuture, join_all};
use nix::sys::signal::{SigSet, Signal};
use rustix::process::getppid;
use tokio::io::Interest;
use tokio::sync::{Notify, oneshot};

use super::host::{self, Host};
use super::job::{CommandExit, Job};
use super::relay::{Relay, RelayEnd};
use super::shared_terminal;
use super::signals::{Caught, Signals};
use super::wiring::{Output, Wiring};
use crate::adapters::acp::{self, Side};
use crate::adapters::takeover::Protocol;
use crate::adapters::tap::Mirror;
use crate::api::{
    self, Code, Descriptor, Error, Exit, Launch, OutputQuery, Restart, Result, Run, RunId, Stream, WrapReport,
};
use crate::client::{Client, Request, Retry, fresh_key, run_path};
use crate::linux::pidfd::Pidfd;
use crate::linux::{caller, reactor};

/// How often to launch, when the daemon's death keeps interrupting the launch before the command has run.
const TRIES: u32 = 8;
/// A fatal signal that comes during the launch waits this long for a command to go to. Then it ends this process.
const LAUNCH_PATIENCE: Duration = Duration::from_secs(2);
/// How long a run with `remove` waits to be deleted.
const REMOVAL_PATIENCE: Duration = Duration::from_secs(2);

pub(super) fn setup_failed(error: io::Error) -> Error {
    Code::Internal.error(format!("cannot set up the command's streams: {error}"))
}

/// Gives how the command ended. One that could not be executed is the error `launch_failed`.
/// `launched` is called before the command has the terminal, and before any of its output is passed on.
pub async fn run(
    client: &Client,
    launch: Launch,
    protocol: Option<Protocol>,
    launched: impl FnOnce(&Run),
) -> Result<CommandExit> {
    let (removes, mut id) = (launch.remove, None);
    let note = |run: &Run| {
        id = Some(run.id);
        launched(run);
    };
    let mirrored = protocol.filter(|protocol| matches!(protocol, Protocol::Acp | Protocol::Codex));
    let ended = attend(client, launch, mirrored, note).await;
    remove(client, id.filter(|_| removes)).await;
    ended
}

/// Deletes a run of `--rm`, if it has ended. The daemon does this anyway once this process has exited, but the
/// caller's next command could come sooner.
pub async fn remove(client: &Client, id: Option<RunId>) {
    let request = |id: RunId| Request::delete(run_path(&id.to_string(), "")).query(&api::Deletion { only: true });
    if let Some(Ok(request)) = id.map(request) {
        let _ = tokio::time::timeout(REMOVAL_PATIENCE, client.clone().without_autostart().fetch(&request)).await;
    }
}

async fn attend(
    client: &Client,
    mut launch: Launch,
    mirrored: Option<Protocol>,
    launched: impl FnOnce(&Run),
) -> Result<CommandExit> {
    if launch.restart != Restart::Never {
        return Err(Code::Invalid.error("a foreground run ends with its command; add -d to use --restart"));
    }
    let signals = Signals::catch().map_err(setup_failed)?;
    let parent = getppid().and_then(|pid| Pidfd::open(pid.as_raw_pid() as u32).ok()?);
    let host = launch.wrap.then(Host::find).transpose().map_err(setup_failed)?;
    launch.acp = mirrored.is_some();
    let mut wiring = if launch.tty { Wiring::default() } else { Wiring::new(launch.acp).map_err(setup_failed)? };
    let attaches = launch.tty && shared_terminal::can_attach();
    launch.lossless |= launch.tty && !attaches;
    launch.interactive = false;
    if launch.acp {
        launch.labels.insert(acp::LABEL.into(), "1".into());
    }
    launch.foreground = Some(wiring.passed.iter().map(|(purpose, _)| *purpose).collect());

    let mut early = Vec::new();
    let run = tokio::select! {
        launched = launch_with(client, &launch, std::mem::take(&mut wiring.passed)) => launched?,
        caught = queue_signals(&signals, &mut early) => return Ok(CommandExit::of(Exit::Signal(caught.signal))),
    };
    launched(&run);

    let client = &client.waiting_for_room(true);
    if let Some(host) = host {
        let client = client.clone();
        tokio::spawn(async move {
            host.died().await;
            host::report(&client, run.id, WrapReport::Left).await
        });
    }
    let mut job = Job::new(client, &run, &launch, wiring.console.take()).map_err(setup_failed)?;
    for caught in early {
        job.take_signal(caught).await;
    }
    let unread = Notify::new();
    // These futures are large, and every caller would hold a copy on a stack whose size is the user's to limit.
    let finished: LocalBoxFuture<'_, Result<CommandExit>> = if attaches {
        // The attached session handles SIGWINCH itself, so it must not stay blocked.
        let _ = SigSet::from(Signal::SIGWINCH).thread_unblock();
        Box::pin(shared_terminal::attached(client, run.id, job.exit()))
    } else if launch.tty {
        Box::pin(shared_terminal::relayed(client, run.id, job.exit()))
    } else {
        let finished = Box::pin(relay(&job, wiring, mirrored, &unread)?);
        Box::pin(async {
            tokio::select! {
                ended = finished => ended,
                () = abandoned(parent, &unread), if !launch.wrap => Ok(CommandExit::of(Exit::Signal(api::Signal(libc::SIGHUP)))),
            }
        })
    };
    job.forward_until(&signals, finished).await
}

/// Completes once this process's parent has died and nobody reads stdout, as when the client of an MCP server is
/// killed. This process then exits, which stops the run. One of the two alone is normal, under `nohup` or `| head`.
async fn abandoned(parent: Option<Pidfd>, unread: &Notify) {
    unread.notified().await;
    match parent.map(|parent| reactor::register(parent, Interest::READABLE)) {
        Some(Ok(parent)) if parent.readable().await.is_ok() => {}
        _ => std::future::pending().await,
    }
}

/// Takes `passed` by value to close it after the launch. A copy kept here would hide the end of the command's output.
async fn launch_with(client: &Client, launch: &Launch, passed: Vec<(Descriptor, OwnedFd)>) -> Result<Run> {
    let descriptors: Vec<_> = passed.iter().map(|(_, fd)| fd.as_fd()).collect();
    let mut tries = 1;
    loop {
        let launched = client.call(Request::launch(launch, &fresh_key())?.descriptors(&descriptors)).await;
        let Err(Error { code: Code::LaunchFailed, run: Some(id), .. }) = &launched else {
            return launched;
        };
        let step = client.inspect(&id.to_string()).await.ok().and_then(|run| run.error_step);
        if step.as_deref() != Some("interrupted") || tries == TRIES {
            return launched;
        }
        tries += 1;
    }
}

/// Queues signals in `early` during the launch. Returns a fatal one once it has waited for [`LAUNCH_PATIENCE`].
pub(super) async fn queue_signals(signals: &Signals, early: &mut Vec<Caught>) -> Caught {
    loop {
        let caught = signals.next().await;
        early.push(caught);
        if caught.ends() {
            tokio::time::sleep(LAUNCH_PATIENCE).await;
            return caught;
        }
    }
}

/// Starts the relays. What it returns completes once the run has ended and its output is passed on.
fn relay<'a>(
    job: &Job<'a>,
    mut wiring: Wiring,
    mirrored: Option<Protocol>,
    unread: &'a Notify,
) -> Result<impl Future<Output = Result<CommandExit>> + use<'a>> {
    let (finish, finisher) = io::pipe().map_err(setup_failed)?;
    let finish = Arc::new(finish);
    if let [Some(stdin), ..] = caller::streams() {
        caller::release(stdin);
    }
    // A refused item is dropped. Waiting for room would hold up the later steps that close items and so make room.
    let mirror = mirrored.and_then(|protocol| Mirror::start(job.client.waiting_for_room(false), job.run.id, protocol));
    if let Some(mirror) = &mirror {
        let from_agent = wiring.outputs.iter_mut().find(|output| output.stream == Some(Stream::Stdout));
        connect_mirror(mirror, wiring.input.take(), from_agent.map(|output| &mut output.relay), &finish)?;
    }
    let mut outputs = Vec::new();
    for Output { stream, on_console, mut relay } in wiring.outputs {
        if let Some(console) = job.console().filter(|_| on_console) {
            relay.observers.push(Box::new(move |_| console.lock().review()));
            relay.redraw = Some(job.redraw.clone());
        }
        outputs.push(watch_output(job.client, job.run, stream, start(relay, &finish)?, unread));
    }
    let exit = job.exit();
    Ok(async {
        let exit = async {
            let ended = exit.await;
            drop(finisher);
            ended
        };
        let (ended, relayed) = tokio::join!(exit, join_all(outputs));
        if let Some(mirror) = mirror {
            mirror.settle().await;
        }
        relayed.into_iter().collect::<Result<()>>().and(ended)
    })
}

/// Starts relaying the editor's messages, and shows both directions to a mirror.
fn connect_mirror(
    mirror: &Mirror,
    input: Option<Relay>,
    output: Option<&mut Relay>,
    finish: &Arc<PipeReader>,
) -> Result<()> {
    let (mut to_agent, mut from_agent) = (mirror.tap(Side::Editor), mirror.tap(Side::Agent));
    if let Some(output) = output {
        output.observers.push(Box::new(move |bytes| from_agent.feed(bytes)));
    }
    if let Some(mut input) = input {
        input.observers.push(Box::new(move |bytes| to_agent.feed(bytes)));
        let (ended, mirror) = (start(input, finish)?, mirror.clone());
        // The agent exits when its input closes, and an exit marks open turns as interrupted.
        // So the input stays open until the mirror has recorded what it has seen.
        tokio::spawn(async move {
            let still_open = ended.await;
            mirror.settle().await;
            drop(still_open);
        });
    }
    Ok(())
}

/// Runs `relay` in a thread, which hands it back with the reason for its end.
fn start(mut relay: Relay, finish: &Arc<PipeReader>) -> Result<oneshot::Receiver<(Relay, RelayEnd)>> {
    let (finish, (done, ended)) = (finish.clone(), oneshot::channel());
    let thread = std::thread::Builder::new().spawn(move || {
        let end = relay.run(&finish);
        let _ = done.send((relay, end));
    });
    thread.map(|_| ended).map_err(setup_failed)
}

/// Passes on the end of a stream: end of file to the reader, or SIGPIPE to the command.
async fn watch_output(
    client: &Client,
    run: &Run,
    stream: Option<Stream>,
    ended: oneshot::Receiver<(Relay, RelayEnd)>,
    unread: &Notify,
) -> Result<()> {
    let (Ok((relay, end)), Some(stream)) = (ended.await, stream) else {
        return Ok(());
    };
    // Only stdout is closed here. vigil may still need stderr to report a failure of its own.
    if let (Stream::Stdout, [_, Some(stdout), _]) = (stream, caller::streams()) {
        caller::release(stdout);
        if matches!(end, RelayEnd::ReaderGone) {
            unread.notify_one();
        }
    }
    if !matches!(end, RelayEnd::Drained) {
        let request = Request::delete(run_path(&run.id.to_string(), "/output")).retry(Retry::Safe);
        let (client, request) = (client.clone(), request.query(&OutputQuery { stream, ..OutputQuery::default() })?);
        // The command gets SIGPIPE only once the keeper has closed its end of the source too. The log's copy
        // stays open until then, because at its end the keeper would begin to drain the source.
        let copy = relay.copy;
        tokio::spawn(async move {
            if client.fetch(&request).await.is_err() {
                let _ = client.fetch(&request.retry(Retry::Wait)).await;
            }
            drop(copy);
        });
    }
    match end {
        RelayEnd::Failed(error) => Err(Code::Internal.error(format!("cannot write the command's {stream}: {error}"))),
        RelayEnd::Drained | RelayEnd::ReaderGone => Ok(()),
    }
}
