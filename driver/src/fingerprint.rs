//! Telling Nomad whether the node's vigil takes work, and which limits it can enforce.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use vigil::api::{Code, Result, Status};
use vigil::client::Client;

use crate::driver::Driver;
use crate::grpc::Answers;
use crate::messages::{self, Attribute, Fingerprint};

/// A daemon that is killed or upgraded is back well within this.
const SILENCE: Duration = Duration::from_secs(10);
/// The times between two looks. A hung daemon gives no sign, so it has to be asked.
const WHILE_HEALTHY: Duration = Duration::from_secs(30);
const WHILE_UNHEALTHY: Duration = Duration::from_secs(1);

fn attributes(status: &Status) -> BTreeMap<String, Attribute> {
    let file = Path::new(&status.cgroup_root.0).join("agents/cgroup.controllers");
    let offered = fs::read_to_string(file).unwrap_or_default();
    let limit = |name| (name, offered.split_whitespace().any(|found| found == name).to_string());
    let attributes = ["memory", "cpu", "pids"].map(limit).into_iter().chain([("version", status.version.clone())]);
    attributes.map(|(name, text)| (format!("driver.vigil.{name}"), Attribute { text: Some(text) })).collect()
}

async fn healthy(client: &Client) -> Result<Status> {
    let silent = |_| Code::DaemonUnreachable.error("vigil's daemon does not answer");
    let status = timeout(SILENCE, client.status()).await.map_err(silent)??;
    match status.storage_error.as_ref().or(status.keeper_error.as_ref()) {
        Some(fault) => Err(Code::Unsupported.error(fault)),
        None => Ok(status),
    }
}

pub async fn report(driver: Arc<Driver>, to: Answers<Fingerprint>) -> Result<()> {
    let (client, mut told) = (driver.settings().vigil(), None);
    loop {
        let status = healthy(&client).await;
        let fingerprint = match &status {
            Ok(status) => {
                Fingerprint { attributes: attributes(status), health: messages::HEALTHY, description: "Healthy".into() }
            }
            Err(error) => {
                Fingerprint { health: messages::UNHEALTHY, description: error.to_string(), ..Fingerprint::default() }
            }
        };
        if told.replace(fingerprint.clone()).as_ref() != Some(&fingerprint) {
            to.send(fingerprint).await;
        }
        sleep(if status.is_ok() { WHILE_HEALTHY } else { WHILE_UNHEALTHY }).await;
    }
}
