//! Sends a response, as JSON or as server-sent events.

use std::{convert::Infallible, time::Duration};

use axum::{
    body::Body,
    http::header,
    response::{
        IntoResponse, Response,
        sse::{Event, KeepAlive, Sse},
    },
};
use futures::{Stream, StreamExt, stream};
use plimsoll_proto::Failure;
use serde::Serialize;

use crate::{
    api::delivery::{PIECE_BYTES, deliver},
    in_flight::Charge,
};

/// Comments at this interval keep proxies from closing a stream that waits or prefills.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

/// `charge` covers the body, and is kept until the client has read it.
pub fn json(
    body: &impl Serialize,
    charge: Charge,
    read_timeout: Duration,
) -> Result<Response, Failure> {
    let bytes = serde_json::to_vec(body).map_err(|error| Failure::Internal(error.to_string()))?;
    Ok(json_bytes(bytes, charge, read_timeout))
}

pub fn json_bytes(bytes: Vec<u8>, charge: Charge, read_timeout: Duration) -> Response {
    let length = bytes.len();
    let mut body = Body::from(bytes);
    if length > PIECE_BYTES {
        let source = tonic::body::Body::new(body);
        body = Body::new(deliver(source, Some(charge), read_timeout));
    }
    let content_type = [(header::CONTENT_TYPE, "application/json")];
    (content_type, [(header::CONTENT_LENGTH, length)], body).into_response()
}

pub fn events(events: impl Stream<Item = Event> + Send + 'static, is_queued: bool) -> Response {
    // Some proxies pass no headers on until the body has begun.
    let first_comment = is_queued.then(|| Event::default().comment("queued"));
    let events = stream::iter(first_comment).chain(events);
    let events = Sse::new(events.map(Ok::<_, Infallible>));
    let events = events.keep_alive(KeepAlive::new().interval(KEEP_ALIVE));
    // nginx must not buffer the events.
    ([("x-accel-buffering", "no")], events).into_response()
}
