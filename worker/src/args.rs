//! The command line of `plimsoll-worker`.

use std::time::Duration;

use clap::{Parser, Subcommand};
use plimsoll_net::{ConnectionOptions, TlsOptions};
use plimsoll_plan::{
    device::{DeviceChoice, WorkerDevices},
    models::{ModelEntry, ModelOptions},
    options::{EngineOptions, duration},
};
use plimsoll_telemetry::LogOptions;
use plimsoll_worker::kernel_check::CheckKernels;

/// Runs models on one device, or one model split over several GPUs, for Plimsoll schedulers.
/// `plimsoll serve` starts these for you.
///
/// Once it is ready, it prints the address that it listens on.
#[derive(Parser)]
#[command(
    version,
    args_conflicts_with_subcommands = true,
    disable_help_subcommand = true
)]
pub struct Args {
    /// The address for schedulers to call. Port 0 takes a free one
    #[arg(
        long,
        env = "PLIMSOLL_LISTEN",
        value_name = "ADDR",
        default_value = "127.0.0.1:50061"
    )]
    pub listen: String,

    /// auto, cpu, cuda:N, or a simulated card such as sim:4GiB or sim:4GiB@7.5. cuda:0+cuda:1 splits
    /// the model over two cards
    #[arg(long, env = "PLIMSOLL_DEVICE", default_value = "auto")]
    pub device: WorkerDevices,

    /// Take only schedulers that have the same secret. Set the variable: other users can see a flag
    #[arg(
        long,
        env = "PLIMSOLL_WORKER_SECRET",
        value_name = "SECRET",
        hide_env_values = true
    )]
    pub worker_secret: Option<String>,

    /// After SIGTERM, exit within this time. Streams that have not ended by then go on elsewhere
    #[arg(
        long,
        env = "PLIMSOLL_DRAIN_TIMEOUT",
        value_name = "DURATION",
        default_value = "25s",
        value_parser = duration
    )]
    pub drain_timeout: Duration,

    /// Only check, from config.json, that the model would fit the device
    #[arg(long, hide = true)]
    pub check: bool,

    /// The models as JSON, with the paths that `plimsoll serve` has found for them
    #[arg(long, hide = true)]
    entry: Vec<String>,

    /// Die with the parent process, which has this id
    #[arg(long, hide = true, global = true)]
    pub parent: Option<i32>,

    #[command(flatten)]
    pub logs: LogOptions,

    #[command(flatten)]
    pub model: ModelOptions,

    #[command(flatten)]
    pub engine: EngineOptions,

    #[command(flatten)]
    pub tls: TlsOptions,

    #[command(flatten)]
    pub connections: ConnectionOptions,

    #[command(subcommand)]
    pub command: Option<Command>,
}

impl Args {
    pub fn entries(&self) -> anyhow::Result<Vec<ModelEntry>> {
        if self.entry.is_empty() {
            return self.model.entries().map_err(anyhow::Error::msg);
        }
        let parsed = self.entry.iter().map(|json| serde_json::from_str(json));
        Ok(parsed.collect::<Result<_, _>>()?)
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Check that these devices exist, and print them with `auto` spelled out
    Devices {
        #[arg(default_value = "auto")]
        devices: Vec<WorkerDevices>,
    },
    /// Compare every CUDA kernel with the CPU, and do nothing else
    CheckKernels(CheckKernels),
    /// Check a card. `plimsoll doctor` runs this
    #[command(hide = true)]
    Doctor {
        #[arg(long)]
        device: DeviceChoice,
        #[command(flatten)]
        engine: EngineOptions,
    },
}
