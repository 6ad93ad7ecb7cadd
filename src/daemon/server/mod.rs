//! Accepting connections and serving HTTP on them.

mod body;
mod connection;
mod users;

use std::convert::Infallible;
use std::io;
use std::os::unix::net;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::response::{IntoResponse, Response};
use http::{HeaderValue, Request};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nix::unistd::Uid;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::task::yield_now;
use tokio::time::timeout;

pub use self::connection::{Connection, Passed};
pub use self::users::Users;
use super::auth::{self, Caller, Peer};
use super::budget::{Budget, Descriptors, Lease, Term};
use super::shared::Daemon;
use crate::api::limits::CONNECTIONS;
use crate::api::{Code, Error, Result, header};
use crate::backoff::Backoff;
use crate::linux::{socket, systemd};

/// How long a stopping daemon lets answers drain, and how long a client that will be refused may take to ask.
const LINGER: Duration = Duration::from_millis(500);
/// How long a connection that took one of the last descriptors may take to ask.
const SHORT_PATIENCE: Duration = Duration::from_secs(2);
/// How many connections are being refused at one time for lack of room, and how many of users who are not listed.
const REFUSALS: usize = 8;
const STRANGERS: usize = 4;
/// The most that is buffered of one connection's request.
const BUFFER_BYTES: usize = 128 << 10;

pub struct Server {
    daemon: Arc<Daemon>,
    router: Router,
    users: Users,
    descriptors: Descriptors,
    bodies: Budget,
    connections: Arc<Semaphore>,
    refusals: Arc<Semaphore>,
    strangers: Arc<Semaphore>,
    /// Ends the task that accepts on the home's socket.
    superseded: Arc<Notify>,
}

/// A connection's share of the daemon.
struct Room {
    caller: Caller,
    _descriptors: Lease,
    _connection: OwnedSemaphorePermit,
}

pub fn start(daemon: &Arc<Daemon>, users: Users) -> io::Result<Arc<Server>> {
    let [connections, refusals, strangers] = [CONNECTIONS, REFUSALS, STRANGERS].map(Semaphore::new).map(Arc::new);
    let (router, descriptors) = (super::api::router(daemon), daemon.peek(|runtime| runtime.descriptors.clone()));
    let (daemon, bodies) = (daemon.clone(), Budget::default());
    let superseded = Arc::default();
    let server =
        Arc::new(Server { daemon, router, users, descriptors, bodies, connections, refusals, strangers, superseded });
    server.listen(&server.daemon.lock_and_socket.listener())?;
    if let Some(listener) = systemd::listener() {
        tokio::spawn(server.clone().accept(register(listener)?));
    }
    Ok(server)
}

