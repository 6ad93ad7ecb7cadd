//! The route that changes a run's labels.

use axum::Json;
use axum::extract::State;
use utoipa_axum::routes;

use super::extract::{Body, Ref};
use super::{Routes, Shared};
use crate::api::{LabelChanges, Result, Run};
use crate::rules::labels;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(relabel))
}

/// Change the labels of a run, live or ended.
///
/// If it is its agent's latest, later runs get the same labels. A request that changes nothing makes no event.
#[utoipa::path(post, path = "/v1/runs/{ref}/labels", tag = "runs", params(Ref), request_body = LabelChanges,
    responses((status = 200, description = "The run", body = Run)))]
async fn relabel(State(daemon): Shared, target: Ref, Body(changes): Body<LabelChanges>) -> Result<Json<Run>> {
    daemon
        .command(|runtime| {
            let id = target.find(runtime)?;
            let labels = labels::changed(&runtime.record(id)?.labels, &changes)?;
            runtime.relabel(id, labels)?;
            runtime.view(id).map(Json)
        })
        .await
}
