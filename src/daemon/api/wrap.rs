//! The route by which `vigil wrap` reports.

use axum::Json;
use axum::extract::State;
use utoipa_axum::routes;

use super::extract::{Body, Ref};
use super::{Routes, Shared};
use crate::api::{Result, Run, WrapReport};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(report_wrap))
}

/// Report what the host of a `vigil wrap` has done.
#[utoipa::path(post, path = "/v1/runs/{ref}/wrap", tag = "runs", params(Ref), request_body = WrapReport,
    responses((status = 200, description = "The run", body = Run)))]
async fn report_wrap(State(daemon): Shared, target: Ref, Body(report): Body<WrapReport>) -> Result<Json<Run>> {
    let run = daemon.command(|runtime| {
        let id = target.find(runtime)?;
        runtime.take_wrap_report(id, report, &target.caller)?;
        runtime.view(id)
    });
    run.await.map(Json)
}
