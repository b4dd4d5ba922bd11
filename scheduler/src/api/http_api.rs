//! The routes of the HTTP APIs, and the steps that all of their requests take.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Json, Router,
    extract::{Path, Request as Call, State},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use plimsoll_proto::{Failure, v1::ModelStatus};
use plimsoll_units::Bytes;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    anthropic,
    chunks::Chunks,
    json::{self, Fields},
    openai::{self, Endpoint},
    responses,
    rest::{
        Options, blocks, body,
        error::{self, Error},
        headers::{IGNORED_FIELDS, MAX_TOKENS, WARNING, field_list, with_headers},
    },
    retrieval, tokens, triton,
};
use crate::{
    access::Caller,
    in_flight::Charge,
    request::{Lane, Request, footprint::JsonShape},
    scheduler::Scheduler,
};

/// A stream's headers wait this long for a worker, so that a quick failure has its own status.
/// After that they are sent anyway, because proxies close a connection that stays silent.
pub(super) const MAX_HEADER_DELAY: Duration = Duration::from_secs(3);
const MESSAGES: &str = "/v1/messages";

#[derive(Clone, Copy)]
pub enum Protocol {
    Completions(Endpoint),
    Responses,
    Messages,
}

impl Protocol {
    /// A refusal, in the words of the API that has this path.
    pub fn refusal_at(path: &str, error: Error) -> Response {
        if path.starts_with(MESSAGES) {
            anthropic::refusal(error)
        } else if path.starts_with(triton::ROOT) && !retrieval::RERANK_PATHS.contains(&path) {
            triton::refusal(error)
        } else {
            error.into_response()
        }
    }

    fn refusal(self, error: Error) -> Response {
        match self {
            Self::Messages => anthropic::refusal(error),
            _ => error.into_response(),
        }
    }

    fn new_response_id(self) -> String {
        let prefix = match self {
            Self::Completions(Endpoint::Text) => "cmpl-",
            Self::Completions(Endpoint::Chat) => "chatcmpl-",
            Self::Responses => "resp_",
            Self::Messages => "msg_",
        };
        format!("{prefix}{:032x}", rand::random::<u128>())
    }

    fn read(self, fields: &mut Fields) -> Result<(Request, Options), Failure> {
        match self {
            Self::Completions(endpoint) => openai::read(endpoint, fields),
            Self::Responses => responses::read(fields),
            Self::Messages => anthropic::read(fields),
        }
    }

    async fn respond(
        self,
        id: String,
        chunks: Chunks,
        options: &Options,
        read_timeout: Duration,
    ) -> Result<Response, Failure> {
        match self {
            Self::Completions(endpoint) if options.stream => Ok(openai::streamed(
                endpoint,
                id,
                chunks,
                options.include_usage,
            )),
            Self::Completions(endpoint) => openai::whole(endpoint, id, chunks, read_timeout).await,
            Self::Responses => {
                let writer = responses::Writer::new(id, &chunks, options);
                blocks::respond(writer, chunks, options.stream, read_timeout).await
            }
            Self::Messages => {
                let writer = anthropic::Writer::new(id, &chunks);
                blocks::respond(writer, chunks, options.stream, read_timeout).await
            }
        }
    }
}

#[derive(Clone)]
pub(super) struct Api {
    pub scheduler: Arc<Scheduler>,
    max_request: Bytes,
    started: i64,
}

pub fn routes(scheduler: Arc<Scheduler>, max_request: Bytes) -> Router {
    let generating = |protocol: Protocol| {
        post(
            async move |State(api): State<Api>, Extension(caller), call: Call| {
                let answer = api.generate(protocol, caller, call).await;
                answer.unwrap_or_else(|error| protocol.refusal(error))
            },
        )
    };
    let completions = |endpoint| generating(Protocol::Completions(endpoint));
    Router::new()
        .route("/v1/completions", completions(Endpoint::Text))
        .route("/v1/chat/completions", completions(Endpoint::Chat))
        .route("/v1/responses", generating(Protocol::Responses))
        .route(MESSAGES, generating(Protocol::Messages))
        .route("/v1/messages/count_tokens", post(count_tokens))
        .merge(retrieval::routes())
        .route("/tokenize", post(tokenize))
        .route("/detokenize", post(detokenize))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .method_not_allowed_fallback(error::no_such_method)
        .merge(triton::routes())
        .with_state(Api {
            scheduler,
            max_request,
            started: chrono::Utc::now().timestamp(),
        })
}

