//! Runs one worker process for each device of this machine, or for each group of its GPUs.

use std::{net::SocketAddr, process::Output, slice, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::future::join_all;
use plimsoll_plan::{
    device::{DeviceChoice, WorkerDevices},
    models::ModelEntry,
    options::{EngineOptions, Offload},
};
use plimsoll_telemetry::LogOptions;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::{Child, ChildStdout},
    time::{self, Instant},
};
use tokio_util::sync::CancellationToken;

use super::{
    Dialer, Fleet,
    program::{WORKER, exit_reason, start_worker},
    progress::unless_stuck,
    registry::WorkerEntry,
    watch::{Disconnect, follow},
};
use crate::metrics;

/// How long a worker that has gone quiet may take to exit by itself.
const EXIT_GRACE: Duration = Duration::from_secs(1);
const MIN_BACKOFF: Duration = Duration::from_millis(250);
/// The pause before a restart doubles up to this. It is reset once a worker has run for as long.
const MAX_BACKOFF: Duration = Duration::from_secs(30);

pub struct Supervisor {
    /// One entry for each worker.
    pub(super) devices: Vec<WorkerDevices>,
    pub(super) models: Vec<ModelEntry>,
    pub(super) engine: EngineOptions,
    logs: LogOptions,
    /// How long a worker that is sent SIGTERM itself may take to drain.
    drain_timeout: Duration,
    dialer: Dialer,
}

impl Supervisor {
    /// Asks the worker program for the devices, so that a wrong one fails before any download.
    pub async fn new(
        asked: &[WorkerDevices],
        models: Vec<ModelEntry>,
        engine: EngineOptions,
        logs: LogOptions,
        drain_timeout: Duration,
    ) -> Result<Self> {
        let devices = resolve_devices(asked, logs, engine.step_timeout).await?;
        let named: Vec<_> = devices.iter().flat_map(WorkerDevices::all).collect();
        for (index, device) in named.iter().enumerate() {
            let is_gpu = matches!(device, DeviceChoice::Cuda(_));
            let is_shared = is_gpu && named[..index].contains(device);
            ensure!(
                !is_shared || engine.plan.memory_limit.is_some(),
                "--device names {device} twice; set --memory-limit to share it"
            );
        }
        let mut supervisor = Self {
            devices,
            models,
            engine,
            logs,
            drain_timeout,
            dialer: Dialer::with_new_secret(),
        };
        if asked == [DeviceChoice::Auto.into()]
            && supervisor.devices.len() > 1
            && supervisor.models.len() == 1
        {
            supervisor.split_if_needed().await?;
        }
        Ok(supervisor)
    }

    /// One user needs no replicas.
    pub fn keep_one_worker(&mut self) {
        self.devices.truncate(1);
    }

    /// If no GPU holds the model alone, this joins them in the smallest equal groups that do. If
    /// even all of them together need offload, they become one group.
    async fn split_if_needed(&mut self) -> Result<()> {
        let mut without_offload = self.engine.clone();
        without_offload.plan.offload = Offload::Never;
        for gpu in &self.devices {
            if self.can_run(slice::from_ref(gpu), &without_offload).await? {
                return Ok(());
            }
        }
        let gpus: Vec<_> = self.devices.iter().map(WorkerDevices::main).collect();
        for size in (2..=gpus.len()).filter(|&size| gpus.len().is_multiple_of(size)) {
            let groups = gpus
                .chunks(size)
                .map(|group| WorkerDevices::new(group.to_vec()));
            let Ok(groups) = groups.collect::<Result<Vec<_>, _>>() else {
                break;
            };
            let options = if size < gpus.len() {
                &without_offload
            } else {
                &self.engine
            };
            if self.can_run(&groups, options).await? {
                let names: Vec<_> = groups.iter().map(ToString::to_string).collect();
                tracing::info!(
                    "the model fits no card alone, so it is split, as with --device {}",
                    names.join(",")
                );
                self.devices = groups;
                break;
            }
        }
        Ok(())
    }

