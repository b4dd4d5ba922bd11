//! OpenAI's HTTP API.

mod body;
mod data_url;
mod error;
mod logprobs;
mod request;
mod response;

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Json, Router,
    extract::{Path, Request, State},
    http::{HeaderName, HeaderValue, Uri, header},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use plimsoll_proto::{Failure, REQUEST_ID, v1::ModelStatus};
use plimsoll_units::Bytes;
use serde_json::{Value, json};
use tokio::time::timeout;
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use self::request::{Endpoint, Options};
pub use self::{
    body::discard,
    error::{Error, no_such_route},
};
use super::{chunks::Chunks, json};
use crate::{
    access::Caller,
    in_flight::Charge,
    request::{Lane, footprint::JsonShape},
    scheduler::Scheduler,
};

const IGNORED_FIELDS: HeaderName = HeaderName::from_static("x-plimsoll-ignored-fields");
const MAX_TOKENS: HeaderName = HeaderName::from_static("x-plimsoll-max-tokens");
const WARNING: HeaderName = HeaderName::from_static("x-plimsoll-warning");
/// A stream's headers wait this long for a worker, so that a quick failure has its own status.
/// After that they are sent anyway, because proxies close a connection that stays silent.
const MAX_HEADER_DELAY: Duration = Duration::from_secs(3);
/// Proxies allow about 4 KiB for all of a response's headers.
const MAX_HEADER_BYTES: usize = 2000;
const NOT_IN_A_NAME: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'_')
    .remove(b'-')
    .remove(b'.')
    .remove(b'[')
    .remove(b']');

#[derive(Clone)]
struct Api {
    scheduler: Arc<Scheduler>,
    max_request: Bytes,
    started: i64,
}

pub fn routes(scheduler: Arc<Scheduler>, max_request: Bytes) -> Router {
    let endpoint = |which| {
        post(
            move |State(api): State<Api>, Extension(caller), call: Request| {
                api.generate(which, caller, call)
            },
        )
    };
    Router::new()
        .route("/v1/completions", endpoint(Endpoint::Text))
        .route("/v1/chat/completions", endpoint(Endpoint::Chat))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .method_not_allowed_fallback(error::no_such_method)
        .with_state(Api {
            scheduler,
            max_request,
            started: chrono::Utc::now().timestamp(),
        })
}

pub fn with_cors(routes: Router, origins: Vec<HeaderValue>) -> Router {
    if origins.is_empty() {
        return routes;
    }
    let allowed = if origins.iter().any(|origin| origin == "*") {
        AllowOrigin::any()
    } else {
        origins.into()
    };
    let cors = CorsLayer::new()
        .allow_origin(allowed)
        .allow_methods(AllowMethods::mirror_request())
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([
            IGNORED_FIELDS,
            MAX_TOKENS,
            WARNING,
            header::RETRY_AFTER,
            HeaderName::from_static(REQUEST_ID),
        ])
        .max_age(Duration::from_secs(600));
    routes.layer(cors)
}

/// Reads `*`, or an origin as a browser would send it.
pub fn cors_origin(text: &str) -> Result<HeaderValue, String> {
    let origin = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let is_origin = origin
        .parse()
        .is_ok_and(|uri: Uri| uri.scheme().is_some() && uri.path() == "/" && !origin.contains('*'));
    let usual_port = if origin.starts_with("https:") {
        ":443"
    } else {
        ":80"
    };
    let without_port = origin.strip_suffix(usual_port).unwrap_or(&origin);
    match without_port.parse() {
        Ok(header) if is_origin || origin == "*" => Ok(header),
        _ => Err(format!(
            "{text:?} is not an origin; write one like https://app.example.com, or *"
        )),
    }
}

