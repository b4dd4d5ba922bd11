//! Logs on standard error, as text or as JSON lines.

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    env,
    fmt::Display,
    io::{self, IsTerminal},
    panic::{self, PanicHookInfo},
    process::ExitCode,
    time::Duration,
};

use clap::{Args, ValueEnum};
use tracing::{Level, Metadata};
use tracing_subscriber::{
    EnvFilter,
    filter::{LevelFilter, filter_fn},
    fmt,
    prelude::*,
};

use crate::stderr::{self, QueuedStderr};

/// How long an exiting process waits for its log to be read. This fits in the time that a drain
/// keeps for closing.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(300);
/// A process that has failed waits longer, because its last line says why.
const FAILURE_FLUSH_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Debug, Clone, Copy, Args)]
pub struct LogOptions {
    /// How logs are written. PLIMSOLL_LOG filters them, in the syntax of RUST_LOG
    #[arg(
        long,
        env = "PLIMSOLL_LOG_FORMAT",
        value_enum,
        ignore_case = true,
        default_value = "text",
        global = true
    )]
    pub log_format: LogFormat,

    /// Whether only warnings and errors are logged, unless `PLIMSOLL_LOG` asks for more.
    #[arg(skip)]
    pub is_quiet: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    /// One object a line
    Json,
}

impl LogOptions {
    pub fn start(self) {
        let logs = fmt::layer()
            .with_target(false)
            .with_writer(|| QueuedStderr)
            .log_internal_errors(false);
        let logs = match self.log_format {
            LogFormat::Text => logs.with_ansi(io::stderr().is_terminal()).boxed(),
            LogFormat::Json => logs
                .json()
                .flatten_event(true)
                .with_span_list(false)
                .boxed(),
        };
        tracing_subscriber::registry()
            .with(logs)
            .with(env_filter(self.directives()))
            .with(filter_fn(is_safe_to_log))
            .init();
        panic::set_hook(Box::new(log_panic));
    }

    /// The value of `PLIMSOLL_LOG`, or what stands in for it.
    pub fn directives(self) -> String {
        let unset = if self.is_quiet { "warn" } else { "" };
        env::var("PLIMSOLL_LOG").unwrap_or_else(|_| unset.to_owned())
    }
}

/// The default hook would wait for ever on a standard error that nobody reads.
fn log_panic(panic: &PanicHookInfo) {
    stderr::write_line(format!("{panic}\n"));
    let backtrace = Backtrace::capture();
    if backtrace.status() == BacktraceStatus::Captured {
        stderr::write_line(backtrace.to_string());
    }
    stderr::flush(FLUSH_TIMEOUT);
}

/// A bare level replaces the default filter. Any other directive adds to the
/// default, so that a typo cannot silence the log.
fn env_filter(directives: String) -> EnvFilter {
    let is_level =
        |directive: &str| !directive.is_empty() && directive.parse::<LevelFilter>().is_ok();
    if directives.split(',').any(is_level) {
        EnvFilter::new(directives)
    } else {
        EnvFilter::new(format!("warn,plimsoll=info,{directives}"))
    }
}

/// Rejects the debug and trace events of libraries, which can hold prompts and request headers.
fn is_safe_to_log(event: &Metadata) -> bool {
    event.target().starts_with("plimsoll") || *event.level() <= Level::INFO
}

/// Ends `main`: prints an error and its causes on one line, or succeeds.
pub fn exit_code(outcome: Result<(), impl Display>, options: LogOptions) -> ExitCode {
    let Err(error) = outcome else {
        flush_logs(true);
        return ExitCode::SUCCESS;
    };
    match options.log_format {
        LogFormat::Text => stderr::write_line(format!("error: {error:#}\n")),
        LogFormat::Json => tracing::error!("{error:#}"),
    }
    flush_logs(false);
    ExitCode::FAILURE
}

/// Waits a short time for the log to be written. A process must call this, or [`exit_code`], before
/// it exits.
pub fn flush_logs(succeeded: bool) {
    if succeeded {
        stderr::flush(FLUSH_TIMEOUT);
    } else {
        stderr::flush(FAILURE_FLUSH_TIMEOUT);
    }
}
