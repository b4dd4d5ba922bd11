//! Binds the ports, serves, and drains on a signal.

use std::{
    fs,
    net::{Ipv6Addr, SocketAddr},
    num::ParseIntError,
    path::PathBuf,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use axum::http::HeaderValue;
use clap::{Args, ValueEnum};
use plimsoll_net::{ConnectionOptions, Port, TlsOptions};
use plimsoll_plan::options::duration;
use plimsoll_proto::worker::v1::PoolingTask;
use plimsoll_telemetry::traces;
use plimsoll_units::Bytes;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time,
};
use tokio_util::sync::CancellationToken;

use crate::{
    access::Access,
    api,
    fleet::Fleet,
    in_flight::keep_heap_trimmed,
    metrics,
    request::ChatOptions,
    scheduler::{Scheduler, keep_logging_bottlenecks},
    stream::StreamLimits,
};

/// The last part of `--drain-timeout` is kept for the last errors to reach clients, and for workers
/// and traces to end.
const CLOSING_TIME: Duration = Duration::from_secs(2);

pub const DEFAULT_GRPC_ADDR: &str = "127.0.0.1:50051";

#[derive(Args)]
#[command(next_help_heading = "Server")]
pub struct ServerOptions {
    /// The address for gRPC clients
    #[arg(long, env = "PLIMSOLL_GRPC_ADDR", value_name = "ADDR", default_value = DEFAULT_GRPC_ADDR)]
    grpc_addr: String,

    /// The address for OpenAI clients, the status page, /metrics, /healthz, /readyz and /status
    #[arg(
        long,
        env = "PLIMSOLL_HTTP_ADDR",
        value_name = "ADDR",
        default_value = "127.0.0.1:8000"
    )]
    http_addr: String,

    /// The host of --http-addr
    #[arg(long, env = "PLIMSOLL_HOST")]
    host: Option<String>,

    /// The port of --http-addr
    #[arg(long, env = "PLIMSOLL_PORT", value_parser = port_number)]
    port: Option<PortNumber>,

    /// The most requests of one tenant that may wait for a worker; more are refused
    #[arg(
        long,
        env = "PLIMSOLL_MAX_QUEUE",
        value_name = "N",
        default_value_t = 1024
    )]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    max_queue: u32,

    /// How long a request that was let in may wait while another process holds its memory, or no
    /// worker is ready
    #[arg(
        long,
        env = "PLIMSOLL_STALL_TIMEOUT",
        value_name = "DURATION",
        default_value = "60s",
        value_parser = duration
    )]
    stall_timeout: Duration,

    /// The largest request
    #[arg(
        long,
        env = "PLIMSOLL_MAX_REQUEST_SIZE",
        value_name = "SIZE",
        default_value = "16MiB"
    )]
    pub(crate) max_request_size: Bytes,

    /// The scheduler's memory for requests, their tokenizing and their unread answers; more are
    /// refused [default: 512MiB, or 8 times --max-request-size if that is more]
    #[arg(long, env = "PLIMSOLL_MAX_BYTES_IN_FLIGHT", value_name = "SIZE")]
    max_bytes_in_flight: Option<Bytes>,

    /// Let web pages from these origins call the OpenAI API, or any with *
    #[arg(
        long,
        env = "PLIMSOLL_CORS_ORIGINS",
        value_name = "ORIGIN,...",
        value_delimiter = ',',
        value_parser = api::cors_origin
    )]
    cors_origins: Vec<HeaderValue>,

    /// A TOML file of tenants and their API keys, which is read again when it changes [default: no
    /// key is needed]
    #[arg(long, env = "PLIMSOLL_API_KEYS", value_name = "FILE")]
    api_keys: Option<PathBuf>,

    /// A worker that sends no report for this long is taken to be lost, and its streams go on
    /// elsewhere
    #[arg(
        long,
        env = "PLIMSOLL_WORKER_TIMEOUT",
        value_name = "DURATION",
        default_value = "10s",
        value_parser = duration
    )]
    worker_timeout: Duration,

    /// How many lost workers a request outlives
    #[arg(
        long,
        env = "PLIMSOLL_MAX_REPLAYS",
        value_name = "N",
        default_value_t = 3
    )]
    max_replays: u32,

    /// A call is ended when its client sends no more of its request, or reads nothing of its
    /// answer, for this long
    #[arg(
        long,
        env = "PLIMSOLL_READ_TIMEOUT",
        value_name = "DURATION",
        default_value = "60s",
        value_parser = duration
    )]
    read_timeout: Duration,

    /// After SIGTERM, let streams finish, but exit within this time
    #[arg(
        long,
        env = "PLIMSOLL_DRAIN_TIMEOUT",
        value_name = "DURATION",
        default_value = "25s",
        value_parser = duration
    )]
    pub drain_timeout: Duration,

    /// A Jinja file to use in place of the model's own chat template
    #[arg(long, env = "PLIMSOLL_CHAT_TEMPLATE", value_name = "FILE")]
    chat_template: Option<PathBuf>,

    /// Where a model's thoughts go
    #[arg(
        long,
        env = "PLIMSOLL_REASONING",
        value_enum,
        default_value = "separate"
    )]
    reasoning: ThoughtPlace,

    #[command(flatten)]
    tls: TlsOptions,

    #[command(flatten)]
    connections: ConnectionOptions,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum ThoughtPlace {
    /// In a field of their own
    Separate,
    /// In the answer's text, with their tags
    Inline,
}

