//! The `plimsoll` binary.

use std::process::ExitCode;

use clap::Parser;
use plimsoll::cli::Cli;

fn main() -> ExitCode {
    let cli = Cli::parse();
    let logs = cli.logs();
    logs.start();
    plimsoll_telemetry::exit_code(cli.run(), logs)
}
