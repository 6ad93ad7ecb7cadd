//! Copying an agent's output into the FIFOs of Nomad's logger.
//!
//! That logger ends once a FIFO has no writer, so the copying is done by a process that outlives the driver.
//! It holds a lock for as long as it lives.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::timeout;
use vigil::api::{LogRecord, LogsQuery, Result, RunId, Stream};
use vigil::client::Client;

use crate::agent;
use crate::ends::End;
use crate::messages::TaskConfig;
use crate::settings::Settings;

pub const VERB: &str = "copy-logs";
/// How long Nomad's logger has to open its FIFOs, and to take an ended agent's last output.
const PATIENCE: Duration = Duration::from_secs(10);

/// None if the task's `logs` block turns them off.
fn lock_path(task: &TaskConfig) -> Option<PathBuf> {
    let is_logged = !["", "/dev/null"].contains(&task.stdout.as_str());
    is_logged.then(|| Path::new(&task.allocation_dir).join(&task.name).join(".vigil-logs.lock"))
}

/// Starts the copying, unless an earlier start of this task did.
pub fn begin(settings: &Settings, task: &TaskConfig, run: RunId) -> io::Result<()> {
    let Some(path) = lock_path(task) else { return Ok(()) };
    let lock = File::create(path)?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => return Ok(()),
        locked => locked?,
    }
    // The driver's own file may have been replaced.
    let mut copier = tokio::process::Command::new("/proc/self/exe");
    copier.arg0("vigil-driver").arg(VERB).arg(settings.socket()).args([&run.to_string(), &task.stdout, &task.stderr]);
    copier.stdin(lock).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn().map(drop)
}

/// Waits until the copying is over, since Nomad ends its logger with the task.
pub async fn finish(task: &TaskConfig) {
    if let Some(lock) = lock_path(task).and_then(|path| File::open(path).ok()) {
        timeout(PATIENCE, spawn_blocking(move || lock.lock())).await.ok();
    }
}

/// The copier's whole work.
pub async fn copy(socket: &str, run: &str, fifos: [&str; 2]) -> io::Result<()> {
    let paths = fifos.map(str::to_owned);
    let opening = spawn_blocking(move || paths.map(|path| OpenOptions::new().write(true).open(path)));
    // A thread that is stuck in `open` would keep the runtime from ending.
    let Ok(opened) = timeout(PATIENCE, opening).await else { std::process::exit(1) };
    let [stdout, stderr] = opened?;
    let (client, mut fifos) = (Client::at_socket(socket), [stdout?, stderr?]);
    let mut next = Some(run.parse().map_err(io::Error::other)?);
    while let Some(run) = next {
        copy_run(&client, run, &mut fifos).await?;
        next = next_run(&client, run).await.map_err(io::Error::other)?;
    }
    Ok(())
}

async fn next_run(client: &Client, run: RunId) -> Result<Option<RunId>> {
    let ended = End::of(&agent::ended(client, run).await?);
    Ok(agent::insist(|| agent::successor(client, &ended)).await?.map(|next| next.id))
}

async fn copy_run(client: &Client, run: RunId, fifos: &mut [File; 2]) -> io::Result<()> {
    let mut logs = client.logs(&run.to_string(), LogsQuery { follow: true, ..LogsQuery::default() });
    loop {
        match logs.next().await {
            Ok(Some(LogRecord::Output { stream, data, .. })) => fifos[stream as usize].write_all(data.as_bytes())?,
            Ok(Some(LogRecord::Dropped { stream, bytes, .. })) => {
                writeln!(fifos[Stream::Stderr as usize], "vigil: the log cap dropped {bytes} bytes of {stream}")?;
            }
            Ok(Some(_)) => {}
            Ok(None) => return Ok(()),
            Err(error) if error.code == vigil::api::Code::NotFound => return Err(io::Error::other(error)),
            Err(_) => tokio::time::sleep(agent::RETRY).await,
        }
    }
}
