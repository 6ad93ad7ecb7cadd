//! An agent on tokio, whose stdout is a pipe in its reactor. It answers each prompt with 50 updates that repeat it.

use std::io;
use std::os::fd::AsFd;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    let mut output = pipe::Sender::from_owned_fd(io::stdout().as_fd().try_clone_to_owned()?)?;
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        let request: Value = serde_json::from_str(&line)?;
        let prompt = request["params"]["prompt"][0]["text"].as_str();
        let updates = prompt.into_iter().flat_map(|text| (0..50).map(move |number| format!("{number} {text}")));
        let update = |text| json!({"method": "session/update", "params": {"update": {"content": {"text": text}}}});
        for message in updates.map(update).chain([json!({"id": request["id"], "result": {}})]) {
            output.write_all(format!("{message}\n").as_bytes()).await?;
        }
    }
    Ok(())
}
