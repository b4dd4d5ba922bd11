//! Opens a worker's devices: sets libtorch up for them, and measures what is in use before any tensor.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use plimsoll_kernels::{Capability, Card, driver::Driver};
use plimsoll_plan::{
    CUDA_CONTEXT, Processor,
    device::{DeviceChoice, SimKernels, WorkerDevices},
    options::EngineOptions,
};
use plimsoll_units::Bytes;
use tch::{Kind, Tensor};

use super::{
    Device,
    discovery::detect,
    driver, host,
    ledger::{CONTEXT_GROWTH, Ledger, memory_outside_the_allocator},
    sim,
};

/// What a CUDA context takes on the largest GPUs.
const LARGE_CONTEXT: Bytes = Bytes::mib(600);
/// What the heap of libtorch and of the worker itself takes, when the device is the CPU.
const PROCESS: Bytes = Bytes::mib(64);

/// libtorch's own choice of a number of threads, before anything has changed it.
static PHYSICAL_CORES: LazyLock<usize> = LazyLock::new(|| tch::get_num_threads() as usize);

impl Device {
    /// Call this before any other libtorch call and, for a physical GPU, before starting threads.
    pub fn open(name: WorkerDevices, options: &EngineOptions) -> Result<Self> {
        let asked_limit = options.plan.memory_limit;
        let asked = asked_limit.unwrap_or(Bytes(u64::MAX));
        let opened = match name.main() {
            DeviceChoice::Auto => return Self::open(detect()[0].into(), options),
            DeviceChoice::Cpu => open_cpu(asked),
            DeviceChoice::Cuda(_) => open_physical_gpus(&name, asked),
            DeviceChoice::Sim(_) => open_simulated_gpus(&name, asked, options),
        };
        let Opened {
            capability,
            ledgers,
        } = opened.with_context(|| format!("cannot use {name}"))?;
        for (device, Ledger { limit, .. }) in name.all().iter().zip(&ledgers) {
            if asked_limit.is_some_and(|asked| asked > *limit) {
                tracing::warn!("--memory-limit is {asked}, but {device} has only {limit}");
            }
        }
        let free_on_host = host::free_memory().unwrap_or_default();
        if let Some(asked) = options
            .plan
            .host_memory
            .filter(|asked| *asked > free_on_host)
        {
            tracing::warn!("--host-memory is {asked}, but the host has only {free_on_host} free");
        }
        let has_sim_flags = options.sim_neighbour.is_some()
            || options.sim_fault.is_some()
            || options.sim_kernels != SimKernels::Reference;
        if has_sim_flags && !matches!(name.main(), DeviceChoice::Sim(_)) {
            tracing::warn!("the --sim flags have no effect on {name}, which is not simulated");
        }

        // libtorch counts physical cores, but does not know of a container's CPU quota. A cgroup's
        // CPU weight is no guide: runtimes derive it from a pod's request by different formulas,
        // and its default cannot be told from a request.
        let cores = std::thread::available_parallelism()
            .map_or(1, usize::from)
            .min(*PHYSICAL_CORES);
        let threads = options.threads.map_or(cores, usize::from);
        crate::threads::set_count(threads);
        Ok(Self {
            name,
            processor: capability.map_or(Processor::Cpu { threads }, Processor::Card),
            self_check_program: None,
            skips_self_check: options.skip_self_check,
            sim_kernels: options.sim_kernels,
            sim_fault: options.sim_fault,
            ledgers,
            host: host::steady(free_on_host),
        })
    }
}

struct Opened {
    /// The lowest of the GPUs' capabilities, or `None` for the CPU.
    capability: Option<Capability>,
    ledgers: Vec<Ledger>,
}

fn open_cpu(asked: Bytes) -> Result<Opened> {
    let free = host::free_memory().context("cannot read /proc/meminfo")?;
    Ok(Opened {
        capability: None,
        ledgers: vec![Ledger::new(None, asked.min(free), PROCESS, Bytes(0))?],
    })
}

/// A physical GPU, as the driver alone describes it.
struct Measured {
    card: Card,
    limit: Bytes,
    context: Bytes,
    kept_free: Bytes,
}

fn open_physical_gpus(name: &WorkerDevices, asked: Bytes) -> Result<Opened> {
    let driver = driver::open_only(name.all())?;
    let measure = |gpu| measure_gpu(driver.for_gpu(gpu), asked);
    let gpus: Vec<_> = (0..name.all().len()).map(measure).collect::<Result<_>>()?;
    // Each GPU gets its own cap before anything is planned or loaded.
    driver::load_libtorch_cuda(gpus[0].card, gpus[0].limit.saturating_sub(gpus[0].context))?;
    let mut ledgers = Vec::new();
    for (index, gpu) in gpus.iter().enumerate() {
        create_context(index)?;
        // Another process may have taken memory during the measurement.
        let context = gpu
            .context
            .min(LARGE_CONTEXT + CONTEXT_GROWTH)
            .min(memory_outside_the_allocator(index)?);
        ledgers.push(Ledger::new(Some(index), gpu.limit, context, gpu.kept_free)?);
    }
    Ok(Opened {
        capability: gpus.iter().map(|gpu| gpu.card.capability).min(),
        ledgers,
    })
}

fn measure_gpu(driver: Driver, asked: Bytes) -> Result<Measured> {
    let card = driver.card()?;
    check_capability(card)?;
    let kept_free = driver::kept_free(&driver::kernel_release(), card);
    if kept_free > Bytes(0) {
        tracing::info!(
            "leaving {kept_free} of the card free, because under WSL2 a full card spills to the \
             host"
        );
    }
    let context = driver.measure_context().unwrap_or_else(|error| {
        tracing::warn!(
            "cannot measure the CUDA context, so it is taken to be {LARGE_CONTEXT}: {error}"
        );
        LARGE_CONTEXT
    });
    Ok(Measured {
        card,
        limit: asked.min(card.memory.saturating_sub(kept_free)),
        context,
        kept_free,
    })
}

fn open_simulated_gpus(
    name: &WorkerDevices,
    asked: Bytes,
    options: &EngineOptions,
) -> Result<Opened> {
    let mut cards = Vec::new();
    for &device in name.all() {
        if let DeviceChoice::Sim(card) = device {
            check_capability(card)?;
            let allocator_cap = asked.min(card.memory).saturating_sub(CUDA_CONTEXT);
            sim::install(
                cards.len(),
                card,
                CUDA_CONTEXT,
                allocator_cap,
                options.sim_fault,
            );
            cards.push(card);
        }
    }
    if let Some(path) = &options.sim_neighbour {
        sim::follow_neighbour(path.clone())?;
    }
    let mut ledgers = Vec::new();
    for (index, card) in cards.iter().enumerate() {
        create_context(index)?;
        let limit = asked.min(card.memory);
        ledgers.push(Ledger::new(Some(index), limit, CUDA_CONTEXT, Bytes(0))?);
    }
    Ok(Opened {
        capability: cards.iter().map(|card| card.capability).min(),
        ledgers,
    })
}

fn check_capability(Card { capability, .. }: Card) -> Result<()> {
    ensure!(
        capability >= Capability::TURING,
        "its compute capability is {capability}, and libtorch needs 7.5"
    );
    Ok(())
}

/// libtorch sets the GPU up for its first tensor. An empty tensor fits whatever the limit.
fn create_context(gpu: usize) -> crate::Result<()> {
    Ok(Tensor::f_empty([0], (Kind::Float, tch::Device::Cuda(gpu))).map(drop)?)
}
