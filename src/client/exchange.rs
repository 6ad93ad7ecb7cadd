//! Sending a request until it has an answer, and reading that answer.

use std::fmt::Display;
use std::sync::PoisonError;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use http::HeaderMap;
use http::response::Parts;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;

use super::local::Approach;
use super::transport::{Passing, Sender, speak};
use super::{Client, Destination, Request, Retry};
use crate::VERSION;
use crate::api::{Code, Error, ErrorBody, Result, header};
use crate::backoff::Backoff;

/// A successful answer whose body is still to be read.
pub(crate) type Response = http::Response<Incoming>;

/// The most tries of a request that is no wait, lest one that kills the daemon go on for ever.
const TRIES: u32 = 32;

/// Why one try gave no answer.
enum Failure {
    /// The connection broke, or the daemon said that it is going away.
    Broken(String),
    Final(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<hyper::Error> for Failure {
    fn from(error: hyper::Error) -> Self {
        Self::Broken(error.to_string())
    }
}

/// The next bytes of a body, or None at its proper end. A broken connection is `daemon_unreachable`.
pub(crate) async fn next_chunk(body: &mut Incoming) -> Result<Option<Bytes>> {
    while let Some(frame) = body.frame().await {
        if let Ok(bytes) = frame.map_err(|error| broken(&error, ""))?.into_data() {
            return Ok(Some(bytes));
        }
    }
    Ok(None)
}

fn broken(why: &dyn Display, advice: &str) -> Error {
    Code::DaemonUnreachable.error(format!("lost the connection to the daemon: {why}{advice}"))
}

/// What to do about a daemon of another version, as the end of a message.
fn version_advice(headers: &HeaderMap) -> String {
    match headers.get(header::VERSION).and_then(|version| version.to_str().ok()) {
        Some(VERSION) => String::new(),
        Some(theirs) => format!(
            "; the daemon is version {theirs} and this client is {VERSION}: run `vigil daemon upgrade` with the \
             newer one, and use that"
        ),
        None => "; what answered is not a vigil daemon".to_owned(),
    }
}

pub(super) fn decode<T: DeserializeOwned>(headers: &HeaderMap, json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|error| {
        Code::Unsupported.error(format!("cannot read the daemon's answer: {error}{}", version_advice(headers)))
    })
}

fn refusal(head: &Parts, body: &[u8]) -> Failure {
    let Ok(ErrorBody { mut error }) = serde_json::from_slice(body) else {
        let message = format!("the request was answered with {}{}", head.status, version_advice(&head.headers));
        return Code::Unsupported.error(message).into();
    };
    if error.code == Code::DaemonUnreachable {
        return Failure::Broken(error.message);
    }
    if ["unknown field", "unknown variant", "route"].iter().any(|sign| error.message.contains(sign)) {
        error.message += &version_advice(&head.headers);
    }
    error.into()
}

impl Client {
    /// Sends `request`, and returns once a successful answer begins. Resuming a broken body is the caller's part.
    pub(crate) async fn send(&self, request: &Request<'_>) -> Result<Response> {
        let client = self.route(request).await?;
        client.persist(request.retry, || client.try_once(request)).await
    }

    /// Sends `request`, and reads the whole answer.
    pub(crate) async fn fetch(&self, request: &Request<'_>) -> Result<http::Response<Bytes>> {
        let client = self.route(request).await?;
        let attempt = || async {
            let (head, body) = client.try_once(request).await?.into_parts();
            Ok(http::Response::from_parts(head, client.with_node(request, body.collect().await?.to_bytes())))
        };
        client.persist(request.retry, attempt).await
    }

    /// Sends `request`, and reads the answer as JSON.
    pub(crate) async fn call<T: DeserializeOwned>(&self, request: Request<'_>) -> Result<T> {
        let answer =
            if request.launches { self.fetch_from_fit_keeper(request).await } else { self.fetch(&request).await }?;
        decode(answer.headers(), answer.body())
    }

    /// Sends `request` as an upgrade to `protocol`, and returns the connection itself.
    pub(crate) async fn upgrade(&self, request: Request<'_>, protocol: &str) -> Result<TokioIo<Upgraded>> {
        let answer = self.send(&request.header("connection", "upgrade")?.header("upgrade", protocol)?).await?;
        hyper::upgrade::on(answer).await.map(TokioIo::new).map_err(|error| broken(&error, ""))
    }