/// Kubernetes sets `PLIMSOLL_PORT` to a URL if there is a Service of that name, and that is no port.
#[derive(Clone, Copy)]
struct PortNumber(Option<u16>);

fn port_number(text: &str) -> Result<PortNumber, ParseIntError> {
    if text.starts_with("tcp://") {
        return Ok(PortNumber(None));
    }
    Ok(PortNumber(Some(text.parse()?)))
}

impl ServerOptions {
    /// `--http-addr`, with the parts that `--host` and `--port` replace.
    fn http_addr(&self) -> String {
        let given_port = self.port.and_then(|PortNumber(port)| port);
        let Some((host, port)) = self.http_addr.rsplit_once(':') else {
            return self.http_addr.clone();
        };
        let port = given_port.map_or(port.to_owned(), |port| port.to_string());
        match self.host.as_deref().unwrap_or(host) {
            host if host.parse::<Ipv6Addr>().is_ok() => format!("[{host}]:{port}"),
            host => format!("{host}:{port}"),
        }
    }

    fn chat_options(&self) -> Result<ChatOptions> {
        let read = |path: &PathBuf| {
            let unreadable = || format!("cannot read --chat-template {}", path.display());
            fs::read_to_string(path).with_context(unreadable)
        };
        Ok(ChatOptions {
            template: self.chat_template.as_ref().map(read).transpose()?,
            inlines_thoughts: self.reasoning == ThoughtPlace::Inline,
        })
    }

    pub(crate) async fn scheduler(&self) -> Result<Scheduler> {
        let max_request = self.max_request_size;
        let default_in_flight = Bytes::mib(512).max(max_request * 8);
        let in_flight = self.max_bytes_in_flight.unwrap_or(default_in_flight);
        // For a moment, a request is held both as it arrived and as it is decoded.
        ensure!(
            in_flight >= max_request * 2,
            "--max-bytes-in-flight is {in_flight}, but must be at least twice \
             --max-request-size, which is {max_request}"
        );
        let allowed_timeouts = Duration::from_secs(1)..=Duration::from_secs(86_400);
        for (flag, timeout) in [
            ("--worker-timeout", self.worker_timeout),
            ("--read-timeout", self.read_timeout),
        ] {
            ensure!(
                allowed_timeouts.contains(&timeout),
                "{flag} is {timeout:?}, but must be from 1 second to 1 day"
            );
        }
        let stream_limits = StreamLimits {
            stall_timeout: self.stall_timeout,
            read_timeout: self.read_timeout,
            max_replays: self.max_replays,
            drain_expired: CancellationToken::new(),
        };
        let access = Access::new(self.api_keys.clone()).await?;
        Ok(Scheduler::new(
            access,
            stream_limits,
            self.max_queue as usize,
            in_flight,
            self.worker_timeout,
            self.chat_options()?,
        ))
    }

    pub(crate) async fn bind(
        &self,
        address: &str,
        flag: &str,
        protocol: &'static str,
    ) -> Result<Port> {
        let port = Port::bind(address, flag, self.tls.load(protocol)?, self.connections).await?;
        if port.is_public() {
            let address = port.address;
            let needs_key = self.api_keys.is_some();
            if !needs_key && !self.tls.checks_clients() {
                tracing::warn!(
                    "anyone who can reach {address} can use this server; set --api-keys"
                );
            } else if needs_key && !self.tls.is_on() {
                tracing::warn!(
                    "API keys reach {address} in the clear; set --tls-cert, unless a proxy ends TLS"
                );
            }
        }
        Ok(port)
    }
}

