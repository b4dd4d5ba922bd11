//! The one device of a worker: the CPU, a card or a simulated card.
//! Only this module can tell a simulated card from a real one.

mod driver;
mod host;
pub mod shim;
pub mod sim;

use anyhow::{Context, Result, ensure};
use plimsoll_plan::{
    cost::{CUDA_CONTEXT, Processor, Room},
    device::{Capability, Card, DeviceChoice},
    options::EngineOptions,
    units::Bytes,
};
use tch::{Kind, Tensor};

use self::driver::Driver;

/// The driver cannot say how much of a card's used memory is our own CUDA context. So the context
/// is taken to be all that is in use outside our allocator, up to this much. If more is in use from
/// the start, another process is there, and ours is taken to be the smallest and what comes later.
const LARGEST_CONTEXT: Bytes = Bytes::mib(600);
/// On the CPU: the heap of libtorch and of the worker itself.
const PROCESS: Bytes = Bytes::mib(64);

#[derive(Debug, Clone)]
pub struct Device {
    /// Never `Auto`.
    pub name: DeviceChoice,
    pub processor: Processor,
    limit: Bytes,
    overhead: Bytes,
    /// What other processes are known to have held at the start.
    theirs: Bytes,
    /// The most that tensors have taken, as far as the allocator's own record does not show it.
    earlier_peak: Bytes,
    /// What the host had free at the start.
    host: Bytes,
}

/// A worker's use of its device.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub used: Bytes,
    pub peak: Bytes,
    /// What the driver, or the machine, has free.
    pub free: Bytes,
    /// What tensors hold, and could still take before other processes leave nothing.
    pub obtainable: Bytes,
    /// What the limit leaves for tensors.
    pub permitted: Bytes,
}

/// Spells out `auto`, and checks that each card that is asked for is there.
pub fn resolve(asked: &[DeviceChoice]) -> Result<Vec<DeviceChoice>> {
    let mut devices = Vec::new();
    for &choice in asked {
        if let DeviceChoice::Cuda(index) = choice {
            let count = Driver::open().and_then(|driver| driver.count());
            let count = count.with_context(|| format!("cannot use {choice}"))?;
            ensure!(index < count, "cannot use {choice}: the driver shows {count} card(s)");
        }
        devices.extend(if choice == DeviceChoice::Auto { detect() } else { vec![choice] });
    }
    Ok(devices)
}

/// What a card that has been opened is, for a report.
pub fn describe(card: DeviceChoice) -> Result<String> {
    match card {
        DeviceChoice::Sim(card) => Ok(format!("SIMULATED, with {}", card.memory)),
        _ => Driver::open()?.describe(),
    }
}

