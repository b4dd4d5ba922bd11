//! The HTTP port: OpenAI's API, probes, status and metrics.

use std::{io, sync::Arc, time::Duration};

use axum::{
    Json,
    http::{HeaderValue, StatusCode, header},
    routing::get,
    serve::ListenerExt,
};
use metrics_exporter_prometheus::PrometheusHandle;
use plimsoll_plan::units::Bytes;
use tokio::net::TcpListener;

use super::openai;
use crate::{measures, scheduler::Scheduler};

const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

pub async fn serve(
    listener: TcpListener,
    scheduler: Arc<Scheduler>,
    metrics: PrometheusHandle,
    max_request: Bytes,
    cors_origins: Vec<HeaderValue>,
) -> io::Result<()> {
    let readiness = scheduler.fleet.readiness();
    let readyz = async move || match *readiness.borrow() {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "no worker is ready\n"),
    };
    let scrape = {
        let (scheduler, metrics) = (Arc::clone(&scheduler), metrics.clone());
        async move || {
            measures::observe(&scheduler.status());
            ([(header::CONTENT_TYPE, PROMETHEUS_TEXT)], metrics.render())
        }
    };
    let routes = openai::routes(Arc::clone(&scheduler), max_request, cors_origins)
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readyz.clone()))
        // Where clients made for vLLM and llama.cpp look.
        .route("/health", get(readyz))
        .route("/metrics", get(scrape))
        .route("/status", get(async move || Json(scheduler.status())))
        .fallback(openai::no_such_route);

    // Without this, histograms would grow for as long as nobody scrapes.
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            metrics.run_upkeep();
        }
    });
    // Otherwise a token could wait for the one before it to be acknowledged.
    axum::serve(listener.tap_io(|socket| _ = socket.set_nodelay(true)), routes).await
}