pub(super) struct ParsedBody<T> {
    pub value: T,
    pub ignored: Vec<String>,
    /// Covers `value`.
    pub charge: Charge,
}

impl Api {
    /// The outer error is a body that did not arrive, and the inner one a body that is wrong.
    pub async fn read<T: Send + 'static>(
        &self,
        caller: &Caller,
        call: Call,
        reader: impl FnOnce(&mut Fields) -> Result<T, Failure> + Send + 'static,
    ) -> Result<Result<ParsedBody<T>, Failure>, Error> {
        let mut charge = self.scheduler.in_flight.for_input(caller);
        let mut body = body::read(call, self.max_request, self.read_timeout(), &mut charge).await?;
        let lane = Lane::for_text(body.len());
        let parse = move || {
            let shape = JsonShape::of(&body);
            charge.add(shape.while_reading())?;
            json::mend_surrogates(&mut body);
            let (value, ignored) = json::read("body", &body, reader)?;
            drop(body);
            charge.shrink_to(shape.as_request());
            Ok(ParsedBody {
                value,
                ignored,
                charge,
            })
        };
        Ok(self
            .scheduler
            .threads
            .run(caller.tenant.id, lane, parse)
            .await)
    }

    async fn generate(
        self,
        protocol: Protocol,
        mut caller: Caller,
        call: Call,
    ) -> Result<Response, Error> {
        let id = protocol.new_response_id();
        caller.response_id = Some(id.clone());
        let parsed = self.read(&caller, call, move |fields| protocol.read(fields));
        let (request, options, ignored, charge) = match parsed.await? {
            Ok(parsed) => {
                let (request, options) = parsed.value;
                (Ok(request), options, parsed.ignored, Some(parsed.charge))
            }
            Err(failure) => (Err(failure), Options::default(), Vec::new(), None),
        };

        let answer = async {
            let generation = self.scheduler.generate(caller, request, None).await;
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
            let response = protocol.respond(id, chunks, &options, self.read_timeout());
            Ok(with_headers(response.await?, facts))
        };
        let response = answer
            .await
            .unwrap_or_else(|failure| protocol.refusal(options.renamed(failure).into()));
        let ignored = (IGNORED_FIELDS, field_list(&ignored));
        Ok(with_headers(response, [ignored]))
    }

    pub fn read_timeout(&self) -> Duration {
        self.scheduler.stream_limits.read_timeout
    }

    fn describe(&self, model: &ModelStatus) -> Value {
        json!({
            "id": model.name,
            "object": "model",
            "created": self.started,
            "owned_by": "plimsoll",
            "max_model_len": model.max_context_tokens,
            "capabilities": model.capabilities,
            "parent": Some(&model.parent).filter(|parent| !parent.is_empty()),
        })
    }
}

async fn count_tokens(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    call: Call,
) -> Response {
    let count = async {
        let parsed = api.read(&caller, call, anthropic::read_input).await??;
        let (model, input) = parsed.value;
        let (ids, _) = api.scheduler.tokenize(&caller, &model, input).await?;
        Ok(Json(json!({"input_tokens": ids.len()})).into_response())
    };
    count.await.unwrap_or_else(anthropic::refusal)
}

async fn tokenize(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    call: Call,
) -> Result<Response, Error> {
    let parsed = api.read(&caller, call, tokens::read_tokenize).await??;
    let (model, input) = parsed.value;
    let response = tokens::tokenize(&api.scheduler, &caller, &model, input).await?;
    let ignored = (IGNORED_FIELDS, field_list(&parsed.ignored));
    Ok(with_headers(response, [ignored]))
}

async fn detokenize(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    call: Call,
) -> Result<Response, Error> {
    let parsed = api.read(&caller, call, tokens::read_detokenize).await??;
    let (model, ids) = parsed.value;
    Ok(tokens::detokenize(&api.scheduler, &caller, &model, ids).await?)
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
    match api.scheduler.fleet.model(&name) {
        Ok(_) | Err(Failure::ModelUnavailable { .. }) => {}
        Err(failure) => return Err(failure.into()),
    }
    let model = api
        .scheduler
        .models()
        .into_iter()
        .find(|model| model.name == name)
        .ok_or(Failure::NoWorker)?;
    Ok(Json(api.describe(&model)))
}
