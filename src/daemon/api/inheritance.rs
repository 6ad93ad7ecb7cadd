//! The routes about what runs inherit from the keeper, and about replacing a keeper that spoils them.

use axum::Json;
use axum::extract::{FromRequestParts, State};
use http::request::Parts;
use utoipa_axum::routes;

use super::{Routes, Shared};
use crate::api::{Code, Error, Inheritance, Result, header};
use crate::daemon::auth::Caller;
use crate::daemon::shared::Daemon;
use crate::rules::inheritance::Examined;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(inheritance)).routes(routes!(retire))
}

/// Whether the client has said that it would replace an unfit keeper.
pub struct WouldRenew(bool);

impl<S: Sync> FromRequestParts<S> for WouldRenew {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Ok(Self(parts.headers.contains_key(header::RENEW)))
    }
}

impl WouldRenew {
    /// Reads whoever asks for a launch, and sends it back if it can have a better keeper first.
    pub async fn examine(self, daemon: &Daemon, caller: &Caller) -> Result<Examined> {
        let examined = daemon.command(|runtime| {
            let examined = runtime.examine(caller)?;
            if self.0 && runtime.may_retire() && runtime.inheritance(&examined)?.replaceable {
                return Err(
                    Code::KeeperUnfit.error("the keeper would spoil this run; `vigil daemon start` replaces it")
                );
            }
            Ok(examined)
        });
        examined.await
    }
}

/// Read how a run would differ from a command that the caller started itself.
#[utoipa::path(get, path = "/v1/daemon/inheritance", tag = "daemon",
    responses((status = 200, description = "The differences", body = Inheritance)))]
async fn inheritance(State(daemon): Shared, caller: Caller) -> Result<Json<Inheritance>> {
    daemon
        .command(|runtime| runtime.examine(&caller).and_then(|examined| runtime.inheritance(&examined)))
        .await
        .map(Json)
}

/// End the daemon and the keeper if they are `replaceable` for this caller, which is then to start new ones.
///
/// On success the connection closes with no answer.
#[utoipa::path(post, path = "/v1/daemon/retire", tag = "daemon",
    responses((status = 200, description = "They stay", body = Inheritance)))]
async fn retire(State(daemon): Shared, caller: Caller) -> Result<Json<Inheritance>> {
    let stayed = daemon.command(|runtime| {
        let examined = runtime.examine(&caller)?;
        let found = runtime.inheritance(&examined)?;
        if found.replaceable {
            runtime.commit()?;
            tracing::info!(why = found.warnings.join(" "), "making way for a new keeper and daemon");
            runtime.closing = true;
            runtime.depart();
            // No other request gets a turn, and the socket stays. So every client goes on as after a crash.
            std::process::exit(0);
        }
        Ok(Json(found))
    });
    stayed.await
}