    /// A bare connection to a daemon on this machine.
    pub(crate) async fn dial(&self, approach: Approach) -> Result<UnixStream> {
        match &self.destination {
            Destination::Local(local) => local.reach(approach, self.autostart).await.inspect(|socket| {
                // The kernel gives the pid of a peer outside the namespace as 0.
                let has_pid = socket.peer_cred().is_ok_and(|peer| peer.pid().is_some_and(|pid| pid > 0));
                self.shared.shares_pids.store(has_pid, Ordering::Relaxed);
            }),
            _ => Err(Code::Unsupported.error("descriptors cannot be passed to another machine")),
        }
    }

    /// Whether the daemon that answered last knows this process's children by the same pids.
    pub(crate) fn shares_pids(&self) -> bool {
        self.shared.shares_pids.load(Ordering::Relaxed)
    }

    async fn try_once(&self, request: &Request<'_>) -> Result<Response, Failure> {
        let message = request.to_http()?;
        let mut sender = self.connect(request).await?;
        self.shared.reached.store(true, Ordering::Relaxed);
        let answer = sender.send_request(message).await?;
        if !matches!(self.destination, Destination::Local(_)) {
            self.shared.kept.lock().unwrap_or_else(PoisonError::into_inner).push(sender);
        }
        if answer.status().is_success() || answer.status().is_informational() {
            return Ok(answer);
        }
        let (head, body) = answer.into_parts();
        Err(refusal(&head, &body.collect().await?.to_bytes()))
    }

    async fn connect(&self, request: &Request<'_>) -> Result<Sender> {
        let approach = match request.retry {
            _ if !self.shared.reached.load(Ordering::Relaxed) => Approach::First,
            Retry::Never | Retry::Safe => Approach::Again,
            Retry::Wait | Retry::Follow => Approach::Resume,
        };
        if let Some(sender) = self.take_kept().filter(|_| request.descriptors.is_empty()) {
            return Ok(sender);
        }
        match &self.destination {
            Destination::Remote(host) if request.descriptors.is_empty() => {
                let (answers, requests) = Box::pin(host.reach(approach, self.autostart, request.retry)).await?;
                speak(answers, requests).await
            }
            Destination::Node(node) if request.descriptors.is_empty() => {
                let (answers, requests) = Box::pin(node.reach(approach, request.retry)).await?;
                speak(answers, requests).await
            }
            _ => {
                let (answers, stream) = self.dial(approach).await?.into_split();
                let descriptors = request.descriptors.iter().map(|fd| fd.try_clone_to_owned());
                let descriptors = descriptors
                    .collect::<Result<_, _>>()
                    .map_err(|error| Code::Internal.error(format!("cannot duplicate a descriptor: {error}")))?;
                speak(answers, Passing { stream, descriptors }).await
            }
        }
    }

    fn take_kept(&self) -> Option<Sender> {
        let mut kept = self.shared.kept.lock().unwrap_or_else(PoisonError::into_inner);
        kept.retain(|sender| !sender.is_closed());
        let idle = kept.iter().position(Sender::is_ready)?;
        Some(kept.swap_remove(idle))
    }

    async fn persist<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        retry: Retry,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let (mut backoff, mut tries) = (Backoff::default(), 1);
        loop {
            match (attempt().await, retry) {
                (Ok(answer), _) => return Ok(answer),
                (Err(Failure::Final(error)), _) if error.code == Code::AtCapacity => {
                    // An earlier try may have been carried out, so this refusal is not the request's answer.
                    let resuming = tries > 1 && (retry != Retry::Safe || tries < TRIES);
                    if !resuming && !self.waits_for_room {
                        return Err(error);
                    }
                    backoff.pause().await;
                }
                (Err(Failure::Final(error)), _) => return Err(error),
                (Err(Failure::Broken(why)), Retry::Never) => {
                    return Err(broken(&why, "; the request may have been carried out, so check before you repeat it"));
                }
                (Err(Failure::Broken(why)), Retry::Safe) if tries >= TRIES => return Err(broken(&why, "")),
                (Err(Failure::Broken(_)), _) => backoff.pause().await,
            }
            tries = tries.saturating_add(1);
        }
    }
}
