//! The `plimsoll-worker` binary.

mod args;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    sync::mpsc,
    time::Instant,
};

use anyhow::{Context, Result, anyhow, bail};
use clap::Parser;
use plimsoll_hub::Source;
use plimsoll_model::{ModelError, headers::Headers, text::TextFiles};
use plimsoll_net::{Port, Secret};
use plimsoll_plan::{
    judge_choices,
    options::{ModelOptions, PlanOptions},
};
use plimsoll_telemetry::traces;
use plimsoll_worker::{
    Error,
    device::{self, Device},
    doctor,
    engine::{Engine, start},
    process,
    service::{Identity, Service, Timeouts},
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

/// Checks that the model would fit, without its weights and without a port.
fn check(args: &Args) -> Result<()> {
    let model = args.model.as_ref().context("--model is required")?;
    let mut device = open_device(args)?;
    let options = &args.engine.plan;
    let mut source = Source::new(&model.model, model.revision())?;
    let path = process::runtime()?.block_on(fetch_config(&mut source, &mut device, options))?;
    start::check_fit(&mut device, &path, options)
}

fn serve(args: &Args) -> Result<()> {
    let model = args.model.as_ref().context("--model is required")?;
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

    let path = runtime.block_on(fetch(model, &mut device, &args.engine.plan))?;
    let text = TextFiles::read(&path)?;
    let runner = start::load(device, &path, &args.engine.plan)?;
    summary::log(model.name(), &runner, &args.engine.plan);

    let identity = Identity::new(model.name(), text, &runner);
    let (inbox, jobs) = mpsc::sync_channel(INBOX_SIZE);
    let (publisher, reports) = watch::channel(None);
    let _ = service_sender.send(Service::new(identity, inbox, reports));
    writeln!(io::stdout(), "{address}")?;

    let publish = |report, is_urgent| {
        publisher.send_if_modified(|latest| {
            *latest = Some(report);
            is_urgent
        });
    };
    let engine = Engine::new(runner, &args.engine, Instant::now())?;
    match engine.run(&jobs, publish) {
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

/// Returns the model's folder or file. Weights that cannot fit are not downloaded.
async fn fetch(
    model: &ModelOptions,
    device: &mut Device,
    options: &PlanOptions,
) -> Result<PathBuf> {
    let mut source = Source::new(&model.model, model.revision())?;
    let path = fetch_config(&mut source, device, options).await?;
    if !Headers::are_in(&path) {
        start::check_fit(device, &path, options)?;
    }
    Ok(source.fetch_all().await?)
}

/// If there are GGUF files to choose from, the error says which would fit the device.
async fn fetch_config(
    source: &mut Source,
    device: &mut Device,
    options: &PlanOptions,
) -> Result<PathBuf> {
    match source.fetch_config().await {
        Err(ModelError::NoChoice(mut choices)) => {
            judge_choices(&mut choices, device.processor, &device.memories()?, options);
            bail!("{choices}")
        }
        fetched => Ok(fetched?),
    }
}