/// Serves both ports while `workers` keeps the fleet filled. `workers` must return soon after its
/// token is cancelled.
pub async fn run(
    options: ServerOptions,
    workers: impl AsyncFnOnce(&Arc<Fleet>, &CancellationToken) -> Result<()>,
) -> Result<()> {
    let mut signals = Signals {
        interrupt: signal(SignalKind::interrupt())?,
        terminate: signal(SignalKind::terminate())?,
    };
    let scheduler = Arc::new(options.scheduler().await?);
    let grpc = options
        .bind(&options.grpc_addr, "--grpc-addr", "h2")
        .await?;
    let http = options
        .bind(&options.http_addr(), "--http-addr", "http/1.1")
        .await?;
    traces::start("plimsoll").map_err(|error| anyhow!("cannot send traces: {error}"))?;
    let prometheus = plimsoll_telemetry::start_metrics()?;
    metrics::describe();
    tokio::spawn(keep_heap_trimmed(scheduler.in_flight.clone()));
    tokio::spawn(keep_logging_bottlenecks(Arc::clone(&scheduler)));
    plimsoll_net::describe_metrics();
    tracing::info!(
        "listening for gRPC on {} and for HTTP on {}",
        grpc.address,
        http.address
    );
    tokio::spawn(announce_readiness(
        Arc::clone(&scheduler),
        grpc.address,
        options.tls.is_on(),
    ));

    // The fleet and the ports each cancel `shutdown` when they end, which ends the other.
    let shutdown = CancellationToken::new();
    let close_ports = CancellationToken::new();
    let fleet = async {
        let _stop_serving = shutdown.drop_guard_ref();
        workers(&scheduler.fleet, &shutdown).await
    };
    let servers = async {
        let max_request = options.max_request_size;
        let cors_origins = options.cors_origins.clone();
        let http = api::http::serve(
            http,
            Arc::clone(&scheduler),
            prometheus,
            max_request,
            cors_origins,
            close_ports.clone(),
        );
        let grpc = api::grpc::serve(
            grpc,
            Arc::clone(&scheduler),
            max_request,
            close_ports.clone(),
        );
        tokio::try_join!(grpc, http)
    };
    let stop_on_signal = async {
        let time_to_stop = signals.next(options.drain_timeout).await;
        let closing_time = CLOSING_TIME.min(options.drain_timeout / 2);
        drain(
            &scheduler,
            time_to_stop.saturating_sub(closing_time),
            &mut signals,
        )
        .await;
        let _ = time::timeout(closing_time / 8, scheduler.unfinished.wait()).await;
        close_ports.cancel();
        // A health watch or a silent connection would keep the servers open for ever, so they get
        // only this long.
        time::sleep(closing_time / 2).await;
    };
    let ports = async {
        let _stop_the_workers = shutdown.drop_guard_ref();
        tokio::select! {
            served = pin!(servers) => served.map(drop),
            () = stop_on_signal => Ok(()),
            () = shutdown.cancelled() => Ok(()),
        }
    };
    let (fleet, ports) = tokio::join!(fleet, ports);
    tokio::task::spawn_blocking(traces::finish).await?;
    fleet.and(ports)
}

/// Fails readiness, lets requests finish for up to `time`, and then ends the rest with an error.
async fn drain(scheduler: &Scheduler, time: Duration, signals: &mut Signals) {
    scheduler.fleet.start_draining();
    scheduler.unfinished.close();
    tracing::info!(
        "draining {} request(s), for up to {time:?}",
        scheduler.unfinished.len()
    );
    tokio::select! {
        _ = time::timeout(time, scheduler.unfinished.wait()) => {}
        _ = signals.next(Duration::ZERO) => {}
    }
    scheduler.stream_limits.drain_expired.cancel();
}

struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    /// Waits for a signal, and returns how long that signal gives the scheduler to stop.
    async fn next(&mut self, drain_timeout: Duration) -> Duration {
        let (name, time) = tokio::select! {
            _ = self.interrupt.recv() => ("SIGINT", Duration::ZERO),
            _ = self.terminate.recv() => ("SIGTERM", drain_timeout),
        };
        tracing::info!("stopping on {name}");
        time
    }
}

async fn announce_readiness(scheduler: Arc<Scheduler>, grpc: SocketAddr, has_tls: bool) {
    let address = if has_tls {
        format!("https://{grpc}")
    } else {
        grpc.to_string()
    };
    let flag = if address == DEFAULT_GRPC_ADDR {
        String::new()
    } else {
        format!(" --grpc-addr {address}")
    };
    let mut readiness = scheduler.fleet.readiness();
    if readiness.wait_for(|ready| *ready).await.is_err() {
        return;
    }
    let models = scheduler.fleet.catalog.models();
    let tasks = models.iter().map(|model| model.pooling_task());
    // A model that generates has no pooling task, and so comes first.
    match tasks.min().flatten() {
        Some(PoolingTask::Embed) => tracing::info!("ready; try a POST to /v1/embeddings"),
        Some(PoolingTask::Rerank) => tracing::info!("ready; try a POST to /v1/rerank"),
        _ => tracing::info!("ready; try `plimsoll chat{flag}`"),
    }
}
