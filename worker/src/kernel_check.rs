//! The start-up check of the CUDA kernels against the CPU.
//!
//! A kernel that faults poisons its CUDA context, so a worker runs the check in a child process.
//! The child writes a line for each group and stops at the first that fails. Another child then
//! goes on with the rest.

use std::{
    io::Write,
    path::Path,
    process::{self, Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;
use plimsoll_kernels::{Gpu, KernelGroup, KernelGroups, KernelVariant, NumberType, check::Suite};
use plimsoll_model::ResolvedModel;
use plimsoll_plan::{
    BackendKind, KernelFailures, MatrixKernel, MatrixUse, Target,
    device::{DeviceChoice, SimKernels},
    experts_kernel, matrix_kernel,
};

use crate::device::{Device, KernelDevice};

/// The child's first line, once it has a CUDA context.
const READY: &str = "ready";
const PASSED: &str = "ok";
const FAILED: &str = "FAILED: ";
/// A child that is still checking after this long is taken to be stuck in a kernel.
const PATIENCE: Duration = Duration::from_secs(300);

/// `plimsoll-worker check-kernels`
#[derive(Args)]
pub struct CheckKernels {
    /// cuda:N, or a simulated card
    #[arg(long, default_value = "cuda:0")]
    device: DeviceChoice,

    /// How a simulated card runs the kernels
    #[arg(long, value_name = "HOW", default_value_t)]
    sim_kernels: SimKernels,

    /// What a starting worker wants checked, as JSON
    #[arg(long, hide = true)]
    order: Option<String>,
}

/// A suite, the type of its numbers, and the names of the groups to check.
type Order = (Suite, NumberType, String);

impl CheckKernels {
    /// Returns whether every check passed. Without an order, every variant of every kernel is
    /// checked.
    pub fn run(self, out: &mut dyn Write) -> Result<bool> {
        let device = KernelDevice::open(self.device, self.sim_kernels)?;
        let Some(order) = self.order else {
            return check_everything(&device, out);
        };
        let (suite, numbers, groups): Order = serde_json::from_str(&order)?;
        thread::Builder::new().spawn(|| {
            thread::sleep(PATIENCE);
            signal_hook::low_level::exit(1)
        })?;
        let gpu = device.gpu(KernelVariant::native(numbers, device.capability))?;
        writeln!(out, "{READY}")?;
        let groups: KernelGroups = groups.parse().map_err(anyhow::Error::msg)?;
        for group in groups.iter() {
            if let Err(error) = suite.check(&*gpu, group) {
                writeln!(out, "{FAILED}{}", error.to_string().replace('\n', " "))?;
                return Ok(false);
            }
            writeln!(out, "{PASSED}")?;
        }
        Ok(true)
    }
}

fn check_everything(device: &KernelDevice, out: &mut dyn Write) -> Result<bool> {
    let mut all_passed = true;
    for variant in KernelVariant::all(device.capability) {
        let gpu = device.gpu(variant)?;
        for group in KernelGroup::all() {
            match Suite::general().check(&*gpu, group) {
                Ok(error) => writeln!(
                    out,
                    "{group} in {variant}: {PASSED}, within {error:.5} of the CPU"
                )?,
                Err(error) => {
                    all_passed = false;
                    writeln!(out, "{group} in {variant}: {FAILED}{error}")?;
                }
            }
        }
    }
    Ok(all_passed)
}

/// Checks each kernel that the target would use, and warns of those that fail.
pub fn find_failures(
    device: &Device,
    model: &ResolvedModel,
    target: &Target,
) -> Result<KernelFailures> {
    let mut failed = KernelGroups::default();
    let Some(numbers) = NumberType::of(target.dtype) else {
        return Ok(KernelFailures::Groups(failed));
    };
    if target.backend != BackendKind::Cuda {
        return Ok(KernelFailures::Groups(failed));
    }
    let suite = Suite::for_model(
        model,
        |linear| matrix_kernel(linear, MatrixUse::Matmul, target) == MatrixKernel::Cuda,
        |experts| experts_kernel(experts, target) == MatrixKernel::Cuda,
    );
    for ordinal in 0..device.count() {
        let kernels = device.kernels(ordinal)?;
        let gpu = match kernels.gpu(KernelVariant::native(numbers, kernels.capability)) {
            Ok(gpu) => gpu,
            Err(error) => {
                tracing::warn!(
                    "THE CUDA KERNELS CANNOT BE USED: {error:#}. Falling back to the portable \
                     backend, which is much slower."
                );
                return Ok(KernelFailures::All);
            }
        };
        if !device.skips_self_check {
            let in_use =
                KernelGroup::all().filter(|&group| target.runs(group) && !failed.contains(group));
            let unchecked = in_use.collect();
            check_gpu(device, ordinal, &*gpu, &suite, unchecked, &mut failed);
        }
    }
    Ok(KernelFailures::Groups(failed))
}

/// Adds the groups that fail on one GPU to `failed`.
fn check_gpu(
    device: &Device,
    ordinal: usize,
    gpu: &dyn Gpu,
    suite: &Suite,
    mut unchecked: Vec<KernelGroup>,
    failed: &mut KernelGroups,
) {
    while !unchecked.is_empty() {
        let failure = first_failure(device, ordinal, gpu, suite, &unchecked);
        let Some((index, problem)) = failure else {
            break;
        };
        let group = unchecked[index];
        tracing::warn!(
            "THE {} KERNEL FAILED ITS SELF-CHECK: {problem}. Falling back to {} for it, which is \
             slower. Please report this, with the output of `plimsoll doctor`.",
            group.to_string().to_uppercase(),
            group.fallback()
        );
        failed.insert(group);
        unchecked.drain(..=index);
    }
}

/// Returns the index in `groups` of the first group that fails, and the reason. The check runs in a
/// child process if it can, and otherwise on `gpu` in this one.
fn first_failure(
    device: &Device,
    ordinal: usize,
    gpu: &dyn Gpu,
    suite: &Suite,
    groups: &[KernelGroup],
) -> Option<(usize, String)> {
    if let Some(program) = &device.self_check_program {
        match first_failure_in_child(program, device, ordinal, suite, gpu.numbers(), groups) {
            Ok(failure) => return failure,
            Err(error) => {
                tracing::warn!(
                    "checking the kernels in the worker's own process, because {error:#}"
                );
            }
        }
    }
    for (index, &group) in groups.iter().enumerate() {
        if let Err(error) = suite.check(gpu, group) {
            return Some((index, error.to_string()));
        }
    }
    None
}

/// Runs the checks of [`first_failure`] in a child process. Returns an error if the child could
/// check nothing, as on a GPU that is in exclusive mode or has no room for another context.
fn first_failure_in_child(
    program: &Path,
    device: &Device,
    ordinal: usize,
    suite: &Suite,
    numbers: NumberType,
    groups: &[KernelGroup],
) -> Result<Option<(usize, String)>> {
    // The child inherits an environment that shows only this worker's GPUs.
    let name = match device.name.all()[ordinal] {
        DeviceChoice::Cuda(_) => DeviceChoice::Cuda(ordinal),
        simulated => simulated,
    };
    let group_names = KernelGroups::from_iter(groups.iter().copied()).to_string();
    let order: Order = (suite.clone(), numbers, group_names);
    let output = Command::new(program)
        .arg("check-kernels")
        .arg(format!("--device={name}"))
        .arg(format!("--sim-kernels={}", device.sim_kernels))
        .arg(format!("--order={}", serde_json::to_string(&order)?))
        .arg(format!("--parent={}", process::id()))
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("{} cannot be started", program.display()))?;
    let report = String::from_utf8_lossy(&output.stdout);
    let report = report
        .strip_prefix(READY)
        .with_context(|| format!("a second process cannot use the card ({})", report.trim()))?;
    let report = report.trim_start();
    let passed = report.lines().take_while(|line| *line == PASSED).count();
    let problem = match report.lines().nth(passed) {
        Some(line) => line.trim_start_matches(FAILED).to_owned(),
        None => format!("the process that ran it ended with {}", output.status),
    };
    Ok((passed < groups.len()).then_some((passed, problem)))
}
