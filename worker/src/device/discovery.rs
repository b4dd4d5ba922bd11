//! Finds and describes the machine's devices.

use std::env;

use anyhow::{Context, Result, bail, ensure};
use plimsoll_kernels::driver::Driver;
use plimsoll_plan::device::{DeviceChoice, WorkerDevices};

use super::driver;

/// Opens the NVIDIA driver. In a pod, the usual cause of a failure is not the node's driver but a
/// container runtime that does not mount it.
pub(super) fn open_driver() -> Result<Driver> {
    let is_in_pod = env::var_os("KUBERNETES_SERVICE_HOST").is_some();
    match Driver::open() {
        Err(error) if is_in_pod => bail!(
            "{error}; a pod gets the node's driver only if it asks for nvidia.com/gpu and, on \
             clusters such as k3s, has `runtimeClassName: nvidia` (the chart's \
             worker.runtimeClassName)"
        ),
        opened => Ok(opened?),
    }
}

fn count_gpus() -> Result<usize> {
    Ok(open_driver()?.count()?)
}

/// Spells out `auto`, and checks that each GPU that is asked for is there.
pub fn resolve(asked: &[WorkerDevices]) -> Result<Vec<WorkerDevices>> {
    let mut workers = Vec::new();
    for devices in asked {
        for &choice in devices.all() {
            if let DeviceChoice::Cuda(index) = choice {
                let count = count_gpus().with_context(|| format!("cannot use {choice}"))?;
                ensure!(
                    index < count,
                    "cannot use {choice}: the driver shows {count} card(s)"
                );
            }
        }
        if devices.main() == DeviceChoice::Auto {
            workers.extend(detect().into_iter().map(WorkerDevices::from));
        } else {
            workers.push(devices.clone());
        }
    }
    Ok(workers)
}

/// Describes a GPU that has been opened, for a report.
pub fn describe(gpu: DeviceChoice) -> Result<String> {
    match gpu {
        DeviceChoice::Sim(card) => Ok(format!("SIMULATED, with {}", card.memory)),
        _ => driver::describe(open_driver()?),
    }
}

/// The devices that `auto` stands for: every visible GPU, or else the CPU.
pub(super) fn detect() -> Vec<DeviceChoice> {
    match count_gpus() {
        Ok(count @ 1..) => {
            tracing::info!("device auto: using CUDA, which shows {count} card(s)");
            (0..count).map(DeviceChoice::Cuda).collect()
        }
        Ok(0) => fall_back_to_cpu("no card is visible"),
        Err(reason) => fall_back_to_cpu(&reason.to_string()),
    }
}

fn fall_back_to_cpu(reason: &str) -> Vec<DeviceChoice> {
    tracing::info!("device auto: using the CPU, because {reason}");
    vec![DeviceChoice::Cpu]
}
