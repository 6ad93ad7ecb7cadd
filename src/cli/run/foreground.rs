//! A run that stands in for its command: launching it, and relaying its streams until it ends.

use std::io::{self, PipeReader};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use nix::sys::signal::{SigSet, Signal};
use rustix::process::getppid;
use tokio::io::Interest;
use tokio::sync::{Notify, oneshot};

use super::held;
use super::job::{Ended, Job};
use super::relay::{End, Relay};
use super::signals::{Caught, Signals};
use super::wiring::{Output, Wiring};
use crate::api::{self, Code, Descriptor, Error, Exit, Launch, OutputQuery, Restart, Result, Run, Stream};
use crate::cli::acp::Mirror;
use crate::cli::{Context, Outcome, status};
use crate::client::{Client, Request, Retry, fresh_key, run_path};
use crate::linux::pidfd::Pidfd;
use crate::linux::{caller, reactor};

/// The most launches, each cut short by the daemon's death before anything ran.
const TRIES: u32 = 8;
/// How long a signal waits for the launch, to be passed on, before it ends this process.
const LAUNCH_PATIENCE: Duration = Duration::from_secs(2);

fn setup_failed(error: io::Error) -> Error {
    Code::Internal.error(format!("cannot set up the command's streams: {error}"))
}

pub async fn run(mut launch: Launch, cx: &Context) -> Outcome {
    if launch.restart != Restart::Never {
        return Err(Code::Invalid.error("a foreground run ends with its command; add -d to use --restart"));
    }
    let client = cx.client()?;
    let signals = Signals::catch().map_err(setup_failed)?;
    let parent = getppid().and_then(|pid| Pidfd::open(pid.as_raw_pid() as u32).ok()?);
    let mut wiring = if launch.tty { Wiring::default() } else { Wiring::new(launch.acp).map_err(setup_failed)? };
    let attaches = launch.tty && held::can_attach();
    launch.lossless |= launch.tty && !attaches;
    launch.interactive = false;
    if launch.acp {
        // Hooks of the same agent see this, and leave the mirroring to the relay.
        launch.labels.insert("vigil.acp".into(), "1".into());
    }
    launch.foreground = Some(wiring.passed.iter().map(|(purpose, _)| *purpose).collect());

    let mut early = Vec::new();
    let run = tokio::select! {
        launched = launch_with(&client, &launch, std::mem::take(&mut wiring.passed)) => launched,
        caught = give_up(&signals, &mut early) => return Ok(caught.status()),
    };
    let run = match run {
        Err(error @ Error { code: Code::LaunchFailed, run: Some(id), .. }) => {
            cx.report(&error);
            return Ok(client.inspect(&id.to_string()).await.map_or(status::CANNOT_LAUNCH, |run| status::of_run(&run)));
        }
        run => run?,
    };

    let mut job = Job::new(&client, &run, launch.leftovers, wiring.console.take()).map_err(setup_failed)?;
    for caught in early {
        job.take_signal(caught).await;
    }
    if attaches {
        // The attached session has its own handler for this.
        let _ = SigSet::from(Signal::SIGWINCH).thread_unblock();
        return job.attend(&signals, held::attached(&client, run.id, job.ending())).await;
    } else if launch.tty {
        return job.attend(&signals, held::relayed(&client, run.id, job.ending())).await;
    }
    let unread = Notify::new();
    let finished = relay(&job, wiring, launch.acp, &unread)?;
    let finished = async {
        tokio::select! {
            ended = finished => ended,
            () = abandoned(parent, &unread) => Ok(Ended::of(Exit::Signal(api::Signal(libc::SIGHUP)))),
        }
    };
    job.attend(&signals, finished).await
}

/// Completes once this process's parent has died and nobody reads stdout, as when the client of an
/// MCP server is killed. Leaving then stops the run. Either alone is ordinary: `nohup`, or `head`.
async fn abandoned(parent: Option<Pidfd>, unread: &Notify) {
    unread.notified().await;
    match parent.map(|parent| reactor::register(parent, Interest::READABLE)) {
        Some(Ok(parent)) if parent.readable().await.is_ok() => {}
        _ => std::future::pending().await,
    }
}

