//! `/v1/embeddings` as OpenAI has it, and `/v1/rerank` as Cohere, Jina and vLLM have it.

mod embeddings;
mod rerank;

use axum::{
    Extension, Router,
    extract::{Request as Call, State},
    response::{IntoResponse, Response},
    routing::post,
};
use plimsoll_proto::{Failure, v1::PoolingSettings};
use plimsoll_units::Bytes;
use serde::Serialize;

use super::{
    http_api::{Api, ParsedBody},
    json::{Fields, Json},
    rest::{
        error::Error,
        headers::{IGNORED_FIELDS, field_list, with_headers},
        reply,
    },
};
use crate::{access::Caller, in_flight::Charge};

/// Cohere's clients add `/v2/rerank` to their base URL, and those of TEI add `/rerank`.
pub const RERANK_PATHS: [&str; 3] = ["/v1/rerank", "/v2/rerank", "/rerank"];

pub fn routes() -> Router<Api> {
    let mut routes = Router::new().route("/v1/embeddings", post(embed));
    for path in RERANK_PATHS {
        routes = routes.route(path, post(rerank));
    }
    routes
}

async fn embed(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    call: Call,
) -> Result<Response, Error> {
    let parsed = api.read(&caller, call, embeddings::read).await?;
    Ok(answer(parsed, async |request| {
        embeddings::respond(&api, caller, request).await
    })
    .await)
}

async fn rerank(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    call: Call,
) -> Result<Response, Error> {
    let parsed = api.read(&caller, call, rerank::read).await?;
    Ok(answer(parsed, async |request| {
        rerank::respond(&api, caller, request).await
    })
    .await)
}

/// Keeps the body's charge while `respond` runs, and names the fields that had no effect.
async fn answer<T>(
    parsed: Result<ParsedBody<T>, Failure>,
    respond: impl AsyncFnOnce(Result<T, Failure>) -> Result<Response, Failure>,
) -> Response {
    let (request, ignored, _charge) = match parsed {
        Ok(parsed) => (Ok(parsed.value), parsed.ignored, Some(parsed.charge)),
        Err(failure) => (Err(failure), Vec::new(), None),
    };
    let response = respond(request).await;
    let response = response.unwrap_or_else(|failure| Error::from(failure).into_response());
    with_headers(response, [(IGNORED_FIELDS, field_list(&ignored))])
}

fn settings(fields: &mut Fields) -> Result<PoolingSettings, Failure> {
    let truncates = fields.or_default("truncate", Json::flag)?;
    let limit = fields.get("truncate_prompt_tokens", Json::ceiling)?;
    Ok(PoolingSettings {
        truncate_prompt_tokens: limit.or(truncates.then_some(-1)),
        priority: fields.or_default("priority", Json::int)?,
        cache_salt: fields.or_default("cache_salt", Json::text)?,
    })
}

#[derive(Serialize)]
struct Usage {
    prompt_tokens: u32,
    total_tokens: u32,
}

impl Usage {
    fn new(prompt_tokens: u32) -> Self {
        Self {
            prompt_tokens,
            total_tokens: prompt_tokens,
        }
    }
}

/// Millions of numbers take a while to write, so that is done off the threads that move tokens.
async fn reply_with(
    api: &Api,
    body: impl Serialize + Send + 'static,
    charge: Charge,
) -> Result<Response, Failure> {
    let write = move || (serde_json::to_vec(&body), charge);
    let internal = |error: &dyn std::error::Error| Failure::Internal(error.to_string());
    let written = tokio::task::spawn_blocking(write).await;
    let (bytes, mut charge) = written.map_err(|error| internal(&error))?;
    let mut bytes = bytes.map_err(|error| internal(&error))?;
    bytes.shrink_to_fit();
    charge.shrink_to(Bytes(1) * bytes.len());
    Ok(reply::json_bytes(bytes, charge, api.read_timeout()))
}
