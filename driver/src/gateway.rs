//! The far end of `--host nomad://`: an exec in a gateway task is joined to the node's vigil, with no process between.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tonic::Streaming;
use vigil::api::{Code, Result};
use vigil::fleet::GREETING;

use crate::grpc::Answers;
use crate::messages::{Chunk, ExecInput, ExecOutput, Exit};
use crate::settings::Settings;

fn output(data: Vec<u8>) -> ExecOutput {
    ExecOutput { stdout: Some(Chunk { data, close: false }), ..ExecOutput::default() }
}

/// Answers as `vigil dial-stdio` does.
pub async fn relay(
    settings: &Settings,
    command: &[String],
    mut input: Streaming<ExecInput>,
    to: &Answers<ExecOutput>,
) -> Result<Exit> {
    if command != ["vigil", "dial-stdio"] {
        return Err(Code::Unsupported.error("a gateway runs no command; use `vigil --host nomad://ADDR`"));
    }
    let socket = settings.socket();
    let dialled = UnixStream::connect(socket).await;
    let failure = dialled
        .as_ref()
        .err()
        .map(|error| Code::DaemonUnreachable.error(format!("no daemon answers on {}: {error}", socket.display())));
    to.send(output(format!("{GREETING}{}\n", serde_json::json!(failure)).into())).await;
    let Ok((mut answers, mut requests)) = dialled.map(UnixStream::into_split) else {
        return Ok(Exit { code: 1, ..Exit::default() });
    };
    let upward = async {
        while let Ok(Some(ExecInput { stdin, .. })) = input.message().await {
            let chunk = stdin.unwrap_or_default();
            // The daemon can refuse a request before it has read it, and that answer must still arrive.
            requests.write_all(&chunk.data).await.ok();
            if chunk.close {
                requests.shutdown().await.ok();
            }
        }
    };
    let downward = async {
        let mut buffer = vec![0; 32 << 10];
        while let Ok(count @ 1..) = answers.read(&mut buffer).await {
            to.send(output(buffer[..count].to_vec())).await;
        }
    };
    tokio::select! {
        () = upward => {}
        () = downward => {}
    }
    Ok(Exit::default())
}
