//! The request that applies a manifest.

use super::{Client, Request};
use crate::api::{Applied, Apply, Result};

impl Client {
    /// Brings a manifest's agents in line with it. One that was cut short can be applied again.
    pub async fn apply(&self, apply: &Apply) -> Result<Applied> {
        self.call(Request::post("/v1/apply").json(apply)?.launches(!apply.dry_run)).await
    }
}
