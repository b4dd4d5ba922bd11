//! Opens a device: sets libtorch up for it, and measures what is in use before any tensor.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use plimsoll_kernels::{Capability, Card};
use plimsoll_plan::{
    CUDA_CONTEXT, Processor,
    device::{DeviceChoice, SimKernels},
    options::EngineOptions,
};
use plimsoll_units::Bytes;
use tch::{Kind, Tensor};

use super::{CONTEXT_GROWTH, Device, discovery::detect, driver, host, sim};

/// What a CUDA context takes on the largest GPUs.
const LARGE_CONTEXT: Bytes = Bytes::mib(600);
/// What the heap of libtorch and of the worker itself takes, when the device is the CPU.
const PROCESS: Bytes = Bytes::mib(64);

/// libtorch's own choice of a number of threads, before anything has changed it.
static PHYSICAL_CORES: LazyLock<usize> = LazyLock::new(|| tch::get_num_threads() as usize);

impl Device {
    /// Call this before any other libtorch call and, for a physical GPU, before starting threads.
    pub fn open(choice: DeviceChoice, options: &EngineOptions) -> Result<Self> {
        let asked_limit = options.plan.memory_limit;
        let asked = asked_limit.unwrap_or(Bytes(u64::MAX));
        let opened = match choice {
            DeviceChoice::Auto => return Self::open(detect()[0], options),
            DeviceChoice::Cpu => open_cpu(asked),
            DeviceChoice::Cuda(index) => open_physical_gpu(index, asked),
            DeviceChoice::Sim(card) => open_simulated_gpu(card, asked, options),
        };
        let Opened {
            capability,
            limit,
            context,
            kept_free,
        } = opened.with_context(|| format!("cannot use {choice}"))?;
        if asked_limit.is_some_and(|asked| asked > limit) {
            tracing::warn!("--memory-limit is {asked}, but {choice} has only {limit}");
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
        if has_sim_flags && !matches!(choice, DeviceChoice::Sim(_)) {
            tracing::warn!("the --sim flags have no effect on {choice}, which is not simulated");
        }

        // libtorch counts physical cores, but does not know of a container's CPU quota. A cgroup's
        // CPU weight is no guide: runtimes derive it from a pod's request by different formulas,
        // and its default cannot be told from a request.
        let cores = std::thread::available_parallelism()
            .map_or(1, usize::from)
            .min(*PHYSICAL_CORES);
        let threads = options.threads.map_or(cores, usize::from);
        crate::threads::set_count(threads);
        let in_use = if capability.is_some() {
            Self::memory_outside_the_allocator()?
        } else {
            Bytes(0)
        };
        Ok(Self {
            name: choice,
            processor: capability.map_or(Processor::Cpu { threads }, Processor::Card),
            self_check_program: None,
            skips_self_check: options.skip_self_check,
            sim_kernels: options.sim_kernels,
            sim_fault: options.sim_fault,
            limit,
            context,
            overhead: context,
            kept_free,
            other_processes: in_use.saturating_sub(context),
            earlier_peak: Bytes(0),
            host: free_on_host,
        })
    }
}

struct Opened {
    /// `None` for the CPU.
    capability: Option<Capability>,
    limit: Bytes,
    context: Bytes,
    kept_free: Bytes,
}

fn open_cpu(asked: Bytes) -> Result<Opened> {
    let free = host::free_memory().context("cannot read /proc/meminfo")?;
    Ok(Opened {
        capability: None,
        limit: asked.min(free),
        context: PROCESS,
        kept_free: Bytes(0),
    })
}

fn open_physical_gpu(index: usize, asked: Bytes) -> Result<Opened> {
    let driver = driver::open_one(index)?;
    let card = driver.card()?;
    check_capability(card)?;
    let kept_free = driver::kept_free(&driver::kernel_release(), card);
    if kept_free > Bytes(0) {
        tracing::info!(
            "leaving {kept_free} of the card free, because under WSL2 a full card spills to the \
             host"
        );
    }
    let limit = asked.min(card.memory.saturating_sub(kept_free));
    let context = driver.measure_context().unwrap_or_else(|error| {
        tracing::warn!(
            "cannot measure the CUDA context, so it is taken to be {LARGE_CONTEXT}: {error}"
        );
        LARGE_CONTEXT
    });
    driver::load_libtorch_cuda(card, limit.saturating_sub(context))?;
    create_context()?;
    // Another process may have taken memory during the measurement.
    let context = context
        .min(LARGE_CONTEXT + CONTEXT_GROWTH)
        .min(Device::memory_outside_the_allocator()?);
    Ok(Opened {
        capability: Some(card.capability),
        limit,
        context,
        kept_free,
    })
}

fn open_simulated_gpu(card: Card, asked: Bytes, options: &EngineOptions) -> Result<Opened> {
    check_capability(card)?;
    let limit = asked.min(card.memory);
    let allocator_cap = limit.saturating_sub(CUDA_CONTEXT);
    sim::install(card, CUDA_CONTEXT, allocator_cap, options.sim_fault);
    if let Some(path) = &options.sim_neighbour {
        sim::follow_neighbour(path.clone())?;
    }
    create_context()?;
    Ok(Opened {
        capability: Some(card.capability),
        limit,
        context: CUDA_CONTEXT,
        kept_free: Bytes(0),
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
fn create_context() -> crate::Result<()> {
    Ok(Tensor::f_empty([0], (Kind::Float, tch::Device::Cuda(0))).map(drop)?)
}
