//! Triton's routes on the HTTP port.

use std::{mem, sync::Arc};

use axum::{
    Extension, Json, Router,
    extract::{Path, Request as Call, State, rejection::PathRejection},
    http::{Method, StatusCode, header},
    response::{IntoResponse, Response},
    routing::{any, get, post},
};
use plimsoll_proto::{
    Failure,
    kserve::{self as proto, model_metadata_response::TensorMetadata},
};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Service, generate, tensors};
use crate::{
    access::Caller,
    api::{
        http_api::{Api, MAX_HEADER_DELAY},
        json::{Fields, Json as Field},
        rest::{
            body,
            error::{self, Error},
            headers::{IGNORED_FIELDS, MAX_TOKENS, field_list, with_headers},
        },
    },
    scheduler::Scheduler,
};

pub const ROOT: &str = "/v2";

/// The routes that need no key.
pub fn probes() -> Router<Arc<Scheduler>> {
    let ready = async |State(scheduler)| readiness(Service(scheduler).is_ready());
    Router::new()
        .route("/v2/health/live", get(async || StatusCode::OK))
        .route("/v2/health/ready", get(ready))
        .method_not_allowed_fallback(no_such_method)
}

pub fn routes() -> Router<Api> {
    let index = async |State(api), Extension(caller), call| {
        let answer = repository_index(api, caller, call).await;
        answer.unwrap_or_else(refusal)
    };
    let model = async |State(api), Extension(caller), path, call| {
        let answer = call_model(api, caller, path, call).await;
        answer.unwrap_or_else(refusal)
    };
    Router::new()
        .route(ROOT, get(server_metadata))
        .route("/v2/repository/index", post(index))
        .route("/v2/models/{*path}", any(model))
        .route("/v2/{*path}", any(no_such_route))
        .method_not_allowed_fallback(no_such_method)
}

pub fn refusal(error: Error) -> Response {
    error.with_body(json!({"error": error.message}))
}

async fn no_such_method() -> Response {
    refusal(error::no_such_method().await)
}

async fn no_such_route(call: Call) -> Response {
    body::discard(call.into_body().into_data_stream());
    let message = "there is no such route; Triton's API here has /v2, /v2/health/live, \
                   /v2/health/ready, /v2/repository/index, and /v2/models/NAME, which may be \
                   followed by /ready, /config, /generate or /generate_stream";
    refusal(Error::new(StatusCode::NOT_FOUND, "unknown_url", message))
}

/// KServe's protocol says no with a status of the 400s.
fn readiness(is_ready: bool) -> StatusCode {
    if is_ready {
        StatusCode::OK
    } else {
        StatusCode::BAD_REQUEST
    }
}

async fn server_metadata() -> Json<Value> {
    let server = tensors::server_metadata();
    Json(json!({"name": server.name, "version": server.version, "extensions": server.extensions}))
}

async fn repository_index(api: Api, caller: Caller, call: Call) -> Result<Response, Error> {
    // Triton's own client sends no body.
    let only_ready = if http_body::Body::is_end_stream(call.body()) {
        false
    } else {
        let reader = |fields: &mut Fields| fields.or_default("ready", Field::flag);
        api.read(&caller, call, reader).await??.value
    };
    let mut models = Vec::new();
    for model in Service(api.scheduler).index(only_ready) {
        models.push(json!({"name": model.name, "version": model.version, "state": model.state}));
    }
    Ok(Json(models).into_response())
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Metadata,
    Ready,
    Config,
    Infer,
    Generate,
    GenerateStream,
}

/// What follows `/v2/models/`, which is `NAME[/versions/VERSION][/ACTION]`.
struct ModelPath<'a> {
    name: &'a str,
    version: &'a str,
    action: Action,
}

impl<'a> ModelPath<'a> {
    /// A name may have slashes, and may even end as an action does. So a part is split off only if
    /// the path with it is not the name of a served model.
    fn parse(path: &'a str, scheduler: &Scheduler) -> Self {
        let models = scheduler.models();
        let is_served = |name| models.iter().any(|model| model.name == name);
        let (model, action) = match path.rsplit_once('/') {
            _ if is_served(path) => (path, Action::Metadata),
            Some((model, "ready")) => (model, Action::Ready),
            Some((model, "config")) => (model, Action::Config),
            Some((model, "infer")) => (model, Action::Infer),
            Some((model, "generate")) => (model, Action::Generate),
            Some((model, "generate_stream")) => (model, Action::GenerateStream),
            _ => (path, Action::Metadata),
        };
        let (name, version) = match model.rsplit_once("/versions/") {
            Some(parts) if !is_served(model) => parts,
            _ => (model, ""),
        };
        Self {
            name,
            version,
            action,
        }
    }
}

