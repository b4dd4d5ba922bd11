//! The `plimsoll-worker` binary.

mod args;

use std::{
    io::{self, Write},
    process::ExitCode,
    sync::mpsc,
    time::Instant,
};

use anyhow::{Context, Result, anyhow};
use clap::Parser;
use plimsoll_net::{Port, Secret};
use plimsoll_telemetry::traces;
use plimsoll_worker::{
    Error,
    device::{self, Device},
    doctor,
    engine::{Engine, models::Models},
    process,
    service::{Identity, Service, Timeouts},
    start_up::{self, Failures},
    summary,
};
use tokio::sync::{oneshot, watch};

use self::args::{Args, Command};

/// Sequences that may wait for the next gap between steps. More are declined.
const INBOX_SIZE: usize = 1024;

fn main() -> ExitCode {
    let args = Args::parse();
    let logs = args.logs;
    let is_supervised = args.parent.is_some();
    logs.start();
    let outcome = run(args);
    if is_supervised && let Err(error) = &outcome {
        // The supervisor repeats the error in its own log.
        let _ = writeln!(io::stdout(), "error: {error:#}");
        plimsoll_telemetry::flush_logs(false);
        return ExitCode::FAILURE;
    }
    plimsoll_telemetry::exit_code(outcome, logs)
}

fn run(args: Args) -> Result<()> {
    if let Some(parent) = args.parent {
        process::die_with(parent)?;
    }
    match args.command {
        None if args.check => check(&args),
        None => serve(&args),
        Some(Command::Devices { devices }) => {
            for device in device::resolve(&devices)? {
                writeln!(io::stdout(), "{device}")?;
            }
            Ok(())
        }
        Some(Command::Doctor { device, engine }) => {
            process::exit_at_once(doctor::examine(device, engine, &mut io::stdout())?)
        }
        Some(Command::CheckKernels(check)) => process::exit_at_once(check.run(&mut io::stdout())?),
    }
}

fn open_device(args: &Args) -> Result<Device> {
    let mut device = Device::open(args.device.clone(), &args.engine)?;
    // This name still leads to the running program after an upgrade has replaced its file.
    device.self_check_program = Some("/proc/self/exe".into());
    Ok(device)
}

/// Checks that the models would each fit, without their weights and without a port.
fn check(args: &Args) -> Result<()> {
    let entries = args.entries()?;
    let mut device = open_device(args)?;
    let runtime = process::runtime()?;
    for entry in &entries {
        runtime.block_on(start_up::check(entry, &mut device, &args.engine.plan))?;
    }
    Ok(())
}

fn serve(args: &Args) -> Result<()> {
    let entries = args.entries()?;
    let mut device = open_device(args)?;
    let _span = tracing::info_span!("worker", device = %device.name).entered();
    let runtime = process::runtime()?;
    let _context = runtime.enter();
    traces::start("plimsoll-worker").map_err(|error| anyhow!("cannot send traces: {error}"))?;

    // The port is taken before the model is loaded, so that a wrong address fails at once.
    let secret = Secret::from_flag("--worker-secret", args.worker_secret.as_deref())?;
    let port = runtime.block_on(listen(args, secret.is_some()))?;
    let address = port.address;
    let timeouts = Timeouts {
        step: args.engine.step_timeout,
        drain: args.drain_timeout,
    };
    let (service_sender, loaded) = oneshot::channel();
    runtime.spawn(process::serve_until_stopped(
        loaded, port, secret, timeouts,
    )?);

    let options = &args.engine.plan;
    let mut failures = Failures::new(&entries);
    let fetched = runtime.block_on(start_up::fetch_all(
        entries,
        &mut device,
        options,
        &mut failures,
    ))?;
    let tell = |progress: &str| {
        tracing::info!("{progress}");
        if args.parent.is_some() {
            // The supervisor shows the progress in the status.
            let _ = writeln!(io::stdout(), "progress: {}", progress.escape_debug());
        }
    };
    let mut identities = Vec::new();
    let mut engines = Vec::new();
    for model in start_up::open_all(fetched, &mut device, options, &mut failures, tell)? {
        summary::log(&model.name, &model.runner, &model.options);
        identities.push(Identity::new(&model.name, model.text, &model.runner)?);
        engines.push((
            model.name,
            Engine::new(model.runner, &args.engine, Instant::now())?,
        ));
    }

    let (inbox, arrivals) = mpsc::sync_channel(INBOX_SIZE);
    let (publisher, reports) = watch::channel(None);
    let service = Service::new(
        identities,
        failures.problems,
        device.limit(),
        inbox,
        reports,
    );
    let _ = service_sender.send(service);
    writeln!(io::stdout(), "{address}")?;

    let mut publish = |report, is_urgent| {
        publisher.send_if_modified(|latest| {
            *latest = Some(report);
            is_urgent
        });
    };
    match Models::new(engines, device, &arrivals, &mut publish)?.run() {
        Err(Error::Model(error)) => return Err(error).context("cannot load the weights again"),
        outcome => outcome.context("the device failed")?,
    }
    // The service has ended, and is about to end the process.
    runtime.block_on(std::future::pending())
}

async fn listen(args: &Args, has_secret: bool) -> Result<Port> {
    let port = Port::bind(
        &args.listen,
        "--listen",
        args.tls.load("h2")?,
        args.connections,
    )
    .await?;
    if port.is_public() && !has_secret && !args.tls.checks_clients() {
        tracing::warn!(
            "anyone who can reach {} can use this worker; set --worker-secret or --tls-client-ca",
            port.address
        );
    }
    Ok(port)
}