/// Closes this process's copies of `passed` once they have served, so that only the command holds its ends.
async fn launch_with(client: &Client, launch: &Launch, passed: Vec<(Descriptor, OwnedFd)>) -> Result<Run> {
    let descriptors: Vec<_> = passed.iter().map(|(_, fd)| fd.as_fd()).collect();
    let mut tries = 1;
    loop {
        let launched = client.call(Request::launch(launch, &fresh_key()?)?.descriptors(&descriptors)).await;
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

/// Collects signals for a command that is not there yet, and returns one that has waited too long.
async fn give_up(signals: &Signals, early: &mut Vec<Caught>) -> Caught {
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
    acp: bool,
    unread: &'a Notify,
) -> Result<impl Future<Output = Result<Ended>> + use<'a>> {
    let (finish, finisher) = io::pipe().map_err(setup_failed)?;
    let finish = Arc::new(finish);
    if let [Some(stdin), ..] = caller::streams() {
        caller::release(stdin);
    }
    let mut mirror = None;
    if acp {
        let from_agent = wiring.outputs.iter_mut().find(|output| output.stream == Some(Stream::Stdout));
        mirror = Some(mirror_acp(job, wiring.input.take(), from_agent.map(|output| &mut output.relay), &finish)?);
    }
    let mut outputs = Vec::new();
    for Output { stream, on_console, mut relay } in wiring.outputs {
        if let Some(console) = job.console().filter(|_| on_console) {
            relay.observers.push(Box::new(move |_| console.lock().review()));
            relay.curtain = Some(job.curtain.clone());
        }
        outputs.push(watch_output(job.client, job.run, stream, start(relay, &finish)?, unread));
    }
    let ending = job.ending();
    Ok(async {
        let ending = async {
            let ended = ending.await;
            drop(finisher);
            ended
        };
        let (ended, relayed) = tokio::join!(ending, join_all(outputs));
        if let Some(mirror) = mirror {
            mirror.settle().await;
        }
        relayed.into_iter().collect::<Result<()>>().and(ended)
    })
}

/// Starts relaying the editor's messages, and shows both directions to a mirror.
fn mirror_acp(
    job: &Job<'_>,
    input: Option<Relay>,
    output: Option<&mut Relay>,
    finish: &Arc<PipeReader>,
) -> Result<Mirror> {
    let (mirror, mut to_agent, mut from_agent) = Mirror::start(job.client.clone(), job.run.id);
    if let Some(output) = output {
        output.observers.push(Box::new(move |bytes| from_agent.feed(bytes)));
    }
    if let Some(mut input) = input {
        input.observers.push(Box::new(move |bytes| to_agent.feed(bytes)));
        let (ended, mirror) = (start(input, finish)?, mirror.clone());
        // An agent exits at the end of its input, and that interrupts a turn whose end is not yet recorded.
        tokio::spawn(async move {
            let still_open = ended.await;
            mirror.settle().await;
            drop(still_open);
        });
    }
    Ok(mirror)
}

/// Runs `relay` in a thread, which hands it back with the reason for its end.
fn start(mut relay: Relay, finish: &Arc<PipeReader>) -> Result<oneshot::Receiver<(Relay, End)>> {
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
    ended: oneshot::Receiver<(Relay, End)>,
    unread: &Notify,
) -> Result<()> {
    let (Ok((relay, end)), Some(stream)) = (ended.await, stream) else {
        return Ok(());
    };
    // Stderr is kept for vigil's own failures.
    if let (Stream::Stdout, [_, Some(stdout), _]) = (stream, caller::streams()) {
        caller::release(stdout);
        if matches!(end, End::ReaderGone) {
            unread.notify_one();
        }
    }
    if !matches!(end, End::Drained) {
        let request = Request::delete(run_path(&run.id.to_string(), "/output")).retry(Retry::Safe);
        let (client, request) = (client.clone(), request.query(&OutputQuery { stream, ..OutputQuery::default() })?);
        // The keeper has the source open too, and would drain it once the copy ends.
        let copy = relay.copy;
        tokio::spawn(async move {
            if client.fetch(&request).await.is_err() {
                let _ = client.fetch(&request.retry(Retry::Wait)).await;
            }
            drop(copy);
        });
    }
    match end {
        End::Failed(error) => Err(Code::Internal.error(format!("cannot write the command's {stream}: {error}"))),
        End::Drained | End::ReaderGone => Ok(()),
    }
}
