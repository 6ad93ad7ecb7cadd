//! The HTTP routes. The OpenAPI document is generated from the same declarations.

mod apply;
pub(super) mod control;
mod cursor;
mod daemon;
mod events;
pub mod extract;
mod inheritance;
mod items;
mod labels;
mod launch;
mod lists;
mod openapi;
mod queues;
mod runs;
mod selection;
mod sessions;
mod streams;
mod tasks;
mod wrap;

use std::fmt::Display;
use std::sync::Arc;

use axum::Router;
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use http::{Method, StatusCode, Uri};
use tokio::time::Instant;
use utoipa_axum::router::OpenApiRouter;

use super::auth;
use super::shared::Daemon;
use crate::api::{Code, Error, ErrorBody, Result, WaitLimit};

type Routes = OpenApiRouter<Arc<Daemon>>;
type Shared = axum::extract::State<Arc<Daemon>>;

pub fn routes() -> Routes {
    let parts = [
        launch::routes,
        runs::routes,
        lists::routes,
        control::routes,
        streams::routes,
        wrap::routes,
        items::routes,
        tasks::routes,
        queues::routes,
        sessions::routes,
        events::routes,
        cursor::routes,
        labels::routes,
        apply::routes,
        daemon::routes,
        inheritance::routes,
        openapi::routes,
    ];
    parts.into_iter().fold(Routes::new(), |all, part| all.merge(part()))
}

pub fn router(daemon: &Arc<Daemon>) -> Router {
    let guarded = Router::from(routes()).route_layer(from_fn_with_state(daemon.clone(), auth::gate));
    guarded.fallback(no_route).method_not_allowed_fallback(wrong_method).with_state(daemon.clone())
}

/// Does `work` whether or not the client stays for the answer.
async fn to_its_end<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::spawn(work).await.map_err(|error| Code::Internal.error(format!("the request was cut short: {error}")))?
}

/// Gives up on `wait` at the caller's time-out. `subject` is what it waits on.
async fn within<T>(limit: WaitLimit, subject: impl Display, wait: impl Future<Output = Result<T>>) -> Result<T> {
    within_from(Instant::now(), limit, subject, wait).await
}

/// The same for the second part of a wait that `began` earlier.
async fn within_from<T>(
    began: Instant,
    limit: WaitLimit,
    subject: impl Display,
    wait: impl Future<Output = Result<T>>,
) -> Result<T> {
    let Some(timeout) = limit.timeout else { return wait.await };
    let late =
        |_| Code::TimedOut.error(format!("the wait for {subject} timed out after {timeout}, and changed nothing"));
    tokio::time::timeout(timeout.0.saturating_sub(began.elapsed()), wait).await.map_err(late)?
}

async fn no_route(uri: Uri) -> Error {
    Code::NotFound.error(format!("there is no route {}; /v1/openapi.json lists them", uri.path()))
}

async fn wrong_method(method: Method, uri: Uri) -> impl IntoResponse {
    (StatusCode::METHOD_NOT_ALLOWED, Code::Invalid.error(format!("the route {} does not take {method}", uri.path())))
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.code.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        (status, axum::Json(ErrorBody { error: self })).into_response()
    }
}
