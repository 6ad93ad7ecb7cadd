//! `nomad alloc exec` and script checks. Each command is a subagent of its task's run, and shares its limits.

use std::sync::Arc;

use futures_util::StreamExt;
use tonic::Streaming;
use vigil::api::{Code, InputQuery, Kill, Launch, LogRecord, LogsQuery, Result, Span, Stream, Taken, TtySize};
use vigil::client::Client;

use crate::driver::{Driver, Task, Work};
use crate::ends::End;
use crate::grpc::{Answers, streamed};
use crate::messages::{self, Chunk, Exec, ExecInput, ExecOutput, Executed, Exit};
use crate::{agent, gateway};

/// The most output of each stream in an answer that is not streamed. Nomad takes 4 MiB in one message.
const WHOLE_BYTES: usize = 1 << 20;

/// A command's run, which is ended and deleted when the call is over, however that comes.
struct Command {
    client: Client,
    run: String,
}

impl Drop for Command {
    fn drop(&mut self) {
        let (client, run) = (self.client.clone(), self.run.clone());
        tokio::spawn(async move {
            client.kill(&run, &Kill::default()).await.ok();
            client.remove(&run).await.ok();
        });
    }
}

impl Command {
    async fn launch(driver: &Driver, task: &Task, command: &[String], options: Launch) -> Result<Self> {
        let (client, parent) = (driver.settings().vigil(), driver.latest(task).await?);
        let launch = Launch {
            command: command.iter().map(|word| word.as_str().into()).collect(),
            parent: Some(parent.id.to_string()),
            cwd: parent.cwd,
            env: task.config.own_variables(&agent::inherited()),
            owner: Some(std::process::id()),
            lossless: true,
            ..options
        };
        match client.launch(&launch).await {
            Ok(run) => Ok(Self { client, run: run.id.to_string() }),
            Err(error) => {
                drop(error.run.map(|run| Self { client, run: run.to_string() }));
                Err(error)
            }
        }
    }

    async fn relay_output(&self, to: &Answers<ExecOutput>) -> Result<Exit> {
        let mut logs = self.client.logs(&self.run, LogsQuery { follow: true, ..LogsQuery::default() });
        while let Some(record) = logs.next().await? {
            if let LogRecord::Output { stream, offset, data, .. } = record {
                let (data, mut output) = (data.as_bytes().to_vec(), ExecOutput::default());
                let offset = offset + data.len() as u64;
                *if stream == Stream::Stdout { &mut output.stdout } else { &mut output.stderr } =
                    Some(Chunk { data, close: false });
                to.send(output).await;
                self.client.taken(&self.run, &Taken { stream, offset }).await?;
            }
        }
        let ended = self.client.wait(&self.run, vigil::api::Until::End).await?;
        let outcome = agent::outcome(&End::of(&ended));
        if outcome.error.is_empty() {
            Ok(outcome.exit.unwrap_or_default())
        } else {
            Err(Code::NotRunning.error(outcome.error))
        }
    }

    /// Returns when the caller is gone. A command need not read its input, so a failed write ends nothing.
    async fn relay_input(&self, mut input: Streaming<ExecInput>, tty: bool) {
        let mut offset = 0;
        while let Ok(Some(ExecInput { stdin, size, .. })) = input.message().await {
            if let Some(size) = size.filter(|_| tty) {
                let [rows, cols] = [size.rows, size.cols].map(|count| count.clamp(1, TtySize::MAX.into()) as u16);
                self.client.resize(&self.run, TtySize { rows, cols }).await.ok();
            }
            if let Some(Chunk { data, close }) = stdin {
                let query = InputQuery { offset: Some(offset), close, ..InputQuery::default() };
                offset += data.len() as u64;
                self.client.input(&self.run, &query, data).await.ok();
            }
        }
    }
}

pub async fn streaming(
    driver: Arc<Driver>,
    first: ExecInput,
    input: Streaming<ExecInput>,
    to: Answers<ExecOutput>,
) -> Result<()> {
    let setup = first.setup.ok_or_else(|| Code::Invalid.error("an exec must begin with its setup"))?;
    let task = driver.task(&setup.id)?;
    let exit = match task.work()? {
        Work::Gateway => gateway::relay(&driver.settings(), &setup.command, input, &to).await?,
        Work::Run(_) => {
            let options = Launch { tty: setup.tty, interactive: !setup.tty, ..Launch::default() };
            let command = Command::launch(&driver, &task, &setup.command, options).await?;
            tokio::select! {
                exit = command.relay_output(&to) => exit?,
                () = command.relay_input(input, setup.tty) => return Ok(()),
            }
        }
    };
    to.send(ExecOutput { exited: true, exit: Some(exit), ..ExecOutput::default() }).await;
    Ok(())
}

pub async fn whole(driver: Arc<Driver>, Exec { id, command, timeout }: Exec) -> Result<Executed> {
    let (task, timeout) = (driver.task(&id)?, messages::duration(timeout).map(Span));
    let command = Command::launch(&driver, &task, &command, Launch { timeout, ..Launch::default() }).await?;
    let mut outputs = streamed(|to| async move {
        let exit = Some(command.relay_output(&to).await?);
        to.send(ExecOutput { exit, ..ExecOutput::default() }).await;
        Ok(())
    });
    let mut whole = Executed::default();
    while let Some(ExecOutput { stdout, stderr, exit, .. }) = outputs.next().await.transpose()? {
        for (kept, chunk) in [(&mut whole.stdout, stdout), (&mut whole.stderr, stderr)] {
            kept.extend(chunk.unwrap_or_default().data);
            kept.truncate(WHOLE_BYTES);
        }
        whole.exit = exit;
    }
    Ok(whole)
}
