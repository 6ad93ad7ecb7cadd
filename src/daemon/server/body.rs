//! Reading requests' bodies within one budget and a deadline.

use std::time::Duration;

use axum::body::Body;
use http::Request;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use tokio::time::{Instant, timeout_at};

use crate::api::limits::{BODIES_BYTES, REQUEST_BYTES};
use crate::api::{Code, Result};
use crate::daemon::budget::{Budget, Lease};

/// A body up to this size may also use the part of the budget that is kept for such, so that a stop gets through.
const SMALL_BYTES: usize = 64 << 10;
const KEPT_FOR_SMALL: usize = 8 << 20;
/// How long a client may send nothing in the middle of a body, and how long the whole may take.
const STALL: Duration = Duration::from_secs(10);
const WHOLE: Duration = Duration::from_secs(60);

/// Reads the body before its route sees the request. The leases are to be held until the request is answered.
///
/// Only a long `input` is left to be passed on as it comes. An answer that overtook any other body would end the
/// connection, under a client that may already be using it again.
pub async fn read(request: Request<Incoming>, budget: &Budget) -> Result<(Request<Body>, Vec<Lease>)> {
    let (head, mut body) = request.into_parts();
    let announced = body.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
    if announced == Some(0)
        || head.uri.path().ends_with("/input") && announced.is_none_or(|length| length > SMALL_BYTES)
    {
        return Ok((Request::from_parts(head, Body::new(body)), Vec::new()));
    }
    let mut leases = vec![lease(budget, announced.unwrap_or(0), announced.unwrap_or(0))?];
    let (mut bytes, deadline) = (Vec::with_capacity(announced.unwrap_or(0)), Instant::now() + WHOLE);
    let late = |_| {
        Code::Invalid
            .error(format!("the request's body must come within {WHOLE:?}, with no pause of {STALL:?} or more"))
    };
    let mut leased = announced.unwrap_or(0);
    while let Some(frame) = timeout_at(deadline.min(Instant::now() + STALL), body.frame()).await.map_err(late)? {
        let frame = frame.map_err(|error| Code::Invalid.error(format!("cannot read the request's body: {error}")))?;
        let data = frame.into_data().unwrap_or_default();
        let length = bytes.len() + data.len();
        if length > leased {
            // A body of no stated length gets its room in doubling steps, as its buffer does.
            let room = length.next_power_of_two();
            leases.push(lease(budget, room - leased, room)?);
            leased = room;
        }
        bytes.extend_from_slice(&data);
    }
    Ok((Request::from_parts(head, bytes.into()), leases))
}

/// `more` bytes for a body that will then have `whole`.
fn lease(budget: &Budget, more: usize, whole: usize) -> Result<Lease> {
    if whole > REQUEST_BYTES {
        return Err(
            Code::TooLarge.error(format!("the request's body is larger than the limit of {REQUEST_BYTES} bytes"))
        );
    }
    budget.lease(more, BODIES_BYTES - if whole > SMALL_BYTES { KEPT_FOR_SMALL } else { 0 }).ok_or_else(|| {
        Code::AtCapacity.error(format!("other requests' bodies are using the daemon's limit of {BODIES_BYTES} bytes"))
    })
}
