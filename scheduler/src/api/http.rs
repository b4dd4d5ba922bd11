//! The HTTP port: probes, status and metrics.

use std::{io, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    http::{StatusCode, header},
    routing::get,
};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::net::TcpListener;

use crate::{measures, scheduler::Scheduler};

const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

pub async fn serve(
    listener: TcpListener,
    scheduler: Arc<Scheduler>,
    metrics: PrometheusHandle,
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
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readyz))
        .route("/metrics", get(scrape))
        .route("/status", get(async move || Json(scheduler.status())));

    // Without this, histograms would grow for as long as nobody scrapes.
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            metrics.run_upkeep();
        }
    });
    axum::serve(listener, routes).await
}
