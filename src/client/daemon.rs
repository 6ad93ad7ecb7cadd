//! Requests about the daemon itself. None of them starts one.

use super::{Client, Request};
use crate::api::{Result, Shutdown, Status, Upgrade};

impl Client {
    /// The daemon's status. A missing daemon is not started.
    pub async fn status(&self) -> Result<Status> {
        self.clone().without_autostart().call(Request::get("/v1/daemon")).await
    }

    /// Has the daemon exit, which it does after it has answered.
    pub async fn stop_daemon(&self, shutdown: &Shutdown) -> Result<Status> {
        self.clone().without_autostart().call(Request::post("/v1/daemon/stop").json(shutdown)?).await
    }

    /// Moves the daemon and the keeper to another binary.
    pub async fn upgrade_daemon(&self, upgrade: &Upgrade) -> Result<Status> {
        self.clone().without_autostart().call(Request::post("/v1/daemon/upgrade").json(upgrade)?).await
    }
}
