//! A request that can be sent more than once.

use std::os::fd::BorrowedFd;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST};
use http::{HeaderMap, HeaderValue, Method};
use http_body_util::Full;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::Serialize;

use crate::api::{Code, Result, limits};
use crate::random;

/// What happens when the connection breaks before the answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Retry {
    /// The request fails, since it may have been carried out.
    Never,
    /// It is sent again, if a daemon returns soon or can be started.
    Safe,
    /// It is sent again whenever a daemon returns. One that was stopped on purpose is not started.
    Wait,
    /// As `Wait`, with more patience for another machine that is out of reach.
    Follow,
}

#[derive(Clone, Debug)]
pub(crate) struct Request<'fd> {
    method: Method,
    target: String,
    headers: HeaderMap,
    body: Bytes,
    pub(super) descriptors: Vec<BorrowedFd<'fd>>,
    pub(super) retry: Retry,
    pub(super) launches: bool,
}

/// What a request is about, which on a fleet decides where it goes.
pub(super) enum About<'a> {
    /// A reference, and the route below it.
    Run(String, &'a str),
    Item(String),
    Daemon,
}

const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-');

/// `/v1/runs/{reference}` and then `rest`, such as `"/stop"`.
pub(crate) fn run_path(reference: &str, rest: &str) -> String {
    format!("/v1/runs/{}{rest}", utf8_percent_encode(reference, SEGMENT))
}

/// `/v1/items/{id}` and then `rest`.
pub(crate) fn item_path(id: &str, rest: &str) -> String {
    format!("/v1/items/{}{rest}", utf8_percent_encode(id, SEGMENT))
}

/// `/v1/{collection}/{name}` and then `rest`.
pub(crate) fn path_of(collection: &str, name: &str, rest: &str) -> String {
    format!("/v1/{collection}/{}{rest}", utf8_percent_encode(name, SEGMENT))
}

/// An idempotency key that no other client makes.
pub(crate) fn fresh_key() -> String {
    format!("{:016x}{:016x}", random::bits(), random::bits())
}

fn unwritable(error: impl std::fmt::Display) -> crate::api::Error {
    Code::Invalid.error(format!("cannot write the request: {error}"))
}

impl<'fd> Request<'fd> {
    fn new(method: Method, target: String, retry: Retry) -> Self {
        let headers = HeaderMap::from_iter([(HOST, HeaderValue::from_static("vigil"))]);
        Self { method, target, headers, body: Bytes::new(), descriptors: Vec::new(), retry, launches: false }
    }

    /// A read, which is `Retry::Safe`.
    pub fn get(path: impl Into<String>) -> Self {
        Self::new(Method::GET, path.into(), Retry::Safe)
    }

    /// A change, which is `Retry::Never` unless it is marked otherwise.
    pub fn post(path: impl Into<String>) -> Self {
        Self::new(Method::POST, path.into(), Retry::Never)
    }

    /// A removal, which is `Retry::Never` unless it is marked otherwise.
    pub fn delete(path: impl Into<String>) -> Self {
        Self::new(Method::DELETE, path.into(), Retry::Never)
    }

    pub fn retry(self, retry: Retry) -> Self {
        Self { retry, ..self }
    }

    /// Marks a request that has the keeper launch something.
    pub fn launches(self, launches: bool) -> Self {
        Self { launches, ..self }
    }

    pub fn query(mut self, query: &impl Serialize) -> Result<Self> {
        let query = serde_urlencoded::to_string(query).map_err(unwritable)?;
        if !query.is_empty() {
            self.target = format!("{}{}{query}", self.target, if self.target.contains('?') { '&' } else { '?' });
        }
        Ok(self)
    }

    /// `name` is in lower case.
    pub fn header(mut self, name: &'static str, value: &str) -> Result<Self> {
        let value = value.parse().map_err(|_| unwritable(format_args!("{value:?} cannot be the header {name}")))?;
        self.headers.insert(name, value);
        Ok(self)
    }

    pub fn json(self, body: &impl Serialize) -> Result<Self> {
        let json = serde_json::to_vec(body).map_err(unwritable)?;
        if json.len() > limits::REQUEST_BYTES {
            let (size, limit) = (json.len(), limits::REQUEST_BYTES);
            return Err(Code::TooLarge.error(format!("the request has {size} bytes, and the limit is {limit}")));
        }
        Ok(self.body("application/json", json.into()))
    }

    pub fn bytes(self, body: impl Into<Bytes>) -> Self {
        self.body("application/octet-stream", body.into())
    }

    fn body(mut self, content_type: &'static str, body: Bytes) -> Self {
        self.headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        Self { body, ..self }
    }

    /// Sends these with SCM_RIGHTS, along with the request's first bytes, at each try.
    pub fn descriptors(self, descriptors: &[BorrowedFd<'fd>]) -> Self {
        Self { descriptors: descriptors.to_vec(), ..self }
    }

    pub(super) fn is_about_runs(&self) -> bool {
        self.target.starts_with("/v1/runs")
    }

    pub(super) fn about(&self) -> About<'_> {
        let (path, query) = self.target.split_once('?').unwrap_or((&self.target, ""));
        let decoded = |segment| percent_decode_str(segment).decode_utf8_lossy().into_owned();
        match path.split('/').skip(2).collect::<Vec<_>>()[..] {
            ["runs", reference, ref rest @ ..] => About::Run(decoded(reference), rest.first().unwrap_or(&"")),
            ["items", id, ..] => About::Item(decoded(id)),
            _ => {
                let mut pairs = serde_urlencoded::from_str::<Vec<(String, String)>>(query).into_iter().flatten();
                pairs.find(|(name, _)| name == "run").map_or(About::Daemon, |(_, run)| About::Run(run, ""))
            }
        }
    }

    pub(super) fn to_http(&self) -> Result<http::Request<Full<Bytes>>> {
        let builder = http::Request::builder().method(&self.method).uri(&self.target);
        let mut request = builder.body(Full::new(self.body.clone())).map_err(unwritable)?;
        request.headers_mut().clone_from(&self.headers);
        Ok(request)
    }
}
