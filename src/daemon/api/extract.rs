//! Reading a request's parts, with failures in the API's own form.

use std::sync::{Arc, OnceLock};

use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use http::Uri;
use http::request::Parts;
use http_body_util::BodyExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use utoipa::IntoParams;

use crate::api::{
    Code, Error, HistoryFilter, ItemFilter, OfAgent, Page, Result, RunFilter, StateFilter, TaskFilter, WaitLimit,
    header,
};
use crate::daemon::auth::{Allowed, Caller};
use crate::daemon::removal::Hold;
use crate::daemon::runtime::Runtime;
use crate::daemon::shared::{Daemon, off_thread};
use crate::lifecycle::RunId;
use crate::rules::{prefix, validate};

/// A JSON body. An empty one reads as `{}`, and `Content-Type` does not matter, so `curl -d` just works.
pub struct Body<T>(pub T);

/// A body of more bytes than this takes milliseconds to parse, so that is done on another thread.
const LARGE_BYTES: usize = 256 << 10;

impl<S: Sync, T: DeserializeOwned + Send + 'static> FromRequest<S> for Body<T> {
    type Rejection = Error;

    /// The server has read the body already, within its limits.
    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let bytes = request.into_body().collect().await.map_err(|error| invalid_body(&error))?.to_bytes();
        if bytes.len() > LARGE_BYTES { off_thread(move || parse(&bytes)).await? } else { parse(&bytes) }.map(Self)
    }
}

fn invalid_body(why: &dyn std::fmt::Display) -> Error {
    Code::Invalid.error(format!("the request's body is not valid: {why}"))
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let text = Some(bytes.trim_ascii()).filter(|text| !text.is_empty()).unwrap_or(b"{}");
    // serde would also read an array, field by field.
    if !text.starts_with(b"{") {
        return Err(invalid_body(&"it must be a JSON object"));
    }
    let mut json = serde_json::Deserializer::from_slice(text);
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| invalid_body(&error))?;
    json.end().map(|()| value).map_err(|error| invalid_body(&error))
}

/// A query string.
pub struct Query<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        from_query(&parts.uri).map(Self)
    }
}

/// The query of a list: its own filter, and the page.
pub struct Paged<T>(pub T, pub Page);

pub type Fields = Vec<(String, String)>;

pub fn from_fields<T: DeserializeOwned>(fields: &Fields) -> Result<T> {
    let uri = format!("/?{}", serde_urlencoded::to_string(fields).unwrap_or_default());
    from_query(&uri.parse().map_err(|error| Code::Invalid.error(format!("the query is not valid: {error}")))?)
}

fn from_query<T: DeserializeOwned>(uri: &Uri) -> Result<T> {
    Ok(axum::extract::Query::try_from_uri(uri).map_err(|error| Code::Invalid.error(error.body_text()))?.0)
}

/// Takes the fields with these names out of `fields`.
fn take(fields: &mut Fields, names: &[&str]) -> Fields {
    fields.extract_if(.., |(name, _)| names.contains(&name.as_str())).collect()
}

/// `label` may be repeated, which serde does not take.
fn take_labels(fields: &mut Fields) -> Vec<String> {
    take(fields, &["label"]).into_iter().map(|(_, label)| label).collect()
}

async fn split_page(parts: &mut Parts) -> Result<(Fields, Page)> {
    let Query(mut fields) = Query::<Fields>::from_request_parts(parts, &()).await?;
    let page = from_fields(&take(&mut fields, &["limit", "after"]))?;
    Ok((fields, page))
}

impl<S: Sync> FromRequestParts<S> for Paged<(ItemFilter, OfAgent)> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let (mut fields, page) = split_page(parts).await?;
        let agent = from_fields(&take(&mut fields, &["agent"]))?;
        Ok(Self((from_fields(&fields)?, agent), page))
    }
}

impl<S: Sync> FromRequestParts<S> for Paged<HistoryFilter> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let (mut fields, page) = split_page(parts).await?;
        let label = take_labels(&mut fields);
        Ok(Self(HistoryFilter { label, ..from_fields(&fields)? }, page))
    }
}

impl<S: Sync> FromRequestParts<S> for Paged<(RunFilter, StateFilter)> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let (mut fields, page) = split_page(parts).await?;
        let mut filter = RunFilter { label: take_labels(&mut fields), ..RunFilter::default() };
        let states = from_fields(&take(&mut fields, &["state", "activity"]))?;
        for (name, value) in fields {
            let flag = || {
                value.parse().map_err(|_| Code::Invalid.error(format!("{name} must be true or false, not {value:?}")))
            };
            match name.as_str() {
                "live" => filter.live = flag()?,
                "all" => filter.all = flag()?,
                _ => {
                    let known = "`live`, `all`, `label`, `state`, `activity`, `limit` or `after`";
                    return Err(Code::Invalid.error(format!("unknown field `{name}` in the query, expected {known}")));
                }
            }
        }
        Ok(Self((filter, states), page))
    }
}

