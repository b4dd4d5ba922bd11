//! Reads a request's body, whatever content type it claims.

use std::time::Duration;

use axum::{
    body::BodyDataStream,
    extract::Request,
    http::{StatusCode, header},
};
use futures::{StreamExt, TryStreamExt};
use plimsoll_proto::Failure;
use plimsoll_units::Bytes;

use super::error::Error;
use crate::{in_flight::Charge, metrics::count_refusal};

/// Most clients read no answer until they have sent everything, so the rest of a refused body is
/// thrown away for this long.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(30);

/// Grows `charge` as the bytes come, because announcing a length costs a client nothing. They count
/// twice until all have come, since a buffer that grows leaves its smaller copies in the heap.
pub async fn read(
    call: Request,
    limit: Bytes,
    read_timeout: Duration,
    charge: &mut Charge,
) -> Result<Vec<u8>, Error> {
    let (head, body) = call.into_parts();
    let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
    let content_length = header(header::CONTENT_LENGTH).and_then(|length| length.parse().ok());
    let declared = Bytes(content_length.unwrap_or(0));
    let encoding = header(header::CONTENT_ENCODING)
        .unwrap_or_default()
        .to_lowercase();
    let is_compressed = ["gzip", "deflate", "br", "zstd"]
        .iter()
        .any(|name| encoding.contains(name));

    let mut chunks = body.into_data_stream();
    let mut body = Vec::new();
    let refusal = loop {
        if is_compressed {
            let message = "the body is compressed; send it without Content-Encoding";
            break Error::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "unsupported_encoding",
                message,
            );
        }
        if declared.max(Bytes(body.len() as u64)) > limit {
            let message = format!(
                "the body is over the limit of {limit} ({} bytes); send less, or raise \
                 --max-request-size",
                limit.0
            );
            break refuse(Failure::RequestTooLarge(message));
        }
        let Ok(next) = tokio::time::timeout(read_timeout, chunks.try_next()).await else {
            return Err(refuse(Failure::UploadStalled(read_timeout)));
        };
        match next {
            Ok(Some(chunk)) => match charge.add(Bytes(2) * chunk.len()) {
                Ok(()) => body.extend_from_slice(&chunk),
                Err(failure) => break refuse(failure),
            },
            Ok(None) => {
                charge.shrink_to(charge.bytes().saturating_sub(Bytes(body.len() as u64)));
                return Ok(body);
            }
            Err(error) => {
                return Err(Error::new(
                    StatusCode::BAD_REQUEST,
                    "invalid_body",
                    format!("the body broke off: {error}"),
                ));
            }
        }
    };
    discard(chunks);
    Err(refusal)
}

/// Counts a refusal that no request's record will see.
fn refuse(failure: Failure) -> Error {
    count_refusal(&failure);
    failure.into()
}

pub fn discard(mut chunks: BodyDataStream) {
    tokio::spawn(tokio::time::timeout(DISCARD_TIMEOUT, async move {
        while let Some(Ok(_)) = chunks.next().await {}
    }));
}
