//! The one device of a worker: the CPU, a card or a simulated card.
//! Only this module can tell a simulated card from a real one.

mod driver;
mod host;
pub mod shim;
pub mod sim;

use anyhow::{Context, Result, ensure};
use plimsoll_plan::{
    device::{Capability, Card, DeviceChoice},
    units::Bytes,
};
use tch::{Kind, Tensor};

use self::driver::Driver;

/// The driver cannot say how much of a card's used memory is our own CUDA context, so the context
/// is taken to be what is in use at start-up, within these bounds.
const SMALLEST_CONTEXT: Bytes = Bytes::mib(300);
const LARGEST_CONTEXT: Bytes = Bytes::mib(600);

#[derive(Debug, Clone, Copy)]
pub struct Device {
    /// Never `Auto`.
    pub name: DeviceChoice,
    /// `None` on the CPU.
    pub capability: Option<Capability>,
    /// The most that the worker may use: what was free at start-up, or the operator's lower limit.
    pub limit: Bytes,
    /// The CUDA context.
    pub overhead: Bytes,
    /// What the allocator held or could take from the card when `overhead` was measured.
    allocatable: Bytes,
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
    pub fn open(choice: DeviceChoice, asked_limit: Option<Bytes>) -> Result<Self> {
        let asked = asked_limit.unwrap_or(Bytes(u64::MAX));
        let allocator_cap = |card: Card| asked.min(card.memory).saturating_sub(SMALLEST_CONTEXT);
        let device = match choice {
            DeviceChoice::Auto => return Self::open(detect()[0], asked_limit),
            DeviceChoice::Cpu => {
                let free = host::free_memory()
                    .or(asked_limit)
                    .context("cannot read /proc/meminfo; set --memory-limit")?;
                Ok(Self {
                    name: choice,
                    capability: None,
                    limit: asked.min(free),
                    overhead: Bytes(0),
                    allocatable: free,
                })
            }
            DeviceChoice::Cuda(index) => Driver::open_one(index).and_then(|driver| {
                let card = driver.first_card()?;
                Self::on_card(choice, card, asked, || driver::load_libtorch_cuda(card, allocator_cap(card)))
            }),
            DeviceChoice::Sim(card) => Self::on_card(choice, card, asked, || {
                sim::install(card, SMALLEST_CONTEXT, allocator_cap(card));
                Ok(())
            }),
        };
        let device = device.with_context(|| format!("cannot use {choice}"))?;
        if asked_limit.is_some_and(|asked| asked > device.limit) {
            tracing::warn!("--memory-limit is {asked}, but only {} is free on {choice}", device.limit);
        }
        Ok(device)
    }

    fn on_card(
        name: DeviceChoice,
        card: Card,
        asked: Bytes,
        load: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let Card { capability, memory } = card;
        ensure!(
            capability >= Capability::TURING,
            "its compute capability is {capability}, and libtorch needs 7.5"
        );
        let (room, least) = (asked.min(memory), SMALLEST_CONTEXT + Bytes::mib(64));
        ensure!(
            room >= least,
            "the limit is {room}, and the CUDA context and start-up checks alone need {least}"
        );
        load()?;

        // The first tensor creates the context.
        let _ = Tensor::f_zeros([1], (Kind::Float, tch::Device::Cuda(0))).map_err(crate::Error::from)?;
        let state = shim::card_memory()?;
        let allocatable = Bytes(state.free + state.reserved);
        let overhead =
            Bytes(state.total).saturating_sub(allocatable).clamp(SMALLEST_CONTEXT, LARGEST_CONTEXT);
        Ok(Self {
            name,
            capability: Some(capability),
            limit: room.min(allocatable + overhead),
            overhead,
            allocatable,
        })
    }

    pub fn is_card(&self) -> bool {
        self.capability.is_some()
    }

    /// A worker sees one card, so it is always number 0.
    pub fn torch(&self) -> tch::Device {
        if self.is_card() { tch::Device::Cuda(0) } else { tch::Device::Cpu }
    }

    /// Measures a card. The CPU has no allocator to ask, so there `counted` stands for the use.
    pub fn usage(&self, counted: Bytes) -> crate::Result<Usage> {
        if !self.is_card() {
            return Ok(Usage { used: counted, peak: counted, free: host::free_memory().unwrap_or_default() });
        }
        let state = shim::card_memory()?;
        Ok(Usage {
            used: self.overhead + Bytes(state.reserved),
            peak: self.overhead + Bytes(state.peak_reserved),
            free: Bytes(state.free),
        })
    }

    /// Counts as overhead what the driver has taken since the device was opened. It loads kernels,
    /// and cuBLAS, on their first use and outside libtorch's allocator.
    pub fn remeasure_overhead(&mut self) -> crate::Result<()> {
        if self.is_card() {
            let state = shim::card_memory()?;
            let now = Bytes(state.free + state.reserved);
            self.overhead = self.overhead + self.allocatable.saturating_sub(now);
            self.allocatable = now;
        }
        Ok(())
    }

    /// Gives memory that no tensor holds back to the driver and the system.
    pub fn release_cached(&self) -> crate::Result<()> {
        shim::trim_host_heap();
        if self.is_card() { Ok(shim::empty_cache()?) } else { Ok(()) }
    }
}

/// A worker's use of its device.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub used: Bytes,
    pub peak: Bytes,
    pub free: Bytes,
}