fn register(listener: net::UnixListener) -> io::Result<UnixListener> {
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

impl Server {
    /// Serves on the home's socket, in place of any earlier one.
    pub fn listen(self: &Arc<Self>, listener: &net::UnixListener) -> io::Result<()> {
        let accepting = self.clone().accept(register(listener.try_clone()?)?);
        self.superseded.notify_waiters();
        let superseded = self.superseded.clone().notified_owned();
        tokio::spawn(async {
            tokio::select! {
                biased;
                () = accepting => {}
                () = superseded => {}
            }
        });
        Ok(())
    }

    async fn accept(self: Arc<Self>, listener: UnixListener) {
        let mut backoff = Backoff::default();
        loop {
            let accepted = tokio::select! {
                biased;
                () = self.daemon.left() => return,
                accepted = listener.accept() => accepted,
            };
            match accepted.and_then(|(socket, _)| Ok((socket.peer_cred()?, socket))) {
                Ok((peer, socket)) => {
                    backoff.reset();
                    self.screen(socket, Uid::from_raw(peer.uid()), peer.pid().unwrap_or(0) as u32).await;
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    backoff.pause().await;
                }
            }
            // A flood of connections must not keep an exit waiting.
            yield_now().await;
        }
    }

    /// Every socket that stays open is counted somewhere. Those of users who are not listed have a few slots of
    /// their own, past which a connection is just closed.
    async fn screen(self: &Arc<Self>, socket: UnixStream, uid: Uid, pid: u32) {
        if !self.users.is_stranger(uid) {
            return self.admit(socket, uid, pid).await;
        }
        if let Ok(slot) = self.strangers.clone().try_acquire_owned() {
            let server = self.clone();
            // The user may have been added to a group since the last look-up.
            tokio::spawn(async move {
                match server.users.admit(uid).await {
                    Ok(()) => server.admit(socket, uid, pid).await,
                    Err(error) => refuse(socket, error, slot).await,
                }
            });
        }
    }

    /// Starts a task that serves or refuses the connection.
    async fn admit(self: &Arc<Self>, socket: UnixStream, uid: Uid, pid: u32) {
        let server = self.clone();
        match self.make_room(&socket, pid) {
            Ok(room) => drop(tokio::spawn(async move {
                match server.users.admit(uid).await {
                    Ok(()) => server.serve(socket, &room.caller).await,
                    Err(error) => refuse(socket, error, &room).await,
                }
                drop(room);
            })),
            // While this waits for a slot, further clients wait in the listener's queue, which takes no descriptor.
            Err(error) => drop(tokio::spawn(refuse(socket, error, self.refusals.clone().acquire_owned().await))),
        }
    }

    fn make_room(&self, socket: &UnixStream, pid: u32) -> Result<Room> {
        let full = |_| Code::AtCapacity.error(format!("the daemon has {CONNECTIONS} connections, which is the limit"));
        let _connection = self.connections.clone().try_acquire_owned().map_err(full)?;
        // The socket, and the caller's pidfd.
        let lease = |term| self.descriptors.lease(2, term).map(|lease| (lease, term));
        let (_descriptors, term) = lease(Term::Long).or_else(|_| lease(Term::Short))?;
        let peer = match pid {
            0 => Peer::Outside,
            _ => socket::peer(socket, pid)
                .map_err(auth::unreadable("the caller"))?
                .map_or(Peer::Gone, |pidfd| Peer::Process(pid, Arc::new(pidfd))),
        };
        Ok(Room { caller: Caller { peer, term }, _descriptors, _connection })
    }

    async fn serve(self: &Arc<Self>, socket: UnixStream, caller: &Caller) {
        let passed = Passed::default();
        let io = TokioIo::new(Connection::new(socket, passed.clone(), self.descriptors.clone()));
        let service = service_fn(|mut request: Request<Incoming>| {
            request.extensions_mut().insert(caller.clone());
            request.extensions_mut().insert(passed.clone());
            let (server, passed) = (self.clone(), passed.clone());
            async move {
                let response = server.answer(request).await;
                // A pipe's end that nobody took must not be held open.
                drop(passed.take());
                Ok::<_, Infallible>(response)
            }
        });
        let mut http = http1::Builder::new();
        http.title_case_headers(true).max_buf_size(BUFFER_BYTES);
        if caller.term == Term::Short {
            http.keep_alive(false).timer(TokioTimer::new()).header_read_timeout(SHORT_PATIENCE);
        }
        let served = http.serve_connection(io, service).with_upgrades();
        tokio::pin!(served);
        tokio::select! {
            biased;
            _ = &mut served => return,
            () = self.daemon.left() => served.as_mut().graceful_shutdown(),
        }
        let _ = served.await;
    }

    async fn answer(&self, request: Request<Incoming>) -> Response {
        let mut response = match body::read(request, &self.bodies).await {
            Ok((request, _leases)) => TowerToHyperService::new(self.router.clone()).call(request).await.into_response(),
            Err(error) => error.into_response(),
        };
        if response.status().is_server_error()
            && let Err(error) = self.daemon.until_no_doubt().await
        {
            response = error.into_response();
        }
        // Nothing has run since the handler's last look at the runtime, so this is what it saw. A long list says itself.
        let (seq, epoch) =
            self.daemon.peek(|runtime| (runtime.commits.feed.head(), runtime.commits.feed.epoch().parse()));
        let headers = response.headers_mut();
        headers.entry(header::SEQ).or_insert(seq.into());
        headers.insert(header::VERSION, HeaderValue::from_static(crate::VERSION));
        epoch.map(|epoch| headers.insert(header::EPOCH, epoch)).ok();
        response
    }

    /// Gives the answers that are on their way a moment to get out.
    pub async fn finish(&self) {
        let _ = timeout(LINGER, self.connections.acquire_many(CONNECTIONS as u32)).await;
    }
}

/// Answers the first request with `error`. `_slot` is what counts the socket meanwhile.
async fn refuse(socket: UnixStream, error: Error, _slot: impl Send) {
    let service = service_fn(|_| std::future::ready(Ok::<_, Infallible>(error.clone().into_response())));
    let served = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
    let _ = timeout(LINGER, served).await;
}
