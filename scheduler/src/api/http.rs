//! The HTTP port: OpenAI's and Anthropic's APIs, probes, metrics, and the status and its page.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::get,
};
use metrics_exporter_prometheus::PrometheusHandle;
use plimsoll_net::Port;
use plimsoll_units::Bytes;
use tokio_util::sync::CancellationToken;

use super::{
    http_api::{self, Protocol},
    page,
    rest::{body, error, headers},
};
use crate::{
    access::{Access, RequestId},
    metrics,
    scheduler::Scheduler,
};

const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);
/// A client that has passed `--read-timeout` has this long to read the error that says so.
const LAST_READ_GRACE: Duration = Duration::from_secs(30);

pub async fn serve(
    port: Port,
    scheduler: Arc<Scheduler>,
    prometheus: PrometheusHandle,
    max_request: Bytes,
    cors_origins: Vec<HeaderValue>,
    closed: CancellationToken,
) -> anyhow::Result<()> {
    let write_timeout = scheduler.stream_limits.read_timeout + LAST_READ_GRACE;
    let counters = prometheus.clone();
    let scrape = async move |State(scheduler): State<Arc<Scheduler>>| {
        let text = counters.render() + &metrics::render(&scheduler.status());
        ([(header::CONTENT_TYPE, PROMETHEUS_TEXT)], text)
    };
    let status = async |State(scheduler): State<Arc<Scheduler>>| Json(scheduler.status());
    let authentication = from_fn_with_state(Arc::clone(&scheduler), authenticate);
    let api = http_api::routes(Arc::clone(&scheduler), max_request).layer(authentication.clone());
    let routes = Router::new()
        .route("/metrics", get(scrape))
        .route("/status", get(status))
        .layer(authentication)
        // What follows needs no key.
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readyz))
        // Clients that were made for vLLM and llama.cpp look here.
        .route("/health", get(readyz))
        .route("/page/access", get(access))
        .merge(super::triton::probes())
        .with_state(scheduler)
        .merge(page::routes())
        .merge(headers::with_cors(api, cors_origins))
        .fallback(error::no_such_route);

    // Without this, histograms would grow for as long as nobody scrapes.
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            prometheus.run_upkeep();
        }
    });
    port.serve_http(routes, write_timeout, closed).await;
    Ok(())
}

/// The status page asks this first, because a call without a key would count as a refusal.
async fn access(State(scheduler): State<Arc<Scheduler>>) -> Json<serde_json::Value> {
    let needs_key = matches!(scheduler.access, Access::Keyed(_));
    Json(serde_json::json!({"needs_key": needs_key}))
}

async fn readyz(State(scheduler): State<Arc<Scheduler>>) -> (StatusCode, &'static str) {
    let is_ready = *scheduler.fleet.readiness().borrow();
    if is_ready {
        (StatusCode::OK, "ready\n")
    } else if scheduler.fleet.is_draining() {
        (StatusCode::SERVICE_UNAVAILABLE, "draining\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "no worker is ready\n")
    }
}

/// Checks a call's key before its body is read.
async fn authenticate(
    State(scheduler): State<Arc<Scheduler>>,
    mut call: Request,
    next: Next,
) -> Response {
    let id = RequestId::of(call.headers());
    let mut response = match scheduler.access.caller(call.headers(), id.clone()) {
        Ok(caller) => {
            call.extensions_mut().insert(caller);
            next.run(call).await
        }
        Err(failure) => {
            metrics::count_refusal(&failure);
            let refusal = Protocol::refusal_at(call.uri().path(), failure.into());
            body::discard(call.into_body().into_data_stream());
            let challenge = [(header::WWW_AUTHENTICATE, "Bearer")];
            (challenge, refusal).into_response()
        }
    };
    id.write(response.headers_mut());
    response
}
