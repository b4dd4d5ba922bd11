//! The `plimsoll-worker` binary.

use std::{
    io::{self, Write},
    process::ExitCode,
    sync::{Arc, mpsc},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use plimsoll_plan::{
    device::DeviceChoice,
    headers::Headers,
    options::{EngineOptions, ModelOptions, PlanOptions},
    source,
    text::TextFiles,
};
use plimsoll_worker::{
    device::{self, Device},
    engine::{Engine, runner::Runner, start},
    service::{Identity, Service},
};
use rustix::process::{self, Pid, Signal};
use tokio::{net::TcpListener, sync::watch};

/// Sequences that may wait for the next gap between steps. More are declined.
const INBOX_SIZE: usize = 1024;

/// Runs one model on one device for Plimsoll schedulers. `plimsoll serve` starts these for you.
///
/// Once it is ready, it prints the address that it listens on.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
struct Args {
    /// The address for schedulers to call. Port 0 takes a free one
    #[arg(long, env = "PLIMSOLL_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:50061")]
    listen: String,

    /// auto, cpu, cuda:N, or a simulated card such as sim:4GiB or sim:4GiB@7.5
    #[arg(long, env = "PLIMSOLL_DEVICE", default_value = "auto")]
    device: DeviceChoice,

    /// Only check, from config.json, that the model would fit the device
    #[arg(long, hide = true)]
    check: bool,

    /// Die with the parent process, which has this id
    #[arg(long, hide = true)]
    parent: Option<i32>,

    #[command(flatten)]
    model: Option<ModelOptions>,

    #[command(flatten)]
    engine: EngineOptions,

    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Check that these devices exist, and print them with `auto` spelled out
    Devices {
        #[arg(default_value = "auto")]
        devices: Vec<DeviceChoice>,
    },
}

fn main() -> ExitCode {
    plimsoll_telemetry::start_logs();
    plimsoll_telemetry::exit_code(run(Args::parse()))
}

fn run(args: Args) -> Result<()> {
    if let Some(Command::Devices { devices }) = args.command {
        return Ok(device::resolve(&devices)?
            .iter()
            .try_for_each(|device| writeln!(io::stdout(), "{device}"))?);
    }
    if let Some(parent) = args.parent {
        die_with(parent)?;
    }
    let model = args.model.context("--model is required")?;
    let mut device = Device::open(args.device, &args.engine)?;
    let _span = tracing::info_span!("worker", device = %device.name).entered();

    // The network needs little, and the cores belong to the step loop.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let listener = runtime.block_on(TcpListener::bind(&args.listen));
    let listener = listener.with_context(|| format!("cannot listen on {} (--listen)", args.listen))?;
    let folder = runtime.block_on(source::locate_config(&model))?;
    if args.check || !Headers::are_in(&folder) {
        start::check_fit(&mut device, &folder, &args.engine.plan)?;
    }
    if args.check {
        return Ok(());
    }
    let folder = runtime.block_on(source::locate(&model))?;
    let text = TextFiles::read(&folder)?;
    let runner = start::load(device, &folder, &args.engine.plan)?;
    announce(model.name(), &runner, &args.engine.plan);

    let (inbox, jobs) = mpsc::sync_channel(INBOX_SIZE);
    let (publisher, reports) = watch::channel(None);
    let service = Service { identity: Arc::new(Identity::new(model.name(), text, &runner)), inbox, reports };
    writeln!(io::stdout(), "{}", listener.local_addr()?)?;
    let server = runtime.spawn(service.serve(listener));
    let engine = Engine::new(runner, &args.engine, Instant::now())?;
    engine.run(&jobs, |report| drop(publisher.send_replace(Some(report)))).context("the device failed")?;
    Ok(runtime.block_on(server)??)
}

/// Has the kernel kill this process when its parent ends, however that happens.
fn die_with(parent: i32) -> Result<()> {
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(process::getppid() == Pid::from_raw(parent), "the scheduler has already ended");
    Ok(())
}

fn announce(name: &str, runner: &Runner, options: &PlanOptions) {
    let Runner { plan, config, target, .. } = runner;
    let packed = config.quantization().map(|how| format!(" as {how}")).unwrap_or_default();
    tracing::info!("loaded {name}{packed} in {} on backend {}", target.dtype, runner.backend_name());
    tracing::info!("memory plan: at most {} of {} ({plan})", plan.peak(), plan.room.limit);
    if let Some(host) = &plan.host {
        let other = if config.format.is_none() { "--quantize may make it fit, and " } else { "" };
        tracing::warn!(
            "the model does not fit the card, so {} of its {} layers are offloaded to the CPU, which is much slower; \
             they take up to {} of host memory ({} of it weights); {other}--offload never refuses instead",
            host.layers,
            config.layers.len(),
            plan.host_total(),
            host.weights
        );
    }
    if plan.max_context < config.max_positions {
        let cause = if options.context.or(options.kv_cache_tokens).is_some() {
            "as the flags ask"
        } else if runner.device.is_card() && plan.room.available < plan.room.limit {
            "by the memory that other processes leave now; it stays so until the worker is restarted"
        } else {
            "by memory"
        };
        tracing::warn!(
            "the model allows {}, but the context is limited to {} {cause}",
            config.max_positions,
            plan.max_context
        );
    }
}
