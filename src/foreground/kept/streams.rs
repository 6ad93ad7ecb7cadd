//! A kept agent's streams, as the daemon serves them. Each part runs by itself, so none holds up another.

use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;

use crate::api::{Code, InputQuery, LogRecord, LogsQuery, Receipt, Result, RunId, Stream};
use crate::client::Client;
use crate::linux::caller;

/// Receipts only make room in the log, so one in this time is enough.
const BETWEEN_RECEIPTS: Duration = Duration::from_millis(20);

/// The run's output from these offsets of stdout and stderr. The channel closes after the last record.
pub fn follow(client: &Client, run: RunId, [stdout, stderr]: [u64; 2]) -> mpsc::Receiver<Result<LogRecord>> {
    let query =
        LogsQuery { follow: true, stdout_offset: Some(stdout), stderr_offset: Some(stderr), ..LogsQuery::default() };
    let (mut logs, (records, followed)) = (client.logs(&run.to_string(), query), mpsc::channel(1));
    tokio::spawn(async move {
        while let Some(record) = logs.next().await.transpose() {
            if records.send(record).await.is_err() {
                break;
            }
        }
    });
    followed
}

/// Lets the log drop what lies before the offsets that are sent to the result.
pub fn receipts(client: &Client, run: RunId, writer: u64) -> watch::Sender<[u64; 2]> {
    let (client, (noted, mut offsets)) = (client.clone(), watch::channel([0; 2]));
    tokio::spawn(async move {
        let mut told = [0; 2];
        while offsets.changed().await.is_ok() {
            let now = *offsets.borrow_and_update();
            for stream in [Stream::Stdout, Stream::Stderr] {
                let receipt = Receipt { stream, offset: now[stream as usize], writer: Some(writer) };
                if receipt.offset > told[stream as usize] && client.taken_by(&run.to_string(), &receipt).await.is_ok() {
                    told[stream as usize] = receipt.offset;
                }
            }
            tokio::time::sleep(BETWEEN_RECEIPTS).await;
        }
    });
    noted
}

/// Writes what is sent to the channel to this process's stderr. The task ends once the channel is closed and empty.
pub fn errors() -> (mpsc::Sender<Vec<u8>>, JoinHandle<()>) {
    let (errors, mut queue) = mpsc::channel::<Vec<u8>>(16);
    let write = move || {
        while let Some(bytes) = queue.blocking_recv() {
            let _ = caller::streams()[2].map(|stderr| caller::write_all(stderr, &bytes));
        }
    };
    (errors, tokio::task::spawn_blocking(write))
}

/// What became of a write to the agent's stdin.
pub enum Sent {
    Written,
    Closed,
    /// The keeper died with it. Its successor counts the input from `offset`.
    InDoubt {
        offset: u64,
        writer: u64,
    },
}

/// With no bytes, it closes the agent's stdin.
pub async fn send(client: &Client, run: RunId, writer: u64, offset: u64, bytes: Vec<u8>) -> Result<Sent> {
    let (reference, count) = (run.to_string(), bytes.len());
    let query = InputQuery { offset: Some(offset), close: count == 0, writer: Some(writer), wait_ready: None };
    loop {
        return match client.input(&reference, &query, bytes.clone()).await {
            Ok(_) if count > 0 => Ok(Sent::Written),
            Ok(_) => Ok(Sent::Closed),
            Err(error) => match error.code {
                Code::NotRunning => Ok(Sent::Closed),
                // The offset makes it safe to ask again, for as long as the keeper is hung.
                Code::KeeperUnreachable => {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    continue;
                }
                Code::Internal | Code::Invalid => {
                    let claim = client.claim(&reference).await?;
                    Ok(Sent::InDoubt { offset: claim.input_bytes, writer: claim.writer })
                }
                _ => Err(error),
            },
        };
    }
}
