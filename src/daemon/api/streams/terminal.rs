//! Looking at a run's terminal, and joining it.

use std::sync::Arc;

use axum::extract::State;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use http::StatusCode;
use http::header::{CONNECTION, UPGRADE};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use super::nesting::Nesting;
use super::source::Source;
use crate::api::{ATTACH_PROTOCOL, AttachQuery, Capture, CaptureQuery, Code, Result, TtySize};
use crate::daemon::api::Shared;
use crate::daemon::api::extract::{Query, Ref};
use crate::daemon::server::Connection;
use crate::daemon::shared::off_thread;
use crate::diagnostics::contain;
use crate::protocol::keeper::{Reply, Request};
use crate::screen::{self, steps};

fn check_terminal(source: &Source) -> Result<TtySize> {
    let message = || format!("{} has no terminal; launch it with -t, or read it with `vigil logs`", source.name);
    source.terminal.ok_or_else(|| Code::Unsupported.error(message()))
}

/// Read what a run's terminal shows, or showed last.
#[utoipa::path(get, path = "/v1/runs/{ref}/capture", tag = "streams", params(Ref, CaptureQuery),
    responses((status = 200, description = "The screen", body = Capture)))]
pub async fn capture(
    State(daemon): Shared,
    target: Ref,
    Query(CaptureQuery { formatted, history }): Query<CaptureQuery>,
) -> Result<Json<Capture>> {
    let source = Source::open(daemon, &target).await?;
    let size = check_terminal(&source)?;
    match source.ask(|call| Request::Capture { call, run: source.id, formatted, history }).await? {
        Reply::Screen { text } => return Ok(Json(Capture { text })),
        Reply::Refused { reason } if source.is_live() => {
            return Err(Code::Internal.error(format!("cannot capture the screen of {}: {reason}", source.name)));
        }
        _ => {}
    }
    let (dir, scrollback) = (source.dir.clone(), source.scrollback);
    let last = move || {
        let screen = screen::last_screen(&dir, size, scrollback)?;
        Ok(steps::finish(screen.capture(formatted, history as usize)))
    };
    let failed = || Code::Internal.error(format!("the emulator failed on the log of {}", source.name));
    let text = off_thread(|| contain(last)).await?.ok_or_else(failed)?;
    Ok(Json(Capture { text: text.map_err(|error| source.unusable(&error))? }))
}

/// Join a run's terminal, with the header `Upgrade: vigil-terminal`.
///
/// The server then sends what to write to a terminal, beginning with the scrollback and a redraw. After the answer
/// has come, the client sends frames: a kind, a big-endian 16-bit length, and that many bytes. Kind 0 is keys.
/// Kind 1 is the client's rows and columns, 16 bits each. If the connection ends while the run lives, attach again.
#[utoipa::path(post, path = "/v1/runs/{ref}/attach", tag = "streams", params(Ref, AttachQuery),
    responses((status = 101, description = "The connection is now the terminal's")))]
pub async fn attach(
    State(daemon): Shared,
    Extension(nesting): Extension<Nesting>,
    target: Ref,
    Query(AttachQuery { rows, cols, read_only, history }): Query<AttachQuery>,
    mut request: axum::extract::Request,
) -> Result<impl IntoResponse> {
    let size = match (rows, cols) {
        (Some(rows), Some(cols)) => Some(TtySize { rows, cols }.check()?),
        (None, None) => None,
        _ => return Err(Code::Invalid.error("give both rows and cols, or neither")),
    };
    if request.headers().get(UPGRADE).is_none_or(|protocol| protocol != ATTACH_PROTOCOL) {
        return Err(Code::Invalid.error(format!("attaching needs the header `Upgrade: {ATTACH_PROTOCOL}`")));
    }
    let upgrade = hyper::upgrade::on(&mut request);
    target.caller.check_may_wait()?;
    let source = Source::open(daemon, &target).await?;
    check_terminal(&source)?;
    source.until_settled().await?;
    source.daemon.peek(|runtime| runtime.link.check())?;
    if !source.is_live() {
        return Err(source.ended());
    }
    nesting.admit(&target.caller, &source)?;
    tokio::spawn(hand_on(Request::Attach { run: source.id, size, read_only, history }, source, upgrade));
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, ATTACH_PROTOCOL)]))
}

/// Gives the connection to the keeper and closes this end, so that the session does not depend on the daemon.
async fn hand_on(attach: Request, source: Source, upgrade: OnUpgrade) -> Option<()> {
    let parts = upgrade.await.ok()?.downcast::<TokioIo<Connection>>().ok()?;
    // What a client sent before the answer is no longer in the socket, and the rest would begin in mid-frame.
    let socket = parts.read_buf.is_empty().then(|| parts.io.into_inner().into_socket())?.ok()?;
    source.daemon.tell(attach, vec![Arc::new(socket)]);
    Some(())
}