    /// Whether each of these workers would start, by the model's config.
    async fn can_run(&self, workers: &[WorkerDevices], options: &EngineOptions) -> Result<bool> {
        for devices in workers {
            if self
                .refusal(devices, &self.models[0], options)
                .await?
                .is_some()
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Runs until `shutdown`, or until a worker cannot start. All workers are gone when this
    /// returns.
    ///
    /// Poll this on the main thread only: Linux kills a worker when the thread that started it
    /// ends.
    pub async fn run(&self, fleet: &Arc<Fleet>, shutdown: &CancellationToken) -> Result<()> {
        let mut entries = Vec::new();
        for (index, device) in self.devices.iter().enumerate() {
            entries.push(Arc::new(
                fleet.add_entry(index.to_string(), device.to_string()),
            ));
        }
        let Some(fetched) = shutdown
            .run_until_cancelled(self.fetch_models(&entries))
            .await
        else {
            return Ok(());
        };
        let models = fetched?;
        let workers = self
            .devices
            .iter()
            .zip(&entries)
            .map(async |(device, entry)| {
                let _stop_the_others = shutdown.drop_guard_ref();
                self.keep_running(device, &models, entry, shutdown).await
            });
        join_all(workers).await.into_iter().collect()
    }

    /// Restarts a worker whenever it stops. Only a failure of its first start is an error, because
    /// later the other workers have streams to finish.
    async fn keep_running(
        &self,
        device: &WorkerDevices,
        models: &[ModelEntry],
        entry: &WorkerEntry,
        shutdown: &CancellationToken,
    ) -> Result<()> {
        let mut last_backoff: Option<Duration> = None;
        while !shutdown.is_cancelled() {
            let started = Instant::now();
            let (problem, has_lasted) = match self.run_once(device, models, entry, shutdown).await {
                Ok(None) => break,
                Ok(Some(problem)) => (problem, started.elapsed() >= MAX_BACKOFF),
                Err(error) if last_backoff.is_none() => {
                    bail!("{error:#}; so the worker for {device} could not start");
                }
                Err(error) => (format!("its last start failed: {error:#}"), false),
            };
            let backoff = match last_backoff {
                Some(last) if !has_lasted => MAX_BACKOFF.min(last * 2),
                _ => MIN_BACKOFF,
            };
            last_backoff = Some(backoff);
            entry.set_problem(format!("restarting, because {problem}"));
            metrics::worker_restarted();
            shutdown.run_until_cancelled(time::sleep(backoff)).await;
        }
        Ok(())
    }

    /// Returns why the worker stopped, or `None` after `shutdown`.
    async fn run_once(
        &self,
        device: &WorkerDevices,
        models: &[ModelEntry],
        entry: &WorkerEntry,
        shutdown: &CancellationToken,
    ) -> Result<Option<String>> {
        let mut child = self.spawn(
            device,
            models,
            &self.options_of_each(),
            "--listen=127.0.0.1:0",
        )?;
        let monitoring = monitor(&mut child, entry, &self.dialer, self.engine.step_timeout);
        let outcome = shutdown.run_until_cancelled(monitoring).await;
        let _ = child.kill().await;
        outcome.transpose()
    }

    /// Several workers share the cores out, unless `--threads` says otherwise.
    fn options_of_each(&self) -> EngineOptions {
        let mut options = self.engine.clone();
        if self.devices.len() > 1 && options.threads.is_none() {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            options.threads = Some((cores / self.devices.len()).clamp(1, 1024) as u16);
        }
        options
    }

    /// Asks a worker whether a model can run on a device, and returns why not.
    pub(super) async fn refusal(
        &self,
        device: &WorkerDevices,
        model: &ModelEntry,
        options: &EngineOptions,
    ) -> Result<Option<String>> {
        let check = self.spawn(device, slice::from_ref(model), options, "--check")?;
        let output = output_of(check, self.engine.step_timeout)
            .await
            .with_context(|| format!("cannot ask {WORKER} whether the model fits"))?;
        let cause = exit_reason(&String::from_utf8_lossy(&output.stdout), output.status);
        Ok((!output.status.success()).then_some(cause))
    }

    fn spawn(
        &self,
        device: &WorkerDevices,
        models: &[ModelEntry],
        options: &EngineOptions,
        flag: &str,
    ) -> Result<Child> {
        let entries: Vec<_> = models
            .iter()
            .map(serde_json::to_string)
            .collect::<Result<_, _>>()?;
        start_worker(self.logs, |worker| {
            if let Some(secret) = &self.dialer.secret {
                worker.env("PLIMSOLL_WORKER_SECRET", secret.reveal());
            }
            let drain_seconds = self.drain_timeout.as_secs_f64();
            worker.arg(format!("--drain-timeout={drain_seconds}"));
            worker.arg(flag);
            worker.arg(format!("--device={device}"));
            worker.arg(format!("--parent={}", std::process::id()));
            worker.args(entries.iter().map(|entry| format!("--entry={entry}")));
            worker.args(options.to_args())
        })
    }
}

/// Asks the worker program which devices these choices stand for on this machine.
async fn resolve_devices(
    asked: &[WorkerDevices],
    logs: LogOptions,
    step_timeout: Duration,
) -> Result<Vec<WorkerDevices>> {
    let asked = asked.iter().map(ToString::to_string);
    let child = start_worker(logs, |worker| worker.arg("devices").args(asked))?;
    let answer = output_of(child, step_timeout)
        .await
        .with_context(|| format!("cannot ask {WORKER} for the devices"))?;
    ensure!(
        answer.status.success(),
        "cannot ask {WORKER} for the devices: {}",
        exit_reason("", answer.status)
    );
    let lines = String::from_utf8(answer.stdout)?;
    let devices: Result<_, _> = lines.lines().map(str::parse).collect();
    devices.map_err(|problem| anyhow!("{WORKER} is of another version: {problem}"))
}

/// Waits for a worker that only answers a question, and kills it if it gets stuck.
async fn output_of(child: Child, step_timeout: Duration) -> Result<Output> {
    let pid = child.id();
    let output = async { Ok(child.wait_with_output().await?) };
    unless_stuck(pid, step_timeout, output).await
}

/// Follows a worker while it serves, and returns why it stopped. Fails if it never could serve.
async fn monitor(
    child: &mut Child,
    entry: &WorkerEntry,
    dialer: &Dialer,
    step_timeout: Duration,
) -> Result<String> {
    let mut output = BufReader::new(child.stdout.take().context("its output is not piped")?);
    let pid = child.id();
    let socket_addr = unless_stuck(
        pid,
        step_timeout,
        wait_for_address(child, &mut output, entry),
    )
    .await?;

    let address = socket_addr
        .to_string()
        .parse()
        .map_err(anyhow::Error::msg)?;
    let Err(disconnect) = follow(entry, dialer, &address, socket_addr).await;
    let problem = match disconnect {
        Disconnect::Unusable(error) => return Err(error),
        Disconnect::Lost(problem) => problem,
    };
    entry.set_problem(problem.clone());
    // The worker's own error says more than the broken connection does.
    let exit = wait_for_exit(child, &mut output, String::new());
    time::timeout(EXIT_GRACE, exit).await.unwrap_or(Ok(problem))
}

/// A worker prints its progress, and then its address once it is ready, or else its error.
async fn wait_for_address(
    child: &mut Child,
    output: &mut BufReader<ChildStdout>,
    entry: &WorkerEntry,
) -> Result<SocketAddr> {
    loop {
        let mut line = String::new();
        output.read_line(&mut line).await?;
        if let Some(progress) = line.strip_prefix("progress: ") {
            entry.set_progress(progress.trim());
            continue;
        }
        return match line.trim().parse() {
            Ok(address) => Ok(address),
            Err(_) => bail!(wait_for_exit(child, output, line).await?),
        };
    }
}

/// Returns why a worker ended. `printed` is the part of its output that has been read already.
async fn wait_for_exit(
    child: &mut Child,
    output: &mut BufReader<ChildStdout>,
    mut printed: String,
) -> Result<String> {
    output.read_to_string(&mut printed).await?;
    Ok(exit_reason(&printed, child.wait().await?))
}
