//! Deleting the claims and environments of launches that can no longer be made.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::Deserialize;
use serde_json::json;
use vigil::api::Result;
use vigil::fleet::nomad::{Nomad, encoded};
use vigil::fleet::{Job, job};

use crate::claims::{Variable, target};
use crate::driver::Driver;

/// Whoever rewrites this variable does the fleet's next pass.
const TURN: &str = "vigil/pruned";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Entry {
    namespace: String,
    path: String,
    modify_index: u64,
    /// In nanoseconds since 1970.
    modify_time: u64,
}

impl Entry {
    fn is_older_than(&self, age: Duration) -> bool {
        UNIX_EPOCH + Duration::from_nanos(self.modify_time) + age <= SystemTime::now()
    }
}

#[derive(Deserialize)]
struct OfJob {
    job: String,
}

pub async fn for_ever(driver: Arc<Driver>) {
    driver.configured.notified().await;
    loop {
        let settings = driver.settings();
        tokio::time::sleep(settings.prune_every()).await;
        if let Err(error) = async { pass(&settings.nomad()?, settings.prune_every()).await }.await {
            crate::warn(format_args!("cannot prune claims: {error}"));
        }
    }
}

async fn take_turn(nomad: &Nomad, period: Duration) -> Result<bool> {
    let turn = target("default", TURN);
    let last = nomad.get::<Entry>(&turn, "when claims were pruned").await?;
    if last.as_ref().is_some_and(|last| !last.is_older_than(period)) {
        return Ok(false);
    }
    let index = last.map_or(0, |last| last.modify_index);
    // Nomad does not count a write that changes nothing.
    let body = json!({ "Items": { "after": index.to_string() } });
    let answer = nomad.call("PUT", &format!("{turn}&cas={index}"), Some(&body)).await?;
    Ok(answer.status != 409 && answer.check("note the pruning").map(|_| true)?)
}

async fn pass(nomad: &Nomad, period: Duration) -> Result<()> {
    if !take_turn(nomad, period).await? {
        return Ok(());
    }
    // An environment is stored just before its job, so a new one may have none yet.
    let entries = nomad.list::<Entry>("/v1/vars?namespace=*&prefix=vigil/", "the claims").await?;
    for entry in entries.iter().filter(|entry| entry.is_older_than(period)) {
        let token = [job::CLAIMS, job::ENVIRONMENTS].into_iter().find_map(|kind| entry.path.strip_prefix(kind));
        if let Some(token) = token
            && let Err(error) = prune(nomad, entry, token).await
        {
            crate::warn(format_args!("cannot prune {}: {error}", entry.path));
        }
    }
    Ok(())
}

async fn prune(nomad: &Nomad, entry: &Entry, token: &str) -> Result<()> {
    let target = target(&entry.namespace, &entry.path);
    let Some(variable) = nomad.get::<Variable<OfJob>>(&target, "the variable").await? else { return Ok(()) };
    let of_job = format!("/v1/job/{}?namespace={}", encoded(&variable.items.job), encoded(&entry.namespace));
    let job = nomad.get::<Job>(&of_job, "its job").await?;
    if job.is_none_or(|job| job.meta.get(job::TOKEN).is_some_and(|latest| latest != token)) {
        nomad.call("DELETE", &format!("{target}&cas={}", variable.modify_index), None).await?.check("delete it")?;
    }
    Ok(())
}
