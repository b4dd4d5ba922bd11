//! Binds the ports, serves, and stops on a signal.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use axum::http::HeaderValue;
use clap::Args;
use plimsoll_plan::{options::duration, units::Bytes};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tokio_util::sync::CancellationToken;

use crate::{api, fleet::Fleet, measures, scheduler::Scheduler};

pub const DEFAULT_GRPC_ADDR: &str = "127.0.0.1:50051";

#[derive(Args)]
#[command(next_help_heading = "Server")]
pub struct ServerOptions {
    /// The address for gRPC clients
    #[arg(long, env = "PLIMSOLL_GRPC_ADDR", value_name = "ADDR", default_value = DEFAULT_GRPC_ADDR)]
    grpc_addr: String,

    /// The address for OpenAI clients, /metrics, /healthz, /readyz and /status
    #[arg(long, env = "PLIMSOLL_HTTP_ADDR", value_name = "ADDR", default_value = "127.0.0.1:8000")]
    http_addr: String,

    /// The most requests that may wait for a worker; more are refused
    #[arg(long, env = "PLIMSOLL_MAX_QUEUE", value_name = "N", default_value_t = 1024)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    max_queue: u32,

    /// How long a request may wait while another process holds the memory that it needs, or no worker is ready
    #[arg(long, env = "PLIMSOLL_STALL_TIMEOUT", value_name = "DURATION", default_value = "60s", value_parser = duration)]
    stall_timeout: Duration,

    /// The largest request
    #[arg(long, env = "PLIMSOLL_MAX_REQUEST_SIZE", value_name = "SIZE", default_value = "16MiB")]
    max_request_size: Bytes,

    /// The most that large requests, as they arrive, and the images of unfinished ones may hold together; more
    /// are refused [default: 512MiB, or 4 times --max-request-size if that is more]
    #[arg(long, env = "PLIMSOLL_MAX_BYTES_IN_FLIGHT", value_name = "SIZE")]
    max_bytes_in_flight: Option<Bytes>,

    /// Let web pages from these origins call the OpenAI API, or any with *
    #[arg(long, env = "PLIMSOLL_CORS_ORIGINS", value_name = "ORIGIN,...", value_delimiter = ',', value_parser = api::cors_origin)]
    cors_origins: Vec<HeaderValue>,
}

/// Serves while `workers` keeps the fleet filled. It must return soon after its token is cancelled.
pub async fn run(
    options: ServerOptions,
    workers: impl AsyncFnOnce(&Arc<Fleet>, &CancellationToken) -> Result<()>,
) -> Result<()> {
    let in_flight = options.max_bytes_in_flight.unwrap_or(Bytes::mib(512).max(options.max_request_size * 4));
    // For a moment, a request is held both as it arrived and as its images.
    ensure!(
        in_flight >= options.max_request_size * 2,
        "--max-bytes-in-flight is {in_flight}, but must be at least twice --max-request-size, which is {}",
        options.max_request_size
    );
    let grpc = bind(&options.grpc_addr, "--grpc-addr").await?;
    let http = bind(&options.http_addr, "--http-addr").await?;
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let metrics = plimsoll_telemetry::start_metrics()?;
    measures::describe();
    let scheduler = Arc::new(Scheduler::new(options.max_queue as usize, in_flight, options.stall_timeout));
    let (grpc_addr, http_addr) = (grpc.local_addr()?, http.local_addr()?);
    tracing::info!("listening for gRPC on {grpc_addr} and for HTTP on {http_addr}");

    let mut readiness = scheduler.fleet.readiness();
    tokio::spawn(async move {
        if readiness.wait_for(|ready| *ready).await.is_ok() {
            let flag = if grpc_addr.to_string() == DEFAULT_GRPC_ADDR {
                String::new()
            } else {
                format!(" --grpc-addr {grpc_addr}")
            };
            tracing::info!("ready; try `plimsoll chat{flag}`");
        }
    });

    let shutdown = CancellationToken::new();
    let fleet = async {
        let _stop_serving = shutdown.drop_guard_ref();
        workers(&scheduler.fleet, &shutdown).await
    };
    let ports = async {
        let _stop_the_workers = shutdown.drop_guard_ref();
        tokio::select! {
            served = api::grpc::serve(grpc, Arc::clone(&scheduler), options.max_request_size) => served?,
            served = api::http::serve(http, Arc::clone(&scheduler), metrics, options.max_request_size, options.cors_origins) => served?,
            _ = interrupt.recv() => tracing::info!("stopping on SIGINT"),
            _ = terminate.recv() => tracing::info!("stopping on SIGTERM"),
            () = shutdown.cancelled() => {}
        }
        Ok(())
    };
    let (fleet, ports) = tokio::join!(fleet, ports);
    fleet.and(ports)
}

async fn bind(address: &str, flag: &str) -> Result<TcpListener> {
    TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}; choose another with {flag}"))
}
