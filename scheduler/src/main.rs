//! The `plimsoll` binary.

use std::process::ExitCode;

use clap::Parser;
use plimsoll::cli::Cli;

fn main() -> ExitCode {
    plimsoll_telemetry::start_logs();
    plimsoll_telemetry::exit_code(Cli::parse().run())
}
