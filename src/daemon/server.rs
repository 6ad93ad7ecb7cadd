//! Accepting connections and serving HTTP on them.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::response::IntoResponse;
use http::{HeaderValue, Request};
use hyper::body::{Body as _, Incoming};
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use nix::unistd::Uid;
use rustix::process::{Resource, getrlimit};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;

use super::api::extract::read_body;
use super::caller::{Caller, Gate};
use super::connection::{Connection, Parcel};
use super::shared::Daemon;
use crate::api::limits::CONNECTIONS;
use crate::api::{Code, Error, header};
use crate::linux::systemd;

/// How long a stopping daemon lets answers drain, and how long a refused client may take to ask.
const LINGER: Duration = Duration::from_millis(500);
/// The pause after a failed accept, such as at the descriptor limit, which would otherwise spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// A body up to this size is read before its route sees the request.
const SMALL_BODY: u64 = 64 << 10;

#[derive(Clone)]
pub struct Server {
    daemon: Arc<Daemon>,
    router: Router,
    gate: Gate,
    slots: Arc<Semaphore>,
    limit: usize,
}

pub fn start(daemon: &Arc<Daemon>, gate: Gate) -> io::Result<Server> {
    // Clients must not take the descriptors that runs need.
    let limit = getrlimit(Resource::Nofile).current.map_or(CONNECTIONS, |files| CONNECTIONS.min(files as usize / 2));
    let router = super::api::router().with_state(daemon.clone());
    let server = Server { daemon: daemon.clone(), router, gate, slots: Arc::new(Semaphore::new(limit)), limit };
    for listener in [Some(daemon.seat.listener.try_clone()?), systemd::listener()].into_iter().flatten() {
        listener.set_nonblocking(true)?;
        tokio::spawn(server.clone().accept(UnixListener::from_std(listener)?));
    }
    Ok(server)
}

impl Server {
    async fn accept(self, listener: UnixListener) {
        loop {
            let accepted = tokio::select! {
                biased;
                () = self.daemon.left() => return,
                accepted = listener.accept() => accepted,
            };
            match accepted {
                Ok((socket, _)) => drop(tokio::spawn(self.clone().admit(socket))),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    async fn admit(self, socket: UnixStream) {
        let Ok(peer) = socket.peer_cred() else {
            return;
        };
        let full = |_| Code::AtCapacity.error(format!("the daemon has {} connections, which is the limit", self.limit));
        let slot = self.gate.admit(Uid::from_raw(peer.uid())).and_then(|()| self.slots.try_acquire().map_err(full));
        match slot {
            Ok(_slot) => self.serve(socket, Caller { pid: peer.pid().unwrap_or(0) as u32 }).await,
            Err(error) => drop(tokio::time::timeout(LINGER, refuse(socket, error)).await),
        }
    }

    async fn serve(&self, socket: UnixStream, caller: Caller) {
        let parcel = Parcel::default();
        let io = TokioIo::new(Connection::new(socket, parcel.clone()));
        let (routes, daemon) = (TowerToHyperService::new(self.router.clone()), self.daemon.clone());
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(caller);
            request.extensions_mut().insert(parcel.clone());
            let (routes, daemon, parcel) = (routes.clone(), daemon.clone(), parcel.clone());
            async move {
                let mut response = match with_small_body_read(request).await {
                    Ok(request) => routes.call(request).await?,
                    Err(error) => error.into_response(),
                };
                // A pipe's end that nobody took must not be held open.
                drop(parcel.take());
                // Nothing has run since the handler's last look at the engine, so this is exactly what it saw.
                let (seq, epoch) =
                    daemon.now(|engine| (engine.feed.head(), HeaderValue::from_str(engine.feed.epoch())));
                let headers = response.headers_mut();
                headers.insert(header::SEQ, seq.into());
                headers.insert(header::VERSION, HeaderValue::from_static(crate::VERSION));
                epoch.map(|epoch| headers.insert(header::EPOCH, epoch)).ok();
                Ok::<_, Infallible>(response)
            }
        });
        let served = hyper::server::conn::http1::Builder::new()
            .title_case_headers(true)
            .serve_connection(io, service)
            .with_upgrades();
        tokio::pin!(served);
        tokio::select! {
            biased;
            _ = &mut served => return,
            () = self.daemon.left() => served.as_mut().graceful_shutdown(),
        }
        let _ = served.await;
    }

    /// Gives the answers that are on their way a moment to get out.
    pub async fn finish(self) {
        let _ = tokio::time::timeout(LINGER, self.slots.acquire_many(self.limit as u32)).await;
    }
}

/// An answer that overtakes its request's body ends the connection, under a client that may already be using it again.
async fn with_small_body_read(request: Request<Incoming>) -> Result<Request<Body>, Error> {
    let (head, mut body) = request.map(Body::new).into_parts();
    if body.size_hint().exact().is_some_and(|length| (1..=SMALL_BODY).contains(&length)) {
        body = read_body(body).await?.into();
    }
    Ok(Request::from_parts(head, body))
}

async fn refuse(socket: UnixStream, error: Error) {
    let service = service_fn(|_| std::future::ready(Ok::<_, Infallible>(error.clone().into_response())));
    let _ = hyper::server::conn::http1::Builder::new()
        .keep_alive(false)
        .serve_connection(TokioIo::new(socket), service)
        .await;
}
