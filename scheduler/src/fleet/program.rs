//! The worker program of this machine, and what to say when it cannot run.

use std::{
    env,
    process::{ExitStatus, Stdio},
};

use anyhow::{Context, Result};
use plimsoll_telemetry::{LogFormat, LogOptions};
use tokio::process::{Child, Command};

pub const WORKER: &str = "plimsoll-worker";
/// The exit status of a program whose libraries the dynamic loader cannot find.
const NO_LIBRARY: i32 = 127;

/// Starts the worker program that is beside this one, or else the one on `PATH`. The child's output
/// is piped, and the child is killed when it is dropped.
pub fn start_worker(
    logs: LogOptions,
    prepare: impl FnOnce(&mut Command) -> &mut Command,
) -> Result<Child> {
    let beside_us = env::current_exe()
        .map(|path| path.with_file_name(WORKER))
        .ok()
        .filter(|path| path.exists());
    let mut command = Command::new(beside_us.unwrap_or_else(|| WORKER.into()));
    // The settings have been read here, and are passed on as flags.
    for (name, _) in env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"PLIMSOLL_") && name != "PLIMSOLL_LOG" {
            command.env_remove(name);
        }
    }
    if logs.is_quiet {
        command.env("PLIMSOLL_LOG", logs.directives());
    }
    if logs.log_format == LogFormat::Json {
        command.env("PLIMSOLL_LOG_FORMAT", "json");
    }
    // In its own process group, a worker is not sent the terminal's Ctrl-C ahead of us.
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .process_group(0)
        .kill_on_drop(true);
    prepare(&mut command).spawn().with_context(|| {
        format!(
            "cannot run {WORKER}, which must be beside plimsoll or on PATH; in Plimsoll's \
             source, `make build` builds both and `make install` installs both, and \
             `cargo install` must name both"
        )
    })
}

/// The error that a worker printed, or else how its process ended.
pub fn exit_reason(output: &str, status: ExitStatus) -> String {
    match output.split_once("error: ") {
        Some((_, error)) => error.trim().to_owned(),
        None if status.code() == Some(NO_LIBRARY) => format!(
            "{WORKER} cannot load libtorch, which must be in ../lib/plimsoll beside it, or where \
             it was at the build; in Plimsoll's source, `make libtorch` fetches it again, and \
             `make install` installs it with the programs. A wheel takes it from the torch in its \
             Python environment"
        ),
        None => format!("it ended with {status}"),
    }
}