impl<S: Sync> FromRequestParts<S> for Paged<TaskFilter> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let (fields, page) = split_page(parts).await?;
        let (labels, rest): (Fields, _) = fields.into_iter().partition(|(name, _)| name == "label");
        Ok(Self(
            TaskFilter { label: labels.into_iter().map(|(_, label)| label).collect(), ..from_fields(&rest)? },
            page,
        ))
    }
}

/// The query of a wait: what it is for, and how long it may last.
pub struct Limited<T>(pub T, pub WaitLimit);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Limited<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let Query(fields) = Query::<Fields>::from_request_parts(parts, &()).await?;
        let (limit, rest): (Fields, _) = fields.into_iter().partition(|(name, _)| name == "timeout");
        Ok(Self(from_fields(&rest)?, from_fields(&limit)?))
    }
}

async fn segment(parts: &mut Parts) -> Result<String> {
    Path::from_request_parts(parts, &())
        .await
        .map(|Path(segment)| segment)
        .map_err(|error| Code::Invalid.error(error.body_text()))
}

/// The `{ref}` of a route, with who asks.
#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Ref {
    /// An agent's name, which means its latest run; a run's id, or a start of it that no other has; or `@self`, the run that the caller is in.
    #[param(rename = "ref")]
    reference: String,
    #[param(ignore, value_type = String)]
    pub caller: Caller,
    #[param(ignore, value_type = String)]
    hold: OnceLock<Hold>,
}

impl Ref {
    pub fn text(&self) -> &str {
        &self.reference
    }

    /// The run is not deleted at its end before this request is answered.
    pub fn find(&self, runtime: &Runtime) -> Result<RunId> {
        let id = runtime.resolve(&self.reference, &self.caller)?;
        self.hold.get_or_init(|| runtime.runs.removals.hold(id));
        Ok(id)
    }
}

impl<S: Sync> FromRequestParts<S> for Ref {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let reference = match parts.extensions.get() {
            Some(Allowed(id)) => id.to_string(),
            None => segment(parts).await?,
        };
        Ok(Self { reference, caller: Caller::from_request_parts(parts, state).await?, hold: OnceLock::new() })
    }
}

/// The `{id}` of an item's route.
#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
pub struct ItemId {
    /// The item's id, or a start of it that no other has.
    pub id: String,
}

impl FromRequestParts<Arc<Daemon>> for ItemId {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, daemon: &Arc<Daemon>) -> Result<Self> {
        let given = segment(parts).await?;
        let within =
            |first: &str, last: &str| daemon.peek(|runtime| runtime.commits.store.item_ids_within(first, last));
        Ok(Self { id: prefix::complete(&given, "i_", within)?.unwrap_or(given) })
    }
}

/// The `{ref}` of a task's route.
#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
pub struct TaskRef {
    /// The task's name or id.
    #[param(rename = "ref")]
    pub reference: String,
}

impl<S: Sync> FromRequestParts<S> for TaskRef {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Ok(Self { reference: segment(parts).await? })
    }
}

/// The `{name}` of a queue's route.
#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
pub struct QueueName {
    /// The queue's name.
    pub name: String,
}

impl<S: Sync> FromRequestParts<S> for QueueName {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Ok(Self { name: segment(parts).await? })
    }
}

/// The `Idempotency-Key` header.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Header)]
pub struct Idempotency {
    /// A request with a key that was used before returns the run that the first one made. The answer then has the
    /// header `Vigil-Replay`: `same`, or `different` if the two requests differ.
    #[serde(rename = "Idempotency-Key")]
    #[param(nullable = false)]
    pub key: Option<String>,
}

impl<S: Sync> FromRequestParts<S> for Idempotency {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let key = parts.headers.get(header::IDEMPOTENCY_KEY).map(|key| std::str::from_utf8(key.as_bytes())).transpose();
        let key = key.map_err(|_| Code::Invalid.error("the Idempotency-Key is not UTF-8"))?;
        key.iter().try_for_each(|key| validate::key("the Idempotency-Key", key))?;
        Ok(Self { key: key.map(str::to_owned) })
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        parts.extensions.get().cloned().ok_or_else(|| Code::Forbidden.error("the caller is not known"))
    }
}
