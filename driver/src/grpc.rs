//! Which function answers which of Nomad's calls.

use std::future::ready;
use std::sync::Arc;

use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt};
use hyper::body::Incoming;
use prost::Message;
use tokio::sync::mpsc;
use tonic::server::Grpc;
use tonic::{Status, Streaming};
use tonic_prost::ProstCodec;
use tower::service_fn;
use vigil::api::Result;

use crate::driver::Driver;
use crate::messages::{self, AboutTask, Capabilities, CapabilitiesAnswer, PluginInfo, Schema};
use crate::{exec, fingerprint, settings, stats, task};

type Request = http::Request<Incoming>;
type Response = http::Response<tonic::body::Body>;

/// A task's config holds its prompt, which vigil allows 4 MiB of.
const MESSAGE_BYTES: usize = 16 << 20;

/// Where a call that streams puts its answers.
pub struct Answers<T>(mpsc::Sender<Result<T>>);

impl<T> Answers<T> {
    /// When Nomad stops listening the whole call is dropped, so this cannot fail.
    pub async fn send(&self, answer: T) {
        self.0.send(Ok(answer)).await.ok();
    }
}

/// Runs `work` for as long as Nomad reads what it sends.
pub fn streamed<A: Send + 'static, F: Future<Output = Result<()>> + Send + 'static>(
    work: impl FnOnce(Answers<A>) -> F,
) -> BoxStream<'static, Result<A>> {
    let (sender, mut receiver) = mpsc::channel(1);
    let work = work(Answers(sender.clone()));
    // A failure goes through the channel too, so that it follows the answers before it.
    let work = work.then(async move |outcome| {
        if let Err(error) = outcome {
            sender.send(Err(error)).await.ok();
        }
    });
    let answers = stream::poll_fn(move |cx| receiver.poll_recv(cx));
    stream::select(work.into_stream().filter_map(async |()| None), answers).boxed()
}

/// Answers a call with the stream that `work` makes. On the wire, every kind of call has a stream each way.
/// The answer's head is sent as soon as `work` has made the stream.
async fn answer<Q, A, F, S>(
    request: Request,
    work: impl FnOnce(Q, Streaming<Q>) -> F + Clone + Send + 'static,
) -> Response
where
    F: Future<Output = S> + Send,
    Q: Message + Default + 'static,
    A: Message + 'static,
    S: Stream<Item = Result<A>> + Send + 'static,
{
    let service = service_fn(move |request: tonic::Request<Streaming<Q>>| {
        let (work, mut rest) = (work.clone(), request.into_inner());
        async move {
            let first = rest.message().await?.ok_or_else(|| Status::invalid_argument("the call has no request"))?;
            let answers = work(first, rest).await.map(|answer| answer.map_err(|error| Status::unknown(error.message)));
            Ok(tonic::Response::new(answers))
        }
    });
    Grpc::new(ProstCodec::default()).max_decoding_message_size(MESSAGE_BYTES).streaming(service, request).await
}

async fn duplex<Q, A, F>(
    driver: Arc<Driver>,
    request: Request,
    work: impl FnOnce(Arc<Driver>, Q, Streaming<Q>, Answers<A>) -> F + Clone + Send + 'static,
) -> Response
where
    Q: Message + Default + 'static,
    A: Message + 'static,
    F: Future<Output = Result<()>> + Send + 'static,
{
    answer(request, |first, rest| ready(streamed(|answers| work(driver, first, rest, answers)))).await
}

async fn unary<Q, A, F>(
    driver: Arc<Driver>,
    request: Request,
    work: impl FnOnce(Arc<Driver>, Q) -> F + Clone + Send + 'static,
) -> Response
where
    Q: Message + Default + 'static,
    A: Message + 'static,
    F: Future<Output = Result<A>> + Send + 'static,
{
    answer(request, |only, _| ready(stream::once(work(driver, only)))).await
}

/// Holds back the head of the answer, which says nothing of the task, until the agent's main process exits.
/// The head then wakes Nomad while vigil commits the exit, so that Nomad is ready when the status follows.
async fn wait(driver: Arc<Driver>, request: Request) -> Response {
    let work = |task: AboutTask, _| async move {
        let id = task.id.clone();
        let mut answer = Box::pin(stream::once(driver.clone().wait(task)).peekable());
        tokio::select! {
            _ = driver.main_exit(&id) => {}
            _ = answer.as_mut().peek() => {}
        }
        answer
    };
    answer(request, work).await
}

async fn constant<A: Message + Clone + 'static>(driver: Arc<Driver>, request: Request, answer: A) -> Response {
    unary(driver, request, |_, ()| ready(Ok(answer))).await
}

fn identity() -> PluginInfo {
    let (api_versions, version) = (vec!["v0.1.0".to_owned()], format!("v{}", vigil::VERSION));
    PluginInfo { kind: messages::DRIVER_PLUGIN, api_versions, version, name: "vigil".to_owned() }
}

fn capabilities() -> CapabilitiesAnswer {
    let (networks, mounts) = (vec![messages::HOST_NETWORK], messages::NO_MOUNTS);
    CapabilitiesAnswer { capabilities: Some(Capabilities { signals: true, exec: true, networks, mounts }) }
}

pub async fn route(driver: Arc<Driver>, request: Request) -> Response {
    let call = request.uri().path().rsplit('.').next().unwrap_or_default().to_owned();
    match call.as_str() {
        "GRPCController/Shutdown" => unary(driver, request, Driver::dismiss).await,
        "BasePlugin/PluginInfo" => constant(driver, request, identity()).await,
        "BasePlugin/ConfigSchema" => constant(driver, request, Schema::of(settings::SCHEMA)).await,
        "BasePlugin/SetConfig" => unary(driver, request, Driver::configure).await,
        "Driver/TaskConfigSchema" => constant(driver, request, Schema::of(task::SCHEMA)).await,
        "Driver/Capabilities" => constant(driver, request, capabilities()).await,
        "Driver/Fingerprint" => duplex(driver, request, |driver, (), _, to| fingerprint::report(driver, to)).await,
        "Driver/StartTask" => unary(driver, request, Driver::start).await,
        "Driver/RecoverTask" => unary(driver, request, Driver::recover).await,
        "Driver/WaitTask" => wait(driver, request).await,
        "Driver/StopTask" => unary(driver, request, Driver::stop).await,
        "Driver/DestroyTask" => unary(driver, request, Driver::destroy).await,
        "Driver/SignalTask" => unary(driver, request, Driver::signal).await,
        "Driver/InspectTask" => unary(driver, request, Driver::inspect).await,
        "Driver/TaskEvents" => duplex(driver, request, |driver, (), _, to| driver.events(to)).await,
        "Driver/TaskStats" => duplex(driver, request, |driver, task, _, to| stats::report(driver, task, to)).await,
        "Driver/ExecTask" => unary(driver, request, exec::whole).await,
        "Driver/ExecTaskStreaming" => duplex(driver, request, exec::streaming).await,
        _ => Status::unimplemented(call).into_http(),
    }
}
