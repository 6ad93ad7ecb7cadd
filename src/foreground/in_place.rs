//! A subagent that runs in place. This process is the command's parent, and reports its start and exit to the daemon.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use tokio::io::Interest;

use super::job::CommandExit;
use super::signals::{Caught, Signals};
use super::status;
use crate::api::{Cause, Code, Error, Launch, LaunchFailure, ProcessReport, Result, Run, State, Until};
use crate::client::{Client, Request, Retry, run_path};
use crate::linux::caller::{self, Reach};
use crate::linux::cgroup::group::Group;
use crate::linux::pidfd::Pidfd;
use crate::linux::spawn::{self, Child};
use crate::linux::{reactor, suspension};

/// A command that ends within this time has its start and its end reported as one, which saves a synced write.
const BRIEF: Duration = Duration::from_millis(2);

/// Why the command never ran.
pub enum NotExecuted {
    Launch(LaunchFailure),
    Vigil(Error),
}

fn own_failure(error: std::io::Error) -> NotExecuted {
    NotExecuted::Vigil(Code::Internal.error(format!("cannot watch the command: {error}")))
}

/// An in-place run that is recorded as `starting`.
pub struct InPlaceRun<'a> {
    pub client: &'a Client,
    pub launch: &'a Launch,
    pub run: &'a Run,
    /// How long the caller may be kept waiting by a daemon that does not answer.
    pub patience: Duration,
}

impl InPlaceRun<'_> {
    /// Runs the command to its end, and gives the status to exit with.
    pub async fn execute(&self, env: &[OsString], cwd: Option<&Path>) -> Result<u8, NotExecuted> {
        let signals = Signals::catch().map_err(own_failure)?;
        let (pidfd, ended) = match self.start(env, cwd).await {
            Err(NotExecuted::Launch(failure)) => {
                let _ = self.patiently(self.report(ProcessReport::Failed { failure: failure.clone() }, None)).await;
                return Err(NotExecuted::Launch(failure));
            }
            started => started?,
        };
        let [stdin, stdout, _] = caller::streams();
        stdin.into_iter().chain(stdout).for_each(caller::release);

        let mut executed = std::pin::pin!(async {
            let _ = tokio::time::timeout(BRIEF, ended.readable()).await;
            self.report(ProcessReport::Executed, Some(&pidfd)).await
        });
        let mut following = std::pin::pin!(self.follow_stops(&pidfd));
        let mut reported = false;
        loop {
            tokio::select! {
                _ = &mut executed, if !reported => reported = true,
                caught = signals.next() => forward(caught, &pidfd),
                () = &mut following, if reported => {}
                _ = ended.readable() => break,
            }
        }
        let Ok(Some(exit)) = pidfd.peek_child() else {
            return Ok(status::VIGIL_FAILED);
        };
        let recorded = self.patiently(async {
            if !reported && let run @ Run { ended_at: Some(_), .. } = executed.await? {
                return Ok(run);
            }
            self.report(ProcessReport::Exited { exit }, None).await
        });
        // If the report fails, the zombie is left unreaped. The keeper inherits it, and reads the status there.
        let Ok(run) = recorded.await else {
            return Ok(CommandExit::of(exit).status);
        };
        let _ = pidfd.reap_child();
        Ok(if self.timed_out(run).await { status::TIMED_OUT } else { CommandExit::of(exit).status })
    }

    /// Stops whenever the command does, so that a shell sees its job stop. It never completes.
    async fn follow_stops(&self, command: &Pidfd) {
        let mut changes = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::child());
        while let Ok(changes) = &mut changes {
            // The daemon, once it has given this answer, wakes this process when the command ends.
            if suspension::take_stop(command)
                && let Ok(run) = self.client.wait(&self.run.id.to_string(), Until::Suspended).await
                && run.suspended == Some(true)
            {
                suspension::stop_if(|| !suspension::has_moved(command));
                // `fg` continues the whole group. Passing that on too would undo the command's next stop.
                if suspension::has_moved(command) {
                    suspension::discard(nix::sys::signal::Signal::SIGCONT);
                }
            }
            changes.recv().await;
        }
        std::future::pending().await
    }

    async fn start(&self, env: &[OsString], cwd: Option<&Path>) -> Result<(Pidfd, Watched), NotExecuted> {
        let main = Group::at(self.run.cgroup.clone().unwrap_or_default().0).main();
        let command = spawn::Command {
            args: self.launch.command.iter().map(|argument| &*argument.0).collect(),
            env: env.iter().map(|entry| &**entry).collect(),
            cwd,
            cgroup: &main,
            isolate_signals: self.launch.isolate_signals,
        };
        let Child { pidfd, report, hold, .. } =
            spawn::in_place(&command, self.client.shares_pids()).map_err(NotExecuted::Launch)?;
        let ended = reactor::register(&pidfd, Interest::READABLE);
        let mut refusal = None;
        if let Some(hold) = hold {
            match self.patiently(self.report(ProcessReport::Forked, Some(&pidfd))).await {
                Ok(_) => hold.release(),
                Err(error) => refusal = Some(NotExecuted::Vigil(error)),
            }
        }
        let executed = report.wait();
        let ended = ended.map_err(own_failure)?;
        let Err(failure) = executed else {
            return Ok((pidfd, ended));
        };
        let _ = ended.readable().await;
        let _ = pidfd.reap_child();
        Err(refusal.unwrap_or(NotExecuted::Launch(failure)))
    }

    async fn report(&self, report: ProcessReport, pidfd: Option<&Pidfd>) -> Result<Run> {
        let request = Request::post(run_path(&self.run.id.to_string(), "/process")).json(&report)?;
        let request = request.descriptors(pidfd.map(AsFd::as_fd).as_slice()).retry(Retry::Wait);
        self.client.waiting_for_room(true).call(request).await
    }

    async fn patiently(&self, request: impl Future<Output = Result<Run>>) -> Result<Run> {
        let late = |_| Code::DaemonUnreachable.error(format!("the daemon did not answer within {:?}", self.patience));
        tokio::time::timeout(self.patience, request).await.map_err(late)?
    }

    /// A run that is still stopping has no cause yet, so this waits for its end.
    async fn timed_out(&self, mut run: Run) -> bool {
        if self.launch.timeout.is_some() && run.state == State::Stopping && run.cause.is_none() {
            run = self.client.waiting_for_room(true).wait(&run.id.to_string(), Until::End).await.unwrap_or(run);
        }
        run.cause == Some(Cause::Timeout)
    }
}

type Watched = tokio::io::unix::AsyncFd<std::os::fd::OwnedFd>;

/// The command is in this process group, so a signal from the terminal has reached it already. The exception is
/// SIGHUP, which only the session's leader gets.
fn forward(caught: Caught, command: &Pidfd) {
    let leader_only = caught.signal.0 == libc::SIGHUP && caller::leads_session();
    if !caught.from_terminal && !caught.is_wake || leader_only {
        let _ = command.signal(caught.signal);
    }
    if let Some(stop) = caught.stop() {
        caller::submit_to(stop, Reach::Process);
    }
}