/// The devices that `auto` stands for: every visible card, or else the CPU.
fn detect() -> Vec<DeviceChoice> {
    match Driver::open().and_then(|driver| driver.count()) {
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

impl Device {
    /// Call this before any other libtorch call and, for a physical card, before starting threads.
    pub fn open(choice: DeviceChoice, options: &EngineOptions) -> Result<Self> {
        let asked_limit = options.plan.memory_limit;
        let asked = asked_limit.unwrap_or(Bytes(u64::MAX));
        let allocator_cap = |card: Card| asked.min(card.memory).saturating_sub(CUDA_CONTEXT);
        let opened = match choice {
            DeviceChoice::Auto => return Self::open(detect()[0], options),
            DeviceChoice::Cpu => {
                host::free_memory().context("cannot read /proc/meminfo").map(|free| (None, asked.min(free)))
            }
            DeviceChoice::Cuda(index) => Driver::open_one(index).and_then(|driver| {
                let card = driver.first_card()?;
                open_card(card, asked, || driver::load_libtorch_cuda(card, allocator_cap(card)))
            }),
            DeviceChoice::Sim(card) => open_card(card, asked, || {
                sim::install(card, CUDA_CONTEXT, allocator_cap(card), options.sim_fault);
                Ok(options.sim_neighbour.clone().map_or(Ok(()), sim::follow_neighbour)?)
            }),
        };
        let (capability, limit) = opened.with_context(|| format!("cannot use {choice}"))?;
        if asked_limit.is_some_and(|asked| asked > limit) {
            tracing::warn!("--memory-limit is {asked}, but {choice} has only {limit}");
        }
        if (options.sim_neighbour.is_some() || options.sim_fault.is_some())
            && !matches!(choice, DeviceChoice::Sim(_))
        {
            tracing::warn!("the --sim flags have no effect on {choice}, which is not simulated");
        }

        // libtorch counts physical cores, but does not know of a container's CPU quota.
        let cores =
            std::thread::available_parallelism().map_or(1, usize::from).min(tch::get_num_threads() as usize);
        let threads = options.threads.map_or(cores, usize::from);
        tch::set_num_threads(threads as i32);
        let (processor, overhead) = capability
            .map_or((Processor::Cpu { threads }, PROCESS), |card| (Processor::Card(card), CUDA_CONTEXT));
        let in_use =
            if capability.is_some() { outside_the_allocator(&shim::card_memory()?) } else { Bytes(0) };
        let theirs = if in_use > LARGEST_CONTEXT { in_use.saturating_sub(CUDA_CONTEXT) } else { Bytes(0) };
        let host = host::free_memory().unwrap_or_default();
        Ok(Self { name: choice, processor, limit, overhead, theirs, earlier_peak: Bytes(0), host })
    }

    pub fn is_card(&self) -> bool {
        matches!(self.processor, Processor::Card(_))
    }

    /// A worker sees one card, so it is always number 0.
    pub fn torch(&self) -> tch::Device {
        if self.is_card() { tch::Device::Cuda(0) } else { tch::Device::Cpu }
    }

    /// What there is to plan with. The overhead is measured afresh, because the driver loads
    /// kernels and cuBLAS on their first use, outside libtorch's allocator.
    pub fn room(&mut self) -> crate::Result<Room> {
        if self.is_card() {
            let ours = outside_the_allocator(&shim::card_memory()?).saturating_sub(self.theirs);
            self.overhead = ours.clamp(CUDA_CONTEXT, LARGEST_CONTEXT);
        }
        let usage = self.measure(Bytes(0))?;
        // A host's free memory never holds still, so no promise rests on its last tenth.
        let steady = |free: Bytes| Bytes(free.0 / 10 * 9);
        let obtainable = if self.is_card() { usage.obtainable } else { steady(usage.obtainable) };
        Ok(Room {
            limit: self.limit,
            available: self.limit.min(self.overhead + obtainable),
            overhead: self.overhead,
            host: steady(self.host),
        })
    }

    /// Asks a card's allocator. The CPU has none to ask, so there `counted` stands for what tensors hold.
    pub fn measure(&mut self, counted: Bytes) -> crate::Result<Usage> {
        let (held, peak, free) = if self.is_card() {
            let state = shim::card_memory()?;
            // If less is in use than we took our context to be, part of that was another process's.
            self.overhead = self.overhead.min(outside_the_allocator(&state)).max(CUDA_CONTEXT);
            (Bytes(state.reserved), Bytes(state.peak_reserved), Bytes(state.free))
        } else {
            (counted, counted, host::free_memory().unwrap_or(self.limit))
        };
        self.earlier_peak = self.earlier_peak.max(peak);
        Ok(Usage {
            used: self.overhead + held,
            peak: self.overhead + self.earlier_peak,
            free,
            obtainable: held + free,
            permitted: self.limit.saturating_sub(self.overhead),
        })
    }

    /// The most that tensors on a card take, beyond what they held before, while `work` runs.
    pub fn temporaries_of(&mut self, work: impl FnOnce() -> crate::Result<()>) -> crate::Result<Bytes> {
        self.measure(Bytes(0))?;
        shim::reset_peaks()?;
        let before = shim::card_memory()?.allocated;
        work()?;
        Ok(Bytes(shim::card_memory()?.peak_allocated).saturating_sub(Bytes(before)))
    }

    /// Gives memory that no tensor holds back to the driver and the system.
    pub fn release_cached(&self) -> crate::Result<()> {
        shim::trim_host_heap();
        if self.is_card() { Ok(shim::empty_cache()?) } else { Ok(()) }
    }
}

/// What the context and other processes hold.
pub fn outside_the_allocator(state: &shim::CardMemory) -> Bytes {
    Bytes(state.total).saturating_sub(Bytes(state.free + state.reserved))
}

/// Returns the card's capability and the worker's limit.
fn open_card(
    card: Card,
    asked: Bytes,
    load: impl FnOnce() -> Result<()>,
) -> Result<(Option<Capability>, Bytes)> {
    let (capability, limit) = (card.capability, asked.min(card.memory));
    ensure!(
        capability >= Capability::TURING,
        "its compute capability is {capability}, and libtorch needs 7.5"
    );
    load()?;
    // The first tensor creates the context. It is empty, so it fits whatever the limit.
    let _ = Tensor::f_empty([0], (Kind::Float, tch::Device::Cuda(0))).map_err(crate::Error::from)?;
    Ok((Some(capability), limit))
}
