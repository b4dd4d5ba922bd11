//! Logs and metrics set-up for both binaries.

use std::{
    env,
    fmt::Display,
    io::{self, IsTerminal, Write},
    process::ExitCode,
};

use metrics_exporter_prometheus::{BuildError, PrometheusBuilder, PrometheusHandle};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

/// Histogram bounds in seconds, from one fast step to a long wait.
const SECONDS: [f64; 14] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0];

/// Sends logs to standard error, filtered by `PLIMSOLL_LOG` in the syntax of `RUST_LOG`.
pub fn start_logs() {
    // A bare level replaces the default. Anything else adds to it, so a typo cannot silence the log.
    let asked = env::var("PLIMSOLL_LOG").unwrap_or_default();
    let has_level = asked.split(',').any(|part| !part.is_empty() && part.parse::<LevelFilter>().is_ok());
    let filter = EnvFilter::new(if has_level { asked } else { format!("warn,plimsoll=info,{asked}") });
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    logs.with_ansi(io::stderr().is_terminal()).with_writer(io::stderr).log_internal_errors(false).init();
}

/// Starts recording what the `metrics` macros are given. The handle renders it for Prometheus,
/// and its `run_upkeep` must be called every few seconds.
pub fn start_metrics() -> Result<PrometheusHandle, BuildError> {
    PrometheusBuilder::new().set_buckets(&SECONDS)?.install_recorder()
}

/// Ends `main`: prints an error and its causes on one line, or succeeds.
pub fn exit_code(outcome: Result<(), impl Display>) -> ExitCode {
    outcome.map_or_else(
        |error| {
            let _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
