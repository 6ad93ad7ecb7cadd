//! Who a caller is, and the one gate that every request passes. A route that is not listed here is refused.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use axum::extract::{FromRequestParts, MatchedPath, Request as HttpRequest, State};
use axum::middleware::Next;
use axum::response::Response;
use http::Method;
use http::request::Parts;

use super::api::extract::{ItemId, Query, Ref};
use super::budget::Term;
use super::runtime::Runtime;
use super::shared::Daemon;
use crate::api::{AttachQuery, Code, Error, Result};
use crate::lifecycle::{Identity, RunId};
use crate::linux::cgroup::{group, mount};
use crate::linux::pidfd::Pidfd;
use crate::rules::access::{Request, Scope};
use crate::rules::{Origin, Record};

/// The process that made a connection.
#[derive(Clone, Debug)]
pub enum Peer {
    /// The pidfd shows whether what `/proc` says under the pid is still about this process.
    Process(u32, Arc<Pidfd>),
    /// It is outside the daemon's pid namespace, and so in no run.
    Outside,
    /// It ended before its connection was accepted.
    Gone,
}

#[derive(Clone, Debug)]
pub struct Caller {
    pub peer: Peer,
    /// `Short` if its connection took one of the last descriptors.
    pub term: Term,
}

fn gone() -> Error {
    Code::NotRunning.error("the caller has ended")
}

/// The failure to read about a process: for want of permission, or of resources.
pub fn unreadable(what: &str) -> impl Fn(io::Error) -> Error {
    move |error| {
        let code = if error.kind() == ErrorKind::PermissionDenied { Code::Forbidden } else { Code::AtCapacity };
        code.error(format!("cannot read {what}: {error}"))
    }
}

impl Caller {
    /// The run that it is in, found from its cgroup. A caller that has ended is refused: it may have been a run's,
    /// and taking it for an outsider would leak its subagent.
    pub fn run(&self, runtime: &Runtime) -> Result<Option<RunId>> {
        let (pid, pidfd) = match &self.peer {
            Peer::Process(pid, pidfd) => (*pid, pidfd),
            Peer::Outside => return Ok(None),
            Peer::Gone => return Err(gone()),
        };
        let found = match mount::membership(pid) {
            // `hidepid` hides other users' processes, and those are in no run.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => Ok(None),
            Err(error) if error.kind() == ErrorKind::InvalidFilename => search_runs(runtime, pid),
            Err(error) => Err(unreadable("the caller's cgroup")(error)),
            // The path may pass through runs of other homes too.
            Ok(path) => group::runs_in(&path)
                .find_map(|id| runtime.find_record(id).map(|record| record.map(|_| id)).transpose())
                .transpose(),
        };
        if pidfd.owns_pid() { found } else { Err(gone()) }
    }

    pub fn scope(&self, runtime: &Runtime) -> Result<Scope> {
        // Most hosts have no isolated run, and a caller that has left since it asked is then no obstacle.
        let enclosing = if runtime.runs.tree.has_isolated() { self.run(runtime)? } else { None };
        Ok(Scope::of(&runtime.runs.tree, enclosing))
    }

    /// Its identity and a pidfd of its own, for a run that depends on it.
    pub fn open(&self) -> Result<(Identity, Pidfd)> {
        let (pid, pidfd) = match &self.peer {
            Peer::Process(pid, pidfd) => (*pid, pidfd),
            Peer::Outside => return Err(Code::Invalid.error("the caller has no pid in the daemon's namespace")),
            Peer::Gone => return Err(gone()),
        };
        let found =
            Identity::find(pid).and_then(|found| Ok(found.filter(|_| pidfd.owns_pid()).zip(Some(pidfd.has_ended()?))));
        found.map_err(unreadable("the caller"))?.filter(|(_, ended)| !ended).map(|(found, _)| found).ok_or_else(gone)
    }