impl Action {
    fn method(self) -> Method {
        match self {
            Self::Metadata | Self::Ready | Self::Config => Method::GET,
            Self::Infer | Self::Generate | Self::GenerateStream => Method::POST,
        }
    }
}

async fn call_model(
    api: Api,
    caller: Caller,
    path: Result<Path<String>, PathRejection>,
    call: Call,
) -> Result<Response, Error> {
    let Path(path) = path.map_err(|error| Failure::invalid("path", error.body_text()))?;
    let path = ModelPath::parse(&path, &api.scheduler);
    let method = path.action.method();
    if *call.method() != method {
        // A path with an unknown action reads as a model's name.
        if path.action == Action::Metadata {
            return Ok(no_such_route(call).await);
        }
        body::discard(call.into_body().into_data_stream());
        let allow = [(header::ALLOW, method.to_string())];
        return Ok((allow, no_such_method().await).into_response());
    }

    let service = Service(Arc::clone(&api.scheduler));
    let name = || service.model(path.name, path.version);
    Ok(match path.action {
        Action::Metadata => Json(metadata_json(tensors::metadata(name()?))).into_response(),
        Action::Config => Json(config_json(&tensors::config(name()?))).into_response(),
        Action::Ready => {
            let is_ready = name().is_ok_and(|name| service.is_model_ready(&name));
            readiness(is_ready).into_response()
        }
        Action::Infer => {
            body::discard(call.into_body().into_data_stream());
            let name = name()?;
            let message = format!(
                "the model is decoupled, so /infer cannot answer it; use \
                 /v2/models/{name}/generate, or the gRPC port"
            );
            refusal(Error::new(
                StatusCode::NOT_IMPLEMENTED,
                "decoupled",
                message,
            ))
        }
        Action::Generate | Action::GenerateStream => generate(api, caller, &path, call).await?,
    })
}

async fn generate(
    api: Api,
    caller: Caller,
    path: &ModelPath<'_>,
    call: Call,
) -> Result<Response, Error> {
    let sends_events = path.action == Action::GenerateStream;
    let parsed = api.read(&caller, call, move |fields| {
        generate::read(fields, sends_events)
    });
    let (request, mut ignored, charge) = match parsed.await? {
        Ok(parsed) => {
            let request = proto::ModelInferRequest {
                model_name: path.name.to_owned(),
                model_version: path.version.to_owned(),
                ..parsed.value
            };
            (Ok(request), parsed.ignored, Some(parsed.charge))
        }
        Err(failure) => (Err(failure), Vec::new(), None),
    };
    let service = Service(Arc::clone(&api.scheduler));
    let mut reply = service.enqueue(caller, request, sends_events, None).await?;
    drop(charge);

    if !sends_events {
        reply.chunks.start().await?;
    } else if let Ok(started) = timeout(MAX_HEADER_DELAY, reply.chunks.start()).await {
        started?;
    }
    ignored.extend(mem::take(&mut reply.options.ignored));
    let max_tokens = reply.chunks.max_tokens.map(|tokens| tokens.0.to_string());
    let facts = [
        (MAX_TOKENS, max_tokens.unwrap_or_default()),
        (IGNORED_FIELDS, field_list(&ignored)),
    ];
    let response = if sends_events {
        generate::events(reply)
    } else {
        generate::whole(reply, api.read_timeout()).await?
    };
    Ok(with_headers(response, facts))
}

fn metadata_json(model: proto::ModelMetadataResponse) -> Value {
    let tensor = |tensor: &TensorMetadata| json!({"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape});
    json!({
        "name": model.name,
        "versions": model.versions,
        "platform": model.platform,
        "inputs": Vec::from_iter(model.inputs.iter().map(tensor)),
        "outputs": Vec::from_iter(model.outputs.iter().map(tensor)),
    })
}

fn config_json(config: &proto::ModelConfig) -> Value {
    let input = |input: &proto::ModelInput| {
        json!({
            "name": input.name,
            "data_type": input.data_type().as_str_name(),
            "dims": input.dims,
            "optional": input.optional,
        })
    };
    let output = |output: &proto::ModelOutput| {
        json!({
            "name": output.name,
            "data_type": output.data_type().as_str_name(),
            "dims": output.dims,
        })
    };
    let policy = config.model_transaction_policy.unwrap_or_default();
    json!({
        "name": config.name,
        "platform": config.platform,
        "max_batch_size": 0,
        "input": Vec::from_iter(config.input.iter().map(input)),
        "output": Vec::from_iter(config.output.iter().map(output)),
        "model_transaction_policy": {"decoupled": policy.decoupled},
    })
}