impl Api {
    async fn generate(
        self,
        endpoint: Endpoint,
        mut caller: Caller,
        call: Request,
    ) -> Result<Response, Error> {
        let scheduler = &self.scheduler;
        let read_timeout = scheduler.stream_limits.read_timeout;
        let id = endpoint.new_response_id();
        caller.response_id = Some(id.clone());

        let mut charge = scheduler.in_flight.for_input(&caller);
        let body = body::read(call, self.max_request, read_timeout, &mut charge).await?;
        let lane = Lane::for_text(body.len());
        let work = move || parse(endpoint, body, charge);
        let (request, options, ignored, charge) =
            match scheduler.threads.run(caller.tenant.id, lane, work).await {
                Ok(parsed) => (
                    Ok(parsed.request),
                    parsed.options,
                    parsed.ignored,
                    Some(parsed.charge),
                ),
                Err(failure) => (Err(failure), Options::default(), Vec::new(), None),
            };

        let answer = async {
            let generation = scheduler.generate(caller, request, None).await;
            drop(charge);
            let mut chunks = Chunks::new(generation?);
            if !options.stream {
                chunks.start().await?;
            } else if let Ok(started) = timeout(MAX_HEADER_DELAY, chunks.start()).await {
                started?;
            }
            let max_tokens = chunks.max_tokens.map(|tokens| tokens.0.to_string());
            let facts = [
                (MAX_TOKENS, max_tokens.unwrap_or_default()),
                (WARNING, chunks.request().format.warnings.join("; ")),
            ];
            let response = if options.stream {
                response::streamed(endpoint, id, chunks, options.include_usage)
            } else {
                response::whole(endpoint, id, chunks, read_timeout).await?
            };
            Ok(with_headers(response, facts))
        };
        let response = answer
            .await
            .unwrap_or_else(|failure| Error::from(options.renamed(failure)).into_response());
        let ignored = (IGNORED_FIELDS, field_list(&ignored));
        Ok(with_headers(response, [ignored]))
    }

    fn describe(&self, model: &ModelStatus) -> Value {
        json!({
            "id": model.name,
            "object": "model",
            "created": self.started,
            "owned_by": "plimsoll",
            "max_model_len": model.max_context_tokens,
        })
    }
}

struct ParsedBody {
    request: crate::request::Request,
    options: Options,
    ignored: Vec<String>,
    /// Covers `request`.
    charge: Charge,
}

/// `charge` covers `body`.
fn parse(endpoint: Endpoint, body: Vec<u8>, mut charge: Charge) -> Result<ParsedBody, Failure> {
    let shape = JsonShape::of(&body);
    charge.add(shape.while_reading())?;
    let ((request, options), ignored) =
        json::read("body", &body, |fields| request::read(endpoint, fields))?;
    drop(body);
    charge.shrink_to(shape.as_request());
    Ok(ParsedBody {
        request,
        options,
        ignored,
        charge,
    })
}

async fn models(State(api): State<Api>) -> Result<Json<Value>, Error> {
    let models = api.scheduler.models();
    if models.is_empty() {
        return Err(Failure::NoWorker.into());
    }
    let data: Vec<_> = models.iter().map(|model| api.describe(model)).collect();
    Ok(Json(json!({"object": "list", "data": data})))
}

async fn model(State(api): State<Api>, Path(name): Path<String>) -> Result<Json<Value>, Error> {
    api.scheduler.fleet.model(&name)?;
    let model = api
        .scheduler
        .models()
        .into_iter()
        .find(|model| model.name == name)
        .ok_or(Failure::NoWorker)?;
    Ok(Json(api.describe(&model)))
}

/// Adds headers to a response, except those with an empty value.
fn with_headers(
    mut response: Response,
    headers: impl IntoIterator<Item = (HeaderName, String)>,
) -> Response {
    for (name, value) in headers {
        if !value.is_empty()
            && let Ok(value) = HeaderValue::try_from(value)
        {
            response.headers_mut().append(name, value);
        }
    }
    response
}

/// Lists as many of the fields as fit a header. A client chose their names, so they are escaped.
fn field_list(fields: &[String]) -> String {
    const SEPARATOR: &str = ", ";
    let mut bytes_left = MAX_HEADER_BYTES;
    let mut names = Vec::new();
    for field in fields {
        let name = utf8_percent_encode(field, NOT_IN_A_NAME).to_string();
        if let Some(left) = bytes_left.checked_sub(name.len() + SEPARATOR.len()) {
            bytes_left = left;
            names.push(name);
        }
    }
    names.join(SEPARATOR)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn origins_are_read_as_people_write_them() {
        for text in [
            "https://app.example",
            " https://App.Example/ ",
            "https://app.example:443",
        ] {
            assert_eq!(cors_origin(text).unwrap(), "https://app.example");
        }
        assert_eq!(
            cors_origin("http://localhost:3000").unwrap(),
            "http://localhost:3000"
        );
        for text in [
            "app.example",
            "https://app.example/chat",
            "https://*.example",
            "",
        ] {
            assert!(cors_origin(text).is_err(), "{text}");
        }
    }
}
