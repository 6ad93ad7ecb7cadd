//! Reading a request's parts, with failures in the API's own form.

use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use http::request::Parts;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Body as _;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use utoipa::IntoParams;

use crate::api::limits::REQUEST_BYTES;
use crate::api::{Code, Error, Result, RunFilter, header};
use crate::daemon::caller::Caller;
use crate::daemon::engine::Engine;
use crate::daemon::validate;
use crate::lifecycle::RunId;

/// A JSON body. An empty one reads as `{}`, and `Content-Type` does not matter, so `curl -d` just works.
pub struct Body<T>(pub T);

/// Reads a whole body of at most [`REQUEST_BYTES`]. One that announces more is refused unread.
pub async fn read_body(body: axum::body::Body) -> Result<bytes::Bytes> {
    let too_large =
        || Code::TooLarge.error(format!("the request's body is larger than the limit of {REQUEST_BYTES} bytes"));
    if body.size_hint().lower() > REQUEST_BYTES as u64 {
        return Err(too_large());
    }
    match Limited::new(body, REQUEST_BYTES).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(too_large()),
        Err(error) => Err(Code::Invalid.error(format!("cannot read the request's body: {error}"))),
    }
}

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let bytes = read_body(request.into_body()).await?;
        let text = Some(bytes.trim_ascii()).filter(|text| !text.is_empty()).unwrap_or(b"{}");
        let invalid = |why: String| Code::Invalid.error(format!("the request's body is not valid: {why}"));
        // serde would also read an array, field by field.
        if !text.starts_with(b"{") {
            return Err(invalid("it must be a JSON object".into()));
        }
        let mut json = serde_json::Deserializer::from_slice(text);
        let value = serde_path_to_error::deserialize(&mut json).map_err(|error| invalid(error.to_string()))?;
        json.end().map(|()| Self(value)).map_err(|error| invalid(error.to_string()))
    }
}

/// A query string.
pub struct Query<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let query =
            axum::extract::Query::try_from_uri(&parts.uri).map_err(|error| Code::Invalid.error(error.body_text()))?;
        Ok(Self(query.0))
    }
}

impl<S: Sync> FromRequestParts<S> for RunFilter {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let mut filter = Self::default();
        for (name, value) in Query::<Vec<(String, String)>>::from_request_parts(parts, state).await?.0 {
            let flag = || {
                value.parse().map_err(|_| Code::Invalid.error(format!("{name} must be true or false, not {value:?}")))
            };
            match name.as_str() {
                "live" => filter.live = flag()?,
                "all" => filter.all = flag()?,
                "label" => filter.label.push(value),
                _ => {
                    return Err(Code::Invalid
                        .error(format!("unknown field `{name}` in the query, expected `live`, `all` or `label`")));
                }
            }
        }
        Ok(filter)
    }
}

async fn segment(parts: &mut Parts) -> Result<String> {
    Path::from_request_parts(parts, &())
        .await
        .map(|Path(segment)| segment)
        .map_err(|error| Code::Invalid.error(error.body_text()))
}

/// The `{ref}` of a route, with who asks.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Ref {
    /// An agent's name, which means its latest run; a run's id; or `@self`, the run that the caller is in.
    #[serde(rename = "ref")]
    reference: String,
    #[serde(skip)]
    pub caller: Caller,
}

impl Ref {
    /// The run, for reading.
    pub fn find(&self, engine: &Engine) -> Result<RunId> {
        engine.resolve(&self.reference, self.caller)
    }

    /// The run, for acting on it, which an isolated caller may only do inside its own tree.
    pub fn target(&self, engine: &Engine) -> Result<RunId> {
        let id = self.find(engine)?;
        engine.authorize(self.caller, Some(id)).map(|()| id)
    }
}

impl<S: Sync> FromRequestParts<S> for Ref {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        Ok(Self { reference: segment(parts).await?, caller: Caller::from_request_parts(parts, state).await? })
    }
}

/// The `{id}` of an item's route.
#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
pub struct ItemId {
    /// The item's id.
    pub id: String,
}

impl<S: Sync> FromRequestParts<S> for ItemId {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Ok(Self { id: segment(parts).await? })
    }
}

/// The `Idempotency-Key` header.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Header)]
pub struct Idempotency {
    /// A request with a key that was used before returns the run that the first one made.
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
        Ok(parts.extensions.get().copied().unwrap_or_default())
    }
}
