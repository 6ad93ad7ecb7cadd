//! Replacing a keeper that was started from a sandbox, a `nice` or a `ulimit`, before it passes that on to a run.

use std::time::Duration;

use bytes::Bytes;

use super::local::{Local, in_thread};
use super::{Client, Destination, Request, Starter};
use crate::api::{Code, Inheritance, Result, header};
use crate::start;

/// How long the daemon may take to leave or to decline, while no other command can start one.
const PATIENCE: Duration = Duration::from_secs(10);

impl Client {
    /// How a run would differ from a command that this process started itself. A missing daemon is not started.
    pub async fn inheritance(&self) -> Result<Inheritance> {
        self.clone().without_autostart().call(Request::get("/v1/daemon/inheritance")).await
    }

    /// As [`Self::fetch`], for a request that launches.
    pub(super) async fn fetch_from_fit_keeper(&self, request: Request<'_>) -> Result<http::Response<Bytes>> {
        if self.autostart && self.home().is_some() {
            match self.fetch(&request.clone().header(header::RENEW, "1")?).await {
                // If this fails, the old keeper launches with a warning, or the missing one is reported.
                Err(error) if error.code == Code::KeeperUnfit => {
                    start::on_demand();
                    let _ = Box::pin(self.renew()).await;
                }
                answer => return answer,
            }
        }
        self.fetch(&request).await
    }

    /// Puts a keeper that this process starts in place of the home's, if the daemon agrees.
    pub(crate) async fn renew(&self) -> Result<()> {
        let Destination::Local(Local::Home(home, starter)) = &self.destination else {
            return Ok(());
        };
        if matches!(starter, Starter::Command) {
            return starter.start(home).await;
        }
        let (home, client) = (home.clone(), self.clone().without_autostart());
        let renewal = in_thread(move || start::Renewal::begin(home)).await?;
        match tokio::time::timeout(PATIENCE, client.fetch(&Request::post("/v1/daemon/retire"))).await {
            Ok(Err(error)) if error.code == Code::DaemonUnreachable => in_thread(move || renewal.finish()).await,
            _ => Ok(()),
        }
    }
}