    /// None if it has ended, or cannot be seen from here.
    pub fn identity(&self) -> Option<Identity> {
        self.open().ok().map(|(identity, _)| identity)
    }

    /// Its identity, if it is the `vigil exec` that started the run.
    pub fn check_client_of(&self, record: &Record) -> Result<Identity> {
        let same_pid = |client: &Identity| matches!(self.peer, Peer::Process(pid, _) if pid == client.pid);
        match record.client.filter(|client| record.origin == Origin::InPlace && same_pid(client)) {
            Some(client) if self.open()?.0 == client => Ok(client),
            _ => {
                Err(Code::Forbidden
                    .error(format!("only the `vigil exec` that started {} can report on it", record.name)))
            }
        }
    }

    /// Refuses a request that could last for long on a connection that is kept for short ones.
    pub fn check_may_wait(&self) -> Result<()> {
        let why = "the daemon's open files are near their limit, and the rest are kept for requests that do not wait";
        (self.term == Term::Long).then_some(()).ok_or_else(|| Code::AtCapacity.error(why))
    }
}

/// For a process whose cgroup has a path too long for `/proc` to give.
fn search_runs(runtime: &Runtime, pid: u32) -> Result<Option<RunId>> {
    for record in runtime.runs.tree.live_records() {
        let pids = runtime.runs.group(record.id).map(|group| group.own_pids()).transpose();
        if pids.map_err(unreadable("the runs' cgroups"))?.is_some_and(|pids| pids.contains(&pid)) {
            return Ok(Some(record.id));
        }
    }
    Ok(None)
}

/// Asks the rules about a request on `target`, which is None for the top level.
pub fn allow(
    runtime: &Runtime,
    scope: &Scope,
    target: Option<RunId>,
    request: fn(&[Record]) -> Request<'_>,
) -> Result<()> {
    let (mut lineage, mut next) = (Vec::new(), target.filter(|_| *scope != Scope::Host));
    while let Some(record) = next.map(|id| runtime.find_record(id)).transpose()?.flatten() {
        next = record.parent;
        lineage.push(record.into_owned());
    }
    scope.allow(request(&lineage))
}

/// What a route does, as far as permission goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Need {
    Read,
    /// It changes the run in its path.
    Run,
    /// It changes that run, and its agent's latest.
    Agent,
    /// It changes the run, unless it only looks on.
    Attach,
    /// It changes the item in its path.
    Item,
    Answer,
    /// It is decided with its body, in [`Runtime::launch`].
    Launch,
    Manage,
}

fn need(method: &Method, route: &str) -> Option<Need> {
    let method = if method == Method::HEAD { "GET" } else { method.as_str() };
    let parts = ["/v1/runs/{ref}", "/v1/items/{id}"].map(|prefix| route.strip_prefix(prefix));
    Some(match (method, parts, route) {
        ("GET", [Some("" | "/history" | "/wait" | "/output" | "/logs" | "/capture"), _], _)
        | ("GET", [_, Some("" | "/wait")], _)
        | ("GET", _, "/v1/runs" | "/v1/items" | "/v1/events" | "/v1/daemon" | "/v1/openapi.json" | "/metrics") => {
            Need::Read
        }
        ("POST", [Some("/stop" | "/kill" | "/pause" | "/resume" | "/heartbeat" | "/process" | "/items"), _], _)
        | ("POST", [Some("/input" | "/send" | "/claim" | "/wrap" | "/output/taken"), _], _)
        | ("POST", [Some("/session" | "/hibernate"), _], _)
        | ("DELETE", [Some("" | "/output"), _], _) => Need::Run,
        ("POST", [Some("/start" | "/restart" | "/archive" | "/labels"), _], _) => Need::Agent,
        ("POST", [Some("/attach"), _], _) => Need::Attach,
        ("POST", [_, Some("/begin" | "/end")], _) => Need::Item,
        ("POST", [_, Some("/allow" | "/deny")], _) => Need::Answer,
        ("POST", _, "/v1/runs" | "/v1/commands") => Need::Launch,
        ("GET", _, "/v1/tasks" | "/v1/tasks/{ref}" | "/v1/tasks/{ref}/wait")
        | ("GET", _, "/v1/queues" | "/v1/queues/{name}" | "/v1/queues/{name}/wait") => Need::Read,
        ("POST", _, "/v1/tasks") => Need::Launch,
        ("POST", _, "/v1/tasks/{ref}/cancel" | "/v1/tasks/{ref}/retry")
        | ("POST", _, "/v1/queues/{name}/cancel" | "/v1/queues/{name}/retry" | "/v1/queues/{name}/clear")
        | ("POST" | "DELETE", _, "/v1/queues/{name}") => Need::Manage,
        ("GET", _, "/v1/daemon/inheritance" | "/v1/history" | "/v1/events/cursor") => Need::Read,
        ("POST", _, "/v1/daemon/retire") => Need::Manage,
        ("POST", _, "/v1/tracked" | "/v1/apply" | "/v1/prune" | "/v1/daemon/stop" | "/v1/daemon/upgrade") => {
            Need::Manage
        }
        _ => return None,
    })
}

/// The run that a request was allowed for. Its name may come to mean another before the request is carried out.
#[derive(Clone, Copy)]
pub struct Allowed(pub RunId);

pub async fn gate(State(daemon): State<Arc<Daemon>>, request: HttpRequest, next: Next) -> Result<Response> {
    let (mut parts, body) = request.into_parts();
    let need = parts.extensions.get::<MatchedPath>().and_then(|route| need(&parts.method, route.as_str()));
    match need.ok_or_else(|| Code::Forbidden.error("no rule allows this request"))? {
        Need::Read | Need::Launch => {}
        need => check(&daemon, need, &mut parts).await?,
    }
    Ok(next.run(HttpRequest::from_parts(parts, body)).await)
}

async fn check(daemon: &Arc<Daemon>, need: Need, parts: &mut Parts) -> Result<()> {
    let caller = Caller::from_request_parts(parts, &()).await?;
    let scope = daemon.peek(|runtime| caller.scope(runtime))?;
    match need {
        _ if scope == Scope::Host => Ok(()),
        Need::Read | Need::Launch => scope.allow(Request::Read),
        Need::Answer => scope.allow(Request::Answer),
        Need::Manage => scope.allow(Request::Manage),
        Need::Attach if Query::<AttachQuery>::from_request_parts(parts, &()).await?.0.read_only => {
            scope.allow(Request::Read)
        }
        Need::Item => {
            let ItemId { id } = ItemId::from_request_parts(parts, daemon).await?;
            daemon.peek(|runtime| {
                allow(runtime, &scope, Some(runtime.commits.run_of_item(&id)?), |run| Request::Change(run))
            })
        }
        Need::Run | Need::Agent | Need::Attach => {
            let target = Ref::from_request_parts(parts, &()).await?;
            let id = daemon.peek(|runtime| {
                let id = target.find(runtime)?;
                if need == Need::Agent {
                    allow(runtime, &scope, runtime.latest_run(&runtime.record(id)?.name)?, |run| Request::Change(run))?;
                }
                allow(runtime, &scope, Some(id), |run| Request::Change(run)).map(|()| id)
            })?;
            parts.extensions.insert(Allowed(id));
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_route_has_a_rule_and_nothing_else_has() {
        for (route, item) in crate::daemon::api::routes().into_openapi().paths.paths {
            for (method, served) in [(Method::GET, item.get), (Method::POST, item.post), (Method::DELETE, item.delete)]
            {
                assert_eq!(need(&method, &route).is_some(), served.is_some(), "{method} {route}");
            }
        }
        assert_eq!(need(&Method::GET, "/v1/runs/{ref}/new"), None);
    }
}
